"""How a run's end is written down: `result.json`, `report.html` and a last event."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, Unpack, cast

from luthier.errors import InputError
from luthier.runs.checkpoints import list_checkpoints
from luthier.runs.history import History, plots
from luthier.runs.results import Assessment, Ending, EvaluationReport, Result, StageOutcome
from luthier.runs.run import Run
from luthier.runs.templating import templates
from luthier.storage import read_stored, write_atomically


def _evaluations(run: Run) -> Iterator[EvaluationReport]:
    for path in sorted(run.path.glob("evaluations/[!.]*.json")):
        with suppress(InputError):  # A damaged one must not keep a run from ending.
            yield read_stored(path, "")


def write_report(run: Run) -> None:
    history = History(run.events())
    template = templates().get_template("report.html")
    page = template.render(
        name=run.path.name,
        result=run.result,
        history=history,
        plots=plots(history),
        evaluations=list(_evaluations(run)),
        recipe=(run.path / "recipe.yaml").read_text(encoding="utf-8"),
    )
    write_atomically(run.path / "report.html", page)


def _result(run: Run, status: str) -> Result:
    record = run.required_record
    stages = record.get("stages", [])
    last = stages[-1] if status == "done" else cast(StageOutcome, {})
    answers = zip(last.get("samples", []), record.get("answers_before", []), strict=False)
    steps = sum(stage["steps"] for stage in stages) if last else sum(History(run.events()).stage_lengths.values())
    result: Result = {
        **(record.get("assessment", Assessment()) if last else Assessment()),
        "status": status,
        "steps": steps,
        "before": record.get("before"),
        "after": last.get("after"),
        "samples": [
            {"prompt": each["prompt"], "expected": each["expected"], "before": before, "after": each["answer"]}
            for each, before in answers
        ],
        "labels": record.get("assessment", {}).get("labels", last.get("labels")) if last else None,
        "worst": last.get("worst", []),
        "stages": [{"steps": each["steps"], "kept_step": each["kept_step"], "after": each["after"]} for each in stages],
        "checkpoints": [checkpoint.path.name for checkpoint in list_checkpoints(run.path)],
        "provenance": record.get("provenance"),
    }
    return {**result, "tuning": record["tuning"]} if "tuning" in record else result


def restore_result(run: Run) -> None:
    """Write a finished run's result and report again, if the result is missing or damaged."""
    try:
        _ = run.result
    except InputError:
        run.save_result(_result(run, "done"))
        write_report(run)


def end_run(run: Run, status: Literal["done", "stopped", "failed"], **details: Unpack[Ending]) -> None:
    if not run.writes:
        return
    # After a failure the disk may be full, and a second error must not hide the first.
    ignored = () if status == "done" else (OSError, InputError)
    with suppress(*ignored):
        run.save_result({**_result(run, status), **details})
        write_report(run)
    with suppress(*ignored):
        run.log({"event": status, **details})
