"""Examples in one file, which is how a run keeps its held-out rows."""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from luthier.display import short_path
from luthier.errors import InputError
from luthier.sequences.example import Example
from luthier.sequences.group import Asked, Group, examples_of, singly, verdicts_of
from luthier.storage import atomic_file


def save_groups(path: Path, groups: Sequence[Group]) -> None:
    """Only feedback keeps its grouping, and prompts to answer keep their rows."""
    groups = list(groups)
    examples = examples_of(groups)
    tokens = np.concatenate([np.empty(0, np.int32), *(example.tokens for example in examples)])
    weights = np.concatenate([np.empty(0, np.float32), *(example.weights for example in examples)])
    ends = np.cumsum([len(example) for example in examples], dtype=np.int64)
    group_ends = np.cumsum([len(group.examples) for group in groups if group.are_good], dtype=np.int64)
    asked = np.frombuffer(json.dumps([group.asked for group in groups if group.asked]).encode(), np.uint8)
    about = {"group_ends": group_ends, "are_good": verdicts_of(groups), "asked": asked}
    with atomic_file(path) as staging, staging.open("wb") as file:
        np.savez(file, allow_pickle=False, tokens=tokens, weights=weights, ends=ends, **about)


def load_groups(path: Path) -> list[Group]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            tokens, weights, ends = arrays["tokens"], arrays["weights"], arrays["ends"].tolist()
            group_ends, are_good = (np.asarray(arrays.get(key, [])).tolist() for key in ("group_ends", "are_good"))
            asked = json.loads(arrays["asked"].tobytes()) if "asked" in arrays else []
    except (ValueError, KeyError, EOFError, BadZipFile):
        raise InputError(short_path(path), "is damaged.", "Remove it, or name a data file to score on.") from None
    examples = [Example(tokens[start:end], weights[start:end]) for start, end in pairwise([0, *ends])]
    if asked:
        return [Group((example,), asked=Asked(*row)) for example, row in zip(examples, asked, strict=True)]
    places = (slice(start, end) for start, end in pairwise([0, *group_ends]))
    return [Group(tuple(examples[at]), are_good=tuple(are_good[at])) for at in places] or singly(examples)
