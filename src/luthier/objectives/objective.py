"""What the plan and the loop know about an objective. A new one needs only `pack_loss`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from itertools import chain, islice
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from luthier.data.corpus.feed import Corpus, Cursor
from luthier.hardware.world import World
from luthier.kernels.batch import Batch
from luthier.model.memory import ExtraMemory
from luthier.model.root import Model
from luthier.model.work import Work, lay_out, packer_for, run_filler_packs
from luthier.objectives.scoring import GROUPS_AT_ONCE, Scores, score_tokens
from luthier.recipe.resolved import Feedback, ResolvedData, ResolvedRecipe, ResolvedRuntime
from luthier.recipe.schema import Recipe
from luthier.runs.run import Run
from luthier.sequences.example import Example
from luthier.sequences.group import Group
from luthier.sequences.packer import Packer
from luthier.weights.blueprint import Blueprint
from luthier.weights.loading import Start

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
    blueprint: Blueprint
    start: Start
    is_resumed: bool
    is_dry_run: bool = False

    def groups_to_come(self) -> Iterator[Group]:
        """Those that are held out or trained on, each at least once."""
        steps = islice(self.corpus.feed.steps(self.recipe.training.batch_size, Cursor()), self.recipe.schedule.steps)
        trained = (group for groups, _ in steps for group in groups)
        return chain(
            self.corpus.held_out, trained if self.recipe.data.mixed else islice(trained, self.corpus.per_epoch)
        )


class PackLoss(NamedTuple):
    scaled: Tensor
    """What to call `backward` on."""
    sums: Tensor
    """Each of the objective's `terms`, summed over the pack."""


class Drawn(list[Group]):
    """What `prepare` returns if the model has written the step's answers. It may be empty."""

    def __init__(self) -> None:
        super().__init__()
        self.denominator = 1.0
        self.figures: dict[str, float] = {}
        """For the step's event."""
        self.records: list[dict[str, Any]] = []
        """Each answer, for people to read."""
        self.warnings: list[str] = []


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
    terms: tuple[str, ...] = ("loss",)
    """What a step reports, each summed and divided by `denominator`. The first is what is minimised."""
    group_size = 1
    """The examples that a row must give. With 1, every example is a group by itself."""
    feedback: ClassVar[Feedback | None] = None
    has_reference: ClassVar[bool] = False
    """Whether it rewards a shift from the weights that the stage began with."""
    study_share: ClassVar[float] = 0.0
    """What `study` takes for a step's groups, as a share of that step's time."""
    answers, answer_tokens = 0, 0
    """How many answers `prepare` draws for a group, and how long each may be."""
    updates = 1
    """Optimizer updates on each prepared step."""

    @classmethod
    def reading(cls, data: ResolvedData) -> ResolvedData:
        """The data's settings, with what a row has to give. Feedback is grouped as it is read."""
        return data.replace(feedback=cls.feedback, group_size=1 if cls.feedback else cls.group_size)

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: Blueprint, corpus: Corpus) -> Self:
        """Make the objective, and refuse what it cannot do. No weights are loaded yet."""
        return cls()

    def pinned(self, recipe: ResolvedRecipe) -> ResolvedRecipe:
        """The recipe with whatever else must be stored for the run to repeat."""
        return recipe

    def describe(self) -> dict[str, Any]:
        """What it adds to the plan's summary."""
        return {}

    def check_code(self) -> None:
        """Load the user's code that it will run. `inspect` does not call this."""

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

    def study(self, student: Model, groups: Iterable[Group]) -> None:
        """Note what the untrained student makes of groups that are to come. Some may have been studied before."""

    def note_progress(self, steps_taken: int, steps: int, steps_per_epoch: int) -> None:
        """Called before each step and evaluation."""

    def packer(self, student: Model) -> Packer:
        return packer_for(student)

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Sequence[Group]:
        """The groups to train in place of a step's, such as samples from the present weights.

        Every rank gets the whole step and the same seed, and must return the same groups.
        """
        return groups

    def denominator(self, groups: Sequence[Group]) -> float:
        """What a step's summed loss is divided by. It must not depend on how the step is cut."""
        return len(groups)

    def pack_loss(self, model: Model, batch: Batch, groups: Sequence[Group]) -> dict[str, Tensor]:
        """Each of `terms`, summed over the groups in the batch. It runs the model once: `model.token_log_probs`."""
        raise NotImplementedError

    def _scaled(self, terms: dict[str, Tensor], scale: float) -> PackLoss:
        return PackLoss(terms["loss"] * scale, torch.stack([terms[name].detach().float() for name in self.terms]))

    def pack_losses(self, model: Model, work: Work, scale: float) -> Iterator[PackLoss]:
        """The loss of each batch, computed only when it is asked for, so that one graph exists at a time."""
        return (self._scaled(self.pack_loss(model, batch, work.groups_in(batch)), scale) for batch in work.batches)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Scores:
        """The tokens' scores, with the objective's own terms. Its `loss` picks the best step."""
        scores, sums, denominator = score_tokens(model, packer, groups), torch.zeros(len(self.terms)), 0.0
        with model.evaluating():
            for start in range(0, len(groups), GROUPS_AT_ONCE):
                work = lay_out(model, packer, self.prepare(model, packer, groups[start : start + GROUPS_AT_ONCE]))
                sums += sum(loss.sums.cpu() for loss in self.pack_losses(model, work, 1.0))
                run_filler_packs(model, work, backward=False)
                denominator += self.denominator(work.groups)
        means = model.world.sum(sums.to(model.device)) / denominator
        return replace(scores, own=dict(zip(self.terms, means.tolist(), strict=True)))


def objective_of(recipe: Recipe) -> type[Objective]:
    """The `OBJECTIVE` of the module that the recipe names."""
    kind: type[Objective] = import_module(f"luthier.objectives.{recipe.objective_name}").OBJECTIVE
    return kind
