"""ORPO (arXiv 2403.07691): an odds ratio beside the supervised term, which here leaves the prompt out."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from luthier.objectives.base.preference import AnswerScores, Preference
from luthier.recipe.resolved import ObjectiveSpec

NEARLY_CERTAIN = -1e-6
"""A certain answer's odds would be infinite."""


def _log_odds(answers: AnswerScores) -> Tensor:
    log_probs = answers.per_token.clamp(max=NEARLY_CERTAIN)
    return log_probs - (-log_probs.expm1()).log()


class Orpo(Preference):
    spec = ObjectiveSpec("pairs", ("beta", "supervised"), beta=0.1, supervised=1.0)

    def pair_losses(self, chosen: AnswerScores, rejected: AnswerScores) -> tuple[Tensor, Tensor]:
        beta = self.settings.beta
        margins = beta * (chosen.per_token - rejected.per_token)
        return -beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected)), margins


OBJECTIVE = Orpo
