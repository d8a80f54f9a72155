"""The gradient of one step. How it is cut into packs and spread over ranks changes only speed and memory."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from luthier.data.example import Example
from luthier.errors import RunError
from luthier.model.memory import is_out_of_memory
from luthier.model.root import Model, Share
from luthier.objectives.objective import Objective


def _run_packs(model: Model, objective: Objective, share: Share, scale: float) -> tuple[Tensor, int]:
    sums = torch.zeros(len(objective.terms), device=model.device)
    packs = model.packs(share.examples)
    model.zero_grad()
    for pack in packs:
        batch = model.batch(pack)
        loss, terms = model(batch, objective.scorer(batch, share.examples), scale)
        loss.backward()
        sums += (torch.stack([terms[name] for name in objective.terms]) * batch.weights).sum(1)
    model.keep_up(share, backward=True)
    return sums, sum(pack.tokens.size for pack in packs)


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
    examples: Sequence[Example],
    loss_scale: float = 1.0,
    notify: Callable[[str], None] = print,
) -> dict[str, float]:
    """Leaves the gradient of the mean loss per trained token, times `loss_scale`, in the parameters of every rank."""
    total_weight = sum(float(example.weights.sum(dtype=float)) for example in examples)
    own, world = model.own_share(examples), model.world
    scale = loss_scale / total_weight * (world.size if model.sharded else 1)  # FSDP averages over ranks.
    while True:
        try:
            sums, computed = _run_packs(model, objective, own, scale)
            break
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Only here, outside the handler, has the traceback let go of the activations.
        gc.collect()
        torch.cuda.empty_cache()
        notify(_use_less_memory(model, own.examples))
    if world.size > 1 and not model.sharded:
        world.sum_gradients(list(model.trainable().values()))
    *means, computed = world.sum(torch.cat([sums / total_weight, sums.new_full([1], computed)])).tolist()
    return dict(zip(objective.terms, means, strict=True)) | {
        "examples": len(examples),
        "tokens": sum(map(len, examples)),
        "trained_tokens": sum(len(example.trained) for example in examples),
        "computed_tokens": int(computed),
    }
