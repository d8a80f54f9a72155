"""`luthier tune`: spending part of a run's minutes on trials, and going on with the best of their settings."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from luthier.data.corpus.feeds import Cursor, Selection, StoredFeed
from luthier.data.corpus.preparing import validation_keys
from luthier.data.corpus.split import keys_of
from luthier.errors import InputError
from luthier.recipe import keys
from luthier.recipe.resolved import ResolvedRecipe
from luthier.recipe.stages import NOISE
from luthier.runs.results import Trial, TrialScores, Tuning
from luthier.tasks.labels import MACRO_F1
from luthier.training.learner import Learner, Stage
from luthier.training.loop import MOST_SKIPPED_IN_A_ROW, as_trained
from luthier.training.optimizers import learning_rates
from luthier.training.plan import Plan
from luthier.training.timing import Budget

Space = Mapping[str, BaseDistribution]
RANDOM_TRIALS, UNPRUNED_TRIALS = 4, 2


def search_space(recipe: ResolvedRecipe, keys: Sequence[str]) -> Space:
    """Ranges around the defaults, which already follow the model's size and the data."""
    lr, batch_size, epochs = recipe.optimizer.lr, recipe.training.batch_size, recipe.training.epochs or 1
    noise = recipe.training.prompt_noise
    ranges = {
        "optimizer.lr": FloatDistribution(lr / 4, lr * 3, log=True),
        "training.batch_size": IntDistribution(max(1, batch_size // 2), 2 * batch_size, log=True),
        "training.epochs": FloatDistribution(epochs / 2, epochs * 2, log=True),
        NOISE: FloatDistribution(0, min(0.5, max(2 * noise, 0.1))),
    }
    return {key: ranges[key] for key in keys}


def _frozen(trial: Trial, space: Space) -> optuna.trial.FrozenTrial:
    scores = trial.get("scores")
    return optuna.trial.create_trial(
        params=trial["settings"],
        distributions=dict(space),
        state=TrialState.COMPLETE if scores else TrialState.PRUNED,
        value=scores["score"] if scores else None,
        intermediate_values={1: trial["early_score"]} if "early_score" in trial else {},
    )


class NextTrial:
    """The study is built anew from the run's record, so that a killed search needs no other state."""

    def __init__(self, space: Space, done: Sequence[Trial], seed: int) -> None:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            study = optuna.create_study(
                direction="maximize",
                sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=(seed + len(done)) % 2**32),
                pruner=optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS),
            )
        finally:
            optuna.logging.set_verbosity(verbosity)
        study.add_trials(_frozen(each, space) for each in done)
        self._trial = study.ask(dict(space))
        self.settings = {key: _rounded(self._trial.params[key], space[key]) for key in space}

    def is_weak(self, early_score: float) -> bool:
        self._trial.report(early_score, 1)
        return self._trial.should_prune()


def _rounded(value: float, within: Any) -> float:
    """To two digits, as a person would write it in a recipe."""
    if isinstance(value, int):
        return value
    rounded = float(f"{value:.2g}")
    return rounded if within.low <= rounded <= within.high else value


SECONDS_BETWEEN_NEWS = 5
EARLY_SHARE = 1 / 3
"""How far into a trial it is decided whether to finish it."""


class Trials:
    def __init__(self, stage: Stage, learner: Learner) -> None:
        self.stage, self.learner, corpus = stage, learner, stage.plan.corpus
        table = corpus.table
        assert isinstance(corpus.feed, StoredFeed) and corpus.per_epoch, "a stream is refused with the plan"
        unusable = keys_of(corpus.left_out, stage.plan.parent.split.trained if stage.plan.parent else ())
        chosen = validation_keys(table, corpus.task, unusable, corpus.per_epoch // 5)
        self.validation = Selection.by_keys(table, chosen, table.labelled)
        if not self.validation:
            cause = "The rows are so alike that none can be set aside to choose the settings."
            raise InputError(cause=cause, fix="Use luthier train.", key="search")
        self.corpus = corpus.without(np.isin(table.index["key"], keys_of(corpus.left_out, chosen)))
        learner.precompute(corpus.in_file_order)
        self._start = learner.weights()

    @property
    def has_one_right_answer(self) -> bool:
        task = self.corpus.task
        return bool(task.choices) if self.stage.plan.model_spec.is_encoder else task.trains_like != "text"

    @cached_property
    def _row_weights(self) -> list[float] | None:
        """Where the score is macro F1, every label counts equally."""
        if self.corpus.task.metric is not MACRO_F1:
            return None
        labels = [(self.stage.plan.decoder.texts(group).answer, group) for group in self.validation]
        rows_with = Counter(label for label, _ in labels)
        return [1 / rows_with[label] for label, group in labels for _ in group.examples]

    def rewind(self, plan: Plan) -> None:
        """Leave the learner as if it had just been loaded for this plan."""
        self.learner.set_weights(self._start)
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
        probability = float(np.average(np.exp(-scores.sums["cross_entropy"]), weights=self._row_weights))
        loss = scores.summary()["loss"]
        if not math.isfinite(loss):
            return None
        score = probability if self.has_one_right_answer else -loss
        return {"score": score, "loss": loss, "exact_match": float(scores.exact.mean())}

    def run(self, number: int, settings: dict[str, Any], share: float, is_weak: Callable[[float], bool]) -> Trial:
        began = last_news = time.monotonic()
        plan, learner, skipped = self.plan_for(settings, share), self.learner, 0
        self.rewind(plan)
        learner.warm_start()
        stage, rate = replace(self.stage, plan=plan), learning_rates(plan.recipe)
        steps = islice(plan.corpus.feed.steps(plan.recipe.training.batch_size, Cursor()), plan.steps)
        trial: Trial = {"number": number, "settings": settings, "outcome": "finished", "steps": 0, "seconds": 0.0}
        for step, (groups, _) in enumerate(as_trained(stage, steps, 0), 1):
            stage.check_stop()
            if step == 1 or time.monotonic() - last_news > SECONDS_BETWEEN_NEWS:
                stage.run.begin_phase(f"Trial {number}: step {step:,} of {plan.steps:,}")
                last_news = time.monotonic()
            _, stats = learner.learn(groups, rate(step), (stage.number, step))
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


MOST_TRIALS, FEW_VALIDATION_ROWS = 40, 50
LAST_RUN_SHARE, TRIAL_SHARE = 0.4, 0.1
"""Of the time for steps: the most for training with the winner, and for one trial."""
LEEWAY = 1.25
"""For a winner that is slower than the defaults, as one with smaller steps is."""


def winner_of(trials: Sequence[Trial]) -> int:
    """The number of the best trial that is not behind the defaults in exact answers. The defaults win a tie."""
    finished = [trial for trial in trials if "scores" in trial]
    floor = trials[0]["scores"]["exact_match"] if "scores" in trials[0] else 0.0
    eligible = [trial for trial in finished if trial["scores"]["exact_match"] >= floor]
    return max(eligible, key=lambda trial: trial["scores"]["score"], default=trials[0])["number"]


def _keys_worth_trying(plan: Plan, share: float, can_lengthen: bool) -> list[str]:
    """Trials that are cut short say nothing of the best length, nor of what begins with the second epoch."""
    possible: list[str] = [key for key in plan.recipe.search if key != NOISE or plan.can_thin_prompts]
    is_telling = {"training.epochs": can_lengthen, NOISE: share * plan.steps >= 2 * plan.first_epoch_steps}
    return [key for key in possible if is_telling.get(key, True)] or possible


def _begin(stage: Stage, trials: Trials, budget: Budget) -> Tuning:
    plan = stage.plan
    whole_run, left = plan.steps * budget.time_steps(stage, trials.learner), budget.left_for_steps(stage)
    share = max(0.0, min(1.0, TRIAL_SHARE * left / whole_run))
    if share < 0.5:
        stage.run.notify(
            f"There is only time for trials of {share:.0%} of a run's steps, and what wins those may not win a whole "
            "run. With so few minutes, luthier train --minutes often gives the better model."
        )
    if len(trials.validation) < FEW_VALIDATION_ROWS:
        stage.run.notify(f"Only {len(trials.validation)} rows can be spared to choose by, so chance will play a part.")
    if plan.recipe.eval.metric:
        stage.run.notify("--metric scores the verdict. It does not choose among the trials.")
    can_lengthen = 2 * whole_run <= TRIAL_SHARE * left
    searched = _keys_worth_trying(plan, share, can_lengthen)
    for key in (key for key in plan.recipe.search if key not in searched):
        is_plain_text = key == NOISE and not plan.can_thin_prompts
        reason = "prompt noise does not apply to plain text" if is_plain_text else "trials are too short"
        stage.run.notify(f"{key} is not searched, since {reason}.")
    return {
        "keys": searched,
        "lora_plus": plan.recipe.optimizer.lora_plus,
        "share": share,
        "last_run_seconds": min(whole_run * LEEWAY * (2 if can_lengthen else 1), LAST_RUN_SHARE * left),
        "score": "probability" if trials.has_one_right_answer else "loss",
        "validation_rows": len(trials.validation),
        "trials": [],
        "winner": 1,
        "seconds": 0.0,
    }


def _has_time(stage: Stage, tuning: Tuning, budget: Budget) -> bool:
    longest = max((trial["seconds"] for trial in tuning["trials"]), default=0.0)
    return budget.left_for_steps(stage) - budget.timing_seconds - tuning["last_run_seconds"] >= longest


def search_settings(stage: Stage, learner: Learner, budget: Budget) -> Budget:
    """Leave the plan with the winner's settings, and the learner untrained. Returns the budget to fit the rest to."""
    plan, run, trials = stage.plan, stage.run, Trials(stage, learner)
    if tuning := run.record.get("tuning"):
        budget = replace(budget, began=time.time() - tuning["seconds"])  # Starting again is not charged.
    else:
        tuning = _begin(stage, trials, budget)
    space, done = search_space(plan.recipe, tuning["keys"]), tuning["trials"]
    while not done or (len(done) < MOST_TRIALS and _has_time(stage, tuning, budget)):
        proposal = NextTrial(space, done, plan.recipe.training.seed)
        settings = proposal.settings if done else {key: keys.values(plan.recipe, key)[0] for key in space}
        done.append(trials.run(len(done) + 1, settings, tuning["share"], proposal.is_weak))
        tuning["winner"], tuning["seconds"] = winner_of(done), budget.spent(stage)
        run.update_record(tuning=tuning)
        run.log({"event": "trial", **done[-1]})
    plan.adopt(done[tuning["winner"] - 1]["settings"])
    trials.rewind(plan)
    return budget
