"""Finding the device, and timing its matrix products to choose the precision and the library."""

import os
import platform
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from luthier.errors import InputError
from luthier.storage import remembered

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def find_device(name: str) -> torch.device:
    name = os.environ.get("LUTHIER_DEVICE", name) if name == "auto" else name
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    device = torch.device(("cuda" if gpus else "mps" if has_mps else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
    if (device.type == "cuda" and device.index >= gpus) or (device.type == "mps" and not has_mps):
        cause = f"this machine has no {device} that torch can use."
        raise InputError("runtime.device", cause, "Set it to auto or cpu.", key="runtime.device")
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
    capabilities = getattr(torch.cpu, "get_capabilities", torch.backends.cpu.get_cpu_capability)()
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


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def product_rate(
    device: torch.device, width: int, dtype: torch.dtype, onednn: bool = False, tokens: int = 512
) -> float:
    """FLOP/s of a layer's forward and backward product: the best of a few tries."""
    inputs, weight = (torch.full((rows, width), 0.01, dtype=dtype, device=device) for rows in (tokens, 3 * width))
    fastest, deadline = float("inf"), time.perf_counter() + 0.5
    for attempt in range(12):
        start = time.perf_counter()
        product(product(inputs, weight, onednn), weight.T, onednn)
        synchronize(device)
        fastest = min(fastest, time.perf_counter() - start)
        if attempt and time.perf_counter() > deadline:
            break
    return 4 * tokens * weight.numel() / fastest


def _measure(device: torch.device, width: int) -> dict[str, float]:
    rates = {"default": product_rate(device, width, torch.float32), "bf16": 0.0, "onednn": 0.0}
    with suppress(RuntimeError, TypeError):
        # Emulated bf16 can be a hundred times slower, which a small product shows soon enough.
        if (
            product_rate(device, NARROWEST_TIMED, torch.bfloat16, tokens=64) > rates["default"] / 50
            or device.type != "cpu"
        ):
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
    matmul = "onednn" if rates["onednn"] > 1.25 * rates["default"] else "default"
    return "bf16" if rates["bf16"] > 1.25 * rates[matmul] else "fp32", matmul
