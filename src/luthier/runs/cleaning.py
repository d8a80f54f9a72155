"""`luthier clean`: what caches and old checkpoints take, and which of it nothing needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypedDict

from luthier.errors import InputError
from luthier.recipe import keys
from luthier.recipe.facts import Fact
from luthier.recipe.stages import split_stages
from luthier.runs import checkpoints
from luthier.runs.moves import places_of_weights
from luthier.runs.run import ACTIVE, Run, find_runs, is_run, locked
from luthier.storage import abandoned_in, cache_folder, cache_lock, cache_root, write_atomically

CACHES = {
    "examples": "Tokenized data",
    "features": "Pictures' features",
    "pictures": "Pictures from inside data files",
    "unpacked": "Unpacked zips",
    "teachers": "Teachers' probabilities",
    "references": "References' scores",
    "rows": "Rows from Python and from teachers",
    "answers": "Teachers' written answers",
}
"""The others are tiny, and some keep later runs making the same choices."""


class DiskUse(TypedDict):
    what: str
    path: str
    bytes: int
    kept: str
    """Why it is never removed; empty if it can be."""


class Cleaning(TypedDict):
    items: list[DiskUse]
    removable_bytes: int
    removed: bool


def register(run: Run) -> None:
    """Note where a run is, so that what it stands on is kept whichever folder is cleaned."""
    write_atomically(cache_folder("runs") / run.record["id"], str(run.path.absolute()))


def _known_runs(folder: Path) -> list[Run]:
    paths = [Path(each.read_text(encoding="utf-8")) for each in cache_root().glob("runs/[!.]*")]
    paths += [run.path for each in {folder, folder.resolve().parent, Path.cwd()} for run in find_runs(each)]
    return [Run(path) for path in dict.fromkeys(path.resolve() for path in paths) if is_run(path)]


def _inputs(run: Run) -> Iterator[Path]:
    for stage in split_stages(run.recipe):
        for key in keys.with_fact(Fact.INPUT):
            for name in filter(None, keys.values(stage, key)):
                if Path(name).exists():
                    yield Path(name).resolve()
                else:  # It may have moved with its run.
                    yield from (Path(each).resolve() for each in places_of_weights(name, run.path))


def _size(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):
            total += file.lstat().st_size if file.is_file() else 0
    return total


class _Needs:
    """What the runs on this machine stand on."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.users: dict[Path, str] = {}
        self.unreadable = self.needs_old_tokens = ""
        for run in runs:
            try:
                self.users |= dict.fromkeys(_inputs(run), run.path.name)
                if run.recipe.defaults == 1 and not (run.status == "done" and run.held_out_path.exists()):
                    self.needs_old_tokens = run.path.name
            except (InputError, OSError):
                self.unreadable = run.path.name

    def reason_to_keep(self, path: Path) -> str:
        users = (name for used, name in self.users.items() if used.is_relative_to(path.resolve()))
        if user := next(users, None):
            return f"{user} was started from it, or reads it"
        return f"{self.unreadable} cannot be read, and may need it" if self.unreadable else ""


def _checkpoint_items(run: Run, needs: _Needs, held: ExitStack | None) -> Iterator[DiskUse]:
    paths = [each.path for each in checkpoints.list_checkpoints(run.path)]
    paths += sorted(run.path.glob("checkpoints/damaged-*"))
    status = run.status
    try:
        if held and paths and status not in ACTIVE:
            held.enter_context(locked(run.path))  # So that nobody resumes it meanwhile.
    except InputError:
        status = "running"
    for path in paths:
        kept = needs.reason_to_keep(path)
        if status in ACTIVE:
            kept = "its run is live"
        elif path.is_symlink() or run.output.resolve().is_relative_to(path.resolve()):
            kept = "it is a link, or the output"
        elif not (path.name.startswith("damaged-") or (status == "done" and run.output.is_dir())):
            kept = "its run has no output, and needs it" if status == "done" else "its run can be resumed"
        yield {"what": "Checkpoint", "path": str(path), "bytes": _size(path), "kept": kept}


def _cache_items(needs: _Needs, is_in_use: bool) -> Iterator[DiskUse]:
    for name, what in CACHES.items():
        if size := _size(path := cache_root() / name):
            kept = "a command is using the cache" if is_in_use else needs.reason_to_keep(path)
            if name == "answers":
                kept = "they may have been paid for; remove them by hand"
            elif name == "examples" and needs.needs_old_tokens:
                kept = f"{needs.needs_old_tokens} may need the tokens of release 0.1"
            yield {"what": what, "path": str(path), "bytes": size, "kept": kept}


def _leftover_items(folder: Path, is_in_use: bool) -> Iterator[DiskUse]:
    """What killed commands left half written or half removed."""
    places = {folder, *folder.glob("[!.]*/"), *folder.glob("[!.]*/[!.]*/")}
    for run in find_runs(folder):
        places -= {place for place in places if place.resolve().is_relative_to(run.path.resolve())}
        if run.status not in ACTIVE:
            places |= {run.path, *(path for path in run.path.iterdir() if path.is_dir())}
    if not is_in_use:
        places |= {cache_root(), *cache_root().glob("[!.]*"), *cache_root().glob("teachers/[!.]*")}
        places |= {*cache_root().glob("features/[!.]*")}
    for path in dict.fromkeys(each.resolve() for place in sorted(places) for each in abandoned_in(place)):
        yield {"what": "Partial file", "path": str(path), "bytes": _size(path), "kept": ""}


def clean(folder: Path, *, remove: bool) -> Cleaning:
    with ExitStack() as held:
        is_free, needs = held.enter_context(cache_lock(alone=True)), _Needs(_known_runs(folder))
        leftovers = list(_leftover_items(folder, is_in_use=not is_free))  # First, since a locked run looks live.
        items = [item for run in find_runs(folder) for item in _checkpoint_items(run, needs, held if remove else None)]
        items += _cache_items(needs, is_in_use=not is_free)
        items += leftovers
        removable = [item for item in items if not item["kept"]]
        if remove:
            for item in removable:
                checkpoints.discard(Path(item["path"]))
    return {"items": items, "removable_bytes": sum(item["bytes"] for item in removable), "removed": remove}
