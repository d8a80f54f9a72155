"""AdamW's step and the gradient's norm on the CPU kernels. The state stays torch's, so checkpoints are the same."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from luthier.kernels.cpu.library import Array, kernels


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_contiguous()


def _flat(tensor: Tensor) -> Array:
    return tensor.numpy(force=True).ravel()


def total_norm(tensors: Sequence[Tensor]) -> float:
    return float(kernels().sum_of_squares([_flat(each.float()) for each in tensors]) ** 0.5)


class NativeAdamW:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._views: dict[int, tuple[int, tuple[Array, ...]]] = {}

    def _arrays(self, parameter: Tensor) -> tuple[Array, ...] | None:
        """The weights and their state, once torch has made that."""
        address, arrays = self._views.get(id(parameter), (0, None))
        if address != parameter.data_ptr():
            state = self._optimizer.state.get(parameter)
            tensors = [parameter, *(state[name] for name in ("exp_avg", "exp_avg_sq", "step"))] if state else []
            if not tensors or not all(map(_is_plain, tensors)):
                return None
            arrays = tuple(map(_flat, tensors))
            self._views[id(parameter)] = parameter.data_ptr(), arrays
        return arrays

    def step(self, grad_factor: float) -> bool:
        """Take a step on the gradients times that factor. If it returns false, nothing was done, and torch has to."""
        calls = []
        for group in self._optimizer.param_groups:
            found = [(self._arrays(each), _flat(each.grad)) for each in group["params"] if each.grad is not None]
            tensors = [(*arrays, grad) for arrays, grad in found if arrays]
            if len(tensors) < len(found):
                return False
            calls.append((tensors, group["lr"], *group["betas"], group["eps"], group["weight_decay"], grad_factor))
        for arguments in calls:
            kernels().adamw(*arguments)
        return True
