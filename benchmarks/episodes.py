"""GRPO on episodes of two calls, beside TRL's: seconds a step with the sampling counted, and peak memory.

Both start from one model, which is first taught to make the calls. It has Qwen 2.5's template, which TRL can parse.
"""

import argparse
import ast
import json
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

from benchmarks.agent_quality import TOOL, demonstration
from benchmarks.grpo import PROMPTS, luthier_grpo, trl_grpo
from benchmarks.measuring import Figures, measure
from benchmarks.preferences import fastest_precision, print_sides
from benchmarks.turns import measure_in_turns
from benchmarks.workloads import SMALL, Row, write_rows
from examples.calculator import calculator

TAUGHT_ROWS = 64


def with_two_calls(records: list[Row]) -> Iterator[Row]:
    """The problems with two operations, as demonstrations with a call for each."""
    for record in records:
        outer = ast.parse(record["Equation"].strip(), mode="eval").body
        inner = [node for node in ast.walk(outer) if isinstance(node, ast.BinOp) and node is not outer]
        if len(inner) == 1:
            part = ast.unparse(inner[0])
            value = float(calculator(part))
            rest = ast.unparse(outer).replace(f"({part})", part).replace(part, str(value))
            first = demonstration(record | {"Equation": part, "Answer": value})["messages"]
            yield {"messages": first[:3] + demonstration(record | {"Equation": rest})["messages"][1:]}


def teach(data: str, folder: str) -> Figures:
    import luthier

    template = files("trl") / "chat_templates" / "qwen2_5.jinja"
    options = {"model": SMALL, "template": str(template), "tool": TOOL, "epochs": 1, "batch_size": 2, "replay": 0}
    luthier.export(luthier.train(data, out=f"{data}.run", eval_rows=0, **options), "merged", folder)
    Path(folder, "chat_template.jinja").write_text(template.read_text())  # TRL knows it only letter for letter.
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("svamp", type=Path, help="SVAMP.json")
    parser.add_argument("model", type=Path, help="where to keep the taught model")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[4, 8], help="TRL's fastest counts")
    arguments = parser.parse_args()
    rows = list(with_two_calls(json.loads(arguments.svamp.read_text(encoding="utf-8"))))
    random.Random(0).shuffle(rows)
    machine = measure(fastest_precision)
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.model.exists():
            taught = write_rows(rows[:TAUGHT_ROWS], Path(folder, "taught.jsonl"))
            measure(teach, data=str(taught), folder=str(arguments.model))
        asked = [{"prompt": row["messages"][:1]} for row in rows[TAUGHT_ROWS:][: arguments.steps * PROMPTS]]
        job = {"data": str(write_rows(asked, Path(folder, "prompts.jsonl"))), "precision": machine["precision"]}
        job |= {"model": str(arguments.model), "tool": TOOL}
        sides = {f"TRL {size}": partial(trl_grpo, **job, micro_batch=size) for size in arguments.micro_batch}
        results = measure_in_turns({"Luthier": partial(luthier_grpo, **job)} | sides, on_cpu=machine["on_cpu"])
    print_sides(results, job["precision"])
    print("\nCalls in an episode:", ", ".join(f"{name} {each['calls']:.2f}" for name, each in results.items()))


if __name__ == "__main__":
    main()
