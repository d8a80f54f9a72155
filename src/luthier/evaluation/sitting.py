"""Putting an exam to a model. All that needs its weights is done here, and the rest later, from its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files

import numpy as np

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.samples import Turn
from luthier.display import Progress
from luthier.evaluation.exam import Exam, Precedent, Question
from luthier.generation.engine import Engine
from luthier.generation.frames import frame_of
from luthier.generation.jobs import Job, Sampling
from luthier.generation.labels import InLabelTree, LabelTree
from luthier.generation.prompting import Prompting
from luthier.generation.sampling import SampledJob
from luthier.model.root import Model
from luthier.objectives.scoring import Scores

GENERAL_TOKENS, SHOTS, LONGEST_SHOT = 24, 5, 600


def general_prompts(name: str) -> list[str]:
    """Model-written prompts about nothing in particular: "retention" to measure with, "replay" to train on."""
    return files("luthier.evaluation").joinpath(f"{name}_prompts.txt").read_text(encoding="utf-8").splitlines()


@dataclass
class Sitting:
    """One model's answers."""

    answers: list[str]
    ended: list[bool]
    losses: list[float] = field(default_factory=list)
    token_accuracies: list[float] = field(default_factory=list)
    """These two are for every example, whether or not it is a question."""
    general: list[str] = field(default_factory=list)
    prompted: list[str] = field(default_factory=list)
    """Its answers when it is told the labels or shown examples."""
    places: list[int] | None = None
    """Among the exam's questions, if it was asked only some."""
    rewards: list[float | None] = field(default_factory=list)

    def scored(self, scores: Scores) -> "Sitting":
        """With the examples' scores. A loss that is not finite counts as very high."""
        losses = np.nan_to_num(scores.losses, nan=1e3, posinf=1e3).tolist()
        return replace(self, losses=losses, token_accuracies=(scores.sums["correct"] / scores.sums["targets"]).tolist())


class Examiner:
    def __init__(self, model: Model, prompting: Prompting, progress: Progress = lambda _: None) -> None:
        self.engine, self.prompting, self.progress = Engine(model), prompting, progress
        self.vocabulary: Vocabulary = model.blueprint.vocabulary

    def job(self, prompt: Sequence[int], limit: int, labels: LabelTree | None = None) -> Job:
        sampling = Sampling(limit, stop_tokens=self.prompting.stop_tokens)
        return SampledJob(prompt, sampling, self.vocabulary.decode, InLabelTree(labels) if labels else None)

    def finish(self, jobs: list[Job], what: str) -> list[Job]:
        for done, _ in enumerate(self.engine.in_order(jobs), 1):
            self.progress(f"{what}: {done:,} of {len(jobs):,}")
        return jobs

    def general_jobs(self, name: str, limit: int) -> list[Job]:
        prompts = (self.prompting.tokens([Turn("user", text)], self.vocabulary) for text in general_prompts(name))
        return [self.job(prompt, limit) for prompt in prompts]

    def _help(self, exam: Exam) -> str:
        """What a person would write before the message, to get the task done without training."""
        escape = self.vocabulary.escape
        if exam.labels:
            return (
                f"Classify the message. Answer with one of these labels: {escape(', '.join(exam.labels))}\n\nMessage: "
            )
        short = [each for each in exam.precedents if len(each.message + each.answer) <= LONGEST_SHOT]
        shots = [Precedent(*map(escape, short[at])) for at in np.random.default_rng(0).permutation(len(short))[:SHOTS]]
        if self.prompting.style != "chat":
            return "".join(f"{each.message}\n{each.answer}\n\n" for each in shots)
        frame = frame_of(self.prompting, self.vocabulary)
        return "".join(each.message + frame.before_earlier_answer + each.answer + frame.after_answer for each in shots)

    def _helped(self, question: Question, help_text: str) -> list[int]:
        prompt, asked = self.vocabulary.decode_escaped(question.prompt), self.vocabulary.escape(question.message)
        before, message, after = prompt.rpartition(asked or "\0")
        return self.vocabulary.encode(before + help_text + message + after) if message else question.prompt

    def prompted(self, exam: Exam) -> list[str]:
        """Nothing, if there is no help to give or no room for it."""
        if not (help_text := self._help(exam)):
            return []
        stop, tree = self.prompting.stop_tokens[:1], None
        if exam.labels and stop:
            tree = LabelTree([(*self.vocabulary.encode(label), *stop) for label in exam.labels])
        jobs = [
            self.job(self._helped(each, help_text), tree.longest if tree else each.limit, tree)
            for each in exam.questions
        ]
        if min(len(job.prompt) for job in jobs) >= (self.engine.model.blueprint.context or np.inf):
            return []
        return [job.text.strip() for job in self.finish(jobs, "Answering with help in the prompt")]

    def answer(self, questions: Sequence[Question], general: Sequence[Job] = ()) -> Sitting:
        jobs = [self.job(each.prompt, each.limit) for each in questions]
        self.finish([*general, *jobs], "Answering")
        answers, ended = [job.text.strip() for job in jobs], [job.finish == "stop" for job in jobs]
        return Sitting(answers, ended, general=[job.text.strip() for job in general])

    def sit_some(self, exam: Exam, scores: Scores, count: int) -> Sitting:
        """The starting model's sitting of a seeded sample of the questions."""
        places = sorted(np.random.default_rng(0).permutation(len(exam.questions))[:count].tolist())
        return replace(self.sit(exam.only(places), scores, is_start=True), places=places)

    def sit(self, exam: Exam, scores: Scores, *, is_start: bool) -> Sitting:
        is_chat = self.prompting.style == "chat"
        # Where every expected token is the likeliest one, the greedy answer is known without being written.
        exact = scores.exact
        unknown = [each for each in exam.questions if not (exact[each.number] and each.has_room)]
        sitting = self.answer(unknown, self.general_jobs("retention", GENERAL_TOKENS) if is_chat else ())
        numbers = [each.number for each in unknown]
        answers, ended = (
            dict(zip(numbers, sitting.answers, strict=True)),
            dict(zip(numbers, sitting.ended, strict=True)),
        )
        sitting.answers = [answers.get(each.number, each.expected) for each in exam.questions]
        sitting.ended = [ended.get(each.number, True) for each in exam.questions]
        sitting.prompted = self.prompted(exam) if is_start and exam.questions and exam.kind != "preference" else []
        return sitting.scored(scores)
