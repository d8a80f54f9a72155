"""Axolotl's keys that are not translated, as of its release 0.19."""

from luthier.recipe.foreign import trainer_arguments
from luthier.recipe.foreign.translation import KeyRules

RULES = trainer_arguments.RULES + KeyRules(
    lacking={
        "relora relora_steps": "ReLoRA",
        "jagged_restart_steps": "jagged learning-rate schedule",
        "lisa_n_layers": "LISA",
        "diffusion diffusion_*": "diffusion training",
        "qat nvfp4_merge_aware use_onebitllms": "quantization-aware training",
        "gptq": "training on GPTQ weights",
        "llmcompressor": "sparse fine-tuning",
        "use_eaft liger_use_token_scaling use_*_loss": "such loss, only cross-entropy",
        "kd_trainer": "distillation from stored or served log-probabilities, only from a --teacher",
        "hatchery": "training through a remote service",
        "trainer_cls": "custom trainer classes",
        "reinit_weights": "training from random weights",
        "embedding_lr embedding_lr_scale lr_groups": "learning rates by layer",
        "lr_quadratic_warmup": "quadratic warm-up",
        "cosine_constant_lr_ratio": "cosine schedule that ends early",
        "peft_layer_replication": "layer replication",
        "use_pose": "positional skip-wise training (PoSE)",
        "scaling_softmax s2_attention": "such variant of attention",
        "model_kwargs overrides_of_model_kwargs": "extra arguments for loading a model",
        "added_tokens_overrides": "renaming of tokens",
        "fix_untrained_tokens": "resetting of embedding rows",
        "chat_template_kwargs": "arguments for a chat template",
        "dataset_exact_deduplication": "removal of duplicate rows",
        "min_sample_len": "filter for short rows",
        "dataset_shard_num": "random shards of a data set, only slices such as `split: train[:25%]`",
        "noisy_embedding_alpha": "noise under this name, only neftune_noise_alpha",
        "image_size role_boundaries": "training on images or audio",
    },
    differing={
        "sample_packing": "a step is batch_size examples, not packs, so the run takes more, smaller steps",
        "pretrain_multipack_attn": "the documents in one block see each other",
        "shuffle_before_merging_datasets": "rows are shuffled over all data sets, or not at all",
        "tokenizer_use_mistral_common": "the Transformers tokenizer and its chat template are used",
        "loraplus_lr_embedding": "an adapter on the embeddings learns at the same rates as the others",
        "tokenizer_legacy": "the tokenizer splits text as its own files say",
        "resize_token_embeddings_to_32x shrink_embeddings": "the embeddings grow only by the added tokens",
        "mean_resizing_embeddings": "new embedding rows always start near the mean of the old",
        "quantize_moe_experts nonexpert_quantization gemma4_*_nonexpert": "the method alone says what is quantized",
        "default_system_message": "for a system prompt on every row that has none, use --system",
        "loss_watchdog_threshold": "a high loss does not stop the run",
        "auto_resume_from_checkpoints": "go on with `luthier resume RUN`",
        "hub_model_id": "upload the result with `luthier export`",
    },
    idle="""
        strict model_type type_of_model cls_model_config tokenizer_type tokenizer_use_fast tokenizer_save_jinja_files
        base_model_ignore_patterns is_*_derived_model processor_type processor_kwargs image_resize_algorithm
        freeze_mm_modules eot_tokens lora_fan_in_fan_out peft_autocast_adapter_dtype merge_lora merge_method
        quantization axolotl_config_path

        dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory num_dataset_shards_to_save
        push_dataset_to_hub skip_prepare_dataset is_preprocess preprocess_iterable shuffle_merged_datasets
        total_num_tokens total_supervised_tokens sample_packing_* eval_sample_packing multipack_real_batches
        max_packed_sequence_len pad_to_sequence_len pad_to_multiple_of batch_flattening
        pretrain_multipack_buffer_size pretraining_sample_concatenation streaming_multipack_buffer_size

        attn_implementation flash_attention flash_attn_* flash_optimum xformers_attention sdp_attention sdpa_varlen
        flex_attention flex_attn_compile_kwargs sage_attention eager_attention large_head_attention
        gemma4_hybrid_attn_impl fused_attn_kernel lora_*_kernel unsloth_* use_kernels cut_cross_entropy
        chunked_cross_entropy chunked_cross_entropy_num_chunks tiled_mlp tiled_mlp_*
        liger_rope liger_rms_norm liger_rms_norm_gated liger_layer_norm liger_swiglu liger_glu_activation
        liger_cross_entropy liger_fused_linear_cross_entropy liger_kernel_impl
        experts_implementation expert_backend llama4_linearized_experts use_scattermoe use_sonicmoe
        moe_grouped_backend moe_dequant_chunk_size moe_bnb_fast use_dsv4_kernels use_glm_dsa_kernels dsv4_*

        selective_checkpointing activation_offloading layer_offloading ple_cpu_offload embeddings_skip_upcast
        low_cpu_mem_usage lora_on_cpu qlora_sharded_model_loading experimental_skip_move_to_device
        gc_steps gc_collect_steps gpu_memory_limit max_memory device device_map fp32_norms fp32_norm_classes
        ddp world_size deepcompile dp_shard_size dp_replicate_size tensor_parallel_size context_parallel_size
        sequence_parallel_degree heads_k_stride ring_attn_func expert_parallel_* use_ray ray_* resources_per_worker

        eval_batch_size eval_sequence_len eval_table_size eval_max_new_tokens eval_table_max_new_tokens
        do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_dataset bench_split lm_eval_*
        generate_samples num_generation_samples save_first_step dynamic_checkpoint loss_watchdog_patience
        profiler_* include_tkps use_wandb wandb_* use_mlflow mlflow_* hf_mlflow_log_artifacts use_comet comet_*
        use_trackio use_swanlab swanlab_* use_otel_metrics otel_* gradio_*

        relora_prune_* relora_cpu_offload relora_warmup_steps relora_anneal_steps
        jagged_restart_warmup_steps jagged_restart_anneal_steps lisa_step_interval lisa_layers_attribute
        kd_*alpha kd_beta kd_temperature* kd_normalize_topk kd_online_*
        gptq_* eaft_* pose_* scaling_softmax_*
        nvfp4_merge_aware_start_step dataset_shard_idx spectrum_* grokfast_* dense_mixer mora nemo_gym_*
        trl vllm ebft rl_beta dpo_* kto_* orpo_alpha simpo_gamma cpo_alpha rpo_alpha precompute_ref_log_probs
        max_prompt_len num_labels center_rewards_coefficient
        adam_beta3 adam_epsilon2 dion_* qgalore_* torchdistx_path lr_div_factor model_quantization_config_kwargs
    """,
)

DATASET_RULES = KeyRules(
    lacking={
        "shards": "random shards of a data set, only slices such as `split: train[:25%]`",
        "skip": "skipping of rows, only slices such as `split: train[1000:]`",
        "drop_system_message": "way to drop system turns",
        "input_transform": "transforms of rows",
        "logprobs_field": "distillation from stored log-probabilities, only from a --teacher",
    },
    differing={
        "trust_remote_code": "a data set's code is never run",
        "split_thinking": "reasoning inside an answer is left there",
    },
    idle="ds_type shards_idx preprocess_shards temperature",
)

IDLE_PLUGINS = (
    "CutCrossEntropyPlugin",
    "LigerPlugin",
    "KernelsPlugin",
    "ExpertParallelPlugin",
    "LMEvalPlugin",
    "SwanLabPlugin",
)
