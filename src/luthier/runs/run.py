"""A run is a directory. The command line, the Python API and the web page are clients of it."""

import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Unpack, cast

from luthier.display import program, quoted_path, short_path
from luthier.errors import InputError
from luthier.recipe.files import to_yaml
from luthier.recipe.loading import load_recipe, map_paths
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages
from luthier.runs.checkpoints import list_checkpoints
from luthier.runs.events import Event, EventReader, append_event, finite, last_events
from luthier.runs.results import Record, Result
from luthier.storage import cache_root, numbered, read_stored, write_atomically, write_json

RUN_VERSION = 1
ROWS_TO_CHECK = "rows_to_check.csv"
ACTIVE = ("running", "queued")
ENDINGS = ("done", "stopped", "failed")
RECORD_FIX = "Restore it, or begin a new run from this one's output or one of its checkpoints with --start-from."
HANDED_OVER = "LUTHIER_LOCK"
"""Names a descriptor that holds the lock already, so that a detached run is never seen unlocked."""
Listener = Callable[[Event], None]


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(folder: Path) -> bool:
    try:
        with (folder / ".lock").open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Hold a run's lock, as its writer does. The system frees it when the process ends, however it ends."""
    inherited = os.environ.pop(HANDED_OVER, None)
    descriptor = int(inherited) if inherited else os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + 1  # Readers hold the lock for an instant to see whether it is free.
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                cause = "is running already."
                raise InputError(short_path(folder), cause, f"Follow it with: {program()} watch {quoted_path(folder)}")
            time.sleep(0.02)
        if not inherited:
            (folder / "stop").unlink(missing_ok=True)
        yield descriptor
    finally:
        os.close(descriptor)  # Closing, unlike unlocking, leaves the lock with any process that it was handed to.


def is_run(path: Path) -> bool:
    return (path / "recipe.yaml").is_file() and any((path / name).is_file() for name in ("events.jsonl", "run.json"))


def require_unused(out: str | None) -> None:
    if out is None:
        return
    path = Path(out).expanduser()
    try:
        if (path / "recipe.yaml").exists():
            if Run(path).status == "done":
                cause = "already holds a finished run, which is never overwritten."
                fix = f"Pick a new directory. To train that run further, also add: --start-from {quoted_path(out)}"
                raise InputError(f"--out {out}", cause, fix, key="out")
            fix = f"Pick a new directory, or go on with: {program()} resume {quoted_path(out)}"
            raise InputError(f"--out {out}", "already holds a run, which is never overwritten.", fix, key="out")
        if path.is_file() or (path.exists() and any(path.iterdir())):
            cause = "already holds something, which is never overwritten."
            raise InputError(f"--out {out}", cause, "Pick a new directory.", key="out")
        parent = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    except OSError as error:
        raise InputError(f"--out {out:.200}", f"{error.strerror}.", "Pick another directory.", key="out") from None
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        cause = f"{parent} is not a folder that you can write to."
        raise InputError(f"--out {out}", cause, "Pick another directory.", key="out")


def new_run_path(recipe: Recipe, parent: Path = Path("runs")) -> Path:
    first = Path(recipe.data.sources[0].path).name.partition(".")[0] if recipe.data.sources else ""
    name = f"{re.sub(r'[^A-Za-z0-9_]+', '-', first).strip('-')[:40] or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
    for path in (parent / each for each in numbered(name)):
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            if not parent.is_dir():
                raise InputError(parent, "is not a folder.", "Name the run directory with --out.") from None
    return path


class Run:
    def __init__(self, path: str | os.PathLike[str], listener: Listener | None = None, *, writes: bool = True) -> None:
        """Of several ranks, only the first `writes`."""
        self.path = Path(os.path.normpath(Path(path).expanduser().absolute()))
        self.listener, self.writes = listener, writes

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        from luthier.runs import notebook

        return notebook.run_html(self)

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: str | os.PathLike[str], listener: Listener | None = None) -> "Run":
        run = cls(path, listener)
        if not is_run(run.path):
            raise InputError(os.fspath(path), "is not a run directory.", f"List the runs with: {program()} runs")
        if run.record.get("version", RUN_VERSION) > RUN_VERSION:
            raise InputError(os.fspath(path), "was written by a newer Luthier.", "Upgrade Luthier.")
        return run

    @classmethod
    @contextmanager
    def create(cls, recipe: Recipe, record: Record, listener: Listener | None = None) -> Iterator[tuple["Run", int]]:
        """A new run, and the descriptor of its lock, which is held until the block ends."""
        require_unused(recipe.out)
        existed = recipe.out is not None and Path(recipe.out).expanduser().exists()
        run = cls(recipe.out or new_run_path(recipe), listener)
        run.path.mkdir(parents=True, exist_ok=True)
        try:
            run.events_path.touch(exist_ok=False)  # Of two commands that race for one directory, one wins.
        except FileExistsError:
            cause = "another run has just taken it."
            raise InputError(f"--out {recipe.out}", cause, "Pick a new directory.", key="out") from None
        with ExitStack() as stack:
            try:
                descriptor = stack.enter_context(locked(run.path))
                stamp: Record = {"version": RUN_VERSION, "id": uuid.uuid4().hex[:12], "created": time.time()}
                run.update_record(**stamp | record)
                run.save_recipe(recipe)
            except OSError:
                run.discard(keep_folder=existed)
                raise
            yield run, descriptor

    def discard(self, *, keep_folder: bool) -> None:
        """Remove a run that has learnt nothing, so that the same `--out` can be tried again."""
        shutil.rmtree(self.path, ignore_errors=True)
        if keep_folder:
            self.path.mkdir(exist_ok=True)

    @property
    def last_stage(self) -> Recipe:
        return split_stages(self.recipe)[-1]

    def save_recipe(self, recipe: Recipe) -> None:
        """Store the recipe. Rows and templates from the cache are copied into the run, so that it can move."""

        def keep(name: str) -> str:
            path = Path(name)
            if path.parent in (cache_root() / "rows", cache_root() / "templates"):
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
    def held_out_path(self) -> Path:
        return self.path / "held_out.npz"

    @property
    def folds_path(self) -> Path:
        return self.path / "folds.safetensors"

    @property
    def split_path(self) -> Path:
        return self.path / "split.npz"

    @property
    def resume_command(self) -> str:
        return f"{program()} resume {quoted_path(self.path)}"

    @property
    def result(self) -> Result:
        """The content of `result.json`; empty before the run has first ended."""
        path = self.path / "result.json"
        if not path.exists() and self.status != "done":
            return cast(Result, {})
        return read_stored(path, f"Write it again with: {self.resume_command}")

    @property
    def record(self) -> Record:
        """What resuming needs besides a checkpoint: fingerprints, and the scores of what is finished."""
        path = self.path / "run.json"
        return read_stored(path, RECORD_FIX) if path.exists() else {}

    @property
    def required_record(self) -> Record:
        record: Record = read_stored(self.path / "run.json", RECORD_FIX)
        if not {"identity", "provenance"} <= record.keys():
            raise InputError(short_path(self.path / "run.json"), "is damaged.", RECORD_FIX)
        return record

    def require_output(self) -> Path:
        if self.output.is_dir():
            return self.output
        name, other = short_path(self.path), "name one of the folders in its checkpoints/"
        if self.status != "done" and not list_checkpoints(self.path):
            raise InputError(name, "has saved no model yet.", f"Finish it with `{self.resume_command}`, or begin anew.")
        if self.status == "done":
            raise InputError(name, "is finished, but its output/ is gone.", f"Restore it from a copy, or {other}.")
        raise InputError(name, "has no output yet.", f"Finish it with `{self.resume_command}`, or {other}.")

    def update_record(self, **changes: Unpack[Record]) -> None:
        if self.writes:
            write_json(self.path / "run.json", finite(self.record | changes))

    @property
    def status(self) -> str:
        """running, queued, done, stopped, failed or crashed. Derived, so that it is true after any crash."""
        running = is_locked(self.path)
        last: str | None = next((event["event"] for event in reversed(last_events(self.events_path))), None)
        if running:
            return "queued" if last == "queued" else "running"
        if last is None:  # The log is lost, but the result tells how the run last ended.
            with suppress(InputError):
                last = read_stored(self.path / "result.json", "").get("status")
        return str(last) if last in ENDINGS else "crashed"

    @property
    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()

    def stop(self, *, wait: bool = True) -> None:
        """Ask the run to save at its next step and stop."""
        if is_locked(self.path):
            (self.path / "stop").touch()
        if wait:
            self.wait()

    def wait(self) -> str:
        while is_locked(self.path):
            time.sleep(0.1)
        return self.status

    def follow(self) -> Iterator[Event]:
        """Every event so far, and then each new one until the run ends."""
        reader = EventReader(self.events_path)
        while True:
            running = is_locked(self.path)
            yield from reader.read()
            if not running:
                return
            time.sleep(0.2)

    def events(self, name: str | None = None) -> list[Any]:
        """The events so far, or those with that name."""
        return [event for event in EventReader(self.events_path).read() if name in (None, event["event"])]

    def log(self, event: Event) -> None:
        """Append an event to the log, and pass it on to the listener."""
        if self.writes:
            logged = append_event(self.events_path, event)
            if self.listener:
                self.listener(logged)

    def emit(self, name: str, /, **fields: Any) -> None:
        """Log an event of a kind that only its sender knows, such as an objective's own."""
        self.log(cast(Event, {"event": name, **fields}))

    def notify(self, text: str) -> None:
        self.log({"event": "notice", "text": text})

    def begin_phase(self, name: str) -> None:
        self.log({"event": "phase", "name": name})

    def save_result(self, result: Result) -> None:
        write_json(self.path / "result.json", finite({"version": RUN_VERSION, **result}))


def find_runs(folder: str | os.PathLike[str]) -> list[Run]:
    """The runs in a folder, or the folder itself if it is one; oldest first."""
    root = Path(folder)
    paths = [root] if is_run(root) else filter(is_run, [*root.glob("*"), *root.glob("runs/*")])
    return sorted(map(Run, paths), key=lambda run: (run.path / "recipe.yaml").stat().st_mtime)
