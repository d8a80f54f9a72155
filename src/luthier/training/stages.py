"""Training one stage, from weights on disk to weights on disk, so that chaining and resuming are one mechanism."""

import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from luthier.evaluation.exam import Exam, Extent, precedents_of, set_exam
from luthier.evaluation.mistakes import Analysis, label_set
from luthier.evaluation.run_answers import keep, kept_exam
from luthier.evaluation.samples import answer_samples, spread
from luthier.evaluation.sitting import Examiner
from luthier.model.building import way_to_continue
from luthier.objectives.scoring import Scores, score_tokens
from luthier.runs import checkpoints
from luthier.runs.results import SampleAnswer, StageOutcome
from luthier.sequences.group import examples_of
from luthier.storage import atomic_folder
from luthier.training.learner import Learner, LoopState
from luthier.training.loop import evaluate, run_steps
from luthier.training.plan import Plan
from luthier.training.replay import prepare_replay
from luthier.training.stage import Stage
from luthier.weights.blueprint import Blueprint
from luthier.weights.loading import Start
from luthier.weights.merging import load_mapped, write_merged
from luthier.weights.origin import is_adapter

LABELS_SOUGHT_IN, MOST_PRECEDENTS, MOST_LABELLED_PRECEDENTS = 10_000, 2000, 20_000


def stage_folder(run: Path, number: int) -> Path:
    return run / "stages" / str(number)


def merge_into(destination: Path, blueprint: Blueprint, start: Start) -> None:
    blueprint = replace(blueprint, spec=blueprint.spec.replace(start_from=str(start.adapter)))
    with atomic_folder(destination) as folder:
        write_merged(load_mapped(blueprint, start.weights), blueprint, folder, torch.float32)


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


def _sample_answers(learner: Learner, plan: Plan) -> list[SampleAnswer]:
    return answer_samples(learner.model, plan.prompting, spread(plan.corpus.held_out, plan.recipe.eval.samples))


def _exam(plan: Plan) -> Exam:
    corpus, vocabulary = plan.corpus, plan.blueprint.vocabulary
    trained = np.flatnonzero(~corpus.held_in_file_order)
    most = MOST_LABELLED_PRECEDENTS if plan.prompting.answers and plan.prompting.answers.labels else MOST_PRECEDENTS
    chosen = np.sort(np.random.default_rng(0).permutation(trained)[:most]).tolist()
    precedents = precedents_of((corpus.in_file_order[at].examples[0] for at in chosen), plan.prompting, vocabulary)
    return set_exam(examples_of(corpus.held_out), precedents, plan.prompting, vocabulary, Extent())


def _record_beginning(stage: Stage, learner: Learner, last: Plan) -> None:
    """Record the run's "before": the first model on the last stage's held-out data, so that "after" is comparable."""
    scores, run, held_out = None, stage.run, last.corpus.held_out
    if stage.plan.corpus.held_out:
        run.begin_phase("Evaluating before training")
        scores = evaluate(stage, learner)
    if stage.number > 1:
        return
    if last is not stage.plan:
        scores = score_tokens(learner.model, learner.accumulator.packer, held_out) if held_out else None
    if scores:
        run.begin_phase("Answering before training")
        keep(run, "exam", exam := _exam(last))
        keep(run, "start", Examiner(learner.model, last.prompting).sit(exam, scores, is_start=True))
    answers = [each["answer"] for each in _sample_answers(learner, last)]
    run.update_record(before=scores.summary() if scores else None, answers_before=answers)


def _with_analysis(stage: Stage, outcome: StageOutcome, learner: Learner, scores: Scores) -> StageOutcome:
    plan, prompting, answers = learner.plan, learner.prompting, None
    stage.world.wait()
    if exam := kept_exam(stage.run):
        stage.run.begin_phase("Answering after training")
        keep(stage.run, "end", sitting := Examiner(learner.model, prompting).sit(exam, scores, is_start=False))
        answers = exam.labels_answered(sitting.answers)
    samples = _sample_answers(learner, plan)
    labels = label_set(spread(plan.corpus.in_file_order, LABELS_SOUGHT_IN), prompting, plan.blueprint.vocabulary)
    mistakes = Analysis(learner.model, prompting, examples_of(plan.corpus.held_out), scores).mistakes(labels, answers)
    return {**outcome, "samples": samples, "known_labels": labels, **mistakes}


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


def train_stage(stage: Stage, start: Start, last: Plan, destination: Path, *, resuming: bool) -> None:
    held_out, run, checkpoint = stage.plan.corpus.held_out, stage.run, _sound_checkpoint(stage)
    learner = Learner(stage, start, checkpoint)
    if resuming:
        run.log({"event": "resume", **stage.position(learner.state.step)})
    if checkpoint is None:
        stage.check_stop()
        _record_beginning(stage, learner, last)
        prepare_replay(stage, learner)
    stage.check_stop()
    run_steps(stage, learner)
    outcome: StageOutcome = {"steps": learner.state.step, "kept_step": learner.state.step, "after": None}
    if held_out:
        run.begin_phase("Evaluating after training")
        scores = evaluate(stage, learner)
        if best := _better_checkpoint(stage, learner.state, scores):
            del learner
            gc.collect()
            learner = Learner(replace(stage, can_stop=False), start, best)
            outcome["kept_step"], scores = learner.state.step, learner.evaluate(held_out)
            run.notify(f"The output is step {learner.state.step:,}, which had the lowest held-out loss.")
        outcome["after"] = scores.summary()
        if stage.plan is last:
            outcome = _with_analysis(stage, outcome, learner, scores)
    run.update_record(stages=[*run.record.get("stages", [])[: stage.number - 1], outcome])
    learner.save_output(destination)
