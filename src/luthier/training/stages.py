"""A run's stages. Each goes from weights on disk to weights on disk, so chaining and resuming are one mechanism."""

import fcntl
import gc
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from luthier.errors import InputError, Interrupted, RunError, explain_os_error, first_line
from luthier.evaluation.records import assess_run
from luthier.exports.exporting import export_as_planned
from luthier.generation.prompting import Prompting
from luthier.hardware.devices import is_out_of_memory
from luthier.hardware.heap import keep_freed_memory, release_freed_memory
from luthier.hardware.world import World, lost_rank
from luthier.model.building import way_to_continue
from luthier.runs import checkpoints
from luthier.runs.processes import Signals, Stopped, catching_signals
from luthier.runs.report import end_run
from luthier.runs.results import StageOutcome
from luthier.runs.run import Run
from luthier.runs.trackers import tracking
from luthier.storage import atomic_folder
from luthier.training.augmenting import prepare_replay
from luthier.training.before_and_after import (
    keep_parent_s_calibration,
    record_beginning,
    record_end,
    rows_within_minutes,
)
from luthier.training.encoder_learner import EncoderLearner
from luthier.training.language_learner import LanguageLearner
from luthier.training.learner import Learner, LoopState, Stage
from luthier.training.loop import evaluate, keep_streamed_keys, merit, run_steps, saving_if_it_fails
from luthier.training.plan import Plan
from luthier.training.timing import budget_of, fit_to_budget, report_overrun
from luthier.weights.loading import Start
from luthier.weights.merging import load_mapped, write_merged
from luthier.weights.model_spec import ModelSpec
from luthier.weights.origin import is_adapter


def merge_into(destination: Path, model_spec: ModelSpec, start: Start) -> None:
    model_spec = replace(model_spec, source=model_spec.source.replace(start_from=str(start.adapter)))
    with atomic_folder(destination) as folder:
        write_merged(load_mapped(model_spec, start.weights), model_spec, folder, torch.float32)
        vocabulary = model_spec.vocabulary
        Prompting.load(Path(str(start.adapter)), vocabulary).save_for_other_tools(folder, vocabulary)


def prepare_start(stage: Stage, start: Start, folder: Path) -> Start:
    """The weights to start from. An adapter that can be neither continued nor stacked on is merged into `folder`."""
    plan = stage.plan
    if start.adapter is None or way_to_continue(plan.recipe, plan.model_spec, start.adapter) != "merge":
        return start
    if stage.world.leads and not folder.exists():
        stage.run.begin_phase("Merging the earlier adapter")
        merge_into(folder, plan.model_spec, start)
    stage.world.wait()
    return Start(folder)


def _sound_checkpoint(stage: Stage) -> Path | None:
    """The stage's newest undamaged checkpoint. Damaged ones are set aside under a name that says so."""
    found = None
    for checkpoint in checkpoints.list_checkpoints(stage.run.path) if stage.world.leads else ():
        if checkpoint.stage == stage.number and found is None:
            if (cause := checkpoints.damage(checkpoint.path)) is None:
                found = checkpoint.path.name
            else:
                name = checkpoint.path.name
                stage.run.notify(f"The checkpoint {name} is damaged ({cause}), so the one before is used.")
                aside = checkpoint.path.with_name(f"damaged-{name}")
                checkpoints.discard(aside)
                checkpoint.path.rename(aside)
    name = stage.world.broadcast(found)
    return stage.run.path / "checkpoints" / name if name else None


def _better_checkpoint(stage: Stage, state: LoopState, figures: Mapping[str, Any]) -> Path | None:
    """The checkpoint to keep in place of the last step, if one scored better."""
    if not (stage.plan.recipe.eval.keep_best and state.best_step and state.best_scores):
        return None
    if merit(figures) >= merit(state.best_scores):
        return None
    best = checkpoints.checkpoint_path(stage.run.path, stage.number, state.best_step)
    if cause := stage.world.broadcast(stage.world.leads and checkpoints.damage(best)):
        stage.run.notify(f"The best checkpoint, {best.name}, is damaged ({cause}). The last step is kept instead.")
        return None
    return best


def load_learner(stage: Stage, start: Start, checkpoint: Path | None = None) -> Learner:
    if stage.plan.model_spec.is_encoder:
        return EncoderLearner(stage, checkpoint)
    return LanguageLearner(stage, start, checkpoint)


def train_stage(stage: Stage, start: Start, plans: Sequence[Plan], destination: Path, *, resuming: bool) -> None:
    run, checkpoint = stage.run, _sound_checkpoint(stage)
    began = time.perf_counter()
    learner = load_learner(stage, start, checkpoint)
    loading_seconds = time.perf_counter() - began
    if resuming:
        run.log({"event": "resume", **stage.position(learner.state.step)})
    if checkpoint is None:
        stage.check_stop()
        rows = rows_within_minutes(stage, learner, plans[-1])
        if stage.plan.recipe.minutes:
            learner.precompute_for_timing()
        else:
            learner.precompute()
        overhead = record_beginning(stage, learner, plans, rows)
        prepare_replay(stage, learner)
        if stage.plan.recipe.minutes:
            budget = budget_of(stage, overhead, loading_seconds)
            if stage.plan.recipe.search:
                from luthier.training.search import search_settings  # It needs the `tune` extra.

                budget = search_settings(stage, learner, budget)
            fit_to_budget(stage, learner, plans, budget)
            learner.precompute()
        learner.warm_start()
    stage.check_stop()
    release_freed_memory()  # Steps and answers need blocks of different sizes, and neither would reuse the other's.
    run_steps(stage, learner)
    release_freed_memory()
    outcome: StageOutcome = {"steps": learner.state.step, "kept_step": learner.state.step, "after": None}
    if held_out := stage.plan.corpus.held_out:
        with saving_if_it_fails(stage, learner):
            run.begin_phase("Evaluating after training")
            by_folds = (
                learner.cross_validate()
                if isinstance(learner, EncoderLearner) and stage.plan.recipe.eval.folds
                else None
            )
            scores, figures = evaluate(stage, learner, by_folds)
        if best := _better_checkpoint(stage, learner.state, figures):
            del learner
            gc.collect()
            learner = load_learner(replace(stage, can_stop=False), start, best)
            outcome["kept_step"], scores = learner.state.step, learner.evaluate(held_out)
            has_validation = bool(stage.plan.corpus.validation)
            merits = "scored best on the validation rows" if has_validation else "had the lowest held-out loss"
            run.notify(f"The output is step {learner.state.step:,}, which {merits}.")
        outcome["after"] = scores.summary()
    with saving_if_it_fails(stage, learner):
        if held_out and stage.plan is plans[-1]:
            record_end(stage, learner, plans, scores, outcome)
        keep_parent_s_calibration(stage, learner)
        keep_streamed_keys(stage)
        run.update_record(stages=[*run.record.get("stages", [])[: stage.number - 1], outcome])
        learner.save_output(destination)
    run.folds_path.unlink(missing_ok=True)


def first_start(plan: Plan) -> Start:
    adapter = plan.model_spec.source.start_from
    return Start(adapter=Path(adapter) if adapter else None)


def _train_stages(plans: Sequence[Plan], run: Run, world: World, signals: Signals) -> None:
    resuming = world.broadcast(world.leads and bool(run.events("plan")))
    start, steps_before = first_start(plans[0]), 0
    for number, plan in enumerate(plans, 1):
        stage, folder = Stage(plan, number, steps_before, world, run, signals), run.path / "stages" / str(number)
        start = prepare_start(stage, start, folder.with_name(f"{number}-base"))
        # An adapter on weights that exist only inside the run would not load by itself, so it is merged at the end.
        if plan is plans[-1] and (start.weights is None or plan.recipe.method == "full"):
            folder = run.output
        if not world.broadcast(folder.exists()):
            stage.announce(len(plans))
            train_stage(stage, start, plans, folder, resuming=resuming)
            resuming = False
            if folder != run.output:
                gc.collect()  # The next stage, or the merge, needs this one's memory.
        start = Start(start.weights, folder) if is_adapter(folder) else Start(folder)
        steps_before += world.broadcast(world.leads and run.record["stages"][number - 1]["steps"])
    if world.leads and not run.output.exists():
        run.notify("The last adapter sits on weights from an earlier stage, so the output is a merged model.")
        merge_into(run.output, plans[-1].model_spec, start)


@contextmanager
def _marked(name: str | None) -> Iterator[None]:
    """Keep a marker file in being. The last run that shares it removes it, unless someone has written into it."""
    if name is None:
        yield
        return
    with Path(name).open("ab") as marker:
        fcntl.flock(marker, fcntl.LOCK_SH)
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not Path(name).stat().st_size:
                    Path(name).unlink()


def _what_is_kept(run: Run) -> str:
    if run.output.is_dir():
        return "The trained model is saved"
    finished = len(list(run.path.glob("stages/[0-9]")))
    newest = next((each for each in checkpoints.list_checkpoints(run.path) if each.stage > finished), None)
    if newest:
        return f"The checkpoint of step {newest.step:,} is kept"
    return f"No checkpoint could be saved, so {'this stage' if finished else 'training'} will begin again"


def _explained(error: Exception, run: Run) -> Exception:
    resume = f"{_what_is_kept(run)}; then: {run.resume_command}"
    if isinstance(error, OSError):
        return RunError(f"{explain_os_error(error)} {resume}")
    if is_out_of_memory(error):
        return RunError(f"Out of memory ({first_line(error)}). Free some, or set runtime.memory_gb to less. {resume}")
    return lost_rank(error) or error


@contextmanager
def _threads_of(run: Run, world: World) -> Iterator[None]:
    """Use the number of threads that the run began with, since it changes how sums round."""
    own, record = torch.get_num_threads(), run.record
    if record.get("ranks") == world.size and record["threads"] < own:
        torch.set_num_threads(record["threads"])
    world.wait()
    run.update_record(ranks=world.size, threads=torch.get_num_threads())
    try:
        yield
    finally:
        torch.set_num_threads(own)


def carry_out(plans: Sequence[Plan], run: Run, world: World) -> None:
    """Train the stages that are left, export, and write the run's end. The caller holds the run's lock."""
    recipe = run.recipe
    keep_freed_memory()
    for path in list(checkpoints.leftovers(run.path)) if world.leads else ():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with catching_signals() as signals:
        try:
            marker = recipe.markers.while_training if world.leads else None
            with _marked(marker), tracking(run, recipe), _threads_of(run, world):
                _train_stages(plans, run, world, signals)
                if world.leads:
                    assess_run(run)
                    if recipe.minutes:
                        report_overrun(run, recipe.minutes)
        except Stopped as stop:
            end_run(run, "stopped", signal=stop.signal_number)
            if stop.signal_number:
                raise Interrupted(stop.signal_number, run.path) from None
            return
        except Exception as error:
            failure = _explained(error, run)
            is_known = isinstance(failure, InputError | RunError)
            message = str(failure) if is_known else f"{type(error).__name__}: {first_line(error)}"
            end_run(run, "failed", error=message, bad_input=isinstance(error, InputError))
            if failure is error:
                raise
            raise failure from error
    if world.leads:
        if recipe.markers.when_done:
            (run.path / recipe.markers.when_done).touch()
        if recipe.export:
            gc.collect()
        if failures := export_as_planned(run, recipe.export, recipe.model.trust_remote_code):
            end_run(run, "done", export_errors=failures)
            raise RunError("\n".join(failures))
        end_run(run, "done")
