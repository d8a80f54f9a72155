"""A Transformers config and its tensors, in llama.cpp's terms."""

import math
from typing import Any

import torch
from torch import Tensor

FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
YARN_DEFAULTS = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def sliding_window(config: Any) -> int | None:
    """The model's sliding window. llama.cpp has none for these families, so it is right only that far."""
    used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return getattr(config, "sliding_window", None) if used else None


def unsupported(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"the {config.model_type} architecture"
    if (rope := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        return f"{rope} RoPE scaling"
    for key, default in YARN_DEFAULTS.items() if rope == "yarn" else ():
        if config.rope_parameters.get(key) not in (None, default):
            return f"yarn RoPE scaling with {key}"
    return None if config.hidden_act == "silu" else f"the activation {config.hidden_act}"


def describe(writer: Any, config: Any, gguf: Any) -> None:
    rope, width = config.rope_parameters, head_width(config)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(min(config.max_position_embeddings, sliding_window(config) or math.inf))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(float(rope["factor"]))
        writer.add_rope_scaling_orig_ctx_len(
            rope.get("original_max_position_embeddings") or config.max_position_embeddings
        )


def rope_divisors(config: Any) -> Tensor | None:
    """The factors by which Llama 3 slows each RoPE frequency, which llama.cpp reads from a tensor."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    width = head_width(config)
    unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
    return unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]


def in_gguf_order(name: str, values: Tensor, config: Any) -> Tensor:
    """Reorder query and key rows: Transformers rotates a head's halves, and llama.cpp's Llama neighbours."""
    if FAMILIES[config.model_type] != "llama" or not (".q_proj." in name or ".k_proj." in name):
        return values
    return values.unflatten(0, (-1, 2, head_width(config) // 2)).transpose(1, 2).reshape(values.shape)
