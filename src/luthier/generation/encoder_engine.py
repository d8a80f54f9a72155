"""An encoder behind the decoding engine's interface, so that all which asks a language model can ask it too."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from luthier.generation.jobs import Job, Sampling
from luthier.hardware.heap import keep_freed_memory
from luthier.model.encoder import EncoderModel
from luthier.model.heads import Decision
from luthier.tasks.confidence import Calibration, with_highest

MOST_TEXTS, MOST_CHARACTERS = 256, 50_000
"""For one step, after which a server looks for new requests."""


def calibrated(decision: Decision, text: str, calibration: Calibration | None) -> Decision:
    if calibration is None:
        return decision
    return decision._replace(probability=calibration.confidence(decision.probability, text, decision.nearness))


class EncoderJob(Job):
    """Its answer comes whole, and has no tokens."""

    def __init__(self, prompt: Sequence[int], message: str) -> None:
        super().__init__(prompt, Sampling(), str)
        self.message, self.decision = message, Decision("", 0.0, np.empty(0))

    @property
    def text(self) -> str:
        return self.decision.answer

    @property
    def probabilities(self) -> list[float]:
        _, confidence, shares, nearness = self.decision
        return list((shares if nearness is None else with_highest(shares, confidence)).tolist())


SAMPLE, SAFETY, MOST_READ_TWICE = 64, 2, 0.25


class Screening:
    """Many texts are read in int8, and read again in floats where that rounding could have changed the answer.

    The first of them are read both ways, which shows how large the rounding is for this model, and whether it pays.
    """

    def __init__(self, model: EncoderModel) -> None:
        self.model, self.pays = model, model.has_int8
        self._error: float | None = None

    def _in_doubt(self, scores: Tensor) -> Tensor:
        assert self._error is not None
        return ~(self.model.head.clearances(scores) > SAFETY * self._error)

    def scores_of(self, texts: Sequence[str]) -> Tensor:
        """A text that repeats is read once, so it cannot fill the sample either."""
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        return self._of_distinct(list(places))[[places[text] for text in texts]]

    def _of_distinct(self, texts: Sequence[str]) -> Tensor:
        model = self.model
        if not self.pays or len(texts) < SAMPLE:
            return model.scores_of(texts)
        if self._error is None:
            sample = model.scores_of(texts[:SAMPLE])
            self._error = float((model.scores_in_int8(texts[:SAMPLE]) - sample).abs().max())
            self.pays = bool(self._in_doubt(sample).sum() <= MOST_READ_TWICE * SAMPLE)
            return torch.cat([sample, self._of_distinct(texts[SAMPLE:])])
        scores = model.scores_in_int8(texts)
        in_doubt = self._in_doubt(scores).nonzero()[:, 0]
        scores[in_doubt] = model.scores_of([texts[at] for at in in_doubt.tolist()])
        return scores


class EncoderEngine:
    def __init__(self, model: EncoderModel, calibration: Calibration | None) -> None:
        self.model, self.calibration, self.notices = model, calibration, model.notices
        self._waiting: deque[EncoderJob] = deque()
        self._screening = Screening(model)
        keep_freed_memory()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def add(self, job: Job) -> None:
        assert isinstance(job, EncoderJob)
        if not job.finish:
            self._waiting.append(job)

    def step(self) -> None:
        sizes = np.cumsum([len(job.message) for job in islice(self._waiting, MOST_TEXTS)])
        jobs = list(islice(self._waiting, max(1, int((sizes <= MOST_CHARACTERS).sum()))))
        scores = self._screening.scores_of([job.message for job in jobs])
        rows = zip(jobs, self.model.head.decide(scores), scores.isfinite().all(1).tolist(), strict=True)
        for job, decision, is_finite in rows:
            self._waiting.popleft()
            if is_finite:
                job.decision = calibrated(decision, job.message, self.calibration)
                job.finish = job.finish or "stop"
            else:
                job.fail("the model's scores are not finite; try --precision fp32")
            if job.on_update:
                job.on_update(job)

    def abandon(self) -> list[Job]:
        jobs, self._waiting = self._waiting, deque()
        return [job for job in jobs if not job.finish]

    def in_order(self, jobs: Iterable[Job]) -> Iterator[Job]:
        upcoming = iter(jobs)
        try:
            while drawn := list(islice(upcoming, MOST_TEXTS)):
                for job in drawn:
                    self.add(job)
                for job in drawn:
                    while not job.finish:
                        self.step()
                    yield job
        finally:
            self.abandon()
