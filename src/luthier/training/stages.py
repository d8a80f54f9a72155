"""A stage maps weights on disk to weights on disk, so chaining, continuing and resuming are one mechanism."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from luthier.model.blueprint import Blueprint
from luthier.model.loading import Start, how_to_go_on
from luthier.model.merging import load_mapped, write_merged
from luthier.model.origin import is_adapter
from luthier.objectives.sft import Supervised
from luthier.results.mistakes import analyse, label_set
from luthier.results.prompting import Prompting
from luthier.results.samples import answer_samples, spread
from luthier.results.scoring import score_examples
from luthier.runs import checkpoints
from luthier.storage import atomic_folder
from luthier.training.learner import Learner
from luthier.training.loop import Stage, evaluate, run_steps
from luthier.training.plan import Plan

LABELS_SOUGHT_IN = 10_000


def stage_folder(run: Path, number: int) -> Path:
    return run / "stages" / str(number)


def merge_into(destination: Path, blueprint: Blueprint, start: Start) -> None:
    blueprint = replace(blueprint, spec=blueprint.spec.replace(start_from=str(start.adapter)))
    with atomic_folder(destination) as folder:
        write_merged(load_mapped(blueprint, start.weights), blueprint, folder, torch.float32)


def prepare_start(stage: Stage, start: Start, folder: Path) -> Start:
    """An adapter that can be neither continued nor stacked on is merged into `folder` first."""
    plan = stage.plan
    if start.adapter is None or how_to_go_on(plan.recipe, plan.blueprint, start.adapter) != "merge":
        return start
    if stage.world.leads and not folder.exists():
        stage.run.emit("phase", name="Merging the earlier adapter")
        merge_into(folder, plan.blueprint, start)
    stage.world.wait()
    return Start(folder)


def start_after(start: Start, output: Path) -> Start:
    return Start(start.weights, output) if is_adapter(output) else Start(output)


def _sound_checkpoint(stage: Stage) -> Path | None:
    """The newest undamaged one. Damaged ones are set aside under a name that says so."""
    found = None
    for checkpoint in checkpoints.list_checkpoints(stage.run.path) if stage.world.leads else ():
        if checkpoint.stage == stage.number and found is None:
            if (cause := checkpoints.damage(checkpoint.path)) is None:
                found = checkpoint.path.name
            else:
                stage.run.emit(
                    "notice",
                    text=f"The checkpoint {checkpoint.path.name} is damaged ({cause}), so the one before is used.",
                )
                aside = checkpoint.path.with_name(f"damaged-{checkpoint.path.name}")
                checkpoints.discard(aside)
                checkpoint.path.rename(aside)
    name = stage.world.broadcast(found)
    return stage.run.path / "checkpoints" / name if name else None


def _record_beginning(stage: Stage, learner: Learner, last: Plan) -> None:
    """The run's "before" is the first model on the last stage's held-out data, so that "after" is comparable."""
    scores = None
    if stage.plan.corpus.held_out:
        stage.run.emit("phase", name="Evaluating before training")
        scores = evaluate(stage, learner).summary()
    if stage.number == 1:
        if last is not stage.plan:
            held_out = last.corpus.held_out
            scores = score_examples(learner.model, Supervised(), held_out).summary() if held_out else None
        prompting = Prompting.of(last.recipe, last.blueprint.vocabulary, last.corpus.tally)
        samples = answer_samples(learner.model, prompting, spread(last.corpus.held_out, last.recipe.eval.samples))
        stage.run.update_record(before=scores, answers_before=[sample.answer for sample in samples])


def _outcome(stage: Stage, learner: Learner, scores: Any, is_last: bool) -> dict[str, Any]:
    held_out, prompting = stage.plan.corpus.held_out, learner.prompting
    outcome: dict[str, Any] = {"after": scores and scores.summary()}
    if is_last and scores:
        samples = answer_samples(learner.model, prompting, spread(held_out, stage.plan.recipe.eval.samples))
        outcome["samples"] = [sample._asdict() for sample in samples]
        labels = label_set(
            spread(stage.plan.corpus.in_file_order, LABELS_SOUGHT_IN), prompting, stage.plan.blueprint.vocabulary
        )
        outcome |= {"known_labels": labels} | analyse(learner.model, prompting, held_out, scores, labels)
    return outcome


def train_stage(stage: Stage, start: Start, last: Plan, destination: Path, *, resuming: bool) -> None:
    plan, run = stage.plan, stage.run
    checkpoint = _sound_checkpoint(stage)
    learner = Learner(plan, start, stage.world, run, stage.check_stop, checkpoint)
    if resuming:
        stage.emit("resume", learner.progress.step)
    if checkpoint is None:
        stage.check_stop()
        _record_beginning(stage, learner, last)
    stage.check_stop()
    run_steps(stage, learner)
    progress, scores = learner.progress, None
    if plan.corpus.held_out:
        run.emit("phase", name="Evaluating after training")
        scores = evaluate(stage, learner)
    kept = progress.step
    if (
        scores
        and plan.recipe.eval.keep_best
        and progress.best_scores
        and not scores.summary()["loss"] <= progress.best_scores["loss"]
    ):
        best = checkpoints.checkpoint_path(run.path, stage.number, progress.best_step or 0)
        if cause := stage.world.broadcast(stage.world.leads and checkpoints.damage(best)):
            learner.notify(f"The best checkpoint, {best.name}, is damaged ({cause}). The last step is kept instead.")
        else:
            del learner
            gc.collect()
            learner = Learner(plan, start, stage.world, run, lambda: None, best)
            kept, scores = learner.progress.step, score_examples(learner.model, learner.objective, plan.corpus.held_out)
            learner.notify(f"The output is step {kept:,}, which had the lowest held-out loss.")
    outcome = {"steps": progress.step, "kept_step": kept, **_outcome(stage, learner, scores, plan is last)}
    run.update_record(stages=[*run.record.get("stages", [])[: stage.number - 1], outcome])
    learner.save_output(destination)
