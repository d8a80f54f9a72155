"""The device and the other ranks. One process is a world of one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

BUCKET_NUMBERS = 16_000_000
PATIENCE = timedelta(hours=2)
"""Ranks wait for each other while one writes a large model. A dead rank closes its sockets, which shows at once."""


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def local(self) -> tuple[int, int]:
        """This process's rank on its machine, and how many processes the machine has."""
        if self.size == 1:
            return 0, 1
        return int(os.environ.get("LOCAL_RANK", self.rank)), int(os.environ.get("LOCAL_WORLD_SIZE", self.size))

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def largest(self, numbers: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return values.tolist()

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """The first rank's value."""
        return self.gather(value if self.leads else None)[0]

    def wait(self) -> None:
        self.largest([0])

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum gradients over the ranks. It is done once a step, so ranks may run different numbers of packs."""
        if self.size == 1:
            return
        bucket: list[Tensor] = []
        for index, parameter in enumerate(parameters, 1):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            bucket.append(parameter.grad)
            if index == len(parameters) or sum(grad.numel() for grad in bucket) >= BUCKET_NUMBERS:
                totals = self.sum(torch.cat([grad.flatten() for grad in bucket]))
                for grad, total in zip(bucket, totals.split([grad.numel() for grad in bucket]), strict=True):
                    grad.copy_(total.view(grad.shape))
                bucket = []


@contextmanager
def joined_world(device: torch.device) -> Iterator[World]:
    """Join the ranks that torchrun or Luthier's launcher named in the environment, if any."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device)
        return
    rank, backend = int(os.environ["RANK"]), "nccl" if device.type == "cuda" else "gloo"
    method = os.environ.get("LUTHIER_RENDEZVOUS", "env://")
    distributed.init_process_group(backend, method, rank=rank, world_size=size, timeout=PATIENCE)
    yield World(device, rank, size)
    distributed.destroy_process_group()  # Not after an error, when it could wait for a dead rank.
