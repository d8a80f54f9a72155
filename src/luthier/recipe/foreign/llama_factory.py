"""LLaMA-Factory's configs for supervised fine-tuning, preference tuning and continued pre-training."""

from typing import Any

from luthier.recipe.foreign import (
    llama_factory_data,
    llama_factory_keys,
    preferences,
    report,
    templates,
    trainer_arguments,
)
from luthier.recipe.foreign.translation import Translation

OTHER_STAGES = {
    "rm": "reward modelling",
    "ppo": "reinforcement learning (PPO)",
}
IS_INTERLEAVED = {"concat": False, "interleave_under": True, "interleave_over": True, "interleave_once": True}
GALORE = {"adamw": "galore", "adamw_8bit": "galore_8bit", "paged_adamw_8bit": "galore_8bit"}
NOT_TRAINING = "This config trains nothing. For its job, see `luthier chat`, `generate`, `eval` and `export`."


def _is_pretraining(config: Translation) -> bool:
    if feature := OTHER_STAGES.get(config.text("stage")):
        config.lacks("stage", feature, "Run this config in LLaMA-Factory.")
        report.require_supported(config)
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


def _train_on(config: Translation) -> str:
    trains_prompts, masks_history = config.switch("train_on_prompt"), config.switch("mask_history")
    if trains_prompts:
        return "all"
    return "last" if masks_history else "answers"


def _data(config: Translation, is_text: bool) -> dict[str, Any]:
    data = {
        "sources": _weighted(config, llama_factory_data.sources(config, "dataset", is_text)),
        "system": config.text("default_system"),
        "max_length": config.number("cutoff_len"),
        "stream": config.switch("streaming"),
        "order": "file" if config.switch("disable_shuffling") else "shuffle",
        "train_on": _train_on(config),
    }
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
        "quantization": {
            "bits": bits,
            "type": config.text("quantization_type"),
            "double": config.switch("double_quantization", True),
        },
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


def translate(config: Translation, devices: int) -> dict[str, Any]:
    config.rules = llama_factory_keys.RULES
    is_text = _is_pretraining(config)
    method, optimizer, start_from = _method(config), _optimizer(config), starting_adapter(config)
    _require_training(config)
    config.required("model_name_or_path")
    data, training = _data(config, is_text), trainer_arguments.training(config, devices)
    chores = trainer_arguments.schedule_of_chores(config, training)
    chores["eval"] |= {
        "data": llama_factory_data.sources(config, "eval_dataset", is_text),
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
            "add_tokens": [
                token
                for key in ("add_tokens", "add_special_tokens", "new_special_tokens")
                for token in config.names(key)
            ],
        },
        "data": data,
        **preferences.of_llama_factory(config, config.text("stage")),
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
