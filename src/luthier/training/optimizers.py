"""The optimizers and their schedule. Their state is kept as plain tensors and numbers, so that it needs no pickle."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import get_scheduler

from luthier.errors import InputError, first_line
from luthier.kernels.cpu.optimizer import NativeAdamW, total_norm
from luthier.model.encoder import EncoderModel
from luthier.model.root import Model
from luthier.model.sharding import laid_out_like, local_part
from luthier.recipe.resolved import ResolvedRecipe
from luthier.recipe.schema import Optimizer
from luthier.weights.loading import decoder_blocks
from luthier.weights.quantization import require_offline
from luthier.weights.tensor_files import TensorFiles

HEAD_LR_FACTOR = 10


def build_optimizer(model: Model | EncoderModel, settings: Optimizer) -> Any:
    parameters, name = list(model.trainable().values()), settings.name
    blocks = decoder_blocks(model.transformer) if "galore" in name and isinstance(model, Model) else []
    projected = {each for block in blocks for each in block.parameters() if each.ndim == 2}
    galore = dict(settings.galore) | {"update_proj_gap": settings.galore.update_gap, "proj_type": "std"}
    faster = {each for key, each in model.trainable().items() if ".lora_B." in key or ".lora_embedding_B." in key}
    factor = settings.lora_plus or 1
    if isinstance(model, EncoderModel):
        faster, factor = set(model.head.parameters()), HEAD_LR_FACTOR
    matrices, decay = [each for each in parameters if each.ndim > 1], {"weight_decay": settings.weight_decay}
    groups: list[dict[str, Any]] = [
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
        {"params": [each for each in matrices if each not in projected and each not in faster], **decay},
        {"params": [each for each in matrices if each in faster], **decay, "lr_factor": factor},
        {"params": [each for each in matrices if each in projected], **decay, **galore},
    ]
    groups = [group for group in groups if group["params"]]
    adam: dict[str, Any] = {"lr": settings.lr, "betas": settings.betas, "eps": settings.eps}
    if name == "adamw":
        return torch.optim.AdamW(groups, **adam, fused=True)
    if name == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=settings.lr, scale_parameter=False, relative_step=False)
    if "galore" in name:
        import galore_torch

        if name == "galore":
            optimizer = galore_torch.GaLoreAdamW(groups, **adam, no_deprecation_warning=True)
        else:
            optimizer = galore_torch.GaLoreAdamW8bit(groups, **adam)
        optimizer.register_step_post_hook(_lay_projections_out_as_stored)
        return optimizer
    require_offline("bitsandbytes", "An 8-bit optimizer", "quantization")
    from bitsandbytes import optim

    return (optim.AdamW8bit if name == "adamw_8bit" else optim.PagedAdamW8bit)(groups, **adam)


def _is_projector(value: Any) -> bool:
    return hasattr(value, "ortho_matrix")


def _lay_projections_out_as_stored(optimizer: Any, *_: Any) -> None:
    """Make GaLore's projections contiguous. As views they may round otherwise than a restored copy."""
    for projector in (value for state in optimizer.state.values() for value in state.values() if _is_projector(value)):
        projector.ortho_matrix = projector.ortho_matrix.contiguous()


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
    def __init__(self, model: Model | EncoderModel, settings: Optimizer) -> None:
        self.model, self.settings, self.parameters = model, settings, model.trainable()
        self.optimizer = build_optimizer(model, settings)
        self._native = NativeAdamW(self.optimizer) if model.paths.native and settings.name == "adamw" else None
        self.scales_loss = model.compute_dtype == torch.float16
        self.loss_scale = FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.steps_at_scale = 0

    def _grads(self) -> list[Tensor]:
        return [local_part(each.grad) for each in self.parameters.values() if each.grad is not None]

    def _norm(self, tensors: list[Tensor]) -> float:
        if self.model.paths.native:
            return total_norm(tensors)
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
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_factor", 1)
        if not (self._native and self._native.step(factor)):
            if factor != 1:
                torch._foreach_mul_(self._grads(), factor)
            self.optimizer.step()
        self.model.drop_gradients()
        self.steps_at_scale += 1
        if self.scales_loss and self.steps_at_scale >= STEPS_BEFORE_GROWTH:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0

    def _states(self) -> dict[str, dict[str, Any]]:
        state = self.optimizer.state
        return {name: state[parameter] for name, parameter in self.parameters.items() if parameter in state}

    def describe_state(self) -> dict[str, dict[str, Any]]:
        """The optimizer's state as JSON: numbers as they are, and a marker for each tensor."""

        def described(value: Any) -> Any:
            if _is_projector(value):
                return {"stored": "projector"}
            return {"stored": "tensor"} if isinstance(value, Tensor) else value

        return {name: {key: described(each) for key, each in state.items()} for name, state in self._states().items()}

    def state_tensors(self, rank: int) -> Iterator[tuple[str, Tensor]]:
        """What that rank stores: its own rows of each sharded tensor, and on the first rank all other tensors."""
        for name, state in self._states().items():
            for key, value in state.items():
                value = value.ortho_matrix if _is_projector(value) else value
                if isinstance(value, Tensor) and ((is_part := local_part(value) is not value) or not rank):
                    stored_as = f"{name}/{key}@{rank}" if is_part else f"{name}/{key}"
                    yield stored_as, local_part(value).detach().to("cpu", copy=True)

    def restore(self, description: dict[str, dict[str, Any]], tensors: TensorFiles) -> None:
        for name, entries in description.items():
            for key, value in entries.items():
                stored = value["stored"] if isinstance(value, dict) else None
                if stored:
                    value = laid_out_like(self.parameters[name], tensors[f"{name}/{key}"])
                if stored == "projector":
                    from galore_torch.galore_projector import GaLoreProjector

                    matrix, galore = value, self.settings.galore
                    value = GaLoreProjector(galore.rank, update_proj_gap=galore.update_gap, scale=galore.scale)
                    value.ortho_matrix = matrix
                self.optimizer.state[self.parameters[name]][key] = value
