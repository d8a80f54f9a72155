"""Luthier's own probe, steps and decoding on fake tensors, with a count of bytes, operations and waits for the device.

Autograd needs a real GPU even for fake CUDA tensors, so they are a CPU's, with the kernels and sizes of a GPU.
"""

import gc
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from luthier.evaluation.answering import Answerer
from luthier.generation import running
from luthier.generation.engine import Engine
from luthier.generation.jobs import Job, LabelSearch, LabelTree, Sampling
from luthier.hardware.world import World
from luthier.kernels.table import TABLE
from luthier.model.building import build_frozen, build_model
from luthier.model.packed_step import packer_for
from luthier.model.probe import choose_fast_paths
from luthier.model.root import LOGITS_PER_CHUNK, Model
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
    "luthier.generation.engine.difference": lambda *_: 0.0,
    "luthier.generation.engine.remembered": lambda *given: given[-1](),
    "luthier.hardware.world.World.gather": lambda _, own: [own],
    "torch.nn.Module.to": lambda module, *_, **__: module,  # PEFT's adapters begin as they end: in fp32, here.
}
"""What reads a tensor's values, or a real device, and the answer that it would give for a Llama."""


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = self.operations = 0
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
        self.operations += operation.namespace == "aten"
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


class Waits(TorchFunctionMode):
    """Counts the times that the host would wait for a value, and gives it zeros. Token 0 ends no answer."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = function.__name__
        if name not in ("tolist", "item", "numpy", "__float__", "__int__", "__bool__"):
            return function(*arguments, **(options or {}))
        self.count += 1
        kind = float if arguments[0].is_floating_point() else bool if arguments[0].dtype == torch.bool else int
        zeros = np.zeros(arguments[0].shape, kind)
        return zeros if name == "numpy" else getattr(zeros, name)()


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
    network = AutoModelForCausalLM.from_config(deepcopy(model_spec.config), dtype=dtype or torch.bfloat16)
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


@contextmanager
def _as_on_the_gpu(plan: Plan, world: World, live: LiveBytes) -> Iterator[None]:
    with ExitStack() as stack:
        for table in (
            LOGITS_PER_CHUNK,
            running.LONGEST_OWN_PROMPT,
            running.FEWEST_SAVED,
            running.MOST_ROWS,
            running.PASS_TOKENS,
        ):
            stack.enter_context(patch.dict(table, cpu=table["cuda"]))
        stack.enter_context(patch.dict(TABLE, flash=TABLE["flash"]._replace(applies=lambda _: True)))
        stack.enter_context(patch.dict(TABLE, native=TABLE["native"]._replace(applies=lambda _: False)))
        replacements = {
            "torch._subclasses.fake_tensor.FakeTensor.tolist": Tensor.tolist,  # Its own reads number by number.
            "luthier.model.building.load_network": _load,
            "luthier.kernels.layers.dense_weight": _dense_weight,
            "luthier.kernels.cached_attention.TUNED_ON": (),
            "luthier.generation.drawing.DRAWS_TOGETHER_ON": ("cpu",),
            "luthier.generation.running.CPU_TOKENS": math.inf,
            "luthier.generation.running.memory_limit": lambda *_: plan.hardware["memory_limit_bytes"],
            "luthier.generation.running.memory_in_use": lambda _: live.now,
        }
        for target, replacement in (NEEDS_CONTENT | replacements).items():
            stack.enter_context(patch(target, replacement))
        if world.size > 1:
            from torch.testing._internal.distributed.fake_pg import FakeStore

            distributed.init_process_group("fake", rank=0, world_size=world.size, store=FakeStore())
            mesh = init_device_mesh("cpu", (world.size,))  # It needs real tensors.
            stack.enter_context(patch("torch.distributed.device_mesh.init_device_mesh", return_value=mesh))
        for manager in (FakeTensorMode(allow_non_fake_inputs=True), live, live.following_sharding()):
            stack.enter_context(manager)
        yield


def _cost(work: Callable[[], Any], live: LiveBytes) -> tuple[int, int]:
    """Its operations and its waits."""
    before = live.operations
    with Waits() as waits:
        work()
    return live.operations - before, waits.count


def _train(model: Model, plan: Plan, updater: Updater, live: LiveBytes) -> dict[str, Any]:
    """The optimizer's state is there from the second step on."""
    accumulator = Accumulator(model, plan.objective, packer_for(model))
    groups = plan.sampled_steps[0]
    packed = accumulator.lay_out(groups)
    largest = sorted(packed.batches, key=lambda each: each.tokens.numel())[-2:]

    def step(packed: Any) -> None:
        accumulator.accumulate(packed._replace(filler_packs=0), 1.0)
        updater.update(1e-4, updater.gradient_norm())

    for _ in range(2):
        _cost(lambda: step(packed._replace(batches=largest)), live)
    found = {"step_bytes": live.take_peak(), "largest_pack": largest[-1].tokens.numel()}
    costs = [
        _cost(lambda rows=rows: step(accumulator.lay_out(groups[:rows])), live) for rows in (2, 8) * (not model.sharded)
    ]
    return found | {"step_costs": costs}


def _decode(model: Model, jobs: Sequence[Job], live: LiveBytes) -> tuple[int, tuple[int, int]]:
    """Until the batch is full and has read its prompts. Returns its rows, and the cost of its next step."""
    with Waits():
        engine = Engine(model)
        if engine.notices:
            raise RuntimeError(engine.notices)
        for job in jobs:
            engine.add(job)
        batch, before = engine.batch, -math.inf
        while batch.computed_tokens - before > len(batch.rows) > 0 or before < 0:
            before = batch.computed_tokens
            engine.step()
    return len(batch.rows), _cost(engine.step, live)


LONG_PROMPT, ANSWER_TOKENS = 8000, 512


def _prompts(count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(3, 1000, (count, length)).tolist()


def _judge(model: Model, plan: Plan, live: LiveBytes) -> dict[str, Any]:
    """What the verdict asks of the model, while the optimizer's state is still there."""
    answerer = Answerer(model, plan.prompting)
    _cost(lambda: answerer.score(plan.sampled_steps[0]), live)
    found = [
        _decode(model, [answerer.job(prompt, ANSWER_TOKENS) for prompt in _prompts(count, length)], live)
        for count, length in ((4, 100), (300, 100), (1, LONG_PROMPT))
    ]
    return {"verdict_bytes": live.take_peak(), "decoded_rows": found[1][0], "decoding_costs": [x[1] for x in found[:2]]}


def _predict(plan: Plan, live: LiveBytes) -> dict[str, Any]:
    model = build_frozen(plan.model_spec, plan.runtime, torch.device("cpu"), plan.recipe.applied_quantization)
    choose_fast_paths(model, None, remember=False)
    live.take_peak()
    labels = LabelTree([(first, second, third, 2) for first in range(3, 9) for second in (3, 4) for third in (3, 4)])
    _decode(model, [LabelSearch(prompt, Sampling(), str, labels) for prompt in _prompts(300, 100)], live)
    return {"predict_bytes": live.take_peak()}


def whole_run(plan: Plan) -> dict[str, Any]:
    """The first rank's peaks. A sharded model answers through Transformers, which fake tensors cannot drive."""
    world, live = World(torch.device("cpu"), 0, plan.hardware["ranks"]), LiveBytes()
    with _as_on_the_gpu(plan, world, live):
        model, _ = build_model(plan.recipe, plan.model_spec, world)
        live.take_peak()
        if notices := choose_fast_paths(model, plan.corpus.longest, remember=False):
            raise RuntimeError(notices)
        found = {"probe_bytes": live.take_peak()}
        updater = Updater(model.train(), plan.recipe.optimizer)
        found |= _train(model, plan, updater, live)
        if model.sharded:
            return found
        found |= _judge(model, plan, live)
        del model, updater
        gc.collect()
        return found | _predict(plan, live)
