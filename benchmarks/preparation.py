"""CPU time and memory to read, render and tokenize a file, beside TRL."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks import peers
from benchmarks.measuring import Figures, measure, print_table
from benchmarks.workloads import SMALL, maths_rows, write_rows


def luthier_prepares(data: str) -> Figures:
    import luthier
    import luthier.training.plan  # Importing is not preparing; TRL's imports are not timed either.

    began = time.process_time()
    luthier.inspect(data, model=SMALL)
    return {"seconds": time.process_time() - began}


def trl_prepares(data: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        build = peers.trl_trainer(data, SMALL, "full", 4, 1, "fp32", 4, folder)
        began = time.process_time()
        build()
        return {"seconds": time.process_time() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--maths", type=Path, required=True, metavar="FILE", help="GSM8K as JSON Lines, repeated as needed"
    )
    parser.add_argument("--rows", type=int, default=20_000)
    arguments = parser.parse_args()
    rows = maths_rows(arguments.maths)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LUTHIER_CACHE"] = folder
        small, large = (
            str(write_rows([rows[index % len(rows)] for index in range(count)], Path(folder, f"{count}.jsonl")))
            for count in (arguments.rows, 10 * arguments.rows)
        )
        cases = [
            ("TRL", trl_prepares, small),
            ("Luthier", luthier_prepares, small),
            ("Luthier, ten times the rows", luthier_prepares, large),
            ("Luthier, ten times the rows, again", luthier_prepares, large),
        ]
        results = ((name, measure(function, data=data)) for name, function, data in cases)
        lines = ([name, f"{each['seconds']:.1f}", f"{each['peak_bytes'] / 1e6:.0f}"] for name, each in results)
        print_table([f"{arguments.rows:,} rows", "CPU seconds", "Peak MB"], lines)


if __name__ == "__main__":
    main()
