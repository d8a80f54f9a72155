"""Safetensors files, written a shard at a time so that all tensors never have to be in memory."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from luthier.storage import write_json

SHARD_BYTES = 1_000_000_000


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], *, write: bool = True) -> None:
    """Write tensors in Transformers' layout. Without `write` they are only drawn, as other ranks must."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        try:
            save_file(pending, folder / f"{stem}-{len(shards)}", {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        shards.append(list(pending))
        pending.clear()

    size = 0
    for name, tensor in tensors:
        if write:
            if pending and size + tensor.nbytes > SHARD_BYTES:
                flush()
                size = 0
            pending[name] = tensor.contiguous()
            size, total = size + tensor.nbytes, total + tensor.nbytes
    if not write:
        return
    flush()
    names = [f"{stem}-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for index, name in enumerate(names if len(names) > 1 else [f"{stem}.safetensors"]):
        (folder / f"{stem}-{index}").rename(folder / name)
    if len(shards) > 1:
        where = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        write_json(folder / f"{stem}.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": where})


class TensorFiles:
    """Reads tensors one by one. Each is a memory map that ends with its last reference."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.paths: dict[str, Path] = {}
        for path in sorted(folder.glob(f"{stem}*.safetensors")):
            self.paths |= dict.fromkeys(self._open(path).keys(), path)

    @staticmethod
    def _open(path: Path) -> Any:
        return safe_open(path, "pt")

    def __getitem__(self, name: str) -> Tensor:
        return self._open(self.paths[name]).get_tensor(name)


PAGE_OUT = 21


def release_pages(tensors: Iterable[Tensor]) -> None:
    """Tell Linux that mapped weights will not be read again. Their content stays valid."""
    if sys.platform == "linux":
        for tensor in tensors:
            start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            if tensor.device.type == "cpu":
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), PAGE_OUT)
