"""Loss and accuracy on given answers, through the same packs as training."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from luthier.data.example import Example
from luthier.model.root import Model
from luthier.objectives.objective import Objective

EXAMPLES_PER_GROUP = 256


def wilson_interval(hits: float, count: int) -> list[float]:
    """The 95% interval of a share. Unlike the normal one, it is honest near 0 and 1."""
    z, share = 1.959964, hits / count
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return [min(1.0, max(0.0, (share + z**2 / (2 * count) + side * spread) / (1 + z**2 / count))) for side in (-1, 1)]


@dataclass
class Scores:
    sums: dict[str, NDArray[np.float64]]
    """For each example: its weight, its number of targets, and each term summed over them."""

    @property
    def losses(self) -> NDArray[np.float64]:
        return self.sums["cross_entropy"] / self.sums["weight"]

    @property
    def exact(self) -> NDArray[np.bool_]:
        return self.sums["correct"] == self.sums["targets"]

    def summary(self) -> dict[str, Any]:
        totals = {name: float(values.sum()) for name, values in self.sums.items()}
        loss = totals["cross_entropy"] / totals["weight"]
        distilled = "kl" in totals and {
            "kl": totals["kl"] / totals["weight"],
            "teacher_agreement": totals["agrees"] / totals["targets"],
        }
        return {
            "examples": len(self.exact),
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "token_accuracy": totals["correct"] / totals["targets"],
            "exact_match": float(self.exact.mean()),
            "exact_match_interval": wilson_interval(float(self.exact.sum()), len(self.exact)),
            **(distilled or {}),
        }


@torch.no_grad()
def score_examples(
    model: Model, objective: Objective, examples: Sequence[Example], progress: Callable[[int], None] | None = None
) -> Scores:
    sums: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(len(examples)))
    was_training = model.training
    model.eval()
    for start in range(0, len(examples), EXAMPLES_PER_GROUP):
        group = examples[start : start + EXAMPLES_PER_GROUP]
        share = model.own_share(group)
        places = start + np.array(share.indices, int)
        for pack in model.packs(share.examples):
            batch, targets = model.batch(pack), pack.targets
            _, terms = model(batch, *objective.scorers([batch], share.examples))
            columns = {
                name: values.cpu().numpy() * (1 if values.dtype == torch.bool else targets.weights)
                for name, values in terms.items()
            }
            for name, values in (columns | {"weight": targets.weights, "targets": np.ones(len(targets.slots))}).items():
                np.add.at(sums[name], places[targets.examples], np.asarray(values))
        model.keep_up(share, backward=False)
        if progress:
            progress(start + len(group))
    model.train(was_training)
    parts = model.world.gather(dict(sums))
    return Scores({name: np.sum([part[name] for part in parts if part], axis=0) for name in parts[0]})
