"""Finding the device, timing its matrix products to choose the precision and the library, and its memory."""

import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from timeit import timeit
from typing import Any

import psutil
import torch
from torch import Tensor

from luthier.errors import InputError, first_line
from luthier.recipe.schema import Runtime
from luthier.storage import remembered

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@cache
def _require_working(device: torch.device) -> None:
    """The driver lists a GPU also when this build of torch cannot start it, or has no kernels for it."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        cause = f"torch {torch.__version__} cannot run anything on {device} ({first_line(error)})."
        fix = "An older GPU or driver needs torch's build for CUDA 12.6 (cu126). To use the CPU, set it to cpu."
        raise InputError("runtime.device", cause, fix, key="runtime.device") from None


def find_device(name: str) -> torch.device:
    name = os.environ.get("LUTHIER_DEVICE", name) if name == "auto" else name
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    device = torch.device(("cuda" if gpus else "mps" if has_mps else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
    if (device.type == "cuda" and device.index >= gpus) or (device.type == "mps" and not has_mps):
        cause = f"this machine has no {device} that torch can use."
        raise InputError("runtime.device", cause, "Set it to auto or cpu.", key="runtime.device")
    if device.type == "cuda":
        _require_working(device)
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()


def machine_key(device: torch.device) -> list[Any]:
    """What a timing or a probe depends on. Virtual machines hide much behind one processor name."""
    capabilities = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability()
    limits = [os.environ.get(name) for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")]
    return [device.type, device_name(device), torch.__version__, str(capabilities), limits]


def product(inputs: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    """`inputs @ weight.T`. Torch sends fp32 to MKL, which runs at half speed on some processors."""
    if onednn and inputs.dtype == torch.float32 and len(inputs):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return inputs @ weight.T


NARROWEST_TIMED = 256
"""Narrower models are bound by overhead, not by products, and simply get fp32."""
WIDEST_TIMED = 1024
CLEAR_WIN = 1.25


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def product_flops(width: int, tokens: int = 512) -> int:
    return 12 * tokens * width**2


def torchs_products(
    device: torch.device, width: int, dtype: torch.dtype, onednn: bool = False, tokens: int = 512
) -> Callable[[], None]:
    """A layer's forward and backward product, to be timed."""
    inputs, weight = (torch.full((rows, width), 0.01, dtype=dtype, device=device) for rows in (tokens, 3 * width))

    def both_ways() -> None:
        product(product(inputs, weight, onednn), weight.T, onednn)
        synchronize(device)

    return both_ways


def best_rate(work: Callable[[], None], flops: int) -> float:
    """FLOP/s, in the best of a few tries."""
    fastest, deadline = float("inf"), time.perf_counter() + 0.5
    for attempt in range(12):
        fastest = min(fastest, timeit(work, number=1))
        if attempt and time.perf_counter() > deadline:
            break
    return flops / fastest


def product_rate(
    device: torch.device, width: int, dtype: torch.dtype, onednn: bool = False, tokens: int = 512
) -> float:
    return best_rate(torchs_products(device, width, dtype, onednn, tokens), product_flops(width, tokens))


def _measure(device: torch.device, width: int) -> dict[str, float]:
    rates = {"default": product_rate(device, width, torch.float32), "bf16": 0.0, "onednn": 0.0}
    with suppress(RuntimeError, TypeError):
        # Emulated bf16 can be a hundred times slower, which a small product shows soon enough.
        small_rate = product_rate(device, NARROWEST_TIMED, torch.bfloat16, tokens=64)
        if small_rate > rates["default"] / 50 or device.type != "cpu":
            rates["bf16"] = product_rate(device, width, torch.bfloat16)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        with suppress(RuntimeError, AttributeError):
            rates["onednn"] = product_rate(device, width, torch.float32, onednn=True)
    return rates


def fastest_products(device: torch.device, width: int) -> tuple[str, str]:
    """The precision to use, and the library for fp32. A choice must win clearly to replace the default."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]  # A T4 or V100 has tensor cores, but only for fp16.
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32", "default"
    if width < NARROWEST_TIMED:
        return "fp32", "default"
    width = min(width, WIDEST_TIMED)
    rates = remembered("timings", [machine_key(device), width], lambda: _measure(device, width))
    matmul = "onednn" if rates["onednn"] > CLEAR_WIN * rates["default"] else "default"
    return "bf16" if rates["bf16"] > CLEAR_WIN * rates[matmul] else "fp32", matmul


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
        return int(torch.cuda.memory_allocated(device))  # What torch only keeps in reserve, it hands out again.
    return int(torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss)


def memory_taken(device: torch.device) -> int:
    """What a run's steps have needed. A GPU frees their activations at once, so there it is the peak."""
    return int(torch.cuda.max_memory_reserved(device)) if device.type == "cuda" else memory_in_use(device)


def seed_generators(device: torch.device, seed: int) -> None:
    """For each device that is not in use, `torch.manual_seed` formats a traceback, which takes milliseconds."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        (torch.cuda.manual_seed_all if device.type == "cuda" else torch.mps.manual_seed)(seed)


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
