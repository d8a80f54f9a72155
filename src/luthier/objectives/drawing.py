"""Answers from the weights that are being trained, drawn by all ranks together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from luthier.errors import RunError
from luthier.generation.engine import Engine
from luthier.generation.jobs import Sampling
from luthier.generation.prompting import Prompting
from luthier.generation.running import CPU_TOKENS
from luthier.generation.sampling import SampledJob
from luthier.hardware.devices import DTYPES
from luthier.model.root import Model
from luthier.recipe.resolved import ResolvedRuntime
from luthier.rewards.checks import Answer
from luthier.sequences.example import Example
from luthier.weights.blueprint import Blueprint

Result = TypeVar("Result")


def answered(prompt: Sequence[int], answer: Answer) -> Example:
    """The very ids that were drawn: their text may be tokenized otherwise."""
    weights = np.repeat(np.array([0, 1], np.float32), [len(prompt), len(answer.tokens)])
    return Example(np.array([*prompt, *answer.tokens], np.int32), weights)


def drawing_bytes(blueprint: Blueprint, runtime: ResolvedRuntime, tokens: int) -> float:
    """The keys and values of a step's answers. With less memory, fewer are drawn at once."""
    return min(tokens, CPU_TOKENS) * blueprint.cached_per_token * DTYPES[runtime.precision].itemsize


def draw(
    model: Model,
    prompting: Prompting,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    count: int,
    then: Callable[[int, list[Answer]], Result],
) -> list[Result]:
    """What `then` makes of each prompt's `count` answers. It runs on one rank, and all get its result or its error."""
    world, vocabulary = model.world, model.blueprint.vocabulary
    seed, own = (
        int(torch.randint(2**62, ())) if sampling.temperature else 0,
        range(world.rank, len(prompts), world.size),
    )
    sampling = replace(sampling, stop_tokens=prompting.stop_tokens)
    jobs = {
        at: [
            SampledJob(prompt, replace(sampling, seed=[seed, at, number]), prompting.decoder(prompt, vocabulary))
            for number in range(count)
        ]
        for at, prompt in enumerate(prompts)
        if at in own or model.sharded  # Sharded ranks gather weights together, so each draws them all.
    }
    finished = list(Engine(model).in_order(job for each in jobs.values() for job in each))
    found: dict[int, Result] = {}
    failure = next((RunError(f"No answer could be drawn: {job.problem}.") for job in finished if job.problem), None)
    try:
        for at in own if failure is None else ():
            found[at] = then(at, [Answer(job.text, job.tokens, job.finish == "stop") for job in jobs[at]])
    except RunError as error:
        failure = error
    for others, other_failure in world.gather((found, failure)):
        if other_failure:
            raise other_failure
        found = found | others
    return [found[at] for at in range(len(prompts))]
