"""DPO (arXiv 2305.18290), and its variant IPO (arXiv 2310.12036)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from luthier.objectives.preference import Answers, Preference


class Dpo(Preference):
    has_reference, study_share = True, 0.45

    def pair_losses(self, chosen: Answers, rejected: Answers) -> tuple[Tensor, Tensor]:
        beta, doubt = self.settings.beta, self.settings.label_smoothing
        margins = beta * (chosen.shifts - rejected.shifts)
        if self.settings.variant == "ipo":  # Per token, as its authors have it and TRL does.
            lead = chosen.shifts / chosen.lengths - rejected.shifts / rejected.lengths
            return (lead - 1 / (2 * beta)).square(), margins
        return -(1 - doubt) * logsigmoid(margins) - doubt * logsigmoid(-margins), margins


OBJECTIVE = Dpo
