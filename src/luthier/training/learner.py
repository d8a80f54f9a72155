"""A stage's model, objective and optimizer, and their trip to disk and back."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np
import torch

from luthier.data.corpus.feed import Cursor
from luthier.model.building import build_model
from luthier.model.probe import choose_fast_paths
from luthier.model.saving import save_model
from luthier.model.sharding import laid_out_like, whole
from luthier.model.work import Work
from luthier.objectives.objective import Drawn
from luthier.objectives.scoring import Scores
from luthier.runs import checkpoints
from luthier.runs.events import StepStats
from luthier.runs.results import ScoreSummary
from luthier.sequences.group import Group
from luthier.storage import atomic_folder
from luthier.training.optimizers import describe_state, restore_state, state_tensors
from luthier.training.stage import Stage
from luthier.training.step import Accumulator
from luthier.training.updates import Updater
from luthier.weights.loading import Start
from luthier.weights.tensor_files import TensorFiles, write_tensors


@dataclass
class LoopState:
    """Where the loop stands. A checkpoint stores it."""

    step: int = 0
    cursor: Cursor = Cursor()  # noqa: RUF009 (it is immutable)
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_scores: ScoreSummary | None = None
    evaluations_since_best: int = 0


class Learner:
    def __init__(self, stage: Stage, start: Start, checkpoint: Path | None = None) -> None:
        plan, run = stage.plan, stage.run
        self.plan, self.world, self.state = plan, stage.world, LoopState()
        recipe = plan.recipe
        self.prompting = plan.prompting
        self.drawn = Drawn()
        """The answers that the last step drew."""
        # First, so that a model that the objective needs only beforehand has left memory when this one comes.
        objective = plan.objective.load(stage.context(start, is_resumed=checkpoint is not None))
        run.begin_phase("Loading the model")
        self._stage, self._start = stage, start
        start = Start(checkpoint) if checkpoint and recipe.method == "full" else start
        self.model, notices = build_model(recipe, plan.blueprint, self.world, start, plan.corpus.used_tokens.tolist())
        for notice in notices + objective.adjust(self.model) + choose_fast_paths(self.model, plan.corpus.longest):
            run.notify(notice)
        self.accumulator = Accumulator(self.model, objective, objective.packer(self.model), run.notify)
        self.updater = Updater(self.model.train(), recipe.optimizer)
        if checkpoint:
            self._restore(checkpoint)
        elif recipe.minutes or stage.is_dry_run:  # How many steps will come is not known yet.
            self.study(chain(plan.corpus.held_out, *plan.sampled_steps))
        else:
            self.study()

    def study(self, groups: Iterable[Group] | None = None) -> None:
        """Show the objective these groups, or all that are to come, while the model is untrained."""
        upcoming = self._stage.context(self._start).groups_to_come() if groups is None else groups
        self.accumulator.objective.study(self.model, upcoming)

    def reset_optimizer(self) -> None:
        del self.updater  # Its state goes before the next one's comes.
        self.updater = Updater(self.model, self.plan.recipe.optimizer)

    def _note_progress(self) -> None:
        self.accumulator.objective.note_progress(self.state.step, self.plan.steps, self.plan.first_epoch_steps)

    def evaluate(self, groups: Sequence[Group]) -> Scores:
        self._note_progress()
        return self.accumulator.objective.evaluate(self.model, self.accumulator.packer, groups)

    def _update(self, work: Work, lr: float, seed: int) -> StepStats | None:
        accumulator, updater, first_scale = self.accumulator, self.updater, self.updater.loss_scale
        while True:
            torch.manual_seed(seed)
            terms, counts = accumulator.accumulate(work, updater.loss_scale)
            norm = updater.gradient_norm() if work.groups else 0.0
            if np.isfinite([terms["loss"], norm]).all():
                if work.groups:
                    updater.update(lr, norm)
                return cast(StepStats, {**terms, **counts, "lr": lr, "grad_norm": norm})
            if not (np.isfinite(terms["loss"]) and updater.lower_loss_scale()):
                updater.loss_scale = first_scale
                return None

    def learn(self, work: Work, lr: float, randomness: Sequence[int]) -> StepStats | None:
        """Take one step. One whose loss or gradient is not finite changes no weight, and gives `None`."""
        seed = self.plan.recipe.training.seed
        own, shared = (
            np.random.SeedSequence([seed, rank, *randomness]).generate_state(2) for rank in (self.world.rank, 0)
        )
        torch.manual_seed(int(shared[1]))
        self._note_progress()
        work = self.accumulator.prepared(work)
        self.drawn = work.groups if isinstance(work.groups, Drawn) else Drawn()
        stats = self._update(work, lr, int(own[0]))
        for _ in range(self.accumulator.objective.updates - 1 if stats else 0):
            stats = self._update(work, lr, int(own[0])) or stats
        return stats and cast(StepStats, {**stats, **self.drawn.figures})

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
            self.prompting.save(folder, self.plan.blueprint.vocabulary)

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
            "optimizer": describe_state(updater.optimizer, updater.parameters),
        }
        with self._new_folder(path) as folder:
            self._write_model(folder)
            if self.plan.recipe.method != "full":
                weights = ((name, whole(each)) for name, each in updater.parameters.items())
                write_tensors(folder, "trainable", weights, write=leads)
            write_tensors(folder, "optimizer", state_tensors(updater.optimizer, updater.parameters), write=leads)
            if leads:
                checkpoints.seal(folder, state)

    @torch.no_grad()
    def _restore(self, folder: Path) -> None:
        state, updater, recipe = checkpoints.read_state(folder), self.updater, self.plan.recipe
        if recipe.method != "full":
            weights = TensorFiles(folder, "trainable")
            for name, parameter in updater.parameters.items():
                parameter.copy_(laid_out_like(parameter, weights[name]))
        restore_state(
            updater.optimizer,
            updater.parameters,
            state["optimizer"],
            TensorFiles(folder, "optimizer"),
            recipe.optimizer,
        )
        self.state = LoopState(**state["progress"] | {"cursor": Cursor(*state["progress"]["cursor"])})
        # A checkpoint of another precision has no scale to go on with. In the first release's, it is 1 throughout.
        if updater.scales_loss and state.get("scales_loss", state["loss_scale"][0] != 1):
            updater.loss_scale, updater.steps_at_scale = state["loss_scale"]
        if (state["pack_tokens"], len(state["after_out_of_memory"])) == (recipe.runtime.pack_tokens, self.world.size):
            tokens, recomputes = state["after_out_of_memory"][self.world.rank]
            self.accumulator.packer = replace(self.accumulator.packer, tokens=tokens)
            if recomputes:
                self.model.recompute_activations()
