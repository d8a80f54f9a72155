"""The configs of three training scripts: QLoRA in the cloud, distillation, and LoRA in named stages."""

from typing import Any

from luthier.recipe.foreign import trainer_arguments
from luthier.recipe.foreign.translation import Translation

CLOUD_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "learning_rate": 2e-5,
    "lr_scheduler_type": "cosine",
    "warmup_ratio": 0.03,
    "weight_decay": 0.01,
    "max_grad_norm": 0.3,
    "save_steps": 200,
    "save_total_limit": 3,
    "eval_steps": 200,
    "load_best_model_at_end": True,
    "report_to": ["tensorboard"],
}


def translate_cloud(config: Translation, devices: int) -> dict[str, Any]:
    """A JSON config with sections such as `training_config`."""
    sections = ("model", "training", "hardware", "quantization", "lora", "dataset")
    model, arguments, hardware, quantization, lora, dataset = (config.part(f"{name}_config") for name in sections)
    arguments.rules = trainer_arguments.RULES
    model.ignore("use_cache")
    quantization.ignore("bnb_4bit_compute_dtype")
    lora.ignore("task_type")
    training = trainer_arguments.training(arguments, devices, **CLOUD_DEFAULTS)
    rope = model.take("rope_scaling")
    four_bit, eight_bit = quantization.switch("load_in_4bit", True), quantization.switch("load_in_8bit")
    order = dataset.take("sort_by_field", "prompt_number")
    return {
        "model": {
            "name": model.required("model_name_or_path"),
            "config": {"rope_scaling": rope} if rope else None,
            "attention": hardware.take("attn_implementation", "eager"),
        },
        "data": {"order": f"by:{order}" if order else "file", "train_on": "all", "pack_text": False},
        "method": "qlora" if four_bit or eight_bit else "lora",
        "quantization": {
            "bits": 8 if eight_bit else 4,
            "type": quantization.take("bnb_4bit_quant_type"),
            "double": quantization.switch("bnb_4bit_use_double_quant", True),
        },
        "lora": {
            "rank": lora.number("r", 16),
            "alpha": lora.number("lora_alpha", 32),
            "dropout": lora.number("lora_dropout", 0.05),
            "bias": lora.take("bias"),
            **trainer_arguments.targets(lora, "target_modules", "q_proj,k_proj,v_proj,o_proj"),
        },
        "training": training,
        "optimizer": trainer_arguments.optimizer(arguments, **CLOUD_DEFAULTS),
        **trainer_arguments.schedule_of_chores(arguments, training, **CLOUD_DEFAULTS),
        "runtime": {
            "precision": trainer_arguments.precision(hardware, "fp16"),
            "activation_checkpointing": hardware.switch("gradient_checkpointing", True),
        },
        "markers": {"while_training": "TRAINING_ACTIVE", "when_done": "RESEARCH_TRAINING_ONLY"},
        "export": [
            # An adapter would lose the scaling.
            {"to": "merged", "out": "{run}/merged"} if rope else {"to": "adapter", "out": "{run}/lora_adapter"},
            {"to": "tokenizer", "out": "{run}/tokenizer"},
            {"to": "recipe", "out": "{run}/training_config.json"},
        ],
    }


def _share_of_run(config: Translation, key: str) -> Any:
    share = config.number(key)
    return share if share and share < 1 else None


def translate_distillation(config: Translation, devices: int) -> dict[str, Any]:
    """A YAML config with `models`, `dataset` and `distillation`."""
    names = ("models", "dataset", "distillation", "training", "training_aux")
    models, dataset, loss, arguments, auxiliary = map(config.part, names)
    arguments.rules = trainer_arguments.RULES
    logging = _share_of_run(auxiliary, "logging_steps_fraction")
    config.ignore("project_name")
    config.part("model_config").ignore("use_flash_attention")
    training = trainer_arguments.training(arguments, devices, num_train_epochs=auxiliary.number("num_train_epochs", 3))
    chores, corpus = trainer_arguments.schedule_of_chores(arguments, training), dataset.required("name")
    chores["eval"]["rows"] = dataset.number("eval_samples")
    for section, key in (("eval", "eval_steps_fraction"), ("checkpoints", "save_steps_fraction")):
        chores[section]["every"] = _share_of_run(auxiliary, key) or chores[section]["every"]
    chores["trackers"]["every"] = logging or chores["trackers"]["every"]
    if chores["trackers"]["wandb"] is not None:
        chores["trackers"]["wandb"]["project"] = config.take("project_name")
    subsets = [
        {"path": corpus, "subset": each.required("name"), "split": each.take("split")}
        for each in dataset.items("subsets")
    ]
    uploads = [{"to": "hub", "out": arguments.required("hub_model_id")}] if arguments.switch("push_to_hub") else []
    return {
        "model": {"name": models.required("student")},
        "teacher": {
            "name": models.required("teacher"),
            "alpha": loss.number("alpha"),
            "temperature": loss.number("temperature", 2.0),
        },
        "method": "full",
        "data": {
            "sources": subsets or [corpus],
            "format": "text",
            "stream": True,
            "order": "file",
            "limit": dataset.number("total_train_samples"),
            "max_length": config.part("tokenizer").number("max_length"),
        },
        "training": training,
        "optimizer": trainer_arguments.optimizer(arguments),
        **chores,
        "runtime": {
            "precision": trainer_arguments.precision(arguments),
            "activation_checkpointing": config.switch(
                "gradient_checkpointing", arguments.switch("gradient_checkpointing", None)
            ),
        },
        "export": uploads,
        "out": arguments.take("output_dir"),
    }


PRECISIONS = {None: "auto", "auto": "auto", "float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
IMPLIED = {"weight_decay": 0.1, "warmup_ratio": 0.05, "seed": 3407, "epochs": 1}


def _stage(stage: Translation, devices: int, defaults: dict[str, Any]) -> dict[str, Any]:
    for key in ("learning_rate", "batch_size"):
        stage.required(key)
    rank = stage.number("lora_rank", 16)
    return {
        "lora": {"rank": rank, "alpha": rank, "rslora": True, **trainer_arguments.targets(stage, "target_layers")},
        "training": trainer_arguments.training(stage, devices, "batch_size", "epochs", **defaults),
        "optimizer": trainer_arguments.optimizer(stage, "optim", "scheduler", **defaults),
        "checkpoints": {"every": stage.number("save_steps", defaults["save_steps"])},
    }


def translate_staged(config: Translation, devices: int) -> dict[str, Any]:
    """A YAML config with named stages."""
    dataset, name, base = config.part("dataset"), config.required("model_name"), config.required("base_model")
    optimizers = {name: name for name in trainer_arguments.OPTIMIZERS}
    defaults = IMPLIED | {  # What the top of the config sets for every stage that does not set it.
        "optim": config.choice("optim", optimizers, "adamw_8bit", "optimizer"),
        "scheduler": config.choice("scheduler", trainer_arguments.SCHEDULES, "constant_with_warmup", "schedule"),
        "neftune_noise_alpha": config.number("neftune_noise_alpha", 5),
        "save_steps": config.number("save_steps", 30),
    }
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
