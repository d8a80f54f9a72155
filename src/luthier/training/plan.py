"""Everything that is decided, and every refusal that is made, before weights load."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil
import torch

from luthier import migrations
from luthier.data.chat.vocabulary import TextBytes
from luthier.data.corpus.preparing import Corpus, Lineage
from luthier.data.corpus.split import Split, keys_of
from luthier.data.corpus.summary import sample_steps, summarize
from luthier.data.readers.data_file import data_suffix
from luthier.data.readers.documents import DOCUMENTS, synthesize_command
from luthier.data.sources.files import with_hub_commits
from luthier.display import Progress, gigabytes
from luthier.errors import InputError, blaming
from luthier.evaluation.eval_set import Decoder, rows_in_score
from luthier.evaluation.metrics import metric_named
from luthier.generation.episodes import tool_settings
from luthier.generation.prompting import Prompting
from luthier.generation.running import CPU_TOKENS, SHARE_OF_FREE_MEMORY
from luthier.hardware.devices import DTYPES, device_name, find_device, memory_in_use, memory_limit
from luthier.model import memory
from luthier.model.building import training_skeleton
from luthier.model.planning import architecture_notices, with_lengths
from luthier.model.runtime import resolve_runtime
from luthier.objectives.base.objective import Objective, objective_of
from luthier.recipe.resolved import ResolvedData, ResolvedRecipe, ResolvedRuntime, resolve
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import NOISE, require_searchable, require_timeable, split_stages
from luthier.runs.plans import HardwareSummary, PlannedEncoder, PlanSummary
from luthier.sequences.packer import Packer
from luthier.sequences.packs import common_prefix, tree_size
from luthier.sequences.rows import Group, examples_of
from luthier.tasks import choose_task
from luthier.tasks.task import reading_hints
from luthier.training import encoder_plan, picture_plan, refusals
from luthier.training.optimizers import learning_rates
from luthier.training.parent import Parent, notices_on_prompting, parent_of, with_parent_s_columns
from luthier.training.refusals import too_large
from luthier.training.unlabelled import (
    lacks_answers,
    lineage_of_teacher,
    whole_corpus,
    with_answers,
    with_writing_teacher,
)
from luthier.weights.model_spec import ModelSpec, read_model_spec

FEWEST_TO_SEARCH = 20
VERDICT_SHARE, FEWEST_SCORED = 0.2, 40
"""Of a run's time; and the rows that are scored however short it is."""
FORWARD_SHARE = 0.4
"""What reading a token costs beside training on it."""
ROWS_ANSWERED_AT_ONCE, GENERAL_ANSWER_TOKENS = 128, 1024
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
    model_spec: ModelSpec
    corpus: Corpus
    prompting: Prompting
    objective: Objective
    sampled_steps: list[list[Group]]
    notices: list[str]
    parent: Parent | None
    why_this_model: str | None

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.prompting, self.model_spec.vocabulary)

    @property
    def split(self) -> Split:
        return (self.parent.split if self.parent else Split()).then(self.corpus.split)

    @property
    def chooses_scored_rows(self) -> bool:
        """Whether it is left to Luthier how many of the held-out rows are scored."""
        settings = self.recipe.eval
        return not (settings.rows or settings.data or settings.folds or migrations.draws_hold_out(self.recipe.defaults))

    @property
    def steps(self) -> int:
        return self.recipe.schedule.steps

    @property
    def can_thin_prompts(self) -> bool:
        return self.recipe.can_thin_prompts and self.prompting.answers_prompts and not self.corpus.tally.pictures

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
        corpus, width, spec = self.corpus, self.model_spec.width, self.objective.spec
        self.recipe = resolve(recipe, self.recipe.data, width, corpus.per_epoch, corpus.task.trains_like, spec)
        self.sampled_steps = sample_steps(corpus, self.recipe.training.batch_size)

    def describe(self, rows: int = 1) -> PlanSummary:
        recipe, per_epoch, batch_size = self.recipe, self.corpus.per_epoch, self.recipe.training.batch_size
        unlabelled = (recipe.teacher.unlabelled or recipe.teacher.answers) if recipe.teacher else None
        task, data = self.corpus.task, summarize(self.corpus, self.model_spec.vocabulary, self.sampled_steps, rows)
        if self.model_spec.is_encoder:
            data = encoder_plan.as_an_encoder_reads(data, recipe, self.corpus, self.model_spec)
        metric = recipe.eval.metric or task.metric.name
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
            "task": {"kind": task.kind, "description": task.description, "metric": metric},
        }
        if rows_scored := rows_in_score(self.corpus.held_out):
            summary["task"] |= {"rows": rows_scored, "margin_of_error": task.margin_of_error(rows_scored)}
        if self.model_spec.is_encoder:
            layers = {"tuned_layers": recipe.encoder.layers or 0, "layers": len(self.model_spec.layers)}
            layers["frozen_top"] = recipe.encoder.frozen_top or 0
            summary["encoder"] = cast(PlannedEncoder, {**layers, "reason": self.why_this_model})
        elif self.why_this_model:
            summary["why_no_encoder"] = self.why_this_model
        if self.corpus.tally.pictures:
            number_bytes = DTYPES.get(recipe.runtime.floats, torch.float32).itemsize
            summary["pictures"] = picture_plan.summarize_pictures(self.corpus, self.model_spec, number_bytes)
        if recipe.eval.folds:
            summary["task"]["folds"] = recipe.eval.folds
        if recipe.data.is_feedback and recipe.loss.beta:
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


def _rows_worth_scoring(plan: DataPlan) -> int:
    """As many as the verdict can score in its share of the time, counted in the cost of training on a token."""
    corpus, rollouts = plan.corpus, plan.objective.rollouts
    some = corpus.held_out[:100]
    tokens = tree_size(examples_of(some)) / len(some)
    answer_tokens = min(corpus.task.longest_answer, sum(len(x.trained) for x in examples_of(some)) / len(some))
    seen = plan.steps * plan.recipe.training.batch_size * (rollouts.per_prompt if rollouts else 1)
    cost = 2 * FORWARD_SHARE * tokens  # Each row is scored before and after.
    if corpus.task.form == "answers":  # It is answered three times as well, and the starting model's answers run long.
        cost += 3 * FORWARD_SHARE * tokens + 4 * answer_tokens
    return max(FEWEST_SCORED, int(VERDICT_SHARE * seen * tokens / cost))


def _check_against_the_rows(plan: DataPlan, asked: Recipe) -> None:
    """Refuse the settings that do not go with this data, and name those that have no effect on it."""
    recipe, corpus, notices = plan.recipe, plan.corpus, plan.notices
    if corpus.tally.pictures:
        picture_plan.require_pictures_can(recipe)
        notices += picture_plan.notices_on_answers(corpus)
        notices += picture_plan.notices_on_shapes(corpus, plan.model_spec)
    if recipe.episodes.are_on and not (recipe.data.are_episodes or corpus.tally.has_tool_calls):
        cause = f"Tools are given, but no row calls one, and {recipe.objective} learns only what the rows show."
        raise InputError(cause=cause, fix="To let the model try them out, add --objective grpo.", key="objective")
    if recipe.data.are_episodes and recipe.runtime.shard:
        cause = "does not work with episodes, whose ranks wait for their tools at different times."
        raise InputError("--shard", cause, "Use --method qlora, with --devices alone.", key="runtime.shard")
    if recipe.training.replay and (recipe.objective_name != "sft" or plan.prompting.style != "chat"):
        cause = "works only for plain supervised training on prompts or chats, in the model's chat template."
        raise InputError("--replay", cause, "Leave it out.", key="training.replay")
    if recipe.training.replay and asked.training.replay is None:
        share = f"{recipe.training.replay:.0%} of the examples are its own answers to general prompts"
        notices.append(f"So that the model can still be talked to, {share}. To train on your rows alone: --replay 0")
    if (recipe.training.prompt_noise or recipe.search == (NOISE,)) and not plan.can_thin_prompts:
        cause = "needs prompts that are not trained on, and does not go with cache_top_k."
        raise InputError(NOISE, cause, "Leave it out.", key=NOISE)
    if asked.training.prompt_noise and plan.steps <= plan.first_epoch_steps:
        notices.append(f"{NOISE} has no effect, since it begins with the second epoch.")
    if recipe.search and (not corpus.held_out or (corpus.per_epoch or 0) < FEWEST_TO_SEARCH):
        cause = f"A search needs {FEWEST_TO_SEARCH} rows to train on and choose by, and held-out rows besides."
        raise InputError(cause=cause, fix="Add rows, or use luthier train.", key="search")
    if recipe.eval.metric and recipe.data.is_feedback:
        notices.append("--metric has no effect, since the verdict on feedback is preference accuracy.")
    elif recipe.eval.metric and recipe.data.row_type == "prompts":
        notices.append("--metric has no effect, since the verdict is on the rewards.")
    elif recipe.eval.metric and not corpus.held_out:
        notices.append("--metric has no effect, since nothing is held out.")


def _plan_stage(asked: Recipe, model_spec: ModelSpec, lineage: Lineage, progress: Progress, asks: bool) -> DataPlan:
    require_timeable(asked)
    asked = with_writing_teacher(asked, for_encoder=model_spec.is_encoder)
    lineage = lineage_of_teacher(asked, lineage)
    notices, model_spec = refusals.idle_settings(asked), model_spec.with_chat_template(asked.data.chat_template)
    asked = refusals.with_stored_quantization(asked, model_spec, notices)
    asked = with_hub_commits(asked.replace(model=model_spec.source.replace(revision=model_spec.revision)))
    kind, vocabulary = objective_of(asked), model_spec.vocabulary
    data = with_lengths(asked.data, model_spec, notices)
    data = data.replace(row_type=kind.spec.row_type, **reading_hints(lineage.task), **tool_settings(asked.episodes))
    if data.row_type != "demonstrations" and data.train_on == "all":
        cause = "does not go with feedback on answers."
        raise InputError("--train-on all", cause, "Leave it out.", key="data.train_on")
    asked, said = with_answers(asked, data, vocabulary, progress, asks=asks)
    corpus = whole_corpus(asked, data, vocabulary, progress, lineage)
    if model_spec.is_encoder:
        has_parent = bool(len(lineage.split.trained))
        asked, corpus = encoder_plan.with_encoder_defaults(asked, corpus, model_spec, notices, has_parent=has_parent)
        if isinstance(vocabulary, TextBytes) and len(corpus.tally.columns.prompts) > 1:
            model_spec = replace(model_spec, vocabulary=vocabulary.showing_empty_lines())
    elif asked.encoder.layers or asked.encoder.frozen_top or asked.eval.folds:
        key = "eval.folds" if asked.eval.folds else "encoder.layers" if asked.encoder.layers else "encoder.frozen_top"
        raise InputError(key, f"is for encoders, and {asked.model.name} is a language model.", "Leave it out.", key=key)
    prompting = Prompting.of(asked, vocabulary, corpus, data.max_length)
    has_tools = prompting.style == "chat" and vocabulary.has_own_template and corpus.tally.has_tool_calls
    recipe = resolve(asked, data, model_spec.width, corpus.per_epoch, corpus.task.trains_like, kind.spec, has_tools)
    learning_rates(recipe)  # A schedule that cannot be built is refused now.
    objective, steps = kind.plan(recipe, model_spec, corpus), sample_steps(corpus, recipe.training.batch_size)
    corpus.longest += objective.rollouts.sampling.max_new_tokens if objective.rollouts else 0
    if data.are_episodes:  # A tool's result may be of any length.
        corpus.longest = data.max_length
    plan = DataPlan(
        objective.pinned(recipe), model_spec, corpus, prompting, objective, steps, notices + said, None, None
    )
    may_score_fewer = plan.chooses_scored_rows and not model_spec.is_encoder
    if may_score_fewer and corpus.held_out and (rows := _rows_worth_scoring(plan)) < len(corpus.held_out):
        most = "up to " if recipe.minutes else ""  # It has yet to be timed.
        plan.notices.append(
            f"So that the verdict takes at most a fifth of the run's time, it scores {most}{rows:,} of the "
            f"{len(corpus.held_out):,} rows that are kept from training. To choose the number: --eval-rows N"
        )
        corpus.held_out = corpus.scorable.first(rows)
    _check_against_the_rows(plan, asked)
    return plan


def _plan_stages(
    recipe: Recipe, model_spec: ModelSpec, parent: Parent | None, progress: Progress, asks_teacher: bool
) -> list[DataPlan]:
    *earlier, last = split_stages(recipe)
    lineage = Lineage(parent.split, parent.decoder.prompting.task) if parent else Lineage()
    final = _plan_stage(last, model_spec, lineage, progress, asks_teacher)
    # An earlier stage would otherwise learn the answers of the verdict.
    if last.objective != "sft" or not migrations.draws_hold_out(recipe.defaults):
        lineage = lineage._replace(kept_back=keys_of(final.corpus.left_out, final.corpus.scorable.entries["key"]))
    return [*(_plan_stage(stage, model_spec, lineage, progress, asks_teacher) for stage in earlier), final]


def _at_fitting_picture_size(
    recipe: Recipe, model_spec: ModelSpec, parent: Parent | None, plan: Callable[[ModelSpec], list[DataPlan]]
) -> list[DataPlan]:
    """The size follows from all of the pictures, so they are first read at the smallest."""
    if not model_spec.vision:
        return plan(model_spec)
    size = recipe.model.picture_size or (parent.run.recipe.model.picture_size if parent else None)
    first_size = size
    if picture_plan.begins_with_pictures(recipe):
        for stage in split_stages(recipe):
            picture_plan.require_pictures_can(stage)
        first_size = size or model_spec.vision.sizes[0]
    plans = plan(model_spec.with_picture_size(first_size) if first_size else model_spec)
    pictures = [picture for each in plans for picture in picture_plan.distinct_pictures(each.corpus)]
    if size or not pictures:
        return plans
    size = picture_plan.fitting_size(recipe, pictures, model_spec)
    return plans if size == first_size else plan(model_spec.with_picture_size(size))


def _model_spec(recipe: Recipe, *, is_chosen: bool) -> ModelSpec:
    with blaming("model.start_from" if recipe.model.start_from else "model.name"):
        try:
            return read_model_spec(recipe.model)
        except InputError as error:
            if not is_chosen:
                raise
            fix = (
                "Luthier chose it for these rows. Check the connection, or name an encoder that you have with --model."
            )
            raise InputError(error.place, error.cause, fix) from None


def plan_data(recipe: Recipe, progress: Progress, *, asks_teacher: bool = False) -> list[DataPlan]:
    require_searchable(recipe)
    recipe, why_this_model = encoder_plan.with_chosen_model(picture_plan.with_model_for_pictures(recipe), progress)
    progress("Reading the tokenizer")
    model_spec = _model_spec(recipe, is_chosen=why_this_model is not None)
    if model_spec.is_encoder:
        encoder_plan.require_an_encoder_can(with_writing_teacher(recipe, for_encoder=True))
    notices: list[str] = []
    if parent := parent_of(model_spec, progress, notices):
        recipe = with_parent_s_columns(recipe, parent, notices)
    plan_for = partial(_plan_stages, recipe, parent=parent, progress=progress, asks_teacher=asks_teacher)
    plans = _at_fitting_picture_size(recipe, model_spec, parent, plan_for)
    for before, plan in pairwise(plans):
        plan.corpus.task = choose_task(plan.corpus.answers, plan.recipe.data.task, before.corpus.task)
        plan.prompting = replace(plan.prompting, task=plan.corpus.task)
    if setting := encoder_plan.why_no_encoder(recipe, plans[-1].corpus):
        why_this_model = f"a language model, because of {setting}. An encoder mostly learns such a task better"
    for plan in plans:
        plan.parent, plan.why_this_model = parent, why_this_model
        if "preference" in dict(plan.corpus.tally.shapes) and not any(each.recipe.data.is_feedback for each in plans):
            plan.notices.append("To learn from the rejected answers too: --objective dpo")
    plans[0].notices += [*notices, *(notices_on_prompting(parent, plans[0].prompting) if parent else ()), *recipe.notes]
    if model_spec.is_offline:
        name = model_spec.source.name
        plans[0].notices.append(f"The Hub cannot be reached, so the copy of {name} in its cache is used.")
    return plans


def _workload(plan: DataPlan, ranks: int) -> memory.Workload:
    steps, model_spec = list(map(examples_of, plan.sampled_steps)), plan.model_spec
    is_padded = model_spec.has_recurrent_layers or model_spec.has_attention_sinks or not plan.recipe.runtime.fast_path
    sizes = list(map(Packer(0, trees=not is_padded).size, steps))
    rollouts, group_size = plan.objective.rollouts, 2 if plan.recipe.data.is_feedback else 1
    answer_tokens = rollouts.sampling.max_new_tokens if rollouts else 0
    drawn = plan.recipe.training.batch_size * rollouts.per_prompt * answer_tokens if rollouts else 0
    return memory.Workload(
        typical=int(np.median(plan.corpus.lengths)) + answer_tokens // 2,
        longest=plan.corpus.longest * group_size,
        step_tokens=(min(sizes), max(sizes) + drawn),
        shared_prefix=0 if is_padded else int(np.median([common_prefix(step) for step in steps])),
        ranks=ranks,
        group_size=group_size,
    )


def _answering_bytes(plan: DataPlan, runtime: ResolvedRuntime, free: float) -> float:
    """The keys and values of the verdict's answers. They make do with less, and so never refuse a run."""
    some = examples_of(plan.corpus.held_out[:ROWS_ANSWERED_AT_ONCE])
    tokens = min(CPU_TOKENS, tree_size(some) + GENERAL_ANSWER_TOKENS)
    per_token = plan.model_spec.cached_per_token * DTYPES[runtime.floats].itemsize
    return min(tokens * per_token, SHARE_OF_FREE_MEMORY * free)


def _language_model_memory(
    plan: DataPlan, runtime: ResolvedRuntime, device: torch.device, ranks: int, limit: float
) -> HardwareSummary:
    recipe, skeleton = plan.recipe, training_skeleton(plan.recipe, plan.model_spec)
    plan.notices += architecture_notices(recipe, plan.model_spec, skeleton, device)
    estimator = memory.Estimator(recipe, runtime, device, _workload(plan, ranks), plan.objective.memory(runtime))
    need = estimator.estimate(plan.model_spec, skeleton)
    if (fitted := estimator.fit(need, limit)) is None:
        raise too_large(estimator, plan.model_spec, skeleton, limit)
    estimate = need.total(fitted.pack_tokens, fitted.activation_checkpointing)
    if plan.corpus.held_out:
        answering = need.fixed + _answering_bytes(plan, fitted, limit - need.fixed)
        estimate = min(limit, max(estimate, answering) + VERDICT_BYTES)
    return {
        "trainable_parameters": sum(each.numel() for each in skeleton.parameters() if each.requires_grad),
        "parameters": sum(each.numel() for each in skeleton.parameters()),
        "memory_estimate_bytes": int(estimate),
        "pack_tokens": fitted.pack_tokens,
        "activation_checkpointing": fitted.activation_checkpointing,
    }


def _plan_hardware(plan: DataPlan, device: torch.device) -> Plan:
    recipe, notices = plan.recipe, plan.notices
    ranks = int(os.environ.get("WORLD_SIZE", recipe.runtime.devices))
    refusals.require_compatible(recipe, plan.model_spec, device, ranks)
    if recipe.runtime.shard and ranks == 1:
        notices.append("--shard has no effect on one process. Add --devices N.")
    asked, against_int8 = recipe.runtime, refusals.against_int8(recipe, plan.model_spec, device, ranks)
    if against_int8 and asked.precision == "int8":  # It is a run's own recipe, on another machine or with changes.
        notices.append(f"The recipe's int8 cannot be used, so products are in {asked.beside_int8}: {against_int8}.")
        asked = asked.replace(precision=asked.beside_int8)
    may_take_int8 = migrations.defaults_to_int8(recipe.defaults) and not against_int8
    runtime = resolve_runtime(asked, plan.model_spec, device, notices, may_take_int8=may_take_int8)
    limit = memory_limit(runtime, device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    if plan.model_spec.is_encoder:
        fitted = encoder_plan.encoder_memory(recipe, runtime, plan.model_spec, device, limit)
    else:
        fitted = _language_model_memory(plan, runtime, device, ranks, limit)
    estimate, recomputes = fitted["memory_estimate_bytes"], fitted.get("activation_checkpointing", False)
    runtime = runtime.replace(pack_tokens=fitted["pack_tokens"], activation_checkpointing=recomputes)
    if device.type == "cpu" and estimate > (free := psutil.virtual_memory().available + memory_in_use(device)):
        notices.append(f"Only {gigabytes(free)} are free now. Close other programs, or set runtime.memory_gb.")
    hardware: HardwareSummary = {
        "device": device.type,
        "device_name": device_name(device),
        "ranks": ranks,
        "sharded": runtime.shard and ranks > 1,
        "precision": runtime.precision,
        "memory_limit_bytes": int(limit),
        "activation_checkpointing": recomputes,
        **fitted,
    }
    plan.recipe = recipe.replace(runtime=runtime)
    return Plan(**vars(plan), runtime=runtime, hardware=hardware)


def plan_training(recipe: Recipe, progress: Progress, *, asks_teacher: bool = False) -> list[Plan]:
    if asks_teacher and any(map(lacks_answers, split_stages(recipe))):
        plan_training(recipe, progress)  # All that can be refused is refused before the teacher is paid.
    device = find_device(recipe.runtime.device)
    metric_named(split_stages(recipe)[-1].eval.metric)  # One that cannot be loaded is refused before training.
    plans = plan_data(recipe, progress, asks_teacher=asks_teacher)
    for plan in plans:
        if plan.objective.reward_function:
            plan.objective.reward_function.load()
    return [_plan_hardware(plan, device) for plan in plans]
