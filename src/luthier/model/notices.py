"""What a user should know about how this model's architecture meets the recipe."""

from importlib.util import find_spec
from typing import Any

import torch

from luthier.recipe.schema import Recipe
from luthier.weights.blueprint import Blueprint

KERNELS_BY_SETTING = {
    "linear_num_value_heads": {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"},
    "mamba_d_state": {"mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"},
}
"""The modules and packages that Transformers wants for the recurrent layers of a config with that setting."""


def _expert_notices(recipe: Recipe, skeleton: Any) -> list[str]:
    stacks = {name: each for name, each in skeleton.named_parameters() if "experts" in name and each.ndim == 3}
    if recipe.method == "full" or not stacks:
        return []
    share = sum(each.numel() for each in stacks.values()) / sum(each.numel() for each in skeleton.parameters())
    notices = []
    if not any(".base_layer." in name for name in stacks):
        names = ", ".join(sorted({".".join(name.split(".")[-2:]) for name in stacks}))
        notices.append(
            f"The experts, which are {share:.0%} of the weights, get no adapter. To adapt them too, in much more time "
            f"and memory: --set 'lora.options.target_parameters=[{names}]'"
        )
    if recipe.method == "qlora":
        notices.append(f"bitsandbytes cannot quantize the experts, which are {share:.0%} of the weights.")
    return notices


def _kernel_notices(blueprint: Blueprint, device: torch.device) -> list[str]:
    """Transformers warns of this too, but among much else that is silenced."""
    wanted = next((each for key, each in KERNELS_BY_SETTING.items() if blueprint.largest(key)), {})
    if not blueprint.has_recurrent_layers or not wanted:
        return []
    slow = "This model's recurrent layers run in plain PyTorch, which is right but slow"
    if device.type != "cuda":
        return [f"{slow}. Their fast kernels need a CUDA GPU."]
    missing = [package for module, package in wanted.items() if find_spec(module) is None]
    return [f"{slow}. For their kernels: pip install {' '.join(missing)}"] if missing else []


def architecture_notices(recipe: Recipe, blueprint: Blueprint, skeleton: Any, device: torch.device) -> list[str]:
    return [*_expert_notices(recipe, skeleton), *_kernel_notices(blueprint, device)]
