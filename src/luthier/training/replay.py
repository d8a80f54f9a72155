"""The starting model's own answers to general prompts, trained beside the data so that it does not forget them."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from luthier.data.corpus.feed import Cursor
from luthier.data.corpus.saved_examples import load_groups, save_groups
from luthier.evaluation.sitting import Examiner
from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of, singly
from luthier.training.learner import Learner
from luthier.training.stage import Stage

REPLAY_TOKENS = 32
Steps = Iterator[tuple[list[Group], Cursor]]


def _path(stage: Stage) -> Path:
    return stage.run.path / f"replay-{stage.number}.npz"


def prepare_replay(stage: Stage, learner: Learner) -> None:
    """Keep the answers of the model that the stage starts from, so that a resumed run trains on the same."""
    if not stage.plan.recipe.training.replay:
        return
    stage.run.begin_phase("Answering general prompts, to replay them")
    examiner = Examiner(learner.model, learner.prompting)
    examples = []
    for job in examiner.finish(examiner.general_jobs("replay", REPLAY_TOKENS), "Answering general prompts"):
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
    examples, per_step = (
        examples_of(load_groups(_path(stage))),
        training.batch_size * training.replay / (1 - training.replay),
    )
    order = np.random.default_rng(0).permutation(len(examples))
    for number, (groups, cursor) in zip(count(first_step), steps):
        weight = float(np.mean([group.examples[0].weights.sum() for group in groups]))
        due = (examples[order[at % len(order)]] for at in range(int(number * per_step), int((number + 1) * per_step)))
        scaled = (Example(each.tokens, each.weights * np.float32(weight / each.weights.sum())) for each in due)
        yield [*groups, *(Group((each,)) for each in scaled)], cursor
