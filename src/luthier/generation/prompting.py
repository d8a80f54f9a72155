"""How a model was prompted in training. Stored beside it, so that chat and exports prompt and stop the same way."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from luthier import migrations
from luthier.data.chat import saved_template
from luthier.data.chat.format import MARK, Tools
from luthier.data.chat.prompt_template import PromptTemplate, load_template
from luthier.data.chat.vocabulary import TextBytes, Vocabulary
from luthier.data.corpus.preparing import Corpus
from luthier.data.corpus.store import answer_key
from luthier.data.rows import BadRow, TrainedColumns
from luthier.data.samples import Conversation, Turn
from luthier.display import short_path
from luthier.errors import InputError
from luthier.recipe.schema import Recipe
from luthier.runs.moves import run_holding
from luthier.storage import read_json, read_stored, write_json
from luthier.tasks import load_task
from luthier.tasks.confidence import Calibration
from luthier.tasks.task import Task

FILE_NAME, VERSION = "luthier.json", 1
Tokens = tuple[int, ...]
DECODING_KEYS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size")
"""The base model's own ways to decode. The verdict is on greedy answers."""
Style = Literal["chat", "template", "text", "tokens", "encoder"]
STYLES = {"template": "template", "text": "text", "continuations": "text", "tokens": "tokens", "pairs": "tokens"}


def _stop_tokens(style: Style, vocabulary: Vocabulary) -> tuple[int, ...]:
    tokenizer = vocabulary.tokenizer
    turn_end = [tokenizer.convert_tokens_to_ids(vocabulary.chat.end_token)] if style == "chat" else []
    return tuple(token for token in dict.fromkeys([*turn_end, tokenizer.eos_token_id]) if token is not None)


def reply_text(vocabulary: Vocabulary, tokens: Sequence[int], stop_tokens: Sequence[int]) -> str:
    return vocabulary.decode(tokens[:-1] if len(tokens) and tokens[-1] in stop_tokens else tokens)


def decoder_after(prompt: Sequence[int], vocabulary: Vocabulary) -> Callable[[list[int]], str]:
    """From tokens to the text that they add to the prompt's. Decoded alone, they may lose a leading space."""
    before = list(prompt[-1:])
    return lambda tokens: vocabulary.decode(before + tokens).removeprefix(vocabulary.decode(before))


def _label_tokens(corpus: Corpus, stops: Sequence[int]) -> tuple[Tokens, ...]:
    """Where a prompt does not end at a token's edge, a label's tokens are not those that it has alone."""
    table, found = corpus.in_file_order.table, []
    last_of_answer = dict(zip(table.index["answer"].tolist(), range(len(table.index)), strict=True))
    for position in (last_of_answer.get(answer_key(label)) for label in corpus.task.choices):
        if position is not None:
            example = table.example(position)
            found.append(tuple(example.tokens[slice(*example.last_answer)].tolist()))
    return tuple(sorted(each for each in found if each[-1] in stops))  # The others were cut at the length limit.


class PromptTooLong(InputError):
    """It leaves the model no room to reply."""


@dataclass(frozen=True)
class Prompting:
    style: Style
    stop_tokens: tuple[int, ...]
    system: str | None = None
    template: PromptTemplate | None = None
    columns: TrainedColumns = TrainedColumns()  # noqa: RUF009 (it is immutable)
    task: Task | None = None
    """`None` for a model from elsewhere."""
    label_tokens: tuple[Tokens, ...] = ()
    """Those of the task's choices as they were trained, through their stop tokens."""
    max_length: int | None = None
    """The length limit, if training cut prompts to fit it. Of an encoder, its window."""
    calibration: Calibration | None = field(default=None, repr=False)
    """For the model's confidence. It changes no answer."""
    tools: Tools = ()
    """Those that every row offered. They are the default, except in the server, whose caller says which it can run."""

    @classmethod
    def of(cls, recipe: Recipe, vocabulary: Vocabulary, corpus: Corpus, max_length: int | None = None) -> "Prompting":
        tally = corpus.tally
        if isinstance(vocabulary, TextBytes):
            columns = tally.columns._replace(extras=())
            return cls("encoder", (vocabulary.END,), columns=columns, task=corpus.task, max_length=max_length)
        styles = [STYLES.get(name, "chat") for name, _ in tally.shapes]
        style: Style = next(each for each in ("chat", "template", "text", "tokens") if each in styles)
        common_system = tally.system_prompts[0] if len(tally.system_prompts) == 1 else None
        system = recipe.data.system if common_system is None else common_system
        name = recipe.data.prompt_template
        template = load_template(name) if name and style == "template" else None
        stops = _stop_tokens(style, vocabulary)
        if style not in ("chat", "template"):
            return cls(style, stops, task=corpus.task)
        cut_to = max_length if tally.has_cut_prompts else None
        tools = tuple(json.loads(tally.tool_lists[0])) if len(tally.tool_lists) == 1 else ()
        labels = _label_tokens(corpus, stops)
        return cls(style, stops, system, template, tally.columns, corpus.task, labels, cut_to, tools=tools)

    @classmethod
    def load(cls, folder: Path, vocabulary: Vocabulary) -> "Prompting":
        """How the model in a folder is prompted. One from elsewhere chats if it has a template."""
        if not (folder / FILE_NAME).is_file() and isinstance(vocabulary, TextBytes):
            cause = "is an encoder that Luthier has not trained, so it has no task to answer."
            fix = "Train it first, with --model. If it is a trained one on the Hub, download it and name its folder."
            raise InputError(short_path(folder), cause, fix)
        if not (folder / FILE_NAME).is_file():
            style: Style = "chat" if vocabulary.has_own_template else "text"
            return cls(style, _stop_tokens(style, vocabulary))
        stored = read_stored(folder / FILE_NAME, "Restore it from a copy, or from one of the run's checkpoints.")
        if stored["version"] > VERSION:
            raise InputError(folder, "was written by a newer Luthier.", "Upgrade Luthier.")
        saved = stored["template"]
        template = saved and PromptTemplate(tuple(saved["variables"]), saved["prompts"])
        run = run_holding(folder) if "task" not in stored else None
        record = run.record if run and folder == run.output else {}
        data = dict(run.last_stage.data) if run else {}
        stored = migrations.saved_model(stored, record, data, vocabulary.decode)
        return cls(
            style=stored["style"],
            stop_tokens=tuple(stored["stop_tokens"]),
            system=stored["system"],
            template=template,
            columns=TrainedColumns(**stored["columns"]),
            task=stored["task"] and load_task(stored["task"]),
            label_tokens=tuple(map(tuple, stored["label_tokens"])),
            max_length=stored.get("max_length"),
            calibration=Calibration.load(stored["calibration"]) if stored.get("calibration") else None,
            tools=tuple(stored.get("tools", ())),
        )

    @classmethod
    def for_chat(cls, vocabulary: Vocabulary) -> "Prompting":
        return cls("chat", _stop_tokens("chat", vocabulary))

    def labels(self, vocabulary: Vocabulary) -> list[Tokens]:
        """The tokens of each of the task's choices, also of those that only an earlier run has trained."""
        trained = {reply_text(vocabulary, tokens, self.stop_tokens).strip() for tokens in self.label_tokens}
        others = [label for label in (self.task.choices if self.task else ()) if label not in trained]
        texts = [self.space_before_reply(vocabulary) + vocabulary.escape(label) for label in others]
        return [*self.label_tokens, *((*vocabulary.encode(text), self.stop_tokens[0]) for text in texts)]

    @property
    def answers_prompts(self) -> bool:
        """As opposed to going on with a text or with token ids."""
        return self.style in ("chat", "template", "encoder")

    @property
    def layout_notes(self) -> list[str]:
        """For whoever types a prompt. A classifier answers confidently also when its columns are joined otherwise."""
        if len(self.columns.prompts) < 2 or self.template or not (self.task and self.task.suits_an_encoder):
            return []
        layout = json.dumps(self.columns.layout, ensure_ascii=False)
        return [f"It was trained on several columns. Give it each row as one text, laid out as {layout}."]

    def chat_template(self, vocabulary: Vocabulary) -> saved_template.Templates:
        """The template with which any other tool prompts the model as `text` does."""
        if self.style == "chat":
            return saved_template.for_chat(vocabulary.chat, self.system)
        if self.template:
            tokenizer, start = vocabulary.tokenizer, vocabulary.start_text
            return saved_template.for_prompt_template(tokenizer, self.template, self.system, start)
        own: saved_template.Templates = vocabulary.tokenizer.chat_template
        return own

    def save_tokenizer(self, folder: Path, vocabulary: Vocabulary) -> None:
        vocabulary.with_chat_template(self.chat_template(vocabulary)).save(folder)

    def save_for_other_tools(self, folder: Path, vocabulary: Vocabulary) -> None:
        """Make the model in the folder prompt, decode and stop as it did for its verdict, wherever it is loaded."""
        self.save_tokenizer(folder, vocabulary)
        path = folder / "generation_config.json"
        if path.is_file():
            settings = {key: value for key, value in read_json(path).items() if key not in DECODING_KEYS}
            write_json(path, settings | {"do_sample": False})

    def save(self, folder: Path, vocabulary: Vocabulary) -> None:
        self.save_for_other_tools(folder, vocabulary)
        records: dict[str, Any] = {"columns": self.columns._asdict(), "task": self.task and self.task.stored()}
        records["calibration"] = self.calibration and self.calibration.stored()
        write_json(folder / FILE_NAME, {"version": VERSION, **asdict(replace(self, calibration=None)), **records})

    def with_system(self, system: str | None) -> "Prompting":
        return self if system is None else replace(self, system=system)

    def text(self, turns: Sequence[Turn], vocabulary: Vocabulary, tools: Tools = ()) -> str:
        """What the model reads before it replies to the last turn. Only a chat remembers earlier turns."""
        if self.style == "chat":
            system = [Turn("system", self.system)] if self.system is not None and turns[0].role != "system" else []
            try:
                return vocabulary.chat.prompt(Conversation([*system, *turns], list(tools)))
            except BadRow as error:
                raise InputError(f"{error}.") from None
        if not self.template:
            return turns[-1].content.strip() if self.style == "encoder" else turns[-1].content
        filled = self.template.fill({self.template.variables[0]: vocabulary.escape(turns[-1].content)})
        return f"{self.system}\n\n{filled}" if self.system else filled

    def message(self, prompt: Sequence[int], vocabulary: Vocabulary) -> str:
        """A prompt's last message, without the template around it."""
        text = vocabulary.decode(prompt)
        if self.style not in ("chat", "template"):
            return text.removeprefix(vocabulary.start_text)
        before, _, after = self.text([Turn("user", MARK)], vocabulary).partition(MARK)
        if self.style == "chat":
            opening = before.rpartition(vocabulary.chat.end_token)[2]
        else:
            opening = "".join(re.split(r"(?<=\n)(?=.)", before)[-1:])
        text = text.removesuffix(after)
        if vocabulary.sees_pictures:  # SmolVLM writes no space between "User:" and a picture.
            opening = opening.removesuffix(" ")
        return (text.rpartition(opening)[2] if opening.strip() else text).strip()

    def decoder(self, prompt: Sequence[int], vocabulary: Vocabulary) -> Callable[[list[int]], str]:
        """From a reply's tokens to its text."""
        if self.style != "chat":
            return decoder_after(prompt, vocabulary)
        decode = decoder_after([], vocabulary)
        space = self.space_before_reply(vocabulary)
        return (lambda tokens: decode(tokens).removeprefix(space)) if space else decode

    def space_before_reply(self, vocabulary: Vocabulary) -> str:
        return vocabulary.chat.space_before_answer if self.style == "chat" else ""

    def given_ids(self, turns: Sequence[Turn], vocabulary: Vocabulary) -> list[int]:
        """For a model that was trained on token ids, those that the last turn lists."""
        words = turns[-1].content.replace(",", " ").strip("[] ").split() if self.style == "tokens" else []
        return [int(word) for word in words] if all(x.isdecimal() and int(x) < vocabulary.size for x in words) else []

    def encode(self, text: str, vocabulary: Vocabulary, limit: int | None = None) -> list[int]:
        """A prompt's tokens. One that is far past the limit is refused before all of it is tokenized."""
        if limit and vocabulary.is_surely_longer(text, limit):
            cause = f"The prompt has {len(text):,} characters, which is far more than the limit of {limit:,} tokens."
            raise PromptTooLong(cause=cause)
        try:
            tokens = vocabulary.encode(text)
        except BadRow as error:
            raise InputError(f"{error}.") from None
        return tokens if self.style == "chat" else list(vocabulary.with_start(tokens).tolist())

    def tokens(
        self, turns: Sequence[Turn], vocabulary: Vocabulary, tools: Tools = (), limit: int | None = None
    ) -> list[int]:
        return self.given_ids(turns, vocabulary) or self.encode(self.text(turns, vocabulary, tools), vocabulary, limit)


SYSTEM, TOOL = f"{MARK}System", f"{MARK}Tool"
"""Where the system prompt and the list of tools go in an opening."""
ARGUMENTS = {"key": "value"}
DEFINITION = {"name": "probe", "description": "A tool", "parameters": {"type": "object", "properties": {}}}


class Frame(NamedTuple):
    opening: str
    """Before the first question, with the system prompt of training or the template's own."""
    around_system: tuple[str, str] | None
    before_earlier_answer: str
    after_answer: str
    before_reply: str


class ToolFrame(NamedTuple):
    openings: tuple[str, str]
    """Before the first question: with a system prompt of the caller's, and without."""
    between_tools: str
    wraps_tools: bool
    """Whether a definition is written inside {"type": "function", "function": ...}."""
    after_text: str
    """Between an answer's text and its calls."""
    before_name: str
    before_arguments: str
    between_calls: str
    before_result: str
    between_results: str
    before_answer: str
    """After the last result."""
    before_reply: str


def adds_start(vocabulary: Vocabulary, prompting: Prompting) -> bool:
    start = vocabulary.start_text
    if start and prompting.style == "chat":
        return prompting.text([Turn("user", "?")], vocabulary).startswith(start)
    return bool(start)


def _rendered(prompting: Prompting, vocabulary: Vocabulary, turns: list[Turn], tools: Tools = ()) -> str:
    text = prompting.text(turns, vocabulary, tools)
    return text.removeprefix(vocabulary.start_text) if adds_start(vocabulary, prompting) else text


def frame_of(prompting: Prompting, vocabulary: Vocabulary) -> Frame:
    def pieces(*roles: str) -> list[str]:
        return _rendered(prompting, vocabulary, [Turn(role, MARK) for role in roles]).split(MARK)

    opening, *_, before_reply = pieces("user")
    if prompting.style != "chat":
        return Frame(opening, None, "", "", before_reply)
    longer, with_system = pieces("user", "assistant", "user"), pieces("system", "user")
    return Frame(opening, (with_system[0], with_system[1]), longer[-3], longer[-2], before_reply)


def _tool_openings(prompting: Prompting, vocabulary: Vocabulary) -> tuple[tuple[str, str], str, bool]:
    tool, question = {"type": "function", "function": DEFINITION}, Turn("user", f"{MARK}Question")
    with_system, without = (
        _rendered(prompting, vocabulary, turns, [tool, tool]).partition(question.content)[0]
        for turns in ([Turn("system", SYSTEM), question], [question])
    )
    spellings = [(json.dumps(each, indent=indent), each is tool) for each in (tool, DEFINITION) for indent in (None, 4)]
    written, wraps = next((each for each in spellings if each[0] in without), spellings[0])
    _, between, _ = without.split(written)
    listing = written + between + written
    return (with_system.replace(listing, TOOL), without.replace(listing, TOOL)), between, wraps


def _tool_frame(prompting: Prompting, vocabulary: Vocabulary) -> ToolFrame:
    def pieces(calls: int, *later: Turn, text: str = "") -> list[str]:
        call = {"type": "function", "function": {"name": MARK, "arguments": ARGUMENTS}}
        turns = [Turn("user", MARK), Turn("assistant", text, tool_calls=[call] * calls), *[Turn("tool", MARK)] * calls]
        return _rendered(prompting, vocabulary, [*turns, *later]).replace(json.dumps(ARGUMENTS), MARK).split(MARK)[1:]

    opening, before_arguments, before_result, before_reply = pieces(1)
    before_answer = pieces(1, Turn("assistant", MARK), Turn("user", MARK))[3]
    between_calls = between_results = "\n"
    if vocabulary.chat.abilities.several_calls or not vocabulary.chat.abilities.tool_calls:
        _, _, between_calls, _, _, between_results, _ = pieces(2)
    before_text = frame_of(prompting, vocabulary).before_earlier_answer
    before_name = opening.removeprefix(before_text if opening.startswith(before_text) else before_text.rstrip())
    with_text = pieces(1, text=MARK)
    after_text = with_text[1].removesuffix(before_name) if len(with_text) == 5 else ""
    calls = (after_text, before_name, before_arguments, between_calls, before_result, between_results)
    return ToolFrame(*_tool_openings(prompting, vocabulary), *calls, before_answer, before_reply)


def tool_frame_of(prompting: Prompting, vocabulary: Vocabulary) -> ToolFrame | None:
    """The fixed text around tools and calls. `None` unless they are JSON with nothing else that varies."""
    try:
        return _tool_frame(prompting, vocabulary) if prompting.style == "chat" else None
    except (ValueError, IndexError, InputError):  # The text does not fall into the pieces above.
        return None
