"""`luthier tune`: spending part of a run's minutes on trials, and going on with the best of their settings."""

import time
from collections.abc import Sequence
from dataclasses import replace

from luthier.recipe import keys
from luthier.recipe.searching import NOISE
from luthier.runs.results import Trial, Tuning
from luthier.training.budget import Budget
from luthier.training.learner import Learner
from luthier.training.plan import Plan
from luthier.training.stage import Stage
from luthier.training.study import NextTrial, search_space
from luthier.training.trials import Trials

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
        reason = (
            "there are no prompts to thin" if key == NOISE and not plan.can_thin_prompts else "trials are too short"
        )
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
