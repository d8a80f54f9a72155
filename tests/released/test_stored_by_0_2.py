"""What release 0.2, commit 1f5a75e, stored opens, evaluates, exports, resumes and repeats."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import assert_same_weights, losses, notices
from laying import ROUNDING, assert_scores_as_released, backdate, lay_out
from transformers import AutoTokenizer

import luthier
from luthier.exports.hub import model_card
from luthier.generation.remote import Server
from luthier.generation.target import Target
from luthier.recipe.schema import BaseModelSpec

RELEASE = Path(__file__).parent / "1f5a75e"
SYSTEM = "Colour: red"
SHORT = {"model": "base", "steps": 14, "batch_size": 4, "rank": 2, "eval_rows": 8}
STOPPED = ["sft", "dpo", "grpo"]
"""Each was trained twice: stopped at step 6, and to its end as NAME-unbroken."""
TOOL = {"name": "sky", "description": "the sky", "parameters": {"type": "object", "properties": {}}}
FINISHED = ["labels", "tools", "tuned", *(f"{name}-unbroken" for name in STOPPED)]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    return lay_out(RELEASE, tmp_path, monkeypatch)


def test_the_files_stay_small():
    assert sum(path.stat().st_size for path in RELEASE.rglob("*") if path.is_file()) < 5_000_000


def test_runs_are_listed_and_shown_with_their_verdicts(stored, cli):
    listed = {line["name"]: line["status"] for line in json.loads(cli("runs", "--json")[1])}
    stopped = [*STOPPED, "misread", "tuning"]
    assert listed == dict.fromkeys([*FINISHED, "taught"], "done") | dict.fromkeys(stopped, "stopped")
    for name in FINISHED:
        status, out, _ = cli("watch", f"runs/{name}")
        assert status == 0
        assert stored(name).result["verdict"]["reasons"][0][:30] in " ".join(out.split())


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_scores_what_it_did(stored, name):
    then, now = assert_scores_as_released(RELEASE, name)
    assert now["task"]["after"] == pytest.approx(then["task"]["after"], abs=1e-3)
    assert now["verdict"]["outcome"] == then["verdict"]["outcome"]


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_exports_with_its_answers(stored, name):
    report = luthier.export(stored(name), "merged", "merged", dtype="fp32")
    assert report["logit_difference"] < 1e-3
    assert report["same_answers"] == report["compared_answers"] > 0


@pytest.mark.parametrize("to", ["adapter", "merged", "tokenizer"])
def test_an_export_gains_the_template_that_the_release_left_out(stored, to):
    luthier.export(stored("tools"), to, "exported")
    prompt = AutoTokenizer.from_pretrained("exported").apply_chat_template(
        [{"role": "user", "content": "3"}], tools=[{"type": "function", "function": TOOL}], tokenize=False
    )
    assert prompt.startswith(f"<|im_start|>system\n{SYSTEM}\n\n<tools>\n")
    assert TOOL["description"] in prompt


def test_the_model_card_has_the_stored_findings_without_their_examples(stored):
    card = model_card(Target(BaseModelSpec(name=str(stored("labels").output))), is_adapter=True)
    assert any("it says" in reason for reason in stored("labels").result["verdict"]["reasons"])
    assert "It has lost its general answers." in card
    assert "it says" not in card


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_at_the_weights_that_the_release_reached(stored, name):
    run, unbroken = luthier.resume(stored(name)), stored(f"{name}-unbroken")
    assert [event["step"] for event in run.events("resume")] == [6]
    assert losses(run) == pytest.approx(losses(unbroken), rel=1e-3, abs=1e-5)
    assert_same_weights(run.output, unbroken.output, ROUNDING)
    assert run.result["task"]["after"] == pytest.approx(unbroken.result["task"]["after"])


@pytest.mark.parametrize("name", ["labels", "tuned", "taught", *(f"{name}-unbroken" for name in STOPPED)])
def test_a_stored_recipe_repeats_its_run(stored, name):
    run = stored(name)
    again = luthier.train(config=run.path / "recipe.yaml")
    assert losses(again) == pytest.approx(losses(run), rel=2e-3, abs=1e-5)


def test_a_stopped_search_goes_on_with_its_trials(stored):
    earlier = stored("tuning").result["tuning"]["trials"]
    run = luthier.resume(stored("tuning"))
    assert run.status == "done"
    assert run.result["tuning"]["trials"][: len(earlier)] == earlier


def test_a_run_on_data_that_the_release_misread_goes_on_with_all_rows(stored):
    backdate("classes.jsonl")
    held_out = stored("misread").held_out_path.read_bytes()
    run = luthier.resume(stored("misread"))
    assert (run.status, len(losses(run)), run.held_out_path.read_bytes()) == ("done", 14, held_out)
    assert "reads the data differently" in notices(run)
    plans = run.events("plan")
    assert (plans[0]["examples"], plans[-1]["examples"]) == (45, 60)
    assert plans[-1]["held_out"] == run.result["task"]["rows"] == 8


def test_data_that_was_edited_since_is_still_refused(stored):
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("what is 3 ", "what was 3 "))
    with pytest.raises(luthier.InputError, match="has changed"):
        luthier.resume(stored("sft"))


@pytest.fixture
def moved(tmp_path):
    """The files byte for byte, since unfinished answers know their model by its digest."""
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)


def test_an_unfinished_prediction_goes_on(moved):
    assert luthier.predict("runs/sft-unbroken", "prompts.txt", "resumed.csv")["resumed_at"] == 120
    ours, theirs = (Path(name).read_text().splitlines() for name in ("resumed.csv", "predicted.csv"))
    assert ours[:121] == theirs[:121]
    assert [line.split(",")[:2] for line in ours] == [line.split(",")[:2] for line in theirs]


def test_unfinished_answers_go_on(moved):
    report = luthier.generate("runs/labels", "prompts.txt", "generated.jsonl", limit=14, max_new_tokens=4)
    assert (report["resumed_at"], report["rows"]) == (10, 14)


def test_a_teacher_s_answers_are_not_paid_for_again(stored, monkeypatch):
    monkeypatch.setattr(Server, "ask", lambda *_: pytest.fail("the teacher was asked again"))
    teacher = stored("taught").recipe.teacher.name
    run = luthier.train("rows.csv", teacher=teacher, unlabelled="prompts.txt", **SHORT | {"steps": 1})
    assert "200 of the teacher's answers were cached" in " ".join(run.events("plan")[0]["warnings"])
