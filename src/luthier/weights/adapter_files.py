"""Putting a PEFT adapter on a network: a new one, one from its folder, or a new one stacked on that."""

import re
import sys
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import peft.tuners.lora.model
import torch
from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn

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


def _load_weights(network: Any, weights: dict[str, Any], folder: str | Path, *, partial: bool = False) -> None:
    try:
        report = set_peft_model_state_dict(network, named_for(network, weights))
    except (RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:250]
        raise InputError(folder, f"does not fit the base model ({cause}).", "Name its base with --model.") from None
    missing = [] if partial else [key for key in report.missing_keys if ".lora_" in key]
    if wrong := [*report.unexpected_keys, *missing]:
        raise InputError(folder, f"does not fit the base model at {wrong[0]}.", "Name its base with --model.")


def _read_weights(folder: str | Path) -> dict[str, Any]:
    try:
        return dict(load_peft_weights(str(folder), device="cpu"))
    except Exception as error:  # Each file format raises its own.
        cause = f"its adapter weights cannot be read ({first_line(error)})."
        raise InputError(folder, cause, "Check the files.") from None


def attach_stored(network: Any, folder: str | Path, config: Any = None) -> Any:
    adapted = attach(network, config or stored_config(folder))
    _load_weights(adapted, _read_weights(folder), folder)
    return adapted


def copy_sharing_weights(network: Any, adapter: str | None) -> Any:
    """A network for `adapter` to be attached to. It has its own tensors only where the adapter may overwrite them."""
    overwrites = adapter is not None and not all(".lora_" in name for name in _read_weights(adapter))
    tables = {id(layer.weight) for layer in (network.get_input_embeddings(), network.get_output_embeddings())}
    shared: dict[int, Any] = {}
    for parameter in network.parameters():
        if type(parameter) is not nn.Parameter:  # It is quantized, and carries its own state.
            shared[id(parameter)] = parameter
        elif not (overwrites and (parameter.ndim == 1 or id(parameter) in tables)):
            shared[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False)
    return deepcopy(network, shared)


FACTOR = re.compile(r"\.lora_[AB]\.default\.weight$")
Layout = dict[str, tuple[int, float]]
"""Each adapted layer's rank and scaling."""


class Outline(NamedTuple):
    layout: Layout
    extras: dict[str, Any]
    """Everything else that is trained, by name and shape."""
    rows: Any
    plain: bool

    @classmethod
    def of(cls, adapted: Any) -> "Outline":
        config = adapted.peft_config["default"]
        layers = {name: each for name, each in adapted.get_base_model().named_modules() if hasattr(each, "lora_A")}
        layout = {name: (layer.r["default"], float(layer.scaling["default"])) for name, layer in layers.items()}
        trained = {name: each.shape for name, each in adapted.named_parameters() if each.requires_grad}
        extras = {name: shape for name, shape in trained.items() if not FACTOR.search(name)}
        plain = all("trainable_tokens" in name for name in extras) and not config.target_parameters
        starts_plainly = config.init_lora_weights in (True, "gaussian")
        return cls(layout, extras, config.trainable_token_indices, plain and starts_plainly)


class StackedFactor(nn.Module):
    """One of LoRA's two linear layers, with an earlier adapter's factor frozen beside the new one."""

    bias = None
    frozen: Tensor

    def __init__(self, frozen: Tensor, own: Tensor, rank_axis: int) -> None:
        super().__init__()
        self.register_buffer("frozen", frozen)
        self.own, self.rank_axis = nn.Parameter(own), rank_axis

    @property
    def weight(self) -> Tensor:
        return torch.cat([self.frozen, self.own], self.rank_axis)

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight)


def _patterns(values: dict[str, Any]) -> dict[str, Any]:
    by_leaf = {name.rpartition(".")[2]: value for name, value in values.items()}
    return by_leaf if all(by_leaf[name.rpartition(".")[2]] == value for name, value in values.items()) else values


def stack(network: Any, config: Any, folder: Path, earlier: Layout, new: Layout) -> Any:
    """Go on from an adapter with other LoRA settings.

    The earlier factors stay frozen, side by side with the new ones, in one adapter whose rank is the sum. That equals
    merging first, but rounds nothing, works on a 4-bit base, and leaves a small adapter for the original model.
    """
    names = list(earlier | new)
    ranks = {name: earlier.get(name, (0, 0))[0] + new.get(name, (0, 0))[0] for name in names}
    scalings = {name: (new.get(name) or earlier[name])[1] for name in names}
    config = deepcopy(config)
    config.target_modules, config.use_rslora = set(names), False
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    config.rank_pattern = _patterns(ranks)
    config.alpha_pattern = _patterns({name: scalings[name] * ranks[name] for name in names})
    adapted, weights = attach(network, config), named_for(network, _read_weights(folder))
    for name, (rank, scaling) in earlier.items():
        layer = network.get_submodule(name)
        for letter, axis, factor in (("A", 0, 1.0), ("B", 1, scaling / scalings[name])):
            factors = getattr(layer, f"lora_{letter}")
            fresh = factors["default"].weight
            frozen = weights.pop(f"base_model.model.{name}.lora_{letter}.weight").to(fresh) * factor
            if name in new:
                own = fresh.detach().narrow(axis, rank, new[name][0]).clone()
                factors["default"] = StackedFactor(frozen, own, axis)
            else:
                fresh.requires_grad_(False).copy_(frozen)
    if weights:
        _load_weights(adapted, weights, folder, partial=True)
    return adapted
