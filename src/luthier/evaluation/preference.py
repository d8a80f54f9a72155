"""The verdict on feedback: how often the better of two held-out answers is ranked first, and what that has cost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from luthier.data.chat.vocabulary import Vocabulary
from luthier.evaluation.assessing import forgetting, retention
from luthier.evaluation.damage import damage
from luthier.evaluation.exam import Exam, Extent, Precedent, Question, precedents_of
from luthier.evaluation.samples import last_message
from luthier.evaluation.sitting import Sitting
from luthier.evaluation.statistics import Difference, RowScores, paired
from luthier.evaluation.verdict import TRAIN_LESS, Findings, Reason, verdict
from luthier.generation.prompting import Prompting, reply_text
from luthier.objectives.scoring import wilson_interval
from luthier.runs.results import Assessment, TaskScore
from luthier.sequences.group import Group, examples_of
from luthier.storage import digest

MOST_QUESTIONS, ANSWER_TOKENS = 16, 128
TIE, COLLAPSE, MUCH_LONGER = 1e-3, 0.5, 1.5
"""In nats for a whole answer; in nats a token; as a factor."""
NOTHING_TO_COMPARE = "There is no verdict, since the scored answers are all good or all bad. Give it more rows."


def _comparisons(groups: Sequence[Group]) -> list[list[int]]:
    """The good and the bad example of each. A single answer meets one other, to its own prompt if there is one."""
    firsts = [0, *accumulate(len(group.examples) for group in groups)]
    found = [[first, first + 1] for first, group in zip(firsts, groups, strict=False) if len(group.examples) == 2]
    waiting: dict[bytes | None, tuple[list[int], list[int]]] = {}
    for first, group in zip(firsts, groups, strict=False):
        if len(group.examples) == 1:
            prompt = group.examples[0].tokens[: group.examples[0].trained[0]].tobytes()
            waiting.setdefault(prompt, ([], []))[not group.are_good[0]].append(first)
    left: tuple[list[int], list[int]] = [], []
    for good, bad in waiting.values():
        found += map(list, zip(good, bad, strict=False))
        left[0].extend(good[len(bad) :])
        left[1].extend(bad[len(good) :])
    return found + list(map(list, zip(*left, strict=False)))


def set_preference_exam(
    groups: Sequence[Group],
    precedents: list[Precedent],
    prompting: Prompting,
    vocabulary: Vocabulary,
    extent: Extent,
    *,
    by_shift: bool,
) -> Exam:
    """Its questions are only there to see how the model's own answers change."""
    examples, firsts = examples_of(groups), [0, *accumulate(len(group.examples) for group in groups)]
    questions: dict[bytes, Question] = {}
    for number in firsts[:-1] if prompting.answers_prompts else ():
        tokens, start = examples[number].tokens, examples[number].trained[0]
        if len(questions) < min(MOST_QUESTIONS, extent.rows):
            prompt, expected = (
                tokens[:start].tolist(),
                reply_text(vocabulary, tokens[start:].tolist(), prompting.stop_tokens),
            )
            message = last_message(prompt, prompting, vocabulary)
            asked = Question(number, prompt, message, expected.strip(), extent.limit or ANSWER_TOKENS, has_room=False)
            questions.setdefault(tokens[:start].tobytes(), asked)
    lengths = [float(each.weights.sum()) for each in examples]
    exam = Exam("preference", list(questions.values()), precedents, len(examples))
    comparisons, answers = _comparisons(groups), [each.tokens[each.trained] for each in examples]
    texts = [vocabulary.tokenizer.decode(each, skip_special_tokens=True).strip() for each in answers]
    messages = [last_message(each.tokens[: each.trained[0]].tolist(), prompting, vocabulary) for each in examples]
    names = [digest([messages[good], texts[good], texts[bad]]) for good, bad in comparisons]
    known = set(precedents)
    trained = [not known.isdisjoint(precedents_of([examples[good]], prompting, vocabulary)) for good, _ in comparisons]
    return replace(
        exam, comparisons=comparisons, names=names, trained_comparisons=trained, lengths=lengths, by_shift=by_shift
    )


def _wins(exam: Exam, rewards: NDArray[np.float64]) -> RowScores:
    good, bad = rewards[np.array(exam.comparisons).T]
    return np.where(abs(good - bad) < TIE, 0.5, good > bad).astype(float)


def likelier_wins(exam: Exam, sitting: Sitting) -> RowScores:
    """Whether the model itself finds the good answer likelier, token for token."""
    return _wins(exam, -np.array(sitting.losses))


def _chosen_loss(exam: Exam, sitting: Sitting) -> float:
    good = sorted({pair[0] for pair in exam.comparisons})
    return float(np.average(np.array(sitting.losses)[good], weights=np.array(exam.lengths)[good]))


def _side_effects(exam: Exam, start: Sitting, tuned: Sitting, task: TaskScore) -> Iterator[Reason]:
    before, after = (float(np.exp(-_chosen_loss(exam, each))) for each in (start, tuned))
    task["chosen_probability"] = [before, after]
    if after < before * np.exp(-COLLAPSE):
        yield Reason(
            "collapse",
            f"The chosen answers' own probability has collapsed, from {before:.1%} to {after:.1%} a token",
            "Read its answers, and try a lower --lr, a higher --beta or --set loss.supervised=0.2.",
        )
    if start.answers and tuned.answers:
        before, after = task["answer_characters"] = [float(np.mean(list(map(len, x.answers)))) for x in (start, tuned)]
        if after > MUCH_LONGER * before + 20:
            growth = f"from {before:,.0f} to {after:,.0f} characters on average"
            yield Reason("longer_answers", f"Its answers have grown much longer, {growth}")


def _gain_when_new(exam: Exam, after: RowScores, before: RowScores) -> Difference | None:
    """On the comparisons that were not trained on, if some were."""
    if (are_new := ~np.array(exam.were_trained(), bool)).all():
        return None
    return paired(after[are_new], before[are_new]) if are_new.any() else Difference(0, 0, 0, rows=0)


def _sampling_caveats(exam: Exam) -> Iterator[Reason]:
    if trained := sum(exam.were_trained()):
        share = f"{trained:,} of the {len(exam.comparisons):,} chosen answers"
        yield Reason("trained_rows", f"It was trained on {share}, so the score flatters")
    if unmatched := exam.examples - 2 * len(exam.comparisons):
        left = f"{unmatched:,} of {exam.examples:,}"
        yield Reason("unmatched", f"Each good answer is set against one bad one, which leaves {left} unscored")


def assess_preference(exam: Exam, start: Sitting | None, tuned: Sitting, caveats: Sequence[Reason] = ()) -> Assessment:
    """Nothing, if no good answer has a bad one to be set against. Without a `start` there is no verdict."""
    if not exam.comparisons:
        return {}
    by_shift, lengths = exam.by_shift and start is not None, np.array(exam.lengths)
    likelier = after = likelier_wins(exam, tuned)
    before = likelier_before = likelier_wins(exam, start) if start else None
    if by_shift and start:  # The starting model has shifted nowhere, and so ties on every pair.
        before, after = np.full(len(after), 0.5), _wins(exam, (np.array(start.losses) - tuned.losses) * lengths)
    task: TaskScore = {
        "kind": "preference",
        "metric": "preference_accuracy",
        "ranked_by": "shift" if by_shift else "likelihood",
        "rows": len(after),
        "before": None if before is None else float(before.mean()),
        "after": float(after.mean()),
        "interval": wilson_interval(float(after.sum()), len(after)),
    }
    longer = _wins(exam, lengths)
    baselines = {"longer": longer} | ({"shorter": 1 - longer} if longer.mean() < 0.5 else {})
    leads = {name: paired(after, scores) for name, scores in baselines.items()}
    assessment: Assessment = {"task": task, "baselines": []}
    for name, lead in leads.items():
        assessment["baselines"].append(
            {"name": name, "score": float(baselines[name].mean()), "lead": [lead.low, lead.high]}
        )
    if start is None or before is None or likelier_before is None:
        return assessment
    task["chosen_is_likelier"] = [float(likelier_before.mean()), float(likelier.mean())]
    if kept := retention(start, tuned):
        assessment["retention"] = kept
    lost = forgetting(kept, TRAIN_LESS)
    caveats = [*_side_effects(exam, start, tuned, task), *lost, *caveats, *_sampling_caveats(exam)]
    gain, when_new = paired(after, before), _gain_when_new(exam, after, before)
    findings = Findings(task, gain, Difference(0, 0, 0, 0), None, when_new, leads, damage(exam, start, tuned))
    return {**assessment, "verdict": verdict(findings, caveats)}
