"""The keys of Transformers' `TrainingArguments` that are not translated."""

from luthier.recipe.foreign.key_rules import KeyRules

RULES = KeyRules(
    lacking={"label_smoothing_factor": "label smoothing"},
    differing={
        "group_by_length sortish_sampler": "steps are not grouped by length, since packs have no padding",
        "dataloader_drop_last": "an epoch's last, smaller step is trained too",
        "train_sampling_strategy": "the order of rows is that of --order",
        "data_seed": "one seed fixes the data order and all else",
        "fp8": "matrix products have 16 or 32 bits",
        "trust_remote_code": "a converted config runs no code. Use --set model.trust_remote_code=true",
    },
    idle="""
        logging_* log_level log_level_replica log_on_each_node disable_tqdm debug run_name project trackio_*
        include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics
        do_train do_eval do_predict per_device_eval_batch_size eval_delay eval_on_start eval_accumulation_steps
        eval_do_concat_batches eval_use_gather_object bf16_full_eval fp16_full_eval batch_eval_metrics
        prediction_loss_only include_for_metrics include_inputs_for_metrics predict_with_generate generation_*
        metric_for_best_model greater_is_better
        overwrite_output_dir save_only_model save_on_each_node save_safetensors enable_jit_checkpoint
        ignore_data_skip restore_callback_states_from_checkpoint push_to_hub hub_*
        dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names length_column_name
        deepspeed fsdp fsdp_* ddp_* local_rank accelerator_config parallelism_config average_tokens_across_devices
        use_cpu no_cuda tf32 full_determinism auto_find_batch_size use_cache torch_empty_cache_steps
        torch_compile torch_compile_* use_liger_kernel liger_kernel_config half_precision_backend fp16_opt_level
        gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
        fp8_backend fp8_config fp8_enable_fsdp_float8_all_gather optim_target_modules
    """,
)
