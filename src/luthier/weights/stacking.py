"""Going on from an adapter with other LoRA settings.

The earlier factors stay frozen, side by side with the new ones, in one adapter whose rank is the sum. That equals
merging first, but rounds nothing, works on a 4-bit base, and leaves a small adapter for the original model.
"""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from luthier.weights.adapter_files import attach, load_adapter_weights, read_adapter_weights
from luthier.weights.towers import named_for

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
        extras = {
            name: shape for name, shape in trained.items() if not re.search(r"\.lora_[AB]\.default\.weight$", name)
        }
        plain = all("trainable_tokens" in name for name in extras) and not config.target_parameters
        return cls(
            layout, extras, config.trainable_token_indices, plain and config.init_lora_weights in (True, "gaussian")
        )


def way_to_continue(earlier: Outline, new: Outline) -> Literal["continue", "stack", "merge"]:
    if earlier == new:
        return "continue"
    return "stack" if earlier.plain and new.plain and earlier.rows in (None, new.rows) else "merge"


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
    names = list(earlier | new)
    ranks = {name: earlier.get(name, (0, 0))[0] + new.get(name, (0, 0))[0] for name in names}
    scalings = {name: (new.get(name) or earlier[name])[1] for name in names}
    config = deepcopy(config)
    config.target_modules, config.use_rslora = set(names), False
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    config.rank_pattern = _patterns(ranks)
    config.alpha_pattern = _patterns({name: scalings[name] * ranks[name] for name in names})
    adapted, weights = attach(network, config), named_for(network, read_adapter_weights(folder))
    for name, (rank, scaling) in earlier.items():
        layer = network.get_submodule(name)
        for factors, letter, axis, factor in (
            (layer.lora_A, "A", 0, 1.0),
            (layer.lora_B, "B", 1, scaling / scalings[name]),
        ):
            fresh = factors["default"].weight
            frozen = weights.pop(f"base_model.model.{name}.lora_{letter}.weight").to(fresh) * factor
            if name in new:
                factors["default"] = StackedFactor(
                    frozen, fresh.detach().narrow(axis, rank, new[name][0]).clone(), axis
                )
            else:
                fresh.requires_grad_(False).copy_(frozen)
    if weights:
        load_adapter_weights(adapted, weights, folder, partial=True)
    return adapted
