"""The gradient of one step. How it is cut into packs and spread over ranks changes only speed and memory."""

import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from luthier.data.example import Example
from luthier.errors import RunError
from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer
from luthier.model.memory import is_out_of_memory
from luthier.model.root import Model, Share
from luthier.objectives.objective import Objective


class Work(NamedTuple):
    """A step, with this rank's packs on the device."""

    examples: Sequence[Example]
    share: Share
    batches: list[Batch]
    pack_tokens: int


def prepare(model: Model, examples: Sequence[Example]) -> Work:
    pack_tokens, share = model.pack_tokens, model.own_share(examples)
    return Work(examples, share, [model.batch(pack) for pack in model.packs(share.examples)], pack_tokens)


def _run_pack(model: Model, objective: Objective, batch: Batch, scorer: Scorer, scale: float) -> Tensor:
    """The graph ends with this call. Its nodes lie all over the heap, and would cut up the next pack's room."""
    loss, terms = model(batch, scorer, scale)
    loss.backward()
    return (torch.stack([terms[name] for name in objective.terms]) * batch.weights).sum(1)


def run_packs(model: Model, objective: Objective, work: Work, scale: float) -> Tensor:
    """Nothing here reads a value back, so the host runs ahead of a GPU until the step's end."""
    sums = torch.zeros(len(objective.terms), device=model.device)
    model.zero_grad()
    for batch, scorer in zip(work.batches, objective.scorers(work.batches, work.share.examples), strict=True):
        sums += _run_pack(model, objective, batch, scorer, scale)
    model.keep_up(work.share, backward=True)
    return sums


def _use_less_memory(model: Model, examples: Sequence[Example]) -> str:
    longest = max(len(example.inputs) for example in examples)
    largest = max(pack.tokens.size for pack in model.packs(examples))
    if not model.sharded:  # Sharded ranks run in lockstep, so one cannot start again alone.
        if largest > longest:
            model.pack_tokens = largest // 2
            return f"Out of memory, so the step is repeated in packs of up to {model.pack_tokens:,} tokens."
        if not model.recomputes and model.recompute_activations():
            return "Out of memory, so the step is repeated with activation checkpointing."
    raise RunError(
        f"Out of memory on a pack of {largest:,} tokens. Resume with more memory free or, if sharded, with a lower "
        "runtime.pack_tokens; or train again with a lower --max-length, --method qlora or a smaller --model."
    )


def accumulate_gradients(
    model: Model,
    objective: Objective,
    work: Work,
    loss_scale: float = 1.0,
    notify: Callable[[str], None] = print,
) -> dict[str, float]:
    """Leaves the gradient of the mean loss per trained token, times `loss_scale`, in the parameters of every rank."""
    examples, world = work.examples, model.world
    total_weight = sum(float(example.weights.sum(dtype=float)) for example in examples)
    scale = loss_scale / total_weight * (world.size if model.sharded else 1)  # FSDP averages over ranks.
    while True:
        try:
            work = work if work.pack_tokens == model.pack_tokens else prepare(model, examples)
            sums = run_packs(model, objective, work, scale)
            break
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Only here, outside the handler, has the traceback let go of the activations.
        gc.collect()
        torch.cuda.empty_cache()
        notify(_use_less_memory(model, work.share.examples))
    if world.size > 1 and not model.sharded:
        world.sum_gradients(list(model.trainable().values()))
    computed = sum(batch.tokens.numel() for batch in work.batches)
    *means, computed = world.sum(torch.cat([sums / total_weight, sums.new_full([1], computed)])).tolist()
    return dict(zip(objective.terms, means, strict=True)) | {
        "examples": len(examples),
        "tokens": sum(map(len, examples)),
        "trained_tokens": sum(len(example.trained) for example in examples),
        "computed_tokens": int(computed),
    }
