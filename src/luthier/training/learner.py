"""A stage's model and optimizer, as far as language models and encoders are alike: the update, and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from luthier.data.corpus.feeds import Cursor
from luthier.evaluation.answering import AnyAnswerer
from luthier.generation.prompting import Prompting
from luthier.hardware.world import World
from luthier.model.encoder import EncoderModel
from luthier.model.packed_step import PackedStep
from luthier.model.root import Model
from luthier.model.scoring import Scores
from luthier.model.sharding import laid_out_like, whole
from luthier.objectives.base.objective import StageContext, Step
from luthier.objectives.base.rewards import RewardFunction
from luthier.runs import checkpoints
from luthier.runs.events import PlanEvent, Position, StepCounts, StepStats
from luthier.runs.processes import Signals, Stopped
from luthier.runs.run import Run
from luthier.sequences.rows import Group
from luthier.storage import atomic_folder, file_digest
from luthier.training.optimizers import Updater
from luthier.training.plan import Plan
from luthier.weights.loading import Start
from luthier.weights.tensor_files import TensorFiles, write_tensors

StepFigures = tuple[dict[str, float], StepCounts]
"""The objective's terms, and what was computed."""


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


@dataclass
class LoopState:
    """Where the loop stands. A checkpoint stores it."""

    step: int = 0
    cursor: Cursor = Cursor()  # noqa: RUF009 (it is immutable)
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_scores: Mapping[str, Any] | None = None
    evaluations_since_best: int = 0


class Learner(ABC):
    """What the loop knows of a model. A subclass loads `model`, and then calls `_begin`."""

    model: Model | EncoderModel

    def __init__(self, stage: Stage) -> None:
        self.plan, self.world, self.state = stage.plan, stage.world, LoopState()
        self.prompting = stage.plan.prompting

    def _begin(self, checkpoint: Path | None) -> None:
        self.updater = Updater(self.model, self.plan.recipe.optimizer)
        if checkpoint:
            self._restore(checkpoint)

    @abstractmethod
    def precompute(self, groups: Iterable[Group] | None = None) -> None:
        """Work on these groups, or all that are to come, while the model is untrained."""

    @abstractmethod
    def precompute_for_timing(self) -> None:
        """While it is not known how many steps will come."""

    def warm_start(self) -> None:  # noqa: B027 (a language model needs none)
        """Use the plan's training rows before the first step. What was scored until now is the starting model."""

    def reset_optimizer(self) -> None:
        del self.updater  # Its state goes before the next one's comes.
        self.updater = Updater(self.model, self.plan.recipe.optimizer)

    def weights(self) -> dict[str, Tensor]:
        """A copy of those that are trained."""
        return {name: each.detach().to("cpu", copy=True) for name, each in self.model.trainable().items()}

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor] | TensorFiles) -> None:
        for name, parameter in self.model.trainable().items():
            parameter.copy_(laid_out_like(parameter, weights[name]))

    @abstractmethod
    def evaluate(self, groups: Sequence[Group]) -> Scores: ...

    @abstractmethod
    def answerer(self, prompting: Prompting, reward: RewardFunction | None = None) -> AnyAnswerer: ...

    def lay_out(self, groups: Sequence[Group]) -> PackedStep | None:
        """A step's packs, if they can be made ahead of time."""
        return None

    def while_waiting(self, meanwhile: Callable[[], None]) -> None:  # noqa: B027 (not every learner waits)
        """Give the host work to do while an accelerator is busy with a step."""

    @abstractmethod
    def learn(
        self, groups: Sequence[Group], lr: float, randomness: Sequence[int], packed: PackedStep | None = None
    ) -> tuple[Step, StepStats | None]:
        """Take one step. One whose loss or gradient is not finite changes no weight, and has no figures.

        `packed` has the same groups, if they were laid out ahead of time.
        """

    def _update(self, step: Step, lr: float, accumulate: Callable[[float], StepFigures]) -> StepStats | None:
        """`accumulate` leaves the gradient of the mean loss, times the loss scale that it is given, on every rank."""
        updater, first_scale = self.updater, self.updater.loss_scale
        while True:
            terms, counts = accumulate(updater.loss_scale)
            norm = updater.gradient_norm() if step.groups else 0.0
            if np.isfinite([terms["loss"], norm]).all():
                if step.groups:
                    updater.update(lr, norm)
                return cast(StepStats, {**terms, **counts, "lr": lr, "grad_norm": norm, **step.figures})
            if not (np.isfinite(terms["loss"]) and updater.lower_loss_scale()):
                updater.loss_scale = first_scale
                return None

    @contextmanager
    def _new_folder(self, path: Path) -> Iterator[Path]:
        if self.world.leads:
            with atomic_folder(path) as folder:
                yield folder
        else:
            yield path
        self.world.wait()

    @abstractmethod
    def _write_weights(self, folder: Path) -> None: ...

    def _write_model(self, folder: Path) -> None:
        self._write_weights(folder)
        if self.world.leads:
            self.prompting.save(folder, self.plan.model_spec.vocabulary)

    def save_output(self, path: Path) -> None:
        with self._new_folder(path) as folder:
            self._write_model(folder)

    @property
    def _loads_from_checkpoint(self) -> bool:
        """Whether a checkpoint's model is loaded in place of the start. Otherwise what is trained is stored apart."""
        return False

    def _own_state(self) -> dict[str, Any]:
        return {}

    def _write_optimizer(self, folder: Path) -> dict[str, str]:
        """Sharded ranks write their parts at the same time. Returns the digests of those files."""
        world, tensors = self.world, self.updater.state_tensors(self.world.rank)
        if not (isinstance(self.model, Model) and self.model.sharded):
            write_tensors(folder, "optimizer", tensors, write=world.leads)
            return {}
        folder, stem = world.broadcast(folder), f"optimizer-rank{world.rank:04}"
        write_tensors(folder, stem, tensors)
        own = {path.name: file_digest(path) for path in folder.glob(f"{stem}*")}
        return {name: digest for each in world.gather(own) for name, digest in each.items()}

    def save_checkpoint(self, path: Path) -> None:
        updater, leads = self.updater, self.world.leads
        state = {
            "progress": asdict(self.state),
            "loss_scale": [updater.loss_scale, updater.steps_at_scale],
            "scales_loss": updater.scales_loss,
            **self._own_state(),
            "optimizer": updater.describe_state(),
        }
        with self._new_folder(path) as folder:
            self._write_model(folder)
            if not self._loads_from_checkpoint:
                weights = ((name, whole(each)) for name, each in updater.parameters.items())
                write_tensors(folder, "trainable", weights, write=leads)
            parts = self._write_optimizer(folder)
            if leads:
                checkpoints.seal(folder, state, parts)

    def _restore(self, folder: Path) -> None:
        state, updater = checkpoints.read_state(folder), self.updater
        if not self._loads_from_checkpoint:
            self.set_weights(TensorFiles(folder, "trainable"))
        updater.restore(state["optimizer"], TensorFiles(folder, "optimizer"))
        self.state = LoopState(**state["progress"] | {"cursor": Cursor(*state["progress"]["cursor"])})
        # A checkpoint of another precision has no scale to go on with. In the first release's, it is 1 throughout.
        if updater.scales_loss and state.get("scales_loss", state["loss_scale"][0] != 1):
            updater.loss_scale, updater.steps_at_scale = state["loss_scale"]
