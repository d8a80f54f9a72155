"""LLaMA-Factory's configs for supervised fine-tuning, with the `dataset_info.json` that names their data."""

from pathlib import Path
from typing import Any

from luthier.errors import did_you_mean
from luthier.recipe.files import read_config
from luthier.recipe.foreign import trainer_arguments
from luthier.recipe.foreign.translation import Translation

ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
TAGS = {
    "role_tag": "from",
    "content_tag": "value",
    "user_tag": "human",
    "assistant_tag": "gpt",
    "system_tag": "system",
    "observation_tag": "observation",
    "function_tag": "function_call",
}


def _source(entry: Translation, folder: Path, is_text: bool) -> dict[str, Any]:
    given, tags = entry.part("columns"), entry.part("tags")
    given.forbid("images", "videos", "audios", cause="only text can be trained.")
    names = (
        {"messages": "conversations"}
        if entry.choice("formatting", {"alpaca": False, "sharegpt": True}, "alpaca")
        else ALPACA_COLUMNS
    )
    columns = {new: given.take(key, new) for key, new in names.items()}
    columns |= {
        key: column
        for key in ("system", "history", "tools", "chosen", "rejected", "kto_tag")
        if (column := given.take(key))
    }
    hub_name = entry.take("hf_hub_url")
    return {
        "path": hub_name or str(folder / str(entry.required("file_name"))),
        "subset": entry.take("subset"),
        "split": entry.take("split"),
        "files": entry.take("folder"),
        "limit": entry.number("num_samples"),
        "columns": {"text": columns["instruction"]} if is_text and "instruction" in columns else columns,
        "turn_names": {str(old): new for key, new in TAGS.items() if (old := tags.take(key))},
    }


def _sources(config: Translation, key: str, is_text: bool) -> list[dict[str, Any]]:
    name = str(config.take("dataset_dir", "data"))
    folders = [Path(config.place).parent / name, Path(name)]
    folder = next((each for each in folders if (each / "dataset_info.json").is_file()), folders[1]).absolute()
    sources, limit = [], config.number("max_samples")
    for dataset in config.names(key):
        info = read_config(folder / "dataset_info.json")
        if dataset not in info:
            raise config.refuse(
                key, f"{folder / 'dataset_info.json'} does not list {dataset}.{did_you_mean(dataset, info)}"
            )
        source = _source(config.part(f"dataset_info.{dataset}", info[dataset]), folder, is_text)
        sources.append(source | {"limit": min(filter(None, (limit, source["limit"])), default=None)})
    return sources


def translate(config: Translation, devices: int) -> dict[str, Any]:
    is_text = config.choice("stage", {"sft": False, "pt": True}, "sft")
    config.forbid(
        "use_galore",
        "use_badam",
        "use_llama_pro",
        "pissa_init",
        "loraplus_lr_ratio",
        cause="is not translated. Remove it.",
    )
    config.required("dataset")
    sources = _sources(config, "dataset", is_text)
    weights = config.names("interleave_probs")
    if weights and len(weights) != len(sources):
        raise config.refuse("interleave_probs", f"needs one number for each of the {len(sources)} data sets.")
    training = trainer_arguments.training(config, devices)
    chores = trainer_arguments.schedule_of_chores(config, training)
    chores["eval"] |= {
        "data": _sources(config, "eval_dataset", is_text),
        "rows": config.number("val_size", chores["eval"]["rows"]),
    }
    method, bits = (
        config.choice("finetuning_type", {"lora": "lora", "full": "full"}, "lora"),
        config.number("quantization_bit"),
    )
    config.choice("quantization_method", dict.fromkeys(("bnb", "bitsandbytes")), "bnb")
    template, targets = config.take("template"), config.names("lora_target", "all")
    if template != "alpaca":
        config.remark("template", "has no effect: the tokenizer's own chat template is used.")
    config.remark("trust_remote_code", "has no effect from a converted config. Use --set model.trust_remote_code=true.")
    return {
        "model": {
            "name": config.required("model_name_or_path"),
            "revision": config.take("model_revision"),
            "start_from": config.take("adapter_name_or_path"),
            "add_tokens": config.names("add_tokens") + config.names("add_special_tokens"),
        },
        "data": {
            "sources": [
                source | {"weight": weights[index] if weights else None} for index, source in enumerate(sources)
            ],
            "template": "alpaca" if template == "alpaca" and not is_text else None,
            "system": config.take("default_system"),
            "max_length": config.number("cutoff_len"),
            "stream": config.switch("streaming"),
            "order": "file" if config.switch("disable_shuffling") else "shuffle",
            "train_on": ("all", "last", "answers")[
                [config.switch("train_on_prompt"), config.switch("mask_history"), True].index(True)
            ],
        },
        "method": "qlora" if bits and method == "lora" else method,
        "quantization": {
            "bits": bits,
            "type": config.take("quantization_type"),
            "double": config.switch("double_quantization", True),
        },
        "lora": {
            "rank": config.number("lora_rank", 8 if method == "lora" else None),
            "alpha": config.number("lora_alpha"),
            "dropout": config.number("lora_dropout"),
            "target_modules": [] if targets == ["all"] else targets,
            "modules_to_save": config.names("additional_target"),
            "rslora": config.switch("use_rslora"),
            "dora": config.switch("use_dora"),
        },
        "training": training,
        "optimizer": trainer_arguments.optimizer(config),
        **chores,
        "runtime": {
            "precision": trainer_arguments.precision(config),
            "activation_checkpointing": config.switch("gradient_checkpointing", None),
        },
        "out": config.take("output_dir"),
    }
