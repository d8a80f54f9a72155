"""Short trainings from one starting point, scored on validation rows. The model and the data stay loaded."""

import math
import time
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from luthier.data.corpus.feed import Cursor
from luthier.data.corpus.stored import StoredFeed
from luthier.errors import InputError
from luthier.runs.results import Trial, TrialScores
from luthier.training.learner import Learner
from luthier.training.loop import MOST_SKIPPED_IN_A_ROW, as_trained
from luthier.training.plan import Plan
from luthier.training.stage import Stage
from luthier.training.updates import learning_rates

MOST_VALIDATION_ROWS, FEWEST_VALIDATION_ROWS, SECONDS_BETWEEN_NEWS = 200, 8, 5
EARLY_SHARE = 1 / 3
"""How far into a trial it is decided whether to finish it."""


class Trials:
    def __init__(self, stage: Stage, learner: Learner) -> None:
        self.stage, self.learner, corpus = stage, learner, stage.plan.corpus
        assert isinstance(corpus.feed, StoredFeed) and corpus.per_epoch, "a stream is refused with the plan"
        wanted = min(MOST_VALIDATION_ROWS, max(FEWEST_VALIDATION_ROWS, corpus.per_epoch // 5))
        feed, self.validation = corpus.feed.split_off(wanted)
        if not self.validation:
            cause = "The rows are so alike that none can be set aside to choose the settings."
            raise InputError(cause=cause, fix="Use luthier train.", key="search")
        self.corpus = replace(corpus, feed=feed, per_epoch=sum(feed.counts))
        learner.study(corpus.in_file_order)
        self._start = {name: each.detach().to("cpu", copy=True) for name, each in learner.model.trainable().items()}

    @property
    def has_one_right_answer(self) -> bool:
        return self.stage.plan.prompting.kind != "text"

    @torch.no_grad()
    def rewind(self, plan: Plan) -> None:
        """Leave the learner as if it had just been loaded for this plan."""
        for name, parameter in self.learner.model.trainable().items():
            parameter.copy_(self._start[name])
        self.learner.plan = plan
        self.learner.reset_optimizer()

    def plan_for(self, settings: Mapping[str, Any], share: float) -> Plan:
        """`share` is the part of its steps that a trial has time for."""
        plan = copy(self.stage.plan)
        plan.corpus = self.corpus
        plan.adopt(settings)
        plan.adopt({"training.steps": max(1, round(share * plan.steps))})
        return plan

    def _scores(self) -> TrialScores | None:
        """The right answer's probability ranks trials as accuracy would, with less noise. Free text has only a loss."""
        scores = self.learner.evaluate(self.validation)
        loss, probability = scores.summary()["loss"], float(np.exp(-scores.sums["cross_entropy"]).mean())
        if not math.isfinite(loss):
            return None
        score = probability if self.has_one_right_answer else -loss
        return {"score": score, "loss": loss, "exact_match": float(scores.exact.mean())}

    def run(self, number: int, settings: dict[str, Any], share: float, is_weak: Callable[[float], bool]) -> Trial:
        began = last_news = time.monotonic()
        plan, learner, skipped = self.plan_for(settings, share), self.learner, 0
        self.rewind(plan)
        stage, rate = replace(self.stage, plan=plan), learning_rates(plan.recipe)
        steps = islice(plan.corpus.feed.steps(plan.recipe.training.batch_size, Cursor()), plan.steps)
        trial: Trial = {"number": number, "settings": settings, "outcome": "finished", "steps": 0, "seconds": 0.0}
        for step, (groups, _) in enumerate(as_trained(stage, steps, 0), 1):
            stage.check_stop()
            if step == 1 or time.monotonic() - last_news > SECONDS_BETWEEN_NEWS:
                stage.run.begin_phase(f"Trial {number}: step {step:,} of {plan.steps:,}")
                last_news = time.monotonic()
            stats = learner.learn(learner.accumulator.lay_out(groups), rate(step), (stage.number, step))
            trial["steps"], skipped = step, 0 if stats else skipped + 1
            if skipped >= MOST_SKIPPED_IN_A_ROW:
                trial["outcome"] = "diverged"
            elif step == int(EARLY_SHARE * plan.steps) and (early := self._scores()):
                trial["early_score"] = early["score"]
                trial["outcome"] = "stopped early" if is_weak(early["score"]) else "finished"
            if trial["outcome"] != "finished":
                break
        if trial["outcome"] == "finished":
            if scores := self._scores():
                trial["scores"] = scores
            else:
                trial["outcome"] = "diverged"
        trial["seconds"] = time.monotonic() - began
        return trial
