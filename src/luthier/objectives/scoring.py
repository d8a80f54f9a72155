"""Loss and accuracy on given answers, through the same packs as training."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer
from luthier.kernels.cross_entropy import cross_entropy
from luthier.model.root import Model
from luthier.model.work import Work, lay_out, run_filler_packs
from luthier.runs.results import ScoreSummary
from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of
from luthier.sequences.packer import Packer

GROUPS_AT_ONCE = 256
Scorers = Callable[[Sequence[Batch], Sequence[Example]], Iterator[Scorer]]


def wilson_interval(hits: float, count: int) -> list[float]:
    """The 95% interval of a share. Unlike the normal one, it is honest near 0 and 1."""
    z, share = 1.959964, hits / count
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return [min(1.0, max(0.0, (share + z**2 / (2 * count) + side * spread) / (1 + z**2 / count))) for side in (-1, 1)]


@dataclass
class Scores:
    sums: dict[str, NDArray[np.float64]]
    """For each example: its weight, its number of targets, and each term summed over them."""
    own: Mapping[str, float] = field(default_factory=dict)
    """The objective's own scores."""
    are_wanted: NDArray[np.bool_] | None = None
    """Of feedback: the good answers. The summary's scores of tokens are about those alone, if there are any."""

    def mean(self, name: str, over: str) -> float:
        return float(self.sums[name].sum()) / float(self.sums[over].sum())

    @property
    def losses(self) -> NDArray[np.float64]:
        return self.sums["cross_entropy"] / self.sums["weight"]

    @property
    def log_probs(self) -> NDArray[np.float64]:
        return -self.sums["cross_entropy"]

    @property
    def exact(self) -> NDArray[np.bool_]:
        return self.sums["correct"] == self.sums["targets"]

    def summary(self) -> ScoreSummary:
        if self.are_wanted is not None and self.are_wanted.any():
            return Scores({name: sums[self.are_wanted] for name, sums in self.sums.items()}, self.own).summary()
        loss = self.mean("cross_entropy", "weight")
        of_tokens: ScoreSummary = {
            "examples": len(self.exact),
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "token_accuracy": self.mean("correct", "targets"),
            "exact_match": float(self.exact.mean()),
            "exact_match_interval": wilson_interval(float(self.exact.sum()), len(self.exact)),
        }
        return cast(ScoreSummary, {**of_tokens, **self.own})


def _score_work(model: Model, work: Work, scorers: Scorers | None) -> dict[str, NDArray[np.float64]]:
    """Each term's sum for every example of the work. Those of other ranks stay 0."""
    examples, own = examples_of(work.groups), examples_of(work.own)
    numbers = np.split(np.arange(len(examples)), np.cumsum([len(group.examples) for group in work.groups]))
    places = np.array([number for index in work.share for number in numbers[index]], int)
    sums: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(len(examples)))
    for batch in work.batches:
        _, terms = model(batch, next(scorers([batch], own)) if scorers else cross_entropy)
        targets = batch.pack.targets
        columns = {
            name: values.cpu().numpy() * (1 if values.dtype == torch.bool else targets.weights)
            for name, values in terms.items()
        }
        for name, values in (columns | {"weight": targets.weights, "targets": np.ones(len(targets.slots))}).items():
            np.add.at(sums[name], places[targets.examples], np.asarray(values))
    run_filler_packs(model, work, backward=False)
    parts = [part for part in model.world.gather(dict(sums)) if part]
    return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}


def score_tokens(
    model: Model,
    packer: Packer,
    groups: Sequence[Group],
    scorers: Scorers | None = None,
    progress: Callable[[int], None] | None = None,
) -> Scores:
    """Score each of the groups' examples on its trained tokens, by cross-entropy unless `scorers` are given."""
    parts = []
    with model.evaluating():
        for start in range(0, len(groups), GROUPS_AT_ONCE):
            work = lay_out(model, packer, groups[start : start + GROUPS_AT_ONCE])
            parts.append(_score_work(model, work, scorers))
            if progress:
                progress(start + len(work.groups))
    return Scores({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
