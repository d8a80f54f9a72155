"""What the plan and the loop know about an objective. A new one needs only `pack_loss`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain, islice
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from luthier.data.corpus.feeds import Cursor
from luthier.data.corpus.preparing import Corpus
from luthier.generation.rollouts import Rollouts, TrainerState
from luthier.hardware.world import World
from luthier.kernels.batch import Batch
from luthier.model.memory import ExtraMemory
from luthier.model.packed_step import PackedStep, lay_out, packer_for, run_filler_packs
from luthier.model.root import Model
from luthier.model.scoring import GROUPS_AT_ONCE, Scores, score_tokens
from luthier.objectives.base.rewards import RewardFunction
from luthier.recipe.resolved import (
    SUPERVISED,
    ObjectiveSpec,
    ResolvedData,
    ResolvedRecipe,
    ResolvedRuntime,
    resolve_data,
)
from luthier.recipe.schema import Recipe
from luthier.runs.run import Run
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Example, Group
from luthier.weights.loading import Start
from luthier.weights.model_spec import ModelSpec

NOISES = {"attention_dropout": "Dropout", "hidden_dropout": "Dropout", "dropout": "Dropout", "neftune_alpha": "NEFTune"}
"""Rates that modules keep as plain numbers."""


class StageContext(NamedTuple):
    """The stage that an objective is loaded for."""

    recipe: ResolvedRecipe
    runtime: ResolvedRuntime
    corpus: Corpus
    world: World
    run: Run
    check_stop: Callable[[], None]
    """Raises if the run has been asked to stop. All ranks must call it together."""
    model_spec: ModelSpec
    start: Start
    is_resumed: bool
    is_dry_run: bool = False

    def groups_to_come(self) -> Iterator[Group]:
        """Those that are held out or trained on, each at least once."""
        steps = islice(self.corpus.feed.steps(self.recipe.training.batch_size, Cursor()), self.recipe.schedule.steps)
        trained = (group for groups, _ in steps for group in groups)
        needed = None if self.recipe.data.mixed else self.corpus.per_epoch
        return chain(self.corpus.held_out, islice(trained, needed))


class PackLoss(NamedTuple):
    scaled: Tensor
    """What to call `backward` on."""
    sums: Tensor
    """Each of the objective's `terms`, summed over the pack."""


@dataclass
class Step:
    """What is trained in one step. Where the model wrote the answers, there may be no groups."""

    groups: Sequence[Group]
    denominator: float
    """What the summed loss is divided by. It must not depend on how the step is cut into packs."""
    updates: int = 1
    figures: dict[str, float] = field(default_factory=dict)
    """For the step's event."""
    records: list[dict[str, Any]] = field(default_factory=list)
    """Each sampled answer, for people to read."""
    warnings: list[str] = field(default_factory=list)


def without_noise(model: Model) -> list[str]:
    """Turn dropout and NEFTune off, and name those that were on."""
    silenced = set()
    for module in model.modules():
        for name, noise in ({"p": "Dropout"} if isinstance(module, nn.Dropout) else NOISES).items():
            if isinstance(rate := getattr(module, name, None), float | int) and rate:
                setattr(module, name, 0.0)
                silenced.add(noise)
    return sorted(silenced)


class Objective:
    spec: ClassVar[ObjectiveSpec] = SUPERVISED
    terms: tuple[str, ...] = ("loss",)
    """What a step reports, each summed and divided by its denominator. The first is what is minimised."""
    rollouts: Rollouts | None = None
    """How the model writes a step's answers, if it does."""
    reward_function: RewardFunction | None = None

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: ModelSpec, corpus: Corpus) -> Self:
        """Make the objective, and refuse what it cannot do. No weights are loaded yet."""
        return cls()

    def pinned(self, recipe: ResolvedRecipe) -> ResolvedRecipe:
        """The recipe with whatever else must be stored for the run to repeat."""
        return recipe

    def describe(self) -> dict[str, Any]:
        """What it adds to the plan's summary."""
        return {}

    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each model that it reads, by recipe key. Resuming refuses a change."""
        return {}

    def memory(self, runtime: ResolvedRuntime) -> ExtraMemory:
        return ExtraMemory()

    def flops(self, steps: Sequence[Sequence[Example]]) -> float:
        """Its mean arithmetic for a step, beside the student's."""
        return 0.0

    def load(self, stage: StageContext) -> Self:
        """The objective ready to run, before the student loads. A copy, if it holds weights: the plan outlives them."""
        return self

    def adjust(self, student: Model) -> list[str]:
        """Change the student before its first use. Returns notices."""
        return []

    def precompute(self, student: Model, groups: Iterable[Group]) -> None:
        """Note what the untrained student makes of groups that are to come. Some may have been seen before."""

    def packer(self, student: Model) -> Packer:
        return packer_for(student)

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Step:
        """Every rank gets all of a step's rows and the same seed, and must return the same step."""
        return Step(groups, len(groups))

    def pack_loss(self, model: Model, batch: Batch, groups: Sequence[Group]) -> dict[str, Tensor]:
        """Each of `terms`, summed over the groups in the batch. It runs the model once: `model.token_log_probs`."""
        raise NotImplementedError

    def _scaled(self, terms: dict[str, Tensor], scale: float) -> PackLoss:
        return PackLoss(terms["loss"] * scale, torch.stack([terms[name].detach().float() for name in self.terms]))

    def pack_losses(self, model: Model, packed: PackedStep, scale: float) -> Iterator[PackLoss]:
        """The loss of each batch, computed only when it is asked for, so that one graph exists at a time."""
        return (self._scaled(self.pack_loss(model, batch, packed.groups_in(batch)), scale) for batch in packed.batches)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Scores:
        """The tokens' scores, with the objective's own terms."""
        scores, sums, denominator = score_tokens(model, packer, groups), torch.zeros(len(self.terms)), 0.0
        with model.evaluating():
            for start in range(0, len(groups), GROUPS_AT_ONCE):
                step = self.prepare(model, packer, groups[start : start + GROUPS_AT_ONCE], state)
                packed = lay_out(model, packer, step.groups)
                sums += sum(loss.sums.cpu() for loss in self.pack_losses(model, packed, 1.0))
                run_filler_packs(model, packed, backward=False)
                denominator += step.denominator
        means = model.world.sum(sums.to(model.device)) / denominator
        return replace(scores, own=dict(zip(self.terms, means.tolist(), strict=True)))


def objective_of(recipe: Recipe) -> type[Objective]:
    """The `OBJECTIVE` of the module that the recipe names."""
    kind: type[Objective] = import_module(f"luthier.objectives.{recipe.objective_name}").OBJECTIVE
    return kind


def data_of(stage: Recipe, context: int | None) -> ResolvedData:
    """The stage's data settings, for rows of the kind that its objective reads."""
    return resolve_data(stage.data, context).replace(row_type=objective_of(stage).spec.row_type)
