"""Every fast path: where it applies, how it is checked, and what is said when it is off."""

import os
from collections.abc import Callable
from enum import Enum, auto
from importlib.util import find_spec
from typing import NamedTuple

import torch

GRAPHS_VARIABLE = "LUTHIER_CUDA_GRAPHS"
"""They have to be asked for. The probe cannot show that a recording's memory outlives it; only a GPU's tests can."""


class FastPaths(NamedTuple):
    """Which fast paths are on. The names are those of `TABLE`."""

    tree: bool = False
    fused: bool = False
    head: tuple[float, float | None] | None = None
    """The scale and soft cap after the output layer, if the head is chunked."""
    native: bool = False
    int8: str = ""
    """Which of the frozen layers' products are in integers: those of the "backward" pass, or "both"."""
    flash: bool = False
    efficient: bool = False
    gpu_loss: bool = False
    gpu_blocks: bool = False
    graphs: bool = False
    compiled: bool = False


class Site(NamedTuple):
    """What decides whether a path is worth trying."""

    device: torch.device
    dtype: torch.dtype
    has_soft_cap: bool
    paths: FastPaths
    """Those that are on so far."""
    wants_compiling: bool
    suits_native: bool = False
    """Whether the model is Llama-shaped, and whole on one CPU."""
    wants_int8: bool = False
    suits_gpu_blocks: bool = False
    """Whether the model is Llama-shaped, whole on one device, and not to be compiled."""


class Check(Enum):
    ONCE = auto()
    """Against the plain model, on short rows. The verdict is remembered."""
    EVERY_START = auto()
    """Against the paths above, on rows of several tiles. It depends on compilers, and is built each time anyway."""
    BY_GRADIENT = auto()
    """At every start, by the cosine of its gradient with that of the paths above. It depends on the weights."""
    FIRST_ANSWER = auto()
    """Against the plain model, when it first has to answer. It has no switch in `FastPaths`."""


class FastPath(NamedTuple):
    title: str
    check: Check
    when_off: str
    applies: Callable[[Site], bool] = lambda _: True
    needs: str = ""
    """What `applies` asks for, in words."""


def _has_native(site: Site) -> bool:
    return site.suits_native and site.paths.tree and site.paths.head is not None


def _has_efficient(site: Site) -> bool:
    return site.paths.tree and not site.paths.flash and site.device.type == "cuda" and not site.has_soft_cap


def _is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def _has_flash(site: Site) -> bool:
    is_narrow = site.dtype != torch.float32
    return site.paths.tree and is_narrow and not site.has_soft_cap and _is_ampere_or_later(site.device)


def _has_triton(site: Site) -> bool:
    return _is_ampere_or_later(site.device) and find_spec("triton") is not None


def _has_gpu_blocks(site: Site) -> bool:
    return site.suits_gpu_blocks and site.paths.head is not None and _has_flash(site) and _has_triton(site)


TABLE = {
    "tree": FastPath("Prefix sharing", Check.ONCE, "Prefix sharing is off for this model, which trains on padded rows"),
    "fused": FastPath("Fused layers", Check.ONCE, "Fused layers are off for this model"),
    "head": FastPath("Chunked head", Check.ONCE, "The chunked head is off for this model, which computes full logits"),
    "native": FastPath(
        "CPU kernels",
        Check.ONCE,
        "Luthier's CPU kernels are off, so this model runs more slowly",
        _has_native,
        "they are for Llama-shaped models on a CPU, without torch.compile",
    ),
    "int8": FastPath(
        "Products in int8",
        Check.BY_GRADIENT,
        "Products in int8 are off for this model",
        lambda site: site.wants_int8 and site.paths.native,
        "they are for the CPU kernels, where they are faster, and --precision rules them in or out",
    ),
    "flash": FastPath(
        "FlashAttention",
        Check.EVERY_START,
        "FlashAttention is off",
        _has_flash,
        "it is for 16 bits on a CUDA GPU, from Ampere on",
    ),
    "efficient": FastPath(
        "Memory-efficient attention",
        Check.EVERY_START,
        "The memory-efficient kernel is off, so attention runs block by block",
        _has_efficient,
        "it is for a CUDA GPU, where FlashAttention is not used",
    ),
    "gpu_loss": FastPath(
        "GPU kernel for the loss",
        Check.EVERY_START,
        "Luthier's GPU kernel for the loss is off",
        _has_triton,
        "it is for a CUDA GPU from Ampere on, with Triton",
    ),
    "gpu_blocks": FastPath(
        "GPU kernels for the blocks",
        Check.EVERY_START,
        "Luthier's GPU kernels for the blocks are off, so this model runs more slowly",
        _has_gpu_blocks,
        "they are for Llama-shaped models in 16 bits, from Ampere on, with Triton and without torch.compile",
    ),
    "graphs": FastPath(
        "CUDA graphs",
        Check.EVERY_START,
        "CUDA graphs are off, so small steps take longer",
        lambda site: site.paths.gpu_blocks and os.environ.get(GRAPHS_VARIABLE) == "1",
        f"they are for the GPU kernels for the blocks, with {GRAPHS_VARIABLE}=1",
    ),
    "compiled": FastPath(
        "Compiled blocks",
        Check.EVERY_START,
        "torch.compile is off",
        lambda site: site.wants_compiling,
        "ask for them with --set runtime.compile=true",
    ),
    "engine": FastPath(
        "Decoding engine", Check.FIRST_ANSWER, "The decoding engine is off for this model, which answers more slowly"
    ),
}
