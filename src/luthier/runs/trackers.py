"""TensorBoard and Weights & Biases, fed from a run's events. One that fails is dropped, and training goes on."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from luthier.errors import first_line, require
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages
from luthier.runs.events import Event
from luthier.runs.run import Run

LONGEST_TAG = 64
NOT_METRICS = {"time", "step", "stage", "steps", "overall_step"}


class Tracker(NamedTuple):
    log: Callable[[dict[str, float], int], None]
    close: Callable[[], None]
    revise: Callable[[], None] = lambda: None
    """Called with each plan: `--minutes` and `tune` settle the recipe after the run has begun."""


def _tensorboard(run: Run, recipe: Recipe) -> Tracker:
    writer = require("tensorboard.summary", "TensorBoard", "tensorboard").Writer(str(run.path / "tensorboard"))

    def log(metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return Tracker(log, writer.close)


def _has_wandb_login() -> bool:
    netrc = Path(os.environ.get("NETRC", Path.home() / ".netrc"))
    return bool(os.environ.get("WANDB_API_KEY")) or (netrc.is_file() and "wandb" in netrc.read_text())


def _tags(recipe: Recipe, given: Sequence[str]) -> list[str]:
    own = [tag for stage in split_stages(recipe) for tag in (stage.method, stage.objective_name)]
    return list(dict.fromkeys([*given, Path(recipe.model.name).name[:LONGEST_TAG], *own]))


def _wandb(run: Run, recipe: Recipe) -> Tracker:
    wandb, settings = require("wandb", "Weights & Biases", "wandb"), recipe.trackers.wandb
    assert settings is not None
    mode = os.environ.get("WANDB_MODE") or ("online" if _has_wandb_login() else "offline")
    if mode == "offline" and "WANDB_MODE" not in os.environ:
        run.notify("WANDB_API_KEY is not set, so Weights & Biases logs offline, into the run.")
    session = wandb.init(
        project=settings.project,
        group=settings.group,
        tags=_tags(recipe, settings.tags),
        name=settings.name or run.path.name,
        id=run.record["id"],
        resume="allow",
        dir=str(run.path),
        mode=mode,
        config=recipe.model_dump(mode="json"),
        settings=wandb.Settings(silent=True, console="off", init_timeout=30),
    )
    # A resumed run repeats steps, which W&B's own step counter would refuse.
    session.define_metric("*", step_metric="step")
    return Tracker(
        lambda metrics, step: session.log({**metrics, "step": step}),
        session.finish,
        lambda: session.config.update(run.recipe.model_dump(mode="json"), allow_val_change=True),
    )


@contextmanager
def tracking(run: Run, recipe: Recipe) -> Iterator[None]:
    trackers: dict[str, Tracker] = {}
    unreported: list[dict[str, float]] = []
    every = 1

    def guarded(name: str, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            trackers.pop(name, None)
            run.notify(f"{name} failed and is left out; training goes on. {first_line(error)}")

    def forward(event: Event) -> None:
        nonlocal every
        if listener:
            listener(event)
        if event["event"] == "plan":
            every = event.get("log_every", 1)
            for name, tracker in list(trackers.items()):
                guarded(name, tracker.revise)
        if event["event"] == "step" or event["event"] == "eval":
            prefix = "train" if event["event"] == "step" else "eval"
            metrics: dict[str, float] = {
                f"{prefix}/{key}": value
                for key, value in event.items()
                if isinstance(value, int | float) and key not in NOT_METRICS
            }
            if event["event"] == "step":
                unreported.append(metrics)
                if event["step"] % every and event["step"] < event["steps"]:
                    return
                means = {key: fmean(each[key] for each in unreported if key in each) for key in metrics}
                metrics = means | {"train/lr": event["lr"]}
                unreported.clear()
            for name, tracker in list(trackers.items()):
                guarded(name, tracker.log, metrics, event["overall_step"])

    wanted = (("TensorBoard", recipe.trackers.tensorboard, _tensorboard), ("W&B", recipe.trackers.wandb, _wandb))
    for name, is_wanted, start in wanted:
        if is_wanted and run.writes and (tracker := guarded(name, start, run, recipe)):
            trackers[name] = tracker
    listener, run.listener = run.listener, forward
    try:
        yield
    finally:
        run.listener = listener
        for name, tracker in list(trackers.items()):
            guarded(name, tracker.close)
