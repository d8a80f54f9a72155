"""Telling a config's format by its keys."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from luthier.errors import InputError
from luthier.recipe.files import read_config, settings_yaml
from luthier.recipe.foreign import axolotl, llama_factory, llama_factory_v1, scripts, translation
from luthier.recipe.foreign.translation import SECRET, Translation
from luthier.recipe.schema import Recipe

Translator = Callable[[Translation, int], dict[str, Any]]

# In order: Axolotl and the distillation script have a `model_config` too, and Axolotl has a `base_model`.
FORMATS: tuple[tuple[set[str], Translator], ...] = (
    ({"models", "distillation"}, scripts.translate_distillation),
    ({"training_config", "lora_config"}, scripts.translate_cloud),
    ({"datasets", "pretraining_dataset", "micro_batch_size", "sequence_len"}, axolotl.translate),
    ({"base_model"}, scripts.translate_staged),
    ({"model_name_or_path", "finetuning_type"}, llama_factory.translate),
    ({"model_config"}, scripts.translate_cloud),
)
V1_KEYS = {"train_dataset", "model_class", "peft_config", "quant_config", "kernel_config", "dist_config"}
LAUNCHERS = {"compute_environment": "Accelerate", "distributed_type": "Accelerate", "gpu_count": "a cloud provider"}


def _translator(keys: set[str]) -> Translator | None:
    if keys & {"data", "version"}:
        return None
    if "model" in keys:
        has_recipe_sections = bool(keys & (Recipe.model_fields.keys() - {"model"}))
        return llama_factory_v1.translate if keys & V1_KEYS and not has_recipe_sections else None
    return next((translator for marks, translator in FORMATS if marks & keys), None)


def _without_nulls(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {key: _without_nulls(value) for key, value in settings.items() if value is not None}
    return [_without_nulls(item) for item in settings] if isinstance(settings, list) else settings


def translate(settings: dict[str, Any], path: Path, devices: int) -> dict[str, Any]:
    """Another tool's config as a recipe's settings. A recipe is returned as it is."""
    translator = _translator(set(settings))
    if translator is None:
        if launcher := next((name for key, name in LAUNCHERS.items() if key in settings), None):
            cause = f"tells {launcher} how to start a job, and does not describe one."
            raise InputError(path, cause, "Give the training config; for several GPUs, add --devices N.")
        return settings
    config = Translation(settings, str(path))
    try:
        recipe: dict[str, Any] = _without_nulls(translator(config, devices))
    except InputError:
        config.require_supported()  # A job that cannot run matters more than a slip in its config.
        raise
    config.require_supported()
    for part in config.with_parts():
        part.require_no_typos()
    return recipe | {"notes": translation.notes(config)}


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
    settings = read_config(path)
    if _translator(set(settings)) is None:
        return None
    if path.suffix.lower() == ".json":
        return "original_config.json", json.dumps(_without_secrets(settings), indent=2, ensure_ascii=False) + "\n"
    return "original_config.yaml", settings_yaml(_without_secrets(settings))
