"""Loading weights and making the right ones trainable."""

from copy import deepcopy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from luthier.errors import InputError, first_line
from luthier.kernels.hardware import DTYPES
from luthier.model.adapters import add_lora
from luthier.model.blueprint import Blueprint
from luthier.model.root import Model
from luthier.recipe.schema import Recipe


def load_network(blueprint: Blueprint, dtype: torch.dtype, device: torch.device) -> Any:
    spec = blueprint.spec
    # SDPA would silently leave out a soft cap on attention scores.
    capped = getattr(blueprint.text_config, "attn_logit_softcapping", None)
    try:
        network, report = AutoModelForCausalLM.from_pretrained(
            spec.name,
            config=deepcopy(blueprint.config),
            revision=blueprint.revision,
            dtype=dtype,
            device_map=None if device.type == "cpu" else {"": device},
            attn_implementation="eager" if capped else None,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # The Hub client and each file format raise their own.
        raise InputError(f"{spec.name}: its weights cannot be loaded ({first_line(error)}). Check the files.") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{spec.name}: has no weights for {missing[0]} and {len(missing) - 1} others. Check the files."
        )
    return network


def build_model(recipe: Recipe, blueprint: Blueprint, device: torch.device) -> Model:
    dtype = DTYPES[recipe.runtime.precision]
    network = load_network(blueprint, torch.float32 if recipe.method == "full" else dtype, device)
    torch.manual_seed(recipe.training.seed)
    if recipe.method != "full":
        network = add_lora(network, recipe.lora)
    return Model(network, blueprint, recipe.runtime, device)


def build_skeleton(recipe: Recipe, blueprint: Blueprint) -> Any:
    """The network with shapes but no weights, to count parameters and to find wrong settings early."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(deepcopy(blueprint.config), trust_remote_code=False)
        return network if recipe.method == "full" else add_lora(network, recipe.lora)
