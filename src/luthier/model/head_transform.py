"""Measuring what a model does to its logits after the output layer. Config names for this mislead."""

import torch
from torch import Tensor, nn

from luthier.kernels.batch import Chunk
from luthier.kernels.chunked_head import Head, Terms
from luthier.kernels.table import FastPaths
from luthier.model.root import Model
from luthier.sequences.example import Example
from luthier.sequences.packs import padded_packs


def measure_head(model: Model, example: Example) -> tuple[float, float | None] | None:
    """The scale and the soft cap, or `None` if the transform is something else."""
    layer = model.transformer.get_output_embeddings()
    if layer is None:
        return None
    ramp = torch.tensor([2.0**-10, 2.0**24, -40, -3, 1, 7, 25, 90], device=model.device)
    ramps: list[Tensor] = []

    def replace_logits(_: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        ramps.append(ramp.repeat(logits.shape[-1] // len(ramp) + 1)[: logits.shape[-1]])
        return ramps[0].to(logits.device).expand(logits.shape).clone()

    def keep_logits(logits: Tensor, chunk: Chunk, scale: float | None) -> tuple[Terms, None]:
        return {"logits": logits[:1].float()}, None

    with torch.no_grad(), model.using(FastPaths()), layer.register_forward_hook(replace_logits):
        result = model(model.batch(padded_packs([example], 1000)[0]), keep_logits)[1]["logits"][0]
    if len(ramps) != 1 or result.shape != ramps[0].shape or len(result) < len(ramp):
        return None
    scale, top = float(f"{result[0] / ramp[0]:.7g}"), float(result[1])
    cap = top if top < 0.5 * scale * float(ramp[1]) else None
    scale = 1.0 if abs(scale - 1) < 1e-5 else scale
    fits = torch.allclose(Head(nn.Identity(), scale, cap)(ramps[0][None])[0], result, rtol=1e-4)
    return (scale, cap) if fits else None
