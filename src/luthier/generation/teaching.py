"""A teacher's written answers, from a local model or a server. Each is cached as it comes, and never asked twice."""

import gc
import json
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from luthier.data.samples import Conversation, as_messages, with_arguments_as_text
from luthier.display import Progress, counting, short_path
from luthier.errors import InputError
from luthier.generation.constraints import ConstraintError
from luthier.generation.jobs import Job, Sampling
from luthier.generation.labels import LabelSearch, LabelTree
from luthier.generation.remote import AT_ONCE, SPENT_THINKING, Server, Written
from luthier.generation.responder import Responder
from luthier.generation.target import Target
from luthier.hardware.heap import release_freed_memory
from luthier.hardware.memory import empty_cache
from luthier.recipe.addresses import remote_model
from luthier.recipe.schema import BaseModelSpec, Runtime, Teacher
from luthier.storage import cache_folder, digest, writing_to_cache

KEY, VERSION = "LUTHIER_TEACHER_KEY", 1
MOST_FAILURES_IN_A_ROW = 50
"""Failed requests may be paid for too. Before any has succeeded, fewer are tried."""
MORE_TOKENS = "Give it more, with --set sampling.max_new_tokens=4000, or pick a model that does not reason."
Keep = Callable[[str, Written], None]


class Form(NamedTuple):
    """What the answers should be. A server cannot be held to labels or a grammar, so its answers need checking."""

    most_tokens: int
    labels: Sequence[str] = ()
    grammars: Sequence[str] = ()
    """One for each prompt, which its text must imply."""


class _Journal:
    """Every process appends to a file of its own."""

    def __init__(self, folder: Path, most_tokens: int) -> None:
        self.path, self.most_tokens, self._lock = folder / f"{uuid.uuid4().hex}.jsonl", most_tokens, threading.Lock()
        self.known: dict[str, Written] = {}
        for path in sorted(folder.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # A kill may tear the last one.
                    key, limit, text, ended = json.loads(line)
                    if not text:
                        continue  # Release 0.2 kept the empty answers of a model that had spent its limit.
                    if limit == most_tokens or (ended and min(limit, len(text.encode(errors="replace"))) < most_tokens):
                        self.known.setdefault(key, Written(text, ended))

    def keep(self, key: str, written: Written) -> None:
        self.known[key] = written
        if not written.problem:
            with self._lock, writing_to_cache():
                self.path.parent.mkdir(exist_ok=True)
                with self.path.open("a", encoding="ascii") as file:
                    file.write(json.dumps([key, self.most_tokens, written.text, written.ended]) + "\n")


class _Request(NamedTuple):
    prompt: Conversation
    grammar: str


def _body(prompt: Conversation) -> dict[str, Any]:
    messages = list(map(with_arguments_as_text, as_messages(prompt.turns)))
    return {"messages": messages, **({"tools": prompt.tools} if prompt.tools else {})}


class Writer:
    def __init__(self, settings: Teacher, runtime: Runtime) -> None:
        remote, self.place = remote_model(settings.name), f"--teacher {settings.name}"
        self.server = Server(remote, KEY, self.place) if remote else None
        self.target, self.identity = None, [settings.name, None]
        self.name = remote.name if remote else short_path(settings.name)
        self.reused, self.folder = 0, Path()
        if remote is None:
            spec = BaseModelSpec(**settings.model_dump(include={"name", "revision", "trust_remote_code"}))
            self.target = Target(spec, Runtime(**runtime.model_dump(include={"device", "precision", "fast_path"})))
            self.target.quantization = settings.quantization
            self.identity = [self.target.blueprint.fingerprint(), repr([settings.quantization, self.target.prompting])]

    @property
    def knows_labels(self) -> bool:
        return bool(self.target and self.target.prompting.answers and self.target.prompting.answers.labels)

    def _ask_server(self, prompts: dict[str, _Request], form: Form, keep: Keep, count: Callable[[int], None]) -> None:
        problems: list[str] = []  # Those since the last answer.
        answered, lock = self.reused, threading.Lock()

        def ask(key: str) -> None:
            nonlocal answered
            assert self.server is not None
            if len(problems) >= (MOST_FAILURES_IN_A_ROW if answered else AT_ONCE):
                keep(key, Written("", False, f"it was not asked, after so many failures in a row ({problems[-1]})"))
                return
            keep(key, written := self.server.ask(_body(prompts[key].prompt), form.most_tokens))
            with lock:
                answered += not written.problem
                problems[:] = [*problems, written.problem] if written.problem else []

        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            # The keys are digests. In their order, many failures in a row mean that nearly all would fail.
            for done, future in enumerate(as_completed([pool.submit(ask, key) for key in sorted(prompts)]), 1):
                future.result()
                count(done)
        finally:
            pool.shutdown(cancel_futures=True)  # Those under way are paid for, so they are waited for and kept.
        if not answered:
            problem, _ = Counter(problems).most_common(1)[0]
            fix = MORE_TOKENS if problem.startswith(SPENT_THINKING) else "Check that this model takes such prompts."
            raise InputError(self.place, f"refuses or fails every prompt ({problem}).", fix)

    def _ask_model(self, prompts: dict[str, _Request], form: Form, keep: Keep, count: Callable[[int], None]) -> None:
        assert self.target is not None
        responder, sampling = Responder(self.target), Sampling(form.most_tokens)
        prompting, vocabulary, context = responder.prompting, responder.vocabulary, self.target.context
        paths = [(*vocabulary.encode(label), *prompting.stop_tokens[:1]) for label in form.labels]
        tree = LabelTree(paths) if paths and not self.knows_labels else None

        def job_for(request: _Request) -> Job:
            tokens = prompting.tokens(request.prompt.turns, vocabulary, request.prompt.tools)
            job = responder.free_job(tokens, sampling) if request.grammar else responder.job(tokens, sampling)
            if request.grammar:
                with suppress(ConstraintError):
                    job = responder.free_job(tokens, sampling, responder.grammars.constraint(request.grammar))
            elif tree:
                job = LabelSearch(tokens, job.sampling, job.decode, tree)
            if len(tokens) >= context:
                job.fail(f"the prompt is longer than the teacher's {context:,} positions")
            return job

        jobs = responder.engine.in_order(map(job_for, prompts.values()))
        for done, (job, key) in enumerate(zip(jobs, prompts, strict=True), 1):
            keep(key, Written(job.text.strip(), job.finish == "stop", job.problem))
            count(done)

    def answers(self, prompts: Sequence[Conversation], form: Form, progress: Progress) -> list[Written]:
        held_to = form.labels if self.target else None
        self.folder = cache_folder("answers") / f"v{VERSION}-{digest([self.identity, held_to])}"
        journal, keys = _Journal(self.folder, form.most_tokens), [digest(_body(prompt)) for prompt in prompts]
        requests = map(_Request, prompts, form.grammars or [""] * len(prompts))
        lacking = {key: each for key, each in zip(keys, requests, strict=True) if key not in journal.known}
        self.reused = sum(key not in lacking for key in keys)
        if lacking:
            progress("Asking the teacher")
            count = counting(progress, "Asking the teacher", len(lacking))
            (self._ask_server if self.server else self._ask_model)(lacking, form, journal.keep, count)
        if lacking and self.target:
            gc.collect()
            release_freed_memory()
            empty_cache(self.target.way_to_load().device)
        return [journal.known[key] for key in keys]

    def notices(self) -> list[str]:
        """Nothing shows that the model behind an address has changed."""
        if not (self.server and self.reused):
            return []
        return [f"{self.reused:,} of the teacher's answers were cached. To ask for them anew, remove {self.folder}."]
