"""One process's part in a run, from its first unfinished stage to its end."""

import fcntl
import gc
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from luthier.display import program, quoted_path
from luthier.errors import InputError, Interrupted, RunError, explain_os_error, first_line
from luthier.evaluation.run_answers import assess_run
from luthier.exports.exporting import export_as_planned
from luthier.hardware.heap import keep_freed_memory
from luthier.hardware.memory import is_out_of_memory
from luthier.hardware.world import World
from luthier.runs import checkpoints
from luthier.runs.ending import end_run
from luthier.runs.run import Run
from luthier.runs.stopping import Signals, Stopped, catching_signals
from luthier.runs.trackers import tracking
from luthier.training.budget import report_overrun
from luthier.training.plan import Plan
from luthier.training.stage import Stage
from luthier.training.stages import merge_into, prepare_start, stage_folder, start_after, train_stage
from luthier.weights.loading import Start


def first_start(plan: Plan) -> Start:
    adapter = plan.blueprint.spec.start_from
    return Start(adapter=Path(adapter) if adapter else None)


def _train_stages(plans: Sequence[Plan], run: Run, world: World, signals: Signals) -> None:
    resuming = world.broadcast(world.leads and bool(run.events("plan")))
    start, steps_before = first_start(plans[0]), 0
    for number, plan in enumerate(plans, 1):
        stage, folder = Stage(plan, number, steps_before, world, run, signals), stage_folder(run.path, number)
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
        start = start_after(start, folder)
        steps_before += world.broadcast(world.leads and run.record["stages"][number - 1]["steps"])
    if world.leads and not run.output.exists():
        run.notify("The last adapter sits on weights from an earlier stage, so the output is a merged model.")
        merge_into(run.output, plans[-1].blueprint, start)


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
    resume = f"{_what_is_kept(run)}; then: {program()} resume {quoted_path(run.path)}"
    if isinstance(error, OSError):
        return RunError(f"{explain_os_error(error)} {resume}")
    if is_out_of_memory(error):
        return RunError(f"Out of memory ({first_line(error)}). Free some, or set runtime.memory_gb to less. {resume}")
    return error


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
            with (
                _marked(recipe.markers.while_training if world.leads else None),
                tracking(run, recipe),
                _threads_of(run, world),
            ):
                _train_stages(plans, run, world, signals)
                if world.leads:
                    assess_run(run, plans[-1].recipe.eval)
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
