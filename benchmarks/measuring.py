"""Running one measurement in a process of its own, so that its peak memory and start-up time are its own."""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from luthier.hardware.heap import tuned_environment

Figures = dict[str, Any]
RESULT, OUTPUT = "figures.json", "output.txt"


def launch(function: Callable[..., Figures], arguments: Mapping[str, Any], folder: Path) -> subprocess.Popen[bytes]:
    """Its figures, output and temporary files go into `folder`, so that killing it leaves nothing elsewhere."""
    module = sys.modules[function.__module__].__spec__
    assert module is not None, "run benchmarks with python -m"
    command = [sys.executable, "-m", __name__, module.name, function.__name__, json.dumps(arguments), folder / RESULT]
    environment = {**tuned_environment(), "TMPDIR": str(folder)}  # Every side has the same allocator.
    with (folder / OUTPUT).open("wb") as output:
        return subprocess.Popen(command, stdout=output, stderr=output, env=environment)


def figures_of(process: subprocess.Popen[bytes], function: Callable[..., Figures], folder: Path) -> Figures:
    if process.wait():
        raise RuntimeError(f"{function.__name__} failed:\n{(folder / OUTPUT).read_text(errors='replace')[-3000:]}")
    return dict(json.loads((folder / RESULT).read_text()))


def measure(function: Callable[..., Figures], **arguments: Any) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        return figures_of(launch(function, arguments, Path(folder)), function, Path(folder))


def use_empty_cache(cache: Path) -> None:
    """For the rest of this process. Only what is known of the machine is kept."""
    from luthier.storage import cache_folder

    cache.mkdir()
    for name in ("probes", "timings"):
        (cache / name).symlink_to(cache_folder(name))
    os.environ["LUTHIER_CACHE"] = str(cache)


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=Path(__file__).parents[1], check=True, capture_output=True).stdout


def install_commit(commit: str, folder: Path) -> None:
    """Put that commit's Luthier into a folder for PYTHONPATH, with its kernels compiled."""
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["tar", "-x", "-C", source], input=git("archive", commit), check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, source]
        subprocess.run(pip, check=True, capture_output=True)


def seconds_per_step(figures: Figures, epochs: int) -> float:
    """The mean over the last epoch, in which every peer sees exactly the same rows."""
    times = figures["times"]
    steps = (len(times) - 1) // epochs
    return float(times[-1] - times[-1 - steps]) / steps


def peak_resident(pid: int) -> int:
    """0 where the system does not tell."""
    status = Path(f"/proc/{pid}/status")
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0]) if status.exists() else 0


def peak_memory() -> int:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.max_memory_reserved())
    # On Linux, getrusage would count the parent's memory from before exec.
    return peak_resident(os.getpid()) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    module_name, function_name, encoded, destination = sys.argv[1:]
    figures = getattr(importlib.import_module(module_name), function_name)(**json.loads(encoded))
    Path(destination).write_text(json.dumps({"peak_bytes": peak_memory(), **figures}))
