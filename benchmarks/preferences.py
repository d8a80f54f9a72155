"""DPO beside TRL's: seconds a step with the reference counted, and peak memory."""

import argparse
import json
import random
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import Figures, measure, print_table, seconds_per_step, use_empty_cache
from benchmarks.peers import LEARNING_RATE, MAX_LENGTH, RANK, clock, plain_model, trl_settings
from benchmarks.turns import measure_in_turns
from benchmarks.workloads import SMALL, Row, short_rows, write_rows

PAIRS_A_STEP = 8


def pair_rows(path: Path, system: list[Row], count: int | None = None) -> list[Row]:
    records = [each for each in map(json.loads, path.read_text(encoding="utf-8").splitlines()) if _is_pair(each)]
    return [
        {
            "prompt": [*system, {"role": "user", "content": f"{each['instruction']}\n\n{each['input']}".strip()}],
            **{side: [{"role": "assistant", "content": each[side]}] for side in ("chosen", "rejected")},
        }
        for each in random.Random(0).sample(records, count or len(records))
    ]


def _is_pair(record: Row) -> bool:
    sides = record["chosen"], record["rejected"]
    return all(isinstance(each, str) and each.strip() for each in sides) and sides[0] != sides[1]


def luthier_dpo(data: str, precision: str) -> Figures:
    """The clock starts before the reference is scored, and nothing is in its cache."""
    import luthier

    with tempfile.TemporaryDirectory() as folder:
        use_empty_cache(Path(folder, "cache"))
        options = {"model": SMALL, "batch_size": PAIRS_A_STEP, "epochs": 1, "lr": LEARNING_RATE, "eval_rows": 0}
        run = luthier.train(data, objective="dpo", precision=precision, out=Path(folder, "run"), **options)
        began = next(event["time"] for event in run.events("phase") if event["name"].startswith("Scoring"))
        return {"times": [began, *(step["time"] for step in run.events("step"))]}


def trl_dpo(data: str, precision: str, micro_batch: int, out: str | None = None) -> Figures:
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    from luthier.hardware.devices import DTYPES

    times: list[float] = []
    network, adapter = plain_model(SMALL, "lora", DTYPES[precision])
    with tempfile.TemporaryDirectory() as folder:
        settings = DPOConfig(**trl_settings(folder, precision, PAIRS_A_STEP, micro_batch), max_length=MAX_LENGTH)
        rows, tokenizer = datasets.Dataset.from_json(data, cache_dir=folder), AutoTokenizer.from_pretrained(SMALL)
        options = {"train_dataset": rows, "processing_class": tokenizer, "peft_config": adapter}
        trainer = DPOTrainer(network, args=settings, callbacks=[clock(times)], **options)
        trainer.train()
        if out:
            trainer.save_model(out)
    return {"times": times, "micro_batch": micro_batch}


def fastest_precision() -> Figures:
    from luthier.hardware.devices import fastest_products, find_device

    device = find_device("auto")
    return {"precision": fastest_products(device, 576)[0], "on_cpu": device.type == "cpu"}


def print_sides(results: dict[str, Figures], precision: str) -> None:
    ours = seconds_per_step(results["Luthier"], 1)
    lines = (
        [name, f"{(own := seconds_per_step(each, 1)):.3g}", f"{own / ours:.2f}x", f"{each['peak_bytes'] / 1e9:.2f}"]
        for name, each in results.items()
    )
    print_table([f"Side and micro-batch, {precision}, rank {RANK}", "s/step", "Time", "Peak GB"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, required=True, help="PandaLM's: instruction, input, chosen, rejected")
    parser.add_argument("--short", type=Path, help="banking77 as CSV, whose labels make a long system prompt")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[1, 2], help="TRL's fastest counts")
    arguments = parser.parse_args()
    system = short_rows(arguments.short, list_labels=True)[0]["prompt"][:1] if arguments.short else []
    machine = measure(fastest_precision)
    with tempfile.TemporaryDirectory() as folder:
        rows = pair_rows(arguments.pairs, system, arguments.steps * PAIRS_A_STEP)
        job = {"data": str(write_rows(rows, Path(folder, "pairs.jsonl"))), "precision": machine["precision"]}
        sides = {f"TRL {size}": partial(trl_dpo, **job, micro_batch=size) for size in arguments.micro_batch}
        results = measure_in_turns({"Luthier": partial(luthier_dpo, **job)} | sides, on_cpu=machine["on_cpu"])
    print_sides(results, job["precision"])


if __name__ == "__main__":
    main()
