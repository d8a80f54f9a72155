"""The page's HTML. It all comes from templates that escape whatever they are given."""

from functools import cache
from pathlib import Path
from typing import Any

import gradio as gr
from jinja2 import ChoiceLoader, PackageLoader

from luthier import display
from luthier.errors import InputError, RunError, first_line
from luthier.runs.templating import templates
from luthier.web.fields import in_page_words

Update = dict[Any, Any]
"""New values by component, as Gradio takes them from a handler."""
QUIETLY = {"show_progress": "hidden", "api_visibility": "undocumented"}
AS_TYPED = QUIETLY | {"preprocess": False}
"""Gradio checks a dropdown against the choices that it remembers, and forgets them when the server restarts."""


@cache
def html() -> Any:
    """The macros of `page.html`, as functions."""
    loader = ChoiceLoader([PackageLoader("luthier.web"), PackageLoader("luthier.runs")])
    return (
        templates()
        .overlay(loader=loader)
        .get_template("page.html", globals={"display": display, "own": in_page_words})
        .module
    )


def panel(value: str = "", **options: Any) -> Any:
    return gr.HTML(value, **{"js_on_load": None, "elem_classes": "panel"} | options)


def explain(error: Exception) -> str:
    if isinstance(error, InputError | RunError):
        return in_page_words(str(error).replace(f"{Path.cwd()}/", "") if Path.cwd().name else str(error))
    if isinstance(error, OSError) and error.strerror:
        return f"{display.short_path(error.filename or 'The workspace')}: {error.strerror}."
    return f"Something unforeseen went wrong ({type(error).__name__}: {first_line(error)})."


def error_html(error: Exception) -> str:
    return str(html().problem(explain(error)))


def upload_box(label: str, megabytes: int, name: str, **options: Any) -> Any:
    """page.js refuses a file that is too large beside the box, where Gradio would only show a passing toast."""
    classes = ["upload", f"limit-{megabytes}"]
    return gr.File(label=f"{label}, up to {megabytes:,} MB", height=132, elem_id=name, elem_classes=classes, **options)
