"""The linear layer that turns an encoder's embedding into a task's answer: one kind for labels, tags and numbers."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from luthier.tasks.labels import Labels
from luthier.tasks.regression import Regression, number_in
from luthier.tasks.scores import Values
from luthier.tasks.tags import Tags, tags_text
from luthier.tasks.task import Task
from luthier.weights.encoder_files import StoredHead

SCALE = 12.0
"""Embeddings have unit length, so this is how far apart two labels' scores can be."""
UNRELATED_TEXTS = (
    *("My parcel has not arrived yet.", "Whisk the eggs with a little sugar.", "The court dismissed the appeal."),
    *("Who won the match last night?", "This function returns a sorted list.", "She has had a fever since Monday."),
    *("Glaciers carved these valleys.", "What a dull film that was!"),
)
"""They are model-written."""
MOST_SCALE_FACTOR = 8
Embed = Callable[[Sequence[str]], Tensor]


class Decision(NamedTuple):
    """What a head makes of one text."""

    answer: str
    probability: float
    """That the answer is right, as far as the head can tell."""
    probabilities: Values
    """Of each label or tag."""
    nearness: float | None = None


def _best_change(loss: Callable[[Tensor], Tensor], count: int) -> Tensor:
    """The numbers that minimise a loss, held lightly to 0 so that a few rows cannot drive them far."""
    change = torch.zeros(count, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], line_search_fn="strong_wolfe")

    def with_gradient() -> Tensor:
        optimizer.zero_grad()
        (value := loss(change) + change @ change).backward()
        return value

    optimizer.step(with_gradient)
    return change.detach().nan_to_num(0, 0, 0)


def _half_the_lead(scores: Tensor) -> Tensor:
    first, second = functional.pad(scores, (0, 1), value=-math.inf).topk(2).values.T
    return (first - second) / 2


def _scale_for(embed: Embed) -> float:
    """Many encoders are anisotropic: even unrelated texts have a high cosine, which leaves labels little room."""
    distance = float(torch.pdist(embed(UNRELATED_TEXTS).cpu()).square().mean() / 2)  # 1 less the mean cosine.
    return SCALE * max(1, round(1 / max(1 / MOST_SCALE_FACTOR, distance)))


def _in_words(name: str) -> str:
    return re.sub(r"[_\s]+|(?<=[a-z])(?=[A-Z])", " ", name)


class TaskHead(nn.Module):
    """Its `scores` are what is trained. Its outputs are those times `stretch` plus `shift`, which calibrate them."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        self.task, self.names = task, list(task.names)
        self.weight = nn.Parameter(torch.zeros(max(1, len(self.names)), width))
        self.bias = nn.Parameter(torch.zeros(len(self.weight)))
        self.scale, self.stretch, self.shift = SCALE, 1.0, 0.0
        self.is_learnt = torch.zeros(len(self.weight), dtype=torch.bool)
        """Which outputs come from an earlier run."""

    def _layer(self) -> tuple[Tensor, Tensor]:
        return self.scale * self.weight, self.bias

    def scores(self, embeddings: Tensor) -> Tensor:
        return functional.linear(embeddings, *self._layer())

    def targets(self, answers: Sequence[str]) -> Tensor:
        places, targets = {name: at for at, name in enumerate(self.names)}, np.zeros((len(answers), len(self.names)))
        for row, answer in enumerate(answers):
            targets[row, [places[name] for name in self.task.labels_in(answer) if name in places]] = 1
        return torch.tensor(targets, dtype=torch.float32, device=self.weight.device)

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def emphasis(self, targets: Tensor) -> Tensor:
        """What each row's loss is multiplied by in training."""
        return torch.ones(len(targets), device=targets.device)

    def begin(self, embed: Embed) -> None:
        """Answer by the names alone, unless an earlier run has taught it better. No row has been seen yet."""

    def fit(self, targets: Tensor, embed: Callable[[], Tensor]) -> None:
        """Move the outputs that are new to a good place to start from. `embed` gives those rows' embeddings."""

    def calibrate(self, scores: Tensor, targets: Tensor) -> None:
        """From rows that were not trained on."""

    def decide(self, scores: Tensor) -> list[Decision]:
        raise NotImplementedError

    def clearances(self, scores: Tensor) -> Tensor:
        """How far each of a row's scores can move before its answer may change."""
        return torch.zeros(len(scores))

    def _reading(self) -> dict[str, Any]:
        return {"task": self.task.kind, "labels": self.names}

    def stored(self) -> StoredHead:
        weight, bias = (each.detach() for each in self._layer())
        return StoredHead(weight * self.stretch, bias * self.stretch + self.shift, self._reading())

    @torch.no_grad()
    def take(self, stored: StoredHead) -> None:
        """Adopt the outputs that a stored head has too."""
        if stored.reading["task"] != self.task.kind:
            return
        theirs = {name: at for at, name in enumerate(stored.reading["labels"] or [""])}
        for at, name in enumerate(self.names or [""]):
            if name in theirs:
                self.weight[at] = stored.weight[theirs[name]].to(self.weight) / self.stretch / self.scale
                self.bias[at] = (stored.bias[theirs[name]].to(self.bias) - self.shift) / self.stretch
                self.is_learnt[at] = True


class LabelHead(TaskHead):
    """A label is a direction, and its score is the cosine with it."""

    task: Labels

    def __init__(self, task: Task, width: int) -> None:
        super().__init__(task, width)
        self.bias.requires_grad_(False)
        self._by_names = torch.empty(0)

    def _layer(self) -> tuple[Tensor, Tensor]:
        return self.scale * functional.normalize(self.weight), self.bias

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        losses = -scores.log_softmax(1)
        return torch.where(targets.any(1), (losses * targets).sum(1), losses.amax(1))  # It lacks that row's label.

    def emphasis(self, targets: Tensor) -> Tensor:
        if not self.task.has_rare_label:
            return super().emphasis(targets)
        counts = targets.new_tensor(self.task.counts)
        weights = counts.clamp_min(1) ** -0.5  # Weighing all labels alike would let a few rows decide whole steps.
        return targets @ (weights * counts.sum() / (weights @ counts))

    @torch.no_grad()
    def begin(self, embed: Embed) -> None:
        if not self.is_learnt.all():
            self._by_names = embed(list(map(_in_words, self.names)))
        if not self.is_learnt.any():
            self.weight.copy_(self._by_names)
            self.scale = _scale_for(embed)

    @torch.no_grad()
    def fit(self, targets: Tensor, embed: Callable[[], Tensor]) -> None:
        """The mean of a label's rows, among which its name counts as one."""
        if not self.is_learnt.all():
            self.weight[~self.is_learnt] = functional.normalize(self._by_names + targets.T @ embed())[~self.is_learnt]

    def calibrate(self, scores: Tensor, targets: Tensor) -> None:
        """One temperature, which changes no answer."""
        known = targets.any(1)
        self.stretch = math.exp(_best_change(lambda x: self.losses(scores[known] * x.exp(), targets[known]).sum(), 1))

    def decide(self, scores: Tensor) -> list[Decision]:
        probabilities = (scores * self.stretch).double().softmax(1).numpy()
        # The cosine, with its distance from 1 widened as much as the scale is.
        nearness, best = (each.tolist() for each in ((scores - (self.scale - SCALE)) / SCALE).max(1))
        rows = zip(best, probabilities, nearness, strict=True)
        return [Decision(self.names[at], float(shares[at]), shares, near) for at, shares, near in rows]

    def clearances(self, scores: Tensor) -> Tensor:
        return _half_the_lead(scores)

    def _reading(self) -> dict[str, Any]:
        return super()._reading() | {"scale": self.scale}

    def take(self, stored: StoredHead) -> None:
        if stored.reading["task"] == self.task.kind:
            self.scale = stored.reading.get("scale", SCALE)
            self.stretch = float(stored.weight.norm(dim=1).mean()) / self.scale
        super().take(stored)


class TagHead(TaskHead):
    """Each tag has a probability and a threshold."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__(task, width)
        assert isinstance(task, Tags)
        self.thresholds, self.needs_one = np.full(len(self.names), 0.5), not task.may_be_none

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(scores, targets, reduction="none").sum(1)

    @torch.no_grad()
    def begin(self, embed: Embed) -> None:
        self.bias[~self.is_learnt] = -math.log(len(self.names) + 1)
        if not self.is_learnt.any():
            names = embed(list(map(_in_words, self.names)))
            self.weight.copy_(0.5 * functional.normalize(names - names.mean(0)))

    @torch.no_grad()
    def fit(self, targets: Tensor, embed: Callable[[], Tensor]) -> None:
        """Only how common each tag is. A head that fits the frozen embeddings leaves the layers less to learn."""
        self.bias[~self.is_learnt] = torch.logit((targets.sum(0) + 0.5) / (len(targets) + 1))[~self.is_learnt]

    def calibrate(self, scores: Tensor, targets: Tensor) -> None:
        """Platt's scaling, and then thresholds from the probabilities alone, since a rare tag has too few rows.

        F1 is highest at a threshold of half that F1. A tag's threshold lies between that for its own F1 and for all.
        """
        change = _best_change(lambda x: self.losses(scores * x[0].exp() + x[1], targets).sum(), 2)
        self.stretch, self.shift = math.exp(change[0]), float(change[1])
        probabilities = (scores * self.stretch + self.shift).sigmoid().double().numpy()

        def expected_f1(columns: Values) -> Values:
            ordered = -np.sort(-columns, axis=0)
            return np.asarray(
                (2 * ordered.cumsum(0) / (np.arange(1, len(ordered) + 1)[:, None] + ordered.sum(0))).max(0)
            )

        self.thresholds = (expected_f1(probabilities) + expected_f1(probabilities.reshape(-1, 1))) / 4

    def decide(self, scores: Tensor) -> list[Decision]:
        probabilities = (scores * self.stretch + self.shift).double().sigmoid().numpy()
        chosen = chosen_tags(probabilities, self._reading())
        chances = np.where(chosen, probabilities, 1 - probabilities).prod(1).tolist()
        answers = (tags_text(self.names[at] for at in np.flatnonzero(row)) for row in chosen)
        return list(map(Decision, answers, chances, probabilities))

    def clearances(self, scores: Tensor) -> Tensor:
        thresholds = (torch.from_numpy(self.thresholds).logit() - self.shift) / self.stretch
        nearest = (scores - thresholds).abs().amin(1)
        return nearest.minimum(_half_the_lead(scores)) if self.needs_one else nearest

    def _reading(self) -> dict[str, Any]:
        return super()._reading() | {"thresholds": self.thresholds.tolist(), "at_least_one": self.needs_one}

    def take(self, stored: StoredHead) -> None:
        super().take(stored)
        theirs = dict(zip(stored.reading["labels"], stored.reading.get("thresholds", ()), strict=False))
        self.thresholds = np.array([theirs.get(name, 0.5) for name in self.names])


def chosen_tags(probabilities: Values, reading: dict[str, Any]) -> Any:
    chosen = probabilities >= reading["thresholds"]
    if reading["at_least_one"]:
        chosen[np.arange(len(chosen)), probabilities.argmax(1)] |= ~chosen.any(1)
    return chosen


class NumberHead(TaskHead):
    """It is trained in standard deviations from the mean."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__(task, width)
        assert isinstance(task, Regression)
        self.stretch, self.shift = task.spread or 1.0, task.mean

    def targets(self, answers: Sequence[str]) -> Tensor:
        """An answer that is no number becomes NaN, and has no loss."""
        numbers = np.array(list(map(number_in, answers)), float)
        return torch.tensor((numbers[:, None] - self.shift) / self.stretch).to(self.weight)

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        """The squared error, which grows only linearly far out, so that one wild answer cannot decide a step."""
        targets = torch.where(targets.isnan(), scores.detach(), targets)
        return 2 * functional.huber_loss(scores, targets, reduction="none", delta=3.0)[:, 0]

    def _reading(self) -> dict[str, Any]:
        return super()._reading() | {"mean": self.shift, "spread": self.stretch}

    def take(self, stored: StoredHead) -> None:
        """What it answered on its own scale, it answers on this one."""
        own = self.stretch, self.shift
        self.stretch, self.shift = stored.reading.get("spread", 1.0), stored.reading.get("mean", 0.0)
        super().take(stored)
        self.stretch, self.shift = own

    def decide(self, scores: Tensor) -> list[Decision]:
        digits = max(0, 2 - math.floor(math.log10(self.stretch)))
        numbers = (scores[:, 0].double() * self.stretch + self.shift).tolist()
        return [Decision(f"{number:.{digits}f}", 0.5, np.empty(0)) for number in numbers]


def answers_from(outputs: Values, reading: dict[str, Any]) -> list[str]:
    """What another tool makes of a stored head's outputs, by the rules that the manual gives."""
    labels = np.array(reading["labels"], object)
    if reading["task"] == Tags.kind:
        return [tags_text(labels[row]) for row in chosen_tags(torch.tensor(outputs).sigmoid().numpy(), reading)]
    return list(labels[outputs.argmax(1)]) if len(labels) else [f"{number:.9g}" for number in outputs[:, 0]]


def head_for(task: Task, width: int) -> TaskHead:
    return {Labels: LabelHead, Tags: TagHead, Regression: NumberHead}[type(task)](task, width)
