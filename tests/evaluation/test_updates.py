"""Runs that go on from others, in stages or with `--start-from`. No verdict may rest on a row that was trained on."""

import json
import random
from pathlib import Path

import pytest
from evaluation.test_verdict import LEARNS, rows
from helpers import ROOT, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from laying import lay_out

import luthier
from luthier.data.corpus import preparing
from luthier.training.language_learner import LanguageLearner


@pytest.fixture
def prompts_trained(monkeypatch):
    """Every user's message that reaches an optimizer, as text. It knows nothing of keys."""
    seen, learn = set(), LanguageLearner.learn

    def watched(learner, groups, *others):
        for example in (each for group in groups for each in group.examples):
            text = learner.plan.model_spec.vocabulary.decode(example.tokens)
            seen.add(text.rpartition("user\n")[2].partition("<|im_end|>")[0].lower())
        return learn(learner, groups, *others)

    monkeypatch.setattr(LanguageLearner, "learn", watched)
    return seen


def prompts_scored(run):
    """From the run's own file of them."""
    path = run.path / "held_out.jsonl"
    return {json.loads(line)["prompt"].lower() for line in path.read_text().splitlines()} if path.exists() else set()


@st.composite
def histories(draw):
    """Runs that follow each other, each with stages on overlapping parts of one pool of rows."""
    stage = st.fixed_dictionaries(
        {
            "first": st.integers(0, 60),
            "rows": st.integers(12, 100),
            "copies": st.integers(1, 2),
            "stream": st.booleans(),
            "is_sorted": st.booleans(),
            "is_shouted": st.booleans(),
            "is_feedback": st.sampled_from([False, False, False, True]),
            "eval_rows": st.sampled_from([None, None, 0, 5, 0.4]),
        }
    )
    return draw(st.lists(st.lists(stage, min_size=1, max_size=2), min_size=1, max_size=3))


def stage_settings(stage, name):
    some = rows(160)[stage["first"] :][: stage["rows"]]
    some = sorted(some, key=lambda row: row["answer"]) if stage["is_sorted"] else some
    some = [row | {"prompt": row["prompt"].upper()} for row in some] if stage["is_shouted"] else some
    if stage["is_feedback"]:
        some = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in some]
    return {
        "data": {"sources": write_jsonl(name, some * stage["copies"]), "stream": stage["stream"]},
        "objective": "dpo" if stage["is_feedback"] else "sft",
        "training": {"epochs": 1, "batch_size": 64},
        "eval": {"rows": stage["eval_rows"], "samples": 0},
    }


@settings(max_examples=8)
@given(history=histories())
def test_no_scored_prompt_was_trained_on(tiny, prompts_trained, history):
    prompts_trained.clear()
    start = {"model": tiny()}
    for number, stages in enumerate(history):
        stages = [stage_settings(each, f"{number}-{at}.jsonl") for at, each in enumerate(stages)]
        run = luthier.train(config={"stages": stages}, seed=number, **start)
        assert not prompts_scored(run) & prompts_trained
        assert run.result.get("task", {}).get("rows", 0) == len(prompts_scored(run))
        start = {"start_from": run.path}


@settings(max_examples=8)
@given(
    seed=st.integers(0, 1000),
    answers=st.sampled_from(
        [["red", "blue", "green"], ["red"] * 9 + ["blue"], [0.5, 1.5, 2.5, 4], [[], ["red"], ["red", "sky"]]]
    ),
    copies=st.integers(1, 3),
    stream=st.booleans(),
    has_parent=st.booleans(),
)
def test_shuffled_labels_are_never_better(tiny, seed, answers, copies, stream, has_parent):
    choose = random.Random(seed)
    shuffled = [{"prompt": row["prompt"], "labels": choose.choice(answers)} for row in rows(110, seed)] * copies
    options = LEARNS | {"eval_rows": None, "stream": stream, "steps": 60}
    start = luthier.train(shuffled[:100], model=tiny(), **options).output if has_parent else tiny()
    assert luthier.train(shuffled, model=start, **options).result["verdict"]["outcome"] != "better"


@pytest.fixture(scope="module")
def last_week(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("last-week")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUTHIER_CACHE", str(folder / "cache"))
        options = LEARNS | {"eval_rows": None, "steps": 120}
        return luthier.train(rows(200), model=tiny(), out=folder / "run", set={"runtime.device": "cpu"}, **options)


def test_the_weekly_update_keeps_the_split_and_claims_no_gain(last_week, cli, prompts_trained):
    run = luthier.train(
        rows(200) + rows(20, seed=1), start_from=last_week.path, method="full", lr=1e-4, steps=150, seed=3
    )
    assert not prompts_trained & prompts_scored(last_week)
    assert prompts_scored(last_week) <= prompts_scored(run)
    assert run.result["verdict"]["outcome"] == "unclear"
    assert run.result["parent"]["before"] == last_week.result["task"]["after"]
    assert "on the earlier run's" in cli("watch", run.path)[1]


def test_a_label_that_the_new_file_lacks_is_kept_and_its_loss_is_said(last_week):
    without_red = [row | {"answer": row["answer"].replace("red", "blue")} for row in rows(200, seed=1)]
    run = luthier.train(without_red, start_from=last_week.path, **LEARNS | {"lr": 3e-3})
    assert "one of 3 labels" in repr(luthier.load(run))
    assert run.result["task"]["after"] > run.result["task"]["before"] + 0.2
    assert run.result["parent"]["after"] < run.result["parent"]["before"] - 0.2
    assert run.result["verdict"]["outcome"] == "unclear"
    assert "It has lost some of what it knew" in run.result["verdict"]["reasons"][1]
    original = [each["before"] for each in last_week.result["retention"]["samples"]]
    assert [each["before"] for each in run.result["retention"]["samples"]] == original


@pytest.mark.parametrize("is_earlier_stage", [False, True])
def test_a_scored_prompt_beyond_what_was_counted_of_a_stream_is_not_trained(
    train, prompts_trained, monkeypatch, is_earlier_stage
):
    monkeypatch.setattr(preparing, "SURVEYED_TOKENS", 0)
    numbered = [{"prompt": f"row {number}", "answer": "red"} for number in range(2300)]
    stream, late = write_jsonl("stream.jsonl", numbered), write_jsonl("late.jsonl", numbered[2200:])
    if is_earlier_stage:
        first = {"data": {"sources": [stream], "stream": True}, "training": {"steps": 6, "batch_size": 400}}
        run = train(late, eval_rows=20, set={"stages": [first, {}]})
    else:
        run = train(stream, stream=True, steps=6, batch_size=400, eval_data=late, eval_rows=None)
    assert "row 2150" in prompts_trained
    assert prompts_scored(run)
    assert not prompts_trained & prompts_scored(run)


def test_eval_without_the_base_says_which_rows_were_trained_on(train):
    run = train(rows(40))
    assert "trained on every one of these rows" in " ".join(luthier.evaluate(run, rows(40), base=False)["warnings"])
    assert "leaves out 40 rows" in " ".join(luthier.evaluate(run, rows(40) + rows(20, seed=1), base=False)["warnings"])


def test_if_the_parent_has_trained_on_every_row_that_is_said(train):
    run = train(rows(60), start_from=train(rows(60)).path, eval_rows=None)
    assert "was trained on 60 of the 60 rows" in " ".join(run.events("plan")[0]["warnings"])
    assert "verdict" not in run.result


def test_a_run_of_an_earlier_release_can_be_the_parent(tmp_path, monkeypatch):
    parent = lay_out(ROOT / "tests/released/1f5a75e", tmp_path, monkeypatch)("sft-unbroken")
    run = luthier.train("rows.csv", start_from=parent.path, steps=2)
    then = json.loads((parent.path / "answers/exam.json").read_text())["record"]
    assert prompts_scored(run) == {question[2] for question in then["questions"]}


def test_the_best_step_is_chosen_by_the_task_s_score_on_other_rows(train, prompts_trained):
    run = train(rows(), **LEARNS | {"eval_every": 10, "steps": 60})
    evaluations = run.events("eval")[1:]
    best = max(evaluations, key=lambda each: (each["validation_score"], -each["validation_loss"], each["step"]))
    assert run.result["stages"][0]["kept_step"] == best["step"]
    assert len({row["prompt"] for row in rows()} - prompts_trained - prompts_scored(run)) == 20
    assert "chose the checkpoint" not in " ".join(run.result["verdict"]["reasons"])


def test_the_held_out_rows_are_kept_as_they_were_read(train):
    Path("rows.csv").write_text("Id;Text;Label\n" + "".join(f"{n:03};what is {n};{n % 3}\n" for n in range(40)))
    run = train("rows.csv", eval_rows=6)
    kept = [json.loads(line) for line in (run.path / "held_out.jsonl").read_text().splitlines()]
    assert kept == [{"Id": x["Id"], "Text": f"what is {int(x['Id'])}", "Label": str(int(x["Id"]) % 3)} for x in kept]
    assert luthier.evaluate(run, run.path / "held_out.jsonl")["loss"] == pytest.approx(
        run.result["after"]["loss"], rel=1e-4
    )


def test_a_pipeline_can_stop_a_bad_model(last_week, train, cli):
    new = write_jsonl("new.jsonl", rows(40, seed=2))
    assert cli("eval", last_week.path, new, "--fail-under", 0.9)[0] == 0
    status, out, error = cli("eval", last_week.path, new, "--fail-under", 1.01, "--json")
    assert (status, json.loads(out)["passed"], "failed, since the score is" in error) == (3, False, True)
    assert "write 85% as 0.85" in luthier.evaluate(last_week, new, fail_under=85)["failed_since"]
    held_out = (last_week.path / "held_out.jsonl").read_text().splitlines()
    seen = write_jsonl("seen.jsonl", [row for row in rows(200) if row not in map(json.loads, held_out)])
    status, out, error = cli("eval", last_week.path, seen, "--fail-under", 0.9, "--json")
    assert (status, json.loads(out)["task"]["after"] >= 0.9, "trained on every one" in error) == (3, True, True)
    broken = train(rows(), model=last_week.output, **LEARNS | {"lr": 3.0, "steps": 5})
    for flags in ([], ["--no-base"]):
        status, _, error = cli("eval", broken.path, new, "--fail-under", 0, *flags)
        assert (status, "is broken" in error) == (3, True)
