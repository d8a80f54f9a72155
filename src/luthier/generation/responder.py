"""A target that is loaded to answer, and held to the kind of answer that it was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from luthier.errors import InputError
from luthier.generation.answer_kinds import AnswerKind, are_numbers
from luthier.generation.constraints import Constraint, ConstraintError, Grammars, json_grammar
from luthier.generation.engine import Engine
from luthier.generation.frames import tool_frame_of
from luthier.generation.jobs import Job, Sampling
from luthier.generation.labels import InLabelTree, LabelSearch, LabelTree
from luthier.generation.sampling import SampledJob
from luthier.generation.target import Target
from luthier.generation.tool_calls import CallFormat
from luthier.model.building import build_on_shared_base
from luthier.model.folding import can_fold, fold
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model

ROWS_SEARCHED_BY_FIRST_RELEASE = 10_000


def _answer_kind(target: Target) -> AnswerKind:
    """The first release stored a run's labels only as text, and found them in a sample of its rows."""
    if target.prompting.answers:
        return target.prompting.answers
    record = target.run.record if target.run and target.folder == target.run.output else {}
    labels = record["stages"][-1].get("known_labels", []) if record.get("stages") else []
    if not labels or are_numbers(labels) or record["provenance"]["data"][-1]["rows"] > ROWS_SEARCHED_BY_FIRST_RELEASE:
        return AnswerKind()
    encode, stop = target.blueprint.vocabulary.encode, target.prompting.stop_tokens[0]
    return AnswerKind("labels", tuple((*encode(label), stop) for label in labels))


class Responder:
    def __init__(self, target: Target, *, constrain: bool = True) -> None:
        self.target, self.prompting, self.vocabulary = target, target.prompting, target.blueprint.vocabulary
        self.kind = _answer_kind(target) if constrain else AnswerKind()
        self.labels = LabelTree(self.kind.labels) if self.kind.labels else None
        self.grammars = Grammars(self.vocabulary, self.prompting.stop_tokens)
        self.shared_bases: dict[str, object] | None = None
        if self.kind.json_types:
            try:
                self._own_constraint()
            except ConstraintError as error:
                raise InputError(
                    target.name, f"its answers cannot be held to JSON: {error}.", "Add --no-constrain."
                ) from None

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
        return {"labels": f"one of {len(self.kind.labels):,} labels", "json": "JSON", "text": "free text"}[
            self.kind.name
        ]

    @cached_property
    def call_format(self) -> CallFormat | None:
        frame = tool_frame_of(self.prompting, self.vocabulary)
        return CallFormat(frame, self.vocabulary.chat.end_token) if frame and frame.before_name.strip() else None

    def _own_constraint(self) -> Constraint | None:
        if self.labels:
            return InLabelTree(self.labels)
        types = self.kind.json_types
        return self.grammars.constraint(json_grammar({"type": list(types)})) if types else None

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
