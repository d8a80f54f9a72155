"""The gradient of one step. How it is cut into packs changes only speed and memory."""

from collections.abc import Sequence

import torch

from luthier.data.example import Example
from luthier.model.root import Model
from luthier.objectives.objective import Objective


def accumulate_gradients(
    model: Model, objective: Objective, examples: Sequence[Example], loss_scale: float = 1.0
) -> dict[str, float]:
    """Leaves the gradient of the mean loss per trained token, times `loss_scale`, in the parameters."""
    total_weight = sum(float(example.weights.sum(dtype=float)) for example in examples)
    sums = torch.zeros(len(objective.terms), device=model.device)
    packs = model.packs(examples)
    model.zero_grad()
    for pack in packs:
        batch = model.batch(pack)
        loss, terms = model(batch, objective.scorer(batch, examples), loss_scale / total_weight)
        loss.backward()
        sums += torch.stack([terms[name] for name in objective.terms]) @ batch.weights
    return dict(zip(objective.terms, (sums / total_weight).tolist(), strict=True)) | {
        "examples": len(examples),
        "tokens": sum(map(len, examples)),
        "trained_tokens": sum(len(example.trained) for example in examples),
        "computed_tokens": sum(pack.tokens.size for pack in packs),
    }
