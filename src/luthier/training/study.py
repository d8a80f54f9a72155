"""Which settings to try next, and which trials to give up, as Optuna decides from the trials so far."""

from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from luthier.recipe.resolved import ResolvedRecipe
from luthier.recipe.searching import NOISE
from luthier.runs.results import Trial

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
