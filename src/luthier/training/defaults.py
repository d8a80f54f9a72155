"""Settings that follow from the model, the data and the hardware. docs/training.md lists the rules."""

import math

import torch

from luthier.errors import InputError
from luthier.kernels.hardware import fastest_products
from luthier.model.blueprint import Blueprint
from luthier.recipe.schema import Data, Recipe, Runtime

MAX_LENGTH, TEXT_LENGTH = 4096, 1024
BATCH_SIZE, FEWEST_STEPS_PER_EPOCH = 16, 16
WANTED_STEPS, MOST_EPOCHS = 150, 5


def with_lengths(data: Data, blueprint: Blueprint, notices: list[str]) -> Data:
    context = blueprint.context
    if context and data.max_length and data.max_length > context:
        if not blueprint.ropes:
            raise InputError(f"--max-length {data.max_length}: the model has only {context:,} positions. Lower it.")
        if not any(rope.get("factor") for rope in blueprint.ropes):
            notices.append(f"--max-length is beyond the {context:,} positions that the model was trained for.")
    max_length = data.max_length or min(context or MAX_LENGTH, MAX_LENGTH)
    return data.replace(
        max_length=max_length, text_length=min(data.text_length or data.max_length or TEXT_LENGTH, max_length)
    )


def with_schedule(
    recipe: Recipe, blueprint: Blueprint, per_epoch: int | None, notices: list[str]
) -> tuple[Recipe, int]:
    """The recipe with batch size, length of training and learning rate filled in, and its number of steps."""
    training, optimizer = recipe.training, recipe.optimizer
    batch_size = training.batch_size or min(BATCH_SIZE, max(2, (per_epoch or 10**6) // FEWEST_STEPS_PER_EPOCH))
    steps, epochs = training.steps, None
    if steps is None:
        assert per_epoch is not None, "a stream is counted unless steps are given"
        steps_per_epoch = math.ceil(per_epoch / batch_size)
        epochs = training.epochs or min(MOST_EPOCHS, math.ceil(WANTED_STEPS / steps_per_epoch))
        steps = max(1, math.ceil(round(epochs * steps_per_epoch, 6)))
    elif training.epochs is not None:
        notices.append(f"Both steps and epochs are set. The run takes {steps:,} steps.")
    lr = optimizer.lr
    if lr is None:
        lr = float(f"{min(1e-3, max(1e-4, 0.6 / blueprint.width)) / (10 if recipe.method == 'full' else 1):.2g}")
    if optimizer.schedule == "constant" and optimizer.warmup:
        notices.append("The constant schedule has no warm-up. For one, use constant_with_warmup.")
    resolved = recipe.replace(
        training=training.replace(batch_size=batch_size, epochs=epochs),
        optimizer=optimizer.replace(lr=lr),
        lora=recipe.lora.replace(alpha=recipe.lora.alpha or 2.0 * recipe.lora.rank),
    )
    return resolved, steps


def in_steps(interval: float, total: int) -> int:
    """An interval below 1 is a fraction of the run."""
    return int(interval) if interval >= 1 else math.ceil(round(interval * total, 6))


def with_precision(runtime: Runtime, blueprint: Blueprint, device: torch.device, notices: list[str]) -> Runtime:
    if runtime.precision != "auto" and (runtime.matmul != "auto" or runtime.precision != "fp32"):
        return runtime.replace(matmul="default" if runtime.matmul == "auto" or device.type != "cpu" else runtime.matmul)
    precision, matmul = fastest_products(device, blueprint.width)
    precision = precision if runtime.precision == "auto" else runtime.precision
    matmul = matmul if runtime.matmul == "auto" else runtime.matmul
    return runtime.replace(
        precision=precision, matmul=matmul if precision == "fp32" and device.type == "cpu" else "default"
    )
