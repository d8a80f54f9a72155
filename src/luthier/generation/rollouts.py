"""Answers from the weights that are being trained, drawn by all ranks together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch

from luthier.display import counted
from luthier.errors import InputError, RunError
from luthier.generation.engine import Engine
from luthier.generation.episodes import Episode, Player, Start, Toolbox
from luthier.generation.jobs import SampledJob, Sampling
from luthier.generation.prompting import Prompting
from luthier.generation.running import CPU_TOKENS
from luthier.hardware.devices import DTYPES
from luthier.hardware.world import World
from luthier.model.root import Model
from luthier.recipe.resolved import ResolvedRecipe, ResolvedRuntime
from luthier.sequences.rows import Example, Prompt
from luthier.weights.model_spec import ModelSpec

Result = TypeVar("Result")


class TrainerState(NamedTuple):
    """How far a stage is, under the names that TRL's reward functions read."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


class Answer(NamedTuple):
    text: str
    tokens: list[int]
    """As they were drawn, through the stop token."""
    ended: bool
    episode: Episode | None = None
    """If it had tools. The text is then its last reply, and the tokens are those of all its replies."""


def answered(prompt: Sequence[int], answer: Answer) -> Example:
    """The very ids that were drawn: their text may be tokenized otherwise."""
    weights = np.repeat(np.array([0, 1], np.float32), [len(prompt), len(answer.tokens)])
    return Example(np.array([*prompt, *answer.tokens], np.int32), weights)


def _from_all_ranks(world: World, own: Iterator[tuple[int, Result]]) -> list[Result]:
    """Each rank's results in the order of their places. All ranks get the error of any."""
    found, failure = dict[int, Result](), None
    try:
        found.update(own)
    except RunError as error:
        failure = error
    for others, other_failure in world.gather((found, failure)):
        if other_failure:
            raise other_failure
        found = found | others
    return [found[at] for at in range(len(found))]


def _step_seed(sampling: Sampling) -> int:
    return int(torch.randint(2**62, ())) if sampling.temperature else 0


def draw(
    model: Model,
    prompting: Prompting,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    count: int,
    then: Callable[[int, list[Answer]], Result],
) -> list[Result]:
    """What `then` makes of each prompt's `count` answers. It runs on one rank, and all get its result."""
    world, vocabulary, seed = model.world, model.model_spec.vocabulary, _step_seed(sampling)
    own = range(world.rank, len(prompts), world.size)
    sampling = replace(sampling, stop_tokens=prompting.stop_tokens)
    jobs = {
        at: [
            SampledJob(prompt, replace(sampling, seed=[seed, at, number]), prompting.decoder(prompt, vocabulary))
            for number in range(count)
        ]
        for at, prompt in enumerate(prompts)
        if at in own or model.sharded  # Sharded ranks gather weights together, so each draws them all.
    }
    with model.evaluating():
        finished = list(Engine(model).in_order(job for each in jobs.values() for job in each))

    def results() -> Iterator[tuple[int, Result]]:
        if problem := next((job.problem for job in finished if job.problem), None):
            raise RunError(f"No answer could be sampled: {problem}.")
        for at in own:
            yield at, then(at, [Answer(job.text, job.tokens, job.finish == "stop") for job in jobs[at]])

    return _from_all_ranks(world, results())


def play(
    model: Model,
    prompting: Prompting,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    count: int,
    then: Callable[[int, list[Answer]], Result],
    toolbox: Toolbox,
) -> list[Result]:
    """The same with episodes. In greedy ones, an environment draws the same problem for a row every time."""
    world, seed = model.world, _step_seed(sampling)
    own = range(world.rank, len(prompts), world.size)
    starts = [
        Start(
            prompts[at].asked,
            (seed + prompts[at].key) % 2**32,
            [replace(sampling, seed=[seed, at, number]) for number in range(count)],
        )
        for at in own
    ]

    def results() -> Iterator[tuple[int, Result]]:
        for number, episodes in Player(Engine(model), prompting, toolbox).play(starts):
            answers = [Answer(x.answer, x.sampled_tokens, x.ending != "cut off", x) for x in episodes]
            yield own[number], then(own[number], answers)

    with model.evaluating():
        return _from_all_ranks(world, results())


class Rollouts(NamedTuple):
    """How a stage draws each step's answers."""

    prompting: Prompting
    sampling: Sampling
    per_prompt: int
    cached_numbers: int
    """The keys and values of a step. With less memory, fewer answers are drawn at once."""

    @classmethod
    def plan(
        cls, recipe: ResolvedRecipe, student: ModelSpec, prompting: Prompting, longest: int, usual: int = 1
    ) -> Self:
        if not prompting.answers_prompts:
            fix = "Give rows with prompts and answers, or a file of prompts as --unlabelled FILE."
            cause = "needs prompts, and the data is plain text or ids."
            raise InputError("--on-policy", cause, fix, key="teacher.on_policy")
        if recipe.teacher and recipe.teacher.cache_top_k:
            cause = "has new answers at every step, which teacher.cache_top_k cannot hold."
            raise InputError("--on-policy", cause, "Unset that.", key="teacher.cache_top_k")
        settings, count = recipe.sampling, recipe.sampling.samples or usual
        tokens = min(CPU_TOKENS, recipe.training.batch_size * (longest + count * settings.max_new_tokens))
        sampling = Sampling(settings.max_new_tokens, settings.temperature)
        return cls(prompting, sampling, count, tokens * student.cached_per_token)

    @property
    def description(self) -> str:
        length = f"of up to {self.sampling.max_new_tokens:,} tokens, at temperature {self.sampling.temperature:g}"
        return f"{counted(self.per_prompt, 'answer')} a prompt, {length}"

    def bytes(self, runtime: ResolvedRuntime) -> float:
        return self.cached_numbers * DTYPES[runtime.floats].itemsize

    def draw(
        self, model: Model, prompts: Sequence[Sequence[int]], then: Callable[[int, list[Answer]], Result]
    ) -> list[Result]:
        return draw(model, self.prompting, prompts, self.sampling, self.per_prompt, then)
