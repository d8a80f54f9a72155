"""LLaMA-Factory's v1 configs, which have a top-level `model` and sections such as `peft_config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from luthier.recipe.files import read_config
from luthier.recipe.foreign import llama_factory, templates, trainer_arguments, translation
from luthier.recipe.foreign.translation import KeyRules, Translation

RULES = KeyRules(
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
ADAPTER_RULES = KeyRules(idle="export_* infer_dtype freeze_* cast_trainable_params_to_fp32")
CONVERTERS = dict.fromkeys((None, "alpaca", "sharegpt"))  # Luthier tells these shapes by their columns.
IS_LOCAL = {"hf_hub": False, "local": True}
IS_DYNAMIC = {"normal": False, "padding_free": False, "dynamic_batching": True, "dynamic_padding_free": True}
TORCH_WEIGHT_DECAY = 0.01


def _source(entry: Translation, root: Path) -> dict[str, Any]:
    entry.required("path")
    path, is_local = entry.text("path"), entry.choice("source", IS_LOCAL, "hf_hub", "data source")
    if entry.text("converter") == "pair":
        fix = "Use LLaMA-Factory's usual one, with stage: dpo."
        entry.lacks("converter", "preference tuning from this format", fix)
    else:
        entry.choice("converter", CONVERTERS, None, "converter")
    if entry.number("weight", 1) != 1:
        entry.lacks("weight", "resampling of a data set", "Remove it, and give the recipe's sources weights.")
    entry.remark("size", "takes the first rows here, not a random sample, and repeats none.")
    return {
        "path": str(root / path) if is_local else path,
        "split": entry.text("split", None if is_local else "train"),
        "limit": entry.number("size"),
    }


def _data(config: Translation, key: str) -> dict[str, Any]:
    """The sources for a key that names data, or a YAML file that lists data sets."""
    name = config.text(key)
    if name is None:
        return {"sources": []}
    root = translation.root_of(config, name)
    if not name.endswith((".yaml", ".yml")):
        source = {"path": str(root / name) if root else name}
        return {"sources": [source | {"split": "train" if translation.is_hub_name(config, name) else None}]}
    if root is None:
        raise config.refuse(key, f"{name} lists the data sets, and is not there.", "Give the path of a local copy.")
    entries = [config.part(f"{key}.{title}", entry or {}) for title, entry in read_config(root / name).items()]
    streams = [entry.switch("streaming") for entry in entries]
    return {"sources": [_source(entry, root) for entry in entries], "stream": any(streams)}


def _method(config: Translation, adapter: Translation) -> dict[str, Any]:
    quantization = config.part("quant_config", rules=KeyRules(idle="compute_dtype"))
    if not adapter.source:
        if quantization.source:
            config.lacks("quant_config", "training of quantized weights themselves", "Add a peft_config for LoRA.")
        return {"method": "full"}
    adapter.choice("name", {"lora": "lora"}, "lora", "method")
    kind = quantization.choice("name", {"auto": "auto", "bnb": "bnb"}, "auto", "quantization")
    bits = quantization.number("quantization_bit", 4 if kind == "bnb" else None)
    return {
        "method": "qlora" if bits else "lora",
        "quantization": llama_factory.quantization(quantization, bits),
        "lora": {
            "rank": adapter.number("r", 8),
            "alpha": adapter.number("lora_alpha", 16),
            "dropout": adapter.number("lora_dropout", 0.05),
            **trainer_arguments.targets(adapter, "target_modules", "all"),
            "modules_to_save": adapter.names("modules_to_save"),
            "rslora": adapter.switch("use_rslora"),
            "dora": adapter.switch("use_dora"),
        },
    }


def _training(config: Translation, devices: int) -> dict[str, Any]:
    distribution = config.peek("dist_config")
    sharing = config.peek("cp_size") or (distribution.get("cp_size") if isinstance(distribution, Mapping) else 1)
    if isinstance(sharing, int) and sharing > 1:  # These devices share their examples.
        devices = max(1, devices // sharing)
    if config.choice("batching_strategy", IS_DYNAMIC, "normal", "strategy"):
        config.remark("batching_strategy", "is not applied: a step is batch_size examples, not a number of tokens.")
    training = trainer_arguments.training(config, devices, "micro_batch_size", micro_batch_size=1)
    return training | {"batch_size": config.number("global_batch_size", training["batch_size"])}


def _checkpoints(config: Translation, training: dict[str, Any]) -> dict[str, Any]:
    every, epochs_between = config.number("save_steps"), config.number("save_epochs")
    if epochs_between and epochs_between < training.get("epochs", 0):
        every = epochs_between / training["epochs"]
    return {"every": every or None, "keep": config.number("save_total_limit") or None}


def translate(config: Translation, devices: int) -> dict[str, Any]:
    config.rules = RULES
    config.choice("model_class", {"llm": "llm"}, "llm", "training for the model class")
    trainer_arguments.refuse_resuming(config)
    adapter = config.part("peft_config", rules=ADAPTER_RULES)
    method, training = _method(config, adapter), _training(config, devices)
    if not config.text("train_dataset"):
        config.require_no_typos()
        raise config.refuse("train_dataset", "is missing.", llama_factory.NOT_TRAINING)
    config.required("model")
    return {
        "model": {"name": config.text("model"), "start_from": llama_factory.starting_adapter(adapter)},
        "data": _data(config, "train_dataset")
        | {"template": templates.named(config, "template"), "max_length": config.number("cutoff_len", 2048)},
        **method,
        "training": training,
        "optimizer": {
            "lr": config.number("learning_rate", 1e-4),
            "schedule": "constant",
            "warmup": 0,
            "weight_decay": TORCH_WEIGHT_DECAY,
            "max_grad_norm": config.number("max_grad_norm", 1),
        },
        "eval": {"data": _data(config, "eval_dataset")["sources"]},
        "checkpoints": _checkpoints(config, training),
        "runtime": {
            "precision": {True: "bf16", False: "fp32", None: "auto"}[config.switch("bf16", None)],
            "activation_checkpointing": config.switch("enable_activation_checkpointing", None),
        },
        "out": config.text("output_dir"),
    }
