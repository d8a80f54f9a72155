"""An objective on pairs. Run as a script, this is one rank of a run with it."""

import json
import sys
from unittest.mock import patch

from torch.nn.functional import logsigmoid

import luthier
from luthier.objectives.base.objective import Objective
from luthier.recipe.resolved import ObjectiveSpec


class PreferTheFirst(Objective):
    spec = ObjectiveSpec("pairs")
    terms = ("loss", "pair_accuracy")

    def pack_loss(self, model, batch, groups):
        first, second = batch.sum_by_example(model.token_log_probs(batch)).view(-1, 2).unbind(1)
        return {"loss": -logsigmoid(0.1 * (first - second)).sum(), "pair_accuracy": (first > second).sum()}


def train(**options):
    with patch("luthier.training.plan.objective_of", return_value=PreferTheFirst):
        return luthier.train(**options)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
