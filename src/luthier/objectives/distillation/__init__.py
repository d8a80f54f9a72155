"""Distillation: learning from a teacher's probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from luthier.data.corpus.feed import Corpus
from luthier.errors import blaming
from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer
from luthier.model.flops import useful_flops
from luthier.model.memory import ExtraMemory
from luthier.model.root import Model
from luthier.model.work import packer_for
from luthier.objectives.distillation import loss
from luthier.objectives.distillation.cache import TeacherCache
from luthier.objectives.distillation.teacher import filled_cache, load_teacher, read_teacher, teacher_bytes
from luthier.objectives.objective import StageContext
from luthier.objectives.scoring import Scores
from luthier.objectives.sft import Supervised
from luthier.recipe.resolved import ResolvedRecipe, ResolvedRuntime
from luthier.recipe.schema import Teacher
from luthier.sequences.example import Example
from luthier.sequences.group import Group
from luthier.sequences.packer import Packer
from luthier.weights.blueprint import Blueprint
from luthier.weights.loading import build_skeleton

BYTES_PER_LOGIT = 28
PACK_SHARE = 0.75
"""Most of the work is the teacher's, whose products are wider and, on a CPU, span several packs."""


@dataclass(frozen=True)
class Distillation(Supervised):
    settings: Teacher
    blueprint: Blueprint
    shared_tokens: int
    """The ids that both models' tables have."""
    teacher: Model | TeacherCache | None = None

    terms = ("loss", "kl", "cross_entropy")

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: Blueprint, corpus: Corpus) -> Self:
        assert recipe.teacher is not None
        with blaming("teacher.name"):
            blueprint = read_teacher(recipe.teacher, student, corpus.used_tokens.tolist(), corpus.longest)
        return cls(recipe.teacher, blueprint, min(student.vocabulary.size, blueprint.vocabulary.size))

    def pinned(self, recipe: ResolvedRecipe) -> ResolvedRecipe:
        revision = self.settings.revision if self.blueprint.spec.start_from else self.blueprint.revision
        return recipe.replace(teacher=self.settings.replace(revision=revision))

    def fingerprints(self) -> dict[str, str]:
        return {"teacher": self.blueprint.fingerprint()}

    def memory(self, runtime: ResolvedRuntime) -> ExtraMemory:
        size = teacher_bytes(self.settings, self.blueprint, runtime)
        if self.settings.cache_top_k:
            return ExtraMemory(beforehand=1.2 * size, per_logit=BYTES_PER_LOGIT)
        advice = ("--set teacher.cache_top_k=64",)
        return ExtraMemory(throughout=size, per_logit=BYTES_PER_LOGIT, pack_share=PACK_SHARE, advice=advice)

    def flops(self, steps: Sequence[Sequence[Example]]) -> float:
        return useful_flops(build_skeleton(self.blueprint), self.blueprint, steps, trains=False)

    def load(self, stage: StageContext) -> Self:
        if self.settings.cache_top_k and stage.is_dry_run:
            stage.run.notify("The dry run times the teacher in memory. Once its cache is filled, steps are faster.")
        elif self.settings.cache_top_k:
            return replace(self, teacher=filled_cache(self.settings, self.blueprint, self.shared_tokens, stage))
        return replace(self, teacher=load_teacher(self.settings, self.blueprint, stage))

    def packer(self, student: Model) -> Packer:
        """The packer for both models. A teacher in memory reads the student's packs, so the stricter decides."""
        if not isinstance(self.teacher, Model):
            return packer_for(student)
        both = student, self.teacher
        has_trees = all(model.paths.tree for model in both)
        for model in both:
            model.use(model.paths._replace(tree=has_trees))
        isolate_above = min(filter(None, (model.blueprint.rope_changes_above for model in both)), default=None)
        return replace(packer_for(student), isolate_above=isolate_above)

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        assert self.teacher is not None, "an objective is loaded before it runs"
        return loss.Loss(self.settings, self.teacher, self.shared_tokens).scorers(batches, examples)

    def evaluate(self, model: Model, packer: Packer, groups: Sequence[Group]) -> Scores:
        scores = super().evaluate(model, packer, groups)
        own = {"kl": scores.mean("kl", "weight"), "teacher_agreement": scores.mean("agrees", "targets")}
        return replace(scores, own=own)


OBJECTIVE = Distillation
