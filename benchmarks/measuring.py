"""Running one measurement in a process of its own, so that its peak memory and start-up time are its own."""

import importlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


def measure(function: Callable[..., Figures], **arguments: Any) -> Figures:
    module = sys.modules[function.__module__].__spec__
    assert module is not None, "run benchmarks with python -m"
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "figures.json"
        command = [sys.executable, "-m", __name__, module.name, function.__name__, json.dumps(arguments), str(result)]
        started = time.time()
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        if process.returncode:
            raise RuntimeError(f"{function.__name__} failed:\n{process.stderr[-3000:]}")
        return {"started": started, **json.loads(result.read_text())}


def peak_memory() -> int:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.max_memory_allocated())
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage would count the parent's memory from before exec.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    module_name, function_name, encoded, destination = sys.argv[1:]
    figures = getattr(importlib.import_module(module_name), function_name)(**json.loads(encoded))
    Path(destination).write_text(json.dumps({"peak_bytes": peak_memory(), **figures}))
