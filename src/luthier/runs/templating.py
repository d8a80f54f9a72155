"""The templates that the report, the page and notebooks share. They escape whatever they are given."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader

from luthier.display import shorten, visible
from luthier.runs import verdict_wording, wording


@cache
def templates() -> Environment:
    def as_text(value: Any) -> Any:
        return visible(value) if type(value) is str else value

    environment = Environment(loader=PackageLoader("luthier.runs"), autoescape=True, finalize=as_text, trim_blocks=True)
    environment.globals |= {"wording": wording, "verdicts": verdict_wording}
    environment.filters["shorten"] = shorten
    return environment
