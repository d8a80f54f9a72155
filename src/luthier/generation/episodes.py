"""Episodes: a model replies, its calls are run, and it reads their results and goes on, until it answers.

The ids that the model has sampled are joined with those of the results, since their text may be tokenized otherwise.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np

from luthier.data.chat.format import MARK, QUESTION
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.rows import BadRow
from luthier.data.samples import Conversation, Turn, as_messages
from luthier.errors import InputError, RunError
from luthier.generation.constraints import CallFormat
from luthier.generation.engine import Engine
from luthier.generation.jobs import SampledJob, Sampling
from luthier.generation.prompting import Prompting, tool_frame_of
from luthier.generation.user_code import Caller, UserCode, definitions_of, named_in
from luthier.recipe.schema import Episodes
from luthier.sequences.rows import Asked, Example

Ending = Literal["answered", "cut off", "out of turns", "out of room"]
QUICK_TOOL_SECONDS = 0.01
"""Waiting this long for a call keeps a prompt's episodes in step, so that they read their results in one pass."""


class Toolbox:
    """A run's tools and environment, loaded."""

    def __init__(self, settings: Episodes, definitions: Sequence[dict[str, Any]], most_tokens: int) -> None:
        """`most_tokens` is for a whole episode, with its prompt."""
        self.settings, self.definitions, self.most_tokens = settings, list(definitions), most_tokens
        self.code, self.numbers = UserCode(), count()
        loaded = [self.code.load(key, given, settings.seconds, kind) for key, given, kind in named_in(settings)]
        self.own_reward = str(settings.environment).rpartition(":")[2] if any(loaded) else None
        """The environment's name, if it scores its episodes."""

    def caller(self, place: str, what: str) -> Caller:
        return Caller(place, what, self.settings.seconds, "episodes.seconds")

    @property
    def description(self) -> str:
        names = ", ".join(each["function"]["name"] for each in self.definitions) or "none"
        return f"{names}; an episode has up to {self.settings.max_turns} replies and {self.most_tokens:,} tokens"


def tool_settings(settings: Episodes, definitions: Sequence[dict[str, Any]] | None = None) -> dict[str, Any]:
    """What reading the data needs to know of the tools."""
    if not settings.are_on:
        return {}
    tools = tuple(definitions_of(settings) if definitions is None else definitions)
    return {"tools": tools, "has_environment": bool(settings.environment)}


def call_format_of(prompting: Prompting, vocabulary: Vocabulary) -> CallFormat:
    frame = tool_frame_of(prompting, vocabulary)
    if not (frame and frame.before_name.strip() and vocabulary.chat.end_token in frame.before_result):
        cause = "Episodes need a chat template that writes a tool call as JSON, and this model has none."
        raise InputError(cause=cause, fix="Pick another model, or give such a template with --template.")
    return CallFormat(frame, vocabulary.chat.end_token)


class Start(NamedTuple):
    """A prompt to play episodes from."""

    row: Asked
    seed: int
    """For the environment and the tools. All of the prompt's episodes have it."""
    samplings: Sequence[Sampling]
    """One for each episode."""


class Reply(NamedTuple):
    prompt: list[int]
    tokens: list[int]


@dataclass(eq=False)
class Episode:
    number: int
    start: Start
    sampling: Sampling
    opening: list[Turn]
    """The prompt, with what the environment has added."""
    turns: list[Turn] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    job: SampledJob | None = None
    """That of its latest reply, until it ends."""
    requests: list[int] = field(default_factory=list)
    """The calls that it waits for."""
    failed_calls: int = 0
    ending: Ending | None = None
    answer: str = ""
    """Its last reply, unless that is a call."""

    @property
    def calls(self) -> int:
        return sum(len(turn.tool_calls) for turn in self.turns)

    @property
    def sampled_tokens(self) -> list[int]:
        return [token for reply in self.replies for token in reply.tokens]

    @property
    def ids(self) -> list[int]:
        """All that follows its first prompt, as the model last read it."""
        return (
            [*self.replies[-1].prompt, *self.replies[-1].tokens][len(self.replies[0].prompt) :] if self.replies else []
        )

    def examples(self) -> list[Example]:
        """One, unless the template has rewritten earlier turns. A token is trained where it was drawn."""
        branches: list[tuple[list[int], list[float]]] = []
        for prompt, sampled in self.replies:
            goes_on = bool(branches) and prompt[: len(branches[-1][0])] == branches[-1][0]
            weights = branches.pop()[1] if goes_on else []
            branches.append((prompt + sampled, weights + [0.0] * (len(prompt) - len(weights)) + [1.0] * len(sampled)))
        return [Example(np.array(tokens, np.int32), np.array(weights, np.float32)) for tokens, weights in branches]

    def messages(self) -> list[dict[str, Any]]:
        pairs = zip(as_messages(self.turns), self.turns, strict=True)
        return [message | ({"reasoning_content": x.reasoning} if x.reasoning else {}) for message, x in pairs]

    def transcript(self) -> str:
        return "\n".join(line for turn in self.turns for line in lines_of(turn))


def lines_of(turn: Turn) -> list[str]:
    """A reply or a result, for people to read."""
    if turn.role == "tool":
        return [f"-> {turn.content}"]
    functions = (call["function"] for call in turn.tool_calls)
    calls = [f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    return [turn.content.strip()] * bool(turn.content.strip()) + calls


def _turn_of(message: dict[str, Any]) -> Turn:
    extras: dict[str, str] = {key: message[key] for key in ("name", "tool_call_id") if key in message}
    return Turn(message["role"], message["content"], tool_calls=message.get("tool_calls", []), extras=extras)


class Player:
    def __init__(
        self,
        engine: Engine,
        prompting: Prompting,
        toolbox: Toolbox,
        on_turn: Callable[[Turn], None] = lambda _: None,
    ) -> None:
        self.engine, self.prompting, self.toolbox, self.on_turn = engine, prompting, toolbox, on_turn
        self.vocabulary = engine.model.model_spec.vocabulary
        self.form = call_format_of(prompting, self.vocabulary)

    def _text(self, episode: Episode, turns: list[Turn]) -> str:
        try:
            return self.vocabulary.chat.prompt(Conversation(turns, self.toolbox.definitions))
        except BadRow as error:
            raise RunError(f"{episode.start.row.place}: {error}.") from None

    def _end(self, episode: Episode, ending: Ending) -> None:
        if episode.job:
            episode.job.keeps_cache = False
        episode.ending, episode.job = ending, None

    def _ask_for_reply(self, episode: Episode, prompt: list[int] | None) -> None:
        room = self.toolbox.most_tokens - len(prompt) if prompt else 0
        if prompt is None or room <= 0:
            self._end(episode, "out of room")
            return
        own, decode = episode.sampling, self.prompting.decoder(prompt, self.vocabulary)
        seed = None if own.seed is None else [*np.ravel(own.seed).tolist(), len(episode.replies)]
        limits = {"max_new_tokens": min(own.max_new_tokens, room), "stop_tokens": self.prompting.stop_tokens}
        job = SampledJob(prompt, replace(own, seed=seed, **dict[str, Any](limits)), decode)
        job.keeps_cache = True
        self.engine.add(job, after=episode.job)
        episode.job = job

    def _encoded(self, text: str) -> list[int] | None:
        is_too_long = self.vocabulary.is_surely_longer(text, self.toolbox.most_tokens)
        return None if is_too_long else self.vocabulary.encode(text)

    def _begin(self, start: Start) -> list[Episode]:
        toolbox, row, episodes = self.toolbox, start.row, []
        prompts: dict[str, list[int] | None] = {}
        for sampling in start.samplings:
            episode = Episode(next(toolbox.numbers), start, sampling, list(map(_turn_of, row.turns)))
            if toolbox.settings.environment:
                caller, cells = (
                    toolbox.caller(row.place, "the environment's reset"),
                    {"prompt": row.turns} | row.columns,
                )
                seen = toolbox.code.ask(caller, "reset", episode=episode.number, row=cells, seed=start.seed)
                episode.opening[-1].content += seen
            if (last := episode.opening[-1].content) not in prompts:
                prompts[last] = self._encoded(self._text(episode, episode.opening))
            self._ask_for_reply(episode, prompts[last])
            episodes.append(episode)
        return episodes

    def _note(self, episode: Episode, turn: Turn) -> None:
        episode.turns.append(turn)
        self.on_turn(turn)

    def _read_reply(self, episode: Episode, job: SampledJob) -> None:
        if job.problem:
            raise RunError(f"No answer could be sampled: {job.problem}.")
        episode.replies.append(Reply(job.prompt, job.tokens))
        thought, has_thought, said = job.text.rpartition("</think>")
        text, calls = self.form.read(said) if job.finish == "stop" else (said, [])
        if not calls:
            episode.answer = "" if self.form.tries_a_call(said) else job.text
            self._note(episode, Turn("assistant", job.text))
            self._end(episode, "answered" if job.finish == "stop" else "cut off")
            return
        functions = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]
        reasoning = thought.strip().removeprefix("<think>").strip() if has_thought else ""
        made = [{"type": "function", "function": each} for each in functions]
        for number, call in enumerate(calls, episode.calls):
            caller, seed = (
                self.toolbox.caller(episode.start.row.place, f"the tool {call.name:.60}"),
                f"{episode.start.seed} {number}",
            )
            request = {"episode": episode.number, "seed": seed, **call._asdict()}
            episode.requests.append(self.toolbox.code.send(caller, "call", **request))
        self._note(episode, Turn("assistant", text.strip(), reasoning=reasoning, tool_calls=made))

    def _next_prompt(self, episode: Episode, results: list[Turn]) -> list[int] | None:
        job, end_token = episode.job, self.vocabulary.chat.end_token
        assert job is not None
        if "</think>" in job.text:
            whole = self._text(episode, [*episode.opening, *episode.turns])
            if whole.count("</think>") < self.vocabulary.decode(job.context).count("</think>"):
                return self._encoded(whole)  # The template drops earlier reasoning, as it will wherever this is served.
        names = [each.extras["name"] for each in results]
        calls = [{"type": "function", "function": {"name": name, "arguments": {"key": MARK}}} for name in names]
        stand_in = self._text(episode, [QUESTION, Turn("assistant", "", tool_calls=calls), *results])
        after_reply = self._encoded(end_token + stand_in.partition(MARK)[2].partition(end_token)[2])
        return after_reply and job.context + after_reply[1:]

    def _read_results(self, episode: Episode) -> None:
        found, results = self.toolbox.code.results, []
        for call, request in zip(episode.turns[-1].tool_calls, episode.requests, strict=True):
            result = found.pop(request)
            episode.failed_calls += result["failed"]
            results.append(Turn("tool", result["text"], extras={"name": call["function"]["name"]}))
            self._note(episode, results[-1])
        episode.requests = []
        if len(episode.replies) >= self.toolbox.settings.max_turns:
            self._end(episode, "out of turns")
        else:
            self._ask_for_reply(episode, self._next_prompt(episode, results))

    def _move_on(self, episodes: Sequence[Episode]) -> None:
        """One pass for those that write, while the others wait for their tools."""
        code, writing = self.toolbox.code, [each for each in episodes if not (each.ending or each.requests)]
        if writing:
            self.engine.step()
        for episode in writing:
            if episode.job and episode.job.finish:
                self._read_reply(episode, episode.job)
        waiting = [each for each in episodes if each.requests]

        def ready() -> list[Episode]:
            return [each for each in waiting if all(request in code.results for request in each.requests)]

        if any(each.requests for each in writing):
            code.collect(QUICK_TOOL_SECONDS)
        elif waiting and not ready():
            code.collect(0 if writing and self.engine.has_work else None)
        for episode in ready():
            self._read_results(episode)

    def play(self, starts: Sequence[Start]) -> Iterator[tuple[int, list[Episode]]]:
        """Each start's place and episodes, as soon as they have ended. Their environments last until the next."""
        upcoming, playing, toolbox = deque(enumerate(starts)), dict[int, list[Episode]](), self.toolbox
        try:
            while upcoming or playing:
                while upcoming and sum(map(len, playing.values())) < self.engine.batch.most_rows:
                    at, start = upcoming.popleft()
                    playing[at] = self._begin(start)
                self._move_on([episode for episodes in playing.values() for episode in episodes])
                for at in [at for at, episodes in playing.items() if all(each.ending for each in episodes)]:
                    yield at, (episodes := playing.pop(at))
                    if toolbox.settings.environment:
                        caller = toolbox.caller(starts[at].row.place, "the environment")
                        toolbox.code.ask(caller, "forget", episodes=[each.number for each in episodes])
        finally:
            self.engine.abandon()
