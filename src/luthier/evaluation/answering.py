"""A model's outputs on an eval set. All that needs its weights is done here, and the verdict is made from these."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files

import numpy as np

from luthier.data.chat.vocabulary import TextBytes, TextRow
from luthier.data.samples import Turn
from luthier.display import Progress
from luthier.generation.engine import Engine
from luthier.generation.jobs import InLabelTree, Job, LabelTree, SampledJob, Sampling
from luthier.generation.prompting import Prompting, frame_of
from luthier.model.encoder import EncoderModel, HeadScores
from luthier.model.packed_step import packer_for
from luthier.model.root import Model
from luthier.model.scoring import Scores, score_tokens
from luthier.objectives.base.rewards import RewardFunction, RewardScores
from luthier.sequences.rows import Group, examples_of, prompts_in
from luthier.tasks.confidence import apply_calibration
from luthier.tasks.task import EvalSet, Outputs

GENERAL_TOKENS, SHOTS, LONGEST_SHOT = 24, 5, 600


def general_prompts(name: str) -> list[str]:
    """Model-written prompts about nothing in particular: "retention" to measure with, "replay" to train on."""
    return files("luthier.evaluation").joinpath(f"{name}_prompts.txt").read_text(encoding="utf-8").splitlines()


class Answerer:
    """One model, which answers greedily and without constraints, as plain Transformers would."""

    def __init__(
        self,
        model: Model,
        prompting: Prompting,
        reward: RewardFunction | None = None,
        progress: Progress = lambda _: None,
    ) -> None:
        self.model, self.prompting, self.reward, self.progress = model, prompting, reward, progress
        self.vocabulary = model.model_spec.vocabulary
        self.most_tokens = reward.most_tokens if reward else None

    def score(self, groups: Sequence[Group], count_up: Callable[[int], None] | None = None) -> Scores:
        if self.reward and (prompts := prompts_in(groups)):
            return self.reward.score_greedy_answers(self.model, self.prompting, prompts)
        return score_tokens(self.model, packer_for(self.model), groups, progress=count_up)

    def job(self, prompt: Sequence[int], limit: int, labels: LabelTree | None = None) -> Job:
        sampling = Sampling(limit, stop_tokens=self.prompting.stop_tokens)
        return SampledJob(prompt, sampling, self.vocabulary.decode, InLabelTree(labels) if labels else None)

    def general_jobs(self, name: str, limit: int) -> list[Job]:
        texts = general_prompts(name) if self.prompting.style == "chat" else []
        return [self.job(self.prompting.tokens([Turn("user", text)], self.vocabulary), limit) for text in texts]

    def finish(self, jobs: list[Job], what: str = "Answering") -> list[str]:
        with self.model.evaluating():
            for done, _ in enumerate(Engine(self.model).in_order(jobs) if jobs else (), 1):
                self.progress(f"{what}: {done:,} of {len(jobs):,}")
        return [job.text.strip() for job in jobs]

    def _examples(self, eval_set: EvalSet) -> str:
        if eval_set.has_pictures:  # Those of the examples may be gone by the time that a run is evaluated.
            return ""
        short = [each for each in eval_set.training_rows if len(each.message + each.answer) <= LONGEST_SHOT]
        places = np.random.default_rng(0).permutation(len(short))[:SHOTS]
        shots = [map(self.vocabulary.escape, short[at]) for at in places]
        if self.prompting.style != "chat":
            return "".join(f"{message}\n{answer}\n\n" for message, answer in shots)
        frame = frame_of(self.prompting, self.vocabulary)
        return "".join(message + frame.before_earlier_answer + answer + frame.after_answer for message, answer in shots)

    def prompted(self, eval_set: EvalSet, outputs: Outputs) -> Outputs:
        """With its answers when the prompt explains the task, as a person would in place of training."""
        vocabulary, stop = self.vocabulary, self.prompting.stop_tokens[:1]
        instruction, choices = eval_set.task.instruction() or ("", ())
        explanation = f"{vocabulary.escape(instruction)}\n\nMessage: " if instruction else self._examples(eval_set)
        if eval_set.task.form != "answers" or not explanation:
            return outputs
        questions, jobs = eval_set.answered_in(outputs), []
        space = self.prompting.space_before_reply(vocabulary)
        tree = LabelTree([(*vocabulary.encode(space + x), *stop) for x in choices]) if choices and stop else None
        for question in questions:
            asked = vocabulary.escape(question.message) or "\0"
            before, message, after = vocabulary.decode_escaped(question.prompt).rpartition(asked)
            prompt = vocabulary.encode(before + explanation + message + after) if message else question.prompt
            jobs.append(self.job(prompt, tree.longest if tree else question.limit, tree))
        if min((len(job.prompt) for job in jobs), default=0) >= (self.model.model_spec.context or np.inf):
            return outputs
        return replace(outputs, prompted=self.finish(jobs, "Answering with help in the prompt"))

    def _rewarded(self, eval_set: EvalSet, scores: RewardScores) -> Outputs:
        places = [eval_set.items[question.number].example for question in eval_set.questions]
        answers = [scores.answers[at] for at in places]
        texts = [each.answer.episode.transcript() if each.answer.episode else each.answer.text for each in answers]
        outputs = Outputs([text.strip() for text in texts], [each.answer.ended for each in answers])
        outputs.rewards = [each.reward for each in answers]
        outputs.episodes = [each.facts() for each in answers if each.answer.episode]
        if self.reward and (known := list(filter(None, eval_set.known_answers))):
            text = Counter(known).most_common(1)[0][0]
            tokens = [*self.vocabulary.encode(text), *self.prompting.stop_tokens[:1]]
            outputs.constant_rewards = self.reward.of_constant([scores.prompts[at] for at in places], text, tokens)
        return outputs

    def outputs(self, eval_set: EvalSet, scores: Scores, places: list[int] | None = None) -> Outputs:
        """`scores` are its own, on the groups that the eval set was built from."""
        if isinstance(scores, RewardScores):
            return self._rewarded(eval_set, scores)
        examples = [item.example for item in eval_set.items]
        outputs = Outputs([], [], places=places)
        outputs.losses = np.nan_to_num(scores.losses[examples], nan=1e3, posinf=1e3).tolist()
        outputs.token_accuracies = (scores.sums["correct"] / scores.sums["targets"])[examples].tolist()
        # Where scoring shows that greedy decoding gives the expected answer, generating it would only take time.
        questions, is_exact = eval_set.answered_in(outputs), scores.exact[examples]
        jobs = [None if is_exact[x.number] and x.has_room else self.job(x.prompt, x.limit) for x in questions]
        self.finish(list(filter(None, jobs)))
        outputs.answers = [job.text.strip() if job else x.expected for job, x in zip(jobs, questions, strict=True)]
        outputs.ended = [job is None or job.finish == "stop" for job in jobs]
        if eval_set.task.suits_an_encoder:
            expected = (scores.log_probs * scores.sums["targets"] / scores.sums["weight"])[examples]
            log_probs = [job.log_prob if job else expected[x.number] for job, x in zip(jobs, questions, strict=True)]
            outputs.confidences = np.exp(log_probs).tolist()
            apply_calibration(self.prompting.calibration, questions, outputs)
        return outputs

    def with_general_answers(self, outputs: Outputs) -> Outputs:
        return replace(outputs, general=self.finish(self.general_jobs("retention", GENERAL_TOKENS)))


class EncoderAnswerer:
    """The same for an encoder. Scoring a row answers it, and there is no prompt to explain the task in."""

    most_tokens = None

    def __init__(self, model: EncoderModel, prompting: Prompting) -> None:
        self.model, self.prompting = model, prompting

    def score(self, groups: Sequence[Group], count_up: Callable[[int], None] | None = None) -> HeadScores:
        rows = text_rows(groups)
        return self.model.assess(rows, self.model.scores_of([row.text for row in rows], count_up))

    def outputs(self, eval_set: EvalSet, scores: Scores, places: list[int] | None = None) -> Outputs:
        assert isinstance(scores, HeadScores)
        examples = [item.example for item in eval_set.items]
        decisions = [scores.decisions[examples[question.number]] for question in eval_set.questions]
        outputs = Outputs([each.answer for each in decisions], [True] * len(decisions))
        outputs.losses = np.nan_to_num(scores.losses[examples], nan=1e3, posinf=1e3).tolist()
        outputs.token_accuracies = scores.sums["correct"][examples].tolist()
        outputs.confidences = [each.probability for each in decisions]
        outputs.nearness = [each.nearness for each in decisions if each.nearness is not None]
        apply_calibration(self.prompting.calibration, eval_set.questions, outputs)
        return outputs

    def prompted(self, eval_set: EvalSet, outputs: Outputs) -> Outputs:
        return outputs

    def with_general_answers(self, outputs: Outputs) -> Outputs:
        return outputs


AnyAnswerer = Answerer | EncoderAnswerer


def text_rows(groups: Sequence[Group]) -> list[TextRow]:
    return list(map(TextBytes().row, examples_of(groups)))
