"""All that a GPU should be put through, with no network: the tests, then the training benchmark on a random model.

Options that it does not know go to `benchmarks.training`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.random_models import SHAPES, write_random_model
from benchmarks.workloads import add_data_arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--size", choices=SHAPES, default="1b")
    parser.add_argument("--no-tests", action="store_true")
    arguments, others = parser.parse_known_args()
    if not (arguments.maths and arguments.short):
        parser.error("it needs --maths and --short")
    failed = (
        0 if arguments.no_tests else subprocess.call([sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-n", "4"])
    )
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), arguments.size, [arguments.maths, arguments.short])
        options = ["--model", folder, "--maths", arguments.maths, "--short", arguments.short, *others]
        sys.exit(subprocess.call([sys.executable, "-m", "benchmarks.training", *options]) or failed)


if __name__ == "__main__":
    main()
