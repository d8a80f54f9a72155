"""Settings that follow from the model and the data. docs/training.md lists the rules."""

import math

from luthier.model.blueprint import Blueprint
from luthier.recipe.schema import Recipe

BATCH_SIZE, LARGE_BATCH_SIZE, MANY_EXAMPLES = 8, 16, 10_000
"""A short run learns more from more, smaller steps. A long one has steps enough, and shares more in larger ones."""
FEWEST_STEPS_PER_EPOCH = 16
WANTED_STEPS, MOST_EPOCHS = 150, 5


def _batch_size(per_epoch: int | None) -> int:
    if per_epoch is None or per_epoch >= MANY_EXAMPLES:
        return LARGE_BATCH_SIZE
    return min(BATCH_SIZE, max(2, per_epoch // FEWEST_STEPS_PER_EPOCH))


def with_schedule(
    recipe: Recipe, blueprint: Blueprint, per_epoch: int | None, notices: list[str]
) -> tuple[Recipe, int]:
    """The recipe with batch size, length of training and learning rate filled in, and its number of steps."""
    training, optimizer = recipe.training, recipe.optimizer
    batch_size = training.batch_size or _batch_size(per_epoch)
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
    resolved = recipe.replace(
        training=training.replace(batch_size=batch_size, epochs=epochs),
        optimizer=optimizer.replace(lr=lr),
        lora=recipe.lora.replace(alpha=recipe.lora.alpha or 2.0 * recipe.lora.rank),
    )
    return resolved, steps


def in_steps(interval: float, total: int) -> int:
    """An interval below 1 is a fraction of the run."""
    return int(interval) if interval >= 1 else math.ceil(round(interval * total, 6))
