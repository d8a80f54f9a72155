"""The loss for a teacher with another tokenizer.

Each of its tokens gives its probability to the longest of the student's that begins it. The tokens that spell the
student's actual one give theirs to that. A token that begins inside one of the teacher's has only cross-entropy.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from luthier.kernels.batch import Batch, Chunk
from luthier.kernels.chunked_head import Scorer, Terms
from luthier.kernels.cross_entropy import cross_entropy
from luthier.kernels.transfer import to_device
from luthier.model.root import Model
from luthier.model.work import packer_for
from luthier.objectives.distillation.alignment import Alignment
from luthier.objectives.distillation.divergences import exact_divergence
from luthier.recipe.resolved import ResolvedTeacher
from luthier.sequences.example import Example
from luthier.sequences.group import singly

TARGETS_AT_ONCE = {"cpu": 48, "mps": 128, "cuda": 256}
FLOOR = 1e-12
"""The probability of a token that no token of the teacher's leads to."""


class Path(NamedTuple):
    """The teacher's tokens for one of the student's, each with the hidden state that predicts it."""

    rows: list[int]
    tokens: list[int]


class AlignedLoss:
    def __init__(self, settings: ResolvedTeacher, teacher: Model, alignment: Alignment) -> None:
        self.settings, self.teacher, self.alignment = settings, teacher, alignment
        self.mapping = to_device(alignment.mapping, teacher.device)

    @torch.no_grad()
    def _read(self, batch: Batch, examples: Sequence[Example]) -> tuple[Tensor, list[Path | None]]:
        """The teacher's hidden states, and a path through them for each of the batch's targets that has one."""
        teacher, targets = self.teacher, batch.pack.targets
        answers = [
            (at, x) for at in np.unique(targets.examples).tolist() for x in self.alignment.translate(examples[at])
        ]
        hidden, rows, count = [], dict[tuple[int, int], int](), 0
        for pack in packer_for(teacher).packs(singly(answer.example for _, answer in answers)):
            with teacher.autocast():
                hidden.append(teacher.head_inputs(teacher.batch(pack))[0])
            places = count + np.unique(pack.targets.slots, return_inverse=True)[1]
            rows |= zip(
                zip(pack.targets.examples.tolist(), pack.targets.offsets.tolist(), strict=True),
                places.tolist(),
                strict=True,
            )
            count += len(hidden[-1])
        paths = {
            (at, offset): Path([rows[number, each] for each in covered], answer.example.tokens[covered].tolist())
            for number, (at, answer) in enumerate(answers)
            for offset, covered in answer.covers.items()
        }
        places_asked = zip(targets.examples.tolist(), targets.offsets.tolist(), strict=True)
        return torch.cat(hidden) if hidden else torch.empty(0), list(map(paths.get, places_asked))

    @torch.no_grad()
    def _probabilities(self, hidden: Tensor, paths: list[Path], actual: Tensor, size: int) -> Tensor:
        """The teacher's, softened, over the student's `size` tokens."""
        move = partial(to_device, device=hidden.device)
        lengths, each = np.array([len(path.rows) for path in paths]), move(np.arange(len(paths)))
        rows, tokens = (move(np.concatenate(column).astype(np.int64)) for column in zip(*paths, strict=True))
        with self.teacher.autocast():
            logits = self.teacher.head(hidden[rows])[:, : len(self.mapping)]
        theirs, firsts = (logits.float() / self.settings.temperature).softmax(-1), move(np.cumsum(lengths) - lengths)
        along = theirs[move(np.arange(len(rows))), tokens].clamp_min(FLOOR**3).log()
        moved = along.new_zeros(len(paths)).index_add_(0, move(np.repeat(np.arange(len(paths)), lengths)), along).exp()
        ours = theirs.new_zeros(len(paths), max(size, len(self.alignment.ours)) + 1)
        ours.index_add_(1, self.mapping, theirs[firsts])
        usual = self.mapping[tokens[firsts]]
        moved *= usual != actual
        ours[each, usual] -= moved
        ours[each, actual] += moved
        return ours[:, :size].clamp_min(FLOOR)

    def scorer(self, batch: Batch, examples: Sequence[Example]) -> Scorer:
        hidden, all_paths = self._read(batch, examples)
        alpha, temperature, kind = self.settings.alpha, self.settings.temperature, self.settings.divergence

        def score(logits: Tensor, chunk: Chunk, scale: float | None) -> tuple[Terms, Tensor | None]:
            paths, size = all_paths[chunk.targets], TARGETS_AT_ONCE[logits.device.type]
            lined_up = [(at, path) for at, path in enumerate(paths) if path]
            kl, agrees = torch.zeros_like(chunk.weights), torch.zeros_like(chunk.tokens, dtype=torch.bool)
            pull = torch.zeros_like(logits, dtype=torch.float32) if scale is not None else None
            # Of the model's own answers, there is nothing to imitate.
            plain = torch.full_like(kl, 0.0 if self.settings.on_policy else 1.0)
            for some in (lined_up[start : start + size] for start in range(0, len(lined_up), size)):
                at = to_device(np.array([place for place, _ in some]), logits.device)
                theirs = self._probabilities(hidden, [path for _, path in some], chunk.tokens[at], logits.shape[1])
                own, plain[at] = logits[chunk.target_rows[at]], 1 - alpha
                agrees[at] = own.argmax(-1) == theirs.argmax(-1)
                kl[at], slopes = exact_divergence(theirs.log_().mul_(temperature), own, kind, temperature)
                if pull is not None:
                    pull.index_add_(0, chunk.target_rows[at], slopes.mul_(chunk.weights[at, None]))
            weights = chunk.weights * plain
            row_weights = torch.zeros_like(chunk.row_weights).index_add_(0, chunk.target_rows, weights)
            terms, grad = cross_entropy(logits, chunk._replace(weights=weights, row_weights=row_weights), scale)
            terms |= {"kl": kl, "loss": alpha * temperature**2 * kl + plain * terms["cross_entropy"]}
            if grad is None or pull is None or scale is None:
                return terms | {"agrees": agrees}, None
            return terms, grad.add_(pull, alpha=scale * alpha * temperature)

        return score
