"""GRPO (arXiv 2402.03300): make the answers likelier that a reward prefers to their prompt's other samples."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from luthier.data.corpus.feed import Corpus
from luthier.errors import InputError, blaming
from luthier.generation.prompting import Prompting
from luthier.hardware.devices import DTYPES
from luthier.kernels.batch import Batch
from luthier.kernels.transfer import to_device
from luthier.model.building import training_skeleton
from luthier.model.memory import ExtraMemory, frozen_bytes
from luthier.model.root import Model
from luthier.model.work import Work, lay_out, run_filler_packs
from luthier.objectives.drawing import Drawing, answered
from luthier.objectives.grpo import start
from luthier.objectives.grpo.held_out import answer_and_mark, reward_figures, row_of
from luthier.objectives.objective import Drawn, Objective, PackLoss, StageContext, without_noise
from luthier.objectives.scoring import Scores
from luthier.recipe.resolved import ResolvedData, ResolvedRecipe, ResolvedRuntime
from luthier.rewards.checks import Answer
from luthier.rewards.marking import Marked, Marker, describe, with_fitting_reward
from luthier.sequences.group import Group
from luthier.sequences.packer import Packer
from luthier.weights.blueprint import Blueprint
from luthier.weights.loading import build_skeleton

SAMPLES, SPREAD_FLOOR, ROWS_LOOKED_AT, PROMPTS_BEFORE_WARNING = 8, 1e-4, 2000, 20
LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True, eq=False)
class Sample(Group):
    """One answer, with its advantage as its value. The packer joins a prompt's samples into one tree."""

    log_probs: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """Of each token, under the weights that "drew" it or those of the "start", where the loss needs them."""


def advantages(rewards: Sequence[float | None], *, scaled: bool) -> list[float]:
    """Exactly 0 for an answer without a reward, and for all if they score alike."""
    known = np.array([each for each in rewards if each is not None])
    if len(known) < 2 or known.min() == known.max():
        return [0.0] * len(rewards)
    unit = known.std(ddof=1) + SPREAD_FLOOR if scaled else 1.0
    return [0.0 if each is None else float((each - known.mean()) / unit) for each in rewards]


def _spread(marked: Sequence[Marked]) -> float:
    known = [each.reward for each in marked if each.reward is not None]
    return float(np.std(known, ddof=1)) if len(set(known)) > 1 else 0.0


class Grpo(Objective):
    def __init__(self, recipe: ResolvedRecipe, student: Blueprint, drawing: Drawing) -> None:
        self.recipe, self.blueprint, self.drawing = recipe, student, drawing
        self.sampling, self.beta = recipe.sampling, recipe.loss.beta or 0.0
        self.answers, self.answer_tokens = drawing.per_prompt, self.sampling.max_new_tokens
        self.terms, self.updates = ("loss", "kl") if self.beta else ("loss",), self.sampling.updates
        with blaming("rewards.use"):
            self.marker = Marker(recipe.rewards, self.answer_tokens)
        self.start: start.Weights = {}
        self.alike: list[bool] = []
        self.note_progress(0, recipe.schedule.steps, 0)

    @classmethod
    def reading(cls, data: ResolvedData) -> ResolvedData:
        return data.replace(is_asked=True)

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: Blueprint, corpus: Corpus) -> Self:
        if recipe.sampling.samples == 1:
            cause = "GRPO compares a prompt's samples with each other, so it needs at least 2."
            raise InputError("--samples 1", cause, "Try 8.", key="sampling.samples")
        groups = corpus.in_file_order
        rows = [row_of(groups[at]) for at in range(0, len(groups), len(groups) // ROWS_LOOKED_AT + 1)]
        recipe = recipe.replace(rewards=with_fitting_reward(recipe.rewards, rows))
        prompting = Prompting.of(recipe, student.vocabulary, corpus)
        return cls(recipe, student, Drawing.plan(recipe, student, prompting, corpus.longest, SAMPLES))

    def pinned(self, recipe: ResolvedRecipe) -> ResolvedRecipe:
        return recipe.replace(rewards=self.recipe.rewards, sampling=self.sampling.replace(samples=self.answers))

    def describe(self) -> dict[str, Any]:
        drawn = self.drawing.description
        return {"objective": "grpo", "beta": self.beta, "sampling": drawn, "rewards": describe(self.recipe.rewards)}

    def check_code(self) -> None:
        self.marker.load()

    def memory(self, runtime: ResolvedRuntime) -> ExtraMemory:
        size = DTYPES[runtime.precision].itemsize
        needed = self.drawing.bytes(runtime)
        for target in (grader.target for grader in self.marker.graders.values() if grader.target):
            needed += frozen_bytes(build_skeleton(target.blueprint).requires_grad_(False), size, None)
        if self.beta:
            skeleton = training_skeleton(self.recipe, self.blueprint)
            needed += 4 * sum(each.numel() for each in skeleton.parameters() if each.requires_grad)
        return ExtraMemory(throughout=needed, advice=("a lower --max-new-tokens",))

    def load(self, stage: StageContext) -> Self:
        loaded = copy(self)
        loaded.alike = []
        if self.beta and stage.is_resumed and self.recipe.method == "full":
            loaded.start = start.loaded_again(stage)
        return loaded

    def adjust(self, student: Model) -> list[str]:
        if self.beta and not self.start:
            self.start = start.copy_of(student)
        return [f"{noise} is off, so that answers are trained as they were drawn." for noise in without_noise(student)]

    def note_progress(self, steps_taken: int, steps: int, steps_per_epoch: int) -> None:
        epoch = steps_taken / (steps_per_epoch or steps)
        self.trainer_state = {"global_step": steps_taken, "max_steps": steps, "epoch": epoch}

    def _note_log_probs(self, model: Model, packer: Packer, samples: Sequence[Sample], name: str) -> None:
        work, found = lay_out(model, packer, samples), dict[int, NDArray[np.float32]]()
        with model.evaluating():
            for batch in work.batches:
                values, targets = (
                    model.token_log_probs(batch, self.sampling.temperature).cpu().numpy(),
                    batch.pack.targets,
                )
                for own in np.unique(targets.examples):
                    at, are_own = work.share[own], targets.examples == own
                    found[at] = np.zeros(len(samples[at].examples[0]), np.float32)
                    found[at][targets.offsets[are_own]] = values[are_own]
            run_filler_packs(model, work, backward=False)
        for part in model.world.gather(found):
            for at, log_probs in part.items():
                samples[at].log_probs[name] = log_probs

    def _warnings(self, by_prompt: Sequence[Sequence[Marked]]) -> list[str]:
        before = len(self.alike)
        self.alike += [_spread(marked) == 0 for marked in by_prompt]
        if before // PROMPTS_BEFORE_WARNING == len(self.alike) // PROMPTS_BEFORE_WARNING:
            return []
        if fmean(self.alike[-PROMPTS_BEFORE_WARNING:]) <= 0.5:
            return []
        return [
            "For most prompts all samples get the same reward, which teaches nothing. Unless they are all right, read "
            "samples.jsonl, and try more --samples, a reward with partial credit, or supervised training first."
        ]

    def step_of(self, groups: Sequence[Group], by_prompt: Sequence[Sequence[Marked]]) -> Drawn:
        """The samples that have a gradient. The others still count in the denominator."""
        is_plain, step, tokens, answers = self.recipe.loss.normalisation == "tokens", Drawn(), 0, 0
        for group, marked in zip(groups, by_prompt, strict=True):
            row = row_of(group)
            for each, lead in zip(marked, advantages([x.reward for x in marked], scaled=is_plain), strict=True):
                counts = bool(each.answer.tokens) and (each.answer.ended or self.sampling.cut_off == "train")
                tokens, answers = tokens + counts * len(each.answer.tokens), answers + counts
                if counts and (lead or self.beta):
                    step.append(Sample((answered(group.prompt, each.answer),), (lead,)))
                asked = {"row": row.place, "prompt": row.prompt, "expected": row.expected, "answer": each.answer.text}
                earned = {"reward": each.reward, "rewards": each.parts, "advantage": lead}
                step.records.append({**each.logged, **asked, **earned, "cut_off": not each.answer.ended})
        everything, spreads = [each for marked in by_prompt for each in marked], list(map(_spread, by_prompt))
        step.denominator = max(1, tokens if is_plain else answers * self.answer_tokens)
        step.figures = reward_figures(everything) | {"reward_std": fmean(spreads), "alike_prompts": spreads.count(0)}
        step.figures["cut_off"] = fmean(not each.answer.ended for each in everything)
        step.warnings = self._warnings(by_prompt)
        return step

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Sequence[Group]:
        def mark(at: int, answers: list[Answer]) -> list[Marked]:
            return self.marker.mark(row_of(groups[at]), answers, self.trainer_state)

        step = self.step_of(groups, self.drawing.draw(model, [group.prompt for group in groups], mark))
        samples = [each for each in step if isinstance(each, Sample)]
        if samples and self.updates > 1:
            self._note_log_probs(model, packer, samples, "drew")
        if samples and self.beta:
            with start.using(model, self.start):
                self._note_log_probs(model, packer, samples, "start")
        return step

    def denominator(self, groups: Sequence[Group]) -> float:
        assert isinstance(groups, Drawn)
        return groups.denominator

    def _terms(self, model: Model, batch: Batch, samples: Sequence[Any]) -> dict[str, Tensor]:
        log_probs, balance = model.log_probs_and_balance(batch, self.sampling.temperature)
        targets = batch.pack.targets
        owners = [samples[at] for at in targets.examples]

        def per_target(values: list[float]) -> Tensor:
            return to_device(np.array(values, np.float32), log_probs.device)

        def noted(name: str) -> Tensor:
            return per_target([each.log_probs[name][at] for each, at in zip(owners, targets.offsets, strict=True)])

        leads, (fall, rise) = per_target([each.values[0] for each in owners]), self.recipe.loss.clip
        ratios = (log_probs - (noted("drew") if self.updates > 1 else log_probs.detach())).exp()
        loss = -torch.minimum(ratios * leads, ratios.clamp(1 - fall, 1 + rise) * leads).sum()
        loss = loss + balance * len(log_probs)  # By the pack's share of the step.
        if not self.beta:
            return {"loss": loss}
        gaps = (noted("start") - log_probs).clamp(max=LARGEST_LOG_RATIO)
        kl = (ratios * (gaps.exp() - gaps - 1)).sum()  # Without the ratio, its gradient would be the other KL's.
        return {"loss": loss + self.beta * kl, "kl": kl}

    def pack_losses(self, model: Model, work: Work, scale: float) -> Iterator[PackLoss]:
        samples = work.own
        return (self._scaled(self._terms(model, batch, samples), scale) for batch in work.batches)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Scores:
        return answer_and_mark(model, self.drawing.prompting, groups, self.marker, self.trainer_state)


OBJECTIVE = Grpo
