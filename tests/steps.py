"""Examples, models and single steps, for tests below the verbs."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import plain_loss
from torch.nn.functional import scaled_dot_product_attention

from luthier.generation.rollouts import TrainerState
from luthier.hardware.world import World
from luthier.model.building import build_model
from luthier.model.packed_step import packer_for
from luthier.model.probe import choose_fast_paths
from luthier.model.runtime import resolve_runtime
from luthier.model.scoring import score_tokens
from luthier.objectives.sft import Supervised
from luthier.recipe.loading import load_recipe
from luthier.recipe.resolved import resolve, resolve_data
from luthier.sequences.rows import Example, singly
from luthier.training.language_learner import Accumulator
from luthier.weights.model_spec import read_model_spec


def example(tokens, prompt=1):
    return Example(np.array(tokens, np.int32), (np.arange(len(tokens)) >= prompt).astype(np.float32))


def resolved(recipe, model_spec):
    """A recipe as the plan leaves it, without any data."""
    runtime = resolve_runtime(recipe.runtime, model_spec, torch.device("cpu"), [])
    return resolve(recipe, resolve_data(recipe.data, None), model_spec.width, 100, "text").replace(runtime=runtime)


def accumulator(model, objective=None, **packing):
    return Accumulator(model, objective or Supervised(), replace(packer_for(model), **packing))


def accumulate(step, groups):
    prepared = step.objective.prepare(step.model, step.packer, groups, TrainerState())
    return step.accumulate(step.lay_out(prepared.groups), prepared.denominator)


def take_gradients(model, examples, objective=None, **packing):
    """A step's terms and counts. Its gradients are left in the model."""
    step = accumulator(model, objective, **packing)
    terms, counts = accumulate(step, singly(examples))
    return terms | counts


def example_losses(model, examples):
    return score_tokens(model, packer_for(model), singly(examples)).losses


def previewed(plan):
    return [Example(np.array(e["tokens"], np.int32), np.array(e["weights"], np.float32)) for e in plan["preview"]]


def awkward_examples():
    tokens = np.random.default_rng(0).integers(0, 300, 200).tolist()
    start = tokens[:9]
    weighted = example(start + tokens[90:110], 3)
    weighted.weights[12:16], weighted.weights[20:] = 0, 0.5
    return [
        example(start + tokens[10:30], 12),
        example(start + tokens[10:30], 12),  # A duplicate.
        example(start + tokens[10:20], 4),  # A prefix of another row.
        example(start + tokens[10:14] + tokens[40:60], 10),
        example([0, 0, *tokens[60:75]]),
        example(tokens[80:82]),
        weighted,
    ]


def load(folder, method="lora", device="cpu", longest=64, **settings):
    overrides = {"runtime.precision": "fp32", "lora.alpha": 32} | settings
    recipe = load_recipe(None, {"model": folder, "method": method}, overrides)
    model_spec = read_model_spec(recipe.model)
    model, _ = build_model(resolved(recipe, model_spec), model_spec, World(torch.device(device)))
    with torch.no_grad():
        for name, parameter in model.trainable().items():
            if "lora_B" in name:
                parameter.normal_(std=0.05)
    reference = deepcopy(model.network)
    reference.config._attn_implementation = "eager"
    return model, reference, choose_fast_paths(model, longest)


def assert_matches(model, reference, examples, **packing):
    reference.zero_grad()
    expected = plain_loss(reference, examples)
    expected.backward()
    stats = take_gradients(model.train(), examples, **packing)
    assert stats["loss"] == pytest.approx(expected.item(), rel=2e-5)
    theirs = {name: each.grad for name, each in reference.named_parameters() if each.requires_grad}
    assert max(grad.abs().max() for grad in theirs.values()) > 1e-3
    torch.testing.assert_close(
        {name: each.grad for name, each in model.trainable().items()}, theirs, rtol=1e-3, atol=2e-5
    )
    return stats


RANDOM = np.random.default_rng(0)
UNRELATED = [example([1, row, *RANDOM.integers(0, 300, size)]) for row, size in enumerate((150, 40, 200))]
RELATED = [example([*UNRELATED[2].tokens, *RANDOM.integers(0, 300, size)], 190) for size in (100, 3, 70)]


class RowByRow:
    """In the place of a kernel that exists only on CUDA, so that what is laid out for it can be checked by value."""

    def __init__(self, calls, scale, window=None):
        self.calls, self.scale, self.window = calls, scale, window or 999

    def attend(self, call, query, key, value):
        sizes, outputs = [edges.diff().tolist() for edges in call.edges[:2]], []
        assert call.edges[2:] == (max(sizes[0]), max(sizes[1]))
        for row in zip(query.split(sizes[0]), key.split(sizes[1]), value.split(sizes[1]), strict=True):
            behind = torch.arange(len(row[1]))[-len(row[0]) :, None] - torch.arange(len(row[1]))
            heads_first, mask = (each.transpose(0, 1) for each in row), (behind >= 0) & (behind < self.window)
            outputs.append(scaled_dot_product_attention(*heads_first, mask, scale=self.scale, enable_gqa=True))
        return torch.cat(outputs, 1).transpose(0, 1).contiguous()

    def forward(self, call, *inputs):
        self.calls.append(len(call.edges[0]) - 1)
        return self.attend(call, *inputs), *torch.zeros(3)

    def backward(self, call, grad, inputs, *results):
        return torch.autograd.functional.vjp(partial(self.attend, call), inputs, grad)[1]
