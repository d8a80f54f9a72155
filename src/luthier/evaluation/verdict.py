"""From two models' outputs to the assessment of every task: its score, the baselines, and whether to ship the model."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from luthier.display import counted, shorten
from luthier.evaluation.answering import general_prompts
from luthier.evaluation.metrics import require_something_to_score
from luthier.runs.results import Assessment, Outcome, ParentScore, Retention, TaskScore, Verdict
from luthier.runs.verdict_wording import BASELINES, earlier_rows, score_text
from luthier.tasks import built_in_metrics
from luthier.tasks.labels import Labels
from luthier.tasks.number import Number, is_one_number
from luthier.tasks.reward import Reward
from luthier.tasks.scores import FEWEST_ROWS, Difference, Metric, RowScores
from luthier.tasks.task import EvalSet, Outputs, Reason, Task
from luthier.tasks.text import chrf

TRAIN_LESS = "Try a lower --lr or fewer --epochs."
CHECK_THE_DATA = "Check that the answers belong to their prompts, or train for more --epochs or --minutes."
TO_BEAT_BASELINE = {
    "linear": "Try more --epochs or --minutes, or a larger --model; or ship the linear model.",
    "embeddings": "Try more --epochs or --minutes, or another --model.",
    "prompted": "Try more rows or more --epochs, or use the starting model with such a prompt.",
    **dict.fromkeys(("longer", "shorter"), "Try more pairs, or pairs whose answers are equally long."),
}
NOTHING_TO_COMPARE = "There is no verdict, since the scored answers are all good or all bad. Give it more rows."
MOST_ROWS_ASKED_FOR, FEWEST_FOR_DAMAGE = 20_000, 3
MOSTLY_FORGOTTEN, STILL_ON_TOPIC = 0.25, 0.05
NEARLY_PERFECT = 0.98
FEW_OTHER_ANSWERS = 0.2
"""Of the rows that should not get the commonest answer."""
NOTABLY_MORE = 0.1
"""Of the rows, for a fault that one model shows more often than the other."""
OVERFITTED = 4
"""The held-out loss as a multiple of the training loss."""
LOSS = Metric("loss", "Loss", is_share=False)


class BeforeAndAfter(NamedTuple):
    """An eval set, with the outputs of the starting model, if it was asked, and of the tuned one."""

    eval_set: EvalSet
    before: Outputs | None
    after: Outputs


def is_repetitive(text: str) -> bool:
    """Whether most of a text's end is one piece again and again."""
    end = text[-240:]
    spans = ((size, max(4 * size, len(end) // 2)) for size in range(1, len(end) // 4 + 1))
    has_period = any(end[-span:-size] == end[size - span :] for size, span in spans)
    return len(end) >= 12 and (has_period or len(zlib.compress(end.encode(errors="replace"))) < 0.25 * len(end))


def _signs_of_damage(eval_set: EvalSet, outputs: Outputs) -> dict[str, float]:
    task, expected = eval_set.task, set(eval_set.expected)
    rows = list(zip(eval_set.answered_in(outputs), outputs.answers, outputs.ended, strict=True))
    with_room = [not ended for question, _, ended in rows if question.has_room]
    return {
        "are empty": sum(not answer for _, answer, _ in rows) / len(rows),
        "repeat themselves": sum(is_repetitive(a) and not is_repetitive(q.expected) for q, a, _ in rows) / len(rows),
        "never stop": sum(with_room) / len(with_room) if len(with_room) >= FEWEST_FOR_DAMAGE else 0.0,
        task.invalid_answers: sum(not (task.is_valid(a) or a in expected) for _, a, _ in rows) / len(rows),
    }


def _commonest(answers: Sequence[str]) -> tuple[str, float]:
    answer, count = Counter(answers).most_common(1)[0]
    return answer, count / len(answers)


def damage(eval_set: EvalSet, before: Outputs | None, after: Outputs) -> Reason | None:
    """A sign that training has broken the model, whatever its loss says. Only what the start did not do counts."""
    questions = eval_set.questions
    if len(questions) < FEWEST_FOR_DAMAGE or eval_set.task.loss_counts == "always" or not eval_set.task.shows_damage:
        return None
    answer, share = _commonest(after.answers)
    earlier = _signs_of_damage(eval_set, before) if before else {}
    for sign, rows in _signs_of_damage(eval_set, after).items():
        if rows >= max(0.5, earlier.get(sign, 0) + 0.3):
            example = f", such as {answer!r:.50}" if answer else ""
            return Reason("broken", f"{rows:.0%} of its answers {sign}", example=example)
    due = _commonest([each.expected or str(each.number) for each in questions])[1]
    is_new = before is None or before.answers.count(answer) < share * len(before.answers)
    # Where one label has nearly all rows, a sound model gives it to nearly all too.
    lacks_the_others = 1 - share <= FEW_OTHER_ANSWERS * (1 - due)
    if share >= 0.95 and lacks_the_others and (share - due) * len(questions) >= FEWEST_FOR_DAMAGE and is_new:
        return Reason("one_answer", f"It gives one answer to {share:.0%} of the rows", example=f": {answer!r:.50}")
    return None


def _some_damage(eval_set: EvalSet, before: Outputs, after: Outputs) -> Iterator[Reason]:
    """Too little for the model to be called broken, but more than a user would put up with."""
    if eval_set.task.loss_counts == "always" or not eval_set.task.shows_damage or not after.answers:
        return
    earlier, later = (_signs_of_damage(eval_set, each) for each in (before, after))
    for sign in ("are empty", "repeat themselves"):
        rows = round(later[sign] * len(after.answers))
        if rows >= FEWEST_FOR_DAMAGE and later[sign] >= earlier[sign] + NOTABLY_MORE:
            finding = f"{rows:,} of its {len(after.answers):,} answers {sign}, against {earlier[sign]:.0%} before"
            yield Reason("some_broken", finding, "Read them, and try more rows, a lower --lr or a larger --model.")


def _cut_short(eval_set: EvalSet, before: Outputs, after: Outputs) -> Iterator[Reason]:
    """A starting model that explains itself at length may have been on its way to the right result."""
    cut = before.ended.count(False)
    needs_its_end = eval_set.task.kind in (Number.kind, Reward.kind)
    if needs_its_end and cut >= FEWEST_FOR_DAMAGE and np.mean(after.ended) >= np.mean(before.ended) + NOTABLY_MORE:
        finding = f"{cut:,} of the starting model's {len(before.ended):,} answers were cut off at the token limit"
        advice = "To check, use luthier eval with a higher --max-new-tokens."
        yield Reason("start_cut_off", f"{finding}, so some of the gain may come from shorter answers alone", advice)


def _retention(before: Outputs, after: Outputs) -> Retention | None:
    if not (before.general and after.general):
        return None
    rows = zip(general_prompts("retention"), before.general, after.general, strict=False)
    return {
        "metric": "agreement",
        "score": float(np.mean(list(map(chrf, after.general, before.general)))),
        "samples": [{"prompt": prompt, "before": old, "after": new} for prompt, old, new in rows],
    }


def _forgetting(kept: Retention, advice: str) -> Reason:
    """Answers that are only shorter, or in a new style, still resemble the old answer to their own prompt most."""
    old, new = ([each[side] for each in kept["samples"]] for side in ("before", "after"))
    with_other_prompts = float(np.mean(list(map(chrf, new, old[1:] + old[:1]))))
    finding, sample = "It has lost its general answers", kept["samples"][0]
    if kept["score"] > with_other_prompts + STILL_ON_TOPIC:
        finding = "Its answers to general prompts have changed a lot"
        sample = min(kept["samples"], key=lambda each: chrf(each["after"], each["before"]))
    return Reason("forgetting", finding, advice, f": to {sample['prompt']!r} it says {shorten(sample['after'], 40)!r}")


def _overfitting(eval_set: EvalSet, after: Outputs, training_loss: float | None) -> Iterator[Reason]:
    if training_loss is None or not after.losses:  # A run of an earlier release kept none.
        return
    held_out = float(np.average(after.losses, weights=[item.weight for item in eval_set.items]))  # As in training.
    if held_out > max(1.0, OVERFITTED * training_loss):
        losses = f"its loss is {training_loss:.2f} on the training rows and {held_out:.2f} on these"
        advice = "More epochs will not help. Add rows, or take a larger --model."
        yield Reason("overfitting", f"It has learnt its rows by heart: {losses}", advice, explains=True)


def unknown_labels(task: Task | None, eval_set: EvalSet) -> Iterator[Reason]:
    """About scored rows that a model with that task cannot get right."""
    names = set(task.names if task else ())
    lacking = [[x for x in eval_set.task.labels_in(each) if x not in names] for each in eval_set.expected]
    if names and (rows := list(filter(None, lacking))):
        finding = f"In {counted(len(rows), 'scored row')}, the answer has a label that the model was never taught"
        advice = "Train on rows that have it, or correct its spelling."
        yield Reason("unknown_labels", finding, advice, f", such as {rows[0][0]!r:.50}", 5 * len(rows) > len(lacking))


def _to_settle(difference: Difference, eval_set: EvalSet) -> str:
    missing = difference.rows_missing
    if missing is None and difference.rows < FEWEST_ROWS:
        missing = FEWEST_ROWS - difference.rows
    if missing is None or missing > MOST_ROWS_ASKED_FOR:
        return "Try more --epochs or a higher --lr."
    if advice := eval_set.task.rows_to_add(eval_set):
        return advice
    if eval_set.folds:
        return f"About {missing:,} more rows would settle it."
    can_spare_them = not 0 < len(eval_set.training_rows) < 2 * missing
    again = f"train again with --eval-rows {difference.rows + missing}, or " if can_spare_them else ""
    return f"About {missing:,} more would settle it; {again}give a file of new rows to luthier eval."


class _Judgement:
    """The tuned model against the starting one, chance and the baselines. Each difference is in its favour."""

    def __init__(self, answered: BeforeAndAfter, metric: Metric | None = None) -> None:
        self.eval_set, self.before, self.after = answered
        self.task, self.metric = self.eval_set.task, metric or self.eval_set.task.metric
        self.scores = self._scores(self.after)
        self.scores_before = self._scores(self.before) if self.before else None
        self.baselines = self.task.baselines(self.eval_set, self.after, self.metric) if len(self.scores) else {}
        if self.before and self.before.prompted:
            self.baselines["prompted"] = self._scores(replace(self.before, answers=self.before.prompted))
        self.margins = {name: self.scores.minus(scores) for name, scores in self.baselines.items()}

    def _scores(self, outputs: Outputs) -> RowScores:
        return self.task.scores(self.eval_set, outputs, self.metric)

    def summary(self) -> TaskScore:
        return {
            "kind": self.task.kind,
            "metric": self.metric.name,
            "rows": len(self.scores),
            "before": self.scores_before.score if self.scores_before else None,
            "after": self.scores.score,
            "interval": self.scores.interval(),
        }

    def gain(self) -> Difference:
        return self.scores.minus(self.scores_before) if self.scores_before else Difference(0, 0, 0, 0)

    def _fall_of_loss(self) -> Difference:
        if self.task.loss_counts == "never" or self.before is None:
            return Difference(0, 0, 0, 0)
        keys = [item.key for item in self.eval_set.items]
        return LOSS.of(keys, self.before.losses).minus(LOSS.of(keys, self.after.losses))

    def _luck(self) -> tuple[Difference, str] | None:
        """The margin that should show that the answers fit their own rows, if it does not, and that doubt in words."""
        doubtful, name = [], self.task.must_beat or ""
        if (over_baseline := self.margins.get(name)) and not over_baseline.is_gain:
            doubtful.append((over_baseline, f"these rows do not show it to beat {BASELINES.get(name, name)}"))
        if self.task.form == "answers" and len(set(self.eval_set.expected)) > 1:
            # The same answers, given to other rows, score all that their form is worth.
            random, answers = np.random.default_rng(0), np.array(self.after.answers, object)
            tries = 32 if self.metric.total else 8 if self.metric.name in built_in_metrics() else 1
            shuffled = (replace(self.after, answers=random.permutation(answers).tolist()) for _ in range(tries))
            over_chance = self.scores.minus_mean_of(list(map(self._scores, shuffled)))
            if not over_chance.is_sure_gain:
                doubtful.append((over_chance, "answers in the right form could do as well by chance"))
        return min(doubtful, key=lambda pair: pair[0].mean, default=None)

    def outcome(self, task: TaskScore) -> tuple[Outcome, Reason]:
        if broken := damage(self.eval_set, self.before, self.after):
            return "broken", broken._replace(advice="Try a lower --lr, or more steps, and check the data.")
        fall = self._fall_of_loss()
        gain = fall if self.task.loss_counts == "always" else self.gain()
        scores = f"from {score_text(task, task['before'])} to {score_text(task, task['after'])}"
        change = f"{self.metric.title} went {scores} on {counted(task['rows'], 'row')}"
        if self.task.loss_counts == "always":
            change += f", and their loss {'fell' if fall.mean > 0 else 'rose'} by {abs(fall.mean):.3f}"
        if gain.is_loss:
            return "worse", Reason("score_fell", change, TRAIN_LESS)
        if self.eval_set.is_all_trained:
            finding = f"{change}, but all of them were trained on"
            return "unclear", Reason("trained_rows", finding, "Score it on new rows.")
        if not gain.is_gain and fall.is_loss and gain.mean <= 0:
            return "worse", Reason("loss_rose", f"{change}, and their loss rose by {-fall.mean:.3f}", TRAIN_LESS)
        if not gain.is_gain:
            doubt = "which are too few to tell" if gain.mean or gain.rows < FEWEST_ROWS else "which is no change"
            is_at_the_top = all(NEARLY_PERFECT <= (score or 0) <= 1 for score in (task["before"], task["after"]))
            advice = "Score it on harder rows." if is_at_the_top else _to_settle(gain, self.eval_set)
            advice += " Until then, keep the starting model." if gain.mean < 0 else ""
            return "unclear", Reason("no_clear_gain", f"{change}, {doubt}", advice)
        if luck := self._luck():
            margin, doubt = luck
            advice = _to_settle(margin, self.eval_set) if margin.mean > 0.05 else CHECK_THE_DATA
            if len(self.task.names) > 2 and self.task.kind == Labels.kind and all(map(is_one_number, self.task.names)):
                advice += " If the labels are points on a scale, --task regression gives credit for being near."
            return "unclear", Reason("only_the_form", f"{change}, but {doubt}", advice)
        return "better", Reason("score_rose", change)

    def best_baseline(self, task: TaskScore) -> Iterator[Reason]:
        margins = dict(self.margins)
        if "prompted" in margins and self.scores_before and self.baselines["prompted"].score < self.scores_before.score:
            del margins["prompted"]  # The start does better without that prompt, and the outcome is about it.
        for name, margin in sorted(margins.items(), key=lambda pair: pair[1].mean)[:1]:
            said = f"{BASELINES.get(name, name)} scores {score_text(task, self.baselines[name].score)}"
            if margin.mean < 0:
                certainty = "" if margin.is_loss else ", though these rows are too few to be sure"
                advice = TO_BEAT_BASELINE.get(name, CHECK_THE_DATA)
                yield Reason("baseline_wins", f"A baseline wins: {said}{certainty}", advice)
            elif not margin.is_gain and margin.rows >= FEWEST_ROWS and name != self.task.must_beat:
                yield Reason("baseline_ties", f"These rows do not show it to beat a baseline: {said}")

    def about_the_rows(self, task: TaskScore) -> Iterator[Reason]:
        eval_set = self.eval_set
        if eval_set.trained_rows and not eval_set.is_all_trained:
            left_out = counted(eval_set.trained_rows, "row")
            yield Reason("trained_rows", f"The score leaves out {left_out} of its training data")
        if self.task.form != "answers":
            return
        yield from unknown_labels(self.task, eval_set)
        if eval_set.folds:
            task["folds"] = folds = len(set(eval_set.folds))
            finding = f"The score is by cross-validation: each row was answered by one of {folds} models that had not"
            yield Reason("cross_validated", f"{finding} seen it. The saved model is trained on every row")
        if eval_set.no_embeddings:
            yield Reason(
                "no_embeddings",
                "The baseline of frozen embeddings is left out",
                example=f": {eval_set.no_embeddings}",
            )
        near = set[int]()
        if features := eval_set.features:
            cut = sum(len(each.message) > features.longest for each in eval_set.questions)
            if self.task.suits_an_encoder and cut >= NOTABLY_MORE * len(eval_set.questions):
                finding = f"To save time, the baselines read only the beginning of {counted(cut, 'long text')}"
                yield Reason("baselines_cut", f"{finding}. With whole texts they may score higher")
            near = {eval_set.questions[at].key for part in eval_set.parts() for at in features.near_duplicates(*part)}
        others = self.scores.only(np.setdiff1d(self.scores.keys, np.array(list(near), np.uint64)))
        task["near_duplicates"] = len(near)
        if near and not eval_set.is_all_trained and not self.task.scores_every_turn:
            rest = f"; the others score {score_text(task, others.score)}" if len(others) else ""
            finding = f"{len(near):,} of the {task['rows']:,} rows nearly repeat a trained one{rest}"
            yield Reason("near_duplicates", finding)
        if (asked := len({x.key for x in eval_set.questions})) < (rows := len({x.key for x in eval_set.items})):
            yield Reason("sampled", f"To save time, answers were generated for {asked:,} of the {rows:,} rows")
        if self.before and self.before.places:
            asked = len(self.before.places)
            yield Reason("start_sampled", f"The starting model is so far behind that it was asked only {asked} rows")


def is_far_behind(answered: BeforeAndAfter) -> bool:
    """Whether more rows could not bring the start, with or without help in its prompt, near the tuned model."""
    without_baselines = replace(answered.eval_set, training_rows=[], by_embeddings=[])
    judgement = _Judgement(answered._replace(eval_set=without_baselines))
    return min(judgement.gain().low, judgement.margins.get("prompted", judgement.gain()).low) > 0.2


def _on_parent_s_task(parent: BeforeAndAfter, assessment: Assessment) -> Iterator[Reason]:
    judgement = _Judgement(parent)
    if not len(judgement.scores):
        return
    score, gain = judgement.summary(), judgement.gain()
    assessment["parent"] = cast(ParentScore, {**score, "change": [gain.low, gain.high]})
    if parent.eval_set.were_known:
        assessment["parent"]["were_known"] = True
    if gain.is_loss:
        change = f"from {score_text(score, score['before'])} to {score_text(score, score['after'])}"
        finding = f"It has lost some of what it knew: on {earlier_rows(assessment['parent'])} it went {change}"
        advice = "Train on the earlier rows together with the new ones."
        yield Reason("parent_task_fell", finding, advice, explains=True)


def _verdict(outcome: Outcome, reasons: list[Reason]) -> Verdict:
    """A piece of advice is given once, and the general one gives way to that for a known cause."""
    has_cause = outcome != "better" and any(each.explains for each in reasons)
    texts, given = [], set[str]()
    for reason in reasons:
        is_needless = reason.advice in given or (has_cause and not reason.explains)
        texts.append(str(reason._replace(advice="") if is_needless else reason))
        given.add(reason.advice)
    findings = [{"code": each.code, "text": f"{each.finding}."} for each in reasons]
    return cast(Verdict, {"outcome": outcome, "reasons": texts, "findings": findings})


def assess(
    answered: BeforeAndAfter,
    metric: Metric | None = None,
    caveats: Sequence[Reason] = (),
    parent: BeforeAndAfter | None = None,
    if_forgotten: str = "",
    training_loss: float | None = None,
) -> Assessment:
    """Without the starting model's outputs there is no verdict. `if_forgotten` is advice that the recipe allows."""
    eval_set, before, after = answered
    if metric and eval_set.task.form != "answers":
        caveats = [*caveats, Reason("idle_metric", "--metric has no effect, since it needs rows with one answer each")]
        metric = None
    require_something_to_score(metric := metric or eval_set.task.metric, eval_set.expected)
    judgement = _Judgement(answered, metric)
    if not len(judgement.scores):
        return {}
    details = eval_set.task.details(eval_set, before, after)
    assessment: Assessment = {"labels": details.pop("labels")} if "labels" in details else {}
    assessment["task"] = task = cast(TaskScore, judgement.summary() | details)
    assessment["baselines"] = [
        {"name": name, "score": judgement.baselines[name].score, "lead": [margin.low, margin.high]}
        for name, margin in judgement.margins.items()
    ]
    remarks = [*caveats, *judgement.about_the_rows(task)]
    if before is None:
        return assessment
    if kept := _retention(before, after):
        assessment["retention"] = kept
        if kept["score"] < MOSTLY_FORGOTTEN:
            remarks.append(_forgetting(kept, if_forgotten))
    outcome, first = judgement.outcome(task)
    lost = list(_on_parent_s_task(parent, assessment)) if parent else []
    if lost and outcome == "better" and parent and parent.eval_set.task.kind == task["kind"]:
        outcome = "unclear"  # It is an update of one task, which has gained in one place and lost in another.
    findings = [*lost, *eval_set.task.findings(eval_set, details)]
    if outcome != "broken":
        findings += _some_damage(eval_set, before, after)
    if judgement.gain().mean > 0:
        findings += _cut_short(eval_set, before, after)
    is_all_taught = all(each.code != "unknown_labels" for each in remarks)  # Other rows have a huge loss.
    if outcome == "unclear" and is_all_taught and not eval_set.is_all_trained and task["rows"] >= FEWEST_ROWS:
        findings += _overfitting(eval_set, after, training_loss)
    assessment["verdict"] = _verdict(outcome, [first, *findings, *judgement.best_baseline(task), *remarks])
    return assessment
