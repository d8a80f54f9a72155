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


def chat_row(question: str, answer: str, system: str | None = None) -> Row:
    opening = [{"role": "system", "content": system}] if system else []
    return {
        "prompt": [*opening, {"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": answer}],
    }


def maths_rows(path: Path) -> list[Row]:
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [chat_row(record["question"], record["answer"]) for record in records]


def short_rows(path: Path, *, list_labels: bool = False) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    labels = ", ".join(dict.fromkeys(record["category"] for record in records))
    system = f"Classify the customer's message. Answer with one of these categories: {labels}" if list_labels else None
    return [chat_row(record["text"], record["category"], system) for record in records]


def _tool(category: str) -> Row:
    text = {"type": "string", "description": "The customer's message, word for word."}
    parameters = {"type": "object", "properties": {"message": text}, "required": ["message"]}
    return {
        "name": category,
        "description": f"Open a ticket about {category.replace('_', ' ')}.",
        "parameters": parameters,
    }


def tool_rows(path: Path) -> list[Row]:
    """Three calls and their results, under one of four lists of five tools. The last call is trained.

    The list is in the system prompt, since the model's template would drop it for TRL.
    """
    by_category: dict[str, list[str]] = {}
    for row in short_rows(path):
        by_category.setdefault(row["completion"][0]["content"], []).append(row["prompt"][0]["content"])
    choose, rows = random.Random(0), []
    lists = [choose.sample(sorted(by_category), 5) for _ in range(4)]
    for number in range(2000):
        tools = choose.choice(lists)
        turns = [("system", f"Answer by calling one of these tools:\n{json.dumps(list(map(_tool, tools)))}")]
        for name in choose.sample(tools, 3):
            message = choose.choice(by_category[name])
            turns += [("user", message), ("assistant", json.dumps({"name": name, "arguments": {"message": message}}))]
            turns += [("user", json.dumps({"ticket": number})), ("assistant", f"I have opened ticket {number}.")]
        *prompt, call = ({"role": role, "content": content} for role, content in turns[:-2])
        rows.append({"prompt": prompt, "completion": [call]})
    return rows


def long_rows(path: Path) -> list[Row]:
    """Worked problems in a row, enough of them that every peer cuts the answer at the length limit."""
    solved = [f"{row['prompt'][0]['content']}\n{row['completion'][0]['content']}" for row in maths_rows(path)]
    sheets = ("\n\n".join(solved[start : start + 36]) for start in range(0, len(solved) - 35, 36))
    return [chat_row(f"Write worksheet {number}.", sheet) for number, sheet in enumerate(sheets)]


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
    "tools": Workload("short", tool_rows, batch_size=8),
    "long": Workload("maths", long_rows, batch_size=1, cpu_micro_batches=(1,)),
}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--maths", type=Path, metavar="FILE", help="GSM8K as JSON Lines: question, answer")
    parser.add_argument("--short", type=Path, metavar="FILE", help="banking77 as CSV: text, category")


def write_rows(rows: list[Row], path: Path) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
