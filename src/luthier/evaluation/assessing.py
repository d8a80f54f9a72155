"""From two models' answers to an assessment: the task's score, its baselines, what was forgotten, and the verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from luthier.display import shorten
from luthier.evaluation import metrics
from luthier.evaluation.damage import damage
from luthier.evaluation.exam import Exam
from luthier.evaluation.linear import Features
from luthier.evaluation.metrics import Metric, metric_named
from luthier.evaluation.sitting import Sitting, general_prompts
from luthier.evaluation.statistics import Difference, RowScores, interval, paired
from luthier.evaluation.verdict import Findings, Reason, verdict
from luthier.generation.reading import fields_of
from luthier.runs.results import Assessment, LabelScore, Retention, TaskScore
from luthier.runs.verdict_wording import score_text

MOSTLY_FORGOTTEN, FAR_BEHIND = 0.25, 0.2


def _at(scores: RowScores, sitting: Sitting | None) -> RowScores:
    """The scores of the rows that the sitting answered."""
    return scores[sitting.places] if sitting and sitting.places else scores


def label_scores(expected: Sequence[str], answers: Sequence[str]) -> list[LabelScore]:
    wanted, given = Counter(expected), Counter(answers)
    right = Counter(label for label, answer in zip(expected, answers, strict=True) if label == answer)
    return [
        {
            "label": label,
            "rows": rows,
            "precision": right[label] / max(given[label], 1),
            "recall": right[label] / rows,
            "f1": 2 * right[label] / (rows + given[label]),
        }
        for label, rows in sorted(wanted.items())
    ]


def retention(start: Sitting, tuned: Sitting) -> Retention | None:
    if not (start.general and tuned.general):
        return None
    rows = zip(general_prompts("retention"), start.general, tuned.general, strict=False)
    return {
        "metric": "agreement",
        "score": float(np.mean(list(map(metrics.chrf, tuned.general, start.general)))),
        "samples": [{"prompt": prompt, "before": before, "after": after} for prompt, before, after in rows],
    }


def forgetting(kept: Retention | None, advice: str) -> list[Reason]:
    if not kept or kept["score"] >= MOSTLY_FORGOTTEN:
        return []
    sample = kept["samples"][0]
    example = f": to {sample['prompt']!r} it says {shorten(sample['after'], 40)!r}"
    return [Reason("forgetting", "It has lost its general answers", advice, example)]


class Assessor:
    def __init__(self, exam: Exam, metric: Metric | None = None) -> None:
        self.exam, self.questions, self.is_chosen = exam, exam.questions, metric is not None
        self.metric = (metric or metric_named(metrics.USUAL[exam.kind])) if exam.questions else None
        if metric:
            metric.require_something_to_score(exam.questions)

    @cached_property
    def features(self) -> Features | None:
        messages = [each.message for each in self.questions]
        return Features(self.exam.precedents, messages) if self.exam.precedents and messages else None

    def scores(self, sitting: Sitting) -> RowScores:
        questions = self.exam.only(sitting.places).questions
        return self.metric(questions, sitting.answers) if self.metric else np.array(sitting.token_accuracies)

    def is_far_behind(self, start: Sitting, tuned: Sitting) -> bool:
        """Whether more rows could not bring the start, with or without help in its prompt, near the tuned model."""
        after = _at(self.scores(tuned), start)
        tries = [start, *([replace(start, answers=start.prompted)] if start.prompted else [])]
        return all(paired(after, self.scores(each)).low > FAR_BEHIND for each in tries)

    def _baselines(self, start: Sitting | None) -> dict[str, RowScores]:
        if self.metric is None:
            return {}
        known = [each.answer for each in self.exam.precedents] or [each.expected for each in self.questions]
        answers = {
            "majority": [Counter(known).most_common(1)[0][0]] * len(self.questions),
            "linear": self.features.linear_answers() if self.features and self.exam.labels else [],
        }
        scores = {name: self.metric(self.questions, each) for name, each in answers.items() if each}
        if start and start.prompted:
            scores["prompted"] = self.scores(replace(start, answers=start.prompted))
        return scores

    def _by_chance(self, tuned: Sitting) -> RowScores | None:
        """The score of the same answers when they are given to other rows: all that their form is worth."""
        if self.metric is None or len({each.expected for each in self.questions}) < 2:
            return None
        random, answers = np.random.default_rng(0), np.array(tuned.answers, object)
        tries = 8 if self.metric.name in metrics.BUILT_IN else 1
        return np.mean([self.metric(self.questions, random.permutation(answers).tolist()) for _ in range(tries)], 0)

    def _when_new(self, after: RowScores, by_chance: RowScores | None) -> Difference | None:
        """The lead over chance on the rows that were not trained on, if some were."""
        are_new = ~np.array(self.exam.were_trained(), bool)
        if by_chance is None or are_new.all():
            return None
        return paired(after[are_new], by_chance[are_new]) if are_new.any() else Difference(0, 0, 0, rows=0)

    def _details(self, tuned: Sitting) -> TaskScore:
        answers, expected = tuned.answers, [each.expected for each in self.questions]
        details = TaskScore()
        if self.exam.kind == "labels":
            details["per_label"] = label_scores(expected, answers)
            details["macro_f1"] = float(np.mean([each["f1"] for each in details["per_label"]]))
        if self.exam.kind == "json":
            details["parses"] = float(np.mean([fields_of(each) is not None for each in answers]))
        if self.exam.kind == "tool_calls":
            details["right_name"] = float(np.mean(list(map(metrics.same_tools, answers, expected))))
        return details

    def _caveats(self, task: TaskScore, after: RowScores, kept: Retention | None) -> list[Reason]:
        caveats, are_near = [], np.array(self.features.near_duplicates() if self.features else [], bool)
        task["near_duplicates"] = int(are_near.sum())
        if are_near.any():
            others = "" if are_near.all() else f"; the others score {score_text(task, after[~are_near].mean())}"
            caveats.append(
                Reason(
                    "near_duplicates",
                    f"{are_near.sum():,} of the {len(after):,} rows nearly repeat a trained one{others}",
                )
            )
        if len(after) < self.exam.examples:
            caveats.append(
                Reason("sampled", f"To bound the time, {len(after):,} of {self.exam.examples:,} rows were answered")
            )
        return caveats + forgetting(kept, "If you need them, train with --replay 0.1.")

    def assess(self, start: Sitting | None, tuned: Sitting, caveats: Sequence[Reason] = ()) -> Assessment:
        """Without a `start` there is no verdict."""
        after, before = self.scores(tuned), self.scores(start) if start else None
        task: TaskScore = {
            "kind": self.exam.kind,
            "metric": self.metric.name if self.metric else "token_accuracy",
            "rows": len(after),
            "before": None if before is None else float(before.mean()),
            "after": float(after.mean()),
            "interval": interval(after),
        }
        task |= self._details(tuned)
        baselines, kept = self._baselines(start), retention(start, tuned) if start else None
        assessment: Assessment = {"task": task, "baselines": []}
        if kept:
            assessment["retention"] = kept
        leads = {name: paired(_at(after, start if name == "prompted" else None), baselines[name]) for name in baselines}
        for name, lead in leads.items():
            score = float(baselines[name].mean())
            assessment["baselines"].append({"name": name, "score": score, "lead": [lead.low, lead.high]})
        if self.metric is None and self.is_chosen:
            caveats = [
                *caveats,
                Reason("idle_metric", "--metric has no effect, since these rows have no answers to generate"),
            ]
        caveats = [*caveats, *self._caveats(task, after, kept)]
        if start and start.places:
            asked = f"The starting model is so far behind that it was asked only {len(start.places)} rows"
            caveats.append(Reason("start_sampled", asked))
        if start is not None and before is not None:
            by_chance = self._by_chance(tuned)
            findings = Findings(
                task,
                gain=paired(_at(after, start), before),
                loss_fall=paired(start.losses, tuned.losses),
                over_chance=None if by_chance is None else paired(after, by_chance),
                over_chance_when_new=self._when_new(after, by_chance),
                leads=leads,
                damage=damage(self.exam, start, tuned),
            )
            assessment["verdict"] = verdict(findings, caveats)
        return assessment
