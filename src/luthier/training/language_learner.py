"""A language model in training: a step's packs, its gradient, and what is done when memory runs out."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from luthier.errors import RunError
from luthier.evaluation.answering import Answerer
from luthier.generation.prompting import Prompting
from luthier.generation.rollouts import TrainerState
from luthier.hardware.devices import empty_cache, is_out_of_memory, seed_generators, trim_cache
from luthier.model.building import build_model
from luthier.model.packed_step import PackedStep, lay_out, run_filler_packs
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.saving import save_model
from luthier.model.scoring import Scores
from luthier.objectives.base.objective import Objective, PackLoss, Step
from luthier.objectives.base.rewards import RewardFunction
from luthier.runs import checkpoints
from luthier.runs.events import StepStats
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Group, examples_of
from luthier.training.learner import Learner, Stage, StepFigures
from luthier.training.picture_plan import distinct_pictures, has_time_for_tower
from luthier.weights.loading import Start

AHEAD_ON = ("cuda", "mps")
"""Devices that work on while the host lays out the next step."""
PICTURES_A_ROUND, ROUNDS_TOLD = 50, 20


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

    def accumulate(self, packed: PackedStep, denominator: float, loss_scale: float = 1.0) -> StepFigures:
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
            model.use(model.paths._replace(graphs=False))  # Their memory is theirs alone.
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


class LanguageLearner(Learner):
    model: Model

    def __init__(self, stage: Stage, start: Start, checkpoint: Path | None = None) -> None:
        super().__init__(stage)
        plan, run = stage.plan, stage.run
        # First, so that a model that the objective needs only beforehand has left memory when this one comes.
        objective = plan.objective.load(stage.context(start, is_resumed=checkpoint is not None))
        run.begin_phase("Loading the model")
        self._stage, self._start = stage, start
        start = Start(checkpoint) if checkpoint and self._loads_from_checkpoint else start
        self.model, notices = build_model(plan.recipe, plan.model_spec, self.world, start, plan.corpus.used_tokens)
        for notice in notices + objective.adjust(self.model) + choose_fast_paths(self.model, plan.corpus.longest):
            run.notify(notice)
        if plan.corpus.tally.pictures:
            self.model.tower.writes_cache = True
        self._has_seen_pictures = False
        self.accumulator = Accumulator(self.model.train(), objective, objective.packer(self.model), run.notify)
        self._begin(checkpoint)

    def _see_pictures(self) -> None:
        """Unless the run is too short to meet them all. The tower then sees each when its step comes."""
        plan, world, pictures = self.plan, self.world, distinct_pictures(self.plan.corpus)
        if self._has_seen_pictures or not pictures or plan.steps < plan.first_epoch_steps:
            return
        self._has_seen_pictures = True
        if not has_time_for_tower(plan.recipe, pictures, plan.model_spec):
            return
        at_once = max(PICTURES_A_ROUND * world.size, len(pictures) // ROUNDS_TOLD)
        for start in range(0, len(pictures), world.size):
            if start % at_once < world.size:
                self._stage.run.begin_phase(f"Looking at the pictures: {start:,} of {len(pictures):,}")
            self._stage.check_stop()
            for picture in pictures[start + world.rank : start + world.rank + 1]:
                self.model.tower.features(picture.key)

    def precompute(self, groups: Iterable[Group] | None = None) -> None:
        self._see_pictures()
        upcoming = self._stage.context(self._start).groups_to_come() if groups is None else groups
        self.accumulator.objective.precompute(self.model, upcoming)

    def precompute_for_timing(self) -> None:
        self.precompute(chain(self.plan.corpus.held_out, *self.plan.sampled_steps))

    def _trainer_state(self) -> TrainerState:
        step, steps = self.state.step, self.plan.steps
        return TrainerState(step, steps, step / (self.plan.first_epoch_steps or steps))

    def evaluate(self, groups: Sequence[Group]) -> Scores:
        return self.accumulator.objective.evaluate(self.model, self.accumulator.packer, groups, self._trainer_state())

    def answerer(self, prompting: Prompting, reward: RewardFunction | None = None) -> Answerer:
        return Answerer(self.model, prompting, reward)

    def lay_out(self, groups: Sequence[Group]) -> PackedStep | None:
        return None if self.plan.objective.rollouts else self.accumulator.lay_out(groups)

    def while_waiting(self, meanwhile: Callable[[], None]) -> None:
        if self.world.device.type in AHEAD_ON:
            self.accumulator.meanwhile = meanwhile

    def learn(
        self, groups: Sequence[Group], lr: float, randomness: Sequence[int], packed: PackedStep | None = None
    ) -> tuple[Step, StepStats | None]:
        seed, accumulator = self.plan.recipe.training.seed, self.accumulator
        own, shared = (np.random.SeedSequence([seed, x, *randomness]).generate_state(2) for x in (self.world.rank, 0))
        seed_generators(self.world.device, int(shared[1]))
        step = accumulator.objective.prepare(self.model, accumulator.packer, groups, self._trainer_state())
        packs = accumulator.lay_out(step.groups) if packed is None or step.groups is not groups else packed

        def accumulate(loss_scale: float) -> StepFigures:
            seed_generators(self.world.device, int(own[0]))
            return accumulator.accumulate(packs, step.denominator, loss_scale)

        stats = self._update(step, lr, accumulate)
        for _ in range(step.updates - 1 if stats else 0):
            stats = self._update(step, lr, accumulate) or stats
        return step, stats

    def _write_weights(self, folder: Path) -> None:
        save_model(self.model, folder, self.prompting.stop_tokens, self.plan.recipe.applied_quantization)

    @property
    def _loads_from_checkpoint(self) -> bool:
        return self.plan.recipe.method == "full"

    def _own_state(self) -> dict[str, Any]:
        return {
            "after_out_of_memory": self.world.gather([self.accumulator.packer.tokens, self.model.recomputes]),
            "pack_tokens": self.plan.recipe.runtime.pack_tokens,
        }

    def _restore(self, folder: Path) -> None:
        super()._restore(folder)
        state, pack_tokens = checkpoints.read_state(folder), self.plan.recipe.runtime.pack_tokens
        if (state["pack_tokens"], len(state["after_out_of_memory"])) == (pack_tokens, self.world.size):
            tokens, recomputes = state["after_out_of_memory"][self.world.rank]
            self.accumulator.packer = replace(self.accumulator.packer, tokens=tokens)
            if recomputes:
                self.model.recompute_activations()
