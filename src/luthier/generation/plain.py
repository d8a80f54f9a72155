"""Answering through Transformers' `generate`, for models and lengths that the engine has not proved itself on."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from luthier.generation.jobs import Job, hand_out
from luthier.generation.sampling import SampledJob
from luthier.model.root import Model

CACHED_TOKENS = {"cpu": 8192, "mps": 8192, "cuda": 32768}


def plain_logits(model: Model, tokens: Sequence[int]) -> Tensor:
    inputs = torch.tensor([list(tokens)], device=model.device)
    logits: Tensor = model.transformer(input_ids=inputs, use_cache=False).logits[0]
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
    settings = GenerationConfig(max_new_tokens=jobs[0].most_new_tokens, pad_token_id=0, use_cache=True, do_sample=False)
    # The model's own settings, such as a repetition penalty, would otherwise fill in what is left unset.
    own_settings, network.generation_config = network.generation_config, settings
    try:
        network.generate(
            input_ids=tokens.to(device),
            attention_mask=mask.to(device),
            generation_config=settings,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([are_finished]),
        )
    finally:
        network.generation_config = own_settings


def _next_batch(model: Model, waiting: deque[Job]) -> list[Job]:
    """The first job, with others that can run beside it. Where RoPE depends on the longest row, none can."""
    batch, room = [waiting.popleft()], 0 if model.blueprint.rope_changes_above else CACHED_TOKENS[model.device.type]
    new_tokens = batch[0].most_new_tokens
    for job in sorted(waiting, key=lambda each: abs(len(each.prompt) - len(batch[0].prompt))):
        width = max(len(each.prompt) for each in (*batch, job)) + new_tokens
        if isinstance(job, SampledJob) and job.most_new_tokens == new_tokens and (len(batch) + 1) * width <= room:
            batch.append(job)
            waiting.remove(job)
    return batch


def answer_plainly(model: Model, waiting: deque[Job]) -> None:
    """Finish the first waiting job, and some others with it."""
    with model.using(model.paths._replace(tree=False)):
        if isinstance(job := waiting[0], SampledJob):
            batch = _next_batch(model, waiting)
            try:
                _generate(model, batch)
            finally:  # After an error, the engine must still know of them.
                waiting.extendleft(each for each in batch if not each.finish)
            return
        while not job.finish:
            hand_out([job], plain_logits(model, job.context)[-job.wanted :])
        waiting.popleft()
