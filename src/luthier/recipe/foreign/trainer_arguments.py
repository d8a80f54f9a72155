"""The keys of Transformers' `TrainingArguments`, which most foreign configs share."""

import re
from collections.abc import Mapping
from typing import Any, get_args

from luthier.recipe.foreign.translation import KeyRules, Translation
from luthier.recipe.schema import ScheduleName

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


FOUR_BIT_ADAMW = ("adamw_torch_4bit", "ao_adamw_4bit")
OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_apex_fused", "adamw_torch_npu_fused", "adamw_torch_xla"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "ao_adamw_8bit"), "adamw_8bit"),
    **dict.fromkeys(FOUR_BIT_ADAMW, "adamw_8bit"),
    "paged_adamw_8bit": "paged_adamw_8bit",
    "adafactor": "adafactor",
    **dict.fromkeys(("galore_adamw", "galore_adamw_layerwise"), "galore"),
    **dict.fromkeys(("galore_adamw_8bit", "galore_adamw_8bit_layerwise"), "galore_8bit"),
}
SCHEDULES = {name: name for name in get_args(ScheduleName)}
GALORE_ARGUMENTS = {"rank": "rank", "update_proj_gap": "update_gap", "scale": "scale"}
WHOLE_BLOCKS = ({"attn", "mlp"}, {"self_attn", "mlp"}, {"all-linear"}, {"all_linear"})


def precision(config: Translation, default: str = "auto") -> str:
    if config.take("bf16") == "auto":
        return "fp16" if config.switch("fp16") else "auto"
    bf16 = config.take("bf16") == "full" or config.switch("bf16", None)
    fp16 = config.switch("fp16", None)
    if bf16 and fp16:
        raise config.refuse("bf16", "and fp16 are both true.", "Keep one.")
    if bf16 or fp16:
        return "bf16" if bf16 else "fp16"
    if fp16 is False and (bf16 is False or default != "auto"):
        return "fp32"
    return default


def _optimizer_arguments(config: Translation) -> Translation:
    """The values in `optim_args`, which is a mapping or text such as `rank=64, scale=0.1`."""
    given = config.take("optim_args") or {}
    if not isinstance(given, Mapping):
        pairs = (pair.partition("=") for pair in config.names("optim_args"))
        given = {name.strip(): value for name, _, value in pairs}
    return config.part("optim_args", given)


def _galore(config: Translation, arguments: Translation) -> dict[str, Any]:
    targets = {name.strip(".*") for name in config.names("optim_target_modules", "all-linear")}
    if not any(whole <= targets for whole in WHOLE_BLOCKS):
        config.lacks("optim_target_modules", "GaLore on only some layers", "Set it to [attn, mlp].")
    if arguments.text("proj_type", "std") != "std":
        arguments.lacks("proj_type", "GaLore projection but std")
    return {new: arguments.number(old) for old, new in GALORE_ARGUMENTS.items()}


def optimizer(
    config: Translation, name_key: str = "optim", schedule_key: str = "lr_scheduler_type", **defaults: Any
) -> dict[str, Any]:
    name = config.choice(name_key, OPTIMIZERS, defaults.get(name_key, "adamw_torch"), "optimizer")
    if config.take(name_key, defaults.get(name_key)) in FOUR_BIT_ADAMW:
        config.remarks.append(f"{name_key} keeps AdamW's state in 4 bits. Here it has 8, which takes more memory.")
    arguments = _optimizer_arguments(config)
    galore = _galore(config, arguments) if name.startswith("galore") else None
    arguments.ignore("bf16_stochastic_round")  # Trained weights are fp32 here.
    for key in arguments.unread():
        if not arguments.rules.knows(key):
            arguments.lacks(key, "such argument for this optimizer")
    ratio = config.number("warmup_ratio", defaults.get("warmup_ratio", 0))
    return {
        "name": name,
        "lr": config.number("learning_rate", defaults.get("learning_rate", 5e-5)),
        "schedule": config.choice(schedule_key, SCHEDULES, defaults.get(schedule_key, "linear"), "schedule"),
        "schedule_options": config.take("lr_scheduler_kwargs") or None,
        "warmup": config.number("warmup_steps") or min(ratio, 0.999999),
        "weight_decay": config.number("weight_decay", defaults.get("weight_decay", 0)),
        "max_grad_norm": config.number("max_grad_norm", defaults.get("max_grad_norm", 1)),
        "betas": [config.number("adam_beta1", 0.9), config.number("adam_beta2", 0.999)],
        "eps": config.number("adam_epsilon"),
        "galore": galore,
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
    length = {"steps": steps} if steps > 0 else {"epochs": epochs}
    return length | {
        "batch_size": config.number(batch_key, defaults.get(batch_key, 8)) * accumulation * devices,
        "seed": config.number("seed", defaults.get("seed", 42)),
        "neftune_alpha": config.number("neftune_noise_alpha", defaults.get("neftune_noise_alpha")),
    }


def _interval(strategy: Any, steps: Any, length: dict[str, Any]) -> Any:
    if strategy == "epoch" and length.get("epochs", 0) > 1:
        return 1 / length["epochs"]
    return steps or None if strategy in (None, "steps") else None


def _keeps_best(config: Translation, default: bool) -> bool:
    keeps_best: bool = config.switch("load_best_model_at_end", default)
    metric = str(config.peek("metric_for_best_model") or "loss")
    if keeps_best and not metric.endswith("loss"):
        config.lacks("metric_for_best_model", "way to pick the best step but by its loss", "Set it to eval_loss.")
    return keeps_best


def schedule_of_chores(config: Translation, length: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Evaluation, checkpoints and trackers."""
    strategy = config.take("eval_strategy", config.take("evaluation_strategy", defaults.get("eval_strategy")))
    reports = config.names("report_to", defaults.get("report_to", ()))
    if others := [name for name in reports if name not in ("tensorboard", "wandb", "none", "all")]:
        config.remark("report_to", f"names {', '.join(others)}, which has no effect here.")
    refuse_resuming(config)
    eval_steps, save_steps = (config.number(key, defaults.get(key)) for key in ("eval_steps", "save_steps"))
    return {
        "eval": {
            "rows": 0 if strategy in ("no", False) else None,
            "every": _interval(strategy, eval_steps, length),
            "keep_best": _keeps_best(config, defaults.get("load_best_model_at_end", False)),
        },
        "checkpoints": {
            "every": _interval(config.take("save_strategy"), save_steps, length),
            "keep": config.number("save_total_limit", defaults.get("save_total_limit")) or None,
        },
        "trackers": {
            "tensorboard": bool({"tensorboard", "all"} & set(reports)),
            "wandb": {"name": config.text("run_name") or None} if {"wandb", "all"} & set(reports) else None,
            "every": config.number("logging_steps") or None,
        },
    }


def refuse_resuming(config: Translation) -> None:
    fix = "Remove it. Go on from its weights with --start-from, or from a run with `luthier resume RUN`."
    config.require_off("resume_from_checkpoint", "way to resume another tool's run", fix)


def patience(config: Translation, key: str, evaluation: dict[str, Any]) -> int | None:
    """Early stopping, which needs evaluations during the run."""
    count: int | None = config.number(key)
    if count and not evaluation["every"]:
        config.remark(key, "is not applied: nothing is evaluated during the run. Set eval_steps.")
        return None
    return count or None


PATTERN_SIGNS = re.compile(r"[\\^$*+?()\[\]{}|]")
EVERY_LINEAR_LAYER = (["all"], ["all-linear"])


def targets(config: Translation, key: str, default: str = "") -> dict[str, Any]:
    """The key as `target_modules` or `target_pattern`."""
    items = config.texts(key, default)
    if not any(map(PATTERN_SIGNS.search, items)):
        names = config.names(key, default)
        return {"target_modules": [] if names in EVERY_LINEAR_LAYER else names}
    # A plain name among patterns stands for the end of a layer's name, as it does in a list of names.
    patterns = [item if PATTERN_SIGNS.search(item) else rf"(.*\.)?{re.escape(item)}" for item in items]
    pattern = patterns[0] if len(patterns) == 1 else "|".join(f"(?:{each})" for each in patterns)
    try:
        re.compile(pattern)
    except re.error as error:
        raise config.refuse(key, f"is not a regular expression ({error.msg}).", "Correct it, or list names.") from None
    return {"target_pattern": pattern}
