"""Multimodal checkpoints: their text side is tuned, and their towers for images and sound are left as they are."""

import re
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange

TEXT_ALONE, TEXT_IN_WHOLE = "base_model.model.model.", "base_model.model.model.language_model."
"""How an adapter's keys begin on a text model, and on the multimodal model around it."""


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def is_encoder(config: Any) -> bool:
    """Whether a model reads a text both ways, as BERT does. Transformers can also run some of those as decoders."""
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False) or is_multimodal(config)
    return (
        type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder and "CausalLM" not in str(config.architectures)
    )


def auto_class(config: Any) -> Any:
    """The class that loads a language model or an encoder's body, or `None` for any other kind of model."""
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    if is_encoder(config):
        return AutoModel
    if config.is_encoder_decoder or "ForMaskedLM" in str(config.architectures):
        return None
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


def tower_names(network: Any) -> list[str]:
    """The outermost modules that are no part of the language model."""
    if not is_multimodal(network.config):
        return []
    text = network.get_decoder(), network.get_output_embeddings()

    def outside(module: Any, prefix: str) -> list[str]:
        if module in text:
            return []
        if not any(each in text for each in module.modules()):
            return [prefix.removesuffix(".")]
        return [name for key, child in module.named_children() for name in outside(child, f"{prefix}{key}.")]

    return outside(network, "")


def layer_weights(network: Any) -> dict[str, Any]:
    """The language model's parameters, without its embeddings and its head."""
    others = ("embed", "lm_head", "wte", "wpe", *(f".{name}." for name in tower_names(network)))
    return {name: each for name, each in network.named_parameters() if not any(word in f".{name}" for word in others)}


def freeze_towers(network: Any) -> Any:
    for name in tower_names(network):
        network.get_submodule(name).requires_grad_(False)
    return network


def can_stand_for_whole(network: Any) -> bool:
    """Whether this is a text model that Transformers also loads from a multimodal checkpoint, by dropping a prefix."""
    conversions = get_checkpoint_conversion_mapping(network.config.model_type) or ()
    return not is_multimodal(network.config) and any(isinstance(each, PrefixChange) for each in conversions)


def _ending(name: str) -> str:
    return name.removeprefix("model.").removeprefix("language_model.")


def name_modules_for_both(lora: Any, network: Any) -> None:
    """Make a LoRA config name modules by the endings that they have in the text model and in the whole one."""
    if isinstance(pattern := lora.target_modules, str) and "language_model" in pattern:
        whole = (f"model.language_model.{_ending(name)}" for name, _ in network.named_modules())
        lora.target_modules = {name for name in whole if re.fullmatch(pattern, name)} or pattern
    if not isinstance(lora.target_modules, str | None):
        lora.target_modules = set(map(_ending, lora.target_modules))
    for key in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(by_name := getattr(lora, key), dict):
            setattr(lora, key, {_ending(name): value for name, value in by_name.items()})


def named_for_both(adapter: dict[str, Any]) -> dict[str, Any]:
    """An adapter of a text side that was loaded alone, with each tensor also under the whole model's name for it.

    PEFT loads nothing, with only a warning, where the names are those of the other class.
    """
    inner = {name: each for name, each in adapter.items() if name.startswith(TEXT_ALONE)}
    return adapter | {name.replace(TEXT_ALONE, TEXT_IN_WHOLE, 1): each.clone() for name, each in inner.items()}


def named_for(network: Any, adapter: dict[str, Any]) -> dict[str, Any]:
    """An adapter under the names of a network that may be the text side alone."""
    if not can_stand_for_whole(network):
        return adapter
    return {name.replace(TEXT_IN_WHOLE, TEXT_ALONE, 1): each for name, each in adapter.items()}
