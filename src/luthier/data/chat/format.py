"""A tokenizer's chat template, and what it can render, which is found by trying it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from luthier.data.chat.control_tokens import TurnEscaper
from luthier.data.chat.fallbacks import Abilities, fit_to_template
from luthier.data.pictures import Picture, as_parts, pictures_in
from luthier.data.rows import BadRow, Tally, TypedNumber, json_text
from luthier.data.samples import Conversation, Turn
from luthier.errors import InputError, first_line

MARK = "LuthierProbeText"
HIDDEN_THINK_END = "\ue000think\ue000"
FIRST_STAND_IN = 739_184_652_000_000
QUESTION, ANSWER = Turn("user", "Question"), Turn("assistant", "Answer")
ESCAPED = "The text is read as plain text where it spells a control token"
Tools = Sequence[dict[str, Any]]


def _with_stand_ins(value: Any, spellings: dict[str, str]) -> Any:
    """The value with stand-ins for numbers such as 4.50, which a template would print as 4.5."""
    if isinstance(value, dict):
        return {key: _with_stand_ins(item, spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_stand_ins(item, spellings) for item in value]
    if isinstance(value, TypedNumber) and value.spelling != repr(float(value)):
        stand_in = FIRST_STAND_IN + len(spellings)
        spellings[str(stand_in)] = value.spelling
        return stand_in
    return value


def probe_calls(*arguments: str, identity: str | None = "probe1234") -> Turn:
    """A turn with one call for each argument."""
    calls: list[dict[str, Any]] = [
        {"type": "function", "function": {"name": "probe", "arguments": {"key": each}}} for each in arguments
    ]
    return Turn("assistant", "", tool_calls=[{"id": identity, **call} if identity else call for call in calls])


def _direct_renderer(tokenizer: Any) -> Callable[..., str] | None:
    """The compiled template, to call without Transformers' checks and copies, which take as long as rendering does.

    `None` unless it gives what `apply_chat_template` gives.
    """
    messages = [{"role": role, "content": f"{MARK} {role}"} for role in ("user", "assistant", "user")]
    try:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        template = _compile_jinja_template(tokenizer.get_chat_template())
        render = partial(template.render, **tokenizer.special_tokens_map, tools=None, documents=None)
        for reply in (False, True):
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=reply, tokenize=False)
            if render(messages=messages, add_generation_prompt=reply) != expected:
                return None
    except Exception:  # The function is not public, and a template may raise anything.
        return None
    return render


class ChatFormat:
    def __init__(self, tokenizer: Any, picture_token: int | None = None) -> None:
        self._picture_token = picture_token
        self.tokenizer, self._render_directly = tokenizer, _direct_renderer(tokenizer)
        self._strips_thinking = self.takes_arguments_as_text = self.takes_parts = False
        if not self._shows([QUESTION, Turn("assistant", MARK)]):
            self.takes_parts = True  # Templates for pictures and text read content only as a list of parts.
            self.takes_parts = self._shows([QUESTION, Turn("assistant", MARK)])
        try:
            _, found, ending = self.render([QUESTION, Turn("assistant", MARK)]).partition(MARK)
        except BadRow as error:
            cause = f"for one question and answer, {error}."
            raise InputError(tokenizer.name_or_path, cause, "Use another, with --template.") from None
        if not found:
            raise InputError(tokenizer.name_or_path, "its chat template leaves out answers.", "Use --template.")
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        in_ending = [token for token in added if token in ending]
        end_token = min(in_ending, key=lambda token: (ending.index(token), -len(token)), default=None)
        self.lacks_end_token = end_token is None
        self.end_token: str = end_token or tokenizer.eos_token or ""
        self._after_end_token = ending.partition(end_token)[2] if end_token else ""
        self.takes_arguments_as_text = not self._writes_calls()
        self.abilities = self._find_abilities()
        self._strips_thinking = not self._shows([QUESTION, Turn("assistant", f"<think>\n{MARK}\n</think>\n\nAnswer")])
        turns = [Turn("system", MARK)] * self.abilities.system + [QUESTION, ANSWER, QUESTION]
        self._escape = TurnEscaper(tokenizer, self._tried(turns) + self.end_token)

    def _tried(self, turns: list[Turn], tools: Tools = ()) -> str:
        try:
            return self.render(turns, tools)
        except BadRow:
            return ""

    def _shows(self, turns: list[Turn], tools: Tools = ()) -> bool:
        return MARK in self._tried(turns, tools)

    def _writes_calls(self) -> bool:
        """Whether a call's arguments come out, and neither as Python prints a dict nor as JSON inside JSON."""
        text = self._tried([QUESTION, probe_calls(MARK)])
        return MARK in text and "{'key':" not in text and '\\"key\\"' not in text

    def _find_abilities(self) -> Abilities:
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
        tool = {"type": "function", "function": {"name": MARK, "description": "A tool", "parameters": parameters}}

        def tool_use(identity: str | None, name: str | None) -> str:
            links = {key: value for key, value in {"name": name, "tool_call_id": identity}.items() if value}
            result = Turn("tool", MARK, extras=links)
            return self._tried([QUESTION, probe_calls("value", identity=identity), result, ANSWER])

        tool_calls, linked = self._writes_calls(), tool_use("probe1234", "probe")
        return Abilities(
            system=self._shows([Turn("system", MARK), QUESTION, ANSWER]),
            tools=self._shows([QUESTION, ANSWER], [tool]),
            tool_calls=tool_calls,
            several_calls=self._tried([QUESTION, probe_calls(MARK, MARK)]).count(MARK) >= 2,
            tool_results=tool_calls and MARK in linked,
            calls_without_ids=tool_use(None, None) == linked
            and self._shows([QUESTION, probe_calls(MARK, identity=None)]),
            any_call_id=self._shows([QUESTION, probe_calls(MARK, identity="call_0")]),
            reasoning=self._shows([QUESTION, replace(ANSWER, reasoning=MARK)]),
        )

    def _message(self, turn: Turn, spellings: dict[str, str]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role, "content": turn.content, **turn.extras}
        for call in turn.tool_calls:
            arguments = call["function"]["arguments"]
            arguments = json_text(arguments) if self.takes_arguments_as_text else _with_stand_ins(arguments, spellings)
            function = call["function"] | {"arguments": arguments}
            message.setdefault("tool_calls", []).append(call | {"function": function})
        if turn.reasoning:
            message["reasoning_content"] = message["thinking"] = turn.reasoning
        return message

    def render(self, turns: Sequence[Turn], tools: Tools = (), *, for_reply: bool = False) -> str:
        hidden: dict[str, str] = {}
        messages = [self._message(turn, hidden) for turn in turns]
        if self._strips_thinking:
            messages[-1]["content"] = messages[-1]["content"].replace("</think>", HIDDEN_THINK_END)
            hidden[HIDDEN_THINK_END] = "</think>"
        pictures = pictures_in(turn.content for turn in turns) if self._picture_token is not None else []
        for message in messages:
            if pictures and pictures_in([message["content"]]):
                message["content"] = as_parts(message["content"], lambda _: {"type": "image"})
            elif self.takes_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        is_plain = not (tools or self.takes_parts or pictures) and all(len(each) == 2 for each in messages)
        try:
            if self._render_directly and is_plain:
                text = self._render_directly(messages=messages, add_generation_prompt=for_reply)
            else:
                text = self.tokenizer.apply_chat_template(
                    messages, tools=list(tools) or None, add_generation_prompt=for_reply, tokenize=False
                )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the model's chat template refuses the conversation: {first_line(error)}") from None
        for stand_in, original in hidden.items():
            text = text.replace(stand_in, original)
        return self._with_pictures(text, pictures) if pictures else text

    def _with_pictures(self, text: str, pictures: Sequence[Picture]) -> str:
        marker = self.tokenizer.convert_ids_to_tokens(self._picture_token)
        first, *others = text.split(marker)
        if len(others) != len(pictures):
            raise BadRow(f"the chat template writes {marker} {len(others)} times for {len(pictures)} pictures")
        return first + "".join(f"{picture}{after}" for picture, after in zip(pictures, others, strict=True))

    def fitted(self, conversation: Conversation, tally: Tally) -> Conversation:
        """The conversation as the template can take it, with any control token in its text escaped."""
        escaped = self._escape(conversation)
        if escaped != conversation:
            tally.note(ESCAPED)
        return fit_to_template(escaped, self.abilities, tally)

    def prompt(self, conversation: Conversation, tally: Tally | None = None) -> str:
        """The text after which the model replies, exactly as in training."""
        fitted = self.fitted(conversation, tally or Tally())
        return self.render(fitted.turns, fitted.tools, for_reply=True)

    @cached_property
    def space_before_answer(self) -> str:
        """After "Assistant:", the model writes a space that is the template's, and no part of its reply."""
        prompt = self.render([QUESTION], for_reply=True)
        return " " if self.render([QUESTION, Turn("assistant", MARK)]).startswith(f"{prompt} {MARK}") else ""

    def through_end_token(self, text: str) -> str:
        """A rendered conversation up to the token that ends its last answer."""
        if self.lacks_end_token:
            return text.rstrip() + self.end_token
        return text.removesuffix(self._after_end_token)
