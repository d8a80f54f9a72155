"""Luthier's own model, probe and step on fake tensors, with a count of the bytes that are alive.

Autograd needs a CUDA build even for fake CUDA tensors, so they are a CPU's, with the kernels and chunks of a GPU.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, distributed, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from luthier.hardware.world import World
from luthier.kernels.table import TABLE
from luthier.model.building import build_model
from luthier.model.packed_step import packer_for
from luthier.model.probe import choose_fast_paths
from luthier.model.root import LOGITS_PER_CHUNK
from luthier.training.language_learner import Accumulator
from luthier.training.optimizers import Updater
from luthier.training.plan import Plan

BYTES_PER_4_BITS = 0.5 + 1 / 64 + 4 / 64 / 256
"""With the scales of double quantization."""
NEEDS_CONTENT = {
    "luthier.model.probe.difference": lambda *_: 0.0,
    "luthier.model.probe.measure_head": lambda *_: (1.0, None),
    "luthier.model.building._frozen_untrained_rows": lambda *_: [],
    "luthier.model.building.weights_digest": lambda *_: None,
    "luthier.model.sharding.release_pages": lambda *_: None,
    "luthier.kernels.layers._gain_offset": lambda *_: 0.0,
    "luthier.kernels.layers._can_be_undone": lambda *_: False,
    "luthier.hardware.world.World.gather": lambda _, own: [own],
    "torch.nn.Module.to": lambda module, *_, **__: module,  # PEFT's adapters begin as they end: in fp32, here.
}
"""What reads a tensor's values, or a real device, and the answer that it would give for a Llama."""


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0
        self.counts = True

    def set_size(self, key: int, size: int) -> None:
        self.now += size - self.sizes.pop(key, 0)
        self.peak = max(self.peak, self.now)
        self.sizes[key] = size

    def _forget(self, key: int) -> None:
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if not all(kind in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # A sharded tensor, which comes back as its local part.
        results = operation(*arguments, **(options or {}))
        for each in tree_leaves(results) if self.counts else ():
            if isinstance(each, Tensor) and id(storage := each.untyped_storage()) not in self.sizes:
                self.set_size(id(storage), storage.nbytes())
                weakref.finalize(storage, self._forget, id(storage))
        return results

    @contextmanager
    def following_sharding(self) -> Iterator[None]:
        """FSDP frees gathered weights by resizing their storage, and works out shapes on whole fake tensors."""
        resize, propagate = torch.UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

        def uncounted(*arguments: Any) -> Any:
            with patch.object(self, "counts", False):
                return propagate(*arguments)

        def resized(storage: Any, size: int) -> Any:
            if id(storage) in self.sizes:
                self.set_size(id(storage), size)
            return resize(storage, size)

        with (
            patch.object(torch.UntypedStorage, "resize_", resized),
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted),
        ):
            yield

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.now
        return peak


class Linear4bit(nn.Linear):
    """Stands in for bitsandbytes' layer, which cannot hold a fake tensor: its size, and a wide copy for each use."""

    def quantize(self) -> None:
        self.wide_dtype, packed = self.weight.dtype, int(BYTES_PER_4_BITS * self.weight.numel())
        self.weight = nn.Parameter(torch.empty(packed, dtype=torch.uint8), requires_grad=False)

    def dequantized(self) -> Tensor:
        return torch.empty(self.out_features, self.in_features, dtype=self.wide_dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return checkpoint(lambda rows: nn.functional.linear(rows, self.dequantized()), inputs, use_reentrant=False)


def _dense_weight(layer: Any) -> Tensor:
    return layer.dequantized() if isinstance(layer, Linear4bit) else layer.weight


def _load(model_spec: Any, dtype: Any, *_: Any, quantization: Any, **__: Any) -> Any:
    network = AutoModelForCausalLM.from_config(model_spec.config, dtype=dtype or torch.bfloat16)
    for layer in network.model.modules() if quantization else ():
        if isinstance(layer, nn.Linear):
            layer.__class__ = Linear4bit
            layer.quantize()
    return network


@contextmanager
def card(memory: float) -> Iterator[None]:
    """Make torch answer as for an Ampere card."""
    answers = {
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "fake",
        "get_device_capability": (8, 0),
        "get_device_properties": SimpleNamespace(total_memory=memory, major=8, minor=0),
    }
    with ExitStack() as stack:
        stack.enter_context(patch("luthier.hardware.devices._require_working"))
        for name, answer in answers.items():
            stack.enter_context(patch(f"torch.cuda.{name}", return_value=answer))
        yield


def probe_and_train(plan: Plan) -> dict[str, int]:
    """The first rank's peaks. The optimizer's state is there from the second step on."""
    world, live = World(torch.device("cpu"), 0, plan.hardware["ranks"]), LiveBytes()
    with ExitStack() as stack:
        stack.enter_context(patch.dict(LOGITS_PER_CHUNK, cpu=LOGITS_PER_CHUNK["cuda"]))
        stack.enter_context(patch.dict(TABLE, flash=TABLE["flash"]._replace(applies=lambda _: True)))
        stack.enter_context(patch.dict(TABLE, native=TABLE["native"]._replace(applies=lambda _: False)))
        loading = {
            "luthier.model.building.load_network": _load,
            "luthier.kernels.layers.dense_weight": _dense_weight,
        }
        for target, replacement in (NEEDS_CONTENT | loading).items():
            stack.enter_context(patch(target, replacement))
        if world.size > 1:
            from torch.testing._internal.distributed.fake_pg import FakeStore

            distributed.init_process_group("fake", rank=0, world_size=world.size, store=FakeStore())
            mesh = init_device_mesh("cpu", (world.size,))  # It needs real tensors.
            stack.enter_context(patch("torch.distributed.device_mesh.init_device_mesh", return_value=mesh))
        for manager in (FakeTensorMode(allow_non_fake_inputs=True), live, live.following_sharding()):
            stack.enter_context(manager)
        model, _ = build_model(plan.recipe, plan.model_spec, world)
        live.take_peak()
        if notices := choose_fast_paths(model, plan.corpus.longest, remember=False):
            raise RuntimeError(notices)
        probe_bytes, updater = live.take_peak(), Updater(model.train(), plan.recipe.optimizer)
        accumulator = Accumulator(model, plan.objective, packer_for(model))
        packed = accumulator.lay_out(plan.sampled_steps[0])
        packed = packed._replace(
            batches=sorted(packed.batches, key=lambda each: each.tokens.numel())[-2:], filler_packs=0
        )
        for _ in range(2):
            accumulator.run_packs(packed, 1.0)
            updater.update(1e-4, 1.0)
        return {
            "probe_bytes": probe_bytes,
            "step_bytes": live.take_peak(),
            "largest_pack": packed.batches[-1].tokens.numel(),
        }
