"""SimPO (arXiv 2405.14734): an answer's reward is its mean log-probability, and there is no reference."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from luthier.objectives.base.preference import AnswerScores, Preference
from luthier.recipe.resolved import ObjectiveSpec


class Simpo(Preference):
    spec = ObjectiveSpec("pairs", ("beta", "label_smoothing", "supervised", "margin"), lr_share=0.2, beta=2.0)

    def pair_losses(self, chosen: AnswerScores, rejected: AnswerScores) -> tuple[Tensor, Tensor]:
        margins, doubt = self.settings.beta * (chosen.per_token - rejected.per_token), self.settings.label_smoothing
        beyond = margins - self.settings.margin
        return -(1 - doubt) * logsigmoid(beyond) - doubt * logsigmoid(-beyond), margins


OBJECTIVE = Simpo
