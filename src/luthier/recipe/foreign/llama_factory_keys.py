"""LLaMA-Factory's keys that are not translated, as of its release 0.9.5."""

from luthier.recipe.foreign import trainer_arguments
from luthier.recipe.foreign.translation import KeyRules

RULES = trainer_arguments.RULES + KeyRules(
    lacking={
        "use_dft_loss use_asft_loss use_eaft_loss use_*_loss": "such loss, only cross-entropy",
        "moe_aux_loss_coef": "key for the router's loss but model.config.router_aux_loss_coef",
        "use_apollo use_badam use_adam_mini use_muon": "such optimizer",
        "use_llama_pro": "block expansion (LLaMA Pro)",
        "pissa_init": "PiSSA",
        "mixture_of_depths": "mixture of depths",
        "shift_attn": "shifted sparse attention",
        "rope_scaling": "RoPE scaling by name, only model.config.rope_scaling with a factor",
        "train_from_scratch": "training from random weights",
        "freeze_language_model": "training on images or audio",
        "kt_use_lora_experts": "added LoRA experts",
        "split_special_tokens": "splitting of special tokens",
        "new_special_tokens_config": "tokens that start from descriptions, only add_special_tokens",
        "adapter_folder": "key for an adapter's subfolder, only adapter_name_or_path",
    },
    differing={
        "tool_format": "tools and calls are written as the chat template writes them",
        "preserve_thinking": "earlier turns keep their reasoning only if the chat template keeps it",
        "loraplus_lr_embedding": "an adapter on the embeddings learns at the same rates as the others",
        "tokenized_path": "the data sets are tokenized anew, into Luthier's cache",
        "init_special_tokens": "new embedding rows always start near the mean of the old",
    },
    idle="""
        cache_dir use_fast_tokenizer resize_vocab low_cpu_mem_usage offload_folder print_param_status
        flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels use_reentrant_gc use_kv_cache
        disable_gradient_checkpointing upcast_layernorm upcast_lmhead_output quantization_device_map
        infer_backend infer_dtype vllm_* sglang_* export_* use_kt use_hyper_parallel hyper_parallel_args
        kt_weight_path kt_expert_checkpoint_path kt_lora_expert_*
        use_mca *_model_parallel_size context_parallel_size sequence_parallel recompute_* apply_rope_fusion
        bias_activation_fusion moe_grouped_gemm moe_token_dispatcher_type moe_shared_expert_overlap
        overlap_grad_reduce overlap_param_gather use_distributed_optimizer
        ray_* resources_per_worker placement_strategy master_addr master_port

        overwrite_cache preprocessing_* buffer_size data_shared_file_system ignore_pad_token_for_loss neat_packing
        media_dir image_* video_* audio_sampling_rate use_audio_in_video crop_to_patches
        freeze_vision_tower freeze_multi_modal_projector

        plot_loss compute_accuracy eval_on_each_dataset eval_num_beams include_effective_tokens_per_second
        use_swanlab swanlab_* enable_torch_profiler profiler_* profile_modules
        do_sample temperature top_p top_k num_beams max_length max_new_tokens repetition_penalty length_penalty
        skip_special_tokens

        freeze_trainable_* freeze_extra_modules oft_* module_dropout galore_* apollo_* badam_*
        pissa_iter pissa_convert asft_alpha eaft_alpha create_new_adapter
        pref_* dpo_label_smoothing kto_* simpo_gamma ld_alpha ppo_* ref_model ref_model_* reward_model reward_model_*
    """,
)

DATASET_RULES = KeyRules(idle="ms_hub_url om_hub_url file_name file_sha1 ranking")
COLUMN_RULES = KeyRules(
    lacking={"images videos audios": "training on images, video or audio"}, idle="prompt query response messages"
)

V1_RULES = KeyRules(
    lacking={
        "mtp_config": "multi-token prediction",
        "optim_config": "optimizer plugins, only AdamW",
        "lr_scheduler_config": "schedule plugins, only --set optimizer.schedule",
        "pref_loss pref_beta pref_ftx simpo_gamma dpo_label_smoothing ld_alpha": "preference tuning from this format",
    },
    differing={"trust_remote_code": trainer_arguments.RULES.differing["trust_remote_code"]},
    idle="""
        flash_attn kernel_config init_config dist_config dist_timeout dp_size cp_size cp_mode mp_replicate_size
        mp_shard_size batching_workers full_determinism save_ckpt_as_hf logging_steps sample_backend max_new_tokens
    """,
)
V1_ADAPTER_RULES = KeyRules(idle="export_* infer_dtype freeze_* cast_trainable_params_to_fp32")
