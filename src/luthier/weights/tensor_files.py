"""Safetensors files, a tensor at a time. They keep the checkpoint's layout, since other programs read no other."""

import ctypes
import mmap
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from luthier.storage import write_json
from luthier.weights.model_spec import ModelSpec
from luthier.weights.towers import is_multimodal

SHARD_BYTES = 1_000_000_000


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], *, write: bool = True) -> None:
    """Write tensors in Transformers' layout, a shard at a time so that they never all have to be in memory.

    Without `write` they are only drawn, as other ranks must.
    """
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
            self.paths |= dict.fromkeys(safe_open(path, "pt").keys(), path)

    def __getitem__(self, name: str) -> Tensor:
        """One that ranks have stored in parts, as `name@0`, `name@1` and so on, is joined again."""
        if f"{name}@0" in self.paths:
            parts = takewhile(self.paths.__contains__, (f"{name}@{rank}" for rank in count()))
            return torch.cat([self[part] for part in parts])
        return safe_open(self.paths[name], "pt").get_tensor(name)


PAGE_OUT = 21


def release_pages(tensors: Iterable[Tensor]) -> None:
    """Tell Linux that mapped weights will not be read again. Their content stays valid."""
    if sys.platform == "linux":
        for tensor in tensors:
            start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            if tensor.device.type == "cpu":
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), PAGE_OUT)


PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)
Named = Iterable[tuple[str, Tensor]]


def _conversions(network: Any, skeleton: Any, model_spec: ModelSpec) -> list[Any] | None:
    """What loading did to names and shapes. For a quantized checkpoint, what it would do to the original."""
    if not model_spec.stored_quantization:
        return getattr(network, "_weight_conversions", None)
    usual = get_model_conversion_mapping(skeleton, add_legacy=False)
    return [each for each in usual if model_spec.loads_text_alone(skeleton) or not isinstance(each, PrefixChange)]


def _block_of(item: tuple[str, Tensor]) -> str:
    found = re.match(r".*?\.\d+\.[^.]+", item[0])
    return found[0] if found else item[0]


def as_stored(tensors: Named, network: Any, skeleton: Any, model_spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """The tensors under the checkpoint's names. Several may make one, so they go a layer's module at a time."""
    skeleton._weight_conversions = _conversions(network, skeleton, model_spec)
    for _, block in groupby(tensors, _block_of):
        for name, values in revert_weight_conversion(skeleton, dict(block)).items():
            yield name, values.clone() if values._is_view() else values  # Safetensors refuses parts of one tensor.


class Unloaded:
    """The tensors of a checkpoint that Transformers passes over, such as Qwen3.5's vision tower and `mtp` head."""

    def __init__(self, skeleton: Any, model_spec: ModelSpec) -> None:
        self.files = TensorFiles(model_spec.folder, "model")
        own = {name.removeprefix(f"{skeleton.base_model_prefix}.") for name in skeleton.state_dict()}
        self.names: list[str] = []
        self.left_out: list[str] = []
        for pattern in sorted(skeleton._keys_to_ignore_on_load_unexpected or ()):
            names = [name for name in self.files.paths if re.search(pattern, name) and name not in own]
            is_quantized = model_spec.stored_quantization and any(self.files[n].dtype not in PLAIN_TYPES for n in names)
            (self.left_out if is_quantized else self.names).extend(names)

    def after(self, tensors: Named, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        written = set()
        for name, values in tensors:
            written.add(name)
            yield name, values
        for name in (name for name in dict.fromkeys(self.names) if name not in written):
            values = self.files[name]
            yield name, values.to(dtype) if values.is_floating_point() else values


def promise_no_missing_head(config: Any, names: Iterable[str]) -> None:
    """Converters look for the multi-token head that a config names."""
    text = config.get_text_config()
    if getattr(text, "mtp_num_hidden_layers", 0) and not any(name.startswith("mtp.") for name in names):
        text.mtp_num_hidden_layers = 0


def copy_companions(model_spec: ModelSpec, folder: Path, config: Any) -> None:
    """Copy the files that Transformers does not write, but that converters and servers read."""
    for path in [*model_spec.sentencepiece_files, *(model_spec.processor_files if is_multimodal(config) else ())]:
        if not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
    if model_spec.sentencepiece_files and model_spec.new_rows:  # That file lacks them, and converters look here.
        added, rows = model_spec.vocabulary.tokenizer.get_added_vocab(), set(model_spec.new_rows)
        write_json(folder / "added_tokens.json", {text: row for text, row in added.items() if row in rows})
