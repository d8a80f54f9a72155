"""Resolving the runtime: the precision and the matmul library, where the user left them to Luthier."""

import torch

from luthier.hardware.timing import NARROWEST_TIMED, fastest_products
from luthier.recipe.resolved import ResolvedRuntime, narrowed
from luthier.recipe.schema import Runtime
from luthier.weights.blueprint import Blueprint

FROZEN_PACK_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 8192}
"""For a model that is not trained. Training fits its packs to the memory."""


def _products(runtime: Runtime, width: int, device: torch.device) -> tuple[str, str]:
    precision, matmul = str(runtime.precision), str(runtime.matmul)
    if precision == "auto" or (precision, matmul) == ("fp32", "auto"):
        fastest_precision, fastest_matmul = fastest_products(device, width)
        precision = fastest_precision if precision == "auto" else precision
        matmul = (fastest_matmul if matmul == "auto" else matmul) if precision == "fp32" else "default"
    return precision, matmul if matmul != "auto" and device.type == "cpu" else "default"


def resolve_runtime(
    runtime: Runtime, blueprint: Blueprint, device: torch.device, notices: list[str]
) -> ResolvedRuntime:
    return resolve_for_width(runtime, blueprint.width, device, notices)


def resolve_for_width(runtime: Runtime, width: int, device: torch.device, notices: list[str]) -> ResolvedRuntime:
    if (
        runtime.precision in ("bf16", "fp16")
        and device.type == "cpu"
        and width >= NARROWEST_TIMED
        and fastest_products(device, width)[0] != runtime.precision
    ):
        notices.append(
            f"{runtime.precision} is not the fastest precision on this processor; --precision auto may be much faster."
        )
    precision, matmul = _products(runtime, width, device)
    pack_tokens, recomputes = (
        runtime.pack_tokens or FROZEN_PACK_TOKENS[device.type],
        bool(runtime.activation_checkpointing),
    )
    choices = {
        "precision": precision,
        "matmul": matmul,
        "pack_tokens": pack_tokens,
        "activation_checkpointing": recomputes,
    }
    return narrowed(runtime, ResolvedRuntime, **choices)
