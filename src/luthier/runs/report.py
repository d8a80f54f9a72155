"""`report.html`: one self-contained page about a run."""

from collections.abc import Iterator
from contextlib import suppress

from luthier.errors import InputError
from luthier.runs.history import History
from luthier.runs.plot import plots
from luthier.runs.results import EvaluationReport
from luthier.runs.run import Run
from luthier.runs.templating import templates
from luthier.storage import read_stored, write_atomically


def _evaluations(run: Run) -> Iterator[EvaluationReport]:
    for path in sorted(run.path.glob("evaluations/[!.]*.json")):
        with suppress(InputError):  # A damaged one must not keep a run from ending.
            yield read_stored(path, "")


def write_report(run: Run) -> None:
    history = History(run.events())
    page = (
        templates()
        .get_template("report.html")
        .render(
            name=run.path.name,
            result=run.result,
            history=history,
            plots=plots(history),
            evaluations=list(_evaluations(run)),
            recipe=(run.path / "recipe.yaml").read_text(encoding="utf-8"),
        )
    )
    write_atomically(run.path / "report.html", page)
