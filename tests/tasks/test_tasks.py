"""Tags, regression, rare labels and tool calls, from the file to the prediction."""

import csv
import json
import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
from helpers import END, INPUTS, write_jsonl
from scipy import stats
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import luthier
from luthier import InputError, tasks
from luthier.evaluation.eval_set import Decoder
from luthier.evaluation.records import kept_eval_set
from luthier.evaluation.verdict import BeforeAndAfter, assess
from luthier.runs.verdict_wording import detail_lines
from luthier.tasks import choose_task
from luthier.tasks.labels import Labels
from luthier.tasks.linear import TextFeatures
from luthier.tasks.scores import Question
from luthier.tasks.task import Answers, EvalSet, Item, Outputs, TrainingRow

FILLERS = ("the", "of", "and", "is", "what", "yes", "no", "number", "answer", "question")
LEARNS = {"method": "full", "steps": 200, "batch_size": 8, "lr": 5e-3, "eval_rows": 40}


def assessed(expected, answers, before=None, of_the_start=None, **about):
    """The assessment of made-up answers."""
    task = choose_task(Answers(Counter(expected), **about))
    questions = [Question(n, [], str(n), each, 8, True, n) for n, each in enumerate(expected)]
    eval_set = EvalSet(task, [Item(n, n, n, 1) for n in range(len(expected))], questions)
    start, tuned = (Outputs(x, [True] * len(x), [1.0] * len(x)) for x in (before or ["Hello"] * len(expected), answers))
    return assess(BeforeAndAfter(eval_set, replace(start, **of_the_start or {}), tuned))


def said(assessment):
    return " ".join(assessment["verdict"]["reasons"])


SENTENCES = [f"The {thing} of order {n} was sent on Monday." for n, thing in enumerate(FILLERS * 2)]


def test_a_prompt_that_does_not_help_the_start_is_not_advised():
    worse, better = ["Nothing at all", *SENTENCES[1:]], ["The of order", *SENTENCES[1:]]
    idle = said(assessed(SENTENCES, worse, SENTENCES, {"prompted": better}))
    assert "such a prompt" not in idle
    assert "keep the starting model" in idle
    assert "such a prompt" in said(assessed(SENTENCES, worse, better, {"prompted": SENTENCES}))


def test_new_loops_are_named_although_most_answers_are_sound():
    looping = ["go to the mountains, " * 9] * 4 + SENTENCES[4:]
    assert "4 of its 20 answers repeat themselves, against 0% before" in said(assessed(SENTENCES, looping))
    assert "repeat themselves" not in said(assessed(SENTENCES, looping, looping))


def test_a_gain_over_answers_that_were_cut_off_is_doubted():
    results = [f"{n} + 1 = {n + 1}" for n in range(20)]
    before = ["To work this out, we first"] * 11 + results[11:]
    cut = assessed(results, results, before, {"ended": [False] * 11 + [True] * 9})
    assert "11 of the starting model's 20 answers were cut off" in said(cut)
    assert "cut off" not in said(assessed(results, results, before))


SETS = [["delivery", "billing"], [], ["damage"], ["billing", "delivery"], ["Billing"], ["billing", "damage"]] * 3
WRITTEN = ["billing, delivery", "(none)", "damage", "billing, delivery", "billing", "billing, damage"] * 3


def test_a_model_that_finds_most_of_a_rare_label_is_not_broken_and_one_that_finds_none_is():
    expected = ["yes"] * 18 + ["no"] * 582
    found = assessed(expected, ["yes"] * 11 + ["no"] * 588 + ["yes"])
    assert (found["verdict"]["outcome"], assessed(expected, ["no"] * 600)["verdict"]["outcome"]) == ("better", "broken")


def test_one_scored_row_of_a_rare_label_asks_for_more_of_that_label():
    expected = ["yes"] + ["no"] * 52
    assert "rarest label has only 1 scored row" in said(assessed(expected, expected))


def test_ratings_that_beat_chance_but_not_the_commonest_answer_are_not_put_down_to_chance():
    expected = ["3"] * 70 + ["1", "2", "4", "5"] * 32
    answers = ["1"] * 60 + expected[60:135] + ["3"] * 63
    reasons = said(assessed(expected, answers))
    assert ("beat the commonest answer" in reasons, "by chance" in reasons) == (True, False)
    assert "--task regression" in reasons


def test_an_accuracy_that_the_commonest_label_reaches_is_no_promise():
    expected = ["yes"] * 3 + ["no"] * 97
    assessment = assessed(expected, expected)
    assessment["task"] |= {"calibration_error": 0, "acceptable": [{"accuracy": 0.95, "threshold": 0.5, "share": 1}]}
    assert "commonest label has 97.0% accuracy too" in dict(detail_lines(assessment))["Accept"]


def long_texts_assessed():
    rows = [(f"{'the order was sent ' * 150}{n} and it was {['late', 'torn'][n % 2]}", "ab"[n % 2]) for n in range(60)]
    decoder = SimpleNamespace(prompting=SimpleNamespace(answers_prompts=True), texts=lambda row: TrainingRow(*row))
    questions = [Question(n, [], *row, 8, True, n) for n, row in enumerate(rows[40:])]
    eval_set = EvalSet(Labels(("a", "b")), [Item(n, n, n, 1) for n in range(20)], questions)
    eval_set.training_rows = Decoder.training_rows(decoder, rows[:40])
    outputs = Outputs(eval_set.expected, [True] * 20, [1.0] * 20)
    return assess(BeforeAndAfter(eval_set, outputs, outputs))


def test_the_linear_baseline_reads_long_texts_to_their_end_or_says_that_it_does_not(monkeypatch):
    whole = long_texts_assessed()
    assert (whole["baselines"][1]["name"], whole["baselines"][1]["score"]) == ("linear", 1)
    assert "only the beginning" not in said(whole)
    monkeypatch.setattr("luthier.tasks.linear.MOST_CHARACTERS", 50_000)
    assert "only the beginning of 20 long texts" in said(long_texts_assessed())


def test_rows_that_hardly_count_in_training_show_no_overfitting():
    questions = [Question(n, [], str(n), "ab"[n % 2], 8, True, n) for n in range(20)]
    outputs = Outputs(["a", "b"] * 6 + ["b", "a"] * 4, [True] * 20, [0.01] * 12 + [8.0] * 8)

    def reasons(weight):
        eval_set = EvalSet(Labels(("a", "b")), [Item(n, n, n, 1 if n < 12 else weight) for n in range(20)], questions)
        return said(assess(BeforeAndAfter(eval_set, outputs, outputs), training_loss=0.01))

    assert ("by heart" in reasons(1), "by heart" in reasons(0.001)) == (True, False)


@pytest.mark.parametrize(
    "write",
    [
        *("、".join, "，".join, "، ".join, " / ".join, "/".join, " ".join),
        *(
            lambda tags: "{" + ",".join(tags) + "}",
            lambda tags: str(np.array(tags)),
            lambda tags: f"[{', '.join(tags)}]",
        ),
    ],
)
def test_tags_as_other_languages_and_programs_write_them(trained, write):
    sets = [["billing"], ["damage"], ["delivery"], [], ["billing", "damage"], ["damage", "delivery"]] * 3
    sets.append(["billing", "damage", "delivery"])
    rows = [{"text": f"order {n}", "tags": write(tags)} for n, tags in enumerate(sets)]
    assert trained(rows) == [(", ".join(tags) or "(none)") + END for tags in sets]


@pytest.mark.parametrize(
    ("cells", "count"),
    [
        (["#late #torn", "#late", "#torn #wet"], 3),
        (["<c#><linq>", "<c#>", "<sql><linq>"], 3),
        (["CI/CD", "TCP/IP", "I/O", "machine learning", "learning", "C# F#"], 6),
    ],
)
def test_signs_split_tags_only_where_they_stand_between_them(inspect, cells, count):
    plan = inspect([{"text": f"order {n}", "tags": cell} for n, cell in enumerate(cells * 5)])
    assert plan["task"]["description"] == f"any of {count} tags"


def test_a_mistyped_tag_is_named_and_one_in_wide_letters_is_the_same(inspect):
    cells = ["late", "late, torn", "torn"] * 4 + ["late.", "ｔｏｒｎ"]
    plan = inspect([{"text": f"order {n}", "tags": cell} for n, cell in enumerate(cells)])
    assert plan["task"]["description"] == "any of 3 tags"
    assert "'late.' (1 row) for 'late'" in " ".join(plan["warnings"])


def test_labels_in_two_unicode_forms_are_one_and_single_ones_are_counted(inspect):
    labels = ["Gebühr", "Gebu\u0308hr", "Karte", "Karte"] * 8 + ["Zins", "Miete"]
    plan = inspect([{"text": f"order {n}", "label": label} for n, label in enumerate(labels)])
    assert "2 of the 4 labels occur only once" in " ".join(plan["warnings"])


@pytest.mark.parametrize("write", [list, ", ".join, ";".join, " | ".join, json.dumps, repr])
@pytest.mark.parametrize("column", ["tags", "Labels", "what went wrong"])
def test_every_spelling_of_a_set_of_tags_is_trained_alike(trained, column, write):
    rows = [{"text": f"order {n}", column: write(tags)} for n, tags in enumerate(SETS)]
    named = {"answer": column} if " " in column else {}
    if not named or write not in (list, json.dumps, repr):  # Under another name, a list in varying order is JSON.
        assert trained(rows, **named) == [each + END for each in WRITTEN]
    assert trained(rows, **named, task="tags") == [each + END for each in WRITTEN]


@pytest.mark.parametrize(("on", "off"), [(1, 0), ("TRUE", "FALSE"), ("x", ""), (1.0, None)])
def test_a_column_for_each_tag(inspect, trained, on, off):
    names = "billing", "damage", "delivery"
    rows = [{"text": f"order {n}"} | {x: on if x in tags else off for x in names} for n, tags in enumerate(WRITTEN)]
    unmarked = inspect([row | {"fraud": 0} for row in rows], answer="billing,fraud")["warnings"]
    assert any("No row is marked in the column fraud," in each for each in unmarked)
    assert trained(rows, answer="delivery, billing,damage") == trained(rows, task="tags") == [x + END for x in WRITTEN]
    with pytest.raises(InputError, match="--answer billing,damage,delivery"):
        inspect(rows)
    with pytest.raises(InputError, match="damage should be 0 or 1"):
        inspect([*rows, rows[0] | {"damage": "perhaps"}], answer="billing,damage")


def test_an_empty_cell_is_no_tags(inspect):
    plan = inspect(INPUTS / "tags-in-a-cell.csv")
    assert (plan["task"]["description"], plan["examples"], plan["dropped"]) == ("any of 3 tags", 60, {})


@pytest.mark.parametrize(
    ("column", "cells", "kind"),
    [
        ("category", ["Food, drink", "Travel", "Home, garden"], "labels"),
        ("label", ["Paris, France", "Lyon, France", "Rome, Italy"], "labels"),
        ("labels", [[0, 1, 0], [1, 0, 0]], "json"),
        ("answer", [["Cork", "Sligo"], ["Sligo", "Cork"], ["Cork"]], "json"),
        ("labels", [["O", "O", "B-PER"], ["B-LOC", "O", "O"]], "json"),
        ("label", ["1,5", "2,25", "3", "4,5", "2,5"], "regression"),
        ("price", [str(100 + 7 * n) for n in range(30)], "regression"),
        ("answer", [f"{n}.5" for n in range(30)], "number"),
        ("label", [str(n) for n in range(15)], "labels"),
        ("stars", ["1", "2", "3", "4", "5"], "labels"),
    ],
)
def test_the_task_follows_the_answers_and_their_column(inspect, column, cells, kind):
    rows = [{"text": f"row {n}", column: cells[n % len(cells)]} for n in range(30)]
    assert inspect(rows, answer=column)["task"]["kind"] == kind


def test_a_named_task_replaces_the_detected_one_or_is_refused(inspect):
    stars = [{"text": f"row {n}", "label": n % 5} for n in range(30)]
    assert inspect(stars, task="Regression")["task"]["metric"] == "spearman"
    with pytest.raises(InputError, match="should be numbers, but one is 'damage'"):
        inspect([{"text": "a", "label": "damage"}], task="regression")
    with pytest.raises(InputError, match="Use one of: tags"):
        inspect(stars, task="sorting")


def test_micro_f1_is_scikit_learns():
    choose = random.Random(0)
    expected, given = ([choose.sample("abcd", choose.randint(0, 3)) for _ in range(100)] for _ in range(2))
    task = assessed(*([", ".join(x) or "(none)" for x in side] for side in (expected, given)), are_tags=True)["task"]
    table = MultiLabelBinarizer(classes=list("abcd")).fit_transform
    assert task["after"] == pytest.approx(f1_score(table(expected), table(given), average="micro"))
    assert task["macro_f1"] == pytest.approx(f1_score(table(expected), table(given), average="macro"))


def test_a_regression_is_scored_by_spearman_beside_the_constant():
    generator = np.random.default_rng(0)
    truth = generator.uniform(0, 5, 60).round(2)
    near, far = (truth + generator.normal(0, 0.7, 60)).round(1), generator.choice([-3, 8], 60)
    good, bad = (assessed(list(map(str, truth)), list(map(str, each))) for each in (near, far))
    assert good["task"]["after"] == pytest.approx(stats.spearmanr(truth, near).statistic)
    assert good["task"]["mean_error"] == pytest.approx(abs(truth - near).mean())
    assert good["task"]["constant_mean_error"] == pytest.approx(abs(truth - np.median(truth)).mean())
    assert (good["verdict"]["outcome"], bad["verdict"]["outcome"]) == ("better", "unclear")
    said = " ".join(bad["verdict"]["reasons"])
    assert ("always answering the median would be off" in said, "--eval-rows" in said) == (True, False)


def test_a_rare_label_counts_and_is_named_as_the_cause():
    expected = ["yes" if n % 33 == 0 else "no" for n in range(300)]
    result = assessed(expected, ["no"] * 300)
    assert (result["task"]["metric"], round(result["task"]["after"], 2)) == ("macro_f1", 0.49)
    said = " ".join(result["verdict"]["reasons"])
    assert (result["verdict"]["outcome"], "rare label" in said, "--lr" in said) == ("broken", True, False)
    low, high = assessed(expected, expected)["task"]["interval"]
    assert (low < 0.95, high) == (True, 1)  # Ten positive rows cannot make a perfect score certain.


@pytest.mark.parametrize("evident", [0.0, 0.5, 0.8])
def test_correct_rows_of_a_rare_label_are_not_doubted(evident):
    choose = random.Random(0)
    labels = ["yes" if n % 33 == 0 else "no" for n in range(1500)]
    signs = [["urgent"] if label == "yes" and choose.random() < evident else [] for label in labels]
    texts = [" ".join(choose.choices(FILLERS, k=8) + sign) for sign in signs]
    assert len(TextFeatures(texts, [""]).doubts(labels)) <= 2


def test_a_classifier_that_is_often_wrong_doubts_next_to_nothing():
    with (Path(__file__).parents[2] / "examples/tickets.csv").open() as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    assert len(TextFeatures(texts, [""]).doubts(labels)) <= 3


def test_a_row_between_two_labels_is_not_doubted_and_a_wrong_one_is():
    choose, signs = random.Random(0), {"late": "delayed", "lost": "missing", "fee": "charged"}
    rows = [(f"{' '.join(choose.choices(FILLERS, k=4))} {sign}", label) for label, sign in [*signs.items()] * 40]
    unclear = [(f"{' '.join(choose.choices(FILLERS, k=4))} delayed missing", x) for x in ("late", "lost") * 5]
    texts, labels = zip((rows[0][0], "fee"), *rows[1:], *unclear, strict=True)
    doubted = [each.row for each in TextFeatures(texts, [""]).doubts(labels)]
    assert doubted[0] == 0
    assert len(doubted) <= 2


def test_calling_too_eagerly_makes_a_conversation_wrong(train):
    run = train(INPUTS / "ask-then-call.jsonl", eval_rows=5, steps=1, replay=0)
    eval_set = kept_eval_set(run)
    call = next(each for each in eval_set.expected if "get_order" in each)
    eager = [call if each.expected == "What is the order number?" else each.expected for each in eval_set.questions]
    assert run.result["task"]["rows"] == 5
    assert [eval_set.task.metric(eval_set.questions, each).score for each in (eval_set.expected, eager)] == [1, 0]


def topics(count, seed=0):
    choose = random.Random(seed)
    for _ in range(count):
        found = [topic for topic in ("sky", "sea") if choose.random() < 0.5]
        yield " ".join([*choose.choices(FILLERS, k=5), *found]), found


def test_tags_are_learnt_and_predicted_as_lists(train):
    colours = {"sky": "blue", "sea": "green"}
    run = train([{"text": text, "tags": [colours[x] for x in found]} for text, found in topics(300)], **LEARNS)
    assert (run.result["task"]["metric"], run.result["verdict"]["outcome"]) == ("micro_f1", "better")
    new = write_jsonl("new.jsonl", [{"text": "the of is no and sky sea"}, {"text": "the of is no and"}])
    for out in ("out.jsonl", "out.csv", "out.parquet"):
        luthier.predict(run, new, out)
    assert [json.loads(x)["prediction"] for x in Path("out.jsonl").read_text().splitlines()] == [["blue", "green"], []]
    assert pyarrow.parquet.read_table("out.parquet")["prediction"].to_pylist() == [["blue", "green"], []]
    assert [row["prediction"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())] == [
        "blue, green",
        "",
    ]
    # One tag a row does not look like tags, but the model knows them.
    few = [{"text": "the of no is and sky", "answer": "Blue"}, {"text": "no of is no and", "answer": ""}]
    assert {key: luthier.evaluate(run, few)["task"][key] for key in ("kind", "rows")} == {"kind": "tags", "rows": 2}


def test_an_untrained_model_is_held_to_its_tags_and_to_numbers(train):
    tagged = train([{"text": text, "tags": ["a+b", "c/d (e)"][: len(found)]} for text, found in topics(30)], steps=1)
    assert {tag for row in luthier.load(tagged).predict(FILLERS) for tag in row["prediction"]} <= {"a+b", "c/d (e)"}
    scored = train(INPUTS / "scored-pairs.csv", prompt="sentence1,sentence2", answer="score", steps=1)
    (row,) = luthier.load(scored).predict([{"sentence1": "the sky", "sentence2": "the sea"}])
    assert (type(row["prediction"]), row["problem"]) == (float, "")


def test_a_regression_is_learnt(train):
    rows = [{"text": text, "score": 0.5 + sum(map({"sky": 1, "sea": 2}.get, found))} for text, found in topics(300)]
    result = train(rows, answer="score", **LEARNS).result
    assert (result["task"]["metric"], result["verdict"]["outcome"]) == ("spearman", "better")
    assert [each["name"] for each in result["baselines"]] == ["constant", "linear", "prompted"]


NEW_TASK = """
from dataclasses import dataclass
from luthier.tasks.scores import Metric, row_by_row
from luthier.tasks.task import Task

@dataclass(frozen=True)
class Dates(Task):
    kind, title, rank = "dates", "dates", 0
    metrics = (Metric("same_year", "The share of right years", row_by_row(lambda a, b: a[:4] == b[:4])),)

    @classmethod
    def fits(cls, answers):
        return answers.share(lambda each: each.count("-") == 2) == 1

TASK = Dates
"""


def test_a_new_task_is_one_file(train, cli, monkeypatch, tmp_path, request):
    Path("dates.py").write_text(NEW_TASK)
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    request.addfinalizer(tasks.task_types.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop("luthier.tasks.dates"))
    tasks.task_types.cache_clear()
    run = train([{"prompt": f"what is {n}", "answer": f"19{n}-01-02"} for n in range(10, 50)], eval_rows=10)
    assert "The share of right years went" in run.result["verdict"]["reasons"][0]
    assert "Task: dates" in cli("eval", run.path)[1]
