"""Supervised fine-tuning: cross-entropy on the trained tokens."""

from collections.abc import Iterator, Sequence

import torch

from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer
from luthier.kernels.cross_entropy import cross_entropy
from luthier.model.root import Model
from luthier.model.work import Work
from luthier.objectives.objective import Objective, PackLoss
from luthier.objectives.scoring import Scores, score_tokens
from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of
from luthier.sequences.packer import Packer


class Supervised(Objective):
    """A loss that is a sum over tokens, whose gradient the chunked head takes in the same pass as its value."""

    def denominator(self, groups: Sequence[Group]) -> float:
        return sum(float(example.weights.sum(dtype=float)) for example in examples_of(groups))

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        """How to score each of the batches, which hold `examples`, in turn."""
        return (cross_entropy for _ in batches)

    def _scored(self, model: Model, batch: Batch, scorer: Scorer, scale: float) -> PackLoss:
        loss, terms = model(batch, scorer, scale)
        return PackLoss(loss, (torch.stack([terms[name] for name in self.terms]) * batch.weights).sum(1))

    def pack_losses(self, model: Model, work: Work, scale: float) -> Iterator[PackLoss]:
        scorers = zip(work.batches, self.scorers(work.batches, examples_of(work.own)), strict=True)
        return (self._scored(model, batch, scorer, scale) for batch, scorer in scorers)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Scores:
        return score_tokens(model, packer, groups, self.scorers)


OBJECTIVE = Supervised
