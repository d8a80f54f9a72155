"""LLaMA-Factory's configs, and the `dataset_info.json` that describes their data sets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from luthier.errors import did_you_mean
from luthier.recipe.files import read_config
from luthier.recipe.foreign import templates, trainer_arguments, translation
from luthier.recipe.foreign.translation import KeyRules, Translation

# The keys that are not translated, as of LLaMA-Factory 0.9.5.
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


INFO_FILE = "dataset_info.json"
IS_CHAT = {"alpaca": False, "sharegpt": True, "openai": True}
OTHER_COLUMNS = ("system", "history", "tools", "chosen", "rejected", "kto_tag")
TAGS = {
    "role_tag": "from",
    "content_tag": "value",
    "user_tag": "human",
    "assistant_tag": "gpt",
    "system_tag": "system",
    "observation_tag": "observation",
    "function_tag": "function_call",
}
OTHER_HOSTS = {
    "ms_hub_url": "reader for ModelScope",
    "om_hub_url": "reader for Modelers",
    "script_url": "data set scripts",
    "cloud_file_name": "reader for cloud storage",
}


def _columns(entry: Translation, is_text: bool) -> dict[str, str]:
    given = entry.part("columns", rules=COLUMN_RULES)
    others = {key: column for key in OTHER_COLUMNS if (column := given.text(key))}
    if {"chosen", "rejected"} <= set(others):
        entry.take("ranking")
    if entry.choice("formatting", IS_CHAT, "alpaca", "data format"):
        return {"messages": given.text("messages", "conversations")} | others
    prompt = given.text("prompt", "instruction")
    if is_text:
        return {"text": prompt}
    columns = {"instruction": prompt, "output": given.text("response", "output")}
    # Once an entry names its prompt column, LLaMA-Factory reads no input column that it does not name too.
    if query := given.text("query", None if given.text("prompt") else "input"):
        columns["input"] = query
    return columns | others


def _path(entry: Translation, folder: Path) -> str:
    if hub_name := entry.text("hf_hub_url"):
        return str(hub_name)
    for key, feature in OTHER_HOSTS.items():
        if entry.peek(key):
            entry.lacks(key, feature, "Download the data, and name it in file_name.")
            return str(folder)
    return str(folder / str(entry.required("file_name")))


def _source(entry: Translation, folder: Path, is_text: bool, is_held_out: bool) -> dict[str, Any]:
    tags, subfolder = entry.part("tags"), entry.text("folder")
    # Without a split, Luthier reads all of a subfolder, and takes held-out data from `validation` or `test`.
    needs_split = subfolder or (is_held_out and entry.text("hf_hub_url"))
    entry.remark("num_samples", "takes the first rows here, not a random sample, and repeats none.")
    return {
        "path": _path(entry, folder),
        "subset": entry.text("subset"),
        "split": entry.text("split", "train" if needs_split else None),
        "files": subfolder,
        "limit": entry.number("num_samples"),
        "columns": _columns(entry, is_text),
        "turn_names": {old: new for key, new in TAGS.items() if (old := tags.text(key))},
    }


def _catalogue(config: Translation, names: list[str]) -> tuple[Mapping[str, Any], Path]:
    """The descriptions of data sets by name, and the folder of their files."""
    if isinstance(inline := config.take("dataset_dir"), Mapping):
        return {str(name): entry for name, entry in inline.items()}, Path.cwd()
    name = config.text("dataset_dir", "data")
    if name == "ONLINE":
        return {each: {"hf_hub_url": each} for each in names}, Path.cwd()
    if name.startswith("REMOTE:"):
        raise config.refuse("dataset_dir", f"Luthier fetches no {INFO_FILE}.", "Download it, and name its folder here.")
    root = translation.root_of(config, f"{name}/{INFO_FILE}")
    if root is None:
        cause = f"{Path(name, INFO_FILE)} describes the data sets, and is not there."
        raise config.refuse("dataset_dir", cause, "Name its folder here.")
    return read_config(root / name / INFO_FILE), root / name


def _sources(config: Translation, key: str, is_text: bool) -> list[dict[str, Any]]:
    """The sources for the names under `dataset` or `eval_dataset`."""
    names, most_rows = config.names(key), config.number("max_samples")
    if not names:
        return []
    catalogue, folder = _catalogue(config, names)
    found = []
    for name in names:
        if name not in catalogue:
            raise config.refuse(key, f"{folder / INFO_FILE} does not list {name}.", did_you_mean(name, catalogue))
        entry = config.part(f"dataset_info.{name}", catalogue[name], DATASET_RULES)
        source = _source(entry, folder, is_text, is_held_out=key == "eval_dataset")
        found.append(source | {"limit": min(filter(None, (most_rows, source["limit"])), default=None)})
    return found


OTHER_STAGES = {"rm": "reward modelling", "ppo": "reinforcement learning (PPO)"}
OBJECTIVES = {"sigmoid": "dpo", "ipo": "dpo", "orpo": "orpo", "simpo": "simpo"}
IS_INTERLEAVED = {"concat": False, "interleave_under": True, "interleave_over": True, "interleave_once": True}
GALORE = {"adamw": "galore", "adamw_8bit": "galore_8bit", "paged_adamw_8bit": "galore_8bit"}
TOKEN_KEYS = ("add_tokens", "add_special_tokens", "new_special_tokens")
NOT_TRAINING = "This config trains nothing. For its job, see `luthier chat`, `generate`, `eval` and `export`."


def _is_pretraining(config: Translation) -> bool:
    if feature := OTHER_STAGES.get(config.text("stage")):
        config.lacks("stage", feature, "Run this config in LLaMA-Factory.")
        config.require_supported()
    return bool(config.choice("stage", {"sft": False, "dpo": False, "kto": False, "pt": True}, "sft", "stage"))


def _require_training(config: Translation) -> None:
    does_other_work = any(config.peek(key) for key in ("do_predict", "do_eval", "export_dir", "infer_backend", "task"))
    does_train = config.peek("do_train")
    if does_train is False:
        raise config.refuse("do_train", "is false.", NOT_TRAINING)
    if does_other_work and not does_train and not config.peek("dataset"):
        raise config.refuse("dataset", "is missing.", NOT_TRAINING)
    config.required("dataset")


def _weighted(config: Translation, sources: list[dict[str, Any]]) -> list[dict[str, Any]]:
    weights = config.names("interleave_probs")
    if weights and len(weights) != len(sources):
        raise config.refuse("interleave_probs", f"needs one number for each of the {len(sources)} data sets.")
    if config.choice("mix_strategy", IS_INTERLEAVED, "concat", "strategy") and len(sources) > 1:
        config.remark("mix_strategy", "mixes by weight here, and an epoch has as many examples as all data sets.")
        weights = weights or ["1"] * len(sources)
    if not weights:
        return sources
    return [source | {"weight": weight} for source, weight in zip(sources, weights, strict=True)]


def _template(config: Translation) -> str | None:
    if config.take("enable_thinking") is False:
        config.remark("enable_thinking", "is not applied: reasoning is trained where the data has it.")
    if config.take("template") != "alpaca":
        return templates.named(config, "template")
    config.remark("template", "is the original Alpaca prompt here, which gives a row's input a heading of its own.")
    return "alpaca"


def _data(config: Translation, is_text: bool) -> dict[str, Any]:
    data: dict[str, Any] = {
        "sources": _weighted(config, _sources(config, "dataset", is_text)),
        "system": config.text("default_system"),
        "max_length": config.number("cutoff_len"),
        "stream": config.switch("streaming"),
        "order": "file" if config.switch("disable_shuffling") else "shuffle",
    }
    trains_prompts, masks_history = config.switch("train_on_prompt"), config.switch("mask_history")
    data["train_on"] = "all" if trains_prompts else "last" if masks_history else "answers"
    if is_text:
        config.ignore("template enable_thinking")
        return data | {"pack_text": config.switch("packing", True)}
    for key in ("packing", "neat_packing"):
        if config.switch(key):
            config.remark(key, "is not applied: a step is batch_size examples, so the run takes more, smaller steps.")
    return data | {"template": _template(config)}


def starting_adapter(config: Translation) -> str | None:
    adapters = config.names("adapter_name_or_path")
    if len(adapters) > 1 or (adapters and config.peek("create_new_adapter")):
        fix = "Merge with `luthier export`, and name the result as the model."
        config.lacks("adapter_name_or_path", "merging of adapters before training", fix)
    return adapters[0] if adapters else None


def quantization(config: Translation, bits: int | None) -> dict[str, Any]:
    kind = config.text("quantization_type")
    return {"bits": bits, "type": kind, "double": config.switch("double_quantization", True)}


def _method(config: Translation) -> dict[str, Any]:
    method = config.choice("finetuning_type", {"lora": "lora", "full": "full"}, "lora", "method")
    bits = config.number("quantization_bit") if config.is_on("quantization_bit") else None
    if bits:
        config.choice("quantization_method", dict.fromkeys(("bnb", "bitsandbytes")), "bnb", "quantization")
    config.ignore("quantization_method")
    if bits and method == "full":
        config.lacks("quantization_bit", "training of quantized weights themselves", "Set finetuning_type to lora.")
    return {
        "method": "qlora" if bits else method,
        "quantization": quantization(config, bits),
        "lora": {
            "rank": config.number("lora_rank", 8 if method == "lora" else None),
            "alpha": config.number("lora_alpha"),
            "dropout": config.number("lora_dropout"),
            **trainer_arguments.targets(config, "lora_target", "all"),
            "modules_to_save": config.names("additional_target"),
            "rslora": config.switch("use_rslora"),
            "dora": config.switch("use_dora"),
        },
    }


def _optimizer(config: Translation) -> dict[str, Any]:
    optimizer = trainer_arguments.optimizer(config)
    optimizer["lora_plus"] = config.number("loraplus_lr_ratio") or None
    if not config.switch("use_galore"):
        return optimizer
    if optimizer["name"] not in GALORE:
        config.lacks("optim", "GaLore with this optimizer", "Set it to adamw_torch.")
    if config.names("galore_target", "all") != ["all"]:
        config.lacks("galore_target", "GaLore on only some layers", "Set it to all.")
    if config.text("galore_proj_type", "std") != "std":
        config.lacks("galore_proj_type", "GaLore projection but std")
    if config.switch("galore_layerwise"):
        optimizer["max_grad_norm"] = 0  # Each layer is updated before the whole gradient's norm is known.
    galore = {
        "rank": config.number("galore_rank", 16),
        "update_gap": config.number("galore_update_interval", 200),
        "scale": config.number("galore_scale", 2.0),
    }
    return optimizer | {"name": GALORE.get(optimizer["name"]), "galore": galore}


def _preferences(config: Translation, stage: str | None) -> dict[str, Any]:
    if stage not in ("dpo", "kto"):
        return {}
    config.require_off("ref_model ref_model_adapters", "reference but the weights that a stage begins with")
    config.require_off("ld_alpha", "length-desensitized DPO")
    config.require_off("pref_bco_weight", "BCO term")
    if stage == "kto":
        config.require_off("pref_ftx", "supervised term for KTO")
    loss = {"beta": config.number("pref_beta", 0.1)}
    if stage == "kto":
        loss |= {"good_weight": config.number("kto_chosen_weight"), "bad_weight": config.number("kto_rejected_weight")}
        return {"objective": "kto", "loss": loss}
    objective = config.choice("pref_loss", OBJECTIVES, "sigmoid", "preference loss")
    loss["supervised"] = config.number("pref_ftx", 0) + (objective == "orpo")
    if objective == "dpo":
        loss |= {"variant": config.text("pref_loss"), "label_smoothing": config.number("dpo_label_smoothing")}
    elif objective == "simpo":
        loss["margin"] = config.number("simpo_gamma")
    return {"objective": objective, "loss": loss}


def translate(config: Translation, devices: int) -> dict[str, Any]:
    config.rules = RULES
    is_text = _is_pretraining(config)
    method, optimizer, start_from = _method(config), _optimizer(config), starting_adapter(config)
    _require_training(config)
    config.required("model_name_or_path")
    data, training = _data(config, is_text), trainer_arguments.training(config, devices)
    chores = trainer_arguments.schedule_of_chores(config, training)
    chores["eval"] |= {
        "data": _sources(config, "eval_dataset", is_text),
        "patience": trainer_arguments.patience(config, "early_stopping_steps", chores["eval"]),
    }
    rows = config.number("val_size", chores["eval"]["rows"])
    # Beside `eval_dataset`, `val_size: 0` only says that nothing more is held out.
    chores["eval"]["rows"] = chores["eval"]["rows"] if chores["eval"]["data"] and not rows else rows
    precision = trainer_arguments.precision(config)
    return {
        "model": {
            "name": config.text("model_name_or_path"),
            "revision": config.text("model_revision"),
            "start_from": start_from,
            "add_tokens": [token for key in TOKEN_KEYS for token in config.names(key)],
        },
        "data": data,
        **_preferences(config, config.text("stage")),
        **method,
        "training": training,
        "optimizer": optimizer,
        **chores,
        "runtime": {
            "precision": "bf16" if config.switch("pure_bf16") else precision,
            "activation_checkpointing": config.switch("gradient_checkpointing", None),
        },
        "out": config.text("output_dir"),
    }
