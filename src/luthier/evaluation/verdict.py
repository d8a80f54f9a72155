"""Whether to ship the model, in plain sentences. The first says why, and the second names a baseline that wins."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from luthier.display import counted
from luthier.evaluation.statistics import FEWEST_ROWS, Difference
from luthier.runs.results import Outcome, TaskScore, Verdict
from luthier.runs.verdict_wording import BASELINES, metric_title, score_text

NEXT_STEPS = {
    "majority": "Check that the answers belong to their prompts, or train for more --epochs or --minutes.",
    "linear": "Try more --epochs or --minutes, or a larger --model; or ship the linear model.",
    "prompted": "Try more rows or more --epochs, or use the starting model with such a prompt.",
    **dict.fromkeys(("longer", "shorter"), "Try more pairs, or pairs whose answers are equally long."),
}
TRAIN_LESS = "Try a lower --lr or fewer --epochs."
MOST_ROWS_ASKED_FOR = 20_000


class Reason(NamedTuple):
    """One finding. Only its example may quote a row or an answer, so that the rest can be published."""

    code: str
    finding: str
    advice: str = ""
    example: str = ""

    def __str__(self) -> str:
        return f"{self.finding}{self.example}. {self.advice}".rstrip()


class Findings(NamedTuple):
    """Each difference is in the tuned model's favour."""

    task: TaskScore
    gain: Difference
    loss_fall: Difference
    over_chance: Difference | None
    over_chance_when_new: Difference | None
    """On the other rows, if some were trained on."""
    leads: Mapping[str, Difference]
    damage: Reason | None


def _to_settle(difference: Difference) -> str:
    missing = difference.rows_missing
    if missing is None and difference.rows < FEWEST_ROWS:
        missing = FEWEST_ROWS - difference.rows
    if missing is None or missing > MOST_ROWS_ASKED_FOR:
        return "Try more --epochs or a higher --lr."
    return f"About {missing:,} more would settle it; hold them out with --eval-rows, or give --eval-data."


def _only_the_form(findings: Findings) -> Difference | None:
    """The lead that should show that answers fit their own rows, if it does not."""
    if findings.over_chance is None:
        return None
    # In free text the commonest answer is just any one, and says nothing about the form.
    leads = [findings.over_chance, *([findings.leads["majority"]] if findings.task["kind"] != "text" else [])]
    return min((lead for lead in leads if not lead.is_gain), key=lambda lead: lead.mean, default=None)


def _outcome(findings: Findings) -> tuple[Outcome, Reason]:
    task, fall = findings.task, findings.loss_fall
    gain = fall if task["kind"] == "tokens" else findings.gain
    scores = f"from {score_text(task, task['before'])} to {score_text(task, task['after'])}"
    change = f"{metric_title(task)} went {scores} on {counted(task['rows'], 'row')}"
    if task["kind"] == "tokens":
        change += f", and their loss {'fell' if fall.mean > 0 else 'rose'} by {abs(fall.mean):.3f}"
    if findings.damage:
        return "broken", findings.damage._replace(advice="Try a lower --lr, or more steps, and check the data.")
    if gain.is_loss:
        return "worse", Reason("score_fell", change, TRAIN_LESS)
    if not gain.is_gain and fall.is_loss and gain.mean <= 0:
        return "worse", Reason("loss_rose", f"{change}, and their loss rose by {-fall.mean:.3f}", TRAIN_LESS)
    if not gain.is_gain:
        doubt = "which are too few to tell" if gain.mean or gain.rows < FEWEST_ROWS else "which is no change"
        return "unclear", Reason("no_clear_gain", f"{change}, {doubt}", _to_settle(gain))
    if lead := _only_the_form(findings):
        doubt = "but answers in the right form would do about as well by chance"
        advice = _to_settle(lead) if lead.mean > 0.05 else NEXT_STEPS["majority"]
        return "unclear", Reason("only_the_form", f"{change}, {doubt}", advice)
    if (new := findings.over_chance_when_new) and not new.is_gain:
        trained = f"{task['rows'] - new.rows:,} of them were trained on"
        others = ", and the others do not show it to beat chance" if new.rows else ""
        return "unclear", Reason("trained_rows", f"{change}, but {trained}{others}", "Score it on new rows.")
    return "better", Reason("score_rose", change)


def _winning_baseline(findings: Findings) -> Iterator[Reason]:
    task = findings.task
    for name, lead in sorted(findings.leads.items(), key=lambda pair: pair[1].mean)[:1]:
        score = score_text(task, task["after"] - lead.mean)
        if lead.mean < 0:
            certainty = "" if lead.is_loss else ", though these rows are too few to be sure"
            yield Reason(
                "baseline_wins", f"A baseline wins: {BASELINES[name]} scores {score}{certainty}", NEXT_STEPS[name]
            )
        elif not lead.is_gain and lead.rows >= FEWEST_ROWS and name != "majority":
            yield Reason(
                "baseline_ties", f"These rows do not show it to beat a baseline: {BASELINES[name]} scores {score}"
            )


def verdict(findings: Findings, caveats: Sequence[Reason]) -> Verdict:
    outcome, first = _outcome(findings)
    baselines = [
        each._replace(advice="") if each.advice == first.advice else each for each in _winning_baseline(findings)
    ]
    reasons = [first, *baselines, *caveats]
    return {
        "outcome": outcome,
        "reasons": list(map(str, reasons)),
        "findings": [{"code": each.code, "text": f"{each.finding}."} for each in reasons],
    }
