"""The decoding engine: jobs go in at any time, and each step moves a batch of them on."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice

import torch

from luthier.generation.jobs import Job, Sampling
from luthier.generation.plain import answer_plainly
from luthier.generation.proof import objection_to_engine
from luthier.generation.running import RunningBatch
from luthier.generation.sampling import SampledJob
from luthier.kernels.table import TABLE
from luthier.model.root import Model

MOST_UNDELIVERED = 4096
"""Answers that are done while an earlier one is not."""


class Engine:
    """It keeps keys and values between steps, so the model's weights must not change while it is in use."""

    def __init__(self, model: Model) -> None:
        self.model, self.batch = model, RunningBatch(model)
        self._waiting: deque[Job] = deque()
        self._plain: deque[Job] = deque()
        self._longest, self.notices = 0.0, []
        if model.runtime.fast_path and not model.sharded:
            with self._running():
                objection = objection_to_engine(model)
            if objection:
                self.notices.append(f"{TABLE['engine'].when_off}: {objection}.")
            else:
                limits = model.blueprint.rope_changes_above, model.unseen_window
                self._longest = min(filter(None, limits), default=math.inf)

    @contextmanager
    def _running(self) -> Iterator[None]:
        model = self.model
        with torch.no_grad(), model.autocast(), ExitStack() as stack:
            if model.training:
                stack.enter_context(model.evaluating())
            if model.paths.compiled:  # Each new shape would be compiled.
                stack.enter_context(model.using(model.paths._replace(compiled=False)))
            if model.sharded:
                model.unshard()  # type: ignore[operator]
                stack.callback(model.reshard)  # type: ignore[arg-type]
            yield

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._plain or self.batch.rows)

    def add(self, job: Job) -> None:
        blueprint = self.model.blueprint
        if blueprint.context and not blueprint.ropes:  # Learned positions end with the context; rotary ones go on.
            room = blueprint.context - len(job.prompt)
            job.sampling = replace(job.sampling, max_new_tokens=min(job.sampling.max_new_tokens, room))
            if room < job.most_new_tokens or room <= 0:
                job.finish = job.finish or "length"
        if not job.finish:
            (self._waiting if len(job.prompt) + job.most_new_tokens <= self._longest else self._plain).append(job)
        elif job.on_update:
            job.on_update(job)

    def step(self) -> None:
        with self._running():
            if self._waiting or self.batch.rows:
                self.batch.step(self._waiting)
            if self._plain:
                answer_plainly(self.model, self._plain)

    def abandon(self) -> list[Job]:
        """Forget every unfinished job, and return them. After an error in a step, the engine is usable again."""
        jobs = [*(row.job for row in self.batch.rows), *self._waiting, *self._plain]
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
                    for job in sorted(
                        drawn, key=lambda each: -len(each.prompt)
                    ):  # Neighbours are padded to each other.
                        self.add(job)
                if not begun:
                    return
                self.step()
                while begun and begun[0].finish:
                    yield begun.popleft()
        finally:
            self.abandon()


def continuations(
    model: Model, prompts: Sequence[Sequence[int]], sampling: Sampling, progress: Callable[[int], None] | None = None
) -> list[list[int]]:
    """Each prompt's continuation, through its stop token if it reaches one."""
    replies = []
    for job in Engine(model).in_order(SampledJob(prompt, sampling) for prompt in prompts):
        replies.append(job.tokens)
        if progress:
            progress(len(replies))
    return replies
