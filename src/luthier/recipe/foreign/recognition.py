"""Telling a config's format by its keys."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from luthier.errors import InputError
from luthier.recipe.foreign import axolotl, cloud, distill, llama_factory, llama_factory_v1, report, staged
from luthier.recipe.foreign.translation import Translation
from luthier.recipe.schema import Recipe

Translator = Callable[[Translation, int], dict[str, Any]]

# In order: Axolotl and the distillation script have a `model_config` too, and Axolotl has a `base_model`.
FORMATS: tuple[tuple[set[str], Translator], ...] = (
    ({"models", "distillation"}, distill.translate),
    ({"training_config", "lora_config"}, cloud.translate),
    ({"datasets", "pretraining_dataset", "micro_batch_size", "sequence_len"}, axolotl.translate),
    ({"base_model"}, staged.translate),
    ({"model_name_or_path", "finetuning_type"}, llama_factory.translate),
    ({"model_config"}, cloud.translate),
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


def is_foreign(settings: dict[str, Any]) -> bool:
    return _translator(set(settings)) is not None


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
        report.require_supported(config)  # A job that cannot run matters more than a slip in its config.
        raise
    report.require_supported(config)
    for part in config.with_parts():
        part.require_no_typos()
    return recipe | {"notes": report.notes(config)}
