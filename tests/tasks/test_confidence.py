"""Calibrated confidence and probabilities, against formulas and for both kinds of model."""

import csv
import json

import numpy as np
import pytest
import torch
from helpers import plain_model, shared, topic_rows, write_jsonl
from transformers import AutoTokenizer

import luthier
from luthier.errors import InputError
from luthier.tasks.confidence import Calibration, acceptable, calibrate, calibration_error, with_highest
from luthier.tasks.labels import Labels
from luthier.tasks.scores import Question
from luthier.tasks.task import EvalSet, Outputs, TrainingRow

TEXTS = [row["text"] for row in topic_rows(12, seed=7)]


def test_an_overconfident_model_is_brought_to_its_true_accuracy():
    random = np.random.default_rng(0)
    true_odds = random.normal(1.5, 1.5, 3000)
    right = random.random(3000) < 1 / (1 + np.exp(-true_odds))
    questions = [Question(at, [], "the same words", "a", 1, True, at) for at in range(3000)]
    eval_set = EvalSet(Labels(tuple("abcdefghij"), is_closed=True), [], questions, [TrainingRow("the same words", "a")])
    outputs = Outputs(
        np.where(right, "a", "b").tolist(), [], confidences=(1 / (1 + np.exp(-2 * true_odds - 1))).tolist()
    )
    assert calibration_error(np.array(outputs.confidences), right) > 0.08
    calibration = Calibration.load(calibrate(eval_set, outputs).stored())
    assert calibration.confidence(1 / (1 + np.exp(-5)), "The same  words") == pytest.approx(
        1 / (1 + np.exp(-2)), abs=0.02
    )
    assert calibration.confidence(0.997, "asdf qwer") == pytest.approx(0.1)
    assert calibration_error(np.array(outputs.confidences), right) < 0.03


FOREIGN = (
    "Ich habe meine Karte verloren und weiß nicht, was ich tun soll.",
    "Je ne comprends pas pourquoi mon virement a été refusé.",
    "Muchas gracias por tu ayuda, eres muy amable.",
    "Non riesco ad accedere al mio conto da ieri sera.",
    "Saya tidak bisa masuk ke akun saya sejak kemarin.",
)
"""They are model-written."""


def confidences_after(trained, held_out, texts):
    """Of a model that says 0.9 of every text, and is right on nine in ten held-out rows."""
    questions = [Question(at, [], text, "a", 1, True, at) for at, text in enumerate(held_out)]
    rows = [TrainingRow(text, "a") for text in trained]
    eval_set = EvalSet(Labels(tuple("abcdefghij"), is_closed=True), [], questions, rows)
    answers = ["a" if at % 10 else "b" for at in range(len(held_out))]
    calibration = Calibration.load(calibrate(eval_set, Outputs(answers, [], confidences=[0.9] * len(answers))).stored())
    return np.array([calibration.confidence(0.9, text) for text in texts])


def test_short_rows_with_new_words_do_not_make_a_long_text_of_new_words_usual():
    known = "the parcel came late and its box was torn so please send another one soon"
    held_out = [known] * 90 + [f"the {word}" for word in ("vow", "gym", "fix", "jug", "quiz")] * 2
    strange = "the parcel came late vymjug quizfow gukvix wojfum"
    usual, short, long = confidences_after([known], held_out, [known, "the zip", strange])
    assert (usual > 0.85, short > 0.4, long) == (True, True, pytest.approx(0.1))


def test_rows_that_are_all_alike_leave_some_confidence_for_a_few_new_words():
    known = "the parcel came late and its box was torn so please send another one soon"
    (confidence,) = confidences_after([known], [known] * 100, [f"Hello, {known}. Thanks"])
    assert 0.4 < confidence < 0.85


@pytest.mark.parametrize("rows", [150, 1000])
def test_another_language_is_doubted_when_the_rows_are_about_anything(rows):
    texts = [json.loads(line)["text"] for line in shared("data/emotions_train.jsonl").read_text().splitlines()]
    found = confidences_after(texts[:rows], texts[rows : rows + 200], [*texts[-500:], *FOREIGN])
    assert (found[:500].mean() > 0.87, found[500:].mean() < 0.35) == (True, True)


def test_what_can_be_accepted_is_what_the_threshold_keeps():
    confidences, right = (
        np.repeat([0.999, 0.9, 0.5], [100, 50, 50]),
        np.repeat([1, 1, 0, 1, 0], [100, 45, 5, 25, 25]) > 0,
    )
    assert acceptable(confidences, right, 0.95) == {"accuracy": 0.95, "threshold": 0.9, "share": 0.75}
    assert acceptable(confidences, right, 0.99) == {"accuracy": 0.99, "threshold": 0.999, "share": 0.5}
    assert acceptable(confidences[50:], right[50:], 0.99)["threshold"] is None


@pytest.mark.parametrize("confidence", [0.26, 0.6, 0.999])
def test_probabilities_keep_their_order_and_sum(confidence):
    shares = with_highest(np.array([0.1, 0.85, 0.0, 0.05]), confidence)
    assert (shares.sum(), shares[1]) == pytest.approx((1, confidence), abs=1e-4)
    assert shares.argsort().tolist() == [2, 3, 0, 1]


@pytest.fixture(scope="module")
def language_run(tiny, tmp_path_factory):
    def build(task, **options):
        folder = tmp_path_factory.mktemp(task)
        rows = write_jsonl(folder / "rows.jsonl", topic_rows(200, task))
        return luthier.train(rows, model=tiny(), method="full", lr=1e-2, steps=80, out=folder / "run", **options)

    return build


@pytest.mark.parametrize("kind", ["encoder", "language model"])
def test_the_verdict_s_threshold_holds_for_predict_and_strange_text_is_doubted(encoder_run, language_run, kind):
    run = encoder_run() if kind == "encoder" else language_run("labels", eval_rows=60)
    luthier.predict(run, run.path / "held_out.jsonl", "out.csv", probabilities=True)
    with open("out.csv", encoding="utf-8-sig") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    confidences, right = (
        np.array([float(x["confidence"]) for x in rows]),
        np.array([x["prediction"] == x["label"] for x in rows]),
    )
    assert calibration_error(confidences, right) == pytest.approx(run.result["task"]["calibration_error"], abs=0.01)
    for row in rows:
        assert sum(float(row[f"p_{label}"]) for label in ("bird", "fruit", "tool")) == pytest.approx(1, abs=1e-3)
        assert float(row[f"p_{row['prediction']}"]) == pytest.approx(float(row["confidence"]), abs=1e-3)
    if kind == "encoder":
        found = run.result["task"]["acceptable"][0]
        assert (confidences >= found["threshold"]).mean() == found["share"]
        assert right[confidences >= found["threshold"]].mean() >= 0.95
    assert np.median(confidences) > 0.6
    assert luthier.load(run).predict(["asdf qwer"])[0]["confidence"] == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize("task", ["labels", "tags"])
def test_a_language_model_s_probabilities_equal_those_of_all_answers_spelt_out(language_run, task):
    run, names = language_run(task, eval_rows=0), ["bird", "fruit", "tool"]
    network, tokenizer = plain_model(run.output), AutoTokenizer.from_pretrained(run.output)
    sets = [[name for bit, name in enumerate(names) if mask >> bit & 1] for mask in range(8)]
    answers = sets if task == "tags" else [[name] for name in names]
    for row in luthier.load(run).predict(TEXTS[:4], probabilities=True):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["text"]}], add_generation_prompt=True)
        masses = []
        for answer in answers:
            ids = tokenizer(f"{', '.join(answer) or '(none)'}<|im_end|>", add_special_tokens=False)["input_ids"]
            logits = network(torch.tensor([prompt["input_ids"] + ids])).logits[0, -len(ids) - 1 : -1]
            masses.append(logits.log_softmax(1)[range(len(ids)), ids].sum().exp().item())
        expected = [
            sum(mass for mass, x in zip(masses, answers, strict=True) if name in x) / sum(masses) for name in names
        ]
        assert [row[f"p_{name}"] for name in names] == pytest.approx(expected, abs=0.02)


def test_probabilities_need_labels_or_tags_and_lose_no_column(encoder_run):
    with pytest.raises(InputError, match="--probabilities"):
        luthier.load(encoder_run("regression")).predict(TEXTS, probabilities=True)
    good, empty = luthier.load(encoder_run()).predict(
        [{"text": "Owl Hen", "p_bird": "mine"}, {"text": "x"}], probabilities=True
    )
    assert (good["input_p_bird"], good["p_bird"] > 0.3, "p_tool" in empty) == ("mine", True, True)
