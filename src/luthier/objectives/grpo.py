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
from luthier.data.samples import as_messages
from luthier.errors import InputError, RunError, blaming
from luthier.generation.episodes import Toolbox, call_format_of
from luthier.generation.prompting import Prompting
from luthier.generation.rollouts import Rollouts, TrainerState, answered
from luthier.hardware.devices import DTYPES
from luthier.kernels.batch import Batch, to_device
from luthier.model.building import build_model, training_skeleton
from luthier.model.memory import ExtraMemory, frozen_bytes
from luthier.model.packed_step import PackedStep, lay_out, run_filler_packs
from luthier.model.root import Model
from luthier.model.scoring import Scores
from luthier.objectives.base.objective import Objective, PackLoss, StageContext, Step, without_noise
from luthier.objectives.base.rewards import RewardedAnswer, RewardFunction, reward_figures, with_fitting_reward
from luthier.recipe.resolved import ObjectiveSpec, ResolvedRecipe, ResolvedRuntime
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Example, Group, Prompt, prompts_in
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
PROMPTS_BEFORE_GIVING_UP, LARGEST_LOG_RATIO = 32, 20.0
FLOPS_PER_WEIGHT = 8
"""For a token that is drawn, at half of training's rate, and then trained on."""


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


def _is_stuck(rewarded: Sequence[RewardedAnswer]) -> bool:
    """Whether a prompt's samples all fail alike, and so teach nothing."""
    return not (_spread(rewarded) or rewarded[0].success)


class Grpo(Objective):
    spec = ObjectiveSpec("prompts", ("beta", "normalisation", "clip"), lr_share=0.2)
    rollouts: Rollouts
    reward_function: RewardFunction

    def __init__(
        self, recipe: ResolvedRecipe, student: ModelSpec, rollouts: Rollouts, toolbox: Toolbox | None = None
    ) -> None:
        self.recipe, self.model_spec, self.rollouts = recipe, student, rollouts
        self.sampling, self.beta = recipe.sampling, recipe.loss.beta or 0.0
        self.terms = ("loss", "kl") if self.beta else ("loss",)
        with blaming("rewards.use"):
            self.reward_function = RewardFunction(recipe.rewards, self.sampling.max_new_tokens, toolbox)
        self.start: Weights = {}
        self.alike: list[bool] = []
        self.hopeless: set[str] | None = set()
        """The rows that have been sampled, for as long as none has taught anything or been solved."""

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: ModelSpec, corpus: Corpus) -> Self:
        if recipe.sampling.samples == 1:
            cause = "GRPO compares a prompt's samples with each other, so it needs at least 2."
            raise InputError("--samples 1", cause, "Try 8.", key="sampling.samples")
        groups = corpus.in_file_order
        rows = prompts_in(groups[:: len(groups) // ROWS_LOOKED_AT + 1])
        prompting, toolbox = Prompting.of(recipe, student.vocabulary, corpus), None
        if recipe.episodes.are_on:
            call_format_of(prompting, student.vocabulary)
            toolbox = Toolbox(recipe.episodes, recipe.data.tools or (), recipe.data.max_length)
        recipe = recipe.replace(rewards=with_fitting_reward(recipe.rewards, rows, toolbox))
        return cls(recipe, student, Rollouts.plan(recipe, student, prompting, corpus.longest, SAMPLES), toolbox)

    def pinned(self, recipe: ResolvedRecipe) -> ResolvedRecipe:
        sampling = self.sampling.replace(samples=self.rollouts.per_prompt)
        return recipe.replace(rewards=self.recipe.rewards, sampling=sampling)

    def describe(self) -> dict[str, Any]:
        drawn, rewards = self.rollouts.description, self.reward_function.description
        tools = {"tools": toolbox.description} if (toolbox := self.reward_function.toolbox) else {}
        return {"objective": "grpo", "beta": self.beta, "sampling": drawn, "rewards": rewards, **tools}

    def flops(self, steps: Sequence[Sequence[Example]]) -> float:
        """Roughly: a reply is taken to use half of its tokens, and an episode to have two."""
        answers = fmean(map(len, steps)) * self.rollouts.per_prompt
        tokens = answers * self.sampling.max_new_tokens * (1 if self.reward_function.toolbox else 0.5)
        return FLOPS_PER_WEIGHT * tokens * sum(each.numel() for each in build_skeleton(self.model_spec).parameters())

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
        loaded.alike, loaded.hopeless = [], None if stage.is_resumed else set()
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

    def _require_hope(self, prompts: Sequence[Prompt], by_prompt: Sequence[Sequence[RewardedAnswer]]) -> None:
        if self.hopeless is None or not all(map(_is_stuck, by_prompt)):
            self.hopeless = None
            return
        self.hopeless |= {prompt.asked.place for prompt in prompts}
        if len(self.hopeless) < PROMPTS_BEFORE_GIVING_UP:
            return
        last = [each.answer for rewarded in by_prompt for each in rewarded]
        advice = "Train it on some right answers first, give a reward with partial credit, or take a larger --model."
        if not any(each.ended for each in last):
            advice = "Its answers are cut off, so raise --max-new-tokens."
        elif self.reward_function.toolbox and not any(each.episode and each.episode.calls for each in last):
            advice = "It calls no tool. Train it on demonstrations of the calls first, and go on with --start-from."
        raise RunError(
            f"The run is stopped, since it cannot learn: on its first {len(self.hopeless)} prompts, no sample earned "
            f"more than the others or reached a reward of 1. {advice} Its samples are in samples.jsonl."
        )

    def _warnings(self, by_prompt: Sequence[Sequence[RewardedAnswer]]) -> list[str]:
        openings = ({str(each.answer.episode.opening) for each in own if each.answer.episode} for own in by_prompt)
        if any(len(each) > 1 for each in openings):
            return [
                "The environment gives a prompt's episodes different problems, so their rewards cannot be compared "
                "well. Let it draw with the module random, or give its reset an argument called seed."
            ]
        before = len(self.alike)
        self.alike += map(_is_stuck, by_prompt)
        if before // PROMPTS_BEFORE_WARNING == len(self.alike) // PROMPTS_BEFORE_WARNING:
            return []
        if fmean(self.alike[-PROMPTS_BEFORE_WARNING:]) <= 0.8:
            return []
        return [
            "For most prompts all samples get the same reward, below 1, which teaches nothing. Read samples.jsonl, and "
            "try more --samples, a reward with partial credit, or supervised training first."
        ]

    def step_of(self, prompts: Sequence[Prompt], by_prompt: Sequence[Sequence[RewardedAnswer]]) -> Step:
        """The samples that have a gradient. The others still count in the denominator."""
        is_plain = self.recipe.loss.normalisation == "tokens"
        samples, records, lengths = [], [], []
        for prompt, rewarded in zip(prompts, by_prompt, strict=True):
            row = prompt.asked
            gains = advantages([each.reward for each in rewarded], scaled=is_plain)
            for each, advantage in zip(rewarded, gains, strict=True):
                episode = each.answer.episode
                if each.answer.tokens and (each.answer.ended or self.sampling.cut_off == "train"):
                    lengths.append(len(each.answer.tokens) if is_plain else self.sampling.max_new_tokens)
                    if advantage or self.beta:
                        examples = episode.examples() if episode else [answered(prompt.prompt, each.answer)]
                        samples += [Rollout((example,), values=(advantage,)) for example in examples]
                asked = {"row": row.place, "prompt": row.prompt, "expected": row.expected, "answer": each.answer.text}
                earned = {"reward": each.reward, "rewards": each.parts, "advantage": advantage}
                if episode:
                    asked |= {"prompt": as_messages(episode.opening), "answer": episode.transcript()}
                    asked |= {"messages": episode.messages(), "ending": episode.ending}
                records.append({**each.logged, **asked, **earned, "cut_off": not each.answer.ended})
        everything, spreads = [each for rewarded in by_prompt for each in rewarded], list(map(_spread, by_prompt))
        figures = reward_figures(everything) | {"reward_std": fmean(spreads), "alike_prompts": spreads.count(0)}
        figures["cut_off"] = fmean(not each.answer.ended for each in everything)
        return Step(samples, max(1, sum(lengths)), self.sampling.updates, figures, records, self._warnings(by_prompt))

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Step:
        prompts, self.reward_function.state, way = prompts_in(groups), state, self.rollouts
        by_prompt = self.reward_function.rewarded(model, way.prompting, prompts, way.sampling, way.per_prompt)
        self._require_hope(prompts, by_prompt)
        step = self.step_of(prompts, by_prompt)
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
