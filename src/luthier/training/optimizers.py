"""The optimizers, and their state as plain tensors and numbers, so that a checkpoint holds no pickle."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from luthier.model.root import Model
from luthier.model.sharding import laid_out_like, whole
from luthier.recipe.schema import Optimizer
from luthier.weights.loading import decoder_blocks
from luthier.weights.quantization import require_offline
from luthier.weights.tensor_files import TensorFiles


def build_optimizer(model: Model, settings: Optimizer) -> Any:
    parameters, name = list(model.trainable().values()), settings.name
    projected = set()
    if "galore" in name:
        projected = {
            each for block in decoder_blocks(model.transformer) for each in block.parameters() if each.ndim == 2
        }
    galore = {
        "rank": settings.galore.rank,
        "update_proj_gap": settings.galore.update_gap,
        "scale": settings.galore.scale,
        "proj_type": "std",
    }
    faster = {each for key, each in model.trainable().items() if ".lora_B." in key or ".lora_embedding_B." in key}
    matrices, decay = [each for each in parameters if each.ndim > 1], {"weight_decay": settings.weight_decay}
    groups: list[dict[str, Any]] = [
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
        {"params": [each for each in matrices if each not in projected and each not in faster], **decay},
        {"params": [each for each in matrices if each in faster], **decay, "lr_factor": settings.lora_plus or 1},
        {"params": [each for each in matrices if each in projected], **decay, **galore},
    ]
    groups = [group for group in groups if group["params"]]
    adam: dict[str, Any] = {"lr": settings.lr, "betas": settings.betas, "eps": settings.eps}
    if name == "adamw":
        return torch.optim.AdamW(groups, **adam, fused=True)
    if name == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=settings.lr, scale_parameter=False, relative_step=False)
    if "galore" in name:
        import galore_torch

        optimizer = (
            galore_torch.GaLoreAdamW(groups, **adam, no_deprecation_warning=True)
            if name == "galore"
            else galore_torch.GaLoreAdamW8bit(groups, **adam)
        )
        optimizer.register_step_post_hook(_lay_projections_out_as_stored)
        return optimizer
    require_offline("bitsandbytes", "An 8-bit optimizer", "quantization")
    from bitsandbytes import optim

    return (optim.AdamW8bit if name == "adamw_8bit" else optim.PagedAdamW8bit)(groups, **adam)


def _is_projector(value: Any) -> bool:
    return hasattr(value, "ortho_matrix")


def _lay_projections_out_as_stored(optimizer: Any, *_: Any) -> None:
    """Make GaLore's projections contiguous. As views they may round otherwise than a restored copy."""
    for projector in (value for state in optimizer.state.values() for value in state.values() if _is_projector(value)):
        projector.ortho_matrix = projector.ortho_matrix.contiguous()


def describe_state(optimizer: Any, parameters: dict[str, nn.Parameter]) -> dict[str, dict[str, Any]]:
    """The optimizer's state as JSON: numbers as they are, and a marker for each tensor."""
    return {
        name: {
            key: {"stored": "projector" if _is_projector(value) else "tensor"}
            if isinstance(value, Tensor) or _is_projector(value)
            else value
            for key, value in optimizer.state[parameter].items()
        }
        for name, parameter in parameters.items()
        if parameter in optimizer.state
    }


def state_tensors(optimizer: Any, parameters: dict[str, nn.Parameter]) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            value = value.ortho_matrix if _is_projector(value) else value
            if isinstance(value, Tensor):
                yield f"{name}/{key}", whole(value).clone()


def restore_state(
    optimizer: Any,
    parameters: dict[str, nn.Parameter],
    description: dict[str, dict[str, Any]],
    tensors: TensorFiles,
    settings: Optimizer,
) -> None:
    for name, entries in description.items():
        for key, value in entries.items():
            stored = value["stored"] if isinstance(value, dict) else None
            if stored:
                value = laid_out_like(parameters[name], tensors[f"{name}/{key}"])
            if stored == "projector":
                from galore_torch.galore_projector import GaLoreProjector

                matrix, galore = value, settings.galore
                value = GaLoreProjector(galore.rank, update_proj_gap=galore.update_gap, scale=galore.scale)
                value.ortho_matrix = matrix
            optimizer.state[parameters[name]][key] = value
