"""Writing files so that a crash leaves the old content or the new, and the per-machine cache."""

import fcntl
import glob
import hashlib
import json
import os
import shutil
import time
import unicodedata
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any

from luthier.display import short_path
from luthier.errors import InputError, RunError

PARTIAL = ".partial-"
SECONDS_BETWEEN_SYNCS = 5
WORKSPACE = "LUTHIER_WORKSPACE"
"""The variable by which the web page keeps itself, and what it starts, from pictures elsewhere."""
CONFIGS = ("config.json", "adapter_config.json")


def _sync(path: Path) -> None:
    if os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")


def abandoned_in(folder: Path) -> Iterator[Path]:
    """The half-written files and folders that killed processes left. A living process holds the lock on its own."""
    for path in sorted(folder.glob(f"{PARTIAL}{'[0-9a-f]' * 8}-*")):
        with ExitStack() as stack:
            if _lock(path, stack, wait=False):
                yield path


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def numbered(name: str) -> Iterator[str]:
    """The name, then `name-2`, `name-3` and so on, for when it is taken."""
    return chain([name], (f"{name}-{number}" for number in count(2)))


def publish(staging: Path, path: Path) -> None:
    """Flush a finished file or folder to disk and give it its name."""
    for part in [*staging.rglob("*"), staging] if staging.is_dir() else [staging]:
        _sync(part)
    staging.replace(path)
    _sync(path.parent)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to. The file appears at `path` only if the block succeeds."""
    staging = partial_path(path)
    with ExitStack() as stack:
        stack.callback(staging.unlink, missing_ok=True)
        staging.touch()
        _lock(staging, stack, wait=True)
        yield staging
        publish(staging, path)


def write_atomically(path: Path, text: str) -> None:
    with atomic_file(path) as staging:
        staging.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_stored(path: Path, fix: str) -> Any:
    """A JSON object that Luthier wrote. If it is damaged, the error ends with `fix`."""
    try:
        if isinstance(content := read_json(path), dict):
            return content
        cause = "is damaged"
    except FileNotFoundError:
        cause = "is missing"
    except ValueError:
        cause = "is damaged" if path.stat().st_size else "is empty"
    raise InputError(short_path(path), f"{cause}.", fix)


def _lock(path: Path, stack: ExitStack, *, wait: bool) -> bool:
    """Hold a lock on a file or folder until the stack closes. False if another has it, or if none can be taken."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """Yield a new hidden folder beside `path`, which is removed afterwards."""
    staging = partial_path(path)
    staging.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as own:
        with ExitStack() as parent:  # So that nobody takes the new folder for abandoned before it is locked.
            if _lock(staging.parent.resolve(), parent, wait=True):
                for left in filter(Path.is_dir, abandoned_in(staging.parent)):
                    remove(left)
            staging.mkdir()
            _lock(staging, own, wait=True)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. It appears at `path` only if the block succeeds."""
    with staging_folder(path) as staging:
        yield staging
        publish(staging, path)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def bytes_key(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little")


def text_key(text: str) -> int:
    """64 random-looking bits that stand for a text, whatever its letter case and spacing."""
    return bytes_key(" ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode(errors="replace"))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def files_digest(files: Sequence[Path]) -> str:
    """A digest of the files' names and content. They are read again only after they have been touched."""
    stamps = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in files]
    return str(remembered("weights", stamps, lambda: digest([(path.name, file_digest(path)) for path in files])))


def weights_digest(folder: Path) -> str:
    """A digest of a model folder's weights and config."""
    files = (path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin") or path.name in CONFIGS)
    return files_digest([*sorted(files), *folder.glob("3_Dense/model.safetensors")])  # That is an encoder's head.


def model_fingerprint(names: Sequence[str | None], revision: str | None) -> str:
    """A digest of a base model and any adapter on it. A model on the Hub is known by its `revision`."""
    return digest([weights_digest(Path(name)) if Path(name).is_dir() else revision for name in names if name])


@cache
def code_digest(*packages: str) -> str:
    """A digest of Luthier's source in those packages, so that a cache follows the code without a version."""
    root = Path(__file__).parent
    return digest([file_digest(path) for package in packages for path in sorted((root / package).rglob("*.py"))])


def glob_matches(pattern: str) -> Iterator[str]:
    """What a glob matches. Folders that exist are taken by their names, which may hold brackets."""
    folder = next((parent for parent in Path(pattern).parents if os.path.isdir(parent)), Path())  # noqa: PTH112
    rest = os.path.relpath(pattern, folder) if folder.parts else pattern
    if glob.has_magic(rest):
        yield from (str(folder / name) for name in glob.iglob(rest, root_dir=folder, recursive=True))  # noqa: PTH207


def lies_openly_in(path: str | Path, root: Path) -> bool:
    """Once links are followed. Hidden files, such as `.env`, do not."""
    real = Path(os.path.realpath(path))
    return real.is_relative_to(root) and not any(part[0] == "." for part in real.relative_to(root).parts)


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "luthier"
    return Path(os.environ.get("LUTHIER_CACHE") or default).absolute()


@contextmanager
def writing_to_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{cache_root()}: Luthier's cache cannot be written there ({error.strerror or error}). "
            "Set LUTHIER_CACHE to a folder that you can write to and that has free space."
        ) from error


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    with writing_to_cache():
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def cache_lock(*, alone: bool = False) -> Iterator[bool]:
    """Held by every command that uses the cache, so that `clean` leaves it be. Says whether it was got."""
    with ExitStack() as stack:
        is_held = not cache_root().exists()
        with suppress(OSError):
            cache_root().mkdir(parents=True, exist_ok=True)
            descriptor = os.open(cache_root(), os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            is_held = True
        yield is_held


def remembered(name: str, key: Any, compute: Callable[[], Any]) -> Any:
    """A JSON value that is computed once per machine, so that every later run makes the same choice."""
    path = cache_root() / name / f"{digest(key)}.json"
    with suppress(OSError, ValueError):
        return read_json(path)
    value = compute()
    with suppress(OSError):  # Without a cache it is computed again, which only takes longer.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, value)
    return value


class Journal:
    """A file of JSON lines that grows as work is done, so that the work can go on after any interruption."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._synced = time.monotonic()

    def lines(self) -> Iterator[bytes]:
        """Every line from the first. The last lacks its end if a crash has torn it."""
        self.file.seek(0)
        return iter(self.file.readline, b"")

    def records(self) -> Iterator[Any]:
        """What the lines hold, up to the first that is damaged."""
        with suppress(ValueError):
            yield from (json.loads(line) for line in self.lines() if line.endswith(b"\n"))

    def keep_first(self, count: int) -> None:
        self.file.truncate(sum(map(len, islice(self.lines(), count))))

    def append(self, record: Any) -> None:
        self.file.write((json.dumps(record, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))
        self.file.flush()
        if time.monotonic() - self._synced > SECONDS_BETWEEN_SYNCS:
            os.fsync(self.file.fileno())
            self._synced = time.monotonic()


@contextmanager
def open_journal(path: Path, place: str) -> Iterator[Journal]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(place, "another process is writing it.", "Wait for that one.") from None
        yield Journal(file)
        os.fsync(file.fileno())
