"""GRPO beside TRL's: seconds a step with the sampling counted, and peak memory."""

import argparse
import random
import runpy
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.measuring import Figures, measure
from benchmarks.peers import clock, luthier_steps, plain_model, trl_settings
from benchmarks.preferences import fastest_precision, print_sides
from benchmarks.turns import measure_in_turns
from benchmarks.workloads import SMALL, short_rows, write_rows

PROMPTS, SAMPLES, NEW_TOKENS = 4, 8, 32
MOST_CALLS, REPLY_TOKENS, EPISODE_TOKENS = 2, 64, 192
"""With a tool. TRL limits a whole episode, and Luthier each reply."""
REWARD_FILE = """
def by_place(completions, **_):
    return [place % 8 for place in range(len(completions))]
"""
"""It differs within every prompt, so that Luthier can skip no backward pass."""


def luthier_grpo(data: str, precision: str, model: str = SMALL, tool: str | None = None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "reward.py")).write_text(REWARD_FILE)
        options = {"reward": f"{file}:by_place", "samples": SAMPLES, "max_new_tokens": NEW_TOKENS}
        if tool:
            options |= {"tool": tool, "max_turns": MOST_CALLS + 1, "max_new_tokens": REPLY_TOKENS}
        figures = luthier_steps(data, model, "lora", PROMPTS, 1, objective="grpo", precision=precision, **options)
    return figures | {"calls": fmean(step.get("calls", 0) for step in figures["steps"])}


def trl_grpo(data: str, precision: str, micro_batch: int, model: str = SMALL, tool: str | None = None) -> Figures:
    import datasets
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    from luthier.hardware.devices import DTYPES

    times: list[float] = []
    defined: dict[str, Any] = {}
    exec(REWARD_FILE, defined)
    network, adapter = plain_model(model, "lora", DTYPES[precision])
    with tempfile.TemporaryDirectory() as folder:
        common = trl_settings(folder, precision, PROMPTS * SAMPLES, micro_batch)
        common |= {"num_generations": SAMPLES, "max_completion_length": NEW_TOKENS, "logging_steps": 1}
        rows, tokenizer = datasets.Dataset.from_json(data, cache_dir=folder), AutoTokenizer.from_pretrained(model)
        options = {"train_dataset": rows, "processing_class": tokenizer, "peft_config": adapter}
        if tool:
            file, _, name = tool.rpartition(":")
            options["tools"] = [runpy.run_path(file)[name]]
            common |= {"max_tool_calling_iterations": MOST_CALLS, "max_completion_length": EPISODE_TOKENS}
        trainer = GRPOTrainer(network, defined["by_place"], GRPOConfig(**common), callbacks=[clock(times)], **options)
        trainer.train()
    steps = [each for each in trainer.state.log_history if "reward" in each]
    return {"times": times, "calls": fmean(each.get("tools/call_frequency", 0) for each in steps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", type=Path, required=True, help="banking77 as CSV: text, category")
    parser.add_argument("--system", action="store_true", help="list its labels in a long system prompt")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[4, 8], help="TRL's fastest counts")
    arguments = parser.parse_args()
    rows = random.Random(0).sample(short_rows(arguments.short, list_labels=arguments.system), arguments.steps * PROMPTS)
    machine = measure(fastest_precision)
    with tempfile.TemporaryDirectory() as folder:
        data = write_rows([{"prompt": row["prompt"]} for row in rows], Path(folder, "prompts.jsonl"))
        job = {"data": str(data), "precision": machine["precision"]}
        sides = {f"TRL {size}": partial(trl_grpo, **job, micro_batch=size) for size in arguments.micro_batch}
        results = measure_in_turns({"Luthier": partial(luthier_grpo, **job)} | sides, on_cpu=machine["on_cpu"])
    print_sides(results, job["precision"])


if __name__ == "__main__":
    main()
