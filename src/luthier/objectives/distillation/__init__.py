"""Distillation: learning from a teacher's probabilities."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any, Self

from luthier.data.corpus.preparing import Corpus
from luthier.display import file_size, short_path
from luthier.errors import InputError, blaming
from luthier.generation.prompting import Prompting
from luthier.generation.rollouts import Rollouts, TrainerState, answered
from luthier.hardware.devices import DTYPES, empty_cache
from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer
from luthier.model.building import build_frozen
from luthier.model.memory import ExtraMemory, frozen_bytes
from luthier.model.packed_step import packer_for
from luthier.model.planning import useful_flops
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.scoring import Scores
from luthier.objectives.base.objective import StageContext, Step
from luthier.objectives.distillation.cache import CACHE_VERSION, TeacherCache
from luthier.objectives.distillation.loss import AlignedLoss, Alignment, TeacherLoss
from luthier.objectives.sft import Supervised
from luthier.recipe.resolved import ResolvedRecipe, ResolvedRuntime, ResolvedTeacher
from luthier.recipe.schema import BaseModelSpec, Quantization, Teacher
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Example, Group, examples_of, singly
from luthier.storage import cache_folder, digest
from luthier.weights.loading import build_skeleton
from luthier.weights.model_spec import ModelSpec, read_model_spec
from luthier.weights.narrow_weights import can_stay_narrow, narrow_bytes
from luthier.weights.origin import trained_quantization

BYTES_PER_LOGIT, ROWS_LINED_UP = 28, 50
PACK_SHARE = 0.75
"""Most of the work is the teacher's, whose products are wider and, on a CPU, span several packs."""
EXAMPLES_PER_SEGMENT = 64


def first_difference(teacher: ModelSpec, student: ModelSpec, used_tokens: Sequence[int]) -> str | None:
    """A sentence on the first id that means something else to the teacher, if there is one."""
    ours = {token: text for text, token in student.vocabulary.tokenizer.get_vocab().items()}
    theirs = {token: text for text, token in teacher.vocabulary.tokenizer.get_vocab().items()}
    # Tokens that only one of them has do no harm, unless the data uses them.
    different = [token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]]
    unknown = ours.keys() - theirs.keys()
    different += [token for token in used_tokens if token >= teacher.vocabulary.size or token in unknown]
    if (first := min(different, default=None)) is None:
        return None
    other = repr(theirs[first]) if first in theirs else "unknown"
    return f"Token {first} is {ours.get(first)!r} for the student and {other} for the teacher."


def teacher_quantization(settings: Teacher, teacher: ModelSpec) -> Quantization | None:
    return settings.quantization or trained_quantization(teacher.source.start_from)


def load_teacher(settings: Teacher, model_spec: ModelSpec, stage: StageContext, stretch: float = 1) -> Model:
    """`stretch` is how much longer the examples may be in its tokens."""
    stage.run.begin_phase("Loading the teacher")
    quantization = teacher_quantization(settings, model_spec)
    model = build_frozen(model_spec, stage.runtime, stage.world.device, quantization, generates=False)
    for notice in choose_fast_paths(model, int(stretch * stage.corpus.longest)):
        stage.run.notify(f"Teacher: {notice}")
    return model


def _segments(stage: StageContext) -> Iterator[list[Example]]:
    """Everything that the stage will score, in segments that are the same on every attempt."""
    groups = stage.groups_to_come()
    while segment := examples_of(islice(groups, EXAMPLES_PER_SEGMENT)):
        yield segment


def _report(cache: TeacherCache, stage: StageContext) -> None:
    mass = tokens = 0.0
    for segment in _segments(stage):
        mass, tokens = mass + cache.covered_mass(segment), tokens + sum(len(example.trained) for example in segment)
    size = sum(path.stat().st_size for path in cache.folder.glob("[!.]*"))
    stage.run.emit("teacher_cache", covered_mass=mass / tokens, tokens=int(tokens), bytes=size, path=str(cache.folder))
    stage.run.notify(
        f"The teacher's top {cache.top_k} tokens hold {mass / tokens:.1%} of its probability at temperature "
        f"{cache.temperature:g}; the others count as one. Its cache ({file_size(size)}) is in {cache.folder}."
    )


def filled_cache(
    settings: ResolvedTeacher, model_spec: ModelSpec, shared_tokens: int, stage: StageContext
) -> TeacherCache:
    assert settings.cache_top_k
    quantization = teacher_quantization(settings, model_spec)
    key: list[object] = [model_spec.fingerprint(), model_spec.source.config, quantization and quantization.model_dump()]
    key += [stage.runtime.floats, settings.temperature, settings.cache_top_k, shared_tokens]
    folder = cache_folder("teachers") / f"v{CACHE_VERSION}-{digest(key)}"
    cache, model = TeacherCache(folder, settings.cache_top_k, shared_tokens, settings.temperature), None
    if cache.damaged:
        stage.run.notify("Part of the teacher's cache was damaged, and is computed again.")
    local_rank, local_size = stage.world.local  # Each machine has a cache of its own.
    for number, segment in enumerate(_segments(stage)):
        if number % local_size == local_rank and (lacking := cache.lacking(segment)):
            model = model or load_teacher(settings, model_spec, stage)
            stage.run.begin_phase(f"Caching the teacher: {number * EXAMPLES_PER_SEGMENT:,} examples done")
            cache.add(model, lacking)
        stage.check_stop()
    del model
    gc.collect()
    empty_cache(stage.world.device)
    stage.world.wait()
    cache.refresh()
    _report(cache, stage)
    return cache


@dataclass(frozen=True)
class Distillation(Supervised):
    settings: ResolvedTeacher
    model_spec: ModelSpec
    shared_tokens: int
    """The ids that both models' tables have."""
    teacher: Model | TeacherCache | None = None
    alignment: Alignment | None = None
    """For a teacher with another tokenizer."""
    lined_up: float = 1.0
    rollouts: Rollouts | None = None
    """For scoring the student's own answers."""

    terms = ("loss", "kl", "cross_entropy")

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: ModelSpec, corpus: Corpus) -> Self:
        settings, prompting = recipe.teacher, Prompting.of(recipe, student.vocabulary, corpus)
        assert isinstance(settings, ResolvedTeacher)
        spec = BaseModelSpec(**settings.model_dump(include={"name", "revision", "trust_remote_code"}))
        with blaming("teacher.name"):
            model_spec = read_model_spec(spec)
        rollouts = Rollouts.plan(recipe, student, prompting, corpus.longest) if settings.on_policy else None
        planned = cls(settings, model_spec, min(student.vocabulary.size, model_spec.vocabulary.size), rollouts=rollouts)
        place = f"--teacher {short_path(settings.name)}"
        longest = corpus.longest + (rollouts.sampling.max_new_tokens if rollouts else 0)
        if not (difference := first_difference(model_spec, student, corpus.used_tokens)):
            if model_spec.context and not model_spec.ropes and longest > model_spec.context:
                cause = f"has only {model_spec.context:,} positions."
                fix = f"Lower --max-length{' and --max-new-tokens, which together have' if rollouts else ''} to fit."
                raise InputError(place, cause, fix, key="teacher.name")
            return planned
        cause = f"has other tokens than the student. {difference}"
        if prompting.style == "tokens" or None in (student.vocabulary.backend, model_spec.vocabulary.backend):
            fix = "Only text and a tokenizer.json can be lined up. Pick another teacher, or use --unlabelled --alpha 0."
            raise InputError(place, cause, fix, key="teacher.name")
        if settings.cache_top_k:
            fix = "Such a teacher cannot be cached: unset teacher.cache_top_k."
            raise InputError(place, cause, fix, key="teacher.name")
        alignment, groups = Alignment(student.vocabulary, prompting.stop_tokens, model_spec), corpus.in_file_order
        some = examples_of(groups[at] for at in range(0, len(groups), len(groups) // ROWS_LINED_UP + 1))
        return replace(planned, alignment=alignment, lined_up=alignment.share_lined_up(some))

    def describe(self) -> dict[str, Any]:
        other = f"; another tokenizer, with which {self.lined_up:.0%} of the trained tokens line up"
        described = {"teacher": self.settings.summary + (other if self.alignment else "")}
        return described | ({"sampling": self.rollouts.description} if self.rollouts else {})

    def pinned(self, recipe: ResolvedRecipe) -> ResolvedRecipe:
        revision = self.settings.revision if self.model_spec.source.start_from else self.model_spec.revision
        return recipe.replace(teacher=self.settings.replace(revision=revision))

    def fingerprints(self) -> dict[str, str]:
        return {"teacher": self.model_spec.fingerprint()}

    def memory(self, runtime: ResolvedRuntime) -> ExtraMemory:
        skeleton = build_skeleton(self.model_spec).requires_grad_(False)
        quantization = teacher_quantization(self.settings, self.model_spec)
        if can_stay_narrow(self.model_spec, runtime, quantization):
            size: float = narrow_bytes(skeleton)
        else:
            size = frozen_bytes(skeleton, DTYPES[runtime.floats].itemsize, quantization)
        if self.settings.cache_top_k:
            return ExtraMemory(beforehand=1.2 * size, per_logit=BYTES_PER_LOGIT)
        size += self.rollouts.bytes(runtime) if self.rollouts else 0
        advice = () if self.rollouts or self.alignment else ("--set teacher.cache_top_k=64",)
        return ExtraMemory(throughout=size, per_logit=BYTES_PER_LOGIT, pack_share=PACK_SHARE, advice=advice)

    def flops(self, steps: Sequence[Sequence[Example]]) -> float:
        return useful_flops(build_skeleton(self.model_spec), self.model_spec, steps, trains=False)

    def load(self, stage: StageContext) -> Self:
        if self.settings.cache_top_k and stage.is_dry_run:
            stage.run.notify("The dry run times the teacher in memory. Once its cache is filled, steps are faster.")
        elif self.settings.cache_top_k:
            return replace(self, teacher=filled_cache(self.settings, self.model_spec, self.shared_tokens, stage))
        return replace(self, teacher=load_teacher(self.settings, self.model_spec, stage, 2 if self.alignment else 1))

    def packer(self, student: Model) -> Packer:
        """The packer for both models. A teacher in memory reads the student's packs, so the stricter decides."""
        if self.alignment or not isinstance(self.teacher, Model):
            return packer_for(student)
        both = student, self.teacher
        has_trees = all(model.paths.tree for model in both)
        for model in both:
            model.use(model.paths._replace(tree=has_trees))
        isolate_above = min(filter(None, (model.model_spec.rope_changes_above for model in both)), default=None)
        return replace(packer_for(student), isolate_above=isolate_above)

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Step:
        if self.rollouts is None:
            return super().prepare(model, packer, groups, state)
        prompts, tokenizer = [group.prompt for group in groups], model.model_spec.vocabulary.tokenizer
        by_prompt = self.rollouts.draw(model, prompts, lambda _, answers: answers)
        drawn = [(prompt, answer) for prompt, answers in zip(prompts, by_prompt, strict=True) for answer in answers]
        step = super().prepare(model, packer, singly(answered(*each) for each in drawn if each[1].tokens), state)
        step.figures["answer_tokens"] = fmean(len(answer.tokens) for _, answer in drawn)
        step.records = [
            {"prompt": tokenizer.decode(prompt, skip_special_tokens=True), "answer": x.text, "cut_off": not x.ended}
            for prompt, x in drawn
        ]
        return step

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        assert self.teacher is not None, "an objective is loaded before it runs"
        if self.alignment and isinstance(self.teacher, Model):
            aligned = AlignedLoss(self.settings, self.teacher, self.alignment)
            return (aligned.scorer(batch, examples) for batch in batches)
        return TeacherLoss(self.settings, self.teacher, self.shared_tokens).scorers(batches, examples)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Scores:
        scores = super().evaluate(model, packer, groups, state)
        own = {"kl": scores.mean("kl", "weight"), "teacher_agreement": scores.mean("agrees", "targets")}
        return replace(scores, own=own)


OBJECTIVE = Distillation
