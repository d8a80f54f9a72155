"""The keys of Transformers' `TrainingArguments`, which most foreign configs share."""

from typing import Any

from luthier.recipe.foreign.translation import Translation

OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    "paged_adamw_8bit": "paged_adamw_8bit",
    "adafactor": "adafactor",
    "galore_adamw": "galore",
    "galore_adamw_8bit": "galore_8bit",
}


def precision(config: Translation, default: str = "auto") -> str:
    bf16, fp16 = config.take("bf16"), config.take("fp16")
    if bf16 is True and fp16 is True:
        raise config.refuse("bf16", "and fp16 are both true. Keep one.")
    if bf16 is True or fp16 is True:
        return "bf16" if bf16 is True else "fp16"
    return "auto" if bf16 == "auto" else "fp32" if fp16 is False and (bf16 is False or default != "auto") else default


def optimizer(
    config: Translation, name_key: str = "optim", schedule_key: str = "lr_scheduler_type", **defaults: Any
) -> dict[str, Any]:
    ratio = config.number("warmup_ratio", defaults.get("warmup_ratio", 0))
    return {
        "name": config.choice(name_key, OPTIMIZERS, defaults.get(name_key, "adamw_torch")),
        "lr": config.number("learning_rate", defaults.get("learning_rate", 5e-5)),
        "schedule": config.take(schedule_key, defaults.get(schedule_key, "linear")),
        "schedule_options": config.take("lr_scheduler_kwargs"),
        "warmup": config.number("warmup_steps") or min(ratio, 0.999999),
        "weight_decay": config.number("weight_decay", defaults.get("weight_decay", 0)),
        "max_grad_norm": config.number("max_grad_norm", defaults.get("max_grad_norm", 1)),
        "betas": [config.number("adam_beta1", 0.9), config.number("adam_beta2", 0.999)],
        "eps": config.number("adam_epsilon"),
    }


def training(
    config: Translation,
    devices: int,
    batch_key: str = "per_device_train_batch_size",
    epochs_key: str = "num_train_epochs",
    **defaults: Any,
) -> dict[str, Any]:
    steps, epochs = config.number("max_steps", -1), config.number(epochs_key, defaults.get(epochs_key, 3))
    accumulation = config.number("gradient_accumulation_steps", defaults.get("gradient_accumulation_steps", 1))
    return {
        "steps" if steps > 0 else "epochs": steps if steps > 0 else epochs,
        "batch_size": config.number(batch_key, defaults.get(batch_key, 8)) * accumulation * devices,
        "seed": config.number("seed", defaults.get("seed", 42)),
        "neftune_alpha": config.number("neftune_noise_alpha", defaults.get("neftune_noise_alpha")),
    }


def _interval(strategy: Any, steps: Any, length: dict[str, Any]) -> Any:
    if strategy == "epoch" and length.get("epochs", 0) > 1:
        return 1 / length["epochs"]
    return steps or None if strategy in (None, "steps") else None


def schedule_of_chores(config: Translation, length: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Evaluation, checkpoints and trackers."""
    strategy = config.take("eval_strategy", config.take("evaluation_strategy", defaults.get("eval_strategy")))
    reports = config.names("report_to", defaults.get("report_to", ()))
    if others := [name for name in reports if name not in ("tensorboard", "wandb", "none", "all")]:
        config.remark("report_to", f"names {', '.join(others)}, which has no effect here.")
    config.forbid("resume_from_checkpoint", cause="is not read. Go on with `luthier resume RUN`, or use --start-from.")
    eval_steps, save_steps = (config.number(key, defaults.get(key)) for key in ("eval_steps", "save_steps"))
    return {
        "eval": {
            "rows": 0 if strategy in ("no", False) else None,
            "every": _interval(strategy, eval_steps, length),
            "keep_best": config.switch("load_best_model_at_end", defaults.get("load_best_model_at_end", False)),
        },
        "checkpoints": {
            "every": _interval(config.take("save_strategy"), save_steps, length),
            "keep": config.number("save_total_limit", defaults.get("save_total_limit")) or None,
        },
        "trackers": {
            "tensorboard": bool({"tensorboard", "all"} & set(reports)),
            "wandb": {} if {"wandb", "all"} & set(reports) else None,
        },
    }
