"""Distillation: learning from a teacher's probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from luthier.data.corpus.feed import Corpus
from luthier.display import short_path
from luthier.errors import InputError, blaming
from luthier.generation.prompting import Prompting
from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer
from luthier.model.flops import useful_flops
from luthier.model.memory import ExtraMemory
from luthier.model.root import Model
from luthier.model.work import packer_for
from luthier.objectives.distillation import loss
from luthier.objectives.distillation.aligned_loss import AlignedLoss
from luthier.objectives.distillation.alignment import Alignment
from luthier.objectives.distillation.cache import TeacherCache
from luthier.objectives.distillation.teacher import (
    filled_cache,
    first_difference,
    load_teacher,
    read_teacher,
    teacher_bytes,
)
from luthier.objectives.drawing import Drawing, answered
from luthier.objectives.objective import Drawn, StageContext
from luthier.objectives.scoring import Scores
from luthier.objectives.sft import Supervised
from luthier.recipe.resolved import ResolvedRecipe, ResolvedRuntime, ResolvedTeacher
from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of, singly
from luthier.sequences.packer import Packer
from luthier.weights.blueprint import Blueprint
from luthier.weights.loading import build_skeleton

BYTES_PER_LOGIT, ROWS_LINED_UP = 28, 50
PACK_SHARE = 0.75
"""Most of the work is the teacher's, whose products are wider and, on a CPU, span several packs."""


@dataclass(frozen=True)
class Distillation(Supervised):
    settings: ResolvedTeacher
    blueprint: Blueprint
    shared_tokens: int
    """The ids that both models' tables have."""
    teacher: Model | TeacherCache | None = None
    alignment: Alignment | None = None
    """For a teacher with another tokenizer."""
    lined_up: float = 1.0
    drawing: Drawing | None = None
    """For scoring the student's own answers."""

    terms = ("loss", "kl", "cross_entropy")

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: Blueprint, corpus: Corpus) -> Self:
        settings, prompting = recipe.teacher, Prompting.of(recipe, student.vocabulary, corpus)
        assert isinstance(settings, ResolvedTeacher)
        with blaming("teacher.name"):
            blueprint = read_teacher(settings)
        drawing = Drawing.plan(recipe, student, prompting, corpus.longest) if settings.on_policy else None
        planned = cls(settings, blueprint, min(student.vocabulary.size, blueprint.vocabulary.size), drawing=drawing)
        place, longest = f"--teacher {short_path(settings.name)}", corpus.longest + planned.answer_tokens
        if not (difference := first_difference(blueprint, student, corpus.used_tokens.tolist())):
            if blueprint.context and not blueprint.ropes and longest > blueprint.context:
                cause = f"has only {blueprint.context:,} positions."
                fix = f"Lower --max-length{' and --max-new-tokens, which together have' if drawing else ''} to fit."
                raise InputError(place, cause, fix, key="teacher.name")
            return planned
        cause = f"has other tokens than the student. {difference}"
        if prompting.style == "tokens" or None in (student.vocabulary.backend, blueprint.vocabulary.backend):
            fix = "Only text and a tokenizer.json can be lined up. Pick another teacher, or use --unlabelled --alpha 0."
            raise InputError(place, cause, fix, key="teacher.name")
        if settings.cache_top_k:
            raise InputError(
                place, cause, "Such a teacher cannot be cached: unset teacher.cache_top_k.", key="teacher.name"
            )
        alignment, groups = Alignment(student.vocabulary, prompting.stop_tokens, blueprint), corpus.in_file_order
        some = examples_of(groups[at] for at in range(0, len(groups), len(groups) // ROWS_LINED_UP + 1))
        return replace(planned, alignment=alignment, lined_up=alignment.share_lined_up(some))

    @property
    def answers(self) -> int:  # type: ignore[override]
        return self.drawing.per_prompt if self.drawing else 0

    @property
    def answer_tokens(self) -> int:  # type: ignore[override]
        return self.drawing.sampling.max_new_tokens if self.drawing else 0

    def describe(self) -> dict[str, Any]:
        other = f"; another tokenizer, with which {self.lined_up:.0%} of the trained tokens line up"
        described = {"teacher": self.settings.summary + (other if self.alignment else "")}
        return described | ({"sampling": self.drawing.description} if self.drawing else {})

    def pinned(self, recipe: ResolvedRecipe) -> ResolvedRecipe:
        revision = self.settings.revision if self.blueprint.spec.start_from else self.blueprint.revision
        return recipe.replace(teacher=self.settings.replace(revision=revision))

    def fingerprints(self) -> dict[str, str]:
        return {"teacher": self.blueprint.fingerprint()}

    def memory(self, runtime: ResolvedRuntime) -> ExtraMemory:
        size = teacher_bytes(self.settings, self.blueprint, runtime)
        if self.settings.cache_top_k:
            return ExtraMemory(beforehand=1.2 * size, per_logit=BYTES_PER_LOGIT)
        size += self.drawing.bytes(runtime) if self.drawing else 0
        advice = () if self.drawing or self.alignment else ("--set teacher.cache_top_k=64",)
        return ExtraMemory(throughout=size, per_logit=BYTES_PER_LOGIT, pack_share=PACK_SHARE, advice=advice)

    def flops(self, steps: Sequence[Sequence[Example]]) -> float:
        return useful_flops(build_skeleton(self.blueprint), self.blueprint, steps, trains=False)

    def load(self, stage: StageContext) -> Self:
        if self.settings.cache_top_k and stage.is_dry_run:
            stage.run.notify("The dry run times the teacher in memory. Once its cache is filled, steps are faster.")
        elif self.settings.cache_top_k:
            return replace(self, teacher=filled_cache(self.settings, self.blueprint, self.shared_tokens, stage))
        return replace(self, teacher=load_teacher(self.settings, self.blueprint, stage, 2 if self.alignment else 1))

    def packer(self, student: Model) -> Packer:
        """The packer for both models. A teacher in memory reads the student's packs, so the stricter decides."""
        if self.alignment or not isinstance(self.teacher, Model):
            return packer_for(student)
        both = student, self.teacher
        has_trees = all(model.paths.tree for model in both)
        for model in both:
            model.use(model.paths._replace(tree=has_trees))
        isolate_above = min(filter(None, (model.blueprint.rope_changes_above for model in both)), default=None)
        return replace(packer_for(student), isolate_above=isolate_above)

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Sequence[Group]:
        if self.drawing is None:
            return groups
        step, vocabulary = Drawn(), model.blueprint.vocabulary
        by_prompt = self.drawing.draw(model, [group.prompt for group in groups], lambda _, answers: answers)
        for group, answers in zip(groups, by_prompt, strict=True):
            step += singly(answered(group.prompt, answer) for answer in answers if answer.tokens)
            prompt = vocabulary.tokenizer.decode(group.prompt, skip_special_tokens=True)
            step.records += [{"prompt": prompt, "answer": x.text, "cut_off": not x.ended} for x in answers]
        step.figures["answer_tokens"] = fmean(len(each.tokens) for answers in by_prompt for each in answers)
        return step

    def denominator(self, groups: Sequence[Group]) -> float:
        return super().denominator(groups) or 1.0

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        assert self.teacher is not None, "an objective is loaded before it runs"
        if self.alignment and isinstance(self.teacher, Model):
            aligned = AlignedLoss(self.settings, self.teacher, self.alignment)
            return (aligned.scorer(batch, examples) for batch in batches)
        return loss.Loss(self.settings, self.teacher, self.shared_tokens).scorers(batches, examples)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Scores:
        scores = super().evaluate(model, packer, groups)
        own = {"kl": scores.mean("kl", "weight"), "teacher_agreement": scores.mean("agrees", "targets")}
        return replace(scores, own=own)


OBJECTIVE = Distillation
