"""Everything that is decided, and every refusal that is made, before weights load."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import psutil
import torch

from luthier.data.corpus import prepare_corpus
from luthier.data.example import Example
from luthier.data.feed import Corpus
from luthier.data.packs import common_prefix, tree_size
from luthier.data.sources import with_hub_commits
from luthier.data.store import Progress
from luthier.data.summary import sample_steps, summarize
from luthier.display import gigabytes, short_path
from luthier.kernels.hardware import device_name, find_device
from luthier.model import memory
from luthier.model.blueprint import Blueprint, read_blueprint
from luthier.model.lengths import with_lengths
from luthier.model.loading import training_skeleton
from luthier.model.precision import with_precision
from luthier.recipe.schema import Recipe, Teacher
from luthier.recipe.stages import split_stages
from luthier.training import compatibility, defaults
from luthier.training.teacher import read_teacher, teacher_bytes
from luthier.training.updates import learning_rates

DIVERGENCES = {"forward": "forward KL", "reverse": "reverse KL", "js": "Jensen-Shannon"}


def _describe_teacher(teacher: Teacher) -> str:
    loss = f"{DIVERGENCES[teacher.divergence]}, alpha {teacher.alpha:g}, temperature {teacher.temperature:g}"
    return f"{short_path(teacher.name)}, {loss}"


@dataclass
class Plan:
    """One stage."""

    recipe: Recipe
    """With every default that was needed filled in."""
    blueprint: Blueprint
    corpus: Corpus
    steps: int
    notices: list[str]
    teacher: Blueprint | None = None
    hardware: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def sampled_steps(self) -> list[list[Example]]:
        return sample_steps(self.corpus, self.recipe.training.batch_size or 1)

    def describe(self, rows: int = 1) -> dict[str, Any]:
        recipe, per_epoch, teacher = self.recipe, self.corpus.per_epoch, self.recipe.teacher
        batch_size = recipe.training.batch_size or 1
        description = summarize(self.corpus, self.blueprint.vocabulary, self.sampled_steps, rows)
        description["warnings"] += self.notices
        return (
            description
            | self.hardware
            | {
                "data": [source.path for source in recipe.data.sources],
                "model": recipe.model.start_from or recipe.model.name,
                "method": recipe.method,
                "teacher": teacher and _describe_teacher(teacher),
                "steps": self.steps,
                "epochs": per_epoch and round(self.steps / -(-per_epoch // batch_size), 2),
                "batch_size": batch_size,
                "lr": recipe.optimizer.lr,
                "order": recipe.data.order,
            }
        )


def _plan_stage(recipe: Recipe, blueprint: Blueprint, progress: Progress) -> Plan:
    notices, blueprint = compatibility.idle_settings(recipe), blueprint.with_chat_template(recipe.data.chat_template)
    recipe = compatibility.with_stored_quantization(recipe, blueprint, notices)
    model = blueprint.spec.replace(revision=blueprint.revision)
    recipe = recipe.replace(model=model, data=with_lengths(recipe.data, blueprint, notices))
    recipe = with_hub_commits(recipe)
    corpus = prepare_corpus(recipe, blueprint.vocabulary, progress)
    recipe, steps = defaults.with_schedule(recipe, blueprint, corpus.per_epoch, notices)
    learning_rates(recipe, steps)
    if model.config and recipe.method != "full":
        notices.append(
            "An adapter cannot carry model.config. Outside Luthier, repeat those changes or export it merged."
        )
    teacher = None
    if recipe.teacher:
        teacher = read_teacher(recipe.teacher, blueprint, corpus.used_tokens.tolist(), corpus.longest)
        pinned = recipe.teacher.revision if teacher.spec.start_from else teacher.revision
        recipe = recipe.replace(teacher=recipe.teacher.replace(revision=pinned))
    return Plan(recipe, blueprint, corpus, steps, notices, teacher)


def plan_data(recipe: Recipe, progress: Progress) -> list[Plan]:
    progress("Reading the tokenizer")
    blueprint = read_blueprint(recipe.model)
    plans = [_plan_stage(stage, blueprint, progress) for stage in split_stages(recipe)]
    plans[0].notices += recipe.notes
    if blueprint.is_offline:
        plans[0].notices.append(
            f"The Hub cannot be reached, so the copy of {blueprint.spec.name} in its cache is used."
        )
    return plans


def _memory_need(plan: Plan, skeleton: Any, device: torch.device, ranks: int) -> tuple[memory.MemoryNeed, int]:
    """Also returns the length of the prefix that a step's examples typically share."""
    recipe, steps = plan.recipe, plan.sampled_steps
    shared = int(np.median([common_prefix(step) for step in steps]))
    lengths = int(np.median(plan.corpus.lengths)), plan.corpus.longest, max(map(tree_size, steps))
    need = memory.estimate(recipe, plan.blueprint, skeleton, device, ranks, lengths)
    if recipe.teacher and plan.teacher:
        size = teacher_bytes(recipe.teacher, plan.teacher, recipe.runtime)
        need = (
            need._replace(floor=memory.LIBRARY_BYTES[device.type] + 1.2 * size)
            if recipe.teacher.cache_top_k
            else need._replace(fixed=need.fixed + size)
        )
    return need, shared


def _plan_hardware(plan: Plan, device: torch.device) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", plan.recipe.runtime.devices))
    compatibility.require_compatible(plan.recipe, plan.blueprint, device, ranks)
    if plan.recipe.runtime.shard and ranks == 1:
        plan.notices.append("--shard has no effect on one process. Add --devices N.")
    plan.recipe = plan.recipe.replace(runtime=with_precision(plan.recipe.runtime, plan.blueprint, device, plan.notices))
    skeleton = training_skeleton(plan.recipe, plan.blueprint)
    need, shared_prefix = _memory_need(plan, skeleton, device, ranks)
    limit = memory.memory_limit(plan.recipe.runtime, device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    runtime = memory.fit(plan.recipe, need, device, limit, shared_prefix)
    plan.recipe = plan.recipe.replace(runtime=runtime)
    estimate = need.total(runtime.pack_tokens or 0, bool(runtime.activation_checkpointing))
    if device.type == "cpu" and estimate > (free := psutil.virtual_memory().available + memory.memory_in_use(device)):
        plan.notices.append(f"Only {gigabytes(free)} are free now. Close other programs, or set runtime.memory_gb.")
    parameters = list(skeleton.parameters())
    plan.hardware = {
        "device": device.type,
        "device_name": device_name(device),
        "ranks": ranks,
        "sharded": runtime.shard and ranks > 1,
        "precision": runtime.precision,
        "trainable_parameters": sum(each.numel() for each in parameters if each.requires_grad),
        "parameters": sum(each.numel() for each in parameters),
        "memory_estimate_bytes": int(estimate),
        "memory_limit_bytes": int(limit),
        "pack_tokens": runtime.pack_tokens,
        "activation_checkpointing": runtime.activation_checkpointing,
    }


def plan_training(recipe: Recipe, progress: Progress) -> list[Plan]:
    device = find_device(recipe.runtime.device)
    plans = plan_data(recipe, progress)
    for plan in plans:
        _plan_hardware(plan, device)
    return plans
