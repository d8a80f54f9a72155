"""Finding what a run stands on after the run, its parent or their whole folder has been moved.

Runs store absolute paths. A place that is found here counts only if its content has the stored fingerprint.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from luthier.recipe.loading import map_paths
from luthier.recipe.schema import BaseModelSpec, Recipe
from luthier.recipe.stages import split_stages
from luthier.runs.run import Run, find_runs, is_run
from luthier.storage import model_fingerprint

FOLDERS_OF_WEIGHTS = ("checkpoints", "stages")
LEVELS_SEARCHED = 2


def path_in_run(weights: Path) -> Path | None:
    """Where a folder of weights lies inside its run, judged by its name."""
    if weights.parent.name in FOLDERS_OF_WEIGHTS:
        return Path(*weights.parts[-2:])
    return Path("output") if weights.name == "output" else None


def run_holding(weights: Path) -> Run | None:
    """The run that a folder is, or is a part of."""
    weights = weights.absolute()
    folders = [weights, *(weights.parents[:2] if path_in_run(weights) else ())]
    return next((Run.open(folder) for folder in folders if is_run(folder)), None)


def _with_same_ending(path: Path, run: Path) -> Iterator[Path]:
    """Paths around the run that end as `path` does, the longest ending first."""
    for start in range(1, len(path.parts)):
        places = (folder.joinpath(*path.parts[start:]) for folder in run.parents)
        yield from (place for place in places if place != path and place.exists())


def places_of_weights(name: str, run: Path) -> Iterator[str]:
    """Where the weights that `run` knows by `name` may be now, the likeliest first."""
    path = Path(name)
    if not path.is_absolute() or path.is_dir():
        yield name
    if not path.is_absolute():
        return
    with suppress(OSError):
        yield from (str(place) for place in _with_same_ending(path, run) if place.is_dir())
        if inside := path_in_run(path):  # Its run may have another name now.
            for folder in (*run.parents[:LEVELS_SEARCHED], Path.cwd()):
                others = (other for nearby in (folder, *folder.glob("[!.]*/")) for other in find_runs(nearby))
                yield from (str(other.path / inside) for other in others if (other.path / inside).is_dir())


def starting_weights(run: Run, spec: BaseModelSpec) -> BaseModelSpec | None:
    """The model that the run began with, where it is now. `None` if it is gone or has changed."""
    base = run.required_record["provenance"]["base"]
    starts = places_of_weights(spec.start_from, run.path) if spec.start_from else [None]

    def is_it(name: str, start: str | None) -> bool:
        return bool(model_fingerprint([name, start], base["revision"]) == base["fingerprint"])

    if is_it(spec.name, spec.start_from):
        return spec
    for name, start in product(places_of_weights(spec.name, run.path), starts):
        if is_it(name, start):
            tokenizer = start if spec.tokenizer == spec.start_from else spec.tokenizer
            return spec.replace(name=name, start_from=start, tokenizer=tokenizer)
    return None


def with_moved_model(run: Run, recipe: Recipe) -> Recipe:
    return recipe.replace(model=starting_weights(run, recipe.model) or recipe.model)


def with_moved_inputs(run: Run, recipe: Recipe) -> Recipe:
    """The recipe with a likely place for each input that is missing. The caller checks their fingerprints."""

    def found(name: str) -> str:
        path = Path(name)
        return name if not path.is_absolute() or path.exists() else str(next(_with_same_ending(path, run.path), name))

    moved = Recipe.model_validate(map_paths(recipe.model_dump(mode="json"), found))
    model = with_moved_model(run, recipe).model
    return moved.replace(model=model.replace(tokenizer=model.tokenizer and found(model.tokenizer)))


def stages_now(run: Run) -> list[Recipe]:
    return split_stages(with_moved_inputs(run, run.recipe))
