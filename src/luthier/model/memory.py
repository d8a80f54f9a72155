"""How much memory there is, how much a run needs, and the pack size that fits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from luthier.display import file_size
from luthier.errors import InputError
from luthier.kernels.hardware import DTYPES
from luthier.kernels.tree_attention import MOST_KEYS_KEPT
from luthier.model.blueprint import Blueprint
from luthier.model.root import LOGITS_PER_CHUNK
from luthier.recipe.schema import Quantization, Recipe, Runtime

CGROUP = Path("/sys/fs/cgroup")
LIBRARY_BYTES = {"cpu": 0.62e9, "mps": 0.62e9, "cuda": 0.1e9}
HEAP_SLACK = {"cpu": 1.2, "mps": 1.3, "cuda": 1.1}
"""Freed blocks that the allocator keeps, as a factor on activations."""
SHARDED_CPU_SLACK = 1.5
"""Fitted to measurements. Gathered weights come and go between the activations."""
PACK_TOKENS = {"cpu": 768, "mps": 2048, "cuda": 16384}
"""Beyond these sizes, products get no faster."""
SHARE_BESIDE_A_TEACHER = 0.75
"""Most of the work is then the teacher's, whose products are wider and, on a CPU, span several packs."""
STATE_BYTES = {
    "adamw": 8.0,
    "adamw_8bit": 2.1,
    "paged_adamw_8bit": 2.1,
    "adafactor": 0.1,
    "galore": 3.0,
    "galore_8bit": 1.0,
}


def _container_limits() -> Iterator[int]:
    groups = [""]
    with suppress(OSError):
        groups += [line.rpartition(":")[2].strip("/") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for group in {parent for each in groups for parent in (Path(each), *Path(each).parents)}:
        for path in (CGROUP / group / "memory.max", CGROUP / "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                yield int(path.read_text())


def memory_limit(runtime: Runtime, device: torch.device, processes: int = 1) -> float:
    """From the machine's size and not from what is free now, so that every run here makes the same choices."""
    if runtime.memory_gb:
        return runtime.memory_gb * 1e9
    if device.type == "cuda":
        gpus = range(torch.cuda.device_count()) if runtime.device_map else [device.index]
        return 0.92 * sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    if device.type == "mps":
        return float(torch.mps.recommended_max_memory())
    return 0.9 * min([psutil.virtual_memory().total, *_container_limits()]) / processes


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.max_memory_allocated(device))
    return int(torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss)


def is_out_of_memory(error: BaseException) -> bool:
    worded_so = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    )
    return worded_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def frozen_bytes(skeleton: Any, size: int, quantization: Quantization | None) -> float:
    tables = ("embed", "lm_head", "wte", "wpe")
    return sum(
        each.numel()
        * (
            quantization.bits / 8 + 0.03
            if quantization and each.ndim == 2 and not any(word in name for word in tables)
            else size
        )
        for name, each in skeleton.named_parameters()
        if not each.requires_grad
    )


class MemoryNeed(NamedTuple):
    fixed: float
    per_token: float
    per_token_recomputing: float
    longest: int
    step_tokens: int
    """Tokens that one process computes in a large step."""
    floor: float = 0.0
    """What is needed at another time: by a teacher that fills its cache."""

    def pack(self, limit: int) -> int:
        packs = -(-self.step_tokens // limit)
        return max(self.longest, min(limit, int(1.15 * self.step_tokens / packs)))

    def total(self, pack_tokens: int, recomputes: bool) -> float:
        per_token = self.per_token_recomputing if recomputes else self.per_token
        return max(self.floor, self.fixed + self.pack(pack_tokens) * per_token)


def estimate(
    recipe: Recipe, blueprint: Blueprint, skeleton: Any, device: torch.device, ranks: int, lengths: tuple[int, int, int]
) -> MemoryNeed:
    """`lengths` holds a typical example's tokens, the longest one's, and a large step's."""
    config, size, width = blueprint.text_config, DTYPES[recipe.runtime.precision].itemsize, blueprint.width
    typical, longest, step_tokens = lengths
    trainable = sum(each.numel() for each in skeleton.parameters() if each.requires_grad)
    frozen = frozen_bytes(skeleton, size, recipe.quantization if recipe.method == "qlora" else None)
    trained = trainable * (8 + STATE_BYTES[recipe.optimizer.name] + (size if size < 4 else 0))
    layers, table = getattr(config, "num_hidden_layers", 1), blueprint.vocabulary.size * width
    fixed = frozen + trained + (8 * table if recipe.method == "full" else 0)
    if recipe.runtime.shard and ranks > 1:
        gathered = (table * 2 + (frozen + 4 * trainable) / size / layers) * (8 if recipe.method == "full" else size)
        fixed = gathered + (frozen + trained / ranks if recipe.method == "qlora" else (frozen + trained) / ranks)
    logits = min(LOGITS_PER_CHUNK[device.type], longest * 16 * blueprint.vocabulary.size) * (
        28 if recipe.teacher else 12
    )
    heads, head_width = blueprint.heads, blueprint.head_width
    attention = 2 * head_width * (heads + (getattr(config, "num_key_value_heads", None) or heads))
    wide = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * width
    wide = (max(wide) if isinstance(wide, list) else wide) * (getattr(config, "num_experts_per_tok", None) or 1)
    fused = recipe.method != "full" and recipe.runtime.fast_path and not (recipe.lora.dropout or recipe.lora.dora)
    keeping = min(typical, MOST_KEYS_KEPT)  # Only a row's first tokens keep their attention probabilities.
    keys = (keeping / 2 + 64) * keeping / typical
    # Elsewhere, a block's two norms keep their inputs as well as their outputs.
    norms = (2 if fused and device.type == "cpu" else 4) * width
    layer = size * (norms + attention + (2 if fused else 4) * wide + heads * keys) * (2 if recipe.lora.dora else 1)
    slack = (
        SHARDED_CPU_SLACK if recipe.runtime.shard and ranks > 1 and device.type == "cpu" else HEAP_SLACK[device.type]
    )
    per_token, recomputing = slack * layer * (layers + 1), slack * (3 * layer + layers * width * 4)
    return MemoryNeed(
        LIBRARY_BYTES[device.type] + fixed + logits, per_token, recomputing, longest, -(-step_tokens // ranks)
    )


def _advice(recipe: Recipe, need: MemoryNeed, device: torch.device, limit: float) -> str:
    options = ["a lower --max-length"] if need.fixed < limit else []
    options += {"full": ["--method lora", "--set optimizer.name=adamw_8bit"], "lora": ["--method qlora"]}.get(
        recipe.method, []
    )
    options += ["--precision bf16"] if recipe.runtime.precision == "fp32" and recipe.method != "full" else []
    options += ["--set teacher.cache_top_k=64"] if recipe.teacher and not recipe.teacher.cache_top_k else []
    options += ["--devices N --shard on more GPUs"] if device.type == "cuda" else []
    return f"{', '.join(options)} or a smaller --model".removeprefix(" or ")


def fit(recipe: Recipe, need: MemoryNeed, device: torch.device, limit: float, shared_prefix: int) -> Runtime:
    """The largest useful pack that fits; activation checkpointing only if none does."""
    runtime = recipe.runtime
    share = SHARE_BESIDE_A_TEACHER if recipe.teacher and not recipe.teacher.cache_top_k else 1
    # A pack recomputes the prefix that its rows share, so that should be a small part of it.
    largest = max(int(share * PACK_TOKENS[device.type]), 4 * shared_prefix)
    sizes = (
        [runtime.pack_tokens]
        if runtime.pack_tokens
        else [largest >> halvings for halvings in range(8) if largest >> halvings >= 64]
    )
    modes = [False, True] if runtime.activation_checkpointing is None else [runtime.activation_checkpointing]
    for recomputes in modes:
        for pack_tokens in sizes:
            if need.total(pack_tokens, recomputes) <= limit:
                return runtime.replace(pack_tokens=pack_tokens, activation_checkpointing=recomputes)
    advice = _advice(recipe, need, device, limit)
    if len(modes) == 1 and not modes[0] and need.total(64, True) <= limit:
        advice = "--set runtime.activation_checkpointing=true --set runtime.pack_tokens=null"
    raise InputError(
        f"This run needs about {file_size(need.total(sizes[-1], modes[-1]))} on {device.type}, and there are "
        f"{file_size(limit)} to use. Try {advice}. If there is more memory than that, set runtime.memory_gb."
    )
