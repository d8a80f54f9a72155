"""A run, checkpoint, adapter or model to evaluate, talk to or export, and the way that it answers."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from luthier.data.chat.format import Tools
from luthier.data.pictures import Picture
from luthier.data.rows import MAX_ROW_CHARACTERS, BadRow, Tally
from luthier.data.samples import Turn, as_messages
from luthier.data.shapes.pictures import picture_from, with_parts_as_text
from luthier.data.shapes.turns import parse_turns
from luthier.display import short_path
from luthier.errors import InputError, RunError
from luthier.generation.constraints import CallFormat, Constraint, ConstraintError, Grammars, json_grammar
from luthier.generation.encoder_engine import EncoderEngine, EncoderJob
from luthier.generation.engine import Engine
from luthier.generation.episodes import Episode, Player, Start, Toolbox, call_format_of
from luthier.generation.jobs import (
    Continuation,
    InLabelTree,
    Job,
    LabelSearch,
    LabelTree,
    ProbabilitySearch,
    SampledJob,
    Sampling,
)
from luthier.generation.prompting import Prompting, PromptTooLong, reply_text, tool_frame_of
from luthier.generation.user_code import definitions_of
from luthier.hardware.devices import find_device
from luthier.hardware.world import World
from luthier.model.building import Frozen, build_frozen, build_on_shared_base
from luthier.model.encoder import EncoderModel
from luthier.model.folding import can_fold, fold
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.runtime import resolve_runtime
from luthier.recipe.schema import BaseModelSpec, Episodes, Quantization, Runtime
from luthier.runs.moves import run_holding, starting_weights
from luthier.runs.run import Run
from luthier.sequences.rows import Asked
from luthier.storage import digest
from luthier.tasks.tags import NO_TAGS
from luthier.weights.adapter_files import stored_config
from luthier.weights.model_spec import ModelSpec, read_model_spec
from luthier.weights.origin import changed_base, trained_quantization

UNSTATED_CONTEXT = 32_768


class Target:
    """A model with the way that it is prompted. Weights load on first use, after bad input has been refused."""

    def __init__(self, spec: BaseModelSpec, runtime: Runtime | None = None, chat_template: str | None = None) -> None:
        self.name, self.runtime = spec.name, runtime or Runtime()
        if self.runtime.precision == "int8":
            cause = "is only for training."
            raise InputError("--precision int8", cause, "Leave it out.", key="runtime.precision")
        self.run = run_holding(Path(spec.name))
        self.model_spec = read_model_spec(spec).with_chat_template(chat_template)
        self.folder = Path(self.model_spec.source.start_from or self.model_spec.source.name)
        self.prompting = Prompting.load(self.folder, self.model_spec.vocabulary)
        self.quantization: Quantization | None = None
        """In place of the one that it was trained with."""
        self._engines: dict[bool, Engine | EncoderEngine] = {}

    @property
    def output_of(self) -> Run | None:
        """The run whose final model this is. A run's verdict and records say nothing about its checkpoints."""
        return self.run if self.run and self.folder == self.run.output else None

    @property
    def is_adapter(self) -> bool:
        return self.model_spec.source.start_from is not None

    @property
    def has_base(self) -> bool:
        return self.is_adapter or self.run is not None

    @property
    def context(self) -> int:
        """The most tokens that it reads."""
        model_spec = self.model_spec
        if model_spec.is_encoder:  # It reads in windows, and its prompts are bytes.
            return MAX_ROW_CHARACTERS
        longest = model_spec.context or UNSTATED_CONTEXT
        for rope in model_spec.ropes:  # Scaling stretches the length that the model was first trained at.
            first = rope.get("original_max_position_embeddings") or model_spec.context or 0
            longest = max(longest, int(first * (rope.get("factor") or 1)))
        return longest

    def way_to_load(self, model_spec: ModelSpec | None = None) -> Frozen:
        """How to load the model, or one that it is compared with: on the base as that was quantized in training."""
        model_spec, device = model_spec or self.model_spec, find_device(self.runtime.device)
        runtime = resolve_runtime(self.runtime, model_spec, device, [], may_take_int8=model_spec.is_encoder)
        quantization = self.quantization or trained_quantization(model_spec.source.start_from)
        return Frozen(model_spec, runtime, device, quantization)

    def conditions(self, system: str | None) -> dict[str, str]:
        """What decides its answers beside its weights, for telling whether unfinished work can go on."""
        prompting, way = self.prompting.with_system(system), self.way_to_load()
        return {
            "precision": f"{way.runtime.precision}{f', {way.quantization.bits} bits' if way.quantization else ''}",
            "template or tokenizer": digest([self.model_spec.vocabulary.fingerprint, repr(prompting.template)]),
            "system prompt": digest(prompting.system),
            "way of prompting": digest([repr(replace(prompting, system=None, template=None)), prompting.max_length]),
            "model config": digest(self.model_spec.source.config),
        }

    def require_language_model(self, purpose: str) -> None:
        if self.model_spec.is_encoder:
            cause = f"is an encoder, which cannot {purpose}."
            raise InputError(short_path(self.name), cause, "Name a language model.")

    def load_encoder(self, *, base: bool = False) -> EncoderModel:
        """With `base`, the encoder as its run began with it."""
        way, prompting = self.way_to_load(read_model_spec(self.first_model) if base else None), self.prompting
        assert prompting.task and prompting.max_length
        return EncoderModel(way.model_spec, way.runtime, World(way.device), prompting.max_length, prompting.task)

    def load(self) -> Model:
        return build_frozen(*self.way_to_load())

    @cached_property
    def model(self) -> Model:
        return self.load()

    @cached_property
    def _holds_base(self) -> bool:
        """Whether switching the adapter off gives the base. It does not bring back biases that were trained."""
        return self.is_adapter and stored_config(self.folder).bias == "none"

    @cached_property
    def _separate_base(self) -> Model:
        if self.is_adapter:
            bare = replace(self.model_spec, source=self.model_spec.source.replace(start_from=None))
            return build_frozen(*self.way_to_load()._replace(model_spec=bare))
        return build_frozen(*self.way_to_load(read_model_spec(self.first_model)))

    @cached_property
    def first_model(self) -> BaseModelSpec:
        assert self.run is not None
        spec = self.run.recipe.model
        if (found := starting_weights(self.run, spec)) is None:
            other = "Without it, the tuned model can still be scored alone, with --no-base."
            raise changed_base(self.name, spec.start_from or spec.name, other)
        # A run from elsewhere must not switch remote code on by itself.
        return found.replace(trust_remote_code=self.model_spec.source.trust_remote_code)

    @contextmanager
    def base(self) -> Iterator[Model]:
        """The model without its adapter, or the one that a fully tuned model's run began with."""
        if self._holds_base:
            with self.model.network.disable_adapter():
                yield self.model
            self.model.requires_grad_(False)
        else:
            yield self._separate_base

    @contextmanager
    def engine(self, *, base: bool = False) -> Iterator[Engine | EncoderEngine]:
        """An engine for the model or its base. It is kept, so that a conversation's earlier turns are read once."""
        if self.model_spec.is_encoder:
            if base not in self._engines:
                calibration = None if base else self.prompting.calibration
                self._engines[base] = EncoderEngine(self.load_encoder(base=base), calibration)
            yield self._engines[base]
            return
        model = self._separate_base if base and not self._holds_base else self.model
        if base not in self._engines and not model.paths.fused:
            choose_fast_paths(model, None)
        with self.base() if base else nullcontext():
            if base not in self._engines:
                self._engines[base] = Engine(model)
            yield self._engines[base]

    def toolbox(self, settings: Episodes, most_tokens: int | None = None) -> Toolbox | None:
        if not settings.are_on:
            return None
        self.require_language_model("use tools")
        call_format_of(self.prompting, self.model_spec.vocabulary)
        return Toolbox(settings, definitions_of(settings), most_tokens or self.context)

    def speed_up(self, longest: int, *, with_base: bool) -> list[str]:
        if with_base and not self._holds_base:
            choose_fast_paths(self._separate_base, longest)
        return choose_fast_paths(self.model, longest)


class ChatSettings(NamedTuple):
    system: str | None = None
    max_new_tokens: int = 512
    temperature: float = 0.0


class Reply(NamedTuple):
    text: str
    finished: bool
    confidence: float | None = None
    """Of an encoder."""


class ShownPictures:
    """Reads the pictures of one request, and holds them until its jobs do. Without a `folder` it opens no file."""

    def __init__(self, target: Target, folder: Path | None = None) -> None:
        self._sees_them, self._folder, self._held = target.model_spec.vocabulary.sees_pictures, folder, list[Picture]()

    def __call__(self, source: object) -> str:
        """The text that stands for the picture."""
        if not self._sees_them:
            raise InputError(cause="This model reads only text, and cannot be shown a picture.", fix="Leave it out.")
        try:
            self._held.append(picture_from(source, self._folder, f"number {len(self._held) + 1}"))
        except BadRow as error:
            raise InputError(cause=f"{str(error)[0].upper()}{str(error)[1:]}.") from None
        return str(self._held[-1])


def turns_of(message: object, name: str = "message", pictures: ShownPictures | None = None) -> list[Turn]:
    """A user's text, or a list of turns in any form that data may have, which ends where a reply is due."""
    if isinstance(message, str):
        return [Turn("user", message)]
    advice = "Give a text, or turns such as [{'role': 'user', 'content': 'Hi'}]."
    try:
        message = list(message) if isinstance(message, tuple) else message
        turns = parse_turns(with_parts_as_text(message, pictures) if pictures else message, name, Tally())
    except BadRow as error:
        raise InputError(cause=f"{error}.", fix=advice) from None
    if not turns or turns[-1].role not in ("user", "tool"):
        raise InputError(name, "should end with a turn to reply to.", advice)
    return turns


def prompt_for(target: Target, turns: Sequence[Turn], system: str | None = None, tools: Tools = ()) -> list[int]:
    """The tokens after which the model replies to the last turn."""
    if system is not None and turns[0].role == "system":
        raise InputError("system", "is given twice, since the turns begin with one too.", "Leave out either.")
    prompt = target.prompting.with_system(system).tokens(turns, target.model_spec.vocabulary, tools, target.context)
    if not prompt or (target.model_spec.is_encoder and not turns[-1].content.strip()):
        raise InputError(cause="The message is empty.", fix="Write something for the model to go on from.")
    if len(prompt) >= target.context:
        cause = f"The conversation has {len(prompt):,} tokens, and the model reads {target.context:,}."
        raise PromptTooLong(cause=cause, fix="Start a new one.")
    return prompt


def reply(
    target: Target,
    turns: Sequence[Turn],
    settings: ChatSettings,
    *,
    base: bool = False,
    on_text: Callable[[str], None] | None = None,
) -> Reply:
    """The model's reply to the turns. `on_text` receives the whole reply so far, each time that it grows."""
    prompt, prompting = prompt_for(target, turns, settings.system, target.prompting.tools), target.prompting
    stops, decode = prompting.stop_tokens, prompting.decoder(prompt, target.model_spec.vocabulary)
    if prompting.style == "tokens" and not any(character.isalpha() for character in turns[-1].content):
        stops, decode = (), lambda tokens: " ".join(map(str, tokens))
    job: Job = SampledJob(prompt, Sampling(settings.max_new_tokens, settings.temperature, stop_tokens=stops), decode)
    if target.model_spec.is_encoder:
        job = EncoderJob(prompt, prompting.message(prompt, target.model_spec.vocabulary))
    job.on_update = (lambda _: on_text(job.text)) if on_text else None
    with target.engine(base=base) as engine:
        list(engine.in_order([job]))
    if job.problem:
        raise RunError(f"There is no reply: {job.problem}.")
    return Reply(job.text, job.finish == "stop", job.decision.probability if isinstance(job, EncoderJob) else None)


def episode_of(
    target: Target,
    turns: Sequence[Turn],
    settings: ChatSettings,
    toolbox: Toolbox,
    *,
    base: bool = False,
    on_turn: Callable[[Turn], None] = lambda _: None,
) -> Episode:
    """The model's replies to the turns, with its calls and their results. `on_turn` receives each as it ends."""
    prompt_for(target, turns, settings.system, toolbox.definitions)  # For its refusals.
    system = target.prompting.with_system(settings.system).system
    opening = [Turn("system", system)] if system is not None and turns[0].role != "system" else []
    row = Asked("The message", "", None, {}, as_messages([*opening, *turns]))
    start = Start(row, secrets.randbits(32), [Sampling(settings.max_new_tokens, settings.temperature)])
    with target.engine(base=base) as engine:
        assert isinstance(engine, Engine)
        ((_, (episode,)),) = Player(engine, target.prompting, toolbox, on_turn).play([start])
    return episode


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
    def engine(self) -> Engine | EncoderEngine:
        model = self._load()
        choose_fast_paths(model, None)
        return Engine(model)

    @property
    def description(self) -> str:
        """What its answers are held to."""
        if not (self.task and self.is_constrained):
            return "free text"
        return f"one of {len(self.task.choices):,} labels" if self.task.choices else self.task.description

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

    def confidence(self, job: Job) -> float:
        # A long text's own probability is next to nothing, so it would only sort the rows by length.
        own = math.exp(job.log_prob / (1 if self.is_constrained else len(job.drawn)))
        if not (self.task and (calibration := self.prompting.calibration)):
            return own
        return calibration.confidence(math.exp(job.log_prob), self.prompting.message(job.prompt, self.vocabulary))

    @cached_property
    def _ways_to_answer(self) -> tuple[list[Continuation], list[tuple[int, ...]]]:
        """How an answer can begin, and each tag's tokens after another tag."""
        assert self.task is not None
        vocabulary, stops, names = self.vocabulary, self.prompting.stop_tokens, list(self.task.names)
        if self.task.choices:
            spelt = ((reply_text(vocabulary, x, stops).strip(), x) for x in self.prompting.labels(vocabulary))
            return [Continuation((names.index(label),), tokens) for label, tokens in spelt if label in names], []

        def tokens_of(text: str, after: str = "") -> tuple[int, ...]:
            return tuple(vocabulary.encode(after + vocabulary.escape(text))[len(vocabulary.encode(after)) :])

        firsts = [Continuation((at,), tokens_of(tag), False) for at, tag in enumerate(names)]
        return [*firsts, Continuation((), (*tokens_of(NO_TAGS), stops[0]))], [tokens_of(f", {x}", "a") for x in names]

    def probability_jobs(self, prompt: Sequence[int]) -> list[Job]:
        """What else has to run to find each label's or tag's probability."""
        assert self.task is not None
        return [ProbabilitySearch(prompt, *self._ways_to_answer, self.prompting.stop_tokens[0], len(self.task.names))]


class EncoderResponder(Responder):
    """An encoder gives nothing but its task's answers, whatever it is asked."""

    def __init__(self, target: Target) -> None:
        self.target, self.prompting, self.vocabulary = target, target.prompting, target.model_spec.vocabulary
        self.task, self.labels, self.shared_bases = self.prompting.task, None, None

    @cached_property
    def engine(self) -> EncoderEngine:
        return EncoderEngine(self.target.load_encoder(), self.prompting.calibration)

    @property
    def is_constrained(self) -> bool:
        return True

    def job(self, prompt: Sequence[int], sampling: Sampling) -> Job:
        return EncoderJob(prompt, self.prompting.message(prompt, self.vocabulary))

    def confidence(self, job: Job) -> float:
        assert isinstance(job, EncoderJob)
        return job.decision.probability

    def probability_jobs(self, prompt: Sequence[int]) -> list[Job]:
        return []


def responder_of(target: Target, *, constrain: bool = True) -> Responder:
    return EncoderResponder(target) if target.model_spec.is_encoder else Responder(target, constrain=constrain)


def share_bases(responders: Sequence[Responder]) -> None:
    """Let those that have one base load it once. The others keep their own, and fold their adapter into it."""
    keys, bases = [each.target.way_to_load().base_key for each in responders], dict[str, object]()
    for responder, key in zip(responders, keys, strict=True):
        if keys.count(key) > 1:
            responder.shared_bases = bases
