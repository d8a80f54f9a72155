"""A plan and a result as labelled lines, for the terminal, the report and the web page alike."""

from typing import Any

from luthier.display import amount, counted, short_path

METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "full fine-tuning"}
METRICS = (
    ("loss", "Loss", "{:.3f}"),
    ("perplexity", "Perplexity", "{:,.2f}"),
    ("token_accuracy", "Token accuracy", "{:.1%}"),
    ("exact_match", "Exact match", "{:.1%}"),
    ("kl", "KL from the teacher", "{:.3f}"),
    ("teacher_agreement", "Agreement with the teacher", "{:.1%}"),
)


def plan_lines(plan: dict[str, Any]) -> list[tuple[str, str]]:
    lengths, dropped = plan["lengths"], sum(plan["dropped"].values())
    lines = [
        ("Data", ", ".join(map(short_path, plan["data"]))),
        ("Read as", f"{plan['format']} ({' | '.join(plan['columns'][:3])})"),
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
    if "device" in plan:
        lines.append(("Device", f"{plan['device']} ({plan['device_name']}), {plan['precision']}"))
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
