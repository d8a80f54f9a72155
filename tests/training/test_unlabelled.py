"""A teacher's answers to prompts that have none."""

import json
import threading
from collections import Counter
from pathlib import Path

import pytest
from helpers import assert_same_weights, write_jsonl
from server.test_server import serving
from stand_in_teacher import stand_in_teacher

import luthier
from luthier import InputError

LABELS = ("red", "blue")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"body": f"what is {n}", "label": LABELS[n % 2]} for n in range(40)])


@pytest.fixture
def prompts():
    return write_jsonl("prompts.jsonl", [{"id": n, "body": f"what is {n}"} for n in range(38, 60)])


def taught(run):
    rows = map(json.loads, Path(run.recipe.teacher.answers).read_text().splitlines())
    return {row["messages"][-2]["content"]: row["messages"][-1]["content"] for row in rows}


def by_number(messages):
    return LABELS[int(messages[-1]["content"].split()[-1]) % 2]


def warnings(run):
    return " ".join(run.events("plan")[0]["warnings"])


def test_a_tuned_teacher_s_predictions_are_trained_and_never_held_out(train, prompts):
    teacher = train(steps=20, lr=0.01)
    luthier.predict(teacher, prompts, "predicted.jsonl")
    predicted = {x["body"]: x["prediction"] for x in map(json.loads, Path("predicted.jsonl").read_text().splitlines())}
    alone, run = train(eval_rows=10), train(teacher=teacher, unlabelled=prompts, eval_rows=10, epochs=1)
    assert taught(run) == {key: value for key, value in predicted.items() if key[-2:] >= "40"}
    assert sum(step["examples"] for step in run.events("step")) == 30 + 20
    assert "2 unlabelled prompts" in warnings(run)
    assert run.held_out_path.read_bytes() == alone.held_out_path.read_bytes()
    assert "kl" in run.events("step")[0]
    assert "Its teacher was trained on 10 of these rows" in " ".join(run.result["verdict"]["reasons"])
    teacher.path.rename("moved")
    assert "Its teacher was trained on 10" in " ".join(luthier.evaluate(run)["verdict"]["reasons"])
    fair = train(teacher=alone, unlabelled=prompts, eval_rows=10)
    assert "Its teacher" not in " ".join(fair.result["verdict"]["reasons"])


def test_an_untuned_teacher_is_held_to_the_labels(train, tiny, prompts):
    run = train(teacher=tiny("qwen2"), unlabelled=prompts, alpha=0)
    assert set(taught(run).values()) <= set(LABELS)
    assert "kl" not in run.events("step")[0]


def test_a_server_is_retried_asked_once_and_its_key_is_stored_nowhere(train, inspect, data, prompts, monkeypatch):
    monkeypatch.setenv("LUTHIER_TEACHER_KEY", "sesame")
    monkeypatch.setenv("OPENAI_ORG_ID", "not-for-others")
    tries, together, is_down = Counter(), threading.Barrier(2, timeout=20), True

    def reply(messages):
        number = int(messages[-1]["content"].split()[-1])
        tries[number] += 1
        if number in (40, 41) and tries[number] == 1:
            together.wait()
        if tries[number] <= number % 3:
            return (429, 503)[number % 2]
        odd = {50: 401 if is_down else "Red.", 51: 413, 52: "mauve", 53: "red…"}
        return odd.get(number) or by_number(messages)

    with stand_in_teacher(reply) as server:
        options = {"teacher": server.name, "unlabelled": prompts, "system": "Colour"}
        assert inspect(data, **options)["examples"] == 60
        assert not server.headers
        with pytest.raises(InputError, match=r"401.*LUTHIER_TEACHER_KEY") as refusal:
            train(**options)
        is_down = False
        run = train(**options)
    assert len(server.answered) == len({str(each) for each in server.answered}) == 19
    assert server.answered[0][0]["content"].startswith("Colour\n\nClassify the message.")
    assert taught(run) == {f"what is {n}": LABELS[n % 2] for n in range(40, 60) if n not in (51, 52, 53)}
    assert all(text in warnings(run) for text in ("gave no answer", "'mauve'", "reached --max-new-tokens", "cached"))
    assert server.headers[0]["Authorization"] == "Bearer sesame"
    assert "not-for-others" not in str(server.headers)
    assert "sesame" not in str(refusal.value)
    assert not [path for path in Path().rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]


@pytest.mark.parametrize(
    ("status", "message"), [(400, "refuses or fails every prompt"), (500, "7 times"), (307, "did not")]
)
def test_a_server_that_never_answers_is_named(train, prompts, monkeypatch, status, message):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-others")
    with stand_in_teacher(lambda _: status) as server, pytest.raises(InputError, match=message):
        train(teacher=server.name, unlabelled=prompts)
    assert "not-for-others" not in str(server.headers)


def test_a_run_resumes_and_repeats_without_its_server_or_cache(train, crashed, prompts, monkeypatch, tmp_path):
    with stand_in_teacher(by_number) as server:
        options = {"teacher": server.name, "unlabelled": prompts, "save_every": 2}
        whole, broken = train(**options), crashed(at={"event": "step", "step": 3}, **options)
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "empty"))
    assert_same_weights(luthier.resume(broken).output, whole.output)
    assert_same_weights(luthier.train(config=whole.path / "recipe.yaml").output, whole.output)
    with pytest.raises(InputError, match="not done unasked"):
        luthier.train(config=whole.path / "recipe.yaml", unlabelled=prompts)


def test_prompts_alone_are_answered_by_luthier_s_own_server(train, prompts, tiny):
    teacher = train(steps=30, lr=0.01)
    with serving(wise=teacher.output) as client:
        run = train(None, teacher=f"wise@{client.address}/v1", unlabelled=prompts, eval_rows=4)
    assert taught(run) == taught(train(None, teacher=teacher, unlabelled=prompts))
    assert run.result["task"]["rows"] == 4
    assert "agreement" in warnings(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": "big@http://127.0.0.1:1/v1", "unlabelled": None}, "--unlabelled FILE"),
        ({"teacher": "big@http://me:sesame@127.0.0.1:1/v1"}, "^(?!.*sesame).*LUTHIER_TEACHER_KEY"),
        ({"teacher": None}, "--teacher"),
        ({"unlabelled": "missing.csv"}, "no such file"),
        ({"stream": True}, "does not go with --stream"),
        ({"on_policy": True, "alpha": 0.5}, "own answers"),
    ],
)
def test_refusals(train, tiny, prompts, options, message):
    with pytest.raises(InputError, match=message):
        train(**{"teacher": tiny(), "unlabelled": prompts} | options)
