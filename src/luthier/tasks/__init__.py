"""What a model is asked to do, and how that is scored. A task is a module here with a `TASK`; nothing else lists it."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from luthier.errors import InputError
from luthier.tasks.scores import Metric
from luthier.tasks.task import Answers, Task


@cache
def task_types() -> dict[str, type[Task]]:
    """By kind, in the order in which detection tries them."""
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    found = [module.TASK for module in modules if hasattr(module, "TASK")]
    return {each.kind: each for each in sorted(found, key=lambda each: each.rank)}


def built_in_metrics() -> dict[str, Metric]:
    return {metric.name: metric for each in task_types().values() for metric in each.metrics}


def task_named(name: str) -> type[Task]:
    if name.lower() not in task_types():
        raise InputError(f"--task {name}", "no such task.", f"Use one of: {', '.join(task_types())}.", key="data.task")
    return task_types()[name.lower()]


def _task_type(answers: Answers, named: str | None, known: Task | None) -> type[Task]:
    possible = [each for each in task_types().values() if each.form == answers.form]
    if named:
        chosen = task_named(named)
        cause = chosen.objection(answers) if chosen in possible else f"these rows are read as {answers.form}."
        if cause:
            raise InputError(f"--task {named}", cause, "Leave it out, or name other columns.", key="data.task")
        return chosen
    if known and type(known) in possible and known.accepts(answers):
        return type(known)
    return next(each for each in possible if each.fits(answers))


def choose_task(answers: Answers, named: str | None = None, known: Task | None = None) -> Task:
    """The one place that decides a task. `known` is the task that the model has learnt before, if there is one."""
    task = _task_type(answers, named, known).of(answers)
    return task.inheriting(known) if type(known) is type(task) and known.accepts(answers) else task


def load_task(stored: Mapping[str, Any]) -> Task:
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    return task_types()[str(fields.pop("kind"))](**fields)
