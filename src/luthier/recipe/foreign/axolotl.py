"""Axolotl's configs for supervised fine-tuning, preference tuning and continued pre-training."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from luthier.recipe.foreign import axolotl_data, trainer_arguments, translation
from luthier.recipe.foreign.axolotl_data import Dataset
from luthier.recipe.foreign.translation import KeyRules, Translation
from luthier.storage import read_json

# The keys that are not translated, as of Axolotl 0.19.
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

IDLE_PLUGINS = (
    "CutCrossEntropyPlugin",
    "LigerPlugin",
    "KernelsPlugin",
    "ExpertParallelPlugin",
    "LMEvalPlugin",
    "SwanLabPlugin",
)


ADAPTERS = {"lora": "lora", "qlora": "qlora", None: "full"}
PEFT_OPTIONS = {
    "lora_target_parameters": "target_parameters",
    "lora_exclude_modules": "exclude_modules",
    "lora_rank_pattern": "rank_pattern",
    "lora_alpha_pattern": "alpha_pattern",
    "peft_layers_to_transform": "layers_to_transform",
    "peft_layers_pattern": "layers_pattern",
    "peft_ensure_weight_tying": "ensure_weight_tying",
}
TOKEN_RULES = KeyRules(idle="pad_token unk_token")  # Nothing is padded, and neither is put into an example.
BNB_RULES = KeyRules(idle="bnb_4bit_compute_dtype bnb_4bit_quant_storage llm_int8_has_fp16_weight")
TABLES = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out")
LANGUAGE_MODEL = {"model.language_model", "lm_head"}


def _own_token(config: Translation, tokenizer: str, role: str) -> str | None:
    """A local tokenizer's start or end token. Converting never asks the Hub."""
    if root := translation.root_of(config, tokenizer):
        with suppress(OSError, ValueError, AttributeError):
            token = read_json(root / tokenizer / "tokenizer_config.json").get(role)
            own: str | None = token.get("content") if isinstance(token, dict) else token
            return own
    return None


def _special_tokens(tokens: Translation, tokenizer: str, is_chat: bool) -> list[str]:
    fix = "Save a tokenizer that has it, and name that in tokenizer_config."
    for role in ("bos_token", "eos_token"):
        wanted, own = tokens.text(role), _own_token(tokens, tokenizer, role)
        if wanted in (None, own):
            continue
        if own and not is_chat:  # A conversation ends as its template says, whatever the end token is.
            tokens.lacks(role, "way to replace the tokenizer's own", fix)
        else:
            tokens.remark(role, f"is not applied: the tokenizer keeps its own. Is that another? {fix}")
    return tokens.texts("additional_special_tokens")


def _added_tokens(config: Translation, tokenizer: str, is_chat: bool) -> list[str]:
    special = _special_tokens(config.part("special_tokens", rules=TOKEN_RULES), tokenizer, is_chat)
    if isinstance(config.take("tokens"), Mapping):  # As early releases wrote special tokens.
        return special + _special_tokens(config.part("tokens", rules=TOKEN_RULES), tokenizer, is_chat)
    return config.texts("tokens") + special


def _require_loadable(config: Translation, name: str) -> None:
    if config.text("base_model_config", name) != name:
        config.lacks("base_model_config", "way to take another model's config", "Put its changes in model_config.")
    stored_format = config.peek("model_quantization_config_kwargs")
    if isinstance(stored_format, Mapping) and stored_format.get("dequantize"):
        config.remark("model_quantization_config", "is not applied: the checkpoint's own config says how it is stored.")
    else:
        config.require_off("model_quantization_config", "quantization but that of bitsandbytes")


def _model(config: Translation, is_chat: bool) -> dict[str, Any]:
    config.required("base_model")
    name, tokenizer = config.text("base_model"), config.text("tokenizer_config")
    _require_loadable(config, name)
    changes = config.part("overrides_of_model_config").take_all() | config.part("model_config").take_all()
    if rope := config.part("rope_scaling").take_all():
        changes["rope_scaling"] = rope
    return {
        "name": name,
        "revision": config.text("revision_of_model", config.text("model_revision")),
        "tokenizer": tokenizer,
        "start_from": config.text("lora_model_dir"),
        "add_tokens": _added_tokens(config, tokenizer or name, is_chat),
        "config": changes,
    }


def _targets(config: Translation) -> dict[str, Any]:
    targets = trainer_arguments.targets(config, "lora_target_modules")
    if config.switch("lora_target_linear"):
        if any(name.endswith(TABLES) for name in targets.get("target_modules", ())):
            fix = "List every layer in lora_target_modules, and remove lora_target_linear."
            config.lacks("lora_target_linear", "way to add embeddings or the head to all linear layers", fix)
        return {}
    if config.peek("lora_target_parameters") and not any(targets.values()):
        config.lacks("lora_target_parameters", "adapter on parameters alone", "Add lora_target_modules.")
    return targets


def _peft_options(config: Translation) -> dict[str, Any]:
    options = {new: config.take(old) for old, new in PEFT_OPTIONS.items()}
    options = {name: value for name, value in options.items() if value is not False and value not in (None, [], {})}
    start = config.take("peft_init_lora_weights", True)
    if start in ("gaussian", False):
        options["init_lora_weights"] = start
    elif start not in (True, "loftq"):  # The others change the base weights, which no export would hold.
        config.lacks("peft_init_lora_weights", f"adapter start {start!r:.40}")
    return options


def _trained_tokens(config: Translation) -> list[Any]:
    tokens = config.take("peft_trainable_token_indices") or []
    if isinstance(tokens, list):
        return tokens
    config.lacks("peft_trainable_token_indices", "trained rows by layer", "Give one list of token ids.")
    return []


def _uses_loftq(config: Translation) -> bool:
    loftq = config.part("peft").part("loftq_config")
    if loftq.number("loftq_bits", 4) != 4:
        loftq.lacks("loftq_bits", "LoftQ but for 4 bits", "Set it to 4.")
    return bool(loftq.source) or config.take("peft_init_lora_weights") == "loftq"


def _require_nothing_frozen(config: Translation, method: str) -> None:
    """Refuse keys that freeze part of the language model. Freezing the rest changes nothing."""
    unfrozen = {pattern.strip("^$.*") for pattern in config.texts("unfrozen_parameters")}
    if unfrozen and not (method == "full" and unfrozen >= LANGUAGE_MODEL):
        fix = "Remove it. With an adapter, lora_modules_to_save trains chosen modules in full."
        config.lacks("unfrozen_parameters", "training of only some parameters", fix)


def _method(config: Translation) -> dict[str, Any]:
    """The recipe's `method`, `quantization` and `lora`."""
    name = config.choice("adapter", ADAPTERS, None, "adapter of the kind")
    four_bit, eight_bit = config.switch("load_in_4bit"), config.switch("load_in_8bit")
    loftq = _uses_loftq(config)
    if not config.text("adapter") and (four_bit or eight_bit):
        config.lacks("adapter", "training of quantized weights themselves", "Set adapter to qlora.")
    _require_nothing_frozen(config, name)
    bnb = config.part("bnb_config_kwargs", rules=BNB_RULES)
    return {
        "method": "qlora" if name == "lora" and (four_bit or eight_bit or loftq) else name,
        "quantization": {
            "bits": 8 if eight_bit else 4,
            "type": bnb.text("bnb_4bit_quant_type"),
            "double": bnb.switch("bnb_4bit_use_double_quant", None),
        },
        "lora": {
            "rank": config.number("lora_r"),
            "alpha": config.number("lora_alpha"),
            "dropout": config.number("lora_dropout"),
            **_targets(config),
            "modules_to_save": config.names("lora_modules_to_save"),
            "train_tokens": _trained_tokens(config),
            "rslora": config.switch("peft_use_rslora"),
            "dora": config.switch("peft_use_dora"),
            "loftq": loftq,
            "options": _peft_options(config),
        },
    }


OBJECTIVES = {"dpo": "dpo", "ipo": "dpo", "kto": "kto", "orpo": "orpo", "simpo": "simpo"}
OVERLONG = {"drop": "drop", "truncate": "cut", "raise": "error"}
WEIGHT_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _dpo(config: Translation, name: str) -> dict[str, Any]:
    variants = config.names("dpo_loss_type", "ipo" if name == "ipo" else "sigmoid")
    if variants not in (["sigmoid"], ["ipo"]):
        config.lacks("dpo_loss_type", "DPO loss but sigmoid and ipo")
    config.require_off("dpo_use_weighting dpo_norm_loss", "such variant of DPO")
    return {
        "variant": "ipo" if variants == ["ipo"] else "sigmoid",
        "label_smoothing": config.number("dpo_label_smoothing"),
        "supervised": config.number("rpo_alpha"),
    }


def _preferences(config: Translation) -> dict[str, Any]:
    """Nothing for supervised tuning. What Axolotl leaves unset has TRL's default."""
    if not config.is_on("rl"):
        return {}
    if (name := config.text("rl")) not in OBJECTIVES:
        config.lacks("rl", f"{name!r:.40} objective, only {', '.join(OBJECTIVES)}", "Run this config in Axolotl.")
        return {}
    trl = config.peek("trl")
    shared = config.number("rl_beta", config.number("dpo_beta", trl.get("beta") if isinstance(trl, Mapping) else None))
    if isinstance(trl, Mapping) and trl == {"beta": shared}:
        config.take("trl")
    loss: dict[str, Any] = {"beta": (config.number("orpo_alpha") if name == "orpo" else None) or shared or 0.1}
    if OBJECTIVES[name] == "dpo":
        loss |= _dpo(config, name)
    elif name == "kto":
        loss["good_weight"] = config.number("kto_desirable_weight")
        loss["bad_weight"] = config.number("kto_undesirable_weight")
    elif name == "simpo":
        loss |= {"margin": config.number("simpo_gamma"), "supervised": config.number("cpo_alpha", 1.0)}
    else:
        config.remark("rl", "is ORPO, whose supervised term covers the chosen answer here, and not its prompt.")
    return {"objective": OBJECTIVES[name], "loss": loss}


def _require_known_job(config: Translation) -> None:
    config.require_off("reward_model process_reward_model", "reward modelling", "Run this config in Axolotl.")
    if config.refusals:
        config.require_supported()  # The data sets of such a job would only add noise to the message.
    for key in ("model_type", "type_of_model"):
        if str(config.peek(key)).endswith("Classification"):
            config.lacks(key, "classification heads")
    if config.peek("processor_type") and config.peek("skip_prepare_dataset"):
        config.lacks("processor_type", "training on images or audio", "Remove it if the data is only text.")
    plugins = [name.rpartition(".")[2] for name in config.names("plugins")]
    for plugin in plugins:
        if plugin not in IDLE_PLUGINS:
            config.lacks("plugins", f"counterpart of {plugin:.60}")
    if plugins:
        config.remark("plugins", "has no effect: these only change speed, memory or logging.")


def _data(config: Translation, datasets: list[Dataset], held_out: list[Dataset]) -> dict[str, Any]:
    formats = {dataset.format for dataset in datasets + held_out}
    is_merged = len(datasets) > 1 and config.peek("shuffle_merged_datasets") is not False
    return {
        "sources": axolotl_data.sources(datasets),
        "format": formats.pop() if len(formats) == 1 else "auto",
        "template": axolotl_data.template(config, datasets + held_out),
        "max_length": config.number("sequence_len"),
        "overlong": config.choice("excess_length_strategy", OVERLONG, "drop", "strategy"),
        "train_on": "all" if config.switch("train_on_inputs") and not config.is_on("rl") else "answers",
        "order": "file" if config.switch("curriculum_sampling") and not is_merged else "shuffle",
        "stream": config.switch("streaming") or config.is_on("pretraining_dataset"),
    }


def _training(config: Translation, devices: int) -> dict[str, Any]:
    for key in ("context_parallel_size", "sequence_parallel_degree", "tensor_parallel_size"):
        if isinstance(sharing := config.peek(key), int) and sharing > 1:  # These devices share their examples.
            devices = max(1, devices // sharing)
    defaults = {"micro_batch_size": 1, "num_epochs": 1}
    training = trainer_arguments.training(config, devices, "micro_batch_size", "num_epochs", **defaults)
    if per_device := config.number("batch_size"):
        if config.take("gradient_accumulation_steps") and per_device * devices != training["batch_size"]:
            raise config.refuse("batch_size", "is not micro_batch_size x gradient_accumulation_steps.", "Remove it.")
        training["batch_size"] = per_device * devices
    return training


def _optimizer(config: Translation) -> dict[str, Any]:
    usual_warmup = 0.03 if config.take("warmup_steps") is None else 0
    defaults = {"lr_scheduler": "cosine", "warmup_ratio": usual_warmup}
    optimizer = trainer_arguments.optimizer(config, "optimizer", "lr_scheduler", **defaults)
    optimizer["lora_plus"] = config.number("loraplus_lr_ratio") or None
    if optimizer["schedule"] != "cosine":
        config.ignore("cosine_min_lr_ratio")
    elif floor := config.number("cosine_min_lr_ratio"):
        optimizer |= {"schedule": "cosine_with_min_lr", "schedule_options": {"min_lr_rate": floor}}
    return optimizer


def _chores(config: Translation, training: dict[str, Any], held_out: list[Dataset]) -> dict[str, Any]:
    chores = trainer_arguments.schedule_of_chores(config, training)
    for section, key in (("eval", "evals_per_epoch"), ("checkpoints", "saves_per_epoch")):
        times = config.number(key, 0) * training.get("epochs", 1)
        if times > 1 and not chores[section]["every"]:
            chores[section]["every"] = 1 / times
    rows = config.number("val_set_size", chores["eval"]["rows"])
    chores["eval"] |= {
        "data": axolotl_data.sources(held_out),
        "rows": None if held_out else rows,
        "patience": trainer_arguments.patience(config, "early_stopping_patience", chores["eval"]),
    }
    if project := config.text("wandb_project"):
        chores["trackers"]["wandb"] = {"project": project, "name": config.text("wandb_name") or None}
    chores["trackers"]["tensorboard"] |= config.switch("use_tensorboard")
    return chores


def _precision(config: Translation) -> str:
    types = [name for key, name in WEIGHT_TYPES.items() if config.switch(key)]
    precision = trainer_arguments.precision(config)
    return types[0] if types and precision in ("auto", "fp32") else precision


def translate(config: Translation, devices: int) -> dict[str, Any]:
    config.rules = RULES
    objective = _preferences(config)
    _require_known_job(config)
    key = "pretraining_dataset" if config.is_on("pretraining_dataset") else "datasets"
    config.required(key)
    config.ignore("datasets")  # Axolotl reads only the pre-training data if both are given.
    datasets, held_out = axolotl_data.read(config, key), axolotl_data.read(config, "test_datasets")
    if not datasets:
        raise config.refuse(key, "is empty.", "List a data set in it.")
    data, training = _data(config, datasets, held_out), _training(config, devices)
    return {
        "model": _model(config, is_chat=data["format"] == "chat" or bool(objective)),
        "data": data,
        **objective,
        **_method(config),
        "training": training,
        "optimizer": _optimizer(config),
        **_chores(config, training, held_out),
        "runtime": {
            "precision": _precision(config),
            "activation_checkpointing": config.is_on("gradient_checkpointing") or None,
        },
        "out": config.text("output_dir"),
    }
