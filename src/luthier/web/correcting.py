"""Closing the loop: corrections become a new data file, which is trained on and compared with the run."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr

import luthier
from luthier.data.corpus.corrections import corrected_rows
from luthier.data.rows import json_text
from luthier.display import Progress, counted
from luthier.errors import InputError, RunError
from luthier.generation.prompting import FILE_NAME
from luthier.recipe.loading import load_recipe
from luthier.recipe.schema import Recipe, Source
from luthier.runs.run import Run
from luthier.storage import read_json
from luthier.tasks import load_task
from luthier.tasks.labels import folded_name, likely_meant
from luthier.tasks.regression import Regression
from luthier.tasks.task import Task
from luthier.web import models
from luthier.web.apart import call_apart
from luthier.web.jobs import BackgroundJob
from luthier.web.live import follow
from luthier.web.markup import html
from luthier.web.workspace import Workspace, require_confined

TYPED_IN = """(run) => [run, JSON.stringify([...document.querySelectorAll('#%s input.correction')]
  .filter((box) => box.value.trim()).map((box) => [JSON.parse(box.dataset.row), box.value.trim()]))]"""
OF_THE_OLD_FILE = ("subset", "split", "limit", "header", "encoding", "delimiter", "quote")


def answer_column(run: Run) -> str | None:
    """The column to correct, if the run has learnt from one file's rows with their answers in one."""
    recipe, plan = run.recipe, follow(run).plan
    sources, column = recipe.data.sources, plan.get("answer_column")
    is_plain = recipe.objective_name == "sft" and not (recipe.stages or recipe.teacher or recipe.data.prompt_template)
    if not (is_plain and len(sources) == 1 and not sources[0].columns and Path(sources[0].path).is_file()):
        return None
    return column if column and not {".", ",", "+"} & set(column) and "pictures" not in plan else None


def trained_task(run: Run) -> Task | None:
    stored = read_json(run.output / FILE_NAME).get("task") if run.output.is_dir() else None
    return load_task(stored) if stored else None


def known_answers(result: Mapping[str, Any]) -> list[str]:
    """The labels or tags to suggest."""
    return sorted(each["label"] for each in result.get("task", {}).get("per_label", []))


def _as_the_model_spells(task: Task | None, answer: str) -> str:
    """A slip of the finger must not become a new label, or a row that teaches nothing."""
    if isinstance(task, Regression) and not task.is_valid(answer):
        raise InputError(cause=f"{answer!r:.60} is not a number.", fix="Correct it, and press the button again.")
    if not (task and task.names):
        return answer
    spellings = {folded_name(name): name for name in task.names}
    names = [spellings.get(folded_name(each), each) for each in task.labels_in(answer)]
    for name in names:
        if name not in task.names and (meant := likely_meant(name, task.names)):
            fix = "To add one that is so like another, put it into the file itself."
            raise InputError(cause=f"{name!r:.60} is not one of the {task.title}. Did you mean {meant}?", fix=fix)
    return ", ".join(names) or answer


def _recipe_on(run: Run, path: Path) -> Recipe:
    """The run's own, so that only the data differs."""
    recipe = run.recipe
    data = recipe.data.replace(sources=(Source(path=str(path)),), **dict.fromkeys(OF_THE_OLD_FILE))
    return load_recipe(recipe.replace(data=data, out=None, export=()))


class Corrections:
    """The button under a table whose rows each have a box for the right answer."""

    def __init__(self, workspace: Workspace, run: Any, table: str) -> None:
        self.workspace, self._table = workspace, table
        with gr.Column(elem_id=f"{table}-loop"):
            self.job = BackgroundJob("Train on the corrected rows, and compare", f"{table}-train", about=[run])
        self.typed = gr.Textbox(visible="hidden")

    def connect(self, page: Any) -> None:
        self.job.connect(page, [self.typed], self._train, js=TYPED_IN % self._table)

    def _written(self, run: Run, typed: list[tuple[Any, str]]) -> Path:
        """A row is given by its message if the data has it, and by its fields if it is new."""
        if (column := answer_column(run)) is None:
            raise InputError(run.path.name, "was not trained on one file with a column of answers.", "Edit its data.")
        answers = {row: answer for row, answer in typed if isinstance(row, str)}
        rows = corrected_rows(run.recipe.data, column, answers, [each for each in typed if isinstance(each[0], dict)])
        stem = Path(run.recipe.data.sources[0].path).name.partition(".")[0].partition("-corrected")[0]
        name = self.workspace.add_lines(f"{stem}-corrected.jsonl", map(json_text, rows))
        return self.workspace.root / name

    def _train(self, progress: Progress, name: str, typed: str) -> str:
        run, corrections = self.workspace.run(name), json.loads(typed or "[]")
        if not corrections:
            raise InputError(cause="Nothing is corrected yet.", fix="Type the right answer beside a row.")
        require_confined(run.recipe.replace(out=None, export=()), self.workspace)
        task = trained_task(run)
        corrections = [(row, _as_the_model_spells(task, answer)) for row, answer in corrections]
        path = self._written(run, corrections)
        said = f"{self.workspace.name_of(path)} has your {counted(len(corrections), 'correction')}"
        if task and (added := {x for _, answer in corrections for x in task.labels_in(answer)} - set(task.names)):
            said += f", which add to the {task.title}: {', '.join(sorted(added))}"
        models.release_memory()
        with models.using_libraries():
            new = luthier.train(config=_recipe_on(run, path), detach=True, queue=True)
        while (state := follow(new).state())["status"] in ("queued", "running"):
            steps = f", step {state['step']:,} of {state['plan']['steps']:,}" if state["plan"] else ""
            progress(f"{said}. {new.path.name}: {state['phase']}{steps}")
            time.sleep(1)
        if state["status"] != "done":
            raise RunError(f"{said}, but {new.path.name} has {state['status']}. It is listed under Runs.")
        report = call_apart("compare", progress, runs=[str(new.path), str(run.path)])
        return str(html().retrained(said, self.workspace.name_of(new), report))
