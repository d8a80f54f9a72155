"""A plan and a result as labelled lines, for the terminal, the report and the web page alike."""

from typing import Any

from luthier.display import amount, counted, duration, file_size, gigabytes, quoted_path, short_path

METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "full fine-tuning"}
METRICS = (
    ("loss", "Loss", "{:.3f}"),
    ("perplexity", "Perplexity", "{:,.2f}"),
    ("token_accuracy", "Token accuracy", "{:.1%}"),
    ("exact_match", "Exact match", "{:.1%}"),
    ("answer_match", "Generated answers right", "{:.1%}"),
    ("kl", "KL from the teacher", "{:.3f}"),
    ("teacher_agreement", "Agreement with the teacher", "{:.1%}"),
)


def plan_lines(plan: dict[str, Any]) -> list[tuple[str, str]]:
    lengths, dropped = plan["lengths"], sum(plan["dropped"].values())
    lines = [
        ("Data", ", ".join(map(short_path, dict.fromkeys(plan["data"])))),
        ("Read as", f"{plan['format']} ({' | '.join(plan['columns'])})"),
        (
            "Rows",
            f"{plan['rows']:,} read, {dropped:,} dropped, {plan['truncated']:,} cut; "
            f"{counted(plan['examples'], 'example')}, {plan['held_out']:,} held out",
        ),
        (
            "Tokens",
            f"{plan['tokens']:,}, of which {plan['trained_tokens']:,} are trained; "
            f"per example {lengths['min']:,} to {lengths['max']:,}, median {lengths['median']:,}",
        ),
        ("Repeats", f"{counted(plan['duplicates'], 'duplicate')}; sharing prefixes saves {plan['prefix_saving']:.0%}"),
    ]
    model = f"{short_path(plan['model'])}, {METHODS[plan['method']]}"
    if "parameters" in plan:
        model += f", {amount(plan['trainable_parameters'])} trainable of {amount(plan['parameters'])} parameters"
    lines.append(("Model", model))
    if plan.get("teacher"):
        lines.append(("Teacher", plan["teacher"]))
    if "device" in plan:
        ranks = f"{plan['ranks']} x " if plan["ranks"] > 1 else ""
        lines.append(
            (
                "Device",
                f"{ranks}{plan['device']} ({plan['device_name']}), {plan['precision']}{', sharded' * plan['sharded']}",
            )
        )
        memory = f"about {gigabytes(plan['memory_estimate_bytes'])} of {gigabytes(plan['memory_limit_bytes'])}"
        recomputing = ", activation checkpointing" if plan["activation_checkpointing"] else ""
        lines.append(("Memory", f"{memory}; packs of up to {plan['pack_tokens']:,} tokens{recomputing}"))
    epochs = f" ({counted(plan['epochs'], 'epoch')})" if plan["epochs"] else ""
    order = "" if plan["order"] == "shuffle" else f", order {plan['order']}"
    steps = (
        f"{plan['steps']:,} of {counted(plan['batch_size'], 'example')}{epochs}, learning rate {plan['lr']:g}{order}"
    )
    return [*lines, ("Steps", steps)]


def _metric(scores: dict[str, Any] | None, key: str, form: str) -> str:
    value = (scores or {}).get(key)
    if scores is None or value is None:
        return "-"
    interval = scores.get(f"{key}_interval")
    text = f"{value:.3g}" if value > 1e9 else form.format(value)
    return text + (f" ({interval[0]:.0%} to {interval[1]:.0%})" if interval else "")


def score_lines(*columns: dict[str, Any] | None) -> list[tuple[str, ...]]:
    """One line per metric, with a cell per set of scores. Ranges are 95% intervals."""
    present = [metric for metric in METRICS if any(metric[0] in (scores or {}) for scores in columns)]
    return [(label, *(_metric(scores, key, form) for scores in columns)) for key, label, form in present]


def verdict(before: dict[str, Any] | None, after: dict[str, Any] | None) -> str:
    if not before or not after or before["loss"] is None or after["loss"] is None:
        return "Nothing was held out, so there is no before and after."
    change = f"from {before['loss']:.3f} to {after['loss']:.3f}"
    if after["loss"] < 0.99 * before["loss"]:
        return f"The model got better: held-out loss fell {change}."
    if after["loss"] > 1.01 * before["loss"]:
        return f"The model got worse: held-out loss rose {change}. Try a lower --lr or fewer --epochs."
    return f"The model hardly changed: held-out loss went {change}. Try more --epochs or a higher --lr."


Table = tuple[list[str], list[Any]]


def sample_table(samples: list[dict[str, str]]) -> Table:
    keys = ("prompt", "expected", "before", "after")
    return [key.capitalize() for key in keys], [[sample[key].strip() for key in keys] for sample in samples]


def evaluation_table(evaluation: dict[str, Any]) -> Table:
    title, base = f"On {counted(evaluation['examples'], 'example')}", evaluation.get("base")
    return (
        ([title, "Base", "Tuned"], score_lines(base, evaluation))
        if base
        else ([title, "Model"], score_lines(evaluation))
    )


def label_lines(labels: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [
        (
            "Labels",
            f"{labels['count']:,}; always answering {labels['majority']} would score {labels['majority_baseline']:.1%}",
        )
    ]
    return lines + (
        [("Invalid", f"{labels['invalid']:.1%} of the answers are not a label")] if "invalid" in labels else []
    )


def worst_table(worst: list[dict[str, Any]]) -> Table:
    keys = [key for key in ("prompt", "expected", "answer") if key in worst[0]]
    rows = [[*(each[key].strip() for key in keys), _metric(each, "loss", "{:.2f}")] for each in worst]
    return [*(key.capitalize() for key in keys), "Loss"], rows


def estimate_lines(estimate: dict[str, Any]) -> list[tuple[str, str]]:
    memory = (
        f"{gigabytes(estimate['memory_estimate_bytes'])} estimated, "
        f"{gigabytes(estimate['memory_measured_bytes'])} measured"
    )
    time = f"about {duration(estimate['seconds'])} for the whole run, at {estimate['seconds_per_step']:.3g} s a step"
    return [("Memory", memory + ", per process" * (estimate["ranks"] > 1)), ("Time", time)]


def export_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [("Exported", short_path(report.get("file", report["out"])))]
    if "logit_difference" in report:
        difference, agreement = report["logit_difference"], report["top_token_agreement"]
        check = (
            f"largest logit difference from the trained model {difference:.2g}; same top token at "
            f"{agreement:.0%} of positions"
        )
        lines.append(("Checked", f"{report['dtype']}: {check}"))
    if "modelfile" in report:
        lines.append(
            (
                "Checked",
                f"{report['quant']}, {file_size(report['bytes'])}: weights read back within "
                f"{report['weight_error']:.2%}",
            )
        )
        lines.append(("Next", f"ollama create my-model -f {quoted_path(report['modelfile'])}"))
    return lines + ([("Access", "private" if report["private"] else "public")] if "private" in report else [])
