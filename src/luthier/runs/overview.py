"""One line's worth about a run, read from the end of its log."""

from typing import TypedDict, cast

from luthier.errors import InputError
from luthier.runs.events import StepEvent, last_events
from luthier.runs.results import Assessment, TaskScore
from luthier.runs.run import Run

HEADLINE = ("kind", "metric", "rows", "before", "after", "interval")


class Overview(TypedDict):
    name: str
    path: str
    status: str
    stage: int
    step: int
    steps: int | None
    loss: float | None
    held_out_loss: float | None
    outcome: str | None
    task: TaskScore | None
    """These two are the verdict's."""
    model: str | None
    created: float | None


def overview(run: Run) -> Overview:
    steps = (event for event in reversed(last_events(run.events_path)) if event["event"] == "step")
    step = next(steps, cast(StepEvent, {}))
    try:
        record = run.record
    except InputError:
        record = {}
    status, stages = run.status, record.get("stages")
    after = stages[-1].get("after") if stages and status == "done" else None
    assessment = record.get("assessment", {}) if status == "done" else Assessment()
    task = assessment.get("task", {})
    return {
        "name": run.path.name,
        "path": str(run.path),
        "status": status,
        "stage": step.get("stage", 1),
        "step": step.get("step", 0),
        "steps": step.get("steps"),
        "loss": step.get("loss"),
        "held_out_loss": after["loss"] if after and "reward" not in after else None,
        "outcome": assessment["verdict"]["outcome"] if "verdict" in assessment else None,
        "task": cast(TaskScore, {key: value for key, value in task.items() if key in HEADLINE}) or None,
        "model": record["provenance"]["base"]["name"] if "provenance" in record else None,
        "created": record.get("created"),
    }


def overview_cells(line: Overview) -> list[str]:
    step = f"{line['step']:,}/{line['steps']:,}" if line["steps"] else "-"
    losses = ["-" if loss is None else f"{loss:.3f}" for loss in (line["loss"], line["held_out_loss"])]
    return [line["status"], step + (f" of stage {line['stage']}" if line["stage"] > 1 else ""), *losses]
