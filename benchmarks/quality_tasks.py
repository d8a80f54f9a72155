"""The quality benchmark's tasks, as rows of a prompt and an answer, with their splits."""

import csv
import json
import random
from collections.abc import Callable
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

SMALL_ROWS, FOLDS = 300, 5
FOUR_A_LABEL = "banking77-308"
Row = dict[str, Any]


class Split(NamedTuple):
    trained: list[Row]
    scored: list[Row]


def _json_lines(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def _banking(folder: Path) -> Split:
    def read(name: str) -> list[Row]:
        with (folder / name).open(encoding="utf-8", newline="") as file:
            return [{"prompt": each["text"], "answer": each["category"]} for each in csv.DictReader(file)]

    return Split(read("banking77_train.csv"), read("banking77_test.csv"))


def _emotions(folder: Path) -> Split:
    return Split(_json_lines(folder / "emotions_train.jsonl"), _json_lines(folder / "emotions_test.jsonl"))


def _valence(folder: Path) -> Split:
    def read(name: str) -> list[Row]:
        with (folder / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return Split(read("valence_train.csv"), read("valence_test.csv"))


def _restaurant(folder: Path) -> Split:
    def read(name: str) -> list[Row]:
        records = _json_lines(folder / name)
        return [{"prompt": each["text"], "answer": json.dumps(each["answer"], ensure_ascii=False)} for each in records]

    return Split(read("restaurant_train.jsonl"), read("restaurant_test.jsonl"))


def _svamp(folder: Path) -> Split:
    """Many problems are variants of one story, with the same numbers. Those stay on one side."""
    families: dict[frozenset[str], list[Row]] = {}
    for each in json.loads((folder / "SVAMP.json").read_text(encoding="utf-8")):
        equation = each["Equation"].replace(".0", "").removeprefix("( ").removesuffix(" )")
        row = {"prompt": f"{each['Body']} {each['Question']}", "answer": f"{equation} = {each['Answer']:g}"}
        families.setdefault(frozenset(filter(str.isdigit, each["Body"].split())), []).append(row)
    shuffled = random.Random(0).sample(list(families.values()), len(families))
    cut = len(shuffled) * 3 // 4
    return Split(list(chain(*shuffled[:cut])), list(chain(*shuffled[cut:])))


def _dolly(folder: Path) -> Split:
    rows = [
        {"prompt": "\n\n".join(filter(None, [each["instruction"], each["input"]])), "answer": each["output"]}
        for each in _json_lines(folder / "dolly_1000.jsonl")
    ]
    return Split(rows[:800], rows[800:])


READERS: dict[str, Callable[[Path], Split]] = {
    "banking77": _banking,
    "emotions": _emotions,
    "valence": _valence,
    "restaurant": _restaurant,
    "svamp": _svamp,
    "dolly": _dolly,
}
TASKS = [*READERS, *(f"{name}-{SMALL_ROWS}" for name in READERS), FOUR_A_LABEL]


def _dealt(rows: list[Row], by_label: bool) -> list[Row]:
    """Shuffled; with labels, so that any stretch has each about equally often."""
    piles: dict[str, list[Row]] = {}
    for row in random.Random(0).sample(rows, len(rows)):
        piles.setdefault(row["answer"] if by_label else "", []).append(row)
    return [row for row in chain(*zip_longest(*piles.values())) if row]


def split_of(task: str, folder: Path, fold: int | None = None) -> Split:
    """With a `fold`, that fifth of the training rows is scored in place of the test rows, and is not trained on."""
    name, _, size = task.partition("-")
    trained, scored = READERS[name](folder)
    if fold is None and not size:
        return Split(trained, scored)
    dealt = _dealt(trained, by_label=name == "banking77")
    if fold is not None:
        start, end = (len(dealt) * each // FOLDS for each in (fold, fold + 1))
        dealt, scored = dealt[:start] + dealt[end:], dealt[start:end]
    return Split(dealt[: int(size or len(dealt))], scored)
