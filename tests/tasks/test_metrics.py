"""Scores and intervals, against formulas and the usual libraries."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from helpers import INPUTS
from scipy import stats
from sklearn.metrics import f1_score

from luthier import InputError
from luthier.evaluation.metrics import metric_named
from luthier.evaluation.verdict import is_repetitive
from luthier.tasks import choose_task
from luthier.tasks.scores import Question, interval, paired
from luthier.tasks.task import Answers


def by_row(metric, *pairs):
    questions = [Question(n, [], f"message {n}", expected, 8, True, n) for n, (_, expected) in enumerate(pairs)]
    return metric_named(metric)(questions, [answer for answer, _ in pairs])


def scores(metric, *pairs):
    return by_row(metric, *pairs).values.tolist()


def kind_of(answers, column=()):
    return choose_task(Answers(Counter(answers), column_words=column)).kind


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("metric", "answer", "expected", "score"),
    [
        ("field_f1", '{ "b":2.0,\n"a":[1,2] }', '{"a": [1, 2], "b": 2}', 1),
        ("field_f1", '{"a": 1, "b": {"c": 3}, "d": 4}', '{"a": 1, "b": {"c": 2}}', 0.4),
        ("field_f1", '{"a": "1"}', '{"a": 1}', 0),
        ("field_f1", "{}", "{}", 1),
        ("field_f1", '{"a": 1', '{"a": 1}', 0),
        ("number", "3 boxes of 400 make $1,200.", "1200.0", 1),
        ("number", "#### 18\nNext, 4 more", "9 + 9 = 18\n#### 18", 1),
        ("number", "20-5", "-5", 0),
        ("number", "none", "0", 0),
        ("tool_calls", call("b") + call("a", y=2, x=1), f"Sure. {call('a', x=1, y=2)}{call('b')}", 1),
        ("tool_calls", call("a", x=2), call("a", x=1), 0),
        ("tool_calls", call("a"), "No tool fits.", 0),
        ("chrf", "xyz", "abc", 0),
    ],
)
def test_what_counts_as_right(metric, answer, expected, score):
    assert scores(metric, (answer, expected)) == [pytest.approx(score)]


def test_macro_f1_is_scikit_learns():
    random = np.random.default_rng(0)
    expected = random.choice(list("aaabcd"), 200)
    answers = np.where(random.random(200) < 0.6, expected, random.choice(list("abcx"), 200))
    ours = by_row("macro_f1", *zip(answers.tolist(), expected.tolist(), strict=True)).score
    assert ours == pytest.approx(f1_score(expected, answers, labels=list("abcd"), average="macro"))


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["yes", "no"] * 5, "labels"),
        (["1", "2", "3"] * 5, "labels"),
        ([str(n % 20) for n in range(60)], "number"),
        ([f"So there are {n} left.\n#### {n}" for n in range(9)], "number"),
        (['{"a": 1}', "{}"] * 5, "json"),
        ([call("a"), call("b", x=1), "No tool fits."], "tool_calls"),
        ([f"It opened in {1900 + n}, by the river." for n in range(9)], "text"),
    ],
)
def test_the_kind_of_task_follows_the_answers(answers, kind):
    assert kind_of(answers) == kind


def test_intervals_are_students_on_many_rows_and_hold_their_level_on_few():
    random = np.random.default_rng(0)
    first, second = random.random((2, 2000))
    assert paired(first, second)[1:3] == pytest.approx(
        tuple(stats.ttest_rel(first, second).confidence_interval()), abs=1e-4
    )
    assert interval(first) == pytest.approx(list(stats.ttest_1samp(first, 0).confidence_interval()))
    for rows in (10, 30, 100):
        assert np.mean([paired(*(random.random((2, rows)) < 0.3)).is_gain for _ in range(1000)]) < 0.04
    assert not paired([1] * 6, [0] * 6).is_gain


def test_the_rows_that_are_said_to_be_missing_would_settle_it():
    first, second = [1] * 12 + [0] * 38, [0] * 12 + [1] * 7 + [0] * 31
    lead = paired(first, second)
    times = round(1 + lead.rows_missing / 50)
    assert (lead.is_gain, paired(first * times, second * times).is_gain) == (False, True)
    assert not paired(first * (times // 4), second * (times // 4)).is_gain


def test_repetition_is_told_from_prose():
    assert all(map(is_repetitive, ["airs" * 9, "Well, " + "the card is the card is " * 8, "_" * 12]))
    assert not any(
        map(is_repetitive, ["card_arrival", "", "The sky looks blue because air scatters short waves most."])
    )


def test_a_users_function_is_called_by_its_names_and_its_failures_are_placed():
    Path("mine.py").write_text(
        "def longer(a, b): return len(a) - len(b)\n"
        "def named(expected, prompt, answer): return len(prompt + answer)\n"
        "def lone(a): return 1\n"
        "def fails(answer, expected): return None\n"
    )
    assert (scores("mine.py:longer", ("abc", "a")), scores("mine.py:named", ("abc", "a"))) == ([2], [12])
    for name, message in (("loner", "Did you mean longer"), ("lone", "Write it as"), ("fails", "'abc' to 'message 0'")):
        with pytest.raises(InputError, match=message):
            scores(f"mine.py:{name}", ("abc", "a"))


def test_a_judge_is_asked_in_both_orders(monkeypatch):
    keys = set()

    class Judge(BaseHTTPRequestHandler):
        """It likes the word "good", and otherwise the first place."""

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            keys.add((self.path, body["model"], self.headers["Authorization"]))
            text = body["messages"][0]["content"]
            reply = "Hmm" if "odd" in text else "B." if "good" in text.partition("<B>")[2] else "A"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("LUTHIER_JUDGE_KEY", "sesame")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        judge = f"judge:wise@http://127.0.0.1:{server.server_port}/v1"
        assert scores(judge, ("good", "bad"), ("bad", "good"), ("one", "other")) == [1, 0, 0.5]
        with pytest.raises(InputError, match="not A or B"):
            scores(judge, ("odd", "other"))
        server.shutdown()
    assert keys == {("/v1/chat/completions", "wise", "Bearer sesame")}


def test_a_local_judge_gives_opposite_scores_when_the_answers_change_places(tiny):
    questions = [Question(0, [], "the sky", expected, 8, True, len(expected)) for expected in ("red", "blue sea")]
    assert metric_named(f"judge:{tiny()}")(questions, ["blue sea", "red"]).values.sum() == 1


@pytest.mark.parametrize(
    ("answer", "same", "other"),
    [("-$5", "-5", "5"), ("\u22125", "-5.0", "5"), ("so 1/2", "0.5", "2"), ("1e5", "100,000", "1"), ("red", "red", "")],
)
def test_a_number_is_read_whole(answer, same, other):
    assert scores("number", (answer, same), (answer, other)) == [1, 0]


@pytest.mark.parametrize("form", ["1905-09-{}", "13/09/19{}", "at 10:{}", "AB-{}", "v1.2.{}", "555-01{}"])
def test_dates_times_and_codes_are_not_scored_by_their_last_digits(form):
    assert kind_of([form.format(n) for n in range(10, 40)]) == "text"


@pytest.mark.parametrize("form", ["-{}", "Total:{}", "x={}.", "It is $1,{}0.", "\\boxed{{{}}}", "**{}.5%**", "#### {}"])
def test_a_dressed_number_is_still_one(form):
    assert kind_of([form.format(n) for n in range(10, 40)]) == "number"


def test_an_interval_between_shares_stays_within_what_is_possible():
    assert (paired([1] * 40, [0] * 40).high, paired([0] * 40, [1] * 40).low) == (1, -1)


@pytest.mark.parametrize(
    "case", [*map(json.loads, (INPUTS / "scored-answers.jsonl").read_text().splitlines())], ids=str
)
def test_position_counts_and_results_are_read_as_people_write_them(case):
    (score,) = scores(case["metric"], (case["said"], case["expected"]))
    assert score < 1 if case["right_score"] == "below 1" else score == case["right_score"]


@pytest.mark.parametrize(
    ("answer", "same", "other"),
    [
        (r"So it is $\boxed{\sqrt{18}}$.", r"3\sqrt{2}", "18"),
        (r"\boxed{\dfrac34}", "0.75", "4"),
        (r"The answer is $2^{10}$.", "1,024", "10"),
        (r"\boxed{90^\circ}", "90", "9"),
        (r"\boxed{(1, 2)}", r"\left( 1,2 \right)", r"\boxed{(2, 1)}"),
        (r"\boxed{5\text{ cm}}", "5", "6"),
    ],
)
def test_formulas_are_compared_by_their_value_in_any_thread(answer, same, other):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scores, "number", (answer, same), (answer, other)).result() == [1, 0]
        assert pool.submit(scores, "number", (r"\boxed{9^{9^{9^9}}}", same)).result(20) == [0]


def test_the_interval_of_macro_f1_stays_within_its_range():
    low, high = by_row("macro_f1", *[("a", "a")] * 30, ("b", "b"), ("b", "b"), ("a", "b")).interval()
    assert 0 < low < high <= 1
