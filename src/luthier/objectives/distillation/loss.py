"""The loss: alpha x T^2 x divergence + (1 - alpha) x cross-entropy, both on the trained positions."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from luthier.kernels.batch import Batch, Chunk, to_device
from luthier.kernels.chunked_head import Scorer, Terms, cross_entropy
from luthier.model.root import Model
from luthier.objectives.distillation.cache import TINY, TeacherCache
from luthier.recipe.resolved import ResolvedTeacher
from luthier.sequences.packs import side_by_side
from luthier.sequences.rows import Example

CACHED_LOGITS = 400_000
"""A CPU takes this many at a time, so that the dozen passes over them stay in its cache."""


def _pointwise(teacher: Tensor, student: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """From log-probabilities: each row's divergence, and its derivative in each of the student's."""
    if kind == "forward":
        likelihoods = teacher.exp()
        return (teacher - student).mul_(likelihoods).sum(-1), likelihoods.neg_()
    if kind == "reverse":
        terms = (student - teacher).mul_(student.exp())
        return terms.sum(-1), terms  # The full derivative adds q, which the softmax cancels.
    middle = torch.logaddexp(teacher, student).sub_(math.log(2))
    terms = (student - middle).mul_(student.exp()).mul_(0.5)
    return terms.sum(-1) + (teacher - middle).mul_(teacher.exp()).sum(-1) / 2, terms


def exact_divergence(teacher_logits: Tensor, logits: Tensor, kind: str, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's divergence, and its gradient in `logits / temperature`, which overwrites fp32 teacher logits."""
    values = logits.new_empty(len(logits), dtype=torch.float32)
    grads = teacher_logits if teacher_logits.dtype == values.dtype else values.new_empty(logits.shape)
    size = max(1, CACHED_LOGITS // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
    for rows in (slice(start, start + size) for start in range(0, len(logits), size)):
        teacher, student = ((each[rows].float() / temperature).log_softmax(-1) for each in (teacher_logits, logits))
        values[rows], slopes = _pointwise(teacher, student, kind)
        torch.addcmul(slopes, student.exp_(), slopes.sum(-1, keepdim=True), value=-1, out=grads[rows])
    return values, grads


def coarse_divergence(
    tokens: Tensor, teacher: Tensor, logits: Tensor, kind: str, temperature: float
) -> tuple[Tensor, Tensor]:
    """Like `exact_divergence`, with every token outside `tokens` counted as one."""
    probabilities = (logits.float() / temperature).softmax(-1)
    top = probabilities.gather(-1, tokens)
    rest = probabilities.scatter_(-1, tokens, 0).sum(-1, keepdim=True)
    student = torch.cat([top, rest], -1).clamp_min(TINY)
    values, slopes = _pointwise(teacher.log_softmax(-1), student.log(), kind)
    grads = slopes - student * slopes.sum(-1, keepdim=True)
    return values, probabilities.mul_(grads[:, -1:] / student[:, -1:]).scatter_(-1, tokens, grads[:, :-1])


Comparison = Callable[[Tensor, Chunk, bool], tuple[Tensor, Tensor, Tensor | None]]
"""From the student's logits: the divergences, their gradient and, in an evaluation, the teacher's first choices."""

PACKS_PER_PASS, TOKENS_PER_PASS = 6, 3072
"""A teacher keeps no activations, so on a CPU it reads several packs each time that it fetches its weights."""


def _fits_one_pass(batches: Sequence[Batch]) -> bool:
    return len(batches) <= PACKS_PER_PASS and sum(batch.tokens.numel() for batch in batches) <= TOKENS_PER_PASS


def _passes(teacher: Model, batches: Sequence[Batch]) -> list[list[Batch]]:
    paths, is_length_blind = teacher.paths, teacher.model_spec.rope_changes_above is None
    joins = teacher.device.type == "cpu" and paths.tree and paths.head is not None and is_length_blind
    passes: list[list[Batch]] = []
    for batch in batches:
        if joins and passes and _fits_one_pass([*passes[-1], batch]):
            passes[-1].append(batch)
        else:
            passes.append([batch])
    return passes


def _head_inputs(teacher: Model, batches: Sequence[Batch]) -> Iterator[Tensor]:
    for group in _passes(teacher, batches):
        joined = group[0] if len(group) == 1 else teacher.batch(side_by_side([batch.pack for batch in group]))
        with torch.no_grad(), teacher.autocast():
            hidden, _ = teacher.head_inputs(joined)
        yield from hidden.split([len(batch.slots) for batch in group])


class Loss:
    def __init__(self, settings: ResolvedTeacher, teacher: Model | TeacherCache, shared_tokens: int) -> None:
        self.settings, self.teacher, self.shared_tokens = settings, teacher, shared_tokens

    def _with_model(self, teacher: Model, hidden: Tensor) -> Comparison:
        def compare(logits: Tensor, chunk: Chunk, evaluates: bool) -> tuple[Tensor, Tensor, Tensor | None]:
            with torch.no_grad(), teacher.autocast():
                theirs = teacher.head(hidden[chunk.rows])[:, : self.shared_tokens]
            first_choices = theirs.argmax(-1) if evaluates else None
            return *exact_divergence(theirs, logits, self.settings.divergence, self.settings.temperature), first_choices

        return compare

    def _with_cache(self, cache: TeacherCache, batch: Batch, examples: Sequence[Example]) -> Comparison:
        targets = batch.pack.targets
        _, firsts = np.unique(targets.slots, return_index=True)
        found = cache.look_up(examples, targets.examples[firsts], targets.offsets[firsts])
        tokens, log_probabilities = (to_device(each, batch.tokens.device) for each in found)

        def compare(logits: Tensor, chunk: Chunk, evaluates: bool) -> tuple[Tensor, Tensor, Tensor | None]:
            top, settings = tokens[chunk.rows], self.settings
            values, grad = coarse_divergence(
                top, log_probabilities[chunk.rows], logits, settings.divergence, settings.temperature
            )
            return values, grad, top[:, 0]

        return compare

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        teacher = self.teacher
        if isinstance(teacher, Model):
            return (self._scorer(self._with_model(teacher, hidden)) for hidden in _head_inputs(teacher, batches))
        return (self._scorer(self._with_cache(teacher, batch, examples)) for batch in batches)

    def _scorer(self, compare: Comparison) -> Scorer:
        alpha, temperature = self.settings.alpha, self.settings.temperature

        def score(logits: Tensor, chunk: Chunk, scale: float | None) -> tuple[Terms, Tensor | None]:
            shared = logits[:, : self.shared_tokens]
            divergences, divergence_grad, first_choices = compare(shared, chunk, scale is None)
            terms, grad = cross_entropy(logits, chunk, None if scale is None else scale * (1 - alpha))
            terms["kl"] = divergences[chunk.target_rows]
            terms["loss"] = alpha * temperature**2 * terms["kl"] + (1 - alpha) * terms["cross_entropy"]
            if grad is None or scale is None:
                assert first_choices is not None
                terms["agrees"] = (shared.argmax(-1) == first_choices)[chunk.target_rows]
            else:
                grad[:, : self.shared_tokens].addcmul_(
                    divergence_grad, chunk.row_weights[:, None], value=scale * alpha * temperature
                )
            return terms, grad

        return score
