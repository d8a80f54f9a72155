"""Seconds and peak memory to answer a file's rows: Luthier beside Transformers and llama.cpp's server."""

import argparse
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import luthier
from benchmarks import decoders
from benchmarks.measuring import Figures, measure, print_table
from benchmarks.workloads import WORKLOADS, add_data_arguments, write_rows
from luthier.hardware.devices import device_name, fastest_products, find_device

CLIENTS, SMALL_WIDTH = 16, 576
PEERS = ("generate", "generate_batch", "llama.cpp", "serve")


class Answering(NamedTuple):
    steps: int
    """Of training: enough for answers of the task's form and length."""
    new_tokens: int
    batch_sizes: tuple[int, ...]
    trial_rows: int
    """On which a peer's batch sizes are tried. The fastest then answers all."""


ANSWERING = {
    "system": Answering(20, 32, (2, 4, 8, 16), 32),
    "short": Answering(20, 32, (16, 32, 64, 128), 128),
    "maths": Answering(20, 256, (16, 32, 64), 64),
}


def prepare(name: str, arguments: argparse.Namespace) -> Path:
    """Train the workload's adapter and export it, unless that is done. The rows to answer are not trained on."""
    workload, folder, steps = WORKLOADS[name], arguments.keep / name, ANSWERING[name].steps
    rows, trained = workload.rows(arguments, 10**6), steps * workload.batch_size
    folder.mkdir(parents=True, exist_ok=True)
    prompts = [row["prompt"] for row in rows[trained:][: arguments.rows]]
    (folder / "prompts.json").write_text(json.dumps(prompts))
    (folder / "trial.json").write_text(json.dumps(prompts[: ANSWERING[name].trial_rows]))
    if not (folder / "run").exists():
        data = write_rows(rows[:trained], folder / "rows.jsonl")
        luthier.train(
            data, model=workload.model, out=folder / "run", batch_size=workload.batch_size, steps=steps, eval_rows=0
        )
        luthier.export(folder / "run", "merged", folder / "merged", dtype="fp32")
        luthier.export(folder / "run", "gguf", folder / "F32.gguf", quant="F32")
    return folder


def _best(function: Callable[..., Figures], sizes: Sequence[int], **job: Any) -> Figures:
    def trial_seconds(size: int) -> float:
        trial = str(Path(job["prompts"]).with_name("trial.json"))
        return float(measure(function, batch_size=size, **job | {"prompts": trial})["seconds"])

    size = min(sizes, key=trial_seconds) if len(sizes) > 1 else sizes[0]
    return measure(function, batch_size=size, **job) | {"batch_size": size}


def _peer_figures(
    name: str, folder: Path, job: dict[str, Any], arguments: argparse.Namespace
) -> Iterator[tuple[str, Figures]]:
    sizes, plain = arguments.batch_size or ANSWERING[name].batch_sizes, job | {"merged": str(folder / "merged")}
    if "generate" in arguments.peers:
        figures = _best(decoders.generate_answers, sizes, **plain)
        yield f"`generate`, batch {figures['batch_size']}", figures
    if "generate_batch" in arguments.peers:
        figures = _best(decoders.generate_batch_answers, arguments.batch_size or (16, 64), **plain)
        yield f"`generate_batch`, batch {figures['batch_size']}", figures
    if "llama.cpp" in arguments.peers and shutil.which("llama-server"):
        # In 32 bits whatever the others use: conda-forge's build is several times slower in 16.
        served = {"gguf": str(folder / "F32.gguf"), "threads": torch.get_num_threads()}
        served |= {key: job[key] for key in ("prompts", "new_tokens")}
        figures = _best(decoders.llama_cpp_answers, arguments.batch_size or (4, 16), **served)
        yield f"llama.cpp, fp32, {figures['batch_size']} slots", figures


def _line(name: str, peer: str, theirs: Figures, ours: Figures) -> list[str]:
    same = sum(first == second for first, second in zip(theirs["answers"], ours["answers"], strict=True))
    return [
        name,
        peer,
        f"{theirs['seconds']:.3g} / {ours['seconds']:.3g}",
        f"{theirs['seconds'] / ours['seconds']:.2f}x",
        f"{theirs['peak_bytes'] / 1e9:.2f} / {ours['peak_bytes'] / 1e9:.2f}",
        f"{same} of {len(ours['answers'])}",
    ]


def compare(name: str, arguments: argparse.Namespace) -> Iterator[list[str]]:
    folder = prepare(name, arguments)
    job = {"prompts": str(folder / "prompts.json"), "precision": arguments.precision}
    job |= {"new_tokens": ANSWERING[name].new_tokens}
    ours = measure(decoders.luthier_answers, run=str(folder / "run"), **job)
    for peer, theirs in _peer_figures(name, folder, job, arguments):
        yield _line(name, peer, theirs, ours)
    if "serve" in arguments.peers and name != "maths":
        alone, together = (
            measure(decoders.served_answers, run=str(folder / "run"), clients=n, **job) for n in (1, CLIENTS)
        )
        yield _line(f"{name}, {CLIENTS} clients", "`serve`, one client", alone, together)


def main() -> None:
    parser, device = argparse.ArgumentParser(description=__doc__), find_device("auto")
    add_data_arguments(parser)
    parser.add_argument("--keep", type=Path, required=True, metavar="DIR", help="a folder for the trained models")
    parser.add_argument("--workloads", nargs="+", choices=ANSWERING, default=list(ANSWERING))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--batch-size", type=int, nargs="+", help="sizes at which to try peers; the fastest counts")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default=fastest_products(device, SMALL_WIDTH)[0])
    arguments = parser.parse_args()
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}, {arguments.precision}")
    print("Pairs of figures are the peer's, then Luthier's.\n", flush=True)
    lines = (line for name in arguments.workloads for line in compare(name, arguments))
    print_table(["Workload", "Peer", "Seconds", "Speed", "Peak GB", "Same answers"], lines)


if __name__ == "__main__":
    main()
