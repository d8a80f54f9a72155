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
from luthier.kernels.chunked_head import Scorer, cross_entropy
from luthier.model.packed_step import PackedStep, lay_out, run_filler_packs
from luthier.model.root import Model
from luthier.runs.results import ScoreSummary
from luthier.sequences.packer import Packer
from luthier.sequences.pictures import spans_in
from luthier.sequences.rows import Example, Group, Pair, are_good, examples_of
from luthier.tasks.scores import wilson_interval

GROUPS_AT_ONCE, GROUPS_WITH_PICTURES = 256, 16
"""A new picture takes about a second, and progress is told after each lot."""
Scorers = Callable[[Sequence[Batch], Sequence[Example]], Iterator[Scorer]]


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


def _score_work(model: Model, packed: PackedStep, scorers: Scorers | None) -> dict[str, NDArray[np.float64]]:
    """Each term's sum for every example of the work. Those of other ranks stay 0."""
    examples, own = examples_of(packed.groups), examples_of(packed.own)
    numbers = np.split(np.arange(len(examples)), np.cumsum([len(group.examples) for group in packed.groups]))
    places = np.array([number for index in packed.share for number in numbers[index]], int)
    sums: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(len(examples)))
    for batch in packed.batches:
        _, terms = model(batch, next(scorers([batch], own)) if scorers else cross_entropy)
        targets = batch.pack.targets
        columns = {
            name: values.cpu().numpy() * (1 if values.dtype == torch.bool else targets.weights)
            for name, values in terms.items()
        }
        for name, values in (columns | {"weight": targets.weights, "targets": np.ones(len(targets.slots))}).items():
            np.add.at(sums[name], places[targets.examples], np.asarray(values))
    run_filler_packs(model, packed, backward=False)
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
    has_pictures = any(spans_in(example.tokens) for example in examples_of(groups[:GROUPS_WITH_PICTURES]))
    parts, at_once = [], GROUPS_WITH_PICTURES if has_pictures else GROUPS_AT_ONCE
    with model.evaluating():
        for start in range(0, len(groups), at_once):
            packed = lay_out(model, packer, groups[start : start + at_once])
            parts.append(_score_work(model, packed, scorers))
            if progress:
                progress(start + len(packed.groups))
    sums = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return Scores(sums, are_wanted=are_good(groups) if isinstance(groups[0], Pair) else None)
