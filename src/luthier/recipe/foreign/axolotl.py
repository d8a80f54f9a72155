"""Axolotl's configs for supervised fine-tuning."""

from typing import Any

from luthier.recipe.foreign import trainer_arguments
from luthier.recipe.foreign.translation import Translation

FORMATS = {"alpaca": "alpaca", "chat_template": "chat", "sharegpt": "chat", "completion": "text", None: "auto"}


def _source(dataset: Translation) -> tuple[dict[str, Any], str]:
    source = {"path": dataset.required("path"), "subset": dataset.take("name"), "revision": dataset.take("revision")}
    source["split"], _, cut = str(dataset.take("split", dataset.take("train_on_split", ""))).partition("[")
    if cut:
        raise dataset.refuse("split", "slices are not read. Name the split alone, and use --limit.")
    files = dataset.names("data_files")
    if len(files) > 1:
        raise dataset.refuse("data_files", "should be one file or glob. List the data set once for each.")
    if files and source["path"] in ("json", "csv", "parquet", "text"):
        source["path"], files = files[0], []
    if dataset.names("roles_to_train", "assistant") not in (
        ["assistant"],
        ["gpt"],
        ["gpt", "assistant"],
        ["assistant", "gpt"],
    ):
        raise dataset.refuse(
            "roles_to_train", "only the assistant can be picked out. For all turns, use train_on_inputs."
        )
    kind = dataset.choice("type", FORMATS, None)
    names = {str(old): new for new, old in dataset.part("message_property_mappings").take_all().items()}
    names |= {str(old): new for new in ("role", "content") if (old := dataset.take(f"message_field_{new}"))}
    names |= {
        str(old): new
        for new, olds in dataset.part("roles").take_all().items()
        for old in (olds if isinstance(olds, list) else [olds])
    }
    columns = {}
    if column := dataset.take("field_messages"):
        columns = {"messages": column, "tools": dataset.take("field_tools", "tools")}
    elif kind == "text":
        columns = {"text": dataset.take("field", "text")}
    return source | {
        "split": source["split"] or None,
        "files": files[0] if files else None,
        "turn_names": names,
        "columns": columns,
    }, kind


def _per_epoch(config: Translation, key: str, training: dict[str, Any]) -> float | None:
    times = config.number(key, 0) * training.get("epochs", 1)
    return 1 / times if times > 1 else None


def translate(config: Translation, devices: int) -> dict[str, Any]:
    config.forbid(
        "rl",
        "reward_model",
        "pretraining_dataset",
        "relora_steps",
        "gptq",
        cause="only supervised fine-tuning is supported.",
    )
    config.required("datasets")
    sources, kinds = zip(*map(_source, config.items("datasets")), strict=True)
    if "alpaca" in kinds and len(set(kinds)) > 1:
        config.remark(
            "datasets", "mixes types, so its Alpaca rows go through the chat template, not the Alpaca prompt."
        )
    training = trainer_arguments.training(
        config, devices, "micro_batch_size", "num_epochs", micro_batch_size=1, num_epochs=1
    )
    chores = trainer_arguments.schedule_of_chores(config, training)
    chores["eval"]["data"] = [_source(dataset)[0] for dataset in config.items("test_datasets")]
    chores["eval"] |= {
        "rows": None if chores["eval"]["data"] else config.number("val_set_size"),
        "patience": config.number("early_stopping_patience"),
    }
    for section, key in (("eval", "evals_per_epoch"), ("checkpoints", "saves_per_epoch")):
        chores[section]["every"] = chores[section]["every"] or _per_epoch(config, key, training)
    if project := config.take("wandb_project"):
        chores["trackers"]["wandb"] = {"project": project}
    chores["trackers"]["tensorboard"] |= config.switch("use_tensorboard")
    if config.take("sample_packing"):
        config.remark(
            "sample_packing", "has no effect: packs never have padding here, and a step is batch_size examples."
        )
    if config.take("chat_template", "tokenizer_default") != "tokenizer_default":
        config.remark("chat_template", "has no effect: the tokenizer's own chat template is used.")
    config.remark("trust_remote_code", "has no effect from a converted config. Use --set model.trust_remote_code=true.")
    adapter = config.choice("adapter", {"lora": "lora", "qlora": "qlora", None: "full"}, None)
    four_bit, eight_bit = config.switch("load_in_4bit"), config.switch("load_in_8bit")
    if adapter == "full" and (four_bit or eight_bit):
        raise config.refuse(
            "adapter", "is missing, and quantized weights cannot be trained themselves. Set it to qlora."
        )
    targets = config.names("lora_target_modules")
    return {
        "model": {
            "name": config.required("base_model"),
            "revision": config.take("revision_of_model"),
            "tokenizer": config.take("tokenizer_config"),
            "start_from": config.take("lora_model_dir"),
            "add_tokens": config.names("tokens"),
            "config": config.take("overrides_of_model_config"),
        },
        "data": {
            "sources": list(sources),
            "format": kinds[0] if len(set(kinds)) == 1 else "auto",
            "template": "alpaca" if set(kinds) == {"alpaca"} else None,
            "max_length": config.number("sequence_len"),
            "overlong": "cut" if config.take("excess_length_strategy") == "truncate" else "drop",
            "train_on": "all" if config.switch("train_on_inputs") else "answers",
        },
        "method": "qlora" if adapter == "lora" and (four_bit or eight_bit) else adapter,
        "quantization": {"bits": 8 if eight_bit else 4},
        "lora": {
            "rank": config.number("lora_r"),
            "alpha": config.number("lora_alpha"),
            "dropout": config.number("lora_dropout"),
            "target_modules": [] if config.switch("lora_target_linear") else targets,
            "modules_to_save": config.names("lora_modules_to_save"),
            "rslora": config.switch("peft_use_rslora"),
            "dora": config.switch("peft_use_dora"),
        },
        "training": training,
        "optimizer": trainer_arguments.optimizer(
            config, "optimizer", "lr_scheduler", lr_scheduler="cosine", warmup_ratio=0.03
        ),
        **chores,
        "runtime": {
            "precision": trainer_arguments.precision(config),
            "activation_checkpointing": bool(config.take("gradient_checkpointing")) or None,
        },
        "out": config.take("output_dir"),
    }
