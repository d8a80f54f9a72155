"""The page's own use of tokenizers and models: previews, starting runs, and replies."""

import gc
import math
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from luthier.api import libraries
from luthier.api.checks import require_inputs
from luthier.data.samples import Turn
from luthier.errors import InputError
from luthier.recipe.schema import BaseModelSpec, Recipe
from luthier.runs.plans import PlanSummary

if TYPE_CHECKING:
    from luthier.generation.target import Target

EXAMPLES_SHOWN, SECONDS_BETWEEN_PIECES = 3, 0.1
_loading = threading.RLock()
_replier = ThreadPoolExecutor(1)
"""One thread, since a reply of the base model switches the adapter off for everyone."""


@contextmanager
def using_libraries() -> Iterator[None]:
    """Let one thread at a time use them: building a model changes settings of the whole process."""
    with _loading, libraries():
        yield


def import_libraries() -> None:
    """Import the libraries ahead of the first preview, which would otherwise wait for them."""
    with using_libraries():
        import_module("luthier.training.launch")


def describe_plans(recipe: Recipe) -> tuple[list[PlanSummary], float]:
    """Each stage's plan, and roughly how many seconds they take in all."""
    require_inputs(recipe)
    with using_libraries():
        from luthier.training.plan import plan_training
        from luthier.training.rough_time import rough_seconds

        plans = plan_training(recipe, lambda _: None)
        seconds = min(sum(map(rough_seconds, plans)), 60 * (recipe.minutes or math.inf))
        return [plan.describe(EXAMPLES_SHOWN) for plan in plans], seconds


def objectives_for(recipe: Recipe) -> list[str]:
    with using_libraries(), suppress(InputError):
        from luthier.web.columns import fitting_objectives
        from luthier.weights.blueprint import read_blueprint

        return fitting_objectives(recipe.data, read_blueprint(recipe.model).vocabulary)
    return ["sft"]


@lru_cache(maxsize=1)
def _target(folder: str, modified: float) -> "Target":
    with using_libraries():
        from luthier.generation.target import Target

        target = Target(BaseModelSpec(name=folder))
        for base in (False, True):
            with target.engine(base=base):
                pass
        return target


def release_memory() -> None:
    """Unload the last chat's model, for a run that is about to start."""
    if _target.cache_info().currsize:
        import torch

        _target.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()


class _Abandoned(Exception):
    pass


def stream_reply(
    folder: str, modified: float, turns: Sequence[Turn], *, base: bool, **settings: Any
) -> Generator[tuple[str, bool], None, None]:
    """The reply so far, again and again, with whether it was cut off. Closing the iterator ends the generation."""
    so_far, abandoned = [""], threading.Event()

    def note(text: str) -> None:
        if abandoned.is_set():
            raise _Abandoned
        so_far[0] = text

    def work() -> Any:
        target = _target(folder, modified)
        from luthier.generation.conversation import ChatSettings, reply

        return reply(target, turns, ChatSettings(**settings), base=base, on_text=note)

    pending = _replier.submit(work)
    try:
        while wait([pending], SECONDS_BETWEEN_PIECES).not_done:
            yield so_far[0], False
        yield pending.result().text, not pending.result().finished
    finally:
        abandoned.set()
