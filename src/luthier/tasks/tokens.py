"""Plain text and token ids. There is no answer to generate, so the verdict follows the loss."""

from dataclasses import dataclass

from luthier.tasks.scores import Metric, RowScores
from luthier.tasks.task import EvalSet, Outputs, Task


@dataclass(frozen=True)
class Tokens(Task):
    kind = "tokens"
    title = "plain tokens"
    rank = 100
    metrics = (Metric("token_accuracy", "Token accuracy"),)
    form = "plain text"
    longest_answer = 48
    most_questions = 8
    scores_beginnings = True
    has_long_rows = True
    must_beat = None
    loss_counts = "always"

    def scores(self, eval_set: EvalSet, outputs: Outputs, metric: Metric) -> RowScores:
        return metric.of((item.key for item in eval_set.items), outputs.token_accuracies)

    def baseline_answers(self, eval_set: EvalSet) -> dict[str, list[str]]:
        return {}


TASK = Tokens
