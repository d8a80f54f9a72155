"""Examples, models and single steps, for tests below the verbs."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import plain_loss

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
