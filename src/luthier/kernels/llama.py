"""What the CPU's and the GPU's kernels need to know of a Llama-shaped block."""

from typing import Any, NamedTuple

from luthier.kernels.attention import Unsupported

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


def is_llama_shaped(config: Any) -> bool:
    return config.model_type in FAMILIES and config.hidden_act == "silu"


class Heads(NamedTuple):
    key_heads: int
    width: int
    scale: float
    window: int
    """0 is none."""


class BlockParts(NamedTuple):
    layers: list[Any]
    """Query, key, value, output, gate, up and down."""
    norms: list[Any]
    """Before attention, before the MLP, and those of the queries and the keys if it has them."""
    heads: Heads
    has_rope: bool


def parts_of(block: Any, widest_head: int) -> BlockParts:
    attention, mlp, config = block.self_attn, block.mlp, block.self_attn.config
    layers = [getattr(attention, f"{name}_proj", None) for name in "qkvo"]
    layers += [getattr(mlp, f"{name}_proj", None) for name in ("gate", "up", "down")]
    norms = [block.input_layernorm, block.post_attention_layernorm]
    norms += [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    if any(hasattr(each, "modules_to_save") for each in (block, attention, mlp)):
        raise Unsupported("its adapter has copies of whole layers")
    if not all(type(each).__name__.endswith("RMSNorm") for each in norms):
        raise Unsupported("its adapter has copies of its norms")
    if attention.attention_dropout:
        raise Unsupported("its attention has dropout")
    if attention.head_dim > widest_head:
        raise Unsupported(f"its heads are wider than {widest_head}")
    window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
    heads = Heads(config.num_key_value_heads, attention.head_dim, attention.scaling, min(window or 0, 2**30))
    return BlockParts(layers, norms, heads, bool(getattr(attention, "use_rope", True)))


def adapter_and_base(layer: Any) -> tuple[Any, Any]:
    """PEFT's wrapper of a linear layer, or `None`, and the layer within."""
    if not hasattr(layer, "lora_A"):
        return None, layer
    if layer.lora_variant or any(layer.lora_bias.values()) or list(layer.lora_A) != ["default"]:
        raise Unsupported("its adapter is not plain LoRA")
    return layer, layer.base_layer
