"""The multiplications that a training step cannot do without, for time estimates and benchmarks."""

from collections.abc import Sequence
from typing import Any

from luthier.sequences.example import Example
from luthier.sequences.packs import tree_packs
from luthier.weights.blueprint import Blueprint
from luthier.weights.towers import tower_names

FORWARD, WITH_INPUT_GRADIENT, WITH_BOTH_GRADIENTS = 2, 4, 6
"""Operations per weight and token."""


def _share_of_experts(blueprint: Blueprint) -> float:
    experts = blueprint.largest("num_local_experts", "num_experts", "n_routed_experts")
    return (blueprint.experts_per_token or experts) / experts if experts else 1.0


def useful_flops(
    skeleton: Any, blueprint: Blueprint, steps: Sequence[Sequence[Example]], *, trains: bool = True
) -> float:
    """A step's mean FLOPs. A shared token counts once, the head where it is scored, and attention on ancestors."""

    def cost(weight: Any) -> int:
        passes = FORWARD if not trains else WITH_BOTH_GRADIENTS if weight.requires_grad else WITH_INPUT_GRADIENT
        return int(passes * weight.numel())

    head, share = skeleton.get_output_embeddings().weight, _share_of_experts(blueprint)
    towers = tuple(f".{name}." for name in tower_names(skeleton))
    per_token = sum(
        cost(weight) * (share if ".experts." in name else 1)
        for name, weight in skeleton.named_parameters()
        if weight.ndim > 1 and not any(word in f".{name}" for word in ("embed", "lm_head", "wte", "wpe", *towers))
    )
    query_width = blueprint.heads * blueprint.head_width
    per_pair = 2 * (WITH_BOTH_GRADIENTS if trains else FORWARD) * query_width * len(blueprint.layers)
    total = 0.0
    for examples in steps:
        (pack,) = tree_packs(examples, sum(map(len, examples)))
        scored, pairs = len(set(pack.targets.slots.tolist())), int((pack.positions + 1).sum())
        total += per_token * pack.tokens.size + cost(head) * scored + per_pair * pairs
    return total / len(steps)
