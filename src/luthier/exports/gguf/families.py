"""What is particular to each family in llama.cpp."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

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
    def original_context(self) -> int:
        return int(self.rope.get("original_max_position_embeddings") or self.config.max_position_embeddings)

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
            writer.add_rope_scaling_orig_ctx_len(self.original_context)

    def extra_tensors(self) -> dict[str, Tensor]:
        """Settings that llama.cpp reads from a tensor: here, the factors by which Llama 3 slows each frequency."""
        if self.rope["rope_type"] != "llama3":
            return {}
        unscaled = self.rope["rope_theta"] ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        return {"rope_freqs.weight": unscaled / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]}

    def converted(self, name: str, values: Tensor) -> Tensor:
        return values


NEVER_TURNS = 1e30
"""The divisor of a RoPE frequency that is not used."""


class Llama(Architecture):
    name = "llama"

    def converted(self, name: str, values: Tensor) -> Tensor:
        """Reorder query and key rows: Transformers rotates a head's halves, and llama.cpp's Llama neighbours."""
        if ".q_proj." not in name and ".k_proj." not in name:
            return values
        return values.unflatten(0, (-1, 2, self.head_width // 2)).transpose(1, 2).reshape(values.shape)


class SmolLm3(Llama):
    name, rope_types = "smollm3", ("default", "linear", "yarn")

    def obstacle(self) -> str | None:
        count = self.config.num_hidden_layers
        is_usual = [bool(each) for each in self.config.no_rope_layers[:count]] == [n % 4 < 3 for n in range(count)]
        return super().obstacle() if is_usual else "other layers without RoPE than every fourth"


class Granite(Llama):
    name, rope_types = "granite", ("default",)

    def describe(self, writer: Any) -> None:
        super().describe(writer)
        writer.add_attention_scale(self.config.attention_multiplier)
        writer.add_embedding_scale(self.config.embedding_multiplier)
        writer.add_residual_scale(self.config.residual_multiplier)
        writer.add_logit_scale(self.config.logits_scaling)


class Qwen2(Architecture):
    name, rope_types = "qwen2", ("default", "linear", "yarn")


class Qwen3(Qwen2):
    name = "qwen3"


class Olmo2(Architecture):
    name, rope_types = "olmo2", ("default",)


class Phi3(Architecture):
    name, rope_types = "phi3", ("default", "longrope")

    @property
    def rotated_width(self) -> int:
        return int(self.head_width * self.rope.get("partial_rotary_factor", 1))

    def warnings(self) -> list[str]:
        if self.rope["rope_type"] != "longrope":
            return super().warnings()
        return [
            *super().warnings(),
            f"With a context above {self.original_context:,} tokens, llama.cpp uses this model's RoPE for long texts "
            "on short ones too. For answers as in training, keep its context at that or below.",
        ]

    def describe(self, writer: Any) -> None:
        super().describe(writer)
        writer.add_sliding_window(0)
        if self.rope["rope_type"] == "longrope":
            writer.add_rope_scaling_orig_ctx_len(self.original_context)
            writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](self.config)[1])

    def extra_tensors(self) -> dict[str, Tensor]:
        kinds = ("long", "short") if self.rope["rope_type"] == "longrope" else ()
        return {f"rope_factors_{kind}.weight": torch.tensor(self.rope[f"{kind}_factor"]).float() for kind in kinds}


class _Gemma(Architecture):
    activation, has_window = "gelu_pytorch_tanh", True

    @property
    def sliding_layers(self) -> list[bool]:
        return [kind == "sliding_attention" for kind in self.config.layer_types]

    def obstacle(self) -> str | None:
        if getattr(self.config, "use_bidirectional_attention", None) in (True, "all"):
            return "attention in both directions"
        local = self.config.rope_parameters.get("sliding_attention", {}).get("rope_type", "default")
        return super().obstacle() if local == "default" else f"{local} RoPE scaling in its sliding layers"

    def describe(self, writer: Any) -> None:
        super().describe(writer)
        writer.add_sliding_window(self.config.sliding_window)
        writer.add_final_logit_softcapping(float(self.config.final_logit_softcapping or 0))
        if local := self.config.rope_parameters.get("sliding_attention"):
            writer.add_rope_freq_base_swa(float(local["rope_theta"]))


class Gemma2(_Gemma):
    name = "gemma2"
    rope_types: tuple[str, ...] = ("default",)
    period, queries, layers_of_27b = 2, ".q_proj.", 46

    def obstacle(self) -> str | None:
        if self.sliding_layers != [(n + 1) % self.period > 0 for n in range(self.config.num_hidden_layers)]:
            return "this order of sliding and full layers"
        if self.name == "gemma2" and not (self.config.attn_logit_softcapping and self.config.final_logit_softcapping):
            return "Gemma 2 without its soft caps"
        return super().obstacle()

    def describe(self, writer: Any) -> None:
        super().describe(writer)
        if self.name == "gemma2":
            writer.add_attn_logit_softcapping(float(self.config.attn_logit_softcapping))

    def converted(self, name: str, values: Tensor) -> Tensor:
        """llama.cpp's norms add no 1, and it works the queries' scale out from the number of layers."""
        config = self.config
        values = values + 1 if name.endswith("norm.weight") else values
        is_27b = config.num_hidden_layers == self.layers_of_27b
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_width
        return values * math.sqrt(assumed / config.query_pre_attn_scalar) if self.queries in name else values


class Gemma3(Gemma2):
    name, rope_types = "gemma3", ("default", "linear")
    period, queries, layers_of_27b = 6, ".q_norm.", 62


class Gemma4(_Gemma):
    name, rope_types = "gemma4", ("proportional",)

    def _width_of(self, kind: str) -> int:
        return int(self.config.per_layer_config[self.config.layer_types.index(kind)].head_dim)

    @property
    def head_width(self) -> int:
        return self._width_of("full_attention")

    def obstacle(self) -> str | None:
        if self.config.enable_moe_block or not any(self.sliding_layers):
            return "Gemma 4 with experts, or without sliding layers"
        return super().obstacle() if self.rope.get("factor", 1) == 1 else "Gemma 4 with RoPE scaling"

    def describe_layers(self, writer: Any) -> None:
        config, local_width = self.config, self._width_of("sliding_attention")
        first_shared = config.num_hidden_layers - config.num_kv_shared_layers
        is_wide = [config.use_double_wide_mlp and 0 < first_shared <= n for n in range(config.num_hidden_layers)]
        writer.add_feed_forward_length([config.intermediate_size * (2 if wide else 1) for wide in is_wide])
        writer.add_head_count_kv([layer.num_key_value_heads for layer in config.per_layer_config])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
        writer.add_sliding_window_pattern(self.sliding_layers)
        writer.add_key_length_swa(local_width)
        writer.add_value_length_swa(local_width)
        writer.add_rope_dimension_count_swa(local_width)

    def extra_tensors(self) -> dict[str, Tensor]:
        turning = int(self.rope.get("partial_rotary_factor", 1) * self.head_width // 2)
        return {"rope_freqs.weight": torch.where(torch.arange(self.head_width // 2) < turning, 1.0, NEVER_TURNS)}


FAMILIES: dict[str, type[Architecture]] = {
    **dict.fromkeys(["llama", "mistral", "ministral"], Llama),
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "phi3": Phi3,
    "smollm3": SmolLm3,
    "granite": Granite,
    "olmo2": Olmo2,
}
"""By the `model_type` of the text model."""
