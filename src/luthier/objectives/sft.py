"""Supervised fine-tuning: cross-entropy on the trained tokens."""

from collections.abc import Iterator, Sequence

import torch

from luthier.generation.rollouts import TrainerState
from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer, cross_entropy
from luthier.model.packed_step import PackedStep
from luthier.model.root import Model
from luthier.model.scoring import Scores, score_tokens
from luthier.objectives.base.objective import Objective, PackLoss, Step
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Example, Group, examples_of


class Supervised(Objective):
    """A loss that is a sum over tokens, whose gradient the chunked head takes in the same pass as its value."""

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Step:
        return Step(groups, sum(float(example.weights.sum(dtype=float)) for example in examples_of(groups)) or 1.0)

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        """How to score each of the batches, which hold `examples`, in turn."""
        return (cross_entropy for _ in batches)

    def _scored(self, model: Model, batch: Batch, scorer: Scorer, scale: float) -> PackLoss:
        loss, terms = model(batch, scorer, scale)
        return PackLoss(loss, (torch.stack([terms[name] for name in self.terms]) * batch.weights).sum(1))

    def pack_losses(self, model: Model, packed: PackedStep, scale: float) -> Iterator[PackLoss]:
        scorers = zip(packed.batches, self.scorers(packed.batches, examples_of(packed.own)), strict=True)
        return (self._scored(model, batch, scorer, scale) for batch, scorer in scorers)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Scores:
        return score_tokens(model, packer, groups, self.scorers)


OBJECTIVE = Supervised
