"""One process against two, with one thread each: speed, and each rank's memory beside its estimate."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.measuring import print_table, seconds_per_step
from benchmarks.turns import measure_in_turns
from benchmarks.workloads import WORKLOADS, add_data_arguments, write_rows
from luthier.hardware.devices import find_device

SETUPS = {"one process": {}, "two ranks": {"devices": 2}, "two ranks, sharded": {"devices": 2, "shard": True}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--workload", choices=WORKLOADS, default="maths")
    parser.add_argument("--method", choices=("lora", "full"), default="lora")
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    workload, lines, times = WORKLOADS[arguments.workload], [], []
    with tempfile.TemporaryDirectory() as folder:
        data = write_rows(workload.rows(arguments, arguments.steps), Path(folder, "rows.jsonl"))
        job = {
            "data": str(data),
            "model": workload.model,
            "method": arguments.method,
            "batch_size": workload.batch_size,
        }
        sides = {name: partial(peers.luthier_steps, **job, epochs=1, **options) for name, options in SETUPS.items()}
        results = measure_in_turns(sides, on_cpu=find_device("auto").type == "cpu")
    for name, figures in results.items():
        times.append(seconds_per_step(figures, 1))
        memory = max(step["memory_bytes"] for step in figures["steps"]), figures["plan"]["memory_estimate_bytes"]
        lines.append(
            [name, f"{times[-1]:.3g}", f"{times[0] / times[-1]:.2f}x", *(f"{each / 1e9:.2f}" for each in memory)]
        )
    print_table([arguments.method, "s/step", "Speed", "GB per rank", "Estimated GB"], lines)


if __name__ == "__main__":
    main()
