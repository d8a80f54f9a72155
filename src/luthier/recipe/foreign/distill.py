"""The YAML config of a distillation script: `models`, `dataset`, `distillation` and `training`."""

from typing import Any

from luthier.recipe.foreign import trainer_arguments, trainer_keys
from luthier.recipe.foreign.translation import Translation


def _share_of_run(config: Translation, key: str) -> Any:
    share = config.number(key)
    return share if share and share < 1 else None


def translate(config: Translation, devices: int) -> dict[str, Any]:
    names = ("models", "dataset", "distillation", "training", "training_aux")
    models, dataset, loss, arguments, auxiliary = map(config.part, names)
    arguments.rules = trainer_keys.RULES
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
