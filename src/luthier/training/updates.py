"""Turning accumulated gradients into a change of weights."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from luthier.model.root import Model
from luthier.recipe.schema import Optimizer
from luthier.training.defaults import in_steps

FIRST_LOSS_SCALE, STEPS_BEFORE_GROWTH = 2.0**14, 500


def learning_rates(settings: Optimizer, steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1, as the Transformers schedule of that name gives it."""
    warmup = steps // 20 if settings.warmup is None else in_steps(settings.warmup, steps)
    peak = settings.lr or 0.0
    carrier = torch.optim.SGD([torch.zeros(1)], lr=peak)
    factor = get_scheduler(settings.schedule, carrier, warmup, steps).lr_lambdas[0]
    return lambda step: peak * factor(step - 1)


class Updater:
    def __init__(self, model: Model, settings: Optimizer) -> None:
        self.settings, self.parameters = settings, model.trainable()
        groups = [
            {
                "params": [each for each in self.parameters.values() if (each.ndim > 1) == decays],
                "weight_decay": settings.weight_decay * decays,
            }
            for decays in (True, False)
        ]
        self.optimizer = torch.optim.AdamW(
            [group for group in groups if group["params"]], betas=settings.betas, eps=settings.eps, fused=True
        )
        self.scales_loss = model.compute_dtype == torch.float16
        self.loss_scale = FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.steps_at_scale = 0

    def gradient_norm(self) -> float:
        grads = [each.grad for each in self.parameters.values() if each.grad is not None]
        return float(torch.nn.utils.get_total_norm(grads)) / self.loss_scale

    def lower_loss_scale(self) -> bool:
        """Whether a step that overflowed fp16 is worth repeating."""
        if not self.scales_loss or self.loss_scale <= 2**-8:
            return False
        self.loss_scale, self.steps_at_scale = self.loss_scale / 4, 0
        return True

    def update(self, lr: float, norm: float) -> None:
        assert math.isfinite(norm)
        limit = self.settings.max_grad_norm
        factor = (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / self.loss_scale
        if factor != 1:
            torch._foreach_mul_([each.grad for each in self.parameters.values() if each.grad is not None], factor)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.steps_at_scale += 1
        if self.scales_loss and self.steps_at_scale >= STEPS_BEFORE_GROWTH:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
