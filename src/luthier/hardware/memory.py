"""How much memory a device has and uses."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from luthier.errors import InputError
from luthier.recipe.schema import Runtime

CGROUP = Path("/sys/fs/cgroup")
MPS_CACHE_SHARE = 0.5
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "Invalid buffer size")
"""The last is MPS's, for one tensor that is too large."""


def _container_limits() -> Iterator[int]:
    groups = [""]
    with suppress(OSError):
        groups += [line.rpartition(":")[2].strip("/") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for group in {parent for each in groups for parent in (Path(each), *Path(each).parents)}:
        for path in (CGROUP / group / "memory.max", CGROUP / "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                yield int(path.read_text())


def _allowed_by_max_memory(runtime: Runtime, device: torch.device) -> int:
    """Only what is on the devices that compute counts: weights that are offloaded cannot be trained through."""
    from accelerate.utils import convert_file_size_to_int

    limits = runtime.max_memory or {}
    places = [place for place in limits if (str(place).isdigit() if device.type == "cuda" else place == device.type)]
    try:
        return sum(int(convert_file_size_to_int(limits[place])) for place in places)
    except ValueError:
        cause = f"has a size that cannot be read: {limits}."
        raise InputError("runtime.max_memory", cause, "Write it as 20GiB.", key="runtime.max_memory") from None


def memory_limit(runtime: Runtime, device: torch.device, processes: int = 1) -> float:
    """The memory to plan for. It follows the machine's size, not what is free, so that choices repeat."""
    if runtime.memory_gb:
        return runtime.memory_gb * 1e9
    if allowed := _allowed_by_max_memory(runtime, device):
        return allowed
    if device.type == "cuda":
        gpus = range(torch.cuda.device_count()) if runtime.device_map else [device.index]
        return 0.92 * sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    if device.type == "mps":
        return float(torch.mps.recommended_max_memory())
    return 0.9 * min([psutil.virtual_memory().total, *_container_limits()]) / processes


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.max_memory_reserved(device))  # What is allocated leaves out a graph's activations.
    return int(torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss)


def empty_cache(device: torch.device) -> None:
    """Give back the blocks that torch keeps for reuse."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def trim_cache(device: torch.device) -> None:
    """Apple's allocator keeps a block for every size that it has seen, in the memory that the system uses too."""
    if device.type == "mps" and memory_in_use(device) > MPS_CACHE_SHARE * torch.mps.recommended_max_memory():
        empty_cache(device)


def is_out_of_memory(error: BaseException) -> bool:
    worded_so = isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
    return worded_so or isinstance(error, torch.OutOfMemoryError | MemoryError)
