"""Reading text that is already in the model's chat template back into turns."""

import os

from luthier.data.chat.format import MARK, ChatFormat
from luthier.data.samples import Turn


class Splitter:
    """Splits a rendered conversation into turns, by the fixed text that the template puts around them."""

    def __init__(self, chat: ChatFormat) -> None:
        self.start_token, self.end_token = chat.tokenizer.bos_token or "", chat.end_token

        def between(*roles: str, for_reply: bool = False) -> list[str]:
            return chat.render([Turn(role, MARK) for role in roles], for_reply=for_reply).split(MARK)

        opening, *_, before_answer, after_answer, _, ending = between("user", "assistant", "user", "assistant")
        self.before_answer = os.path.commonprefix([before_answer, between("user", for_reply=True)[-1]])  # noqa: RUF071
        self._sign = self.before_answer.strip()
        self.after_answer, self.ending = after_answer, ending.strip()
        # The template may open with a system prompt of its own, which the text need not have.
        self.user_openings = [self._bare(opening), self._bare(after_answer.rpartition(self.end_token)[2])]
        self.around_system = between("system", "user", "assistant")[:2] if chat.abilities.system else None

    def _bare(self, text: str) -> str:
        """The text without a start token, which some tokenizers use to open every turn."""
        return text.lstrip().removeprefix(self.start_token).lstrip()

    def _opening(self, text: str) -> tuple[list[Turn], str] | None:
        """Any system turn, and the text from the first question on."""
        if self.around_system and (before := self._bare(self.around_system[0])) and text.startswith(before):
            system, found, rest = text[len(before) :].partition(self.around_system[1])
            if found and self.around_system[1].strip():
                return [Turn("system", system)], rest
        opening = next((each for each in self.user_openings if each and text.startswith(each)), None)
        return None if opening is None else ([], text[len(opening) :])

    def split(self, text: str) -> list[Turn] | None:
        """The turns, or `None` if the text is not one conversation of questions and answers in this template."""
        if not self._sign or self._sign not in text:
            return None
        opened = self._opening(self._bare(text)) or self._opening(self._bare(self._bare(text)))
        if opened is None:
            return None
        turns, rest = opened
        rest = rest.rstrip().removesuffix(self.ending) if self.ending else rest
        for exchange in rest.split(self.after_answer):
            question, found, answer = exchange.partition(self.before_answer)
            if not found:
                return None
            turns += [Turn("user", question), Turn("assistant", answer)]
        turns[-1].content = turns[-1].content.removesuffix(self.end_token)
        return None if any(self.end_token in turn.content for turn in turns) else turns
