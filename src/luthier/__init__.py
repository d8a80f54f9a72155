"""Fine-tune and distil language models on the data you already have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from luthier.errors import InputError, RunError
from luthier.version import __version__ as __version__

if TYPE_CHECKING:
    from luthier.api.models import chat, compare, evaluate, export, generate, load, predict, synthesize
    from luthier.api.training import clean, doctor, dry_run, inspect, resume, train, tune
    from luthier.recipe.schema import Recipe
    from luthier.runs.run import Run

__all__ = [
    "InputError",
    "Recipe",
    "Run",
    "RunError",
    "chat",
    "clean",
    "compare",
    "doctor",
    "dry_run",
    "evaluate",
    "export",
    "generate",
    "inspect",
    "load",
    "predict",
    "resume",
    "synthesize",
    "train",
    "tune",
]

_HOMES = ("api.training", "api.models")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})


def __getattr__(name: str) -> Any:
    # Importing on first use keeps `luthier --help` instant.
    if name not in __all__:
        raise AttributeError(f"module 'luthier' has no attribute {name!r}")
    return next(vars(home)[name] for each in _HOMES if name in vars(home := import_module(f"luthier.{each}")))
