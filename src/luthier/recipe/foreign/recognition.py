"""Telling a config's format by its keys."""

from pathlib import Path
from typing import Any

from luthier.recipe.foreign import axolotl, cloud, distill, llama_factory, staged
from luthier.recipe.foreign.translation import Translation, without_nulls

FORMATS = (
    ({"models", "distillation"}, distill.translate),
    ({"model_config", "training_config", "lora_config"}, cloud.translate),
    ({"datasets", "micro_batch_size", "sequence_len"}, axolotl.translate),
    ({"base_model"}, staged.translate),
    ({"model_name_or_path", "finetuning_type"}, llama_factory.translate),
)


def translate(settings: dict[str, Any], path: Path, devices: int) -> dict[str, Any]:
    """A recipe is returned as it is."""
    translator = next((translator for keys, translator in FORMATS if keys & settings.keys()), None)
    if translator is None or {"model", "data", "version"} & settings.keys():
        return settings
    config = Translation(settings, str(path))
    recipe: dict[str, Any] = without_nulls(translator(config, devices))
    return recipe | {"notes": config.notes()}
