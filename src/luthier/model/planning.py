"""What follows from a model and a recipe before weights load: length limits, arithmetic and notices."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch

from luthier.errors import InputError
from luthier.recipe.resolved import ResolvedData, resolve_data
from luthier.recipe.schema import Data, Recipe
from luthier.sequences.packs import tree_packs
from luthier.sequences.rows import Example
from luthier.weights.model_spec import ModelSpec
from luthier.weights.towers import layer_weights

SHORTEST_WINDOW = 8


def with_lengths(data: Data, model_spec: ModelSpec, notices: list[str]) -> ResolvedData:
    if model_spec.is_encoder:
        longest = model_spec.positions or math.inf
        if data.max_length and not SHORTEST_WINDOW <= data.max_length <= longest:
            cause = f"is an encoder's window, and this one's can have from {SHORTEST_WINDOW} to {longest:,} tokens."
            fix = "Leave it out: a longer text is read in several windows."
            raise InputError(f"--max-length {data.max_length}", cause, fix, key="data.max_length")
        return resolve_data(data, model_spec.window)
    context = model_spec.context
    if context and data.max_length and data.max_length > context:
        if not model_spec.ropes:
            cause = f"the model has only {context:,} positions."
            raise InputError(f"--max-length {data.max_length}", cause, "Lower it.", key="data.max_length")
        if not any(rope.get("factor") for rope in model_spec.ropes):
            notices.append(f"--max-length is beyond the {context:,} positions that the model was trained for.")
    return resolve_data(data, context)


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


def _kernel_notices(model_spec: ModelSpec, device: torch.device) -> list[str]:
    """Transformers warns of this too, but among much else that is silenced."""
    wanted = next((each for key, each in KERNELS_BY_SETTING.items() if model_spec.largest(key)), {})
    if not model_spec.has_recurrent_layers or not wanted:
        return []
    slow = "This model's recurrent layers run in plain PyTorch, which is right but slow"
    if device.type != "cuda":
        return [f"{slow}. Their fast kernels need a CUDA GPU."]
    missing = [package for module, package in wanted.items() if find_spec(module) is None]
    return [f"{slow}. For their kernels: pip install {' '.join(missing)}"] if missing else []


def architecture_notices(recipe: Recipe, model_spec: ModelSpec, skeleton: Any, device: torch.device) -> list[str]:
    return [*_expert_notices(recipe, skeleton), *_kernel_notices(model_spec, device)]


FORWARD, WITH_INPUT_GRADIENT, WITH_BOTH_GRADIENTS = 2, 4, 6
"""Operations per weight and token."""


def useful_flops(
    skeleton: Any, model_spec: ModelSpec, steps: Sequence[Sequence[Example]], *, trains: bool = True
) -> float:
    """A step's mean FLOPs. A shared token counts once, the head where it is scored, and attention on ancestors."""

    def cost(weight: Any) -> int:
        passes = FORWARD if not trains else WITH_BOTH_GRADIENTS if weight.requires_grad else WITH_INPUT_GRADIENT
        return int(passes * weight.numel())

    head = skeleton.get_output_embeddings().weight
    experts = model_spec.largest("num_local_experts", "num_experts", "n_routed_experts")
    share = (model_spec.experts_per_token or experts) / experts if experts else 1.0
    layers = {name: weight for name, weight in layer_weights(skeleton).items() if weight.ndim > 1}
    per_token = sum(cost(weight) * (share if ".experts." in name else 1) for name, weight in layers.items())
    query_width = model_spec.heads * model_spec.head_width
    per_pair = 2 * (WITH_BOTH_GRADIENTS if trains else FORWARD) * query_width * len(model_spec.layers)
    total = 0.0
    for examples in steps:
        (pack,) = tree_packs(examples, sum(map(len, examples)))
        scored, pairs = len(set(pack.targets.slots.tolist())), int((pack.positions + 1).sum())
        total += per_token * pack.tokens.size + cost(head) * scored + per_pair * pairs
    return total / len(steps)
