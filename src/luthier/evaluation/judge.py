"""A model as the metric. It compares each answer with the expected one in both orders, since judges favour a place."""

import json
import os
import re
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from luthier.data.samples import Turn
from luthier.errors import InputError, first_line
from luthier.evaluation.exam import Question
from luthier.generation.conversation import prompt_for
from luthier.generation.jobs import Sampling
from luthier.generation.labels import LabelSearch, LabelTree
from luthier.generation.responder import Responder
from luthier.generation.target import Target
from luthier.recipe.schema import BaseModelSpec

KEY, AT_ONCE, SECONDS = "LUTHIER_JUDGE_KEY", 4, 120
QUESTION = (
    "Which reply to the message is better?\n\n<message>\n{}\n</message>\n\n<A>\n{}\n</A>\n\n<B>\n{}\n</B>\n\n"
    "Answer with the letter A or B, and nothing else."
)


class _StayThere(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key to another address."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Judge:
    def __init__(self, given: str) -> None:
        """`given` is a model or a run, or MODEL@ADDRESS for an OpenAI-compatible server."""
        remote = re.fullmatch(r"(.+?)@(https?://.+)", given)
        self.place = f"--metric judge:{given}"
        self.name: str = remote[1] if remote else given
        self.address: str | None = remote[2] if remote else None
        self.target = None if remote else Target(BaseModelSpec(name=given))
        self._choices: dict[str, str] = {}

    def _ask_server(self, text: str) -> str:
        body = {"model": self.name, "messages": [{"role": "user", "content": text}], "temperature": 0}
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {os.environ[KEY]}"} if os.environ.get(KEY) else {}
        request = urllib.request.Request(
            f"{str(self.address).rstrip('/')}/chat/completions", json.dumps(body).encode(), headers
        )
        try:
            with urllib.request.build_opener(_StayThere).open(request, timeout=SECONDS) as response:
                reply = str(json.load(response)["choices"][0]["message"]["content"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            fix = f"Check the model's name, the address (it mostly ends in /v1), and the key in {KEY}."
            raise InputError(self.place, f"the judge did not answer ({first_line(error)}).", fix) from None
        letters = set(re.findall(r"\b[AB]\b", reply.rpartition("</think>")[2]))
        if len(letters) != 1:
            raise InputError(self.place, f"the judge answered {reply!r:.80}, not A or B.", "Pick another judge.")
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
        if self.address:
            with ThreadPoolExecutor(AT_ONCE) as pool:
                self._choices |= dict(zip(new, pool.map(self._ask_server, new), strict=True))
        elif new:
            self._choices |= dict(zip(new, self._ask_model(new), strict=True))
        scores = [0.5] * len(questions)
        for index, (first, second) in orders.items():
            scores[index] = ((self._choices[first] == "A") + (self._choices[second] == "B")) / 2
        return scores
