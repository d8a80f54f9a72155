"""Turning accumulated gradients into a change of weights."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import get_scheduler

from luthier.errors import InputError, first_line
from luthier.model.root import Model
from luthier.model.sharding import local_part
from luthier.recipe.resolved import ResolvedRecipe
from luthier.recipe.schema import Optimizer
from luthier.training.optimizers import build_optimizer

FIRST_LOSS_SCALE, LOWEST_LOSS_SCALE, STEPS_BEFORE_GROWTH = 2.0**14, 2.0**-8, 500
WITHOUT_OPTIONS = ("constant", "constant_with_warmup", "linear")


def learning_rates(recipe: ResolvedRecipe) -> Callable[[int], float]:
    """The rate of each step, counted from 1, as the Transformers schedule of that name gives it."""
    settings, peak, steps, warmup = recipe.optimizer, recipe.optimizer.lr, recipe.schedule.steps, recipe.schedule.warmup
    options = {key: value for key, value in settings.schedule_options.items() if value is not None}
    if not peak:
        return lambda step: 0.0
    try:
        if options and settings.schedule in WITHOUT_OPTIONS:
            raise ValueError("it takes no options")
        carrier = torch.optim.SGD([torch.zeros(1)], lr=peak)
        factor = get_scheduler(settings.schedule, carrier, warmup, steps, options).lr_lambdas[0]
        factor(steps - 1)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        cause = f"{first_line(error)}."
        fix = "Check optimizer.schedule_options."
        raise InputError(f"optimizer.schedule {settings.schedule}", cause, fix, key="optimizer.schedule") from None
    return lambda step: peak * factor(step - 1)


class Updater:
    def __init__(self, model: Model, settings: Optimizer) -> None:
        self.model, self.settings, self.parameters = model, settings, model.trainable()
        self.optimizer = build_optimizer(model, settings)
        self.scales_loss = model.compute_dtype == torch.float16
        self.loss_scale = FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.steps_at_scale = 0

    def _grads(self) -> list[Tensor]:
        return [local_part(each.grad) for each in self.parameters.values() if each.grad is not None]

    def _norm(self, tensors: list[Tensor]) -> float:
        square = torch.nn.utils.get_total_norm(tensors).to(self.model.device).square()
        return float(self.model.world.sum(square) if self.model.sharded else square) ** 0.5

    def gradient_norm(self) -> float:
        return self._norm(self._grads()) / self.loss_scale

    def weights_are_finite(self) -> bool:
        return self._norm([local_part(each.detach()) for each in self.parameters.values()]) < float("inf")

    def lower_loss_scale(self) -> bool:
        """Whether a step that overflowed fp16 is worth repeating."""
        if not self.scales_loss or self.loss_scale <= LOWEST_LOSS_SCALE:
            return False
        self.loss_scale, self.steps_at_scale = self.loss_scale / 4, 0
        return True

    def update(self, lr: float, norm: float) -> None:
        limit = self.settings.max_grad_norm
        factor = (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / self.loss_scale
        if factor != 1:
            torch._foreach_mul_(self._grads(), factor)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_factor", 1)
        self.optimizer.step()
        self.model.drop_gradients()
        self.steps_at_scale += 1
        if self.scales_loss and self.steps_at_scale >= STEPS_BEFORE_GROWTH:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
