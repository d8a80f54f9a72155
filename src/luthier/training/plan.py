"""Everything that is decided, and every refusal that is made, before weights load."""

from dataclasses import dataclass
from typing import Any

import torch

from luthier.data.corpus import prepare_corpus
from luthier.data.feed import Corpus
from luthier.data.store import Progress
from luthier.data.summary import summarize
from luthier.kernels.hardware import device_name, find_device
from luthier.model.blueprint import Blueprint, read_blueprint
from luthier.recipe.schema import Lora, Recipe
from luthier.training import defaults


@dataclass
class Plan:
    recipe: Recipe
    """With every default that was needed filled in."""
    blueprint: Blueprint
    corpus: Corpus
    steps: int
    notices: list[str]
    device: torch.device | None = None
    parameters: tuple[int, int] | None = None
    """Trainable and all."""

    def describe(self, rows: int = 1) -> dict[str, Any]:
        recipe, per_epoch = self.recipe, self.corpus.per_epoch
        batch_size = recipe.training.batch_size or 1
        description = summarize(self.corpus, self.blueprint.vocabulary, batch_size, rows)
        description["warnings"] += self.notices
        description |= {
            "data": [source.path for source in recipe.data.sources],
            "model": recipe.model.name,
            "method": recipe.method,
            "steps": self.steps,
            "epochs": per_epoch and round(self.steps / -(-per_epoch // batch_size), 2),
            "batch_size": batch_size,
            "lr": recipe.optimizer.lr,
            "order": recipe.data.order,
        }
        if self.device and self.parameters:
            description |= {"device": self.device.type, "device_name": device_name(self.device)}
            description |= {"precision": recipe.runtime.precision}
            description |= {"trainable_parameters": self.parameters[0], "parameters": self.parameters[1]}
        return description


def plan_data(recipe: Recipe, progress: Progress) -> Plan:
    notices: list[str] = []
    if recipe.method == "full" and recipe.lora.replace(alpha=None) != Lora():
        notices.append("The LoRA settings have no effect, since the method is full.")
    progress("Reading the tokenizer")
    blueprint = read_blueprint(recipe.model)
    recipe = recipe.replace(data=defaults.with_lengths(recipe.data, blueprint, notices))
    corpus = prepare_corpus(recipe, blueprint.vocabulary, progress)
    recipe, steps = defaults.with_schedule(recipe, blueprint, corpus.per_epoch, notices)
    return Plan(
        recipe.replace(model=recipe.model.replace(revision=blueprint.revision)), blueprint, corpus, steps, notices
    )


def plan_training(recipe: Recipe, progress: Progress) -> Plan:
    from luthier.model.loading import build_skeleton

    device = find_device(recipe.runtime.device)
    plan = plan_data(recipe, progress)
    runtime = defaults.with_precision(plan.recipe.runtime, plan.blueprint, device, plan.notices)
    runtime = runtime.replace(pack_tokens=runtime.pack_tokens or (1024 if device.type == "cpu" else 8192))
    plan.recipe, plan.device = plan.recipe.replace(runtime=runtime), device
    parameters = list(build_skeleton(plan.recipe, plan.blueprint).parameters())
    plan.parameters = (
        sum(each.numel() for each in parameters if each.requires_grad),
        sum(each.numel() for each in parameters),
    )
    return plan
