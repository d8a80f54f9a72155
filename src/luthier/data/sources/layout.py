"""Which files of a data set folder or repository hold a given subset and split, by the Hub's conventions."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from luthier.data.readers.any_file import READERS
from luthier.data.readers.data_file import data_suffix
from luthier.data.readers.documents import LAID_OUT
from luthier.data.rows import Tally
from luthier.display import counted
from luthier.errors import InputError, did_you_mean
from luthier.recipe.files import parse_yaml
from luthier.recipe.schema import Source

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
    return [
        file for file in files if any(expression.match(str(path)) for path in (file, *PurePosixPath(file).parents[:-1]))
    ]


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


def names_a_split(file: str) -> bool:
    return bool(_split_of(file, None))


def _commonest_format(files: list[str]) -> str:
    counts = Counter(map(data_suffix, files))
    return max(
        counts, key=lambda each: (counts[each], each in FAVOURITE_FORMATS and FAVOURITE_FORMATS.index(each) + 1, each)
    )


def _only(name: str, files: list[str], kept: set[str], tally: Tally) -> list[str]:
    if others := [file for file in files if file not in kept]:
        what = f"{counted(len(others), 'file')} in another format, such as {others[0]}"
        tally.warn(f"{name}: not read: {what}, which may repeat the rows. To read them, name them with a glob.")
    return [file for file in files if file in kept]


def in_one_format(name: str, files: list[str], tally: Tally) -> list[str]:
    """The files of the format that `datasets` would pick. Many data sets offer their rows in several."""
    files = without_twins(name, files, tally)
    chosen = _commonest_format(files)
    return _only(name, files, {file for file in files if data_suffix(file) == chosen}, tally)


def without_twins(name: str, files: list[str], tally: Tally) -> list[str]:
    """One of the files that differ only in their format, as rows.csv and rows.xlsx."""
    by_stem = defaultdict(list)
    for file in files:
        by_stem[file.lower().rpartition(data_suffix(file))[0]].append(file)
    kept = {
        min((x for x in twins if data_suffix(x) == _commonest_format(twins)), key=len) for twins in by_stem.values()
    }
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
    listing = sorted((file for file in listing if not re.search(r"(^|/)(\.|~\$|__)", file)), key=natural_order)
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
    alias = next((split for split, words in SPLIT_WORDS.items() if source.split in words), None)
    default = ("validation" if "validation" in splits else "test") if held_out else "train"
    wanted = alias if alias and source.split not in splits else source.split
    split = _choose(name, "split", wanted, list(splits), default)
    if not splits[split]:
        raise InputError(name, f"its README.md lists files for {split} that are not there.")
    if source.split is None and (len(splits) > 1 or split not in ("train", default)):
        tally.warn(f"{name}: the split {split} is read, of {', '.join(splits)}.")
    return splits[split]
