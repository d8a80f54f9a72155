"""Putting a PEFT adapter on a network, and reading one from its folder."""

import sys
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import peft.tuners.lora.model
from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from torch import nn

from luthier.errors import InputError, first_line
from luthier.weights.towers import can_stand_for_whole, name_modules_for_both, named_for


def _once_imported(is_available: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: "bitsandbytes" in sys.modules and is_available()


# PEFT imports bitsandbytes to ask whether a layer is one of its kinds. That takes seconds, and may fetch a kernel from
# the Hub. Until something else has imported it, no layer can be.
for _name in {"is_bnb_available", "is_bnb_4bit_available"} & set(vars(peft.tuners.lora.model)):
    setattr(peft.tuners.lora.model, _name, _once_imported(getattr(peft.tuners.lora.model, _name)))


def attach(network: Any, config: Any) -> Any:
    """Add a new adapter. Its weights are fp32, whatever the base's are."""
    if can_stand_for_whole(network):
        name_modules_for_both(config, network)
    try:
        adapted = get_peft_model(network, config)
    except (ValueError, TypeError, NotImplementedError) as error:
        cause = f"PEFT refuses these settings ({first_line(error)})."
        raise InputError("lora", cause, "Change them.", key="lora") from None
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapted


def stored_config(folder: str | Path) -> Any:
    config = LoraConfig.from_pretrained(str(folder))
    config.inference_mode = False
    return config


def load_adapter_weights(network: Any, weights: dict[str, Any], folder: str | Path, *, partial: bool = False) -> None:
    try:
        report = set_peft_model_state_dict(network, named_for(network, weights))
    except (RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:250]
        raise InputError(folder, f"does not fit the base model ({cause}).", "Name its base with --model.") from None
    missing = [] if partial else [key for key in report.missing_keys if ".lora_" in key]
    if wrong := [*report.unexpected_keys, *missing]:
        raise InputError(folder, f"does not fit the base model at {wrong[0]}.", "Name its base with --model.")


def read_adapter_weights(folder: str | Path) -> dict[str, Any]:
    try:
        return dict(load_peft_weights(str(folder), device="cpu"))
    except Exception as error:  # Each file format raises its own.
        cause = f"its adapter weights cannot be read ({first_line(error)})."
        raise InputError(folder, cause, "Check the files.") from None


def attach_stored(network: Any, folder: str | Path) -> Any:
    adapted = attach(network, stored_config(folder))
    load_adapter_weights(adapted, read_adapter_weights(folder), folder)
    return adapted


def copy_sharing_weights(network: Any, adapter: str | None) -> Any:
    """A network for `adapter` to be attached to. It has its own tensors only where the adapter may overwrite them."""
    overwrites = adapter is not None and not all(".lora_" in name for name in read_adapter_weights(adapter))
    tables = {id(layer.weight) for layer in (network.get_input_embeddings(), network.get_output_embeddings())}
    shared: dict[int, Any] = {}
    for parameter in network.parameters():
        if type(parameter) is not nn.Parameter:  # It is quantized, and carries its own state.
            shared[id(parameter)] = parameter
        elif not (overwrites and (parameter.ndim == 1 or id(parameter) in tables)):
            shared[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False)
    return deepcopy(network, shared)
