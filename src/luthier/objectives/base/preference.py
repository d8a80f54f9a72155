"""What DPO, KTO, ORPO and SimPO share: each is a function of whole answers' log-probabilities."""

import gc
import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from luthier.data.corpus.preparing import Corpus
from luthier.errors import RunError
from luthier.generation.rollouts import TrainerState
from luthier.hardware.devices import empty_cache
from luthier.kernels.batch import Batch, to_device
from luthier.kernels.cpu.library import fingerprint
from luthier.model.building import build_model
from luthier.model.packed_step import PackedStep, packer_for
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.scoring import Scores, score_tokens
from luthier.objectives.base.objective import Objective, PackLoss, StageContext, without_noise
from luthier.recipe.resolved import ResolvedLoss, ResolvedRecipe
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Example, Group, examples_of, singly
from luthier.storage import cache_folder, digest, file_digest, weights_digest
from luthier.weights.model_spec import ModelSpec

VERSION = 1
ENTRY = np.dtype([("key", "V16"), ("log_prob", "<f8")])
SORTED_AT_ONCE, SAVED_AT_ONCE = 8192, 128


def _key(example: Example) -> bytes:
    return hashlib.blake2b(example.tokens.tobytes() + example.weights.tobytes(), digest_size=16).digest()


def _folder(stage: StageContext) -> Path:
    recipe, model_spec = stage.recipe, stage.model_spec
    quantization, lora = recipe.applied_quantization, recipe.lora
    changes_the_start = recipe.method != "full" and (lora.loftq or lora.options)
    key = [
        [model_spec.fingerprint(), *(path and weights_digest(path) for path in stage.start)],
        [model_spec.source.config, model_spec.vocabulary.size, model_spec.new_rows],
        [quantization and quantization.model_dump(), changes_the_start and [lora.model_dump(), recipe.training.seed]],
        # Each of these rounds in its own way, which would show as a margin before any training.
        [stage.runtime.floats, stage.world.device.type, recipe.method == "full", stage.runtime.fast_path],
        [stage.runtime.matmul, stage.runtime.compile, stage.runtime.shard, lora.dora, fingerprint()],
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
                stage.run.begin_phase("Scoring the reference" + (f": {done:,}{total} answers" if done else ""))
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
            model, _ = build_model(stage.recipe, stage.model_spec, stage.world, stage.start)
            choose_fast_paths(model, stage.corpus.longest)
            return model

        self.score(first_weights, examples)
        first_weights.cache_clear()
        gc.collect()
        empty_cache(stage.world.device)


TIE = 1e-4
"""A smaller margin is rounding, as every one is before the first update."""


class AnswerScores(NamedTuple):
    """One number for each answer."""

    log_probs: Tensor
    lengths: Tensor
    reference: Tensor
    """The log-probabilities under the weights that the stage began with, if the objective has a reference."""

    @property
    def shifts(self) -> Tensor:
        return self.log_probs - self.reference

    @property
    def per_token(self) -> Tensor:
        return self.log_probs / self.lengths


def _length(example: Example) -> float:
    return float(example.weights.sum(dtype=float))


def judged(losses: Tensor, margins: Tensor) -> dict[str, Tensor]:
    margins = margins.detach()
    wins = torch.where(margins.abs() < TIE, 0.5, (margins > 0).float())
    return {"loss": losses.sum(), "margin": margins.sum(), "accuracy": wins.sum()}


@dataclass(frozen=True)
class Preference(Objective):
    """A subclass gives its `spec` and `pair_losses`."""

    settings: ResolvedLoss
    reference: Reference | None = None

    terms = ("loss", "margin", "accuracy")

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: ModelSpec, corpus: Corpus) -> Self:
        assert isinstance(recipe.loss, ResolvedLoss)
        return cls(recipe.loss)

    def pair_losses(self, chosen: AnswerScores, rejected: AnswerScores) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and its margin: the chosen answer's reward less the rejected one's."""
        raise NotImplementedError

    def summed_terms(self, answers: AnswerScores, groups: Sequence[Group]) -> dict[str, Tensor]:
        chosen, rejected = (AnswerScores(*(column[side::2] for column in answers)) for side in (0, 1))
        return judged(*self.pair_losses(chosen, rejected))

    def counted(self, groups: Sequence[Group]) -> int:
        """How many terms the loss has for these groups."""
        return len(groups)

    def referred_to(self, groups: Iterable[Group]) -> Iterator[Example]:
        """The examples that the reference has to score for these groups."""
        return (example for group in groups for example in group.examples)

    def load(self, stage: StageContext) -> Self:
        if not self.spec.reference_share:
            return self
        reference = Reference(stage)
        if stage.is_resumed:  # The student has moved on, so what the cache has lost needs the first weights again.
            reference.restore(self.referred_to(stage.groups_to_come()))
        return replace(self, reference=reference)

    def precompute(self, student: Model, groups: Iterable[Group]) -> None:
        if self.reference:
            self.reference.score(lambda: student, self.referred_to(groups))

    def adjust(self, student: Model) -> list[str]:
        return [f"{noise} is off, since its noise would count as a preference." for noise in without_noise(student)]

    def _terms(self, log_probs: Tensor, groups: Sequence[Group], step: Sequence[Group]) -> dict[str, Tensor]:
        """The supervised term is a mean over the whole step's chosen tokens, however the step is cut."""
        examples = examples_of(groups)
        reference = self.reference.log_probs(examples) if self.reference else [0.0] * len(examples)
        columns = to_device(np.array([list(map(_length, examples)), reference], np.float32), log_probs.device)
        terms = self.summed_terms(AnswerScores(log_probs, *columns), groups)
        if self.settings.supervised:
            tokens_per_pair = sum(_length(group.examples[0]) for group in step) / len(step)
            terms["loss"] = terms["loss"] - self.settings.supervised * log_probs[::2].sum() / tokens_per_pair
        return terms

    def pack_losses(self, model: Model, packed: PackedStep, scale: float) -> Iterator[PackLoss]:
        def of_pack(batch: Batch) -> PackLoss:
            log_probs, balance = model.log_probs_and_balance(batch)
            groups = packed.groups_in(batch)
            terms = self._terms(batch.sum_by_example(log_probs), groups, packed.groups)
            terms["loss"] = terms["loss"] + balance * self.counted(groups)  # By the pack's share of the step.
            return self._scaled(terms, scale)

        return map(of_pack, packed.batches)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Scores:
        groups = self.prepare(model, packer, list(groups), state).groups
        scores = score_tokens(model, packer, groups)
        terms = self._terms(torch.from_numpy(scores.log_probs).float(), groups, groups)
        own = {name: float(total) / self.counted(groups) for name, total in terms.items()}
        return replace(scores, own=own)
