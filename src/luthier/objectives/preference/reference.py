"""Answers' log-probabilities under the weights that a stage began with, scored once and filed by content."""

import gc
import hashlib
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from luthier.errors import RunError
from luthier.hardware.memory import empty_cache
from luthier.model.building import build_model
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.work import packer_for
from luthier.objectives.objective import StageContext
from luthier.objectives.scoring import score_tokens
from luthier.sequences.example import Example
from luthier.sequences.group import singly
from luthier.storage import cache_folder, digest, file_digest, weights_digest

VERSION = 1
ENTRY = np.dtype([("key", "V16"), ("log_prob", "<f8")])
SORTED_AT_ONCE, SAVED_AT_ONCE = 8192, 128


def _key(example: Example) -> bytes:
    return hashlib.blake2b(example.tokens.tobytes() + example.weights.tobytes(), digest_size=16).digest()


def _folder(stage: StageContext) -> Path:
    recipe, blueprint = stage.recipe, stage.blueprint
    quantization, lora = recipe.applied_quantization, recipe.lora
    changes_the_start = recipe.method != "full" and (lora.loftq or lora.options)
    key = [
        [blueprint.fingerprint(), *(path and weights_digest(path) for path in stage.start)],
        [blueprint.spec.config, blueprint.vocabulary.size, blueprint.new_rows],
        [quantization and quantization.model_dump(), changes_the_start and [lora.model_dump(), recipe.training.seed]],
        # Each of these rounds in its own way, which would show as a margin before any training.
        [stage.runtime.precision, stage.world.device.type, recipe.method == "full", stage.runtime.fast_path],
    ]
    return cache_folder("references") / f"v{VERSION}-{digest(key)}"


class Reference:
    """Every rank holds every score. A segment's file is named after its content, so damage shows."""

    def __init__(self, stage: StageContext) -> None:
        self.stage, self.folder = stage, _folder(stage)
        self.known: dict[bytes, float] = stage.world.broadcast(stage.world.leads and self._read())

    def _read(self) -> dict[bytes, float]:
        known: dict[bytes, float] = {}
        for path in sorted(self.folder.glob("*.scores")):
            with suppress(FileNotFoundError):
                if file_digest(path) == path.stem:
                    for key, log_prob in np.fromfile(path, ENTRY).tolist():
                        known.setdefault(key, log_prob)
                else:
                    path.unlink()
                    self.stage.run.notify("Part of the reference's cached scores was damaged, and is computed again.")
        return known

    def _save(self, entries: list[tuple[bytes, float]]) -> None:
        with suppress(OSError):  # Without the cache, a resumed run scores them again.
            self.folder.mkdir(exist_ok=True)
            np.array(entries, ENTRY).tofile(staging := self.folder / f".{uuid.uuid4().hex}")
            staging.rename(self.folder / f"{file_digest(staging)}.scores")

    def log_probs(self, examples: Sequence[Example]) -> list[float]:
        try:
            return [self.known[_key(example)] for example in examples]
        except KeyError:
            raise RunError("The data has changed since the reference was scored. Restore it, and resume.") from None

    def score(self, first_weights: Callable[[], Model], examples: Iterable[Example]) -> None:
        """Sorted, an answer lies beside the others to its prompt, which is then computed once for all."""
        stage, upcoming, done = self.stage, iter(examples), 0
        while some := list(islice(upcoming, SORTED_AT_ONCE)):
            lacking = {key: each for each in some if (key := _key(each)) not in self.known}
            keys = sorted(lacking, key=lambda key: lacking[key].tokens.tobytes())
            for start in range(0, len(keys), SAVED_AT_ONCE):
                model, segment = first_weights(), keys[start : start + SAVED_AT_ONCE]
                total = f" of {done - start + len(keys):,}" if len(some) < SORTED_AT_ONCE else ""
                stage.run.begin_phase(
                    f"Scoring the reference: {done:,}{total} answers" if done else "Scoring the reference"
                )
                scores = score_tokens(model, packer_for(model), singly(lacking[key] for key in segment))
                entries = list(zip(segment, scores.log_probs.tolist(), strict=True))
                self.known.update(entries)
                done += len(segment)
                if stage.world.leads and np.isfinite(scores.log_probs).all():
                    self._save(entries)
                stage.check_stop()

    def restore(self, examples: Iterable[Example]) -> None:
        """Score what is lacking on a model of its own, which has left memory before the student comes."""
        stage = self.stage

        @cache
        def first_weights() -> Model:
            model, _ = build_model(stage.recipe, stage.blueprint, stage.world, stage.start)
            choose_fast_paths(model, stage.corpus.longest)
            return model

        self.score(first_weights, examples)
        first_weights.cache_clear()
        gc.collect()
        empty_cache(stage.world.device)
