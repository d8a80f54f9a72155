"""Divergences between a teacher and a student, each with its gradient in the student's logits."""

import math

import torch
from torch import Tensor

TINY = 1e-30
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


def top_and_rest(logits: Tensor, temperature: float, count: int) -> tuple[Tensor, Tensor]:
    """The likeliest tokens, and their log-probabilities followed by that of all the others together."""
    log_probabilities = (logits.float() / temperature).log_softmax(-1)
    top, tokens = log_probabilities.topk(count)
    rest = log_probabilities.exp_().scatter_(-1, tokens, 0).sum(-1, keepdim=True)
    return tokens, torch.cat([top, rest.clamp_min(TINY).log()], -1)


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
