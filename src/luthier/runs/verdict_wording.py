"""A verdict and a search's trials as lines, tables and plots, for the terminal, the report, the page and the card."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from luthier.display import counted, duration
from luthier.runs.history import COLOURS, Curve, line_plot, scatter_plot
from luthier.runs.results import Acceptable, Assessment, Comparison, ParentScore, Retention, TaskScore, Trial, Tuning
from luthier.runs.wording import Lines, Table, title_of_metric
from luthier.tasks import built_in_metrics, task_types

BASELINES = {
    "majority": "the commonest answer",
    "constant": "always answering the median",
    "linear": "TF-IDF with a linear model",
    "embeddings": "frozen embeddings with a linear model",
    "prompted": "the starting model with a proper prompt",
    "longer": "picking the longer answer",
    "shorter": "picking the shorter answer",
}
HEADLINES = {
    "better": "The model got better.",
    "worse": "The model got worse.",
    "unclear": "It is unclear whether training helped.",
    "broken": "The model is broken.",
}
DETAILS = {
    "accuracy": "accuracy {:.1%}",
    "macro_f1": "macro F1 {:.1%}",
    "same_tags": "rows with all tags right {:.1%}",
    "mean_error": "mean error {:.3g}",
    "constant_mean_error": "that of the median {:.3g}",
    "character_error_rate": "character error rate {:.1%}",
    "starting_error_rate": "that of the starting model {:.1%}",
    "parses": "answers that parse {:.1%}",
    "right_name": "right tool {:.1%}",
    "chosen_gained_more": "the chosen answer gained more than the other in {:.1%}",
}


def metric_title(task: TaskScore) -> str:
    return title_of_metric(task["metric"])


def score_text(task: TaskScore, score: float | None) -> str:
    """A user's own metric need not be a share."""
    if score is None:
        return "-"
    if metric := built_in_metrics().get(task["metric"]):
        return f"{score:.1%}" if metric.is_share else f"{round(score, 4) + 0:.3g}"
    return f"{score:.1%}" if task["metric"] == "judge" else f"{score:.4g}"


def verdict_lines(result: Mapping[str, Any]) -> list[str]:
    """The headline with its reason, then the other reasons. `result` is a run's, or an evaluation."""
    if verdict := result.get("verdict"):
        first, *others = verdict["reasons"]
        return [f"{HEADLINES[verdict['outcome']]} {first}", *others]
    before, after = result.get("before"), result.get("after")
    if not before or not after or before["loss"] is None or after["loss"] is None:
        return ["Nothing was held out, so there is no before and after."]
    return [f"Held-out loss went from {before['loss']:.3f} to {after['loss']:.3f}. For a verdict, use luthier eval."]


def _with_interval(task: TaskScore, score: float, interval: list[float]) -> str:
    return f"{score_text(task, score)} ({score_text(task, interval[0])} to {score_text(task, interval[1])})"


def _header(task: TaskScore) -> list[str]:
    return [f"Task: {task_types()[task['kind']].title}, {task['rows']:,} rows", metric_title(task)]


def task_table(assessment: Assessment) -> Table:
    task = assessment["task"]
    rows = [["This model", _with_interval(task, task["after"], task["interval"])]]
    rows += [["The starting model", score_text(task, task["before"])]] if task["before"] is not None else []
    for baseline in assessment["baselines"]:
        name = BASELINES.get(baseline["name"], baseline["name"])
        rows.append([name[0].upper() + name[1:], score_text(task, baseline["score"])])
    return _header(task), rows


class Bar(NamedTuple):
    name: str
    text: str
    span: tuple[float, float]
    """Its left edge and its width, in percent of the chart."""
    interval: tuple[float, float] | None


def score_bars(assessment: Assessment) -> list[Bar]:
    task = assessment["task"]
    scores = [task["after"], *([] if task["before"] is None else [task["before"]])]
    scores += [baseline["score"] for baseline in assessment["baselines"]]
    low, high = min(0, *scores, *task["interval"]), max(1, *scores, *task["interval"])

    def span(first: float, second: float) -> tuple[float, float]:
        percent = 100 / (high - low)
        return round(percent * (min(first, second) - low), 1), round(percent * abs(second - first), 1)

    rows = enumerate(zip(task_table(assessment)[1], scores, strict=True))
    return [
        Bar(name, text, span(0, score), None if at else span(*task["interval"])) for at, ((name, text), score) in rows
    ]


TAGS_CHARTED = 12


def detail_bars(task: Mapping[str, Any]) -> tuple[str, list[Bar]]:
    """The chart that suits the task, under its title. Labels have their table of confusions instead."""
    if task["kind"] == "episodes":
        names = zip(("The starting model", "This model"), task["success"], strict=True)
        shares = [(name, share, f"{share:.1%}") for name, share in names if share is not None][::-1]
        title = "Episodes that succeed"
    elif task["kind"] == "tags":
        tags = sorted(task.get("per_label", []), key=lambda each: -each["rows"])[:TAGS_CHARTED]
        shares = [(each["label"], each["f1"], f"{each['f1']:.0%} on {counted(each['rows'], 'row')}") for each in tags]
        title = "F1 of the commonest tags"
    else:
        return "", []
    return title, [Bar(name, text, (0, round(100 * share, 1)), None) for name, share, text in shares]


def points_plot(task: TaskScore) -> str:
    return scatter_plot(task["points"], "The number in the data", "The model's number")


def _acceptable_texts(targets: list[Acceptable]) -> Iterator[str]:
    for found in targets:
        if found["threshold"] is None:  # Then no higher accuracy has one either.
            yield f"too few rows are sure enough to promise {found['accuracy']:.0%} accuracy"
            return
        rows = f"{found['share']:.0%} of the rows at {found['accuracy']:.0%} accuracy"
        yield f"{rows} (confidence {found['threshold']:g} or more)"


def _episodes_text(task: Mapping[str, Any]) -> str:
    def change(name: str, form: str) -> str:
        return " to ".join(form.format(each) for each in task[name] if each is not None)

    success, calls, turns = change("success", "{:.1%}"), change("calls", "{:.1f}"), change("turns", "{:.1f}")
    return f"{success} succeed, with {calls} calls and {turns} turns each"


def earlier_rows(parent: ParentScore) -> str:
    rows = counted(parent["rows"], "row")
    return f"{rows} that the earlier run had right" if parent.get("were_known") else f"the earlier run's {rows}"


def detail_lines(assessment: Assessment) -> Lines:
    task: Mapping[str, Any] = assessment["task"]
    details = [form.format(task[key]) for key, form in DETAILS.items() if key in task and key != task["metric"]]
    lines = [("Also", ", ".join(details))] if details else []
    if "acceptable" in task:
        error = f"confidence is off by {100 * task['calibration_error']:.1f} points on average"
        parts, commonest = list(_acceptable_texts(task["acceptable"])), assessment.get("labels")
        if commonest and (share := commonest["majority_baseline"]) >= task["acceptable"][0]["accuracy"]:
            parts.append(f"but always giving the commonest label has {share:.1%} accuracy too")
        lines.append(("Accept", "; ".join([*parts, error])))
    for each in task.get("at_run_thresholds", ()):
        promise = f"The run's threshold for {each['accuracy']:.0%} accuracy, {each['threshold']:g},"
        found = f"accepts {each['share']:.0%} of these rows, and {each['found']:.1%} of those are right"
        lines.append(("Promised", f"{promise} {found}"))
    if "success" in task:
        lines.append(("Episodes", _episodes_text(task)))
    if "chosen_probability" in task:
        lines.append(("Chosen", "{:.1%} to {:.1%} probability a token".format(*task["chosen_probability"])))
    if "answer_characters" in task:
        lines.append(("Length", "{:,.0f} to {:,.0f} characters an answer".format(*task["answer_characters"])))
    if parent := assessment.get("parent"):
        change = f"from {score_text(parent, parent['before'])} to {score_text(parent, parent['after'])}"
        lines.append(("Earlier", f"{metric_title(parent)} on {earlier_rows(parent)} went {change}"))
    if kept := assessment.get("retention"):
        lines.append(("Kept", f"{kept['score']:.0%} agreement with the original model's answers to general prompts"))
    return lines


def comparison_table(comparison: Comparison) -> Table:
    task = comparison["task"]
    rows = [[each["run"], _with_interval(task, each["score"], each["interval"])] for each in comparison["runs"]]
    return _header(task), rows


def settings_table(comparison: Comparison) -> Table:
    header = ["Settings that differ", *(each["run"] for each in comparison["runs"])]
    return header, [[key, *values] for key, values in comparison["settings"].items()]


def retention_table(kept: Retention) -> Table:
    return ["Prompt", "Before", "After"], [[each["prompt"], each["before"], each["after"]] for each in kept["samples"]]


def label_table(task: TaskScore) -> Table:
    """The weakest label first."""
    labels = sorted(task.get("per_label", []), key=lambda each: each["f1"])
    rows = [
        [x["label"], x["rows"], *(f"{share:.0%}" for share in (x["precision"], x["recall"], x["f1"]))] for x in labels
    ]
    return ["Label", "Rows", "Precision", "Recall", "F1"], rows


NAMES = {
    "optimizer.lr": "Learning rate",
    "training.batch_size": "Batch size",
    "training.epochs": "Epochs",
    "training.prompt_noise": "Prompt noise",
}


def trial_line(trial: Trial) -> str:
    settings = ", ".join(f"{NAMES[key].lower()} {value:.3g}" for key, value in trial["settings"].items())
    outcome: str = trial["outcome"]
    if scores := trial.get("scores"):
        outcome = f"validation loss {scores['loss']:.3f}, exact match {scores['exact_match']:.1%}"
    return f"Trial {trial['number']} ({settings}): {outcome}"


def _cells(trial: Trial, tuning: Tuning) -> list[str]:
    if not (scores := trial.get("scores")):
        return ["-"] * (2 if tuning["score"] == "probability" else 1)
    if tuning["score"] == "probability":
        return [f"{scores['score']:.1%}", f"{scores['exact_match']:.1%}"]
    return [f"{scores['loss']:.4f}"]


def trial_table(tuning: Tuning) -> Table:
    rows = []
    for trial in tuning["trials"]:
        number, settings = trial["number"], [f"{trial['settings'][key]:.3g}" for key in tuning["keys"]]
        marks = {"defaults": number == 1, "winner": number == tuning["winner"], trial["outcome"]: "scores" not in trial}
        note = ", ".join(mark for mark, holds in marks.items() if holds)
        rows.append([number, *settings, *_cells(trial, tuning), duration(trial["seconds"]), note])
    scores = ["Score", "Exact"] if tuning["score"] == "probability" else ["Loss"]
    return ["Trial", *(NAMES[key] for key in tuning["keys"]), *scores, "Time", ""], rows


def search_conclusion(tuning: Tuning) -> str:
    winner = "The defaults were" if tuning["winner"] == 1 else f"Trial {tuning['winner']} was"
    by = "the mean probability of the right answer" if tuning["score"] == "probability" else "the loss"
    plus = ""
    if tuning["lora_plus"] != 1:
        plus = f" The learning rates go with LoRA+ x{tuning['lora_plus']:g}, which --lr turns off."
    return (
        f"{winner} the best of {counted(len(tuning['trials']), 'trial')}, by {by} on {tuning['validation_rows']:,} "
        "validation rows. The output is trained with those settings on all training rows, and its verdict is from "
        f"held-out rows, which had no part in the choice.{plus} To use the settings again, give the run's recipe.yaml "
        "to --config."
    )


def trial_plot(tuning: Tuning) -> str:
    finished = [trial for trial in tuning["trials"] if "scores" in trial]
    is_loss = tuning["score"] == "loss"
    numbers = [trial["number"] for trial in finished]
    values = [trial["scores"]["loss"] if is_loss else 100 * trial["scores"]["score"] for trial in finished]
    best = accumulate(values, min if is_loss else max)
    curves = [
        Curve("best so far", list(zip(numbers, best, strict=True)), COLOURS[0]),
        Curve("finished trials", list(zip(numbers, values, strict=True)), COLOURS[1], marked=True, joined=False),
    ]
    return line_plot(curves, "Validation loss" if is_loss else "Validation score in %", "trial", from_zero=False)
