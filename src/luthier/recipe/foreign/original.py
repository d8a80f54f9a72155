"""Another tool's config as a run keeps it: without its comments, and without its secrets."""

import json
import re
from pathlib import Path
from typing import Any

from luthier.recipe.files import read_config, settings_yaml
from luthier.recipe.foreign.recognition import is_foreign
from luthier.recipe.foreign.report import SECRET

REMOVED = "(removed)"
CREDENTIAL = re.compile(r"\b(hf_|sk-|gh[pousr]_)[\w-]{16,}|://[^/\s]*@")
TOKEN = re.compile(r"(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)token$|key$|secret|passw|credential", re.IGNORECASE)


def _without_secrets(value: Any, key: str = "") -> Any:
    if (SECRET.search(key) or TOKEN.search(key)) and value and value is not True:
        return REMOVED
    if isinstance(value, dict):
        return {name: _without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return REMOVED if isinstance(value, str) and CREDENTIAL.search(value) else value


def original_of(path: Path) -> tuple[str, str] | None:
    """The name and text of the file to keep, unless the config is a recipe."""
    if not is_foreign(settings := read_config(path)):
        return None
    if path.suffix.lower() == ".json":
        return "original_config.json", json.dumps(_without_secrets(settings), indent=2, ensure_ascii=False) + "\n"
    return "original_config.yaml", settings_yaml(_without_secrets(settings))
