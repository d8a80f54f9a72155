"""Distillation: alpha x T^2 x divergence + (1 - alpha) x cross-entropy, both on the trained positions."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from luthier.data.example import Example
from luthier.kernels.batch import Batch, Chunk
from luthier.kernels.chunked_head import Scorer, Terms
from luthier.kernels.cross_entropy import cross_entropy
from luthier.kernels.divergences import coarse_divergence, exact_divergence
from luthier.kernels.transfer import to_device
from luthier.model.root import Model
from luthier.objectives.teacher_cache import TeacherCache
from luthier.recipe.schema import Teacher

Comparison = Callable[[Tensor, Chunk, bool], tuple[Tensor, Tensor, Tensor | None]]
"""From the student's logits: the divergences, their gradient and, in an evaluation, the teacher's first choices."""


class Distillation:
    terms: tuple[str, ...] = ("loss", "kl", "cross_entropy")

    def __init__(self, settings: Teacher, teacher: Model | TeacherCache, shared_tokens: int) -> None:
        self.settings, self.teacher, self.shared_tokens = settings, teacher, shared_tokens

    def _with_model(self, teacher: Model, batch: Batch) -> Comparison:
        with torch.no_grad(), teacher.autocast():
            hidden, _ = teacher.head_inputs(batch)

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

    def scorer(self, batch: Batch, examples: Sequence[Example]) -> Scorer:
        teacher, alpha, temperature = self.teacher, self.settings.alpha, self.settings.temperature
        compare = (
            self._with_model(teacher, batch)
            if isinstance(teacher, Model)
            else self._with_cache(teacher, batch, examples)
        )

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
