"""Training one stage, from weights on disk to weights on disk, so that chaining and resuming are one mechanism."""

import gc
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from luthier.generation.prompting import Prompting
from luthier.hardware.heap import release_freed_memory
from luthier.model.building import way_to_continue
from luthier.objectives.scoring import Scores
from luthier.runs import checkpoints
from luthier.runs.results import StageOutcome
from luthier.storage import atomic_folder
from luthier.training.budget import budget_of, fit_to_budget
from luthier.training.examining import record_beginning, with_analysis
from luthier.training.learner import Learner, LoopState
from luthier.training.loop import evaluate, run_steps, saving_if_it_fails
from luthier.training.plan import Plan
from luthier.training.replay import prepare_replay
from luthier.training.stage import Stage
from luthier.weights.blueprint import Blueprint
from luthier.weights.loading import Start
from luthier.weights.merging import load_mapped, write_merged
from luthier.weights.origin import is_adapter


def stage_folder(run: Path, number: int) -> Path:
    return run / "stages" / str(number)


def merge_into(destination: Path, blueprint: Blueprint, start: Start) -> None:
    blueprint = replace(blueprint, spec=blueprint.spec.replace(start_from=str(start.adapter)))
    with atomic_folder(destination) as folder:
        write_merged(load_mapped(blueprint, start.weights), blueprint, folder, torch.float32)
        vocabulary = blueprint.vocabulary
        Prompting.load(Path(str(start.adapter)), vocabulary).save_for_other_tools(folder, vocabulary)


def prepare_start(stage: Stage, start: Start, folder: Path) -> Start:
    """The weights to start from. An adapter that can be neither continued nor stacked on is merged into `folder`."""
    plan = stage.plan
    if start.adapter is None or way_to_continue(plan.recipe, plan.blueprint, start.adapter) != "merge":
        return start
    if stage.world.leads and not folder.exists():
        stage.run.begin_phase("Merging the earlier adapter")
        merge_into(folder, plan.blueprint, start)
    stage.world.wait()
    return Start(folder)


def start_after(start: Start, output: Path) -> Start:
    return Start(start.weights, output) if is_adapter(output) else Start(output)


def _sound_checkpoint(stage: Stage) -> Path | None:
    """The stage's newest undamaged checkpoint. Damaged ones are set aside under a name that says so."""
    found = None
    for checkpoint in checkpoints.list_checkpoints(stage.run.path) if stage.world.leads else ():
        if checkpoint.stage == stage.number and found is None:
            if (cause := checkpoints.damage(checkpoint.path)) is None:
                found = checkpoint.path.name
            else:
                stage.run.notify(
                    f"The checkpoint {checkpoint.path.name} is damaged ({cause}), so the one before is used."
                )
                aside = checkpoint.path.with_name(f"damaged-{checkpoint.path.name}")
                checkpoints.discard(aside)
                checkpoint.path.rename(aside)
    name = stage.world.broadcast(found)
    return stage.run.path / "checkpoints" / name if name else None


def _better_checkpoint(stage: Stage, state: LoopState, scores: Scores) -> Path | None:
    """The checkpoint to keep in place of the last step, if one had a lower held-out loss."""
    if not (stage.plan.recipe.eval.keep_best and state.best_step and state.best_scores):
        return None
    if scores.summary()["loss"] <= state.best_scores["loss"]:
        return None
    best = checkpoints.checkpoint_path(stage.run.path, stage.number, state.best_step)
    if cause := stage.world.broadcast(stage.world.leads and checkpoints.damage(best)):
        stage.run.notify(f"The best checkpoint, {best.name}, is damaged ({cause}). The last step is kept instead.")
        return None
    return best


def train_stage(stage: Stage, start: Start, plans: Sequence[Plan], destination: Path, *, resuming: bool) -> None:
    held_out, run, checkpoint = stage.plan.corpus.held_out, stage.run, _sound_checkpoint(stage)
    began = time.perf_counter()
    learner = Learner(stage, start, checkpoint)
    loading_seconds = time.perf_counter() - began
    if resuming:
        run.log({"event": "resume", **stage.position(learner.state.step)})
    if checkpoint is None:
        stage.check_stop()
        effort = record_beginning(stage, learner, plans)
        prepare_replay(stage, learner)
        if stage.plan.recipe.minutes:
            budget = budget_of(stage, effort, loading_seconds)
            if stage.plan.recipe.search:
                from luthier.training.search import search_settings  # It needs the `tune` extra.

                budget = search_settings(stage, learner, budget)
            fit_to_budget(stage, learner, plans, budget)
            learner.study()
    stage.check_stop()
    release_freed_memory()  # Steps and answers need blocks of different sizes, and neither would reuse the other's.
    run_steps(stage, learner)
    release_freed_memory()
    outcome: StageOutcome = {"steps": learner.state.step, "kept_step": learner.state.step, "after": None}
    if held_out:
        with saving_if_it_fails(stage, learner):
            run.begin_phase("Evaluating after training")
            scores = evaluate(stage, learner)
        if best := _better_checkpoint(stage, learner.state, scores):
            del learner
            gc.collect()
            learner = Learner(replace(stage, can_stop=False), start, best)
            outcome["kept_step"], scores = learner.state.step, learner.evaluate(held_out)
            run.notify(f"The output is step {learner.state.step:,}, which had the lowest held-out loss.")
        outcome["after"] = scores.summary()
    with saving_if_it_fails(stage, learner):
        if held_out and stage.plan is plans[-1]:
            outcome = with_analysis(stage, outcome, learner, scores)
        run.update_record(stages=[*run.record.get("stages", [])[: stage.number - 1], outcome])
        learner.save_output(destination)
