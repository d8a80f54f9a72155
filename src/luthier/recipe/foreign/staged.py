"""The YAML config of a script that trains LoRA in named stages."""

from typing import Any

from luthier.recipe.foreign import lora_targets, trainer_arguments
from luthier.recipe.foreign.translation import Translation

PRECISIONS = {None: "auto", "auto": "auto", "float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
IMPLIED = {"weight_decay": 0.1, "warmup_ratio": 0.05, "seed": 3407, "epochs": 1}


def _inherited(config: Translation) -> dict[str, Any]:
    """What the top of the config sets for every stage that does not set it."""
    optimizers = {name: name for name in trainer_arguments.OPTIMIZERS}
    return {
        "optim": config.choice("optim", optimizers, "adamw_8bit", "optimizer"),
        "scheduler": config.choice("scheduler", trainer_arguments.SCHEDULES, "constant_with_warmup", "schedule"),
        "neftune_noise_alpha": config.number("neftune_noise_alpha", 5),
        "save_steps": config.number("save_steps", 30),
    }


def _stage(stage: Translation, devices: int, defaults: dict[str, Any]) -> dict[str, Any]:
    for key in ("learning_rate", "batch_size"):
        stage.required(key)
    rank = stage.number("lora_rank", 16)
    return {
        "lora": {"rank": rank, "alpha": rank, "rslora": True, **lora_targets.targets(stage, "target_layers")},
        "training": trainer_arguments.training(stage, devices, "batch_size", "epochs", **defaults),
        "optimizer": trainer_arguments.optimizer(stage, "optim", "scheduler", **defaults),
        "checkpoints": {"every": stage.number("save_steps", defaults["save_steps"])},
    }


def translate(config: Translation, devices: int) -> dict[str, Any]:
    dataset, name, base = config.part("dataset"), config.required("model_name"), config.required("base_model")
    defaults = IMPLIED | _inherited(config)
    tokenizer, project = config.take("tokenizer_model", base), config.take("wandb_project")
    precision = config.choice("dtype", PRECISIONS, None, "precision")
    config.ignore("architecture")
    dataset.ignore("name")
    return {
        "model": {"name": base, "tokenizer": None if tokenizer == base else tokenizer},
        "data": {
            "sources": [dataset.required("filepath")],
            "format": "text",
            "pack_text": False,
            "max_length": config.number("context_length"),
            "train_on": "answers" if dataset.take("type") == "completion" else "all",
        },
        "eval": {"data": dataset.take("testpath")},
        "method": "qlora" if config.switch("load_in_4bit") else "lora",
        "runtime": {"precision": precision},
        "trackers": {"wandb": project and {"project": project, "name": str(name)}},
        "stages": [_stage(stage, devices, defaults) for stage in config.items("stages")],
        "export": [
            {"to": "adapter", "out": f"{name}-lora"},
            {"to": "merged", "out": str(name), "dtype": "fp16" if precision == "fp16" else "bf16"},
        ],
    }
