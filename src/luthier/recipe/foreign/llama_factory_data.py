"""LLaMA-Factory's data sets, which a config names and `dataset_info.json` describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from luthier.errors import did_you_mean
from luthier.recipe.files import read_config
from luthier.recipe.foreign import translation
from luthier.recipe.foreign.llama_factory_keys import COLUMN_RULES, DATASET_RULES
from luthier.recipe.foreign.translation import Translation

INFO_FILE = "dataset_info.json"
IS_CHAT = {"alpaca": False, "sharegpt": True, "openai": True}
OTHER_COLUMNS = ("system", "history", "tools", "chosen", "rejected", "kto_tag")
TAGS = {
    "role_tag": "from",
    "content_tag": "value",
    "user_tag": "human",
    "assistant_tag": "gpt",
    "system_tag": "system",
    "observation_tag": "observation",
    "function_tag": "function_call",
}
OTHER_HOSTS = {
    "ms_hub_url": "reader for ModelScope",
    "om_hub_url": "reader for Modelers",
    "script_url": "data set scripts",
    "cloud_file_name": "reader for cloud storage",
}


def _columns(entry: Translation, is_text: bool) -> dict[str, str]:
    given = entry.part("columns", rules=COLUMN_RULES)
    others = {key: column for key in OTHER_COLUMNS if (column := given.text(key))}
    if {"chosen", "rejected"} <= set(others):
        entry.take("ranking")
    if entry.choice("formatting", IS_CHAT, "alpaca", "data format"):
        return {"messages": given.text("messages", "conversations")} | others
    prompt = given.text("prompt", "instruction")
    if is_text:
        return {"text": prompt}
    columns = {"instruction": prompt, "output": given.text("response", "output")}
    # Once an entry names its prompt column, LLaMA-Factory reads no input column that it does not name too.
    if query := given.text("query", None if given.text("prompt") else "input"):
        columns["input"] = query
    return columns | others


def _path(entry: Translation, folder: Path) -> str:
    if hub_name := entry.text("hf_hub_url"):
        return str(hub_name)
    for key, feature in OTHER_HOSTS.items():
        if entry.peek(key):
            entry.lacks(key, feature, "Download the data, and name it in file_name.")
            return str(folder)
    return str(folder / str(entry.required("file_name")))


def _source(entry: Translation, folder: Path, is_text: bool, is_held_out: bool) -> dict[str, Any]:
    tags, subfolder = entry.part("tags"), entry.text("folder")
    # Without a split, Luthier reads all of a subfolder, and takes held-out data from `validation` or `test`.
    needs_split = subfolder or (is_held_out and entry.text("hf_hub_url"))
    entry.remark("num_samples", "takes the first rows here, not a random sample, and repeats none.")
    return {
        "path": _path(entry, folder),
        "subset": entry.text("subset"),
        "split": entry.text("split", "train" if needs_split else None),
        "files": subfolder,
        "limit": entry.number("num_samples"),
        "columns": _columns(entry, is_text),
        "turn_names": {old: new for key, new in TAGS.items() if (old := tags.text(key))},
    }


def _catalogue(config: Translation, names: list[str]) -> tuple[Mapping[str, Any], Path]:
    """The descriptions of data sets by name, and the folder of their files."""
    if isinstance(inline := config.take("dataset_dir"), Mapping):
        return {str(name): entry for name, entry in inline.items()}, Path.cwd()
    name = config.text("dataset_dir", "data")
    if name == "ONLINE":
        return {each: {"hf_hub_url": each} for each in names}, Path.cwd()
    if name.startswith("REMOTE:"):
        raise config.refuse("dataset_dir", f"Luthier fetches no {INFO_FILE}.", "Download it, and name its folder here.")
    root = translation.root_of(config, f"{name}/{INFO_FILE}")
    if root is None:
        cause = f"{Path(name, INFO_FILE)} describes the data sets, and is not there."
        raise config.refuse("dataset_dir", cause, "Name its folder here.")
    return read_config(root / name / INFO_FILE), root / name


def sources(config: Translation, key: str, is_text: bool) -> list[dict[str, Any]]:
    """The sources for the names under `dataset` or `eval_dataset`."""
    names, most_rows = config.names(key), config.number("max_samples")
    if not names:
        return []
    catalogue, folder = _catalogue(config, names)
    found = []
    for name in names:
        if name not in catalogue:
            raise config.refuse(key, f"{folder / INFO_FILE} does not list {name}.", did_you_mean(name, catalogue))
        entry = config.part(f"dataset_info.{name}", catalogue[name], DATASET_RULES)
        source = _source(entry, folder, is_text, is_held_out=key == "eval_dataset")
        found.append(source | {"limit": min(filter(None, (most_rows, source["limit"])), default=None)})
    return found
