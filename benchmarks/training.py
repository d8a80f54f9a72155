"""Seconds per step and peak memory of Luthier beside tuned TRL and, on a GPU where it is installed, Unsloth."""

import argparse
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.measuring import Figures, measure, print_table
from benchmarks.workloads import WORKLOADS, add_data_arguments, write_rows
from luthier.kernels.hardware import device_name, find_device


def seconds_per_step(figures: Figures, epochs: int) -> float:
    """The mean over the last epoch, in which every peer sees exactly the same rows."""
    times = figures["times"]
    steps = (len(times) - 1) // epochs
    return float(times[-1] - times[-1 - steps]) / steps


def compare(name: str, arguments: argparse.Namespace, folder: Path, on_cpu: bool) -> Iterator[list[str]]:
    """A line for each peer."""
    workload = WORKLOADS[name]
    data = write_rows(workload.rows(arguments, arguments.steps or (3 if on_cpu else 20)), folder / f"{name}.jsonl")
    epochs = 1 if on_cpu else 2  # On a GPU, first calls cost more than steps, so one epoch warms up.
    job = {"data": str(data), "model": arguments.model or workload.model, "method": workload.method}
    job |= {"batch_size": workload.batch_size, "epochs": epochs}
    arithmetic, ours = measure(peers.arithmetic, **job), measure(peers.luthier_steps, **job, set=arguments.set)
    sizes = arguments.micro_batch or (workload.cpu_micro_batches if on_cpu else [workload.batch_size])
    others = {"TRL": peers.trl_steps} | (
        {"Unsloth": peers.unsloth_steps} if not on_cpu and find_spec("unsloth") else {}
    )
    for peer, steps in others.items():
        tries = [measure(steps, **job, precision=ours["precision"], micro_batch=size) for size in sizes]
        theirs = min(tries, key=lambda figures: seconds_per_step(figures, epochs))
        our_time, their_time = seconds_per_step(ours, epochs), seconds_per_step(theirs, epochs)
        our_start, their_start = (figures["times"][0] - figures["started"] for figures in (ours, theirs))
        yield [
            name,
            f"{peer}, {ours['precision']}, micro-batch {theirs['micro_batch']}",
            f"{their_time:.3g} / {our_time:.3g}",
            f"{their_time / our_time:.2f}x",
            f"{arithmetic['flops'] / our_time / arithmetic['rate']:.0%} of {arithmetic['rate'] / 1e9:,.0f}",
            f"{theirs['peak_bytes'] / 1e9:.2f} / {ours['peak_bytes'] / 1e9:.2f}",
            f"{ours['plan']['memory_estimate_bytes'] / 1e9:.2f}",
            f"{their_start:.1f} / {our_start:.1f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["maths", "short", "system"])
    parser.add_argument("--steps", type=int, help="steps per workload (default: 3 on a CPU, otherwise 20)")
    parser.add_argument("--micro-batch", type=int, nargs="+", help="sizes at which to try peers; the fastest counts")
    parser.add_argument("--model", help="a model in place of each workload's own")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a recipe key for Luthier")
    arguments = parser.parse_args()
    device = find_device("auto")
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print("Pairs of figures are the peer's, then Luthier's.\n", flush=True)
    header = ["Workload", "Peer", "s/step", "Speed", "Useful GFLOP/s", "Peak GB", "Estimated GB", "Start-up s"]
    with tempfile.TemporaryDirectory() as folder:
        lines = (compare(name, arguments, Path(folder), device.type == "cpu") for name in arguments.workloads)
        print_table(header, chain.from_iterable(lines))


if __name__ == "__main__":
    main()
