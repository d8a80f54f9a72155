"""What DPO, KTO, ORPO and SimPO share: each is a function of whole answers' log-probabilities."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from luthier.data.corpus.feed import Corpus
from luthier.kernels.batch import Batch
from luthier.kernels.transfer import to_device
from luthier.model.root import Model
from luthier.model.work import Work
from luthier.objectives.objective import Objective, PackLoss, StageContext, without_noise
from luthier.objectives.preference.reference import Reference
from luthier.objectives.scoring import Scores, score_tokens
from luthier.recipe.resolved import Feedback, ResolvedLoss, ResolvedRecipe
from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of, verdicts_of
from luthier.sequences.packer import Packer
from luthier.weights.blueprint import Blueprint

TIE = 1e-4
"""A smaller margin is rounding, as every one is before the first update."""


class Answers(NamedTuple):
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
    """A subclass gives `pair_losses`."""

    settings: ResolvedLoss
    reference: Reference | None = None

    terms = ("loss", "margin", "accuracy")
    group_size = 2
    feedback: ClassVar[Feedback] = "pairs"

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: Blueprint, corpus: Corpus) -> Self:
        assert isinstance(recipe.loss, ResolvedLoss)
        return cls(recipe.loss)

    def pair_losses(self, chosen: Answers, rejected: Answers) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and its margin: the chosen answer's reward less the rejected one's."""
        raise NotImplementedError

    def summed_terms(self, answers: Answers, groups: Sequence[Group]) -> dict[str, Tensor]:
        chosen, rejected = (Answers(*(column[side::2] for column in answers)) for side in (0, 1))
        return judged(*self.pair_losses(chosen, rejected))

    def referred_to(self, groups: Iterable[Group]) -> Iterator[Example]:
        """The examples that the reference has to score for these groups."""
        return (example for group in groups for example in group.examples)

    def load(self, stage: StageContext) -> Self:
        if not self.has_reference:
            return self
        reference = Reference(stage)
        if stage.is_resumed:  # The student has moved on, so what the cache has lost needs the first weights again.
            reference.restore(self.referred_to(stage.groups_to_come()))
        return replace(self, reference=reference)

    def study(self, student: Model, groups: Iterable[Group]) -> None:
        if self.reference:
            self.reference.score(lambda: student, self.referred_to(groups))

    def adjust(self, student: Model) -> list[str]:
        return [f"{noise} is off, since its noise would count as a preference." for noise in without_noise(student)]

    def _terms(self, log_probs: Tensor, groups: Sequence[Group], step: Sequence[Group]) -> dict[str, Tensor]:
        """The supervised term is a mean over the whole step's chosen tokens, however the step is cut."""
        examples = examples_of(groups)
        reference = self.reference.log_probs(examples) if self.reference else [0.0] * len(examples)
        columns = to_device(np.array([list(map(_length, examples)), reference], np.float32), log_probs.device)
        terms = self.summed_terms(Answers(log_probs, *columns), groups)
        if self.settings.supervised:
            tokens_per_pair = sum(_length(group.examples[0]) for group in step) / len(step)
            terms["loss"] = terms["loss"] - self.settings.supervised * log_probs[::2].sum() / tokens_per_pair
        return terms

    def pack_losses(self, model: Model, work: Work, scale: float) -> Iterator[PackLoss]:
        def of_pack(batch: Batch) -> PackLoss:
            log_probs, balance = model.log_probs_and_balance(batch)
            groups = work.groups_in(batch)
            terms = self._terms(batch.sum_by_example(log_probs), groups, work.groups)
            terms["loss"] = terms["loss"] + balance * self.denominator(groups)  # By the pack's share of the step.
            return self._scaled(terms, scale)

        return map(of_pack, work.batches)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Scores:
        groups = self.prepare(model, packer, list(groups))
        scores = score_tokens(model, packer, groups)
        terms = self._terms(torch.from_numpy(scores.log_probs).float(), groups, groups)
        own = {name: float(total) / self.denominator(groups) for name, total in terms.items()}
        return replace(scores, own=own, are_wanted=verdicts_of(groups))
