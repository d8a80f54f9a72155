"""Everything that is decided, and every refusal that is made, before weights load."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil
import torch

from luthier.data.corpus.feed import Corpus
from luthier.data.corpus.summary import sample_steps, summarize
from luthier.data.readers.data_file import data_suffix
from luthier.data.readers.documents import DOCUMENTS, synthesize_command
from luthier.data.shapes.detection import TO_LEARN_FROM_BOTH
from luthier.data.sources.files import with_hub_commits
from luthier.display import Progress, gigabytes
from luthier.errors import InputError, blaming
from luthier.evaluation.metrics import metric_named
from luthier.generation.prompting import Prompting
from luthier.generation.running import CPU_TOKENS, SHARE_OF_FREE_MEMORY
from luthier.hardware.devices import DTYPES, device_name, find_device
from luthier.hardware.memory import memory_in_use, memory_limit
from luthier.model import memory
from luthier.model.building import training_skeleton
from luthier.model.lengths import with_lengths
from luthier.model.notices import architecture_notices
from luthier.model.precision import resolve_runtime
from luthier.objectives.objective import Objective, objective_of
from luthier.recipe.resolved import ResolvedData, ResolvedRecipe, ResolvedRuntime, resolve
from luthier.recipe.schema import Recipe
from luthier.recipe.searching import NOISE, require_searchable, require_timeable
from luthier.recipe.stages import split_stages
from luthier.runs.plans import HardwareSummary, PlanSummary
from luthier.sequences.group import Group, examples_of
from luthier.sequences.packer import Packer
from luthier.sequences.packs import common_prefix, tree_size
from luthier.training import compatibility
from luthier.training.memory_advice import too_large
from luthier.training.unlabelled import lacks_answers, whole_corpus, with_answers
from luthier.training.updates import learning_rates
from luthier.weights.blueprint import Blueprint, read_blueprint

FEWEST_TO_SEARCH = 20
ROWS_ANSWERED_AT_ONCE, GENERAL_ANSWER_TOKENS = 64, 1024
VERDICT_BYTES = 0.2e9
"""The baselines' libraries, and what answering leaves behind."""


def _first_document(data: ResolvedData) -> str | None:
    def holds_one(path: Path) -> bool:
        return any(data_suffix(each.name) in DOCUMENTS for each in (path, *islice(path.glob("*"), 100)))

    return next((source.path for source in data.sources if holds_one(Path(source.path))), None)


@dataclass
class DataPlan:
    """One stage, as far as `inspect` needs it: without a look at the hardware."""

    recipe: ResolvedRecipe
    blueprint: Blueprint
    corpus: Corpus
    prompting: Prompting
    objective: Objective
    sampled_steps: list[list[Group]]
    notices: list[str]

    @property
    def steps(self) -> int:
        return self.recipe.schedule.steps

    @property
    def can_thin_prompts(self) -> bool:
        return self.recipe.can_thin_prompts and self.prompting.answers_prompts

    @property
    def first_epoch_steps(self) -> int:
        """0 for a stream of unknown length."""
        return -(-(self.corpus.per_epoch or 0) // self.recipe.training.batch_size)

    def adopt(self, settings: Mapping[str, Any]) -> None:
        """Change settings, by dotted key, that leave the data and the model as they are."""
        recipe: Recipe = self.recipe
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            change = {section: getattr(recipe, section).replace(**{name: value})} if section else {name: value}
            recipe = recipe.replace(**change)
        self.recipe = resolve(
            recipe, self.recipe.data, self.blueprint.width, self.corpus.per_epoch, self.prompting.kind
        )
        self.sampled_steps = sample_steps(self.corpus, self.recipe.training.batch_size)

    def describe(self, rows: int = 1) -> PlanSummary:
        recipe, per_epoch, batch_size = self.recipe, self.corpus.per_epoch, self.recipe.training.batch_size
        unlabelled = (recipe.teacher.unlabelled or recipe.teacher.answers) if recipe.teacher else None
        data = summarize(self.corpus, self.blueprint.vocabulary, self.sampled_steps, rows)
        summary: PlanSummary = {
            **data,
            "warnings": data["warnings"] + self.notices,
            "data": [*(source.path for source in recipe.data.sources), *filter(None, [unlabelled])],
            "model": recipe.model.start_from or recipe.model.name,
            "method": recipe.method,
            "steps": self.steps,
            "epochs": per_epoch and round(self.steps / self.first_epoch_steps, 2),
            "batch_size": batch_size,
            "lr": recipe.optimizer.lr,
            "lora_plus": recipe.optimizer.lora_plus,
            "prompt_noise": recipe.training.prompt_noise if self.steps > self.first_epoch_steps else 0.0,
            "order": recipe.data.order,
        }
        if recipe.data.feedback and recipe.loss.beta:
            summary |= {"objective": recipe.objective, "beta": recipe.loss.beta}
        if self.prompting.style == "text" and recipe.data.format == "auto" and (name := _first_document(recipe.data)):
            summary["tip"] = f"Plain text teaches a style. To teach answers about it: {synthesize_command(name)}"
        if recipe.schedule.log_every:
            summary["log_every"] = recipe.schedule.log_every
        if recipe.minutes:
            summary["minutes"] = recipe.minutes
        helpers = {key: each and each.summary for key, each in recipe.helper_models.items()}
        return cast(PlanSummary, summary | helpers | self.objective.describe())


@dataclass
class Plan(DataPlan):
    """One stage, ready to train."""

    runtime: ResolvedRuntime
    hardware: HardwareSummary

    def describe(self, rows: int = 1) -> PlanSummary:
        return {**super().describe(rows), **self.hardware}


def _plan_stage(
    asked: Recipe, blueprint: Blueprint, progress: Progress, kept_back: Sequence[Group] = (), *, asks_teacher: bool
) -> DataPlan:
    require_timeable(asked)
    notices, blueprint = compatibility.idle_settings(asked), blueprint.with_chat_template(asked.data.chat_template)
    asked = compatibility.with_stored_quantization(asked, blueprint, notices)
    asked = with_hub_commits(asked.replace(model=blueprint.spec.replace(revision=blueprint.revision)))
    kind = objective_of(asked)
    data = kind.reading(with_lengths(asked.data, blueprint, notices))
    if (data.feedback or data.is_asked) and data.train_on == "all":
        cause = "does not go with feedback on answers."
        raise InputError("--train-on all", cause, "Leave it out.", key="data.train_on")
    asked, said = with_answers(asked, data, blueprint.vocabulary, progress, asks=asks_teacher)
    notices += said
    corpus = whole_corpus(asked, data, blueprint.vocabulary, progress, kept_back)
    prompting = Prompting.of(asked, blueprint.vocabulary, corpus, data.max_length)
    can_chat = prompting.style == "chat" and blueprint.vocabulary.has_own_template
    is_an_assistant = can_chat and corpus.tally.has_tool_calls
    recipe = resolve(asked, data, blueprint.width, corpus.per_epoch, prompting.kind, is_an_assistant=is_an_assistant)
    learning_rates(recipe)  # A schedule that cannot be built is refused now.
    if asked.model.config and asked.method != "full":
        notices.append("An adapter cannot carry model.config. To use the model outside Luthier, export it merged.")
    objective, steps = kind.plan(recipe, blueprint, corpus), sample_steps(corpus, recipe.training.batch_size)
    corpus.longest += objective.answer_tokens
    plan = DataPlan(objective.pinned(recipe), blueprint, corpus, prompting, objective, steps, notices)
    if recipe.training.replay and (recipe.objective_name != "sft" or plan.prompting.style != "chat"):
        cause = "works only for plain supervised training on prompts or chats, in the model's chat template."
        raise InputError("--replay", cause, "Leave it out.", key="training.replay")
    if recipe.training.replay and asked.training.replay is None:
        notices.append(
            f"So that the model can still be talked to, {recipe.training.replay:.0%} of the examples are its own "
            "answers to general prompts. To train on your rows alone: --replay 0"
        )
    if (recipe.training.prompt_noise or recipe.search == (NOISE,)) and not plan.can_thin_prompts:
        cause = "needs prompts that are not trained on, and does not go with cache_top_k."
        raise InputError(NOISE, cause, "Leave it out.", key=NOISE)
    if asked.training.prompt_noise and plan.steps <= plan.first_epoch_steps:
        notices.append(f"{NOISE} has no effect, since it begins with the second epoch.")
    if recipe.search and (not corpus.held_out or (corpus.per_epoch or 0) < FEWEST_TO_SEARCH):
        cause = f"A search needs {FEWEST_TO_SEARCH} rows to train on and choose by, and held-out rows besides."
        raise InputError(cause=cause, fix="Add rows, or use luthier train.", key="search")
    if recipe.eval.metric and corpus.feedback:
        notices.append("--metric has no effect, since the verdict on feedback is preference accuracy.")
    elif recipe.eval.metric and data.is_asked:
        notices.append("--metric has no effect, since the verdict is on the rewards.")
    elif recipe.eval.metric and not corpus.held_out:
        notices.append("--metric has no effect, since nothing is held out.")
    return plan


def plan_data(recipe: Recipe, progress: Progress, *, asks_teacher: bool = False) -> list[DataPlan]:
    require_searchable(recipe)
    progress("Reading the tokenizer")
    with blaming("model.start_from" if recipe.model.start_from else "model.name"):
        blueprint = read_blueprint(recipe.model)
    *earlier, last = split_stages(recipe)
    plan_stage = partial(_plan_stage, blueprint=blueprint, progress=progress, asks_teacher=asks_teacher)
    if last.objective != "sft":  # An earlier stage would otherwise learn the answers of the verdict.
        final = plan_stage(last)
        plans = [*(plan_stage(stage, kept_back=final.corpus.held_out) for stage in earlier), final]
        for tally in (plan.corpus.tally for plan in plans):
            tally.warnings = [each.removesuffix(TO_LEARN_FROM_BOTH) for each in tally.warnings]
    else:
        plans = [plan_stage(stage) for stage in (*earlier, last)]
    plans[0].notices += recipe.notes
    if blueprint.is_offline:
        name = blueprint.spec.name
        plans[0].notices.append(f"The Hub cannot be reached, so the copy of {name} in its cache is used.")
    return plans


def _workload(plan: DataPlan, ranks: int) -> memory.Workload:
    steps, blueprint = list(map(examples_of, plan.sampled_steps)), plan.blueprint
    is_padded = blueprint.has_recurrent_layers or blueprint.has_attention_sinks or not plan.recipe.runtime.fast_path
    sizes = list(map(Packer(0, trees=not is_padded).size, steps))
    drawn = plan.recipe.training.batch_size * plan.objective.answers * plan.objective.answer_tokens
    return memory.Workload(
        typical=int(np.median(plan.corpus.lengths)) + plan.objective.answer_tokens // 2,
        longest=plan.corpus.longest * plan.objective.group_size,
        step_tokens=(min(sizes), max(sizes) + drawn),
        shared_prefix=0 if is_padded else int(np.median([common_prefix(step) for step in steps])),
        ranks=ranks,
        group_size=plan.objective.group_size,
    )


def _answering_bytes(plan: DataPlan, runtime: ResolvedRuntime, free: float) -> float:
    """The keys and values of the verdict's answers. They make do with less, and so never refuse a run."""
    some = examples_of(plan.corpus.held_out[:ROWS_ANSWERED_AT_ONCE])
    tokens = min(CPU_TOKENS, tree_size(some) + GENERAL_ANSWER_TOKENS)
    return min(
        tokens * plan.blueprint.cached_per_token * DTYPES[runtime.precision].itemsize, SHARE_OF_FREE_MEMORY * free
    )


def _plan_hardware(plan: DataPlan, device: torch.device) -> Plan:
    recipe, notices = plan.recipe, plan.notices
    ranks = int(os.environ.get("WORLD_SIZE", recipe.runtime.devices))
    compatibility.require_compatible(recipe, plan.blueprint, device, ranks)
    if recipe.runtime.shard and ranks == 1:
        notices.append("--shard has no effect on one process. Add --devices N.")
    runtime = resolve_runtime(recipe.runtime, plan.blueprint, device, notices)
    skeleton, workload = training_skeleton(recipe, plan.blueprint), _workload(plan, ranks)
    notices += architecture_notices(recipe, plan.blueprint, skeleton, device)
    estimator = memory.Estimator(recipe, runtime, device, workload, plan.objective.memory(runtime))
    need = estimator.estimate(plan.blueprint, skeleton)
    limit = memory_limit(runtime, device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    if (fitted := estimator.fit(need, limit)) is None:
        raise too_large(estimator, plan.blueprint, skeleton, limit)
    runtime = fitted
    estimate = need.total(runtime.pack_tokens, runtime.activation_checkpointing)
    if plan.corpus.held_out:
        estimate = min(
            limit, max(estimate, need.fixed + _answering_bytes(plan, runtime, limit - need.fixed)) + VERDICT_BYTES
        )
    if device.type == "cpu" and estimate > (free := psutil.virtual_memory().available + memory_in_use(device)):
        notices.append(f"Only {gigabytes(free)} are free now. Close other programs, or set runtime.memory_gb.")
    hardware: HardwareSummary = {
        "device": device.type,
        "device_name": device_name(device),
        "ranks": ranks,
        "sharded": runtime.shard and ranks > 1,
        "precision": runtime.precision,
        "trainable_parameters": sum(each.numel() for each in skeleton.parameters() if each.requires_grad),
        "parameters": sum(each.numel() for each in skeleton.parameters()),
        "memory_estimate_bytes": int(estimate),
        "memory_limit_bytes": int(limit),
        "pack_tokens": runtime.pack_tokens,
        "activation_checkpointing": runtime.activation_checkpointing,
    }
    plan.recipe = recipe.replace(runtime=runtime)
    return Plan(**vars(plan), runtime=runtime, hardware=hardware)


def plan_training(recipe: Recipe, progress: Progress, *, asks_teacher: bool = False) -> list[Plan]:
    if asks_teacher and any(map(lacks_answers, split_stages(recipe))):
        plan_training(recipe, progress)  # All that can be refused is refused before the teacher is paid.
    device = find_device(recipe.runtime.device)
    if metric := split_stages(recipe)[-1].eval.metric:
        metric_named(metric)  # One that cannot be loaded is refused now, and not after training.
    plans = plan_data(recipe, progress, asks_teacher=asks_teacher)
    for plan in plans:
        plan.objective.check_code()
    return [_plan_hardware(plan, device) for plan in plans]
