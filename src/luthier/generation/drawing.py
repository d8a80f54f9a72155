"""From a pass's logits to what each job takes of them: its next token, and the log-probabilities that it asked for."""

from collections.abc import Sequence
from itertools import accumulate, chain, islice

import numpy as np
import torch
from torch import Tensor

from luthier.generation.constraints import ConstraintError
from luthier.generation.jobs import Job, SampledJob, SampledToken, Scored
from luthier.kernels.batch import to_device
from luthier.kernels.chunked_head import log_softmax

DRAWS_TOGETHER_ON = ("cuda", "mps")
"""There, each value that is read back makes the host wait. A CPU is better off not sorting whole vocabularies."""
LIKELIEST_SORTED_FIRST = 256
"""They mostly hold the nucleus, and sorting a whole vocabulary takes longer than a small model's token."""


def _as_the_jobs_see(jobs: Sequence[SampledJob], log_probs: Tensor) -> Tensor:
    """With their biases and penalties, and without the tokens that their constraints rule out."""
    size, device = log_probs.shape[1], log_probs.device
    changes = {row * size + token: x for row, job in enumerate(jobs) for token, x in job.score_changes().items()}
    if changes:
        places, amounts = np.array(list(changes), np.int64), np.array(list(changes.values()), np.float32)
        log_probs = log_probs.flatten().index_add(0, to_device(places, device), to_device(amounts, device))
        log_probs = log_probs.view(-1, size)
    if not any(job.constraint for job in jobs):
        return log_probs
    ruled_out = np.zeros((len(jobs), size), bool)
    for row, job in enumerate(jobs):
        try:
            if job.constraint:
                ruled_out[row] = ~job.constraint.allowed(size)
        except ConstraintError as error:
            job.give_up_on(error)
    return log_probs.masked_fill(to_device(ruled_out, device), -torch.inf)


def _nucleus(probs: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The probabilities and ids of the fewest tokens that together reach `top_p`."""
    top, tokens = probs.topk(min(LIKELIEST_SORTED_FIRST, len(probs)))
    if top.sum() < top_p:
        top, tokens = probs.sort(descending=True)
    count = int((top.cumsum(0) < top_p).sum()) + 1
    return top[:count], tokens[:count]


def _drawn_alone(job: SampledJob, log_probs: Tensor, likeliest: int) -> int:
    sampling, constraint = job.sampling, job.constraint
    is_greedy = not (sampling.temperature or sampling.changes_scores)
    if (is_greedy and constraint and constraint.allows(likeliest)) or not log_probs[likeliest] <= 0:
        return likeliest
    (scores,) = _as_the_jobs_see([job], log_probs[None])
    if not sampling.temperature:
        return int(scores.argmax())
    probs, tokens = ((scores - scores.max()) / max(sampling.temperature, 1e-30)).softmax(-1), None
    if 0 < sampling.top_k < len(probs):
        probs = probs * (probs >= probs.topk(sampling.top_k).values[-1])
        probs /= probs.sum()
    if sampling.top_p < 1:
        probs, tokens = _nucleus(probs, sampling.top_p)
    if sampling.min_p:
        probs = probs * (probs >= sampling.min_p * probs.max())
    totals = probs.double().cumsum(0)
    index = min(int(torch.searchsorted(totals, totals[-1] * job.random.random(), right=True)), len(totals) - 1)
    return index if tokens is None else int(tokens[index])


def _drawn_together(jobs: Sequence[SampledJob], log_probs: Tensor) -> Tensor:
    """A token for each job, as it would draw one alone, without reading anything back."""
    scores = _as_the_jobs_see(jobs, log_probs)
    if not any(job.sampling.temperature for job in jobs):
        return scores.argmax(-1)
    settings = []
    for job in jobs:
        own = job.sampling
        reach = own.top_p if own.top_p < 1 else 2  # A sum can round to more than 1.
        chance = job.random.random() if own.temperature else 0
        settings.append((max(own.temperature, 1e-30), reach, own.min_p, own.top_k, chance))
    temperature, top_p, min_p, top_k, chances = to_device(np.array(settings, np.float32), scores.device).T[..., None]
    scores, tokens = scores.sort(descending=True, stable=True)
    probs = ((scores - scores[:, :1]) / temperature).softmax(-1)
    probs *= probs >= probs.gather(1, (top_k.long().clamp_max(probs.shape[1]) - 1) % probs.shape[1])
    probs /= probs.sum(-1, keepdim=True)
    is_kept = (probs.cumsum(-1) - probs < top_p.clamp_min(1e-30)) & (probs >= min_p * probs[:, :1])
    totals = (probs * is_kept).cumsum(-1)
    return tokens.gather(1, (totals < totals[:, -1:] * chances).sum(-1, keepdim=True))[:, 0]


def _draw(places: dict[int, Job], log_probs: Tensor, tokens: Tensor) -> None:
    """Replace the likeliest token of each job that may not take it."""
    choosing = {
        at: job
        for at, job in places.items()
        if isinstance(job, SampledJob) and (job.constraint or job.sampling.temperature or job.sampling.changes_scores)
    }
    if choosing and log_probs.device.type in DRAWS_TOGETHER_ON:
        rows = to_device(np.array(list(choosing), np.int64), log_probs.device)
        tokens[rows] = _drawn_together(list(choosing.values()), log_probs[rows])
        return
    for at, job in choosing.items():
        tokens[at] = _drawn_alone(job, log_probs[at], int(tokens[at]))


def _read_back(places: dict[int, Job], log_probs: Tensor, tokens: Tensor) -> list[Scored]:
    """Every position's, in one transfer. Floats hold a token's id exactly, up to 16 million."""
    count, size = log_probs.shape
    asked: list[Sequence[int]] = [()] * count
    alternatives = [0] * count
    for at, job in places.items():
        asked[at : at + job.wanted] = job.asked_tokens()
        alternatives[at : at + job.wanted] = [min(job.sampling.alternatives, size)] * job.wanted
    most = max(alternatives)
    columns = [tokens[:, None].float(), log_probs.gather(1, tokens[:, None])]
    if most:
        top = log_probs.topk(most)
        columns += [top.indices.float(), top.values]
    flat = np.fromiter(chain.from_iterable(asked), np.int64) + size * np.repeat(np.arange(count), list(map(len, asked)))
    parts = torch.cat(columns, 1).flatten(), log_probs.flatten()[to_device(flat, log_probs.device)]
    numbers = iter(torch.cat(parts).tolist())
    chosen = []
    for wanted in alternatives:
        token, log_prob, *others = islice(numbers, 2 + 2 * most)
        chosen.append(
            SampledToken(int(token), log_prob, list(zip(map(int, others[:wanted]), others[most:], strict=False)))
        )
    return [Scored(each, list(islice(numbers, len(own)))) for each, own in zip(chosen, asked, strict=True)]


def hand_out(jobs: Sequence[Job], logits: Tensor, *, is_native: bool = False) -> None:
    """Give each job its positions' scores. One whose scores are not finite fails, and costs no other."""
    log_probs, tokens = log_softmax(logits, is_native=is_native)
    firsts = accumulate((job.wanted for job in jobs), initial=0)
    places = {at: job for at, job in zip(firsts, jobs, strict=False) if not job.finish}
    _draw(places, log_probs, tokens)
    scored = _read_back(places, log_probs, tokens)
    for at, job in places.items():
        own, length = scored[at : at + job.wanted], len(job.drawn)
        if not all(each.chosen.log_prob <= 0 for each in own):
            job.fail("the model's scores are not finite; try --precision fp32")
        elif not job.finish:
            job.take(own)
        if job.on_update and (job.finish or len(job.drawn) > length):
            job.on_update(job)
