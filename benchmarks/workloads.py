"""The rows that every peer trains on, as prompts and completions of chat messages."""

import argparse
import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
Row = dict[str, Any]


def _row(question: str, answer: str, system: str | None = None) -> Row:
    opening = [{"role": "system", "content": system}] if system else []
    return {
        "prompt": [*opening, {"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": answer}],
    }


def maths_rows(path: Path) -> list[Row]:
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [_row(record["question"], record["answer"]) for record in records]


def short_rows(path: Path, *, list_labels: bool = False) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    labels = ", ".join(dict.fromkeys(record["category"] for record in records))
    system = f"Classify the customer's message. Answer with one of these categories: {labels}" if list_labels else None
    return [_row(record["text"], record["category"], system) for record in records]


@dataclass(frozen=True)
class Workload:
    file: str
    """The option that names its data file."""
    read: Callable[[Path], list[Row]]
    model: str = SMALL
    method: str = "lora"
    batch_size: int = 16
    cpu_micro_batches: tuple[int, ...] = (4,)
    """The sizes at which peers are tried. Their fastest counts."""

    def rows(self, arguments: argparse.Namespace, steps: int) -> list[Row]:
        path = getattr(arguments, self.file)
        if path is None:
            raise SystemExit(f"This workload needs --{self.file} FILE.")
        rows = self.read(path)
        return random.Random(0).sample(rows, min(len(rows), steps * self.batch_size))


WORKLOADS = {
    "maths": Workload("maths", maths_rows),
    "short": Workload("short", short_rows, cpu_micro_batches=(4, 16)),
    "system": Workload("short", lambda path: short_rows(path, list_labels=True)),
    "maths-qlora": Workload("maths", maths_rows, method="qlora"),
    "maths-full": Workload("maths", maths_rows, method="full"),
    "maths-360m": Workload("maths", maths_rows, model=LARGER),
}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--maths", type=Path, metavar="FILE", help="GSM8K as JSON Lines: question, answer")
    parser.add_argument("--short", type=Path, metavar="FILE", help="banking77 as CSV: text, category")


def write_rows(rows: list[Row], path: Path) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
