"""What is done to a step's rows before they are trained: replay of general answers, and prompt noise."""

import re
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from luthier.data.corpus.feeds import Steps
from luthier.evaluation.answering import Answerer
from luthier.evaluation.eval_set import evenly
from luthier.evaluation.records import load_groups, save_groups
from luthier.sequences.packs import shared_length
from luthier.sequences.rows import Example, examples_of, singly
from luthier.training.learner import Learner, Stage
from luthier.training.plan import DataPlan

REPLAY_TOKENS = 32


def _path(stage: Stage) -> Path:
    return stage.run.path / f"replay-{stage.number}.npz"


def prepare_replay(stage: Stage, learner: Learner) -> None:
    """Keep the answers of the model that the stage starts from, so that a resumed run trains on the same."""
    if not stage.plan.recipe.training.replay:
        return
    stage.run.begin_phase("Answering general prompts, to replay them")
    answerer, examples = learner.answerer(learner.prompting), []
    assert isinstance(answerer, Answerer), "replay is refused for an encoder"
    answerer.finish(jobs := answerer.general_jobs("replay", REPLAY_TOKENS))
    for job in jobs:
        weights = np.repeat(np.array([0, 1], np.float32), [len(job.prompt), len(job.tokens)])
        if job.tokens:
            examples.append(Example(np.array(job.prompt + job.tokens, np.int32), weights))
    if stage.world.leads:
        save_groups(_path(stage), singly(examples))
    stage.world.wait()


def with_replay(stage: Stage, steps: Steps, first_step: int) -> Steps:
    """The steps with examples added. Each weighs what one of the step's own does, however much longer it is."""
    training = stage.plan.recipe.training
    if not training.replay:
        yield from steps
        return
    examples = examples_of(load_groups(_path(stage)))
    per_step = training.batch_size * training.replay / (1 - training.replay)
    order = np.random.default_rng(0).permutation(len(examples))
    for number, (groups, cursor) in zip(count(first_step), steps):
        weight = float(np.mean([group.examples[0].weights.sum() for group in groups]))
        due = (examples[order[at % len(order)]] for at in range(int(number * per_step), int((number + 1) * per_step)))
        scaled = (Example(each.tokens, each.weights * np.float32(weight / each.weights.sum())) for each in due)
        yield [*groups, *singly(scaled)], cursor


ROWS_LOOKED_AT, SHARE_OF_A_TEMPLATE, LONG_PREFIX = 500, 0.9, 8
"""A token that this share of the prompts have is taken for part of their template."""


def _prompt(example: Example) -> NDArray[np.int32]:
    return example.tokens[: example.trained[0]]


def _kept_tokens(plan: DataPlan) -> list[int]:
    prompts = [_prompt(each.examples[0]) for each in evenly(plan.corpus.in_file_order, ROWS_LOOKED_AT)]
    prompts = [prompt for prompt in prompts if len(prompt) > 1]  # Plain text in a mix has none.
    rows_with = Counter(token for prompt in prompts for token in set(prompt.tolist()))
    kept = [token for token, rows in rows_with.items() if rows >= SHARE_OF_A_TEMPLATE * len(prompts)]
    for wording in plan.prompting.template.prompts.values() if plan.prompting.template else ():
        kept += plan.model_spec.vocabulary.encode(re.sub(r"\{\w+\}", "0", wording))
    return kept


def _last_turn(prompt: NDArray[np.int32], kept: list[int], markers: list[int]) -> NDArray[np.bool_]:
    """The tokens that may go: of the stretches between the chat template's markers, the last that has any."""
    is_marker = np.isin(prompt, markers)
    may_go, stretches = ~is_marker & ~np.isin(prompt, kept), np.cumsum(is_marker)
    may_go[0] = False
    return may_go & (stretches == stretches[may_go].max(initial=0))


def _thinned(
    example: Example, step: list[Example], kept: list[int], markers: list[int], chance: float, rng: np.random.Generator
) -> Example:
    prompt = _prompt(example)
    may_go = _last_turn(prompt, kept, markers)
    shared = max((shared_length(prompt, other.tokens) for other in step if other is not example), default=0)
    if may_go[:shared].sum() >= LONG_PREFIX:  # A system prompt or a document, which is computed once as it is.
        may_go[:shared] = False
    gone = np.flatnonzero(may_go & (rng.random(len(prompt)) < chance))
    if len(gone) == may_go.sum():
        return example
    return Example(np.delete(example.tokens, gone), np.delete(example.weights, gone))


def with_noise(plan: DataPlan, steps: Steps, first_step: int) -> Steps:
    """The first epoch is left whole. What a step loses depends only on the seed and its number."""
    training = plan.recipe.training
    if not training.prompt_noise:
        yield from steps
        return
    kept, whole_steps = _kept_tokens(plan), plan.first_epoch_steps
    markers = list(plan.model_spec.vocabulary.tokenizer.added_tokens_decoder)
    for number, (groups, cursor) in zip(count(first_step), steps):
        if number < whole_steps:
            yield groups, cursor
            continue
        step, rng = examples_of(groups), np.random.default_rng([training.seed, number])
        yield singly([_thinned(each, step, kept, markers, training.prompt_noise, rng) for each in step]), cursor
