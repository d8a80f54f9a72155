"""A run's checkpoint folders: finding, verifying and pruning them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from luthier.errors import InputError
from luthier.storage import PARTIAL, digest, file_digest, partial_path, read_json, remove, write_json

CHECKPOINT_VERSION = 2
"""In version 2, sharded ranks store the optimizer's state in parts. Any other checkpoint is still of version 1."""
MANIFEST = "checkpoint.json"
TRAINING_FILES = (MANIFEST, "optimizer*", "trainable*")
"""What a checkpoint holds besides a model that loads as `output/` does."""


class Checkpoint(NamedTuple):
    stage: int
    step: int
    path: Path


def checkpoint_path(run: Path, stage: int, step: int) -> Path:
    return run / "checkpoints" / f"stage-{stage}-step-{step}"


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """A run's checkpoints, newest first."""
    names = ((re.fullmatch(r"stage-(\d+)-step-(\d+)", path.name), path) for path in run.glob("checkpoints/*"))
    return sorted((Checkpoint(int(name[1]), int(name[2]), path) for name, path in names if name), reverse=True)


def seal(folder: Path, state: dict[str, Any], parts: dict[str, str]) -> None:
    """`parts` has the digests of the files that sharded ranks have written, by name."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = {path.relative_to(folder).as_posix(): parts.get(path.name) or file_digest(path) for path in paths}
    manifest = {"version": CHECKPOINT_VERSION if parts else 1, "files": files, "state": state, "digest": digest(state)}
    write_json(folder / MANIFEST, manifest)


def read_state(folder: Path) -> dict[str, Any]:
    return dict(read_json(folder / MANIFEST)["state"])


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        manifest = read_json(folder / MANIFEST)
        if manifest["version"] > CHECKPOINT_VERSION:
            raise InputError(folder, "was written by a newer Luthier.", "Upgrade Luthier.")
        changed = [name for name, expected in manifest["files"].items() if file_digest(folder / name) != expected]
        if digest(manifest["state"]) != manifest["digest"]:
            changed.append(MANIFEST)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return "a file is missing or cannot be read"
    return f"{changed[0]} has changed" if changed else None


def discard(path: Path) -> None:
    """Remove a folder or file. It is renamed first, so that a crash leaves no half of a folder under its name."""
    if path.exists():
        remove(path if path.name.startswith(PARTIAL) else path.rename(partial_path(path)))


def prune(run: Path, keep: int, protected: tuple[int, int] | None) -> None:
    for checkpoint in list_checkpoints(run)[keep:]:
        if checkpoint[:2] != protected:
            discard(checkpoint.path)


def leftovers(run: Path) -> Iterator[Path]:
    for folder in (run, run / "checkpoints", run / "stages"):
        yield from folder.glob(f"{PARTIAL}*")
