"""A target that is loaded to answer, and held to the kind of answer that it was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from luthier.errors import InputError
from luthier.generation.constraints import Constraint, ConstraintError, Grammars, json_grammar
from luthier.generation.engine import Engine
from luthier.generation.frames import tool_frame_of
from luthier.generation.jobs import Job, SampledJob, Sampling
from luthier.generation.labels import InLabelTree, LabelSearch, LabelTree
from luthier.generation.target import Target
from luthier.generation.tool_calls import CallFormat
from luthier.model.building import build_on_shared_base
from luthier.model.folding import can_fold, fold
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model


class Responder:
    def __init__(self, target: Target, *, constrain: bool = True) -> None:
        self.target, self.prompting, self.vocabulary = target, target.prompting, target.model_spec.vocabulary
        self.task = self.prompting.task if constrain else None
        self.labels = LabelTree(self.prompting.labels(self.vocabulary)) if self.task and self.task.choices else None
        self.grammars = Grammars(self.vocabulary, self.prompting.stop_tokens)
        self.shared_bases: dict[str, object] | None = None
        held_to = self.task.constraint if self.task else None
        self.grammar = f'start: " "? /{held_to}/' if isinstance(held_to, str) else held_to and json_grammar(held_to)
        try:
            self._own_constraint()
        except ConstraintError as error:
            cause = f"its answers cannot be held to {self.description}: {error}."
            raise InputError(target.name, cause, "Add --no-constrain.") from None

    def _load(self) -> Model:
        target = self.target
        if self.shared_bases is not None:
            return build_on_shared_base(target.way_to_load(), self.shared_bases)
        model = target.load()
        if can_fold(model) and not fold(model):
            del model
            return target.load()
        return model

    @cached_property
    def engine(self) -> Engine:
        model = self._load()
        choose_fast_paths(model, None)
        return Engine(model)

    @property
    def description(self) -> str:
        """What its answers are held to."""
        if not (self.task and self.is_constrained):
            return "free text"
        return f"one of {len(self.task.choices):,} labels" if self.labels else self.task.description

    @property
    def is_constrained(self) -> bool:
        return bool(self.labels or self.grammar)

    @cached_property
    def call_format(self) -> CallFormat | None:
        frame = tool_frame_of(self.prompting, self.vocabulary)
        return CallFormat(frame, self.vocabulary.chat.end_token) if frame and frame.before_name.strip() else None

    def _own_constraint(self) -> Constraint | None:
        if self.labels:
            return InLabelTree(self.labels)
        return self.grammars.constraint(str(self.grammar)) if self.grammar else None

    def free_job(self, prompt: Sequence[int], sampling: Sampling, constraint: Constraint | None = None) -> Job:
        """A job that is held to nothing but `constraint`."""
        sampling = replace(sampling, stop_tokens=self.prompting.stop_tokens)
        return SampledJob(prompt, sampling, self.prompting.decoder(prompt, self.vocabulary), constraint)

    def job(self, prompt: Sequence[int], sampling: Sampling) -> Job:
        """A job for an answer of the kind that was trained."""
        if self.labels and not (sampling.temperature or sampling.changes_scores):
            sampling = replace(sampling, stop_tokens=self.prompting.stop_tokens)
            return LabelSearch(prompt, sampling, self.prompting.decoder(prompt, self.vocabulary), self.labels)
        return self.free_job(prompt, sampling, self._own_constraint())


def share_bases(responders: Sequence[Responder]) -> None:
    """Let those that have one base load it once. The others keep their own, and fold their adapter into it."""
    keys, bases = [each.target.way_to_load().base_key for each in responders], dict[str, object]()
    for responder, key in zip(responders, keys, strict=True):
        if keys.count(key) > 1:
            responder.shared_bases = bases
