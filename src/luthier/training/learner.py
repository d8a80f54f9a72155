"""A stage's model and optimizer: the gradient of one step, the update, and checkpoints."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from luthier.data.corpus.feeds import Cursor
from luthier.errors import RunError
from luthier.evaluation.answering import Answerer
from luthier.generation.rollouts import TrainerState
from luthier.hardware.devices import empty_cache, is_out_of_memory, trim_cache
from luthier.hardware.world import World
from luthier.model.building import build_model
from luthier.model.packed_step import PackedStep, lay_out, run_filler_packs
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.saving import save_model
from luthier.model.scoring import Scores
from luthier.model.sharding import laid_out_like, whole
from luthier.objectives.base.objective import Objective, PackLoss, StageContext, Step
from luthier.runs import checkpoints
from luthier.runs.events import PlanEvent, Position, StepCounts, StepStats
from luthier.runs.processes import Signals, Stopped
from luthier.runs.run import Run
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Group, examples_of
from luthier.storage import atomic_folder
from luthier.training.optimizers import Updater
from luthier.training.plan import Plan
from luthier.weights.loading import Start
from luthier.weights.tensor_files import TensorFiles, write_tensors


@dataclass
class Stage:
    plan: Plan
    number: int
    steps_before: int
    world: World
    run: Run
    signals: Signals
    is_dry_run: bool = False
    can_stop: bool = True

    def position(self, step: int) -> Position:
        return {"stage": self.number, "step": step, "overall_step": self.steps_before + step}

    def announce(self, stages: int, *, is_revised: bool = False) -> None:
        event: PlanEvent = {"event": "plan", "stage": self.number, "stages": stages, **self.plan.describe()}
        self.run.log({**event, "revised": True} if is_revised else event)

    def stop_signs(self) -> list[float]:
        """The signal that this rank has received, or 0, and whether `luthier stop` has been called."""
        return [self.signals.received, self.run.stop_requested]

    def check_stop(self) -> None:
        signal, is_asked_to_stop = self.world.largest(self.stop_signs())
        if self.can_stop and (signal or is_asked_to_stop):
            raise Stopped(int(signal) or None)

    def context(self, start: Start, *, is_resumed: bool = False) -> StageContext:
        plan, beginning = self.plan, (self.plan.model_spec, start, is_resumed, self.is_dry_run)
        return StageContext(plan.recipe, plan.runtime, plan.corpus, self.world, self.run, self.check_stop, *beginning)


def _backward(loss: PackLoss) -> Tensor:
    """Run the backward pass, and let the graph go: its nodes would cut up the heap for the next pack."""
    loss.scaled.backward()
    return loss.sums


@dataclass
class Accumulator:
    model: Model
    objective: Objective
    packer: Packer
    """Replaced by a smaller one after running out of memory."""
    notify: Callable[[str], None] = print
    meanwhile: Callable[[], None] = lambda: None
    """Called while the device is still at work on a step."""

    def lay_out(self, groups: Sequence[Group]) -> PackedStep:
        return lay_out(self.model, self.packer, groups)

    def run_packs(self, packed: PackedStep, scale: float) -> Tensor:
        """Run each pack forward and back, and sum the terms. Nothing is read back, so the host runs ahead of a GPU."""
        sums = torch.zeros(len(self.objective.terms), device=self.model.device)
        self.model.drop_gradients()
        losses = self.objective.pack_losses(self.model, packed, scale)
        for _ in packed.batches:
            sums += _backward(next(losses))
        run_filler_packs(self.model, packed, backward=True)
        return sums

    def _use_less_memory(self, packed: PackedStep) -> str:
        model, smallest = self.model, max((self.packer.size(group.examples) for group in packed.own), default=0)
        largest = max((batch.pack.tokens.size for batch in packed.batches), default=0)
        if model.paths.graphs:
            model.use(model.paths._replace(graphs=False))
            return "Out of memory, so the step is repeated without CUDA graphs."
        if not model.sharded:  # Sharded ranks run in lockstep, so one cannot start again alone.
            if largest > smallest and self.packer.tokens > largest // 2:
                self.packer = replace(self.packer, tokens=largest // 2)
                return f"Out of memory, so the step is repeated in packs of up to {self.packer.tokens:,} tokens."
            if not model.recomputes and model.recompute_activations():
                return "Out of memory, so the step is repeated with activation checkpointing."
        raise RunError(
            f"Out of memory on a pack of {largest:,} tokens. Resume with more memory free or, if sharded, with a lower "
            "runtime.pack_tokens; or train again with a lower --max-length, --method qlora or a smaller --model."
        )

    def accumulate(
        self, packed: PackedStep, denominator: float, loss_scale: float = 1.0
    ) -> tuple[dict[str, float], StepCounts]:
        """Leave the gradient of the mean loss, times `loss_scale`, on every rank. Returns the objective's terms."""
        model, world = self.model, self.model.world
        scale = loss_scale / denominator * (world.size if model.sharded else 1)  # FSDP averages over ranks.
        while True:
            try:
                packed = packed if packed.packer == self.packer else self.lay_out(packed.groups)
                sums = self.run_packs(packed, scale)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only here, outside the handler, has the traceback let go of the activations.
            gc.collect()
            empty_cache(model.device)
            self.notify(self._use_less_memory(packed))
        self.meanwhile()
        trim_cache(model.device)
        if world.size > 1 and not model.sharded:
            world.sum_gradients(list(model.trainable().values()))
        examples, computed = examples_of(packed.groups), sum(batch.tokens.numel() for batch in packed.batches)
        *means, computed = world.sum(torch.cat([sums / denominator, sums.new_full([1], computed)])).tolist()
        return dict(zip(self.objective.terms, means, strict=True)), {
            "examples": len(examples),
            "tokens": sum(map(len, examples)),
            "trained_tokens": sum(len(example.trained) for example in examples),
            "computed_tokens": int(computed),
        }


@dataclass
class LoopState:
    """Where the loop stands. A checkpoint stores it."""

    step: int = 0
    cursor: Cursor = Cursor()  # noqa: RUF009 (it is immutable)
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_scores: Mapping[str, Any] | None = None
    evaluations_since_best: int = 0


class Learner:
    def __init__(self, stage: Stage, start: Start, checkpoint: Path | None = None) -> None:
        plan, run = stage.plan, stage.run
        self.plan, self.world, self.state = plan, stage.world, LoopState()
        recipe = plan.recipe
        self.prompting = plan.prompting
        # First, so that a model that the objective needs only beforehand has left memory when this one comes.
        objective = plan.objective.load(stage.context(start, is_resumed=checkpoint is not None))
        run.begin_phase("Loading the model")
        self._stage, self._start = stage, start
        start = Start(checkpoint) if checkpoint and recipe.method == "full" else start
        self.model, notices = build_model(recipe, plan.model_spec, self.world, start, plan.corpus.used_tokens)
        for notice in notices + objective.adjust(self.model) + choose_fast_paths(self.model, plan.corpus.longest):
            run.notify(notice)
        self.accumulator = Accumulator(self.model, objective, objective.packer(self.model), run.notify)
        self.updater = Updater(self.model.train(), recipe.optimizer)
        if checkpoint:
            self._restore(checkpoint)

    def precompute(self, groups: Iterable[Group] | None = None) -> None:
        """Show the objective these groups, or all that are to come, while the model is untrained."""
        upcoming = self._stage.context(self._start).groups_to_come() if groups is None else groups
        self.accumulator.objective.precompute(self.model, upcoming)

    def precompute_for_timing(self) -> None:
        """While it is not known how many steps will come."""
        self.precompute(chain(self.plan.corpus.held_out, *self.plan.sampled_steps))

    def reset_optimizer(self) -> None:
        del self.updater  # Its state goes before the next one's comes.
        self.updater = Updater(self.model, self.plan.recipe.optimizer)

    def _trainer_state(self) -> TrainerState:
        step, steps = self.state.step, self.plan.steps
        return TrainerState(step, steps, step / (self.plan.first_epoch_steps or steps))

    def evaluate(self, groups: Sequence[Group]) -> Scores:
        return self.accumulator.objective.evaluate(self.model, self.accumulator.packer, groups, self._trainer_state())

    def answerer(self, plan: Plan) -> Answerer:
        return Answerer(self.model, plan.prompting, plan.objective.reward_function)

    def _update(self, step: Step, packed: PackedStep, lr: float, seed: int) -> StepStats | None:
        accumulator, updater, first_scale = self.accumulator, self.updater, self.updater.loss_scale
        while True:
            torch.manual_seed(seed)
            terms, counts = accumulator.accumulate(packed, step.denominator, updater.loss_scale)
            norm = updater.gradient_norm() if step.groups else 0.0
            if np.isfinite([terms["loss"], norm]).all():
                if step.groups:
                    updater.update(lr, norm)
                return cast(StepStats, {**terms, **counts, "lr": lr, "grad_norm": norm, **step.figures})
            if not (np.isfinite(terms["loss"]) and updater.lower_loss_scale()):
                updater.loss_scale = first_scale
                return None

    def learn(
        self, groups: Sequence[Group], lr: float, randomness: Sequence[int], packed: PackedStep | None = None
    ) -> tuple[Step, StepStats | None]:
        """Take one step. One whose loss or gradient is not finite changes no weight, and has no figures.

        `packed` has the same groups, if they were laid out ahead of time.
        """
        seed, accumulator = self.plan.recipe.training.seed, self.accumulator
        own, shared = (np.random.SeedSequence([seed, x, *randomness]).generate_state(2) for x in (self.world.rank, 0))
        torch.manual_seed(int(shared[1]))
        step = accumulator.objective.prepare(self.model, accumulator.packer, groups, self._trainer_state())
        if packed is None or step.groups is not groups:
            packed = accumulator.lay_out(step.groups)
        stats = self._update(step, packed, lr, int(own[0]))
        for _ in range(step.updates - 1 if stats else 0):
            stats = self._update(step, packed, lr, int(own[0])) or stats
        return step, stats

    @contextmanager
    def _new_folder(self, path: Path) -> Iterator[Path]:
        if self.world.leads:
            with atomic_folder(path) as folder:
                yield folder
        else:
            yield path
        self.world.wait()

    def _write_model(self, folder: Path) -> None:
        save_model(self.model, folder, self.prompting.stop_tokens, self.plan.recipe.applied_quantization)
        if self.world.leads:
            self.prompting.save(folder, self.plan.model_spec.vocabulary)

    def save_output(self, path: Path) -> None:
        with self._new_folder(path) as folder:
            self._write_model(folder)

    def save_checkpoint(self, path: Path) -> None:
        updater, leads = self.updater, self.world.leads
        state = {
            "progress": asdict(self.state),
            "loss_scale": [updater.loss_scale, updater.steps_at_scale],
            "scales_loss": updater.scales_loss,
            "after_out_of_memory": self.world.gather([self.accumulator.packer.tokens, self.model.recomputes]),
            "pack_tokens": self.plan.recipe.runtime.pack_tokens,
            "optimizer": updater.describe_state(),
        }
        with self._new_folder(path) as folder:
            self._write_model(folder)
            if self.plan.recipe.method != "full":
                weights = ((name, whole(each)) for name, each in updater.parameters.items())
                write_tensors(folder, "trainable", weights, write=leads)
            write_tensors(folder, "optimizer", updater.state_tensors(), write=leads)
            if leads:
                checkpoints.seal(folder, state)

    @torch.no_grad()
    def _restore(self, folder: Path) -> None:
        state, updater, recipe = checkpoints.read_state(folder), self.updater, self.plan.recipe
        if recipe.method != "full":
            weights = TensorFiles(folder, "trainable")
            for name, parameter in updater.parameters.items():
                parameter.copy_(laid_out_like(parameter, weights[name]))
        updater.restore(state["optimizer"], TensorFiles(folder, "optimizer"))
        self.state = LoopState(**state["progress"] | {"cursor": Cursor(*state["progress"]["cursor"])})
        # A checkpoint of another precision has no scale to go on with. In the first release's, it is 1 throughout.
        if updater.scales_loss and state.get("scales_loss", state["loss_scale"][0] != 1):
            updater.loss_scale, updater.steps_at_scale = state["loss_scale"]
        if (state["pack_tokens"], len(state["after_out_of_memory"])) == (recipe.runtime.pack_tokens, self.world.size):
            tokens, recomputes = state["after_out_of_memory"][self.world.rank]
            self.accumulator.packer = replace(self.accumulator.packer, tokens=tokens)
            if recomputes:
                self.model.recompute_activations()
