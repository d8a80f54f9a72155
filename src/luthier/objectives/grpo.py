"""GRPO (arXiv 2402.03300): make the answers likelier that a reward prefers to their prompt's other samples."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from luthier.data.corpus.preparing import Corpus
from luthier.errors import InputError, blaming
from luthier.generation.prompting import Prompting
from luthier.generation.rollouts import Answer, Rollouts, TrainerState, answered
from luthier.hardware.devices import DTYPES
from luthier.kernels.batch import Batch, to_device
from luthier.model.building import build_model, training_skeleton
from luthier.model.memory import ExtraMemory, frozen_bytes
from luthier.model.packed_step import PackedStep, lay_out, run_filler_packs
from luthier.model.root import Model
from luthier.model.scoring import Scores
from luthier.objectives.base.objective import Objective, PackLoss, StageContext, Step, without_noise
from luthier.objectives.rewards.total import RewardedAnswer, RewardFunction, reward_figures, with_fitting_reward
from luthier.recipe.resolved import ObjectiveSpec, ResolvedRecipe, ResolvedRuntime
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Group, Prompt, prompts_in
from luthier.weights.loading import build_skeleton
from luthier.weights.model_spec import ModelSpec

Weights = dict[str, Tensor]


def copy_of(model: Model) -> Weights:
    return {name: each.detach().clone() for name, each in model.trainable().items()}


@torch.no_grad()
def _exchange(model: Model, weights: Weights) -> None:
    """In place, since sharding holds on to the parameters' memory."""
    if model.sharded:
        model.reshard()  # type: ignore[operator]
    for name, parameter in model.trainable().items():
        own = parameter.clone()
        parameter.copy_(weights[name])
        weights[name].copy_(own)


@contextmanager
def using(model: Model, weights: Weights) -> Iterator[None]:
    _exchange(model, weights)
    try:
        yield
    finally:
        _exchange(model, weights)


SAMPLES, SPREAD_FLOOR, ROWS_LOOKED_AT, PROMPTS_BEFORE_WARNING = 8, 1e-4, 2000, 20
LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True, eq=False)
class Rollout(Group):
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


def _spread(rewarded: Sequence[RewardedAnswer]) -> float:
    known = [each.reward for each in rewarded if each.reward is not None]
    return float(np.std(known, ddof=1)) if len(set(known)) > 1 else 0.0


class Grpo(Objective):
    spec = ObjectiveSpec("prompts", ("beta", "normalisation", "clip"), lr_share=0.2)
    rollouts: Rollouts
    reward_function: RewardFunction

    def __init__(self, recipe: ResolvedRecipe, student: ModelSpec, rollouts: Rollouts) -> None:
        self.recipe, self.model_spec, self.rollouts = recipe, student, rollouts
        self.sampling, self.beta = recipe.sampling, recipe.loss.beta or 0.0
        self.terms = ("loss", "kl") if self.beta else ("loss",)
        with blaming("rewards.use"):
            self.reward_function = RewardFunction(recipe.rewards, self.sampling.max_new_tokens)
        self.start: Weights = {}
        self.alike: list[bool] = []

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: ModelSpec, corpus: Corpus) -> Self:
        if recipe.sampling.samples == 1:
            cause = "GRPO compares a prompt's samples with each other, so it needs at least 2."
            raise InputError("--samples 1", cause, "Try 8.", key="sampling.samples")
        groups = corpus.in_file_order
        rows = prompts_in(groups[:: len(groups) // ROWS_LOOKED_AT + 1])
        recipe = recipe.replace(rewards=with_fitting_reward(recipe.rewards, rows))
        prompting = Prompting.of(recipe, student.vocabulary, corpus)
        return cls(recipe, student, Rollouts.plan(recipe, student, prompting, corpus.longest, SAMPLES))

    def pinned(self, recipe: ResolvedRecipe) -> ResolvedRecipe:
        sampling = self.sampling.replace(samples=self.rollouts.per_prompt)
        return recipe.replace(rewards=self.recipe.rewards, sampling=sampling)

    def describe(self) -> dict[str, Any]:
        drawn, rewards = self.rollouts.description, self.reward_function.description
        return {"objective": "grpo", "beta": self.beta, "sampling": drawn, "rewards": rewards}

    def memory(self, runtime: ResolvedRuntime) -> ExtraMemory:
        size = DTYPES[runtime.floats].itemsize
        needed = self.rollouts.bytes(runtime)
        for target in filter(None, (each.completer.target for each in self.reward_function.graders.values())):
            needed += frozen_bytes(build_skeleton(target.model_spec).requires_grad_(False), size, None)
        if self.beta:
            skeleton = training_skeleton(self.recipe, self.model_spec)
            needed += 4 * sum(each.numel() for each in skeleton.parameters() if each.requires_grad)
        return ExtraMemory(throughout=needed, advice=("a lower --max-new-tokens",))

    def load(self, stage: StageContext) -> Self:
        loaded = copy(self)
        loaded.alike = []
        if self.beta and stage.is_resumed and self.recipe.method == "full":
            # It resumes from its checkpoint, and so never holds its first weights.
            loaded.start = copy_of(build_model(stage.recipe, stage.model_spec, stage.world, stage.start)[0])
            gc.collect()
        return loaded

    def adjust(self, student: Model) -> list[str]:
        if self.beta and not self.start:
            self.start = copy_of(student)
        return [f"{noise} is off, so that answers are trained as they were drawn." for noise in without_noise(student)]

    def _note_log_probs(self, model: Model, packer: Packer, samples: Sequence[Rollout], name: str) -> None:
        packed, found = lay_out(model, packer, samples), dict[int, NDArray[np.float32]]()
        with model.evaluating():
            for batch in packed.batches:
                values = model.token_log_probs(batch, self.sampling.temperature).cpu().numpy()
                targets = batch.pack.targets
                for own in np.unique(targets.examples):
                    at, are_own = packed.share[own], targets.examples == own
                    found[at] = np.zeros(len(samples[at].examples[0]), np.float32)
                    found[at][targets.offsets[are_own]] = values[are_own]
            run_filler_packs(model, packed, backward=False)
        for part in model.world.gather(found):
            for at, log_probs in part.items():
                samples[at].log_probs[name] = log_probs

    def _warnings(self, by_prompt: Sequence[Sequence[RewardedAnswer]]) -> list[str]:
        before = len(self.alike)
        self.alike += [_spread(rewarded) == 0 for rewarded in by_prompt]
        if before // PROMPTS_BEFORE_WARNING == len(self.alike) // PROMPTS_BEFORE_WARNING:
            return []
        if fmean(self.alike[-PROMPTS_BEFORE_WARNING:]) <= 0.5:
            return []
        return [
            "For most prompts all samples get the same reward, which teaches nothing. Unless they are all right, read "
            "samples.jsonl, and try more --samples, a reward with partial credit, or supervised training first."
        ]

    def step_of(self, prompts: Sequence[Prompt], by_prompt: Sequence[Sequence[RewardedAnswer]]) -> Step:
        """The samples that have a gradient. The others still count in the denominator."""
        is_plain = self.recipe.loss.normalisation == "tokens"
        samples, records, lengths = [], [], []
        for prompt, rewarded in zip(prompts, by_prompt, strict=True):
            row = prompt.asked
            gains = advantages([each.reward for each in rewarded], scaled=is_plain)
            for each, advantage in zip(rewarded, gains, strict=True):
                if each.answer.tokens and (each.answer.ended or self.sampling.cut_off == "train"):
                    lengths.append(len(each.answer.tokens) if is_plain else self.sampling.max_new_tokens)
                    if advantage or self.beta:
                        samples.append(Rollout((answered(prompt.prompt, each.answer),), values=(advantage,)))
                asked = {"row": row.place, "prompt": row.prompt, "expected": row.expected, "answer": each.answer.text}
                earned = {"reward": each.reward, "rewards": each.parts, "advantage": advantage}
                records.append({**each.logged, **asked, **earned, "cut_off": not each.answer.ended})
        everything, spreads = [each for rewarded in by_prompt for each in rewarded], list(map(_spread, by_prompt))
        figures = reward_figures(everything) | {"reward_std": fmean(spreads), "alike_prompts": spreads.count(0)}
        figures["cut_off"] = fmean(not each.answer.ended for each in everything)
        return Step(samples, max(1, sum(lengths)), self.sampling.updates, figures, records, self._warnings(by_prompt))

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Step:
        def score(at: int, answers: list[Answer]) -> list[RewardedAnswer]:
            return self.reward_function.score(prompts[at].asked, answers)

        prompts, self.reward_function.state = prompts_in(groups), state
        step = self.step_of(prompts, self.rollouts.draw(model, [each.prompt for each in prompts], score))
        samples = [each for each in step.groups if isinstance(each, Rollout)]
        if samples and step.updates > 1:
            self._note_log_probs(model, packer, samples, "drew")
        if samples and self.beta:
            with using(model, self.start):
                self._note_log_probs(model, packer, samples, "start")
        return step

    def _terms(self, model: Model, batch: Batch, samples: Sequence[Any]) -> dict[str, Tensor]:
        log_probs, balance = model.log_probs_and_balance(batch, self.sampling.temperature)
        targets = batch.pack.targets
        owners = [samples[at] for at in targets.examples]

        def per_target(values: list[float]) -> Tensor:
            return to_device(np.array(values, np.float32), log_probs.device)

        def noted(name: str) -> Tensor:
            return per_target([each.log_probs[name][at] for each, at in zip(owners, targets.offsets, strict=True)])

        gains, (fall, rise) = per_target([each.values[0] for each in owners]), self.recipe.loss.clip
        ratios = (log_probs - (noted("drew") if self.sampling.updates > 1 else log_probs.detach())).exp()
        loss = -torch.minimum(ratios * gains, ratios.clamp(1 - fall, 1 + rise) * gains).sum()
        loss = loss + balance * len(log_probs)  # By the pack's share of the step.
        if not self.beta:
            return {"loss": loss}
        gaps = (noted("start") - log_probs).clamp(max=LARGEST_LOG_RATIO)
        kl = (ratios * (gaps.exp() - gaps - 1)).sum()  # Without the ratio, its gradient would be the other KL's.
        return {"loss": loss + self.beta * kl, "kl": kl}

    def pack_losses(self, model: Model, packed: PackedStep, scale: float) -> Iterator[PackLoss]:
        samples = packed.own
        return (self._scaled(self._terms(model, batch, samples), scale) for batch in packed.batches)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Scores:
        self.reward_function.state = state
        return self.reward_function.score_greedy_answers(model, self.rollouts.prompting, prompts_in(groups))


OBJECTIVE = Grpo
