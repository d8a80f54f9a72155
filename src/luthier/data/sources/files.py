"""From what the user named to the files that hold its rows."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

from luthier.data.readers.any_file import READERS, require_known_type
from luthier.data.readers.data_file import DataFile, data_suffix, shown
from luthier.data.readers.documents import LAID_OUT
from luthier.data.rows import Row, Tally
from luthier.data.sources.layout import in_one_format, names_a_split, natural_order, select_files, without_twins
from luthier.errors import InputError, first_line, hub_refusal, nearest_neighbour
from luthier.recipe.schema import Recipe, Source
from luthier.storage import glob_matches, remembered

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:[/@].*)?")
HUB_LINK = re.compile(r"hf://|(https?://)?(www\.)?(huggingface\.co|hf\.co)/")
VIEWER = re.compile(r"/viewer(?:/([^/?#]+))?(?:/([^/?#]+))?/?(?:[?#].*)?$")
"""The Hub's page of rows, with its subset and split."""


def _names_hub_data(path: str) -> bool:
    if HUB_LINK.match(path):
        return True
    if (match := HUB_NAME.fullmatch(path)) is None:
        return False
    return data_suffix(match[1]) not in READERS | LAID_OUT and not Path(path.partition("/")[0]).exists()


def require_present(source: Source) -> None:
    """Refuse a missing file without importing anything slow."""
    path = Path(source.path)
    try:
        if path.is_file():
            require_known_type(shown(path), data_suffix(path.name))
        if path.exists() or _names_hub_data(source.path) or _expand(source.path):
            return
        hint = nearest_neighbour(path) or " Check the path. A Hub data set is written owner/name."
    except OSError as error:
        raise InputError(f"{source.path:.200}", f"cannot be opened ({error.strerror}).") from None
    raise InputError(source.path, "no such file or folder.", hint)


def _expand(pattern: str) -> list[Path]:
    return [Path(name) for name in sorted(glob_matches(pattern), key=natural_order) if Path(name).is_file()]


def _folder_files(folder: Path, source: Source, tally: Tally, held_out: bool) -> list[DataFile]:
    def readme() -> str:
        card = folder / "README.md"
        return card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""

    listing = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    names = select_files(shown(folder), listing, readme, source, tally, held_out)
    # A folder of one's own may well hold a.csv and b.jsonl, with other rows in each.
    is_data_set = all(map(names_a_split, names))
    names = in_one_format(shown(folder), names, tally) if is_data_set else without_twins(shown(folder), names, tally)
    return [DataFile.local(folder / name) for name in names]


@contextmanager
def _asking_the_hub(source: Source) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The client raises errors of its own, of its HTTP library and of the system.
        if refusal := hub_refusal(error, source.path, "data set"):
            raise refusal from None
        cause = f"is no file here, and could not be read as a Hub data set ({first_line(error)})."
        fix = "Check the name and the connection; a private data set needs HF_TOKEN."
        raise InputError(source.path, cause, fix) from None


def _commit_and_listing(repository: str, revision: str | None) -> tuple[str, list[str]]:
    """A Hub data set's commit and files. A commit's listing is remembered, so it needs no connection."""
    from huggingface_hub import HfApi

    @cache
    def ask() -> Any:
        return HfApi().dataset_info(repository, revision=revision)

    commit = revision if revision and re.fullmatch("[0-9a-f]{40}", revision) else ask().sha
    return commit, remembered("listings", [repository, commit], lambda: [each.rfilename for each in ask().siblings])


def _comes_from_hub(path: str) -> bool:
    return _names_hub_data(path) and not Path(path).exists() and not _expand(path)


def _on_the_hub(source: Source) -> tuple[str, Source]:
    """The repository, and the source with what its name or link says of the revision, files, subset and split."""
    from huggingface_hub.errors import HfUriError
    from huggingface_hub.utils import parse_hf_uri

    link = source.path if HUB_LINK.match(source.path) else f"hf://datasets/{source.path}"
    if not link.startswith("hf://") and (viewer := VIEWER.search(link)):
        subset = None if viewer[1] == "default" else viewer[1]
        link, source = (
            link[: viewer.start()],
            source.replace(subset=source.subset or subset, split=source.split or viewer[2]),
        )
    fix = "Give the link of a data set, or of a file or folder in one, or its name as owner/name."
    try:
        found = parse_hf_uri(link)
    except HfUriError as error:
        raise InputError(source.path, f"cannot be read as a link to the Hub ({first_line(error)}).", fix) from None
    if found.type != "dataset":
        raise InputError(source.path, f"is a link to a {found.type}, and not to a data set.", fix)
    # A stored recipe has the commit that the link's revision stood for.
    return found.id, source.replace(
        revision=source.revision or found.revision, files=found.path_in_repo or source.files
    )


def _with_commit(source: Source) -> Source:
    if not _comes_from_hub(source.path):
        return source
    repository, named = _on_the_hub(source)
    with _asking_the_hub(source):
        return source.replace(revision=_commit_and_listing(repository, named.revision)[0])


def with_hub_commits(recipe: Recipe) -> Recipe:
    """The recipe with Hub data tied to its present commit, so that a later push cannot block a resume."""
    return recipe.replace(
        data=recipe.data.replace(sources=tuple(map(_with_commit, recipe.data.sources))),
        eval=recipe.eval.replace(data=tuple(map(_with_commit, recipe.eval.data))),
    )


def _hub_files(source: Source, stream: bool, tally: Tally, held_out: bool) -> list[DataFile]:
    from huggingface_hub import HfFileSystem, hf_hub_download

    repository, source = _on_the_hub(source)
    with _asking_the_hub(source):
        commit, listing = _commit_and_listing(repository, source.revision)

        def download(name: str) -> Path:
            return Path(hf_hub_download(repository, name, repo_type="dataset", revision=commit))

        def readme() -> str:
            return download("README.md").read_text(encoding="utf-8") if "README.md" in listing else ""

        names = in_one_format(repository, select_files(repository, listing, readme, source, tally, held_out), tally)
        if not stream:
            return [DataFile.local(download(name), f"{repository}/{name}") for name in names]
    remote, root = HfFileSystem(), f"datasets/{repository}@{commit}"
    return [
        DataFile(f"{repository}/{name}", partial(remote.open, f"{root}/{name}", "rb"), revision=commit)
        for name in names
    ]


def find_files(source: Source, tally: Tally, *, stream: bool = False, held_out: bool = False) -> list[DataFile]:
    require_present(source)
    if _comes_from_hub(source.path):
        return _hub_files(source, stream, tally, held_out)
    path = Path(source.path)
    if path.is_dir():
        return _folder_files(path, source, tally, held_out)
    paths = [path] if path.is_file() else _expand(source.path)
    if not paths:
        raise InputError(source.path, "is not a regular file, and data is read more than once.", "Save it first.")
    for each in paths:
        require_known_type(shown(each), data_suffix(each.name))
    idle = {"files": source.files, "revision": source.revision}
    idle |= {} if data_suffix(paths[0].name) in (".xlsx", ".xlsm") else {"subset": source.subset}
    if data_suffix(paths[0].name) not in (".json", ".pt") and source.split_name != "train":
        idle["split"] = source.split_name  # To other tools, all of a file is its train split.
    for setting in (setting for setting, value in idle.items() if value):
        tally.warn(f"{setting} has no effect on {shown(path)}, which is not a data set folder.")
    return [DataFile.local(each, sheet=source.subset) for each in paths]


ReadRows = Callable[[DataFile, Tally], Iterator[Row]]


def _row_number(bound: str, total: int) -> int:
    number = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
    return max(0, total + number) if bound.startswith("-") and number else number


def sliced(source: Source, files: Sequence[DataFile], read: ReadRows, tally: Tally) -> Iterator[Iterator[Row]]:
    """For each file in turn, its rows that lie in the source's slice."""
    if source.split_bounds is None:
        yield from (read(file, tally) for file in files)
        return
    first, last = source.split_bounds
    needs_total = any(bound and not bound.isdecimal() for bound in (first, last))
    total = sum(1 for file in files for _ in read(file, Tally())) if needs_total else 0
    start, stop = _row_number(first or "0", total), _row_number(last, total) if last else None
    tally.warn(f"{source.split} reads from row {start + 1:,} to {'the end' if stop is None else f'row {stop:,}'}.")
    numbers = count()

    def within(rows: Iterator[Row]) -> Iterator[Row]:
        for row, number in zip(rows, numbers, strict=False):
            if stop is not None and number >= stop:
                return
            if number >= start:
                yield row

    yield from (within(read(file, tally)) for file in files)
