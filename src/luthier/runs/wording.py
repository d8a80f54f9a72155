"""A plan and a result as labelled lines, for the terminal, the report and the web page alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from luthier.display import amount, counted, duration, file_size, gigabytes, quoted_path, short_path, shorten
from luthier.recipe.schema import HELPER_MODELS
from luthier.runs.events import SampleEvent
from luthier.runs.plans import Estimate, FeedbackSummary, PicturesSummary, PlanSummary, PreviewPicture
from luthier.runs.results import EvaluationReport, ExportReport, LabelSummary, ScoreSummary, WorstExample
from luthier.tasks import built_in_metrics, task_types
from luthier.tasks.scores import FEWEST_ROWS

METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "full fine-tuning"}
METRICS = (
    ("loss", "Loss", "{:.3f}"),
    ("perplexity", "Perplexity", "{:,.2f}"),
    ("token_accuracy", "Token accuracy", "{:.1%}"),
    ("exact_match", "Exact match", "{:.1%}"),
    ("answer_match", "Generated answers right", "{:.1%}"),
)
"""The scores of every objective, each with its label and format."""
SHARES = ("accuracy", "agreement", "success", "out_of_turns", "out_of_room")
"""An objective's own score is shown under its key's words, and as a percentage if that ends in one of these."""
Lines = list[tuple[str, str]]
Table = tuple[list[str], list[Any]]


def objective_title(name: str) -> str:
    return "SimPO" if name == "simpo" else name.upper()


def title_of_metric(name: str) -> str:
    if name.startswith("judge"):
        return "The share of wins against the expected answer"
    return metric.title if (metric := built_in_metrics().get(name)) else name.rpartition(":")[2]


def _task_lines(plan: PlanSummary) -> Lines:
    if not (task := plan.get("task")):
        return []
    lines = [("Task", task["description"])]
    if "rows" in task:
        metric, margin = built_in_metrics().get(task["metric"]), task["margin_of_error"]
        sureness = f", to within {100 * margin:.0f} points or better" if metric and metric.is_share else ""
        sureness = f", to within {margin:.2f} or better" if task["metric"] == "spearman" else sureness
        rows = counted(task["rows"], "unseen row")
        if "folds" in task:
            rows = f"all {task['rows']:,} rows by {task['folds']}-fold cross-validation"
        score = title_of_metric(task["metric"])
        if task_types()[task["kind"]].loss_counts == "always":
            score, sureness = "The loss", ""
        if task["rows"] < FEWEST_ROWS:
            sureness = f"; it needs {FEWEST_ROWS} to tell whether the model got better"
            sureness += f" (--eval-rows {FEWEST_ROWS})" if plan["examples"] >= 3 * FEWEST_ROWS else ""
        lines.append(("Verdict", f"{score} on {rows}{sureness}"))
    return lines


def _feedback_text(feedback: FeedbackSummary) -> str:
    good, bad = feedback["good"], feedback["bad"]
    parts = [f"{good:,} good and {bad:,} bad answers"] if good or bad else []
    if (longer := feedback["chosen_is_longer"]) is not None:
        parts.insert(0, f"{counted(feedback['pairs'], 'pair')}, with the longer answer chosen in {longer:.0%}")
    return "; ".join([*parts, f"{feedback['contradictory']:,} contradictory"])


def _pictures_text(pictures: PicturesSummary) -> str:
    shown = f"shown at up to {pictures['size']:,} pixels, as about {pictures['tokens']:,} tokens each"
    return f"{pictures['count']:,}, {shown}; their features take {file_size(pictures['cache_bytes'])} in the cache"


def picture_text(picture: PreviewPicture) -> str:
    return f"{picture['name']}: {picture['width']:,} x {picture['height']:,} pixels, {picture['tokens']:,} tokens"


def _data_lines(plan: PlanSummary) -> Lines:
    rows = f"{plan['rows']:,} read, {sum(plan['dropped'].values()):,} dropped, {plan['truncated']:,} cut"
    tokens = f"{plan['tokens']:,}, of which {plan['trained_tokens']:,} are trained"
    if "rewards" in plan:
        tokens = f"{plan['tokens'] - plan['examples']:,} in prompts, and the model's own answers are trained"
    saving = f"; sharing prefixes saves {plan['prefix_saving']:.0%}"
    if "encoder" in plan:
        tokens, saving = f"{plan['tokens']:,}", ""
    lengths = "per example {min:,} to {max:,}, median {median:,}".format(**plan["lengths"])
    among = "including " if plan.get("counts_held_out") else ""
    judged = [("Feedback", _feedback_text(plan["feedback"]))] if "feedback" in plan else []
    return [
        ("Data", ", ".join(map(short_path, dict.fromkeys(plan["data"])))),
        ("Read as", f"{plan['format']} ({' | '.join(plan['columns'])})"),
        ("Rows", f"{rows}; {counted(plan['examples'], 'example')}, {among}{plan['held_out']:,} held out"),
        *judged,
        *([("Pictures", _pictures_text(plan["pictures"]))] if "pictures" in plan else []),
        ("Tokens", f"{tokens}; {lengths}"),
        ("Repeats", f"{counted(plan['duplicates'], 'duplicate')}{saving}"),
    ]


def _hardware_lines(plan: PlanSummary) -> Lines:
    ranks = f"{plan['ranks']} x " if plan["ranks"] > 1 else ""
    sharded = ", sharded" if plan["sharded"] else ""
    memory = f"about {gigabytes(plan['memory_estimate_bytes'])} of {gigabytes(plan['memory_limit_bytes'])}"
    recomputing = ", activation checkpointing" if plan["activation_checkpointing"] else ""
    return [
        ("Device", f"{ranks}{plan['device']} ({plan['device_name']}), {plan['precision']}{sharded}"),
        ("Memory", f"{memory}; packs of up to {plan['pack_tokens']:,} tokens{recomputing}"),
    ]


def steps_line(plan: PlanSummary) -> tuple[str, str]:
    epochs = f" ({counted(plan['epochs'], 'epoch')})" if plan["epochs"] else ""
    order = "" if plan["order"] == "shuffle" else f", order {plan['order']}"
    unit = "pair" if "feedback" in plan and plan["feedback"]["pairs"] else "prompt" if "rewards" in plan else "example"
    steps = f"{plan['steps']:,} of {counted(plan['batch_size'], unit)}{epochs}"
    if "minutes" in plan:
        steps = f"as many as fit into {counted(plan['minutes'], 'minute')}, up to {steps}"
    plus = f" (LoRA+ x{plan['lora_plus']:g})" if plan.get("lora_plus", 1) != 1 else ""
    noise = f", prompt noise {plan['prompt_noise']:g}" if plan.get("prompt_noise") else ""
    return "Steps", f"{steps}, learning rate {plan['lr']:g}{plus}{noise}{order}"


def plan_lines(plan: PlanSummary) -> Lines:
    model = f"{short_path(plan['model'])}, {METHODS[plan['method']]}"
    if encoder := plan.get("encoder"):
        tuned = f"{encoder['tuned_layers']} of its {encoder['layers']} layers tuned"
        tuned += f" below the last {top}" if (top := encoder.get("frozen_top")) else ""
        model = f"{short_path(plan['model'])}, an encoder with {tuned}"
    if "parameters" in plan:
        model += f", {amount(plan['trainable_parameters'])} trainable of {amount(plan['parameters'])} parameters"
    helpers = [(key.capitalize(), str(plan.get(key))) for key in HELPER_MODELS if plan.get(key)]
    if encoder and encoder["reason"]:
        helpers.insert(0, ("Why", f"{encoder['reason']}. To choose yourself: --model"))
    if "why_no_encoder" in plan:
        helpers.insert(0, ("Why", plan["why_no_encoder"]))
    if "beta" in plan:
        helpers.append(("Learning", f"{objective_title(plan['objective'])}, beta {plan['beta']:g}"))
    helpers += [(key.capitalize(), str(plan.get(key))) for key in ("sampling", "tools", "rewards") if key in plan]
    hardware = _hardware_lines(plan) if "device" in plan else []
    tip = [("Tip", plan["tip"])] if "tip" in plan else []
    return [*_data_lines(plan), *_task_lines(plan), ("Model", model), *helpers, *hardware, steps_line(plan), *tip]


def _metric(scores: Mapping[str, Any] | None, key: str, form: str) -> str:
    value = (scores or {}).get(key)
    if scores is None or value is None:
        return "-"
    interval = scores.get(f"{key}_interval")
    text = f"{value:.3g}" if value > 1e9 else form.format(value)
    return text + (f" ({interval[0]:.0%} to {interval[1]:.0%})" if interval else "")


def _own_metrics(scores: ScoreSummary) -> Iterator[tuple[str, str, str]]:
    for key, value in scores.items():
        if key not in ScoreSummary.__annotations__ and isinstance(value, float):
            label = key.upper() if len(key) <= 3 else key.replace("_", " ").capitalize()
            yield key, label, "{:.1%}" if key.endswith(SHARES) else "{:.3f}"


def score_lines(*columns: ScoreSummary | None) -> list[tuple[str, ...]]:
    """One line per metric, with a cell per set of scores. Ranges are 95% intervals."""
    given = [scores for scores in columns if scores]
    metrics = [metric for metric in METRICS if any(metric[0] in scores and "reward" not in scores for scores in given)]
    metrics += dict.fromkeys(metric for scores in given for metric in _own_metrics(scores))
    return [(label, *(_metric(scores, key, form) for scores in columns)) for key, label, form in metrics]


def sample_table(samples: list[dict[str, str]]) -> Table:
    keys = ("prompt", "expected", "before", "after")
    return [key.capitalize() for key in keys], [[sample[key].strip() for key in keys] for sample in samples]


def drawn_lines(event: SampleEvent, limit: int) -> Lines:
    def brief(text: str) -> str:
        return shorten(" ".join(text.split()), limit)

    answers = (("Answer" if x["reward"] is None else f"Got {x['reward']:.2g}", x["answer"]) for x in event["answers"])
    return [(label, brief(text)) for label, text in [("Prompt", event["prompt"]), *answers]]


def evaluation_table(evaluation: EvaluationReport) -> Table:
    title = f"On {counted(evaluation['examples'], 'example')}"
    if trained := evaluation.get("trained_rows"):
        title += f", with {counted(trained, 'trained row')}"
    if base := evaluation.get("base"):
        return [title, "Base", "Tuned"], score_lines(base, evaluation)
    return [title, "Model"], score_lines(evaluation)


def label_lines(labels: LabelSummary) -> Lines:
    baseline = f"the commonest in these rows is {labels['majority']}, with {labels['majority_baseline']:.1%}"
    lines = [("Labels", f"{labels['count']:,}; {baseline}")]
    if "invalid" in labels:
        lines.append(("Invalid", f"{labels['invalid']:.1%} of the answers are not a label"))
    return lines


def worst_table(worst: list[WorstExample]) -> Table:
    keys = [key for key in ("prompt", "expected", "answer") if key in worst[0]]
    rows = [[*(str(each.get(key)).strip() for key in keys), _metric(each, "loss", "{:.2f}")] for each in worst]
    return [*(key.capitalize() for key in keys), "Loss"], rows


def estimate_lines(estimate: Estimate) -> Lines:
    estimated, measured = gigabytes(estimate["memory_estimate_bytes"]), gigabytes(estimate["memory_measured_bytes"])
    scope = ", per process" if estimate["ranks"] > 1 else ""
    pace = f"{counted(estimate['steps'], 'step')} at {estimate['seconds_per_step']:.3g} s a step"
    time = f"about {duration(estimate['seconds'])} for {pace}, and then the verdict's answers"
    return [("Memory", f"{estimated} estimated, {measured} measured{scope}"), ("Time", time)]


def export_lines(report: ExportReport) -> Lines:
    lines = [("Exported", short_path(report.get("file", report["out"])))]
    if "logit_difference" in report:
        difference = f"largest logit difference from the trained model {report['logit_difference']:.2g}"
        if "top_token_agreement" in report:
            difference += f"; same top token at {report['top_token_agreement']:.0%} of positions"
        lines.append(("Checked", f"{report['dtype']}: {difference}"))
    if "same_answers" in report:
        which = "answers to trained rows" if report.get("on_trained_rows") else "held-out answers"
        same = f"{report['same_answers']} of {report['compared_answers']} {which} equal the run's"
        if as_tokens := report["compared_answers"] - report.get("through_template", 0):
            same += f"; {as_tokens} were prompted with the run's tokens, and not through the export's chat template"
        lines.append(("Answers", same))
    if "score" in report and not report.get("on_trained_rows"):
        against = f"against the run's {report['run_score']:.3f}"
        lines.append(("Score", f"{report['metric']} {report['score']:.3f}, {against}"))
    if "not_compared" in report:
        lines.append(("Answers", f"not compared with the run's: {report['not_compared']}"))
    if "modelfile" in report:
        error = f"weights read back within {report['weight_error']:.2%}"
        lines.append(("Checked", f"{report['quant']}, {file_size(report['bytes'])}: {error}"))
        command = f"ollama create my-model -f {quoted_path(report['modelfile'])}"
        if "mmproj" in report:
            command = f"llama-server --model {quoted_path(report['file'])} --mmproj {quoted_path(report['mmproj'])}"
        lines.append(("Next", command))
    if "private" in report:
        lines.append(("Access", "private" if report["private"] else "public"))
    return lines
