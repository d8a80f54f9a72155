"""Writing a model as plain PEFT or Transformers would."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from luthier.model.root import Model


def save_model(model: Model, folder: Path, stop_tokens: Sequence[int]) -> None:
    with model.using(model.paths._replace(tree=False)):
        model.network.save_pretrained(
            folder, save_embedding_layers=False
        ) if model.network is not model.transformer else model.network.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card is a form with nothing filled in.
    model.blueprint.vocabulary.tokenizer.save_pretrained(folder)
    generation = deepcopy(model.transformer.generation_config)
    generation.eos_token_id = list(stop_tokens) or generation.eos_token_id
    generation._from_model_config = False
    generation.to_json_file(folder / "generation_config.json")
