"""Epochs on pictures beside TRL's, at one resolution and precision, with the vision tower's work counted."""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import Figures, measure, print_table, use_empty_cache
from benchmarks.peers import LEARNING_RATE, RANK, clock, trl_settings
from benchmarks.preferences import fastest_precision
from benchmarks.turns import measure_in_turns
from benchmarks.workloads import Row, write_rows

MODEL, TILE, ROWS_A_STEP = "HuggingFaceTB/SmolVLM-256M-Instruct", 512, 8
LANGUAGE_LAYERS = r".*text_model.*_proj"


def labelled_rows(folder: Path, count: int) -> list[Row]:
    return [
        {
            "images": [str(path.absolute())],
            "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}],
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": path.parent.name}]}],
        }
        for path in random.Random(0).sample(sorted(folder.glob("*/*.jpg")), count)
    ]


def luthier_epochs(data: str, precision: str, epochs: int) -> Figures:
    """The clock starts before the first picture is looked at, and no features are in the cache."""
    import luthier

    with tempfile.TemporaryDirectory() as folder:
        use_empty_cache(Path(folder, "cache"))
        options = {"model": MODEL, "batch_size": ROWS_A_STEP, "epochs": epochs, "lr": LEARNING_RATE, "eval_rows": 0}
        settings = [f"model.picture_size={TILE}", f"lora.rank={RANK}"]
        run = luthier.train(data, precision=precision, out=Path(folder, "run"), set=settings, **options)
        began = next(event["time"] for event in run.events("phase") if event["name"].startswith("Looking"))
        return {"times": [began, *(step["time"] for step in run.events("step"))]}


def trl_epochs(data: str, precision: str, epochs: int, micro_batch: int) -> Figures:
    """Its tower is frozen too, so no gradient passes through it."""
    import datasets
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    from luthier.hardware.devices import DTYPES

    times: list[float] = []
    network = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=DTYPES[precision])
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False, size={"longest_edge": TILE})
    adapter = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=LANGUAGE_LAYERS)
    with tempfile.TemporaryDirectory() as folder:
        common = trl_settings(folder, precision, ROWS_A_STEP, micro_batch) | {"num_train_epochs": epochs}
        rows = datasets.Dataset.from_json(data, cache_dir=folder).cast_column("images", datasets.List(datasets.Image()))
        options = {"train_dataset": rows, "processing_class": processor, "peft_config": adapter}
        SFTTrainer(network, SFTConfig(**common, max_length=None), callbacks=[clock(times)], **options).train()
    return {"times": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="JPEG files in a subfolder for each label")
    parser.add_argument("--pictures", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[2, 8], help="TRL's fastest counts")
    arguments = parser.parse_args()
    machine = measure(fastest_precision)
    with tempfile.TemporaryDirectory() as folder:
        data = write_rows(labelled_rows(arguments.folder, arguments.pictures), Path(folder, "rows.jsonl"))
        job = {"data": str(data), "precision": machine["precision"], "epochs": arguments.epochs}
        sides = {f"TRL {size}": partial(trl_epochs, **job, micro_batch=size) for size in arguments.micro_batch}
        results = measure_in_turns({"Luthier": partial(luthier_epochs, **job)} | sides, on_cpu=machine["on_cpu"])
    seconds = {name: each["times"][-1] - each["times"][0] for name, each in results.items()}
    lines = (
        [name, f"{own:.1f}", f"{own / seconds['Luthier']:.2f}x", f"{results[name]['peak_bytes'] / 1e9:.2f}"]
        for name, own in seconds.items()
    )
    print_table([f"Side and micro-batch, {job['precision']}", "Seconds", "Time", "Peak GB"], lines)


if __name__ == "__main__":
    main()
