"""Filling in the precision and the matmul library where the user left them to Luthier."""

import torch

from luthier.kernels.hardware import NARROWEST_TIMED, fastest_products
from luthier.model.blueprint import Blueprint
from luthier.recipe.schema import Runtime


def with_precision(runtime: Runtime, blueprint: Blueprint, device: torch.device, notices: list[str]) -> Runtime:
    if (
        runtime.precision in ("bf16", "fp16")
        and device.type == "cpu"
        and blueprint.width >= NARROWEST_TIMED
        and fastest_products(device, blueprint.width)[0] != runtime.precision
    ):
        notices.append(
            f"{runtime.precision} is not the fastest precision on this processor; --precision auto may be much faster."
        )
    if runtime.precision != "auto" and (runtime.matmul != "auto" or runtime.precision != "fp32"):
        return runtime.replace(matmul="default" if runtime.matmul == "auto" or device.type != "cpu" else runtime.matmul)
    precision, matmul = fastest_products(device, blueprint.width)
    precision = precision if runtime.precision == "auto" else runtime.precision
    matmul = matmul if runtime.matmul == "auto" else runtime.matmul
    return runtime.replace(
        precision=precision, matmul=matmul if precision == "fp32" and device.type == "cpu" else "default"
    )
