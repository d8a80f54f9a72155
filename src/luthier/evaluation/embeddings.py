"""The `embeddings` baseline: a linear model on the embeddings of a sentence encoder or a vision tower, untuned."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from luthier.data.pictures import Picture, pictures_in, pictures_of
from luthier.data.rows import TrainedColumns
from luthier.errors import InputError
from luthier.evaluation.eval_set import evenly
from luthier.hardware.world import World
from luthier.model.encoder import TextEncoder
from luthier.model.runtime import resolve_runtime
from luthier.model.tower import Tower
from luthier.recipe.schema import BaseModelSpec, Runtime
from luthier.tasks.linear import longest_to_read
from luthier.tasks.task import EvalSet
from luthier.weights.model_spec import read_model_spec

SMALL = {
    True: "sentence-transformers/all-MiniLM-L6-v2",
    False: "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
LARGE = {
    True: "sentence-transformers/all-mpnet-base-v2",
    False: "sentence-transformers/paraphrase-multilingual-mpnet-base-v2",
}
"""Both are by whether the text is English."""
VARIABLE = "LUTHIER_EMBEDDINGS"
"""Names another encoder for the baseline, or is `off`."""
MOST_CHARACTERS, MOST_PICTURES = 1_000_000, 5000
TEXTS_LOOKED_AT, SHORTEST_TELLING, MOST_FOREIGN, CLEAR_LEAD = 200, 12, 0.1, 10
"""A text is foreign if its likeliest language leads English by that much, in log-likelihood."""
SIMILARITY_WEIGHT = 3.0
"""It varies less than an embedding does, and the penalty on weights would hold it back."""
LAST_LATIN, OTHER_SCRIPT = "\u024f", 0.02


@cache
def _is_foreign(text: str) -> bool:
    from py3langid import rank

    # A short heading in another script does not outweigh an English body, but an English model cannot read it.
    letters = [each for each in text if each.isalpha()]
    if sum(each > LAST_LATIN for each in letters) > max(2, OTHER_SCRIPT * len(letters)):
        return True
    scores = dict(rank(text))
    return bool(max(scores.values()) - scores["en"] > CLEAR_LEAD)


def is_english(texts: Sequence[str]) -> bool:
    """Whether an English model will do. Names and short phrases are often taken for another language."""
    looked_at = evenly(texts, TEXTS_LOOKED_AT)
    some = [text[:300] for text in looked_at if len(text.encode()) >= SHORTEST_TELLING]
    if 2 * len(some) < len(looked_at):  # A word alone says too little, and ten together do not.
        some = [" ".join(looked_at[at : at + 10])[:300] for at in range(0, len(looked_at), 10)]
    return sum(map(_is_foreign, some)) <= MOST_FOREIGN * len(some)


def _features(name: str, device: torch.device, columns: TrainedColumns, *lists: Sequence[str]) -> list[Any]:
    model_spec = read_model_spec(BaseModelSpec(name=name))
    if not model_spec.is_encoder:
        raise InputError(name, "is not an encoder.")
    with torch.random.fork_rng([]):
        encoder = TextEncoder(
            model_spec, resolve_runtime(Runtime(), model_spec, device, []), World(device), model_spec.window
        )

    longest = 2 * min(map(longest_to_read, lists))

    def embedded(texts: Iterable[str]) -> Any:
        return encoder.embed([text[:longest] for text in texts]).cpu().numpy()

    def with_similarity(texts: Sequence[str]) -> Any:
        """No linear model can find that in the embedding of both texts together."""
        halves = [text.partition("\n" if columns.labels else "\n\n") for text in texts]
        cosines = (embedded(each[0] for each in halves) * embedded(each[2] for each in halves)).sum(1)
        return np.column_stack([embedded(texts), SIMILARITY_WEIGHT * cosines])

    return list(map(with_similarity if len(columns.prompts) > 1 else embedded, lists))


def with_embeddings_baseline(
    eval_set: EvalSet, columns: TrainedColumns, device: torch.device, characters: float = MOST_CHARACTERS
) -> EvalSet:
    """It learns from an even sample of the training rows, if they have more than that many characters."""
    rows, name = eval_set.training_rows, os.environ.get(VARIABLE)
    if not (eval_set.task.suits_an_encoder and rows and eval_set.questions) or name == "off":
        return eval_set
    if not eval_set.folds:
        length = np.mean([len(row.message) for row in rows]) * (2 if len(columns.prompts) > 1 else 1)
        rows = evenly(rows, max(2, int(min(characters, MOST_CHARACTERS) / length)))
    texts, asked = [row.message for row in rows], [] if eval_set.folds else [x.message for x in eval_set.questions]
    name = name or SMALL[is_english(texts)]
    try:
        trained, others = _features(name, device, columns, texts, asked)
    except InputError as error:
        return replace(eval_set, no_embeddings=f"{error.place} {error.cause}".rstrip("."))
    answers = replace(eval_set, training_rows=rows).linear_answers(trained, trained if eval_set.folds else others)
    return replace(eval_set, by_embeddings=answers)


def with_tower_baseline(eval_set: EvalSet, tower: Tower) -> EvalSet:
    """The same for rows with pictures, from the vision tower's own features."""
    rows = [row for row in evenly(eval_set.training_rows, MOST_PICTURES) if pictures_in([row.message])]
    if not (eval_set.task.suits_an_encoder and rows):
        return eval_set

    def features(pictures: Sequence[Picture]) -> Any:
        return np.mean([tower.features(each.key).pooled.numpy() for each in pictures], 0)

    try:
        trained = np.array([features(pictures_in([row.message])) for row in rows])
    except InputError as error:
        return replace(eval_set, no_embeddings=error.cause.rstrip("."))
    centre, pictures = trained.mean(0), (pictures_of(each.prompt) for each in eval_set.questions)
    asked = np.array([features(each) if each else centre for each in pictures])
    spread = np.linalg.norm(trained - centre, axis=1).mean() or 1
    answers = replace(eval_set, training_rows=rows).linear_answers(
        (trained - centre) / spread, (asked - centre) / spread
    )
    return replace(eval_set, by_embeddings=answers)
