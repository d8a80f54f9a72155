"""`luthier tune`. The number of trials is fixed, so that nothing here depends on a clock."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import Crash
from helpers import assert_same_weights, pairs, write_jsonl

import luthier
from luthier import InputError
from luthier.training import search, timing
from luthier.training.search import winner_of


@pytest.fixture
def tune(tiny, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 5)
    monkeypatch.setattr(timing, "MOST_TIMING_SECONDS", 0)
    rows = write_jsonl("rows.jsonl", pairs(48))
    usual = {"model": tiny(), "minutes": 1000, "epochs": 2, "eval_rows": 6}
    return lambda source=rows, **options: luthier.tune(source, **usual | options)


def untimed(run):
    return [trial | {"seconds": 0} for trial in run.result["tuning"]["trials"]]


def test_the_output_is_what_its_stored_recipe_trains_and_no_worse_than_the_defaults(tune, inspect):
    run = tune()
    tuning = run.result["tuning"]
    first, winner = tuning["trials"][0], tuning["trials"][tuning["winner"] - 1]
    assert first["settings"]["optimizer.lr"] == inspect("rows.jsonl")["lr"]
    assert len({json.dumps(trial["settings"]) for trial in tuning["trials"]}) == 5
    assert all(winner["scores"][name] >= first["scores"][name] for name in ("score", "exact_match"))
    assert (run.recipe.optimizer.lr, run.recipe.search) == (winner["settings"]["optimizer.lr"], ())
    assert_same_weights(luthier.train(config=run.path / "recipe.yaml", out="again").output, run.output)
    report = (run.path / "report.html").read_text()
    assert all(part in report for part in ("Validation score in % by trial", "defaults", "winner"))


def test_the_rows_that_choose_are_neither_trained_on_nor_held_out(tune, monkeypatch):
    seen, plain_run = {"trained": set()}, search.Trials.run

    def texts(groups):
        return {group.examples[0].tokens.tobytes() for group in groups}

    def watched(self, *arguments):
        seen["choosing"], seen["held_out"] = texts(self.validation), texts(self.stage.plan.corpus.held_out)
        lay_out = self.learner.accumulator.lay_out
        with monkeypatch.context() as patch:
            patch.setattr(
                self.learner.accumulator, "lay_out", lambda step: seen["trained"].update(texts(step)) or lay_out(step)
            )
            return plain_run(self, *arguments)

    monkeypatch.setattr(search.Trials, "run", watched)
    tune(set={"training.prompt_noise": 0})
    assert all(seen.values())
    assert sum(map(len, seen.values())) == len(set.union(*seen.values())) == 48


def test_with_a_rare_label_every_label_counts_equally_in_a_trial_s_score(tune, monkeypatch):
    found, plain_scores = [], search.Trials._scores

    def watched(self):
        chances = np.exp(-self.learner.evaluate(self.validation).sums["cross_entropy"])
        is_rare = np.array([self.stage.plan.decoder.texts(group).answer == "yes" for group in self.validation])
        found.append((plain_scores(self), (chances[is_rare].mean() + chances[~is_rare].mean()) / 2))
        return found[-1][0]

    monkeypatch.setattr(search, "MOST_TRIALS", 2)
    monkeypatch.setattr(search.Trials, "_scores", watched)
    tune([{"prompt": f"what is {n}", "answer": "no" if n % 8 else "yes"} for n in range(64)])
    assert found and all(scores["score"] == pytest.approx(balanced) for scores, balanced in found)


def test_the_same_command_goes_on_with_a_killed_search(tune):
    def crash(event):
        if event["event"] == "trial" and event["number"] == 3:
            raise Crash

    with pytest.raises(Crash):
        tune(out="killed", on_event=crash)
    with pytest.raises(InputError, match="is being searched"):
        luthier.resume("killed", set={"optimizer.lr": 1e-6})
    resumed, unbroken = tune(out="killed"), tune()
    assert [event["number"] for event in resumed.events("trial")] == [1, 2, 3, 4, 5]
    assert untimed(resumed) == untimed(unbroken)
    assert_same_weights(resumed.output, unbroken.output)
    with pytest.raises(InputError, match="killed"):
        tune(out="killed")


def test_weak_trials_are_stopped_early(tune, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 8)
    run = tune(batch_size=8)
    steps = {trial["outcome"]: trial["steps"] for trial in untimed(run)}
    assert steps["stopped early"] < steps["finished"] / 2


def test_a_trial_with_fewer_right_answers_than_the_defaults_cannot_win():
    scores = [(0.5, 0.6), (0.9, 0.5), (0.5, 0.7), (0.6, 0.6)]
    done = [{"number": n, "scores": {"score": a, "exact_match": b}} for n, (a, b) in enumerate(scores, 1)]
    assert (winner_of(done[:3]), winner_of([*done, {"number": 5}])) == (1, 4)


def test_the_command_shows_its_trials_and_text_is_chosen_by_loss(tune, cli, tiny):
    texts = write_jsonl("texts.jsonl", [{"text": f"what is {n} and red and blue " * 4} for n in range(60)])
    flags = ["--minutes", 1000, "--epochs", 1, "--max-length", 48, "--model", tiny()]
    status, printed, _ = cli("tune", texts, *flags)
    assert (status, "winner" in printed, "by the loss" in " ".join(printed.split())) == (0, True, True)
    assert "noise" not in printed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"minutes": None}, "--minutes N"),
        ({"eval_rows": 0}, "held-out rows"),
        ({"stream": True}, "--stream"),
        ({"lr": 1e-3, "batch_size": 4}, "is given"),
        ({"limit": 15}, "needs 20 rows"),
    ],
)
def test_what_cannot_be_searched_is_refused_before_a_run_exists(tune, options, cause):
    with pytest.raises(InputError, match=cause):
        tune(out="refused", **options)
    assert not Path("refused").exists()
