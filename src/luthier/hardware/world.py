"""The device and the other ranks. One process is a world of one."""

import os
import re
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from luthier.errors import RunError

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


SILENT_SECONDS, HAS_LEFT = 300, 2**40
START_AGAIN = "Start the job again to go on from what was saved."
LOST_CONNECTION = re.compile(r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited")
"""As gloo and NCCL say it."""


def lost_rank(error: Exception) -> RunError | None:
    """What to tell, if the error means that another rank has gone."""
    if isinstance(error, RuntimeError) and LOST_CONNECTION.search(str(error)):
        return RunError(f"Another rank has ended, or its machine is lost. Its own log may say why. {START_AGAIN}")
    return None


@contextmanager
def _watching_next_rank(world: World) -> Iterator[None]:
    """End this process if the next rank falls silent. A machine that loses its power or its link closes no socket.

    Each rank counts up in the launcher's store. Asking the store can hang too, so another thread keeps the time.
    """
    limit, other = float(os.environ.get("LUTHIER_SILENT_SECONDS", SILENT_SECONDS)), (world.rank + 1) % world.size
    store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    name, heard, is_over = world.broadcast(uuid.uuid4().hex), threading.Event(), threading.Event()

    def count() -> None:
        last = 0
        with suppress(RuntimeError):  # Without the store there is silence.
            while not is_over.wait(limit / 20):
                store.add(f"{name}/{world.rank}", 1)
                if (now := store.add(f"{name}/{other}", 0)) > last or now >= HAS_LEFT:
                    last = now
                    heard.set()
            store.add(f"{name}/{world.rank}", HAS_LEFT)

    def keep_time() -> None:
        while heard.wait(limit):
            heard.clear()
        if not is_over.is_set():
            cause = f"Rank {other} has been silent for {limit:g} seconds, so its machine or its link is lost."
            os.write(2, f"{cause} {START_AGAIN}\n".encode())
            os._exit(1)  # The main thread waits in a collective, where nothing can interrupt it.

    (counter := threading.Thread(target=count, daemon=True)).start()
    threading.Thread(target=keep_time, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        counter.join(5)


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
    world = World(device, rank, size)
    with _watching_next_rank(world) if method == "env://" and world.local[1] < size else nullcontext():
        try:
            yield world
        except RuntimeError as error:
            if failure := lost_rank(error):
                raise failure from None
            raise
    distributed.destroy_process_group()  # Not after an error, when it could wait for a dead rank.
