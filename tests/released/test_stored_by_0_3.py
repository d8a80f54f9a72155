"""What release 0.3 stored opens, evaluates, answers, resumes and can be started from."""

import json
from pathlib import Path

import pytest
from freeze import FINISHED, STOPPED, evaluated, predicted
from helpers import assert_same_weights, losses
from laying import ROUNDING, lay_out

import luthier

RELEASE = Path(__file__).parent / "0.3.0"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    return lay_out(RELEASE, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_scores_and_answers_as_it_did(stored, name):
    then = json.loads(Path("scores.json").read_text())[name]
    task = evaluated(name)["task"]
    assert (task["kind"], task["rows"]) == (then["task"]["kind"], then["task"]["rows"])
    assert task["after"] == pytest.approx(then["task"]["after"], abs=1e-3)
    now = predicted(name)
    assert now["prediction"] == then["predicted"]["prediction"]
    assert now["confidence"] == pytest.approx(then["predicted"]["confidence"], abs=2e-3)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_at_the_weights_that_the_release_reached(stored, name):
    consent = {"episodes.tools": ["tool.py:add"]} if name == "episodes" else {}
    run, unbroken = luthier.resume(stored(name), set=consent), stored(f"{name}-unbroken")
    assert [event["step"] for event in run.events("resume")] == [4]
    assert losses(run) == pytest.approx(losses(unbroken), rel=1e-3, abs=1e-5)
    assert_same_weights(run.output, unbroken.output, ROUNDING)


def test_an_update_keeps_the_stored_split(stored):
    earlier = stored("tags")
    run = luthier.train("tagged.jsonl", start_from=earlier.path, steps=1)
    scored, held_out = ({*(each.path / "held_out.jsonl").read_text().splitlines()} for each in (run, earlier))
    assert scored and scored <= held_out
