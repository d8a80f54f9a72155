"""All that a GPU should be put through, in under eight minutes and with no network.

First the GPU tests and `luthier doctor`, side by side. Then training and decoding of a model with random weights,
beside plain Transformers with PEFT. A part that fails or runs out of time is named, and the others still run.
Without --maths and --short, rows of their lengths are made up. `--size tiny` rehearses it all on a CPU.
"""

import argparse
import csv
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import decoders
from benchmarks.measuring import measure, print_table
from benchmarks.random_models import SHAPES, write_random_adapter, write_random_model
from benchmarks.workloads import add_data_arguments, maths_rows, write_rows

SECONDS = {"tests": 150, "doctor": 150, "training": 200, "decoding": 100}
"""The most that each part may take. The first two run while the model is written."""
REHEARSAL = {"steps": 1, "rows": 8, "new_tokens": 8}
FULL = {"steps": 10, "rows": 256, "new_tokens": 128}


def write_made_up_rows(folder: Path) -> tuple[Path, Path]:
    """About as long as those of GSM8K and banking77. With random weights, only their lengths matter."""
    choose = random.Random(0)
    words = ["".join(choose.choices("aeioulnrstmk", k=choose.randint(3, 7))) for _ in range(2000)]

    def text(mean_words: int) -> str:
        return " ".join(choose.choices(words, k=round(mean_words * choose.lognormvariate(-0.08, 0.4))))

    maths = write_rows([{"question": text(60), "answer": text(105)} for _ in range(1000)], folder / "maths.jsonl")
    labels = ["_".join(choose.choices(words, k=3)) for _ in range(77)]
    with (folder / "short.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *((text(13), label) for label in labels * 13)])
    return maths, folder / "short.csv"


def compare_decoding(adapter: str, maths: str, rows: str, new_tokens: str) -> None:
    from luthier.hardware.devices import fastest_products, find_device

    prompts = Path(adapter).with_name("prompts.json")
    prompts.write_text(json.dumps([row["prompt"] for row in maths_rows(Path(maths))[: int(rows)]]))
    precision, _ = fastest_products(find_device("auto"), SHAPES["1b"]["hidden_size"])
    job = {"prompts": str(prompts), "precision": precision, "new_tokens": int(new_tokens)}
    ours = measure(decoders.luthier_answers, run=adapter, **job)
    theirs = measure(decoders.generate_answers, merged=adapter, batch_size=int(rows), **job)
    line = [
        f"{rows} rows of {new_tokens} tokens",
        f"PEFT, {precision}, one batch",
        f"{theirs['seconds']:.3g} / {ours['seconds']:.3g}",
        f"{theirs['seconds'] / ours['seconds']:.2f}x",
        f"{theirs['peak_bytes'] / 1e9:.2f} / {ours['peak_bytes'] / 1e9:.2f}",
    ]
    print_table(["Workload", "Peer", "Seconds", "Speed", "Peak GB"], [line])


class Part(NamedTuple):
    name: str
    process: subprocess.Popen[bytes]
    output: Path
    began: float

    @classmethod
    def start(cls, name: str, folder: Path, *arguments: object) -> "Part":
        with (output := folder / f"{name}.txt").open("wb") as file:
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        return cls(name, process, output, time.monotonic())

    def finish(self) -> bool:
        """Print what it wrote, and return whether it passed."""
        try:
            outcome = "failed" if self.process.wait(self.began + SECONDS[self.name] - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()
        print(f"\n## {self.name}: {outcome}, {time.monotonic() - self.began:.0f} s\n")
        print(self.output.read_text(errors="replace")[-6000:], flush=True)
        return outcome == "passed"


def run_parts(arguments: argparse.Namespace, folder: Path) -> list[bool]:
    tests = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-n", min(8, os.cpu_count() or 1)]
    checks = [Part.start("doctor", folder, "-m", "luthier", "doctor")]
    if not arguments.no_tests:
        checks.append(Part.start("tests", folder, *tests))
    try:
        maths, short = write_made_up_rows(folder)
        maths, short = arguments.maths or maths, arguments.short or short
        write_random_model(model := folder / "model", arguments.size, [maths, short])
        write_random_adapter(adapter := folder / "adapter", model)
    finally:
        passed = [each.finish() for each in checks]

    sizes = REHEARSAL if arguments.size == "tiny" else FULL
    options = ["--model", model, "--maths", maths, "--short", short, "--steps", sizes["steps"], "--peers", "PEFT"]
    options += ["--workloads", "maths", "short"]  # Starting a workload's processes takes a minute, on any device.
    passed.append(Part.start("training", folder, "-m", "benchmarks.training", *options).finish())
    program = "import sys; from benchmarks.gpu import compare_decoding; compare_decoding(*sys.argv[1:])"
    decoding = Part.start("decoding", folder, "-c", program, adapter, maths, sizes["rows"], sizes["new_tokens"])
    return [*passed, decoding.finish()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--size", choices=SHAPES, default="1b")
    parser.add_argument("--no-tests", action="store_true")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not all(run_parts(parser.parse_args(), Path(folder))))


if __name__ == "__main__":
    main()
