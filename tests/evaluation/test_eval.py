"""`luthier eval`, compared with plain Transformers."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from cli.test_chat import plain_reply
from helpers import COLOURS, pairs, plain_logits, plain_loss, plain_model, write_jsonl
from steps import previewed

import luthier
from luthier.evaluation.evaluating import is_right
from luthier.tasks.scores import wilson_interval


@torch.no_grad()
def assert_plain_scores(report, network, examples):
    hits = [(plain_logits(network, e).argmax(-1).numpy() == e.tokens[1:])[e.weights[1:] > 0] for e in examples]
    loss = plain_loss(network, examples).item()
    expected = {
        "examples": len(examples),
        "loss": loss,
        "perplexity": math.exp(loss),
        "token_accuracy": sum(each.sum() for each in hits) / sum(map(len, hits)),
        "exact_match": sum(each.all() for each in hits) / len(hits),
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_runs_checkpoints_adapters_and_models_score_as_in_transformers(train, inspect, tiny, cli):
    run = train(steps=20, lr=1e-2, save_every=10, system="Colour:")
    file = write_jsonl("test.jsonl", pairs(12))
    examples, checkpoint = previewed(inspect(file, system="Colour:")), run.path / "checkpoints/stage-1-step-10"
    luthier.export(run.path, "adapter", "alone")
    for target, adapter in ((run.path, run.output), (checkpoint, checkpoint), ("alone", run.output)):
        status, out, _ = cli("eval", target, file, "--json")
        assert status == 0
        assert_plain_scores(json.loads(out), plain_model(tiny(), adapter), examples)
        assert_plain_scores(json.loads(out)["base"], plain_model(tiny()), examples)
    report = luthier.evaluate(tiny(), file)
    assert_plain_scores(report, plain_model(tiny()), previewed(inspect(file)))
    assert "base" not in report


@pytest.mark.parametrize(
    "options",
    [
        {"method": "full"},
        {"method": "qlora"},
        {"set": {"model.add_tokens": ["what is"]}},
        {"set": {"lora.bias": "all"}},
    ],
    ids=str,
)
def test_without_data_the_runs_own_before_and_after_are_repeated(train, tiny, options):
    run = train(model=tiny("qwen2"), steps=2, lr=1e-2, eval_rows=6, **options)
    report = luthier.evaluate(run.path)
    assert report["loss"] == pytest.approx(run.result["after"]["loss"], rel=1e-4)
    assert report["base"]["loss"] == pytest.approx(run.result["before"]["loss"], rel=1e-4)


def test_answers_and_label_statistics_equal_plain_generation(train, tiny, cli):
    rows = [{"prompt": f"what is {n}", "answer": COLOURS[n % 4 % 3]} for n in range(16)]
    run = train(rows, steps=20, lr=1e-2)
    answers = [plain_reply(plain_model(tiny(), run.output), row["prompt"]).strip() for row in rows]
    outcomes = [(row["answer"], answer) for row, answer in zip(rows, answers, strict=True)]
    right = sum(wanted == given for wanted, given in outcomes)
    confused = Counter(pair for pair in outcomes if pair[0] != pair[1] and pair[1] in COLOURS)
    assert confused and right
    report = luthier.evaluate(run.path, rows, max_new_tokens=8, save="answers.jsonl")
    saved = [json.loads(line) for line in Path("answers.jsonl").read_bytes().splitlines()]
    assert [(row["expected"], row["answer"]) for row in saved] == outcomes
    assert saved[0]["prompt"] == "what is 0"
    assert saved[0]["base_answer"] == plain_reply(plain_model(tiny()), "what is 0").strip()
    assert (report["answer_match"], report["answer_match_interval"]) == (right / 16, wilson_interval(right, 16))
    for labels in (report["labels"], luthier.evaluate(run.path, rows)["labels"]):
        assert (labels["majority"], labels["majority_baseline"]) == ("red", 0.5)
        assert labels["invalid"] == sum(answer not in COLOURS for answer in answers) / 16
        assert labels["confused"] == [[*pair, times] for pair, times in confused.most_common(5)]
    assert luthier.evaluate(tiny(), rows)["labels"]["invalid"] == 1
    # Only "red" and "green" hold "re".
    status, out, _ = cli("eval", run.path, write_jsonl("<b>.jsonl", rows), "--extract", "re|blue", "--json")
    alike = sum((wanted == "blue") == (given == "blue") and given in COLOURS for wanted, given in outcomes)
    assert (status, json.loads(out)["answer_match"]) == (0, alike / 16)
    page = (run.path / "report.html").read_text()
    assert all(text in page for text in ("Evaluation on &lt;b&gt;.jsonl", report["worst"][0]["prompt"], "50.0%"))
    assert "Worst examples" in cli("eval", run.path, "<b>.jsonl", "--generate")[1]


def test_the_interval_is_wilsons():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion", table II.
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ("so #### 1,000", "2 + 2\n#### 1000.0", True),
        ("#### 3\n#### 4", "#### 4", True),
        ("#### 10", "#### 100", False),
        ("4", "#### 4", False),
        ("#### 4", "4", True),
    ],
)
def test_extract_compares_the_last_match(answer, expected, right):
    assert is_right(answer, expected, re.compile("#### (.+)")) is right


def test_bad_input_gets_one_message(tiny, data, cli):
    for arguments, message in (
        ([], "Name a data file"),
        ([data, "--extract", "("], "not a regular expression"),
        ([data, "--save", data], "exists already"),
    ):
        status, out, error = cli("eval", tiny(), *arguments)
        assert (status, out, message in error) == (2, "", True)
