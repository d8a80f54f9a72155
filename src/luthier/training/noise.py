"""Leaving tokens out of prompts, so that rows which are seen again and again are not learnt by heart."""

import re
from collections import Counter
from itertools import count

import numpy as np
from numpy.typing import NDArray

from luthier.evaluation.samples import spread
from luthier.sequences.example import Example
from luthier.sequences.group import examples_of, singly
from luthier.sequences.packs import shared_length
from luthier.training.plan import DataPlan
from luthier.training.replay import Steps

ROWS_LOOKED_AT, SHARE_OF_A_TEMPLATE, LONG_PREFIX = 500, 0.9, 8
"""A token that this share of the prompts have is taken for part of their template."""


def _prompt(example: Example) -> NDArray[np.int32]:
    return example.tokens[: example.trained[0]]


def _kept_tokens(plan: DataPlan) -> list[int]:
    prompts = [_prompt(each) for each in spread(plan.corpus.in_file_order, ROWS_LOOKED_AT)]
    prompts = [prompt for prompt in prompts if len(prompt) > 1]  # Plain text in a mix has none.
    rows_with = Counter(token for prompt in prompts for token in set(prompt.tolist()))
    kept = [token for token, rows in rows_with.items() if rows >= SHARE_OF_A_TEMPLATE * len(prompts)]
    for wording in plan.prompting.template.prompts.values() if plan.prompting.template else ():
        kept += plan.blueprint.vocabulary.encode(re.sub(r"\{\w+\}", "0", wording))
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
    markers = list(plan.blueprint.vocabulary.tokenizer.added_tokens_decoder)
    for number, (groups, cursor) in zip(count(first_step), steps):
        if number < whole_steps:
            yield groups, cursor
            continue
        step, rng = examples_of(groups), np.random.default_rng([training.seed, number])
        yield singly([_thinned(each, step, kept, markers, training.prompt_noise, rng) for each in step]), cursor
