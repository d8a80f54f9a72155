"""From what the user named to the files that hold its rows. Subsets and splits follow the Hub's conventions."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from luthier.data.pictures import SUFFIXES
from luthier.data.readers.any_file import READERS, require_known_type
from luthier.data.readers.data_file import DataFile, data_suffix, shown
from luthier.data.readers.documents import LAID_OUT
from luthier.data.readers.picture_folder import caption_names, folder_as_file
from luthier.data.readers.text import read_text
from luthier.data.rows import Row, Tally
from luthier.data.sources.archives import unpacked
from luthier.display import counted
from luthier.errors import InputError, did_you_mean, first_line, hub_refusal, nearest_neighbour
from luthier.recipe.files import parse_yaml
from luthier.recipe.schema import Recipe, Source
from luthier.storage import glob_matches, remembered

HIDDEN = re.compile(r"(^|/)(\.|~\$|__)")
NOT_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?|dataset_dict|state|config)(\.\w+)?$", re.IGNORECASE)
FAVOURITE_FORMATS = (".csv", ".json", ".jsonl", ".arrow", ".parquet")
"""As in `datasets`, the later one wins between formats with equally many files."""
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def natural_order(name: str) -> list[Any]:
    """A sort key by which part-2 comes before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def _matching(files: list[str], pattern: str) -> list[str]:
    """The files that a glob matches, or that lie in a folder that it matches."""
    pattern = pattern.removeprefix("./").rstrip("/")
    if named := [file for file in files if f"{file}/".startswith(f"{pattern}/")]:
        return named  # A name may hold brackets.
    try:
        expression = re.compile(glob_translate(re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", pattern)))
    except ValueError as error:
        raise InputError(pattern, f"is not a glob ({error}).", "Write it as in data/**/*.jsonl") from None
    return [file for file in files if any(expression.match(str(x)) for x in (file, *PurePosixPath(file).parents[:-1]))]


def _choose(name: str, what: str, wanted: str | None, options: list[str], default: str | None) -> str:
    choice = wanted or (options[0] if len(options) == 1 else default)
    if choice in options:
        return str(choice)
    cause = f"has no {what} {wanted!r}.{did_you_mean(wanted, options)}" if wanted else f"has several {what}s."
    raise InputError(name, cause, f"Pick one with --{what}: {', '.join(options[:30]) or 'there are none'}.")


def _declared(readme: str, name: str) -> list[dict[str, Any]]:
    header = re.match(r"\s*---\r?\n(.*?)\r?\n---", readme, re.DOTALL)
    card = parse_yaml(header[1], f"{name}/README.md") if header else None
    configs = card.get("configs") if isinstance(card, dict) else None
    return [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []


def _split_named(word: str) -> str | None:
    return next((split for split, words in SPLIT_WORDS.items() if word.lower() in words), None)


def _splits_named_in(name: str, words: dict[str, tuple[str, ...]]) -> list[str]:
    return [
        split
        for split, names in words.items()
        if any(re.search(rf"(^|[-._ \d]){re.escape(word.lower())}([-._ \d]|$)", name.lower()) for word in names)
    ]


def _split_of(file: str, wanted: str | None) -> str:
    """The split that a file's path names, in the order of `datasets`: a shard in data/, a folder, the file's name."""
    *folders, name = file.split("/")
    shard = re.fullmatch(r"(\w+)-\d{5}-of-\d{5}.*", name)
    in_shard = shard[1] if shard and shard[1] != "data" else None
    if in_shard and folders == ["data"]:
        return in_shard
    is_standard = wanted in SPLIT_WORDS
    words = ({wanted: (wanted,)} if wanted and not is_standard else {}) | SPLIT_WORDS
    for folder in reversed(folders):
        found = _splits_named_in(folder, words)
        if len(found) == 1 or (wanted in found and not is_standard):  # A folder such as train_test holds both.
            return found[0]
    return in_shard or next(iter(_splits_named_in(name, words)), "")


def _in_commonest_format(files: list[str]) -> list[str]:
    counts = Counter(map(data_suffix, files))
    ranks = {suffix: rank for rank, suffix in enumerate(FAVOURITE_FORMATS, 1)}
    chosen = max(counts, key=lambda each: (counts[each], ranks.get(each, 0), each))
    return [file for file in files if data_suffix(file) == chosen]


def _only(name: str, files: list[str], kept: set[str], tally: Tally) -> list[str]:
    if others := [file for file in files if file not in kept]:
        what = f"{counted(len(others), 'file')} in another format, such as {others[0]}"
        tally.warn(f"{name}: not read: {what}, which may repeat the rows. To read them, name them with a glob.")
    return [file for file in files if file in kept]


def in_one_format(name: str, files: list[str], tally: Tally) -> list[str]:
    """The files of the format that `datasets` would pick. Many data sets offer their rows in several."""
    files = without_twins(name, files, tally)
    return _only(name, files, set(_in_commonest_format(files)), tally)


def without_twins(name: str, files: list[str], tally: Tally) -> list[str]:
    """One of the files that differ only in their format, as rows.csv and rows.xlsx."""
    by_stem = defaultdict(list)
    for file in files:
        by_stem[file.lower().rpartition(data_suffix(file))[0]].append(file)
    kept = {min(_in_commonest_format(twins), key=len) for twins in by_stem.values()}
    return _only(name, files, kept, tally)


def _by_split(files: list[str], wanted: str | None, inside: str = "") -> dict[str, list[str]]:
    """Files by split. The folder that they were picked `inside` says nothing about that."""
    splits: dict[str, list[str]] = {}
    for file in files:
        own_path = f"/{file}".partition(f"/{inside}/")[2] if f"/{inside}/" in f"/{file}" else file
        splits.setdefault(_split_of(own_path, wanted) or _split_of(file, wanted), []).append(file)
    return {"train": splits[""]} if list(splits) == [""] else splits


def _declared_splits(config: dict[str, Any], files: list[str], wanted: str | None) -> dict[str, list[str]]:
    folder = f"{config['data_dir']}/" if config.get("data_dir") else ""
    entries = config.get("data_files")
    if entries is None:
        return _by_split(_matching(files, folder or "**"), wanted, folder.rstrip("/"))
    if isinstance(entries, dict):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    splits: dict[str, list[str]] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        for pattern in paths if isinstance(paths, list) else [paths]:
            splits.setdefault(str(split), []).extend(_matching(files, f"{folder}{pattern}"))
    return splits


def _undeclared_splits(files: list[str], source: Source, name: str, tally: Tally) -> dict[str, list[str]]:
    if source.subset:
        folders = list(dict.fromkeys(part for file in files for part in PurePosixPath(file).parts[:-1]))
        stems = [PurePosixPath(file).name.partition(".")[0] for file in files]
        subset = _choose(name, "subset", source.subset, folders if source.subset not in stems else stems, None)
        files = [file for file, stem in zip(files, stems, strict=True) if subset in (stem, *file.split("/")[:-1])]
    splits = _by_split(files, source.split, source.subset or source.files or "")
    unnamed = splits.pop("", [])
    if unnamed and "train" not in splits:
        splits["train"] = unnamed
    elif unnamed and source.split in (None, "train"):
        tally.warn(f"{name}: {', '.join(unnamed[:5])} and any others not named for a split are not read; use a glob.")
    return splits


def select_files(
    name: str, listing: list[str], readme: Callable[[], str], source: Source, tally: Tally, held_out: bool
) -> list[str]:
    source = source.replace(split=source.split_name)
    listing = sorted((file for file in listing if not HIDDEN.search(file)), key=natural_order)
    if source.files:
        listing = _matching(listing, source.files)
    else:
        listing = [file for file in listing if not NOT_DATA.match(PurePosixPath(file).name)]
        # `datasets` leaves its own intermediate results beside a saved data set.
        listing = [file for file in listing if not re.search(r"(^|/)cache-\w+\.arrow$", file)]
    files = [file for file in listing if data_suffix(file) in READERS]
    files = files or [file for file in listing if data_suffix(file) in LAID_OUT]
    if not files:
        what = f"matches {source.files}" if source.files else f"has a type that can be read ({', '.join(READERS)})"
        raise InputError(name, f"no file in it {what}.")
    if others := sorted(set(listing) - set(files), key=natural_order):
        tally.warn(f"{name}: {len(others):,} files of other types are not read, such as {others[0]}.")
    is_a_folder = any(file.startswith(f"{(source.files or '').rstrip('/')}/") for file in files)
    if source.files and not (source.subset or source.split or is_a_folder):
        return files
    if not source.files and (configs := _declared(readme(), name)):
        names = [str(config.get("config_name", "default")) for config in configs]
        default = next((one for one, config in zip(names, configs, strict=True) if config.get("default")), "default")
        config = configs[names.index(_choose(name, "subset", source.subset, names, default))]
        splits = _declared_splits(config, files, source.split)
    else:
        splits = _undeclared_splits(files, source, name, tally)
    alias = source.split and _split_named(source.split)
    default = ("validation" if "validation" in splits else "test") if held_out else "train"
    wanted = alias if alias and source.split not in splits else source.split
    split = _choose(name, "split", wanted, list(splits), default)
    if not splits[split]:
        raise InputError(name, f"its README.md lists files for {split} that are not there.")
    if source.split is None and (len(splits) > 1 or split not in ("train", default)):
        tally.warn(f"{name}: the split {split} is read, of {', '.join(splits)}.")
    return splits[split]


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


FEWEST_PICTURES_PER_NOTE = 10


def _without_pictures(name: str, listing: list[str], wanted: str | None) -> tuple[list[str], list[str]]:
    """The other files, and the pictures if they are the rows: if no table lists them, and they illustrate no text."""
    pictures = [each for each in listing if each.lower().endswith(SUFFIXES) and not HIDDEN.search(each)]
    if not pictures:
        return listing, []
    captions = {caption for each in pictures for caption in caption_names(each)}
    others = sorted(set(listing) - set(pictures))
    data = [
        each
        for each in (_matching(others, wanted) if wanted else others)
        if data_suffix(each) in READERS | LAID_OUT and each not in captions
        if not (HIDDEN.search(each) or NOT_DATA.match(PurePosixPath(each).name))
    ]
    folders = {PurePosixPath(each).parent.name for each in pictures}
    are_most = len(pictures) >= FEWEST_PICTURES_PER_NOTE * len(data)
    if tables := [each for each in data if READERS.get(data_suffix(each)) not in (None, read_text)]:
        labels = [each for each in folders if each and not _splits_named_in(each, SPLIT_WORDS)]
        lists_them = wanted or any("metadata" in each.lower() or _split_of(each, None) for each in tables)
        if len(labels) > 1 and are_most and not lists_them:
            cause = f"has both a folder of pictures for each label and the table {tables[0]}."
            raise InputError(name, cause, "Name that table as the data, or move it out to learn the folders' names.")
        return others, []
    are_rows = not data or (len(folders) > 1 and are_most)
    return (others, sorted(pictures, key=natural_order)) if are_rows else (listing, [])


def _split_folders(pictures: list[str]) -> dict[str, str]:
    """A label may well be called train. So splits need exact names and no neighbours, or have subfolders."""
    tops = sorted({each.partition("/")[0] for each in pictures})
    if all(map(_split_named, tops)):
        return {str(_split_named(top)): top for top in tops}
    nested = sorted({each.partition("/")[0] for each in pictures if each.count("/") > 1}, reverse=True)
    found = {splits[0]: top for top in nested if len(splits := _splits_named_in(top, SPLIT_WORDS)) == 1}
    return found if "train" in found else {}


def _pictures_of_split(
    folder: Path, name: str, pictures: list[str], source: Source, tally: Tally, held_out: bool
) -> DataFile:
    pictures = _matching(pictures, source.files) if source.files else pictures
    if not pictures:
        raise InputError(name, f"no picture in it matches {source.files}.")
    if not (tops := _split_folders(pictures)):
        return folder_as_file(name, folder, pictures)
    default = ("validation" if "validation" in tops else "test") if held_out else "train"
    wanted = source.split_name and (_split_named(source.split_name) or source.split_name)
    top = tops[_choose(name, "split", wanted, list(tops), default)]
    beside = sorted({each.partition("/")[0] for each in pictures} - {top})
    if wanted is None and beside:
        tally.warn(f"{name}: the split {top} is read, and not {', '.join(beside[:10])}.")
    inside = [each.removeprefix(f"{top}/") for each in pictures if each.startswith(f"{top}/")]
    return folder_as_file(f"{name}/{top}", folder / top, inside)


def _files_under(folder: Path) -> list[str]:
    """Also those in a linked folder, unless the link leads back to this one."""
    paths, real = list(folder.rglob("*")), folder.resolve()
    for link in [path for path in paths if path.is_symlink() and path.is_dir()]:
        if not (link.resolve().is_relative_to(real) or real.is_relative_to(link.resolve())):
            paths += link.rglob("*")
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _folder_files(folder: Path, name: str, source: Source, tally: Tally, held_out: bool) -> list[DataFile]:
    def readme() -> str:
        card = folder / "README.md"
        return card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""

    listing, pictures = _without_pictures(name, _files_under(folder), source.files)
    if pictures:
        if unread := [each for each in listing if not (HIDDEN.search(each) or each.lower().endswith((".txt", ".md")))]:
            tally.warn(f"{name}: not read: {counted(len(unread), 'file')} of another type, such as {unread[0]}.")
        return [_pictures_of_split(folder.absolute(), name, pictures, source, tally, held_out)]
    names = select_files(name, listing, readme, source, tally, held_out)
    # A folder of one's own may well hold a.csv and b.jsonl, with other rows in each.
    is_data_set = all(_split_of(each, None) for each in names)
    names = in_one_format(name, names, tally) if is_data_set else without_twins(name, names, tally)
    return [DataFile.local(folder / each, Path(name, each).as_posix()) for each in names]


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
        link = link[: viewer.start()]
        source = source.replace(subset=source.subset or subset, split=source.split or viewer[2])
    fix = "Give the link of a data set, or of a file or folder in one, or its name as owner/name."
    try:
        found = parse_hf_uri(link)
    except HfUriError as error:
        raise InputError(source.path, f"cannot be read as a link to the Hub ({first_line(error)}).", fix) from None
    if found.type != "dataset":
        raise InputError(source.path, f"is a link to a {found.type}, and not to a data set.", fix)
    # A stored recipe has the commit that the link's revision stood for.
    revision = source.revision or found.revision
    return found.id, source.replace(revision=revision, files=found.path_in_repo or source.files)


def _with_commit(source: Source) -> Source:
    if not _comes_from_hub(source.path):
        return source
    repository, named = _on_the_hub(source)
    with _asking_the_hub(source):
        return source.replace(revision=_commit_and_listing(repository, named.revision)[0])


def with_hub_commits(recipe: Recipe) -> Recipe:
    """The recipe with Hub data tied to its present commit, so that a later push cannot block a resume."""
    data = recipe.data.replace(sources=tuple(map(_with_commit, recipe.data.sources)))
    return recipe.replace(data=data, eval=recipe.eval.replace(data=tuple(map(_with_commit, recipe.eval.data))))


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
        return _folder_files(path, shown(path), source, tally, held_out)
    if path.is_file() and path.suffix.lower() == ".zip":
        return _folder_files(unpacked(path), shown(path), source, tally, held_out)
    paths = [path] if path.is_file() else _expand(source.path)
    if not paths:
        raise InputError(source.path, "is not a regular file, and data is read more than once.", "Save it first.")
    if all(each.suffix.lower() in SUFFIXES for each in paths):
        root = Path(os.path.commonpath([each.absolute().parent for each in paths]))
        return [folder_as_file(shown(root), root, [each.absolute().relative_to(root).as_posix() for each in paths])]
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
