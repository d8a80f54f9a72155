"""One line's worth about a run, read from the end of its log."""

from typing import Any

from luthier.errors import InputError
from luthier.runs.events import last_events
from luthier.runs.run import Run


def overview(run: Run) -> dict[str, Any]:
    step = next((event for event in reversed(last_events(run.events_path)) if event["event"] == "step"), {})
    try:
        record = run.record
    except InputError:
        record = {}
    status, stages = run.status, record.get("stages") or [{}]
    after = stages[-1].get("after") if status == "done" else None
    return {
        "name": run.path.name,
        "path": str(run.path),
        "status": status,
        "stage": step.get("stage", 1),
        "step": step.get("step", 0),
        "steps": step.get("steps"),
        "loss": step.get("loss"),
        "held_out_loss": after and after["loss"],
        "model": record.get("provenance", {}).get("base", {}).get("name"),
        "created": record.get("created"),
    }


def overview_cells(line: dict[str, Any]) -> list[str]:
    step = f"{line['step']:,}/{line['steps']:,}" if line["steps"] else "-"
    losses = ["-" if line[key] is None else f"{line[key]:.3f}" for key in ("loss", "held_out_loss")]
    return [line["status"], step + (f" of stage {line['stage']}" if line["stage"] > 1 else ""), *losses]
