"""A model as a reward: it grades each answer from 1 to 5."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch
from torch import Tensor

from luthier.data.samples import Turn
from luthier.generation.jobs import Job, Sampling
from luthier.generation.remote import AT_ONCE, Server
from luthier.generation.responder import Responder
from luthier.generation.target import Target
from luthier.recipe.addresses import remote_model
from luthier.recipe.schema import BaseModelSpec
from luthier.rewards.checks import Answer
from luthier.rewards.functions import FunctionFailed
from luthier.sequences.group import Asked

KEY, GRADES = "LUTHIER_JUDGE_KEY", "12345"
CRITERIA = "A good reply is correct, does what the message asks, and says no more than it needs to."


class _Grading(Job):
    """The mean grade under the judge's probabilities, which tells answers apart where its first choice would not."""

    def __init__(self, prompt: Sequence[int], grade_tokens: list[int]) -> None:
        super().__init__(prompt, Sampling(1), str)
        self.grade_tokens, self.grade = grade_tokens, 0.0

    def take(self, log_probs: Tensor, likeliest: Sequence[int]) -> None:
        self.grade = float(log_probs[0, self.grade_tokens].softmax(-1).cpu() @ torch.linspace(0, 1, len(GRADES)))
        self.finish = "stop"


class Grader:
    def __init__(self, given: str, criteria: str | None) -> None:
        remote, self.criteria = remote_model(given), criteria or CRITERIA
        self.server = Server(remote, KEY, "the judge") if remote else None
        self.target = None if remote else Target(BaseModelSpec(name=given))

    def _question(self, row: Asked, answer: str) -> str:
        turns = row.prompt if isinstance(row.prompt, list) else [{"role": "user", "content": row.prompt}]
        message = "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
        expected = f"<right_answer>\n{row.expected}\n</right_answer>\n\n" if row.expected else ""
        return (
            f"Grade the reply to the message. {self.criteria}\n\n<message>\n{message}\n</message>\n\n{expected}"
            f"<reply>\n{answer}\n</reply>\n\nAnswer with one digit from 1 (bad) to 5 (good), and nothing else."
        )

    def _ask_server(self, question: str) -> float:
        assert self.server is not None
        reply = self.server.ask({"messages": [{"role": "user", "content": question}]})
        grades = set(re.findall(r"(?<![\d.])[1-5](?!\.?\d)", re.sub(r"(/|out of )\s*5", "", reply.text)))
        if leading := re.match(r"\W*([1-5])(?![.,]?\d)", reply.text):  # A reason may follow, with numbers of its own.
            grades = {leading[1]}
        if len(grades) != 1:
            raise FunctionFailed(reply.problem or f"the judge answered {reply.text!r:.60}, and not a grade from 1 to 5")
        return (int(grades.pop()) - 1) / 4

    @cached_property
    def _responder(self) -> Responder:
        assert self.target is not None
        return Responder(self.target, constrain=False)

    def _ask_model(self, questions: list[str]) -> list[float]:
        responder = self._responder
        vocabulary, tokens = responder.vocabulary, [responder.vocabulary.encode(grade)[-1] for grade in GRADES]
        jobs = [_Grading(responder.prompting.tokens([Turn("user", each)], vocabulary), tokens) for each in questions]
        for job in responder.engine.in_order(jobs):
            if job.finish != "stop":
                raise FunctionFailed(job.problem or "the answer is too long for the judge to read")
        return [job.grade for job in jobs]

    def __call__(self, row: Asked, answers: Sequence[Answer]) -> list[float | None]:
        texts = list(dict.fromkeys(answer.text for answer in answers))
        questions = [self._question(row, text) for text in texts]
        if self.server:
            with ThreadPoolExecutor(AT_ONCE) as pool:
                grades = list(pool.map(self._ask_server, questions))
        else:
            grades = self._ask_model(questions)
        return [grades[texts.index(answer.text)] for answer in answers]
