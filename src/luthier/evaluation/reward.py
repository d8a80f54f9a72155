"""The verdict on rewards: what the model's own greedy answers to held-out prompts earn."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from luthier.data.chat.vocabulary import Vocabulary
from luthier.evaluation.assessing import forgetting, retention
from luthier.evaluation.damage import damage
from luthier.evaluation.exam import Exam, Precedent, Question
from luthier.evaluation.samples import last_message
from luthier.evaluation.sitting import GENERAL_TOKENS, Examiner, Sitting
from luthier.evaluation.statistics import Difference, RowScores, interval, paired
from luthier.evaluation.verdict import Findings, Reason, verdict
from luthier.generation.prompting import Prompting
from luthier.objectives.grpo.held_out import Rewarded, row_of
from luthier.rewards.checks import Answer
from luthier.rewards.marking import Marker
from luthier.runs.results import Assessment, SampleAnswer, TaskScore
from luthier.sequences.group import Group

COMPARING_REWARDS = {"exact", "number", "json"}


def precedents_among(groups: Sequence[Group], prompting: Prompting, vocabulary: Vocabulary) -> list[Precedent]:
    return [Precedent(last_message(x.prompt, prompting, vocabulary), row_of(x).expected or "") for x in groups]


def set_reward_exam(
    groups: Sequence[Group], precedents: list[Precedent], prompting: Prompting, vocabulary: Vocabulary, marker: Marker
) -> Exam:
    questions = [
        Question(at, group.prompt, *row, marker.most_tokens, has_room=True)
        for at, (group, row) in enumerate(zip(groups, precedents_among(groups, prompting, vocabulary), strict=True))
    ]
    exam = Exam("reward", questions, precedents, len(groups))
    known = [each.answer for each in precedents if each.answer] or [x.expected for x in questions if x.expected]
    if known and not COMPARING_REWARDS.isdisjoint(marker.settings.use):
        text = Counter(known).most_common(1)[0][0]
        commonest = Answer(text, [*vocabulary.encode(text), *prompting.stop_tokens[:1]], ended=True)
        state = {"global_step": 0, "max_steps": 1, "epoch": 0.0}
        exam.majority_rewards = [marker.mark(row_of(group), [commonest], state)[0].reward for group in groups]
    return exam


def sit_rewarded(examiner: Examiner, scores: Rewarded) -> Sitting:
    is_chat = examiner.prompting.style == "chat"
    sitting = examiner.answer([], examiner.general_jobs("retention", GENERAL_TOKENS) if is_chat else ())
    sitting.answers = [each.answer.text.strip() for each in scores.marked]
    sitting.ended = [each.answer.ended for each in scores.marked]
    sitting.rewards = [each.reward for each in scores.marked]
    return sitting


def sample_answers(exam: Exam, sitting: Sitting, count: int) -> list[SampleAnswer]:
    rows, count = len(exam.questions), min(count, len(exam.questions))
    chosen = [exam.questions[rows * index // count] for index in range(count)]
    return [{"prompt": x.message, "expected": x.expected, "answer": sitting.answers[x.number]} for x in chosen]


def rewards_of(sitting: Sitting) -> RowScores:
    """NaN where no reward counts."""
    return np.array(sitting.rewards, float)


def assess_reward(exam: Exam, start: Sitting | None, tuned: Sitting, caveats: Sequence[Reason] = ()) -> Assessment:
    after, before = rewards_of(tuned), rewards_of(start or tuned)
    if not (count := ~np.isnan(after + before)).any():
        return {}
    after, before = after[count], before[count]
    task: TaskScore = {
        "kind": "reward",
        "metric": "reward",
        "rows": len(after),
        "before": float(before.mean()) if start else None,
        "after": float(after.mean()),
        "interval": interval(after),
    }
    assessment: Assessment = {"task": task, "baselines": []}
    leads, majority = {}, np.array(exam.majority_rewards, float)
    if len(majority) and not np.isnan(majority := majority[count]).any():
        lead = leads["majority"] = paired(after, majority)
        assessment["baselines"] = [{"name": "majority", "score": float(majority.mean()), "lead": [lead.low, lead.high]}]
    if start is None:
        return assessment
    task["answer_characters"] = [float(np.mean(list(map(len, each.answers)))) for each in (start, tuned)]
    if kept := retention(start, tuned):
        assessment["retention"] = kept
    caveats = [*forgetting(kept, "Try a lower --lr, or --beta 0.04."), *caveats]
    if not count.all():
        caveats.append(
            Reason("unrewarded", f"{(~count).sum():,} of {len(count):,} rows got no reward, and are left out")
        )
    are_new, when_new = ~np.array(exam.were_trained(), bool)[count], None
    if not are_new.all():
        share = f"{(~are_new).sum():,} of the {len(are_new):,} prompts"
        caveats.append(Reason("trained_rows", f"It was trained on {share}, so the score flatters"))
        when_new = paired(after[are_new], before[are_new]) if are_new.any() else Difference(0, 0, 0, rows=0)
    gain, broken = paired(after, before), damage(exam, start, tuned)
    findings = Findings(task, gain, Difference(0, 0, 0, 0), leads.get("majority"), when_new, leads, broken)
    return {**assessment, "verdict": verdict(findings, caveats)}
