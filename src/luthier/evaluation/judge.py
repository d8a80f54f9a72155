"""A model as the metric. It compares each answer with the expected one in both orders, since judges favour a place."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from luthier.data.samples import Turn
from luthier.errors import InputError
from luthier.evaluation.exam import Question
from luthier.generation.conversation import prompt_for
from luthier.generation.jobs import Sampling
from luthier.generation.labels import LabelSearch, LabelTree
from luthier.generation.remote import AT_ONCE, Server
from luthier.generation.responder import Responder
from luthier.generation.target import Target
from luthier.recipe.addresses import remote_model
from luthier.recipe.schema import BaseModelSpec
from luthier.rewards.grader import KEY

QUESTION = (
    "Which reply to the message is better?\n\n<message>\n{}\n</message>\n\n<A>\n{}\n</A>\n\n<B>\n{}\n</B>\n\n"
    "Answer with the letter A or B, and nothing else."
)


class Judge:
    def __init__(self, given: str) -> None:
        """`given` is a model or a run, or MODEL@ADDRESS for an OpenAI-compatible server."""
        remote = remote_model(given)
        self.place = f"--metric judge:{given}"
        self.server = Server(remote, KEY, self.place) if remote else None
        self.target = None if remote else Target(BaseModelSpec(name=given))
        self._choices: dict[str, str] = {}

    def _ask_server(self, text: str) -> str:
        assert self.server is not None
        written = self.server.ask({"messages": [{"role": "user", "content": text}]})
        letters = set(re.findall(r"\b[AB]\b", written.text))
        if len(letters) != 1:
            cause = f"the judge answered {written.problem or written.text!r:.80}, not A or B."
            raise InputError(self.place, cause, "Pick another judge.")
        return letters.pop()

    @cached_property
    def _responder(self) -> Responder:
        assert self.target is not None
        return Responder(self.target, constrain=False)

    def _ask_model(self, texts: Sequence[str]) -> list[str]:
        responder = self._responder
        vocabulary = responder.vocabulary
        letters = LabelTree([tuple(vocabulary.encode(letter)) for letter in "AB"])
        prompts = (prompt_for(responder.target, [Turn("user", text)]) for text in texts)
        jobs = (LabelSearch(prompt, Sampling(), vocabulary.decode, letters) for prompt in prompts)
        return [job.text.strip() for job in responder.engine.in_order(jobs)]

    def score_rows(self, questions: Sequence[Question], answers: Sequence[str]) -> list[float]:
        """1 where the answer wins in both orders, 0 where the expected one does, and a half otherwise."""
        orders = {
            index: (
                QUESTION.format(row.message, answer, row.expected),
                QUESTION.format(row.message, row.expected, answer),
            )
            for index, (row, answer) in enumerate(zip(questions, answers, strict=True))
            if answer != row.expected
        }
        new = list(dict.fromkeys(text for pair in orders.values() for text in pair if text not in self._choices))
        if self.server:
            with ThreadPoolExecutor(AT_ONCE) as pool:
                self._choices |= dict(zip(new, pool.map(self._ask_server, new), strict=True))
        elif new:
            self._choices |= dict(zip(new, self._ask_model(new), strict=True))
        scores = [0.5] * len(questions)
        for index, (first, second) in orders.items():
            scores[index] = ((self._choices[first] == "A") + (self._choices[second] == "B")) / 2
        return scores
