"""The decoding engine: jobs go in at any time, and each step moves a batch of them on."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from luthier.errors import first_line
from luthier.generation.drawing import hand_out
from luthier.generation.jobs import Job, SampledJob, Sampling, Scored
from luthier.generation.running import RunningBatch
from luthier.hardware.devices import is_out_of_memory
from luthier.hardware.heap import keep_freed_memory
from luthier.kernels.table import TABLE, FastPaths
from luthier.model.probe import difference, probe_tokens, tolerances, verdict_key
from luthier.model.root import Model
from luthier.sequences.packs import padded_packs
from luthier.sequences.rows import Example
from luthier.storage import code_digest, remembered

CACHED_TOKENS = {"cpu": 8192, "mps": 8192, "cuda": 32768}


def plain_logits(model: Model, tokens: Sequence[int]) -> Tensor:
    ids = np.array([*tokens, 0], np.int32)  # A pack ends before its last target.
    batch = model.batch(padded_packs([Example(ids, (np.arange(len(ids)) == len(tokens)).astype(np.float32))], 1)[0])
    with ExitStack() as stack:
        seeing = stack.enter_context(model.tower.showing(batch)) if batch.has_pictures else {}
        logits: Tensor = model.transformer(input_ids=batch.tokens, use_cache=False, **seeing).logits[0]
    return logits


def _generate(model: Model, jobs: Sequence[Job]) -> None:
    """The jobs choose each token, and `generate` is left no other."""
    width, device = max(len(job.prompt) for job in jobs), model.device
    tokens, mask = torch.zeros(2, len(jobs), width, dtype=torch.long)
    for row, job in enumerate(jobs):
        tokens[row, width - len(job.prompt) :], mask[row, width - len(job.prompt) :] = torch.tensor(job.prompt), 1

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        hand_out(jobs, logits)
        chosen = torch.tensor([[job.context[-1]] for job in jobs], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def are_finished(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([job.finish is not None for job in jobs], device=so_far.device)

    network = model.transformer
    most = max(job.most_new_tokens for job in jobs)
    settings = GenerationConfig(max_new_tokens=most, pad_token_id=0, use_cache=True, do_sample=False)
    # The model's own settings, such as a repetition penalty, would otherwise fill in what is left unset.
    own_settings, network.generation_config = network.generation_config, settings
    # The experts' balancing loss is for training, and Transformers 5.17 fails to compute it with a cache.
    options = {"output_router_logits": False} if getattr(network.config, "output_router_logits", False) else {}
    try:
        network.generate(
            input_ids=tokens.to(device),
            attention_mask=mask.to(device),
            generation_config=settings,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([are_finished]),
            **options,
        )
    finally:
        network.generation_config = own_settings


def _suits_generate(job: Job) -> bool:
    return isinstance(job, SampledJob) and not job.pictures


def _next_batch(model: Model, waiting: deque[Job]) -> list[Job]:
    """The first job, with others that can run beside it. Where RoPE depends on the longest row, none can."""
    batch, room = [waiting.popleft()], 0 if model.model_spec.rope_changes_above else CACHED_TOKENS[model.device.type]
    # A row that has finished is still fed, and learned positions end with the context.
    longest = math.inf if model.model_spec.ropes else model.model_spec.context or math.inf
    for job in sorted(waiting, key=lambda each: abs(len(each.prompt) - len(batch[0].prompt))):
        rows = [*batch, job]
        width = max(len(each.prompt) for each in rows) + max(each.most_new_tokens for each in rows)
        if _suits_generate(job) and width <= longest and len(rows) * width <= room:
            batch.append(job)
            waiting.remove(job)
    return batch


def answer_plainly(model: Model, waiting: deque[Job]) -> None:
    """Finish the first waiting job, and some others with it."""
    with model.using(model.paths._replace(tree=False)):
        if _suits_generate(job := waiting[0]):
            batch = _next_batch(model, waiting)
            try:
                _generate(model, batch)
            finally:  # After an error, the engine must still know of them.
                waiting.extendleft(each for each in batch if not each.finish)
            return
        while not job.finish:
            hand_out([job], plain_logits(model, job.context)[-job.wanted :])
        waiting.popleft()


_objections: WeakKeyDictionary[Model, str | None] = WeakKeyDictionary()


COMPARED_TOKENS = 8192


class _Dictation(Job):
    """Follows given tokens, and keeps the scores."""

    def __init__(self, prompt: Sequence[int], answer: Sequence[int], vocabulary_size: int) -> None:
        super().__init__(prompt, Sampling(len(answer) + 1), str)
        self.left, self.scores, self._size = list(answer), list[Tensor](), vocabulary_size

    def asked_tokens(self) -> Sequence[Sequence[int]]:
        return [range(self._size)]

    def take(self, scored: Sequence[Scored]) -> None:
        self.scores.append(torch.tensor(scored[0].asked))
        if self.left:
            self.context.append(self.left.pop(0))
            self.kept = len(self.context)
        else:
            self.finish = "stop"


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(-1, keepdim=True)


def compare_with_plain(model: Model) -> str | None:
    """Rows share a prefix, leave at different times, and one joins late."""
    words, batch = probe_tokens(model), RunningBatch(model)
    size = min(COMPARED_TOKENS, model.model_spec.vocabulary.size)
    jobs = [_Dictation(words[:14] + words[14 + n : 16 + 2 * n], words[n : 1 + 2 * n], size) for n in range(4)]
    jobs.append(_Dictation(words[:10:-1], words[:2], size))
    batch.most_rows, waiting = 3, deque[Job](jobs)
    try:
        while waiting or batch.rows:
            batch.step(waiting)
    except Exception as error:  # An unknown architecture may fail in any way.
        if is_out_of_memory(error):
            raise
        return first_line(error)
    with model.using(FastPaths()):
        plain = torch.cat(
            [plain_logits(model, job.context)[len(job.prompt) - 1 :, :size].float().cpu() for job in jobs]
        )
    ours = torch.stack([scores for job in jobs for scores in job.scores] or [torch.zeros(1)])
    if not (found := difference(_centred(ours), _centred(plain))) <= tolerances(model)[0]:
        return f"its logits differ from the plain model's by {found:.1%}"
    return None


def objection_to_engine(model: Model) -> str | None:
    """Why the engine cannot answer with this model, if it cannot. Call it in evaluation mode."""
    if not model.paths.tree:
        return "prefix sharing is off for it"
    if model not in _objections:
        key = [verdict_key(model), code_digest("generation"), model.paths]
        _objections[model] = remembered("probes", key, lambda: {"objection": compare_with_plain(model)})["objection"]
    if _objections[model] and model.paths.graphs:
        del _objections[model]
        model.use(model.paths._replace(graphs=False))
        return objection_to_engine(model)
    return _objections[model]


MOST_UNDELIVERED = 4096
"""Answers that are done while an earlier one is not."""


class Engine:
    """It keeps keys and values between steps, so the model's weights must not change while it is in use."""

    def __init__(self, model: Model) -> None:
        self.model, self.batch = model, RunningBatch(model)
        self._waiting: deque[Job] = deque()
        self._plain: deque[Job] = deque()
        self._longest, self.notices = 0.0, []
        if model.paths.native:
            keep_freed_memory()
        if model.runtime.fast_path and not model.sharded:
            with self._running():
                objection = objection_to_engine(model)
            if objection:
                self.notices.append(f"{TABLE['engine'].when_off}: {objection}.")
            else:
                limits = model.model_spec.rope_changes_above, model.unseen_window
                self._longest = min(filter(None, limits), default=math.inf)

    @contextmanager
    def _running(self) -> Iterator[None]:
        model = self.model
        with model.evaluating(), model.autocast(), ExitStack() as stack:
            if model.paths.compiled:  # Each new shape would be compiled.
                stack.enter_context(model.using(model.paths._replace(compiled=False)))
            if model.sharded:
                model.unshard()  # type: ignore[operator]
                stack.callback(model.reshard)  # type: ignore[arg-type]
            yield

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._plain or self.batch.rows)

    @property
    def has_work(self) -> bool:
        """Whether some row is being written. All may be keeping their cache, with no room for a job that waits."""
        return bool(self._plain) or not self.batch.rows or not all(row.job.finish for row in self.batch.rows)

    def add(self, job: Job, after: Job | None = None) -> None:
        """`after` is a finished job that has kept its cache. What the two have in common is not read again."""
        model_spec = self.model.model_spec
        if model_spec.context and not model_spec.ropes:  # Learned positions end with the context; rotary ones go on.
            room = model_spec.context - len(job.prompt)
            job.sampling = replace(job.sampling, max_new_tokens=min(job.sampling.max_new_tokens, room))
            if room < job.most_new_tokens or room <= 0:
                job.finish = job.finish or "length"
        if after:
            after.keeps_cache = False
        if job.finish:
            if job.on_update:
                job.on_update(job)
        elif len(job.prompt) + job.most_new_tokens > self._longest:
            self._plain.append(job)
        elif not (after and self.batch.hand_over(after, job)):
            self._waiting.append(job)

    def _step_within_memory(self) -> None:
        """Out of memory, the rows wait again for a smaller batch. They keep what they have written."""
        try:
            self.batch.step(self._waiting)
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and (smaller := self.batch.smaller())):
                raise
            self._waiting.extendleft(row.job for row in reversed(self.batch.rows))
            self.batch = smaller

    def step(self) -> None:
        with self._running():
            if self._waiting or self.batch.rows:
                self._step_within_memory()
            if self._plain:
                answer_plainly(self.model, self._plain)

    def abandon(self) -> list[Job]:
        """Forget every unfinished job, and return them. After an error in a step, the engine is usable again."""
        jobs = [
            *(row.job for row in self.batch.rows if not row.has_left or row.job.problem),
            *self._waiting,
            *self._plain,
        ]
        if jobs:
            self.batch, self._waiting, self._plain = RunningBatch(self.model), deque(), deque()
        return [job for job in jobs if not job.finish]

    def in_order(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Finish the jobs, and yield them in their order. They are drawn only as they are needed."""
        upcoming, begun = iter(jobs), deque[Job]()
        try:
            while True:
                if len(self._waiting) + len(self._plain) < self.batch.most_rows and len(begun) < MOST_UNDELIVERED:
                    drawn = list(islice(upcoming, self.batch.most_rows))
                    begun += drawn
                    drawn.sort(key=lambda each: -len(each.prompt))  # Neighbours are padded to each other.
                    for job in drawn:
                        self.add(job)
                if not begun:
                    return
                self.step()
                while begun and begun[0].finish:
                    yield begun.popleft()
        finally:
            self.abandon()
