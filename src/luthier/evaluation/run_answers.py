"""The answers that a run keeps in `answers/`, and the assessment that is made from them once its output is safe."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from luthier.data.rows import Tally
from luthier.errors import InputError
from luthier.evaluation.assessing import Assessor
from luthier.evaluation.exam import Exam, Precedent, Question
from luthier.evaluation.metrics import metric_named
from luthier.evaluation.preference import NOTHING_TO_COMPARE, assess_preference
from luthier.evaluation.reward import assess_reward
from luthier.evaluation.sitting import Sitting
from luthier.evaluation.verdict import Reason
from luthier.prediction.writers import WRITERS, Table
from luthier.recipe.schema import Evaluation
from luthier.runs.run import ROWS_TO_CHECK, Run
from luthier.storage import atomic_file, read_stored, write_json

VERSION, MOST_LISTED = 1, 100


def _path(run: Run, name: str) -> Path:
    return run.path / "answers" / f"{name}.json"


def keep(run: Run, name: str, record: Exam | Sitting) -> None:
    """`name` is "exam", or the sitting's: "start" or "end"."""
    if run.writes:
        _path(run, name).parent.mkdir(exist_ok=True)
        write_json(_path(run, name), {"version": VERSION, "record": vars(record)})


def _read(run: Run, name: str) -> dict[str, Any] | None:
    """A run of the first release has none."""
    return read_stored(_path(run, name), "Remove it.")["record"] if _path(run, name).exists() else None


def kept_exam(run: Run) -> Exam | None:
    if (record := _read(run, "exam")) is None:
        return None
    questions, precedents = (
        [Question(*each) for each in record["questions"]],
        [Precedent(*each) for each in record["precedents"]],
    )
    return replace(Exam(**record), questions=questions, precedents=precedents, unasked_labels=())


def precedents_for(run: Run | None) -> list[Precedent]:
    return exam.precedents if run and (exam := kept_exam(run)) else []


def kept_sitting(run: Run, name: str) -> Sitting | None:
    return Sitting(**record) if (record := _read(run, name)) else None


def _write_rows_to_check(run: Run, assessor: Assessor, tuned: Sitting) -> None:
    exam, rows = assessor.exam, list[tuple[Any, ...]]()
    for doubt in assessor.features.doubts()[:MOST_LISTED] if assessor.features and exam.labels else ():
        rows.append(("trained, and its label may be wrong", *doubt.row, doubt.likelier, round(doubt.margin, 2)))
    missed = [
        (each, answer) for each, answer in zip(exam.questions, tuned.answers, strict=True) if answer != each.expected
    ]
    for each, answer in sorted(missed, key=lambda pair: -tuned.losses[pair[0].number])[:MOST_LISTED]:
        rows.append(
            (
                "held out, and answered otherwise",
                each.message,
                each.expected,
                answer,
                round(tuned.losses[each.number], 2),
            )
        )
    columns = ["row", "prompt", "answer_in_data", "other_answer", "doubt"]
    if rows:
        with atomic_file(run.path / ROWS_TO_CHECK) as staging:
            WRITERS[".csv"](
                staging, Table(columns, lambda: (dict(zip(columns, row, strict=True)) for row in rows)), Tally()
            )


def caveats_of(settings: Evaluation) -> list[Reason]:
    """About a run's own held-out rows."""
    if settings.every and (settings.keep_best or settings.patience):
        finding = "These rows also chose the checkpoint, which flatters it a little"
        return [Reason("chose_checkpoint", finding, "Score other rows with luthier eval.")]
    return []


def assess_run(run: Run, settings: Evaluation) -> None:
    exam, start, tuned = kept_exam(run), kept_sitting(run, "start"), kept_sitting(run, "end")
    if not (exam and start and tuned):
        return
    run.begin_phase("Comparing with baselines")
    caveats = caveats_of(settings)
    if exam.kind in ("preference", "reward") and len(run.recipe.stages) > 1:
        caveats.append(Reason("last_stage", "The starting model is the one that the last stage began with"))
    if exam.kind == "reward":
        run.update_record(assessment=assess_reward(exam, start, tuned, caveats))
        return
    if exam.kind == "preference":
        run.update_record(assessment=assess_preference(exam, start, tuned, caveats))
        if not exam.comparisons:
            run.notify(NOTHING_TO_COMPARE)
        return
    try:
        assessor = Assessor(exam, metric_named(settings.metric) if settings.metric else None)
        assessment = assessor.assess(start, tuned, caveats)
    except InputError as error:  # The user's metric must not cost the run its verdict.
        run.notify(str(error))
        assessor = Assessor(exam)
        failure = Reason("metric_failed", "--metric failed, so this is the task's usual score")
        assessment = assessor.assess(start, tuned, [failure, *caveats])
    run.update_record(assessment=assessment)
    _write_rows_to_check(run, assessor, tuned)
