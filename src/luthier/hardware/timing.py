"""Timing matrix products, to choose the precision and the library that are fastest on this machine."""

import time
from contextlib import suppress

import torch
from torch import Tensor

from luthier.hardware.devices import machine_key
from luthier.storage import remembered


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
