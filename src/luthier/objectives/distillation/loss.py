"""The loss: alpha x T^2 x divergence + (1 - alpha) x cross-entropy, both on the trained positions."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.samples import Conversation
from luthier.generation.constraints import Grammars
from luthier.generation.prompting import Prompting
from luthier.kernels.batch import Batch, Chunk, to_device
from luthier.kernels.chunked_head import Scorer, Terms, cross_entropy
from luthier.model.packed_step import packer_for
from luthier.model.root import Model
from luthier.objectives.distillation.cache import TINY, TeacherCache
from luthier.recipe.resolved import ResolvedTeacher
from luthier.sequences.packs import side_by_side
from luthier.sequences.rows import Example, singly
from luthier.weights.model_spec import ModelSpec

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


class TeacherLoss:
    def __init__(self, settings: ResolvedTeacher, teacher: Model | TeacherCache, shared_tokens: int) -> None:
        self.teacher, self.shared_tokens = teacher, shared_tokens
        self.alpha, self.kind, self.temperature = settings.alpha, settings.divergence, settings.temperature

    def _with_model(self, teacher: Model, hidden: Tensor) -> Comparison:
        def compare(logits: Tensor, chunk: Chunk, evaluates: bool) -> tuple[Tensor, Tensor, Tensor | None]:
            with torch.no_grad(), teacher.autocast():
                theirs = teacher.head(hidden[chunk.rows])[:, : self.shared_tokens]
            first_choices = theirs.argmax(-1) if evaluates else None
            return *exact_divergence(theirs, logits, self.kind, self.temperature), first_choices

        return compare

    def _with_cache(self, cache: TeacherCache, batch: Batch, examples: Sequence[Example]) -> Comparison:
        targets = batch.pack.targets
        _, firsts = np.unique(targets.slots, return_index=True)
        found = cache.look_up(examples, targets.examples[firsts], targets.offsets[firsts])
        tokens, log_probabilities = (to_device(each, batch.tokens.device) for each in found)

        def compare(logits: Tensor, chunk: Chunk, evaluates: bool) -> tuple[Tensor, Tensor, Tensor | None]:
            top, theirs = tokens[chunk.rows], log_probabilities[chunk.rows]
            return *coarse_divergence(top, theirs, logits, self.kind, self.temperature), top[:, 0]

        return compare

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        teacher = self.teacher
        if isinstance(teacher, Model):
            return (self._scorer(self._with_model(teacher, hidden)) for hidden in _head_inputs(teacher, batches))
        return (self._scorer(self._with_cache(teacher, batch, examples)) for batch in batches)

    def _scorer(self, compare: Comparison) -> Scorer:
        alpha, temperature = self.alpha, self.temperature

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
                weights = chunk.row_weights[:, None]
                grad[:, : self.shared_tokens].addcmul_(divergence_grad, weights, value=scale * alpha * temperature)
            return terms, grad

        return score


END = b"\xff end"
"""What an end token spells. No text does."""


def spellings(vocabulary: Vocabulary, stop_tokens: Sequence[int]) -> list[bytes]:
    """Each token's bytes. Other control tokens, and rows without a token, spell nothing."""
    grammars, known = Grammars(vocabulary, stop_tokens), min(vocabulary.size, len(vocabulary.tokenizer))
    controls = {token for token, added in vocabulary.tokenizer.added_tokens_decoder.items() if added.special}
    spelt = [END if x in stop_tokens else b"" if x in controls else grammars.bytes_of(x) for x in range(known)]
    return spelt + [b""] * (vocabulary.size - known)


class Translated(NamedTuple):
    """One answer as the teacher reads it."""

    example: Example
    covers: dict[int, range]
    """For each of the student's tokens that begins where one of the teacher's does: the teacher's that it reaches."""


class Alignment:
    """A teacher with another tokenizer: its tokens are lined up with the student's by the bytes that they spell.

    Each of its tokens gives its probability to the longest of the student's that begins it. The tokens that spell the
    student's actual one give theirs to that. A token that begins inside one of the teacher's has only cross-entropy.
    """

    def __init__(self, student: Vocabulary, stop_tokens: Sequence[int], teacher: ModelSpec) -> None:
        self.student, self.teacher, self.stop_tokens = student, teacher.vocabulary, stop_tokens
        self.prompting = Prompting.load(Path(teacher.source.start_from or teacher.source.name), self.teacher)
        self.longest = None if teacher.ropes else teacher.context
        self.ours, self.theirs = spellings(student, stop_tokens), spellings(self.teacher, self.prompting.stop_tokens)

    @cached_property
    def mapping(self) -> NDArray[np.int64]:
        """For each of the teacher's tokens, the longest of the student's that begins it; one past them all if none."""
        by_bytes = {spelt: token for token, spelt in enumerate(self.ours) if spelt} | {END: self.stop_tokens[0]}

        def longest_beginning(spelt: bytes) -> int:
            beginnings = (spelt[:end] for end in range(len(spelt), 0, -1))
            return next((by_bytes[each] for each in beginnings if each in by_bytes), len(self.ours))

        return np.array(list(map(longest_beginning, self.theirs)), np.int64)

    def _prompt(self, tokens: NDArray[np.int32]) -> list[int]:
        """In the teacher's own template, if the turns can be read back, and otherwise as the same text."""
        text = self.student.decode_escaped(tokens.tolist())
        turns = (self.student.split_chat(text + "x") or [])[:-1] if self.prompting.answers_prompts else []
        if len(turns) > 1 and turns[0].role == "system" and self.student.chat.prompt(Conversation(turns[1:])) == text:
            turns = turns[1:]  # The student's template has added it.
        if turns:
            return self.prompting.tokens(turns, self.teacher)
        plain = self.teacher.encode(text.removeprefix(self.student.start_text))
        return list(self.teacher.with_start(plain).tolist()) or [self.prompting.stop_tokens[-1]]

    def _piece(self, ours: list[bytes]) -> tuple[list[int], dict[int, range]]:
        """The teacher's tokens for some text or for end tokens, and what the student's cover, counted from 0."""
        spelt = b"".join(ours)
        tokens = [self.prompting.stop_tokens[0]] * len(ours)
        if ours[0] != END:
            tokens = self.teacher.encode(self.teacher.escape(spelt.decode(errors="replace")))
        theirs = [self.theirs[token] for token in tokens]
        added = int(b"".join(theirs) == b" " + spelt)  # Some tokenizers put a space before every text.
        edges, covers, start = list(accumulate(map(len, theirs), initial=-added)), {}, 0
        whole = b"".join(theirs)[added:]
        for place, own in enumerate(ours):
            if not whole.startswith(own, start):
                break
            first = bisect_left(edges, start)
            if own and edges[first] == start:
                covers[place] = range(first, bisect_left(edges, start + len(own)))
            start += len(own)
        return tokens, covers

    def translate(self, example: Example) -> Iterator[Translated]:
        for start, end, is_trained in example.spans():
            if not is_trained:
                continue
            tokens, covers, place = self._prompt(example.tokens[:start]), dict[int, range](), start
            prompt_length = len(tokens)
            for _, run in groupby((self.ours[token] for token in example.tokens[start:end]), END.__eq__):
                more, found = self._piece(spelt := list(run))
                covers |= {place + at: range(len(tokens) + x.start, len(tokens) + x.stop) for at, x in found.items()}
                tokens, place = tokens + more, place + len(spelt)
            tokens = tokens[: self.longest]
            if covers := {at: each for at, each in covers.items() if each.stop <= len(tokens)}:
                weights = (np.arange(len(tokens)) >= prompt_length).astype(np.float32)
                yield Translated(Example(np.array(tokens, np.int32), weights), covers)

    def share_lined_up(self, examples: Sequence[Example]) -> float:
        lined_up = sum(len(each.covers) for example in examples for each in self.translate(example))
        return lined_up / sum(len(example.trained) for example in examples)


TARGETS_AT_ONCE = {"cpu": 48, "mps": 128, "cuda": 256}
FLOOR = 1e-12
"""The probability of a token that no token of the teacher's leads to."""


class TeacherPath(NamedTuple):
    """The teacher's tokens for one of the student's, each with the hidden state that predicts it."""

    rows: list[int]
    tokens: list[int]


class AlignedLoss:
    def __init__(self, settings: ResolvedTeacher, teacher: Model, alignment: Alignment) -> None:
        self.settings, self.teacher, self.alignment = settings, teacher, alignment
        self.mapping = to_device(alignment.mapping, teacher.device)

    @torch.no_grad()
    def _read(self, batch: Batch, examples: Sequence[Example]) -> tuple[Tensor, list[TeacherPath | None]]:
        """The teacher's hidden states, and a path through them for each of the batch's targets that has one."""
        teacher, targets = self.teacher, batch.pack.targets
        owners = np.unique(targets.examples).tolist()
        answers = [(at, each) for at in owners for each in self.alignment.translate(examples[at])]
        hidden, rows, count = [], dict[tuple[int, int], int](), 0
        for pack in packer_for(teacher).packs(singly(answer.example for _, answer in answers)):
            with teacher.autocast():
                hidden.append(teacher.head_inputs(teacher.batch(pack))[0])
            places = count + np.unique(pack.targets.slots, return_inverse=True)[1]
            keys = zip(pack.targets.examples.tolist(), pack.targets.offsets.tolist(), strict=True)
            rows |= zip(keys, places.tolist(), strict=True)
            count += len(hidden[-1])
        paths = {
            (at, offset): TeacherPath([rows[number, each] for each in covered], answer.example.tokens[covered].tolist())
            for number, (at, answer) in enumerate(answers)
            for offset, covered in answer.covers.items()
        }
        places_asked = zip(targets.examples.tolist(), targets.offsets.tolist(), strict=True)
        return torch.cat(hidden) if hidden else torch.empty(0), list(map(paths.get, places_asked))

    @torch.no_grad()
    def _probabilities(self, hidden: Tensor, paths: list[TeacherPath], actual: Tensor, size: int) -> Tensor:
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
