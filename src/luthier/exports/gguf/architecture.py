"""A Transformers config and its tensors, in llama.cpp's terms: what all families have in common."""

import math
from typing import Any

import torch
from torch import Tensor

YARN_DEFAULTS = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


class Architecture:
    name = ""
    """llama.cpp's name for it."""
    activation = "silu"
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    has_window = False
    """Whether llama.cpp applies this family's sliding window."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def head_width(self) -> int:
        return int(getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads)

    @property
    def rotated_width(self) -> int:
        return self.head_width

    @property
    def rope(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters.get("full_attention", self.config.rope_parameters))

    @property
    def lost_window(self) -> int | None:
        """A sliding window that llama.cpp leaves out, so that it is right only that far."""
        used = "sliding_attention" in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        window = getattr(self.config, "sliding_window", None) if used and not self.has_window else None
        return window if window and window < self.config.max_position_embeddings else None

    def obstacle(self) -> str | None:
        """A setting that llama.cpp would not follow."""
        if (kind := self.rope["rope_type"]) not in self.rope_types:
            return f"{kind} RoPE scaling"
        for key, default in YARN_DEFAULTS.items() if kind == "yarn" else ():
            if self.rope.get(key) not in (None, default):
                return f"yarn RoPE scaling with {key}"
        activation = getattr(self.config, "hidden_activation", None) or self.config.hidden_act
        return None if activation == self.activation else f"the activation {activation}"

    def warnings(self) -> list[str]:
        if window := self.lost_window:
            return [f"llama.cpp has no sliding window for this family, so the context is set to {window:,} tokens."]
        return []

    def describe_layers(self, writer: Any) -> None:
        writer.add_feed_forward_length(self.config.intermediate_size)
        writer.add_head_count_kv(self.config.num_key_value_heads)

    def describe(self, writer: Any) -> None:
        from gguf import RopeScalingType

        config, rope = self.config, self.rope
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(min(config.max_position_embeddings, self.lost_window or math.inf))
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        self.describe_layers(writer)
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.rotated_width)
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(float(rope["factor"]))
            writer.add_rope_scaling_orig_ctx_len(
                rope.get("original_max_position_embeddings") or config.max_position_embeddings
            )

    def extra_tensors(self) -> dict[str, Tensor]:
        """Settings that llama.cpp reads from a tensor: here, the factors by which Llama 3 slows each frequency."""
        if self.rope["rope_type"] != "llama3":
            return {}
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        unscaled = self.rope["rope_theta"] ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        return {"rope_freqs.weight": unscaled / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]}

    def converted(self, name: str, values: Tensor) -> Tensor:
        return values
