"""Finding the compiled kernels that this processor can run, and handing them arrays and threads."""

import ctypes
import platform
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from luthier.storage import file_digest

Array = NDArray[Any]
"""NumPy's views cost a tenth of torch's, and a block takes hundreds. It has no bf16, so that is held as uint16."""
ARRAY_TYPES = {torch.float32: np.dtype(np.float32), torch.bfloat16: np.dtype(np.uint16)}

AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
NEEDED_FEATURES = {
    "avx512_bf16": (*AVX512, "avx512_vnni", "avx512_bf16"),
    "avx512_vnni": (*AVX512, "avx512_vnni"),
    "avx512": AVX512,
    "avx2": ("avx2", "fma3"),
    "neon_bf16": ("neon", "dot", "bf16"),
    "neon_dot": ("neon", "dot"),
    "neon": ("neon",),
}
"""Each build of `setup.py`, the fastest first, with what it needs in the words of `torch.cpu.get_capabilities`."""


def runnable_builds() -> list[str]:
    """Those that the processor can run. `ATEN_CPU_CAPABILITY` holds them back as it does torch's own kernels."""
    features, level = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability()
    allowed = {"AVX512": "avx", "AVX2": "avx2"}.get(level, "neon")
    return [
        name for name, needs in NEEDED_FEATURES.items() if name.startswith(allowed) and all(map(features.get, needs))
    ]


def may_have_matrix_unit() -> bool:
    """Whether torch may have products that the kernels lack: Intel's AMX, Apple's, or Arm's matrix instructions."""
    name = build_name() or ""
    return name.startswith("neon") or (name == "avx512_bf16" and bool(torch.cpu.get_capabilities().get("amx_bf16")))


@cache
def build_name() -> str | None:
    return next((name for name in runnable_builds() if find_spec(f"{__package__}._{name}")), None)


def why_missing() -> str | None:
    if build_name():
        return None
    if platform.system() == "Windows":
        return "they are not built for Windows; WSL has them"
    if not runnable_builds():
        return "they need a processor with AVX2, or 64-bit Arm"
    return "they were not compiled when Luthier was installed; install it again with GCC or Clang and Python's headers"


@cache
def kernels() -> Any:
    module = import_module(f"{__package__}._{build_name()}")
    module.use_threads(0, 1)
    return module


@cache
def fingerprint() -> str | None:
    """It changes with the build in use, whether its source changed or its compiler."""
    return file_digest(Path(kernels().__file__)) if build_name() else None


@cache
def start_of_team() -> int:
    """The address of `GOMP_parallel` in torch's OpenMP runtime, which LLVM's and Intel's have too. 0 without one."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def use_torch_threads() -> None:
    kernels().use_threads(start_of_team(), torch.get_num_threads())


def empty(rows: int, columns: int, dtype: DTypeLike) -> Array:
    """A matrix that starts on a cache line. NumPy's own do not, and every vector would then straddle two."""
    room = np.empty(rows * columns * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray((rows, columns), dtype, room, kernels().bytes_to_cache_line(room))


def empty_like(array: Array) -> Array:
    return empty(len(array), array.shape[1], array.dtype)


def as_array(tensor: Tensor) -> Array:
    """The same memory, as an array."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
