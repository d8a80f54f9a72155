"""Examples in one file, which is how a run keeps its held-out rows."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from luthier.display import short_path
from luthier.errors import InputError
from luthier.sequences.example import Example
from luthier.storage import atomic_file


def save_examples(path: Path, examples: Sequence[Example]) -> None:
    examples = list(examples)
    tokens = np.concatenate([np.empty(0, np.int32), *(example.tokens for example in examples)])
    weights = np.concatenate([np.empty(0, np.float32), *(example.weights for example in examples)])
    ends = np.cumsum([len(example) for example in examples], dtype=np.int64)
    with atomic_file(path) as staging, staging.open("wb") as file:
        np.savez(file, tokens=tokens, weights=weights, ends=ends)


def load_examples(path: Path) -> list[Example]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            tokens, weights, ends = arrays["tokens"], arrays["weights"], arrays["ends"].tolist()
    except (ValueError, KeyError, EOFError, BadZipFile):
        raise InputError(short_path(path), "is damaged.", "Remove it, or name a data file to score on.") from None
    return [Example(tokens[start:end], weights[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
