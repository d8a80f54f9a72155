"""How Luthier's memory grows with the length of a row, and over a long run."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import peers
from benchmarks.measuring import measure, print_table
from benchmarks.workloads import SMALL, add_data_arguments, long_rows, short_rows, write_rows

JOB = {"model": SMALL, "method": "lora", "batch_size": 1, "epochs": 1}


def by_length(maths: Path, lengths: list[int], folder: Path) -> None:
    data = str(write_rows(long_rows(maths)[:1], folder / "long.jsonl"))
    results = ((length, measure(peers.luthier_steps, data=data, max_length=length, **JOB)) for length in lengths)
    lines = (
        [f"{length:,}", *(f"{size / 1e9:.2f}" for size in (each["peak_bytes"], each["plan"]["memory_estimate_bytes"]))]
        for length, each in results
    )
    print_table(["Tokens in the row", "Peak GB", "Estimated GB"], lines)


def by_step(short: Path, steps: int, folder: Path) -> None:
    data = str(write_rows(short_rows(short)[:steps], folder / "short.jsonl"))
    sizes = [step["memory_bytes"] for step in measure(peers.luthier_steps, data=data, **JOB)["steps"]]
    ends = sorted({max(1, len(sizes) * tenths // 10) for tenths in (1, 2, 5, 8, 10)})
    print_table(["Step", "Most GB so far"], ([f"{end:,}", f"{max(sizes[:end]) / 1e9:.3f}"] for end in ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} --maths measures the first, and --short the second.")
    add_data_arguments(parser)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 3072, 4096])
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    if not (arguments.maths or arguments.short):
        parser.error("name --maths FILE, --short FILE or both")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.maths:
            by_length(arguments.maths, arguments.lengths, Path(folder))
        if arguments.short:
            by_step(arguments.short, arguments.steps, Path(folder))


if __name__ == "__main__":
    main()
