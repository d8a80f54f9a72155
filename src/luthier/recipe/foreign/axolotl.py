"""Axolotl's configs for supervised fine-tuning, preference tuning and continued pre-training."""

from typing import Any

from luthier.recipe.foreign import axolotl_data, axolotl_keys, axolotl_model, preferences, report, trainer_arguments
from luthier.recipe.foreign.axolotl_data import Dataset
from luthier.recipe.foreign.translation import Translation

OTHER_JOBS = {
    "reward_model": "reward modelling",
    "process_reward_model": "reward modelling",
}
OVERLONG = {"drop": "drop", "truncate": "cut", "raise": "error"}
WEIGHT_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _require_known_job(config: Translation) -> None:
    for key, feature in OTHER_JOBS.items():
        if config.is_on(key):
            config.lacks(key, feature, "Run this config in Axolotl.")
    if config.refusals:
        report.require_supported(config)  # The data sets of such a job would only add noise to the message.
    for key in ("model_type", "type_of_model"):
        if str(config.peek(key)).endswith("Classification"):
            config.lacks(key, "classification heads")
    if config.peek("processor_type") and config.peek("skip_prepare_dataset"):
        config.lacks("processor_type", "training on images or audio", "Remove it if the data is only text.")
    plugins = [name.rpartition(".")[2] for name in config.names("plugins")]
    for plugin in plugins:
        if plugin not in axolotl_keys.IDLE_PLUGINS:
            config.lacks("plugins", f"counterpart of {plugin:.60}")
    if plugins:
        config.remark("plugins", "has no effect: these only change speed, memory or logging.")


def _data(config: Translation, datasets: list[Dataset], held_out: list[Dataset]) -> dict[str, Any]:
    formats = {dataset.format for dataset in datasets + held_out}
    sources = axolotl_data.sources(datasets)
    is_merged = len(datasets) > 1 and config.peek("shuffle_merged_datasets") is not False
    return {
        "sources": sources,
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
    training = trainer_arguments.training(
        config, devices, "micro_batch_size", "num_epochs", micro_batch_size=1, num_epochs=1
    )
    if per_device := config.number("batch_size"):
        if config.take("gradient_accumulation_steps") and per_device * devices != training["batch_size"]:
            raise config.refuse("batch_size", "is not micro_batch_size x gradient_accumulation_steps.", "Remove it.")
        training["batch_size"] = per_device * devices
    return training


def _optimizer(config: Translation) -> dict[str, Any]:
    usual_warmup = 0.03 if config.take("warmup_steps") is None else 0
    optimizer = trainer_arguments.optimizer(
        config, "optimizer", "lr_scheduler", lr_scheduler="cosine", warmup_ratio=usual_warmup
    )
    optimizer["lora_plus"] = config.number("loraplus_lr_ratio") or None
    if optimizer["schedule"] != "cosine":
        config.ignore("cosine_min_lr_ratio")
    elif floor := config.number("cosine_min_lr_ratio"):
        optimizer |= {"schedule": "cosine_with_min_lr", "schedule_options": {"min_lr_rate": floor}}
    return optimizer


def _per_epoch(config: Translation, key: str, training: dict[str, Any]) -> float | None:
    times = config.number(key, 0) * training.get("epochs", 1)
    return 1 / times if times > 1 else None


def _chores(config: Translation, training: dict[str, Any], held_out: list[Dataset]) -> dict[str, Any]:
    chores = trainer_arguments.schedule_of_chores(config, training)
    for section, key in (("eval", "evals_per_epoch"), ("checkpoints", "saves_per_epoch")):
        per_epoch = _per_epoch(config, key, training)
        chores[section]["every"] = chores[section]["every"] or per_epoch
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
    config.rules = axolotl_keys.RULES
    objective = preferences.of_axolotl(config)
    _require_known_job(config)
    key = "pretraining_dataset" if config.is_on("pretraining_dataset") else "datasets"
    config.required(key)
    config.ignore("datasets")  # Axolotl reads only the pre-training data if both are given.
    datasets, held_out = axolotl_data.read(config, key), axolotl_data.read(config, "test_datasets")
    if not datasets:
        raise config.refuse(key, "is empty.", "List a data set in it.")
    data, training = _data(config, datasets, held_out), _training(config, devices)
    return {
        "model": axolotl_model.model(config, is_chat=data["format"] == "chat" or bool(objective)),
        "data": data,
        **objective,
        **axolotl_model.method(config),
        "training": training,
        "optimizer": _optimizer(config),
        **_chores(config, training, held_out),
        "runtime": {
            "precision": _precision(config),
            "activation_checkpointing": config.is_on("gradient_checkpointing") or None,
        },
        "out": config.text("output_dir"),
    }
