"""Proving the engine against the plain model, before it answers with it."""

from collections import deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from luthier.errors import first_line
from luthier.generation.jobs import Job, Sampling
from luthier.generation.plain import plain_logits
from luthier.generation.running import RunningBatch
from luthier.hardware.memory import is_out_of_memory
from luthier.kernels.table import FastPaths
from luthier.model.probe import difference, probe_tokens, tolerances, verdict_key
from luthier.model.root import Model
from luthier.storage import code_digest, remembered

_objections: WeakKeyDictionary[Model, str | None] = WeakKeyDictionary()


class _Dictation(Job):
    """Follows given tokens, and keeps the scores."""

    def __init__(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        super().__init__(prompt, Sampling(len(answer) + 1), str)
        self.left, self.scores = list(answer), list[Tensor]()

    def take(self, log_probs: Tensor, likeliest: Sequence[int]) -> None:
        self.scores.append(log_probs[0].cpu())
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
    jobs = [_Dictation(words[:14] + words[14 + n : 16 + 2 * n], words[n : 1 + 2 * n]) for n in range(4)]
    jobs.append(_Dictation(words[:10:-1], words[:2]))
    batch.most_rows, waiting = 3, deque[Job](jobs)
    try:
        while waiting or batch.rows:
            batch.step(waiting)
    except Exception as error:  # An unknown architecture may fail in any way.
        if is_out_of_memory(error):
            raise
        return first_line(error)
    with model.using(FastPaths()):
        plain = torch.cat([plain_logits(model, job.context)[len(job.prompt) - 1 :].float().cpu() for job in jobs])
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
    return _objections[model]
