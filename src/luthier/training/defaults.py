"""Settings that follow from the model and the data. docs/training.md lists the rules."""

import math

from luthier.model.blueprint import Blueprint
from luthier.recipe.editions import Edition
from luthier.recipe.schema import Recipe


def _batch_size(per_epoch: int | None, rules: Edition) -> int:
    if per_epoch is None or per_epoch >= rules.many_examples:
        return rules.large_batch_size
    return min(rules.batch_size, max(2, per_epoch // rules.fewest_steps_per_epoch))


def with_schedule(
    recipe: Recipe, blueprint: Blueprint, per_epoch: int | None, notices: list[str]
) -> tuple[Recipe, int]:
    """The recipe with batch size, length of training and learning rate filled in, and its number of steps."""
    training, optimizer, rules = recipe.training, recipe.optimizer, recipe.edition
    batch_size = training.batch_size or _batch_size(per_epoch, rules)
    steps, epochs = training.steps, None
    if steps is None:
        assert per_epoch is not None, "a stream is counted unless steps are given"
        steps_per_epoch = math.ceil(per_epoch / batch_size)
        epochs = training.epochs or min(rules.most_epochs, math.ceil(rules.wanted_steps / steps_per_epoch))
        steps = max(1, math.ceil(round(epochs * steps_per_epoch, 6)))
    elif training.epochs is not None:
        notices.append(f"Both steps and epochs are set. The run takes {steps:,} steps.")
    lr = optimizer.lr
    if lr is None:
        for_adapter = min(1e-3, max(1e-4, rules.lr_times_width / blueprint.width))
        lr = float(f"{for_adapter / 10 if recipe.method == 'full' else for_adapter:.2g}")
    resolved = recipe.replace(
        training=training.replace(batch_size=batch_size, epochs=epochs),
        optimizer=optimizer.replace(lr=lr),
        lora=recipe.lora.replace(alpha=recipe.lora.alpha or 2.0 * recipe.lora.rank),
    )
    return resolved, steps


def in_steps(interval: float, total: int) -> int:
    """An interval below 1 is a fraction of the run."""
    return int(interval) if interval >= 1 else math.ceil(round(interval * total, 6))
