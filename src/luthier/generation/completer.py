"""A model that is asked for text or for a choice, on this machine or behind a server: a teacher or a judge."""

import gc
import re
import threading
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import softmax

from luthier.data.samples import Conversation, Turn, as_messages, with_arguments_as_text
from luthier.display import Progress, short_path
from luthier.errors import InputError
from luthier.generation.constraints import ConstraintError
from luthier.generation.jobs import Job, LabelSearch, LabelTree, Sampling, Scored
from luthier.generation.remote import AT_ONCE, SPENT_THINKING, Server, Written
from luthier.generation.target import Responder, Target, responder_of
from luthier.hardware.devices import empty_cache
from luthier.hardware.heap import release_freed_memory
from luthier.recipe.addresses import remote_model
from luthier.recipe.schema import BaseModelSpec, Runtime, Teacher
from luthier.storage import Journal, cache_folder, digest, open_journal, writing_to_cache

TEACHER_KEY, JUDGE_KEY = "LUTHIER_TEACHER_KEY", "LUTHIER_JUDGE_KEY"
MOST_FAILURES_IN_A_ROW = 50
"""Failed requests may be paid for too. Before any has succeeded, fewer are tried."""
MORE_TOKENS = "Give it more, with --set sampling.max_new_tokens=4000, or pick a model that does not reason."
Keep = Callable[[str, Written], None]


class WantedAnswer(NamedTuple):
    """A server cannot be held to labels or a grammar, so its answers need checking."""

    prompt: Conversation
    most_tokens: int
    labels: Sequence[str] = ()
    grammar: str = ""

    @property
    def body(self) -> dict[str, Any]:
        messages = list(map(with_arguments_as_text, as_messages(self.prompt.turns)))
        return {"messages": messages, **({"tools": self.prompt.tools} if self.prompt.tools else {})}


class Completer(ABC):
    name: str
    place: str
    identity: list[Any]
    """What its answers are cached under."""
    target: Target | None = None

    @abstractmethod
    def complete(self, wanted: Mapping[str, WantedAnswer], keep: Keep, *, has_answered: bool) -> None:
        """Give each answer to `keep` as it comes, with its key."""

    @abstractmethod
    def choose(self, questions: Sequence[str], options: str, in_words: str) -> list[list[float]]:
        """For each question, the probability of each option. An option is one character."""


class RemoteCompleter(Completer):
    def __init__(self, given: str, server: Server) -> None:
        self.name, self.place, self.identity, self.server = server.model.name, server.place, [given, None], server

    def complete(self, wanted: Mapping[str, WantedAnswer], keep: Keep, *, has_answered: bool) -> None:
        problems: list[str] = []  # Those since the last answer.
        lock = threading.Lock()

        def ask(key: str) -> None:
            nonlocal has_answered
            if len(problems) >= (MOST_FAILURES_IN_A_ROW if has_answered else AT_ONCE):
                keep(key, Written("", False, f"it was not asked, after so many failures in a row ({problems[-1]})"))
                return
            keep(key, written := self.server.ask(wanted[key].body, wanted[key].most_tokens))
            with lock:
                has_answered |= not written.problem
                problems[:] = [*problems, written.problem] if written.problem else []

        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            # The keys are digests. In their order, many failures in a row mean that nearly all would fail.
            for future in as_completed([pool.submit(ask, key) for key in sorted(wanted)]):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)  # Those under way are paid for, so they are waited for and kept.
        if not has_answered:
            problem, _ = Counter(problems).most_common(1)[0]
            fix = MORE_TOKENS if problem.startswith(SPENT_THINKING) else "Check that this model takes such prompts."
            raise InputError(self.place, f"refuses or fails every prompt ({problem}).", fix)

    def choose(self, questions: Sequence[str], options: str, in_words: str) -> list[list[float]]:
        def ask(question: str) -> list[float]:
            reply = self.server.ask({"messages": [{"role": "user", "content": question}]})
            text = re.sub(rf"(/|out of )\s*{options[-1]}", "", reply.text) if options.isdecimal() else reply.text
            named = set(re.findall(rf"(?<![\w.])[{options}](?![.,]?\d|\w)", text))
            if leading := options.isdecimal() and re.match(rf"\W*([{options}])(?![.,]?\d)", text):
                named = {leading[1]}  # A reason may follow, with numbers of its own.
            if len(named) != 1:
                cause = reply.problem or f"the judge answered {reply.text!r:.60}, and not {in_words}"
                raise InputError(self.place, f"{cause}.", "Pick another judge.")
            return [float(option in named) for option in options]

        with ThreadPoolExecutor(AT_ONCE) as pool:
            return list(pool.map(ask, questions))


class _Choosing(Job):
    def __init__(self, prompt: Sequence[int], options: list[int]) -> None:
        super().__init__(prompt, Sampling(1), str)
        self.options, self.probabilities = options, list[float]()

    def asked_tokens(self) -> Sequence[Sequence[int]]:
        return [self.options]

    def take(self, scored: Sequence[Scored]) -> None:
        self.probabilities = softmax(scored[0].asked).tolist()
        self.finish = "stop"


class LocalCompleter(Completer):
    target: Target

    def __init__(self, settings: Teacher, place: str, runtime: Runtime) -> None:
        spec = BaseModelSpec(**settings.model_dump(include={"name", "revision", "trust_remote_code"}))
        usable = Runtime(device=runtime.device, precision=runtime.floats, fast_path=runtime.fast_path)
        self.target = Target(spec, usable)
        self.name, self.place, self.target.quantization = short_path(settings.name), place, settings.quantization

    @property
    def identity(self) -> list[Any]:  # type: ignore[override]
        return [self.target.model_spec.fingerprint(), repr([self.target.quantization, self.target.prompting])]

    @cached_property
    def _responder(self) -> Responder:
        return responder_of(self.target)

    def _job(self, wanted: WantedAnswer, labels: LabelTree | None) -> Job:
        responder, sampling = self._responder, Sampling(wanted.most_tokens)
        tokens = responder.prompting.tokens(wanted.prompt.turns, responder.vocabulary, wanted.prompt.tools)
        if self.target.model_spec.is_encoder:
            return responder.job(tokens, sampling)
        job = responder.free_job(tokens, sampling) if wanted.grammar else responder.job(tokens, sampling)
        if wanted.grammar:
            with suppress(ConstraintError):
                job = responder.free_job(tokens, sampling, responder.grammars.constraint(wanted.grammar))
        elif labels and not responder.labels:
            job = LabelSearch(tokens, job.sampling, job.decode, labels)
        if len(tokens) >= self.target.context:
            job.fail(f"the prompt is longer than the teacher's {self.target.context:,} positions")
        return job

    def complete(self, wanted: Mapping[str, WantedAnswer], keep: Keep, *, has_answered: bool) -> None:
        """The model leaves memory afterwards."""
        encode, stop = self.target.model_spec.vocabulary.encode, self.target.prompting.stop_tokens[:1]
        paths = [(*encode(label), *stop) for label in next(iter(wanted.values())).labels]
        tree = LabelTree(paths) if paths else None
        jobs = self._responder.engine.in_order(self._job(each, tree) for each in wanted.values())
        for job, key in zip(jobs, wanted, strict=True):
            keep(key, Written(job.text.strip(), job.finish == "stop", job.problem))
        del self._responder, jobs
        gc.collect()
        release_freed_memory()
        empty_cache(self.target.way_to_load().device)

    def choose(self, questions: Sequence[str], options: str, in_words: str) -> list[list[float]]:
        self.target.require_language_model("judge answers")
        prompting, vocabulary = self.target.prompting, self.target.model_spec.vocabulary
        tokens = [vocabulary.encode(option)[-1] for option in options]
        jobs = [_Choosing(prompting.tokens([Turn("user", each)], vocabulary), tokens) for each in questions]
        for job in self._responder.engine.in_order(jobs) if jobs else ():
            if job.finish != "stop":
                raise InputError(self.place, f"{job.problem or 'the answer is too long for the judge to read'}.")
        return [job.probabilities for job in jobs]


def open_completer(settings: Teacher, key_name: str, place: str, runtime: Runtime | None = None) -> Completer:
    """`settings.name` is a model or a run, or MODEL@ADDRESS for an OpenAI-compatible server."""
    if remote := remote_model(settings.name):
        return RemoteCompleter(settings.name, Server(remote, key_name, place))
    return LocalCompleter(settings, place, runtime or Runtime())


VERSION = 1


def _cached(folder: Path, most_tokens: int) -> dict[str, Written]:
    """The answers that this limit would have given too."""
    known: dict[str, Written] = {}
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb") as file, suppress(ValueError, TypeError):
            for key, limit, text, ended in Journal(file).records():
                fits = limit == most_tokens or (ended and min(limit, len(text.encode(errors="replace"))) < most_tokens)
                if text and fits:
                    known.setdefault(key, Written(text, ended))
    return known


class CachedTeacher:
    def __init__(self, settings: Teacher, runtime: Runtime) -> None:
        self.completer = open_completer(settings, TEACHER_KEY, f"--teacher {settings.name}", runtime)
        self.reused, self.folder = 0, Path()

    def answers(self, wanted: Sequence[WantedAnswer], progress: Progress) -> list[Written]:
        """They all have one limit and one set of labels."""
        limit, held_to = wanted[0].most_tokens, wanted[0].labels if self.completer.target else None
        self.folder = cache_folder("answers") / f"v{VERSION}-{digest([self.completer.identity, held_to])}"
        known, keys = _cached(self.folder, limit), [digest(each.body) for each in wanted]
        lacking = {key: each for key, each in zip(keys, wanted, strict=True) if key not in known}
        self.reused, lock, found = sum(key not in lacking for key in keys), threading.Lock(), len(known)

        def keep(key: str, written: Written) -> None:
            with lock, writing_to_cache():
                known[key] = written
                if not written.problem:
                    journal().append([key, limit, written.text, written.ended])
                progress(f"Asking the teacher: {len(known) - found:,} of {len(lacking):,}")

        if lacking:
            progress("Asking the teacher")
            with ExitStack() as stack:
                path = self.folder / f"{uuid.uuid4().hex}.jsonl"  # Every process has a journal of its own.
                journal = cache(lambda: stack.enter_context(open_journal(path, "The cache")))
                self.completer.complete(lacking, keep, has_answered=self.reused > 0)
        return [known[key] for key in keys]

    def notices(self) -> list[str]:
        """Nothing shows that the model behind an address has changed."""
        if self.completer.target or not self.reused:
            return []
        return [f"{self.reused:,} of the teacher's answers were cached. To ask for them anew, remove {self.folder}."]
