"""A stage's model, objective and optimizer, and their trip to disk and back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from luthier.data.feed import Cursor
from luthier.model.loading import Start, build_model
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.saving import save_model
from luthier.model.sharding import laid_out_like, whole
from luthier.model.tensor_files import TensorFiles, write_tensors
from luthier.model.world import World
from luthier.objectives.objective import Objective
from luthier.objectives.sft import Supervised
from luthier.results.prompting import Prompting
from luthier.runs import checkpoints
from luthier.runs.run import Run
from luthier.storage import atomic_folder
from luthier.training.optimizers import describe_state, restore_state, state_tensors
from luthier.training.plan import Plan
from luthier.training.step import Work, accumulate_gradients
from luthier.training.teacher import distillation, share_packs
from luthier.training.updates import Updater


@dataclass
class Progress:
    step: int = 0
    cursor: Cursor = Cursor()  # noqa: RUF009 (it is immutable)
    skipped_in_a_row: int = 0
    best_step: int | None = None
    best_scores: dict[str, Any] | None = None
    evaluations_since_best: int = 0


class Learner:
    def __init__(
        self,
        plan: Plan,
        start: Start,
        world: World,
        run: Run,
        check_stop: Callable[[], None],
        checkpoint: Path | None = None,
    ) -> None:
        self.plan, self.world, self.run, self.progress = plan, world, run, Progress()
        recipe = plan.recipe
        self.prompting = Prompting.of(recipe, plan.blueprint.vocabulary, plan.corpus.tally)
        # First, so that a teacher that only fills its cache has left memory before the student comes.
        self.objective: Objective = distillation(plan, world, run, check_stop) if recipe.teacher else Supervised()
        run.emit("phase", name="Loading the model")
        start = Start(checkpoint) if checkpoint and recipe.method == "full" else start
        self.model, notices = build_model(recipe, plan.blueprint, world, start, plan.corpus.used_tokens.tolist())
        for notice in notices + choose_fast_paths(self.model, plan.corpus.longest):
            self.notify(notice)
        if isinstance(teacher := getattr(self.objective, "teacher", None), Model):
            share_packs(self.model, teacher)
        self.updater = Updater(self.model.train(), recipe.optimizer)
        if checkpoint:
            self._restore(checkpoint)

    def notify(self, text: str) -> None:
        self.run.emit("notice", text=text)

    def learn(self, work: Work, lr: float, randomness: Sequence[int]) -> dict[str, float] | None:
        """One step. If its loss or gradient is not finite, the weights stay as they were and the result is `None`."""
        updater, first_scale = self.updater, self.updater.loss_scale
        seed = np.random.SeedSequence([self.plan.recipe.training.seed, self.world.rank, *randomness])
        while True:
            torch.manual_seed(int(seed.generate_state(1)[0]))
            stats = accumulate_gradients(self.model, self.objective, work, updater.loss_scale, self.notify)
            norm = updater.gradient_norm()
            if np.isfinite([stats["loss"], norm]).all():
                updater.update(lr, norm)
                return stats | {"lr": lr, "grad_norm": norm}
            if not (np.isfinite(stats["loss"]) and updater.lower_loss_scale()):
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

    def _write_model(self, folder: Path) -> None:
        recipe = self.plan.recipe
        save_model(
            self.model, folder, self.prompting.stop_tokens, recipe.quantization if recipe.method == "qlora" else None
        )
        if self.world.leads:
            self.prompting.save(folder)

    def save_output(self, path: Path) -> None:
        with self._new_folder(path) as folder:
            self._write_model(folder)

    def save_checkpoint(self, path: Path) -> None:
        updater, leads = self.updater, self.world.leads
        state = {
            "progress": asdict(self.progress),
            "loss_scale": [updater.loss_scale, updater.steps_at_scale],
            "scales_loss": updater.scales_loss,
            "after_out_of_memory": self.world.gather([self.model.pack_tokens, self.model.recomputes]),
            "pack_tokens": self.plan.recipe.runtime.pack_tokens,
            "optimizer": describe_state(updater.optimizer, updater.parameters),
        }
        with self._new_folder(path) as folder:
            self._write_model(folder)
            if self.plan.recipe.method != "full":
                write_tensors(
                    folder, "trainable", ((name, whole(each)) for name, each in updater.parameters.items()), write=leads
                )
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
        self.progress = Progress(**state["progress"] | {"cursor": Cursor(*state["progress"]["cursor"])})
        # A checkpoint of another precision has no scale to go on with. In the first release's, it is 1 throughout.
        if updater.scales_loss and state.get("scales_loss", state["loss_scale"][0] != 1):
            updater.loss_scale, updater.steps_at_scale = state["loss_scale"]
        if (state["pack_tokens"], len(state["after_out_of_memory"])) == (recipe.runtime.pack_tokens, self.world.size):
            self.model.pack_tokens, recomputes = state["after_out_of_memory"][self.world.rank]
            if recomputes:
                self.model.recompute_activations()
