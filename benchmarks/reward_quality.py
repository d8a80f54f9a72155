"""GRPO on the restaurant file with no supervised start, beside the best constant answer."""

import argparse
import json
import time
from pathlib import Path

import luthier
from benchmarks.measuring import print_table
from benchmarks.workloads import write_rows

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXAMPLES = [
    ["A table for 4 people, please.", '{"people": "4 people"}'],
    ["Is there parking?", "{}"],
    ["Tomorrow at 7pm.", '{"date": "Tomorrow", "time": "7pm"}'],
    ["Thanks, that is all.", "{}"],
    ["It is under Ada Byron.", '{"first_name": "Ada", "last_name": "Byron"}'],
]
"""Model-written turns before each prompt. Without them no sample has the right keys, so none is rewarded."""


def with_examples(source: Path, out: Path) -> Path:
    rows = map(json.loads, source.read_text().splitlines())
    return write_rows([{"history": EXAMPLES, **row} for row in rows], out / source.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with restaurant_train.jsonl and restaurant_test.jsonl")
    parser.add_argument("out", type=Path, help="a folder for the data and the run")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    (out := arguments.out).mkdir(parents=True, exist_ok=True)
    trained, test = (with_examples(arguments.data / f"restaurant_{name}.jsonl", out) for name in ("train", "test"))
    settings = {"model": arguments.model, "objective": "grpo", "steps": arguments.steps, "max_new_tokens": 48}
    began = time.monotonic()
    result = luthier.train(trained, eval_data=test, out=out / "run", **settings).result
    task, (constant,) = result["task"], result["baselines"]
    lines = [
        ["The commonest answer", f"{constant['score']:.3f}"],
        ["The starting model", f"{task['before']:.3f}"],
        ["After GRPO", "{:.3f} ({:.3f} to {:.3f})".format(task["after"], *task["interval"])],
    ]
    print(f"{task['rows']} test rows, {(time.monotonic() - began) / 60:.1f} minutes\n")
    print_table(["Model", "Reward"], lines)


if __name__ == "__main__":
    main()
