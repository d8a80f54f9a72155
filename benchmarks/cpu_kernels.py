"""A CPU step beside that of an earlier commit of Luthier, with and without int8, and where the step's time goes."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import peers
from benchmarks.measuring import Figures, install_commit, measure, print_table, seconds_per_step
from benchmarks.turns import measure_in_turns
from benchmarks.workloads import WORKLOADS, add_data_arguments, write_rows
from luthier.hardware.devices import device_name
from luthier.kernels.cpu.library import build_name, kernels
from luthier.quiet import quiet_libraries

ROOT, RELEASE = Path(__file__).parents[1], "1f5a75e"
PRODUCTS, ATTENTION = ("project", "project_backward", "multiply"), ("attend", "attend_backward")


def command_steps(source: str, data: str, flags: list[str]) -> Figures:
    """`luthier train` from that source tree. The clock starts after the first step, which warms both sides up."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "luthier", "train", data, "--out", f"{folder}/run", *flags]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": source}, check=True)
        events = list(map(json.loads, Path(folder, "run", "events.jsonl").read_text().splitlines()))
    return {
        "times": [event["time"] for event in events if event["event"] == "step"],
        "plan": next(event for event in events if event["event"] == "plan"),
        "peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
    }


def shares(**job: Any) -> Figures:
    """The seconds of all steps but the first, and those that they spend in each kernel."""
    spent, steps = Counter[str](), list[Counter[str]]()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), function(*arguments)
            spent[name] += time.perf_counter() - start
            if name == "step":
                steps.append(spent.copy())
            return result

        return call

    timers = {name: timed(name, getattr(kernels(), name)) for name in (*PRODUCTS, *ATTENTION)}
    with quiet_libraries(), patch.multiple(kernels(), **timers):  # It imports them as the command does.
        from luthier.training.language_learner import LanguageLearner

        with patch.object(LanguageLearner, "learn", timed("step", LanguageLearner.learn)):
            peers.luthier_steps(**job)
    return dict(steps[-1] - steps[0])


def compare(name: str, arguments: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    workload = WORKLOADS[name]
    size, model = min(workload.batch_size, arguments.batch_size), arguments.model or workload.model
    steps = arguments.steps or (24 if name == "short" else 5)
    data = str(write_rows(workload.rows(arguments, steps)[: steps * size], folder / f"{name}.jsonl"))
    job = {"data": data, "model": model, "method": workload.method, "batch_size": size, "epochs": 1}
    flags = f"--method {workload.method} --batch-size {size} --epochs 1 --eval-rows 0 --max-length {peers.MAX_LENGTH}"
    side = partial(command_steps, data=data, flags=[*flags.split(), "--model", model, "--lr", str(peers.LEARNING_RATE)])
    runtime = measure(peers.arithmetic, **job)["runtime"]
    floats = runtime["beside_int8"] if runtime["precision"] == "int8" else runtime["precision"]
    sides = {
        "earlier": partial(side, source=str(folder / "earlier")),
        "default": partial(side, source=str(ROOT / "src")),
        "floats": partial(side, source=str(ROOT / "src"), flags=[*side.keywords["flags"], "--precision", floats]),
    }
    results = measure_in_turns(sides)
    earlier, spent = results.pop("earlier"), measure(shares, **job, precision=floats)
    in_products, in_attention = (
        sum(spent.get(each, 0) for each in names) / spent["step"] for names in (PRODUCTS, ATTENTION)
    )
    for kind, ours in results.items():
        before, now = seconds_per_step(earlier, 1), seconds_per_step(ours, 1)
        yield [
            name,
            f"{earlier['plan']['precision']} / {ours['plan']['precision']}",
            f"{before:.3g} / {now:.3g}",
            f"{before / now:.2f}x",
            f"{earlier['peak_bytes'] / 1e9:.2f} / {ours['peak_bytes'] / 1e9:.2f}",
            f"{ours['plan']['memory_estimate_bytes'] / 1e9:.2f}",
            f"{in_products:.0%}, {in_attention:.0%}" if kind == "floats" else "",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT", help="default: release 0.2")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["maths", "short"])
    parser.add_argument("--steps", type=int, help="steps per workload, of which the first is not timed")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--model", help="a model in place of each workload's own")
    arguments = parser.parse_args()
    print(f"{device_name(torch.device('cpu'))}, {torch.get_num_threads()} threads, kernels for {build_name()}")
    print(f"Pairs of figures are those of {arguments.against}, then this tree's.\n", flush=True)
    header = ["Workload", "Precision", "s/step", "Speed", "Peak GB", "Estimated GB", "In layers' products, attention"]
    with tempfile.TemporaryDirectory() as folder:
        install_commit(arguments.against, Path(folder, "earlier"))
        print_table(header, (line for name in arguments.workloads for line in compare(name, arguments, Path(folder))))


if __name__ == "__main__":
    main()
