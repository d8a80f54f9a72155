"""Running the models for many requests at once. Their jobs join the batch at its next step."""

import logging
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from luthier.errors import first_line
from luthier.generation.engine import Engine
from luthier.generation.jobs import Job
from luthier.server.requests import ApiError

MOST_JOBS = 256
"""Answers that are being written or wait for it, over all models."""


def _fail(jobs: Sequence[Job], problem: str) -> None:
    for job in jobs:
        if not job.finish:
            job.fail(problem)
            if job.on_update:
                job.on_update(job)


class Worker:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        self._inbox: queue.SimpleQueue[tuple[Engine, Sequence[Job]] | None] = queue.SimpleQueue()
        self._admitted: list[Job] = []
        self._reserved = 0

    @property
    def unfinished(self) -> int:
        self._admitted = [job for job in self._admitted if not job.finish]
        return len(self._admitted) + self._reserved

    def require_room(self, jobs: int) -> None:
        if self.unfinished + jobs > MOST_JOBS:
            message = f"The server has {self.unfinished} answers to write, and takes {MOST_JOBS}. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")

    @contextmanager
    def reserving(self, jobs: int) -> Iterator[None]:
        """Count a request's answers while it is being prepared, which can take longer than writing them."""
        self.require_room(jobs)
        self._reserved += jobs
        try:
            yield
        finally:
            self._reserved -= jobs

    def submit(self, engine: Engine, jobs: Sequence[Job]) -> None:
        self._admitted += jobs
        self._inbox.put((engine, jobs))

    def stop(self) -> None:
        """Make `run` return."""
        self._inbox.put(None)

    def fail_all(self, problem: str) -> None:
        _fail(self._admitted, problem)

    def _step(self, engine: Engine) -> None:
        try:
            engine.step()
        except Exception as error:  # Such as running out of memory. The server must outlast it.
            logging.getLogger("luthier.server").exception("A step failed, and with it the answers that it held.")
            _fail(engine.abandon(), first_line(error))

    def run(self) -> None:
        while True:
            while not self._inbox.empty() or not any(engine.is_busy for engine in self.engines):
                if (delivery := self._inbox.get()) is None:
                    return
                for job in delivery[1]:
                    delivery[0].add(job)
            for engine in self.engines:
                if engine.is_busy:
                    self._step(engine)
