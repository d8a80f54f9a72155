"""How much memory a run needs, and the pack size that fits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from luthier.hardware.devices import DTYPES
from luthier.kernels.attention import MOST_KEYS_KEPT
from luthier.model.root import LOGITS_PER_CHUNK
from luthier.recipe.resolved import ResolvedRuntime
from luthier.recipe.schema import Quantization, Recipe
from luthier.weights.loading import decoder_blocks
from luthier.weights.model_spec import ModelSpec
from luthier.weights.towers import layer_weights

MOST_TOKENS = 256


def _kept_bytes(mixer: Any, inputs: Tensor) -> int:
    kept: dict[int, Any] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        mixer(inputs)
    weights = {id(each.untyped_storage()) for each in mixer.parameters()}
    return sum(storage.nbytes() for key, storage in kept.items() if key not in weights)


def recurrent_bytes_per_token(skeleton: Any, model_spec: ModelSpec, row_tokens: int) -> list[float]:
    """For each recurrent layer. Their plain implementations work in fp32, and pad a row to whole chunks."""
    if not model_spec.has_recurrent_layers:
        return []
    mixers = [child for block in decoder_blocks(skeleton) for child in block.children() if hasattr(child, "A_log")]
    if not mixers:
        return []
    tokens = min(row_tokens, MOST_TOKENS)
    dtype = next(each.dtype for each in mixers[0].parameters() if each.ndim == 2)
    inputs = torch.empty(1, tokens, model_spec.width, dtype=dtype, device="meta", requires_grad=True)
    try:
        return [_kept_bytes(mixers[0], inputs) / tokens] * len(mixers)
    except Exception:  # It takes other arguments, or its kernel needs real tensors and then keeps little.
        return []


LIBRARY_BYTES = {"cpu": 0.62e9, "mps": 0.62e9, "cuda": 0.1e9}
HEAP_SLACK = {"cpu": 1.2, "mps": 1.3, "cuda": 1.1}
"""Freed blocks that the allocator keeps, as a factor on activations."""
SHARDED_CPU_SLACK = 1.5
"""Fitted to measurements. Gathered weights come and go between the activations."""
GATHERED_BLOCKS = 3
"""The block in use, the buffer that it was gathered into, and the next one's."""
PACK_TOKENS = {"cpu": 768, "mps": 2048, "cuda": 16384}
"""Beyond these sizes, products get no faster."""
NATIVE_PACK_TOKENS = 1024
"""The CPU kernels pack each weight once for each pack, and keep less for each token."""
STATE_BYTES = {
    "adamw": 8.0,
    "adamw_8bit": 2.1,
    "paged_adamw_8bit": 2.1,
    "adafactor": 0.1,
    "galore": 3.0,
    "galore_8bit": 1.0,
}


def frozen_bytes(skeleton: Any, size: int, quantization: Quantization | None) -> float:
    sizes: dict[Tensor, float] = dict.fromkeys(skeleton.parameters(), size)
    if quantization:
        sizes |= {each: quantization.bits / 8 + 0.03 for each in layer_weights(skeleton).values() if each.ndim == 2}
    return sum(each.numel() * sizes[each] for each in sizes if not each.requires_grad)


def _mlp_numbers(model_spec: ModelSpec, *, fused: bool) -> int:
    """The activations that a layer's MLP keeps for one token. Only Llama's kind is fused."""
    wide, width = model_spec.largest("intermediate_size") or 4 * model_spec.width, model_spec.width
    if experts := model_spec.experts_per_token:
        shared = model_spec.largest("shared_expert_intermediate_size", "shared_intermediate_size")
        return experts * (4 * (model_spec.largest("moe_intermediate_size") or wide) + 2 * width) + 4 * shared
    config = model_spec.text_config
    is_llama_like = getattr(config, "hidden_act", None) == "silu" and config.model_type != "phi3"
    return (2 if fused and is_llama_like else 4) * wide * (2 if getattr(config, "use_double_wide_mlp", False) else 1)


class MemoryNeed(NamedTuple):
    fixed: float
    weights: float
    """The part of `fixed` that is the model, with its gradients and optimizer state."""
    per_token: float
    per_token_recomputing: float
    longest: int
    step_tokens: tuple[int, int]
    """Tokens that one process computes in a small step, and in a large one."""
    floor: float = 0.0
    """What is needed before the model loads."""

    def pack(self, limit: int) -> int:
        fewest_packs, packs = (-(-tokens // limit) for tokens in self.step_tokens)
        # A step that is just small enough for one pack less fills its packs.
        filled = limit if fewest_packs < packs else min(limit, int(1.15 * self.step_tokens[1] / packs))
        return max(self.longest, filled)

    def total(self, pack_tokens: int, recomputes: bool) -> float:
        per_token = self.per_token_recomputing if recomputes else self.per_token
        return max(self.floor, self.fixed + self.pack(pack_tokens) * per_token)


class ExtraMemory(NamedTuple):
    """What an objective needs beside the model that it trains, in bytes."""

    throughout: float = 0.0
    beforehand: float = 0.0
    """Freed before that model loads."""
    per_logit: int = 12
    pack_share: float = 1.0
    """Its useful pack, as a share of the usual one."""
    advice: tuple[str, ...] = ()
    """Options that would need less."""


class Workload(NamedTuple):
    """In tokens: a typical example, the longest group, a small and a large step, and what a step typically shares."""

    typical: int
    longest: int
    step_tokens: tuple[int, int]
    shared_prefix: int
    ranks: int
    group_size: int = 1


class Estimator(NamedTuple):
    recipe: Recipe
    """Its runtime is as it was asked for, which says what may still be chosen."""
    runtime: ResolvedRuntime
    device: torch.device
    workload: Workload
    extra: ExtraMemory

    @property
    def _is_sharded(self) -> bool:
        return self.runtime.shard and self.workload.ranks > 1

    def _weight_bytes(self, model_spec: ModelSpec, skeleton: Any, layers: int) -> float:
        """The weights, gradients and optimizer state on one rank."""
        method, size, ranks = self.recipe.method, DTYPES[self.runtime.floats].itemsize, self.workload.ranks
        trainable = sum(each.numel() for each in skeleton.parameters() if each.requires_grad)
        frozen = frozen_bytes(skeleton, size, self.recipe.applied_quantization)
        trained = trainable * (8 + STATE_BYTES[self.recipe.optimizer.name] + (size if size < 4 else 0))
        table = model_spec.vocabulary.size * model_spec.width
        if not self._is_sharded:
            return float(frozen + trained + (8 * table if method == "full" else 0))
        block = sum(each.numel() for each in skeleton.parameters()) / layers
        gathered = (table * 2 + GATHERED_BLOCKS * block) * (8 if method == "full" else size)
        return float(gathered + (frozen + trained / ranks if method == "qlora" else (frozen + trained) / ranks))

    def _layer_bytes(self, model_spec: ModelSpec) -> float:
        """The activations that one layer keeps for one token."""
        width, heads, lora = model_spec.width, model_spec.heads, self.recipe.lora
        attention = 2 * model_spec.head_width * (heads + model_spec.key_heads)
        if model_spec.text_config.model_type == "qwen3":  # Its queries and keys are kept from before their norms too.
            attention += attention // 2
        fused = self.recipe.method != "full" and self.runtime.fast_path and not (lora.dropout or lora.dora)
        keeping = min(self.workload.typical, MOST_KEYS_KEPT)  # Only a row's first tokens keep their probabilities.
        keys = (keeping / 2 + 64) * keeping / self.workload.typical
        if model_spec.has_attention_sinks:  # Its own attention keeps three whole squares of scores.
            keys = 3 * self.workload.longest
        # Elsewhere, a block's two norms keep their inputs as well as their outputs.
        norms = (2 if fused and self.device.type == "cpu" else 4) * width
        numbers = (norms + attention + _mlp_numbers(model_spec, fused=fused) + heads * keys) * (2 if lora.dora else 1)
        return float(DTYPES[self.runtime.floats].itemsize * numbers)

    def estimate(self, model_spec: ModelSpec, skeleton: Any) -> MemoryNeed:
        kind, workload, extra = self.device.type, self.workload, self.extra
        layers, layer = len(model_spec.layers), self._layer_bytes(model_spec)
        logits = min(LOGITS_PER_CHUNK[kind], workload.longest * 16 * model_spec.vocabulary.size) * extra.per_logit
        slack = SHARDED_CPU_SLACK if self._is_sharded and kind == "cpu" else HEAP_SLACK[kind]
        weights = self._weight_bytes(model_spec, skeleton, layers)
        recurrent = recurrent_bytes_per_token(skeleton, model_spec, workload.typical)
        small, large = workload.step_tokens
        largest = layer + max(recurrent, default=0)
        return MemoryNeed(
            fixed=LIBRARY_BYTES[kind] + weights + logits + extra.throughout,
            weights=weights,
            per_token=slack * (layer * layers + sum(recurrent) + largest),
            per_token_recomputing=slack * (3 * largest + layers * model_spec.width * 4),
            longest=workload.longest,
            step_tokens=(-(-small // workload.ranks), -(-large // workload.ranks)),
            floor=LIBRARY_BYTES[kind] + extra.beforehand,
        )

    def _choices(self) -> list[tuple[int, bool]]:
        """Pack sizes, from the largest useful one down, and then again with activation checkpointing."""
        asked = self.recipe.runtime
        # A pack recomputes the prefix that its rows share, so that should be a small part of it.
        useful = NATIVE_PACK_TOKENS if self.runtime.matmul == "luthier" else PACK_TOKENS[self.device.type]
        largest = max(int(self.extra.pack_share * useful), 4 * self.workload.shared_prefix)
        sizes = [asked.pack_tokens] if asked.pack_tokens else [largest >> n for n in range(8) if largest >> n >= 64]
        modes = [False, True] if asked.activation_checkpointing is None else [asked.activation_checkpointing]
        return [(size, recomputes) for recomputes in modes for size in sizes]

    def least(self, need: MemoryNeed) -> float:
        return min(need.total(*choice) for choice in self._choices())

    def fit(self, need: MemoryNeed, limit: float) -> ResolvedRuntime | None:
        """The runtime with the first choice that fits."""
        for pack_tokens, recomputes in self._choices():
            if need.total(pack_tokens, recomputes) <= limit:
                return self.runtime.replace(pack_tokens=pack_tokens, activation_checkpointing=recomputes)
        return None
