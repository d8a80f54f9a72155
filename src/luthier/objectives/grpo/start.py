"""The weights that a stage began with, lent to the model for a pass. Only the trained ones are kept twice."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from luthier.model.building import build_model
from luthier.model.root import Model
from luthier.objectives.objective import StageContext

Weights = dict[str, Tensor]


def copy_of(model: Model) -> Weights:
    return {name: each.detach().clone() for name, each in model.trainable().items()}


def loaded_again(stage: StageContext) -> Weights:
    """For a fully tuned model that resumes from its checkpoint, and so never holds them."""
    weights = copy_of(build_model(stage.recipe, stage.blueprint, stage.world, stage.start)[0])
    gc.collect()
    return weights


@torch.no_grad()
def _exchange(model: Model, weights: Weights) -> None:
    """In place, since CUDA graphs and sharding hold on to the parameters' memory."""
    if model.sharded:
        model.reshard()  # type: ignore[operator]
    for name, parameter in model.trainable().items():
        own = parameter.clone()
        parameter.copy_(weights[name])
        weights[name].copy_(own)


@contextmanager
def using(model: Model, weights: Weights) -> Iterator[None]:
    _exchange(model, weights)
    try:
        yield
    finally:
        _exchange(model, weights)
