"""DPO (arXiv 2305.18290), and its variant IPO (arXiv 2310.12036)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from luthier.objectives.base.preference import AnswerScores, Preference
from luthier.recipe.resolved import ObjectiveSpec


class Dpo(Preference):
    spec = ObjectiveSpec(
        "pairs", ("beta", "variant", "label_smoothing", "supervised"), lr_share=0.2, beta=0.1, reference_share=0.45
    )

    def pair_losses(self, chosen: AnswerScores, rejected: AnswerScores) -> tuple[Tensor, Tensor]:
        beta, doubt = self.settings.beta, self.settings.label_smoothing
        margins = beta * (chosen.shifts - rejected.shifts)
        if self.settings.variant == "ipo":  # Per token, as its authors have it and TRL does.
            gap = chosen.shifts / chosen.lengths - rejected.shifts / rejected.lengths
            return (gap - 1 / (2 * beta)).square(), margins
        return -(1 - doubt) * logsigmoid(margins) - doubt * logsigmoid(-margins), margins


OBJECTIVE = Dpo
