"""Whether episodes teach: SmolLM2 with a calculator on SVAMP, after a few demonstrations and then after GRPO.

Problems that share their story stay in one part, since SVAMP asks several questions about each.
"""

import argparse
import json
import random
import re
import time
from pathlib import Path
from typing import Any

import luthier
from benchmarks.measuring import print_table
from benchmarks.workloads import SMALL, Row, write_rows

TOOL = f"{Path(__file__).parents[1] / 'examples/calculator.py'}:calculator"
SIZES = {"demonstrations": 48, "validation": 150, "test": 300}
"""The other problems are for GRPO."""


def parts_of(path: Path) -> dict[str, list[Row]]:
    stories: dict[str, list[Row]] = {}
    for record in json.loads(path.read_text(encoding="utf-8")):
        stories.setdefault(re.sub(r"\d+", "", record["Body"]), []).append(record)
    parts: dict[str, list[Row]] = {name: [] for name in (*SIZES, "problems")}
    for records in random.Random(0).sample(list(stories.values()), len(stories)):
        parts[next((name for name, size in SIZES.items() if len(parts[name]) < size), "problems")] += records
    return parts


def problem(record: Row) -> Row:
    return {"prompt": f"{record['Body'].rstrip('.')}. {record['Question']}", "answer": f"{record['Answer']:.12g}"}


def demonstration(record: Row) -> Row:
    expression = re.sub(r"(?<=\() | (?=\))|\.0\b", "", record["Equation"].removeprefix("( ").removesuffix(" )"))
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    question, result = problem(record).values()
    turns = [("user", question), ("assistant", ""), ("tool", result), ("assistant", result)]
    messages: list[Row] = [{"role": role, "content": content} for role, content in turns]
    messages[1]["tool_calls"] = [call]
    return {"messages": messages}


def line(name: str, report: dict[str, Any], minutes: float) -> list[str]:
    task = report["task"]
    return [name, "{:.1%} ({:.1%} to {:.1%})".format(task["after"], *task["interval"]), f"{minutes:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("svamp", type=Path, help="SVAMP.json")
    parser.add_argument("out", type=Path, help="a folder for the data and the runs")
    parser.add_argument("--minutes", type=float, default=28, help="for GRPO")
    parser.add_argument("--score-on", choices=("validation", "test"), default="test")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a recipe key for GRPO")
    arguments = parser.parse_args()
    (out := arguments.out).mkdir(parents=True, exist_ok=True)
    files = {
        name: write_rows(list(map(demonstration if name == "demonstrations" else problem, rows)), out / f"{name}.jsonl")
        for name, rows in parts_of(arguments.svamp).items()
    }
    began = time.monotonic()
    start = luthier.train(files["demonstrations"], model=SMALL, out=out / "start", tool=TOOL, eval_rows=0, replay=0)
    minutes, began = [(time.monotonic() - began) / 60], time.monotonic()
    episodes = {"tool": TOOL, "max_turns": 3, "max_new_tokens": 64}
    learning = {"objective": "grpo", "minutes": arguments.minutes, "eval_rows": 0, "set": arguments.set}
    tuned = luthier.train(files["problems"], start_from=start.path, out=out / "grpo", **episodes, **learning)
    minutes.append((time.monotonic() - began) / 60)

    def scored(target: Any, **options: Any) -> dict[str, Any]:
        return luthier.evaluate(target, files[arguments.score_on], reward="number", base=False, **options)

    lines = [
        line("The base model, without the tool", scored(SMALL, max_new_tokens=256), 0),
        line("After demonstrations", scored(start, **episodes), minutes[0]),
        line("After GRPO", scored(tuned, **episodes), minutes[1]),
        line("The same, without the tool", scored(tuned, max_new_tokens=256), minutes[1]),
    ]
    print_table(["Model", "Success", "Minutes of training"], lines)


if __name__ == "__main__":
    main()
