"""Rendering conversations through a tokenizer's chat template, and finding the answers in the result.

No generation tags are needed: an answer is what the template adds between the prompt for a turn and the turn's end
token. What a template can render is found by trying it.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from luthier.data.chat_fallbacks import Abilities, fit_to_template
from luthier.data.rows import BadRow, Tally
from luthier.data.samples import Conversation, MarkedText, Span, Turn
from luthier.errors import InputError, first_line

MARK = "LuthierProbeText"
HIDDEN_THINK_END = "\ue000think\ue000"
THINK_TAGS = re.compile("</?think>")
Tools = Sequence[dict[str, Any]]


def _message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content, **turn.extras}
    if turn.tool_calls:
        message["tool_calls"] = turn.tool_calls
    if turn.reasoning:
        message["reasoning_content"] = message["thinking"] = turn.reasoning
    return message


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._strips_thinking = False
        question, answer = Turn("user", "Question"), Turn("assistant", "Answer")
        try:
            _, found, ending = self.render([question, Turn("assistant", MARK)]).partition(MARK)
        except BadRow as error:
            raise InputError(
                f"{tokenizer.name_or_path}: for one question and answer, {error}. Use --template."
            ) from None
        if not found:
            raise InputError(f"{tokenizer.name_or_path}: its chat template leaves out answers. Use --template.")
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        end_token = min(
            (token for token in added if token in ending), key=lambda t: (ending.index(t), -len(t)), default=None
        )
        self._lacks_end_token = end_token is None
        self.end_token: str = end_token or tokenizer.eos_token or ""
        self._after_end_token = ending.partition(end_token)[2] if end_token else ""

        def call(argument: str) -> Turn:
            function = {"name": "probe", "arguments": {"key": argument}}
            return Turn("assistant", "", tool_calls=[{"id": "probe1234", "type": "function", "function": function}])

        result = Turn("tool", MARK, extras={"name": "probe", "tool_call_id": "probe1234"})
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
        tool = {"type": "function", "function": {"name": MARK, "description": "A tool", "parameters": parameters}}
        tool_calls = self._shows([question, call(MARK)])
        self.abilities = Abilities(
            system=self._shows([Turn("system", MARK), question, answer]),
            tools=self._shows([question, answer], [tool]),
            tool_calls=tool_calls,
            tool_results=tool_calls and self._shows([question, call("value"), result, answer]),
            reasoning=self._shows([question, replace(answer, reasoning=MARK)]),
        )
        self._strips_thinking = not self._shows([question, Turn("assistant", f"<think>\n{MARK}\n</think>\n\nAnswer")])

    def _shows(self, turns: list[Turn], tools: Tools = ()) -> bool:
        try:
            return MARK in self.render(turns, tools)
        except BadRow:
            return False

    def render(self, turns: Sequence[Turn], tools: Tools = (), *, for_reply: bool = False) -> str:
        messages = [_message(turn) for turn in turns]
        if self._strips_thinking:
            messages[-1]["content"] = messages[-1]["content"].replace("</think>", HIDDEN_THINK_END)
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, add_generation_prompt=for_reply, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the model's chat template refuses the conversation: {first_line(error)}") from None
        return str(text.replace(HIDDEN_THINK_END, "</think>") if self._strips_thinking else text)

    def prompt(self, conversation: Conversation) -> str:
        """The text after which the model replies, exactly as in training."""
        fitted = fit_to_template(conversation, self.abilities, Tally())
        return self.render(fitted.turns, fitted.tools, for_reply=True)

    def _through_end_token(self, text: str) -> str:
        if self._lacks_end_token:
            return text.rstrip() + self.end_token
        return text.removesuffix(self._after_end_token) if self._after_end_token else text

    def _answer(self, conversation: Conversation, index: int, whole: str) -> tuple[str, Span]:
        """The text up to the end of one answer, and where the answer is in it."""
        turns, tools = conversation.turns, conversation.tools
        text = self._through_end_token(whole if index == len(turns) - 1 else self.render(turns[: index + 1], tools))
        prompt = self.render(turns[:index], tools, for_reply=True) if index else None
        if prompt is None or not text.startswith(prompt):
            before_answer = self.render([*turns[:index], Turn("assistant", MARK)], tools).rpartition(MARK)[0]
            prompt = os.path.commonprefix([before_answer, text])  # noqa: RUF071
        return text, Span(len(prompt), len(text), turns[index].weight)

    def _everything(self, conversation: Conversation, whole: str) -> MarkedText:
        text = self._through_end_token(whole)
        spans = [Span(0, len(text))]
        for index, turn in enumerate(conversation.turns):
            if turn.weight == 1:
                continue
            own_text, span = self._answer(conversation, index, whole) if turn.role == "assistant" else (None, None)
            if own_text and span and text.startswith(own_text):
                spans.append(span)
            elif said := THINK_TAGS.split(turn.content)[-1].strip():
                spans += [Span(*match.span(), turn.weight) for match in re.finditer(re.escape(said), text)]
        return MarkedText(text if self._lacks_end_token else whole, spans, templated=True)

    def mark(self, conversation: Conversation, train_on: str, tally: Tally) -> list[MarkedText]:
        conversation = fit_to_template(conversation, self.abilities, tally)
        turns = conversation.turns
        whole = self.render(turns, conversation.tools)
        if self._lacks_end_token:
            tally.warn(f"The chat template ends answers with no token of its own, so {self.end_token} is added.")
        if any(turn.role == "assistant" and turn.is_empty for turn in turns):
            tally.note("An empty answer inside a conversation is not trained")
        if train_on == "all":
            texts = [self._everything(conversation, whole)]
        else:
            trained = [index for index, turn in enumerate(turns) if turn.is_trained]
            texts, together = [], MarkedText(whole, [], templated=True)
            for index in trained[-1:] if train_on == "last" else trained:
                text, span = self._answer(conversation, index, whole)
                if whole.startswith(text):
                    together.spans.append(span)
                else:
                    texts.append(MarkedText(text, [span], templated=True))
            texts += [together] if together.spans else []
            if len(texts) > 1:
                tally.note("The chat template rewrites earlier turns, so the conversation is split at each answer")
        _report_lost_text(turns, [whole, *(text.text for text in texts)], tally)
        return texts


def _report_lost_text(turns: list[Turn], texts: list[str], tally: Tally) -> None:
    for turn in turns:
        names = [call["function"]["name"] for call in turn.tool_calls]
        for part in (*THINK_TAGS.split(turn.content), turn.reasoning, *names):
            if part and not any(part.strip() in text for text in texts):
                tally.note(f"The chat template drops or rewrites text of a {turn.role} turn")
                return
