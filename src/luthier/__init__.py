"""Fine-tune and distil language models on the data you already have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from luthier.errors import InputError, RunError
from luthier.version import __version__ as __version__

if TYPE_CHECKING:
    from luthier.api import (
        chat,
        clean,
        compare,
        doctor,
        dry_run,
        evaluate,
        export,
        generate,
        inspect,
        load,
        predict,
        resume,
        train,
        tune,
    )
    from luthier.api.synthesis import synthesize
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

_HOMES = {"Recipe": "luthier.recipe.schema", "Run": "luthier.runs.run", "synthesize": "luthier.api.synthesis"}


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})


def __getattr__(name: str) -> Any:
    # Importing on first use keeps `luthier --help` instant.
    if name not in __all__:
        raise AttributeError(f"module 'luthier' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "luthier.api")), name)
