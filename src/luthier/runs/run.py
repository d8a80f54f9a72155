"""A run is a directory. The command line, the Python API and the web page are clients of it."""

import os
import re
import shutil
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from luthier.errors import InputError
from luthier.recipe.files import to_yaml
from luthier.recipe.loading import load_recipe, map_paths
from luthier.recipe.schema import Recipe
from luthier.runs.events import Event, EventReader, append_event, finite
from luthier.storage import cache_folder, read_json, write_atomically, write_json

RUN_VERSION = 1
Listener = Callable[[Event], None]


def require_unused(out: str | None) -> None:
    if out is None:
        return
    path = Path(out).expanduser()
    try:
        if (path / "recipe.yaml").exists():
            raise InputError(f"--out {out}: already holds a run, which is never overwritten. Pick a new directory.")
        if path.is_file() or (path.exists() and any(path.iterdir())):
            raise InputError(f"--out {out}: already holds something, which is never overwritten. Pick a new directory.")
        parent = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    except OSError as error:
        raise InputError(f"--out {out:.200}: {error.strerror}. Pick another directory.") from None
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"--out {out}: {parent} is not a folder that you can write to. Pick another directory.")


def new_run_path(recipe: Recipe, parent: Path = Path("runs")) -> Path:
    first = Path(recipe.data.sources[0].path).name.partition(".")[0] if recipe.data.sources else ""
    name = f"{re.sub(r'[^A-Za-z0-9_]+', '-', first).strip('-')[:40] or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        path = parent / (name if attempt == 1 else f"{name}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if not parent.is_dir():
                raise InputError(f"{parent}: is not a folder. Name the run directory with --out.") from None
        else:
            return path
    raise AssertionError("count() is endless")


class Run:
    def __init__(self, path: str | os.PathLike[str], listener: Listener | None = None) -> None:
        self.path = Path(path).expanduser().absolute()
        self.listener = listener

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def create(cls, recipe: Recipe, listener: Listener | None = None) -> "Run":
        require_unused(recipe.out)
        run = cls(recipe.out or new_run_path(recipe), listener)
        run.path.mkdir(parents=True, exist_ok=True)
        try:
            run.events_path.touch(exist_ok=False)  # Of two commands that race for one directory, one wins.
        except FileExistsError:
            raise InputError(f"--out {recipe.out}: another run has just taken it. Pick a new directory.") from None
        run.save_recipe(recipe)
        return run

    def save_recipe(self, recipe: Recipe) -> None:
        """Data that came from memory is kept in the run, under a relative path so that the run can be moved."""

        def keep(name: str) -> str:
            path = Path(name)
            if path.parent == cache_folder("rows"):
                (self.path / "data").mkdir(exist_ok=True)
                path = Path(shutil.copy(path, self.path / "data"))
            return str(path.relative_to(self.path)) if path.is_relative_to(self.path) else name

        settings = map_paths(recipe.replace(out=None).model_dump(mode="json"), keep)
        write_atomically(self.path / "recipe.yaml", to_yaml(Recipe.model_validate(settings)))

    @property
    def recipe(self) -> Recipe:
        return load_recipe(self.path / "recipe.yaml")

    @property
    def output(self) -> Path:
        """The trained adapter or model."""
        return self.path / "output"

    @property
    def events_path(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def result(self) -> dict[str, Any]:
        """The content of `result.json`; empty before the run has first ended."""
        path = self.path / "result.json"
        return read_json(path) if path.exists() else {}

    @property
    def status(self) -> str:
        return str(self.result.get("status", "running"))

    def events(self, name: str | None = None) -> list[Event]:
        return [event for event in EventReader(self.events_path).read() if name in (None, event["event"])]

    def emit(self, name: str, /, **fields: Any) -> None:
        event = append_event(self.events_path, name, fields)
        if self.listener:
            self.listener(event)

    def save_result(self, result: dict[str, Any]) -> None:
        write_json(self.path / "result.json", finite({"version": RUN_VERSION, **result}))
