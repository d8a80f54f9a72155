"""FSDP2. Weights start as a memory map of their file, and are converted and sharded one block at a time."""

from typing import Any

import torch
from torch import Tensor

from luthier.model.root import Model
from luthier.weights.loading import decoder_blocks
from luthier.weights.tensor_files import release_pages


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> Tensor:
    """The whole tensor, on the CPU. Every rank has to ask for a sharded one at the same time."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def laid_out_like(parameter: Any, values: Tensor) -> Tensor:
    if not hasattr(parameter, "device_mesh") or values.shape != parameter.shape:
        return values.to(parameter.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values.clone(), parameter.device_mesh, parameter.placements, src_data_rank=None)


def forget_unfinished_pass(model: Model) -> None:
    """After an error, FSDP believes that the pass goes on. From torch 2.13 it can be told otherwise."""
    if model.sharded and (reset := getattr(model, "reset_iter_state", None)):
        reset()


def shard(model: Model) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(model.device.type, (model.world.size,))
    quantized = {each for each in model.parameters() if not each.is_floating_point()}
    for unit in (*decoder_blocks(model.transformer), model):
        own = [each for each in unit.parameters() if not hasattr(each, "device_mesh") and each not in quantized]
        mapped = [each.data for each in own]
        for parameter in own:
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else model.compute_dtype)
        # Autocast would keep a 16-bit copy of every gathered block. The head sums over chunks, and so stays wide.
        narrows = unit is not model and model.network is model.transformer and model.compute_dtype != torch.float32
        policy = MixedPrecisionPolicy(model.compute_dtype if narrows else None, torch.float32, None, False)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=quantized, mp_policy=policy)
        release_pages(mapped)
    for method in ("plain_loss", "log_probs_and_balance"):
        register_fsdp_forward_method(model, method)
    model.sharded = True
