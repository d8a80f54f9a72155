"""`--minutes`. The machine's pace is given, so that nothing here depends on a clock."""

import pytest
from helpers import assert_same_weights, notices, pairs

import luthier
from luthier import InputError
from luthier.training import stages, timing
from luthier.training.before_and_after import Overhead

HOURS = {"minutes": 1000, "steps": None, "eval_rows": 4, "lr": 1e-3}


@pytest.fixture
def pace(monkeypatch):
    """Steps are really timed, and then said to take this many minutes."""

    def set_pace(minutes):
        timed = timing.seconds_per_step
        monkeypatch.setattr(
            timing, "seconds_per_step", lambda stage, learner, _: timed(stage, learner, 0) * 0 + 60 * minutes
        )

    return set_pace


def test_the_steps_fill_the_time_and_the_stored_recipe_repeats_the_run(train, pace):
    pace(40)
    run = train(**HOURS)
    assert 0.9 * 1000 <= 40 * run.result["steps"] <= 1000
    assert (run.recipe.minutes, run.recipe.training.steps) == (None, run.result["steps"])
    rates = [event["lr"] for event in run.events("step")]
    assert rates[-1] < max(rates) / 20
    assert_same_weights(luthier.train(config=run.path / "recipe.yaml", out="again").output, run.output)


def test_what_prompt_noise_saves_is_spent_on_steps(train, pace):
    pace(20)
    whole, noisy = (train(**HOURS, set={"training.prompt_noise": chance}) for chance in (0, 0.5))
    assert noisy.result["steps"] > whole.result["steps"]
    tokens = [sum(event["computed_tokens"] for event in run.events("step")) for run in (whole, noisy)]
    assert tokens[1] == pytest.approx(tokens[0], rel=0.05)


def test_resuming_keeps_the_steps_on_a_slower_machine(train, crashed, pace):
    pace(40)
    unbroken, run = train(**HOURS), crashed(at={"event": "step", "step": 9}, save_every=4, **HOURS)
    pace(400)
    assert_same_weights(luthier.resume(run).output, unbroken.output)


def test_a_run_that_died_before_its_steps_were_known_resumes(train, crashed, pace):
    pace(100)
    run = crashed(at={"event": "eval"}, **HOURS)
    assert_same_weights(luthier.resume(run).output, train(**HOURS).output)


def test_time_to_spare_is_not_spent_on_more_epochs(train, pace):
    pace(0.01)
    run = train(**HOURS | {"epochs": 2})
    assert run.result["steps"] == 2 * 9
    assert "early, after 2 epochs" in notices(run)


def test_too_little_time_is_said(train, pace):
    pace(2000)
    run = train(**HOURS)
    assert (run.result["steps"], "is too short" in notices(run)) == (1, True)


def test_evaluations_leave_time_to_train_and_a_long_warm_up_is_named(train, pace, monkeypatch):
    pace(40)
    monkeypatch.setattr(stages, "record_beginning", lambda *_: Overhead(evaluation=100 * 60))
    monkeypatch.setattr(stages, "record_end", lambda *_: None)
    run = train(**HOURS, eval_every=0.05, set={"optimizer.warmup": 20})
    assert 900 <= 40 * run.result["steps"] + 100 * len(run.events("eval")) <= 1000
    assert run.result["steps"] > 10
    assert all(part in notices(run) for part in ("eval.every is raised", "optimizer.warmup is 20"))


def test_a_late_run_says_so(train):
    assert "longer than --minutes" in notices(train(**HOURS | {"minutes": 1e-4}))


def test_a_verdict_that_is_cut_to_fit_is_announced(train):
    run = train(pairs(160), **HOURS | {"minutes": 1e-4, "eval_rows": None})
    planned = run.events("plan")[0]["task"]["rows"]
    assert run.result["task"]["rows"] == 20 < planned
    assert f"time for 20 of the {planned} rows" in notices(run)


def test_a_teachers_cache_is_refused(train, tiny):
    with pytest.raises(InputError, match="cannot be fitted"):
        train(**HOURS, teacher=tiny(), set={"teacher.cache_top_k": 8})


def test_stages_share_the_time(tiny, pace):
    pace(40)
    both = [{"training": {"epochs": 4}}, {"training": {"epochs": 8}}]
    run = luthier.train(pairs(40), model=tiny(), minutes=1000, batch_size=4, eval_rows=0, set={"stages": both})
    assert [event["steps"] for event in run.events("step") if event["step"] == 1] == [8, 16]


def test_a_larger_model_is_offered_only_in_place_of_the_default(train, tiny, pace, monkeypatch):
    pace(0.01)
    assert "larger model" not in notices(train(**HOURS | {"epochs": 1}))
    monkeypatch.setattr(timing, "DEFAULT_MODEL", tiny())
    assert "--model HuggingFaceTB/SmolLM2-1.7B-Instruct" in notices(train(**HOURS | {"epochs": 1}))
    pace(30)
    assert "--model HuggingFaceTB/SmolLM2-360M-Instruct" in notices(train(**HOURS | {"epochs": 1}))


def test_two_ranks_agree_on_the_steps(train):
    run = train(**HOURS | {"minutes": 1, "steps": 6, "devices": 2})
    assert (run.status, run.recipe.minutes, run.recipe.training.steps) == ("done", None, run.result["steps"])


@pytest.mark.parametrize("minutes", [0, -1, "soon", float("nan")])
def test_minutes_must_be_a_positive_number(train, minutes):
    with pytest.raises(InputError, match="minutes"):
        train(minutes=minutes)
