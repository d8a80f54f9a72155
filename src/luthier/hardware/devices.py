"""Finding and naming the device."""

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from luthier.errors import InputError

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
