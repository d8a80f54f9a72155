"""Groups in one file, which is how a run keeps its held-out rows and its rows for replay."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from luthier.display import short_path
from luthier.errors import InputError
from luthier.sequences.rows import Asked, Demonstration, Example, Group, Pair, Prompt, are_good, examples_of, prompts_in
from luthier.storage import atomic_file


def save_arrays(path: Path, **arrays: Any) -> None:
    with atomic_file(path) as staging, staging.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


@contextmanager
def stored_arrays(path: Path) -> Iterator[Any]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except (ValueError, KeyError, EOFError, BadZipFile):
        raise InputError(short_path(path), "is damaged.", "Remove it, or name a data file to score on.") from None


def save_groups(path: Path, groups: Sequence[Group]) -> None:
    groups = list(groups)
    examples = examples_of(groups)
    save_arrays(
        path,
        tokens=np.concatenate([np.empty(0, np.int32), *(example.tokens for example in examples)]),
        weights=np.concatenate([np.empty(0, np.float32), *(example.weights for example in examples)]),
        ends=np.cumsum([len(example) for example in examples], dtype=np.int64),
        group_ends=np.cumsum([len(group.examples) for group in groups if isinstance(group, Pair)], dtype=np.int64),
        are_good=are_good(groups),
        asked=np.frombuffer(json.dumps([prompt.asked for prompt in prompts_in(groups)]).encode(), np.uint8),
        keys=np.array([group.key for group in groups], np.uint64),
    )


def load_groups(path: Path) -> list[Group]:
    with stored_arrays(path) as arrays:
        tokens, weights, ends = arrays["tokens"], arrays["weights"], arrays["ends"].tolist()
        group_ends, good = arrays["group_ends"].tolist(), arrays["are_good"].tolist()
        asked, keys = (
            json.loads(arrays["asked"].tobytes()),
            arrays["keys"].tolist() if "keys" in arrays else [0] * len(ends),
        )
    examples = [Example(tokens[start:end], weights[start:end]) for start, end in pairwise([0, *ends])]
    if asked:
        return [Prompt.of(x.inputs, Asked(*row), key) for x, row, key in zip(examples, asked, keys, strict=True)]
    if group_ends:
        places = zip(pairwise([0, *group_ends]), keys, strict=False)
        return [Pair(tuple(examples[a:b]), tuple(good[a:b]), key=key) for (a, b), key in places]
    return [Demonstration((example,), key=key) for example, key in zip(examples, keys, strict=True)]
