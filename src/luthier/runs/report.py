"""`report.html`: one self-contained page about a run."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from luthier.display import shorten, visible
from luthier.errors import InputError
from luthier.runs import tuning_wording, verdict_wording, wording
from luthier.runs.history import History
from luthier.runs.plot import COLOURS, Curve, loss_plot
from luthier.runs.results import EvaluationReport
from luthier.runs.run import Run
from luthier.storage import read_stored, write_atomically


@cache
def templates() -> Environment:
    def as_text(value: Any) -> Any:
        return visible(value) if type(value) is str else value

    environment = Environment(loader=PackageLoader("luthier.runs"), autoescape=True, finalize=as_text, trim_blocks=True)
    environment.globals |= {"wording": wording, "verdicts": verdict_wording, "tunings": tuning_wording}
    environment.filters["shorten"] = shorten
    return environment


def curves(history: History) -> list[Curve]:
    return [
        Curve("training loss", history.training_loss, COLOURS[0]),
        Curve("held-out loss", history.held_out_loss, COLOURS[1], marked=True),
    ]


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
            plot=Markup(loss_plot(curves(history))),
            evaluations=list(_evaluations(run)),
            recipe=(run.path / "recipe.yaml").read_text(encoding="utf-8"),
        )
    )
    write_atomically(run.path / "report.html", page)
