"""Seconds per step and peak memory of Luthier beside tuned TRL; on a GPU also beside plain PEFT, and any Unsloth."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import peers
from benchmarks.measuring import measure, print_table, seconds_per_step
from benchmarks.turns import measure_in_turns
from benchmarks.workloads import WORKLOADS, add_data_arguments, write_rows
from luthier.hardware.devices import device_name, find_device
from luthier.model.runtime import matmul_rate
from luthier.recipe.resolved import ResolvedRuntime

PEERS = {"PEFT": peers.peft_steps, "TRL": peers.trl_steps, "Unsloth": peers.unsloth_steps}


def compare(name: str, arguments: argparse.Namespace, folder: Path, on_cpu: bool) -> Iterator[list[str]]:
    """A line for each peer."""
    workload = WORKLOADS[name]
    data = write_rows(workload.rows(arguments, arguments.steps or (3 if on_cpu else 20)), folder / f"{name}.jsonl")
    epochs = 1 if on_cpu else 2  # On a GPU, first calls cost more than steps, so one epoch warms up.
    job = {"data": str(data), "model": arguments.model or workload.model, "method": workload.method}
    job |= {"batch_size": workload.batch_size, "epochs": epochs}
    arithmetic = measure(peers.arithmetic, **job, set=arguments.set)
    runtime = ResolvedRuntime(**arithmetic["runtime"])
    sizes = arguments.micro_batch or (workload.cpu_micro_batches if on_cpu else [workload.batch_size])
    settings = [f"runtime.precision={runtime.floats}", *arguments.set]  # The peers have no int8.
    names = arguments.peers or (["TRL"] if on_cpu else [each for each in PEERS if find_spec(each.lower())])
    sides = {"Luthier": partial(peers.luthier_steps, **job, set=settings)} | {
        f"{peer} {size}": partial(PEERS[peer], **job, precision=runtime.floats, micro_batch=size)
        for peer in names
        for size in sizes
    }
    rates: list[float] = []

    def time_plain_products() -> None:
        rates.append(matmul_rate(runtime.replace(precision=runtime.floats), arithmetic["width"], arithmetic["tokens"]))

    results = measure_in_turns(sides, on_cpu=on_cpu, between_rounds=time_plain_products)
    ours, rate = results["Luthier"], fmean(rates)
    for peer in names:
        theirs = min((results[f"{peer} {size}"] for size in sizes), key=partial(seconds_per_step, epochs=epochs))
        our_time, their_time = seconds_per_step(ours, epochs), seconds_per_step(theirs, epochs)
        yield [
            name,
            f"{peer}, {runtime.floats}, micro-batch {theirs['micro_batch']}",
            f"{their_time:.3g} / {our_time:.3g}",
            f"{their_time / our_time:.2f}x",
            f"{arithmetic['flops'] / our_time / rate:.0%} of {rate / 1e9:,.0f}",
            f"{theirs['peak_bytes'] / 1e9:.2f} / {ours['peak_bytes'] / 1e9:.2f}",
            f"{ours['plan']['memory_estimate_bytes'] / 1e9:.2f}",
            f"{theirs['times'][0]:.1f} / {ours['times'][0]:.1f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["maths", "short", "system"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="default: TRL on a CPU, otherwise all installed")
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
