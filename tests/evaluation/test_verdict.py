"""The verdict on runs whose true outcome is known."""

import csv
import json
import random
from pathlib import Path
from statistics import fmean

import pytest
from cli.test_chat import plain_reply
from exports.test_gguf import llama_cpp  # noqa: F401
from helpers import assert_same_weights, losses, plain_model, write_jsonl

import luthier
from luthier import InputError
from luthier.evaluation.answering import general_prompts
from luthier.evaluation.records import _last_training_loss, training_rows_of
from luthier.evaluation.verdict import _forgetting
from luthier.runs.run import Run
from luthier.tasks.text import chrf

TEAMS = {"sky": "blue", "sea": "green", "word": "red"}
FILLERS = ("the", "of", "and", "is", "what", "yes", "no", "number", "answer", "question")
LEARNS = {"method": "full", "steps": 80, "batch_size": 8, "lr": 1e-2, "eval_rows": 40}


def rows(count=240, seed=0):
    choose = random.Random(seed)
    topics = choose.choices(list(TEAMS), k=count)
    return [{"prompt": " ".join([*choose.choices(FILLERS, k=6), topic]), "answer": TEAMS[topic]} for topic in topics]


@pytest.fixture(scope="module")
def good(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUTHIER_CACHE", str(folder / "cache"))
        return luthier.train(rows(), model=tiny(), out=folder / "run", set={"runtime.device": "cpu"}, **LEARNS)


def test_a_model_that_learnt_is_better_and_its_score_is_plain_transformers(good, cli):
    result, network = good.result, plain_model(good.output)
    assert (result["verdict"]["outcome"], result["task"]["kind"], result["task"]["rows"]) == ("better", "labels", 40)
    assert [each["name"] for each in result["baselines"]] == ["majority", "linear", "prompted"]
    assert result["retention"]["score"] < 0.2
    unseen = [*rows(27, seed=1), *({"prompt": f"the {topic}", "answer": "other"} for topic in TEAMS)]
    right = sum(plain_reply(network, row["prompt"]) == row["answer"] for row in unseen)
    assert luthier.evaluate(good.path, unseen)["task"]["after"] == pytest.approx(right / 30)
    screen = cli("watch", good.path)[1].partition("The model got better.")[2]
    assert 8 < len(screen.splitlines()) < 24
    assert result["verdict"]["reasons"][0] in (good.path / "report.html").read_text()


def test_a_start_that_is_far_behind_answers_only_some_rows_and_a_close_one_all(good, train, monkeypatch):
    monkeypatch.setattr("luthier.evaluation.evaluating.START_SAMPLE", 30)
    unseen = rows(70, seed=1)
    sampled, whole = luthier.evaluate(good.path, unseen), luthier.evaluate(good.path, unseen, generate=True)
    assert (sampled["task"], sampled["verdict"]["outcome"]) == (whole["task"], "better")
    assert "asked only 30 rows" in " ".join(sampled["verdict"]["reasons"])
    close = luthier.evaluate(train(rows(), model=good.output, steps=1, lr=1e-7).path, unseen)
    assert "asked only" not in " ".join(close["verdict"]["reasons"] + whole["verdict"]["reasons"])


def test_a_collapsed_model_is_broken(train, good):
    verdict = train(rows(), model=good.output, **LEARNS | {"lr": 3.0, "steps": 5}).result["verdict"]
    assert verdict["outcome"] == "broken"


def test_a_model_that_unlearnt_is_worse_and_the_winning_baseline_is_named(train, good):
    swapped = [row | {"answer": {"blue": "red", "red": "blue"}.get(row["answer"], "green")} for row in rows()]
    held_out = write_jsonl("true.jsonl", rows(40, seed=1))
    verdict = train(swapped, model=good.output, eval_data=held_out, **LEARNS).result["verdict"]
    assert verdict["outcome"] == "worse"
    assert verdict["reasons"][1].startswith("A baseline wins: the starting model with a proper prompt")


def test_a_barely_trained_model_is_unclear_and_has_kept_its_ways(train):
    result = train(rows(), steps=1, lr=1e-7, eval_rows=40).result
    assert (result["verdict"]["outcome"], result["retention"]["score"]) == ("unclear", 1)
    assert "TF-IDF" in result["verdict"]["reasons"][1]


def test_a_model_that_has_memorised_its_rows_is_not_told_to_train_for_longer(train):
    choose = random.Random(0)
    noise = [row | {"answer": " ".join(choose.choices(FILLERS, k=3))} for row in rows(28)]
    first = train(noise, **LEARNS | {"steps": 15, "eval_rows": 20})
    verdict = train(noise, model=first.output, **LEARNS | {"steps": 40, "eval_rows": 20}).result["verdict"]
    assert verdict["outcome"] == "unclear" and "by heart" in verdict["reasons"][1]
    assert "more --epochs" not in " ".join(verdict["reasons"])
    stopped_early = train(noise, model=first.output, eval_every=2, **LEARNS | {"steps": 40, "eval_rows": 20})
    kept = stopped_early.record["stages"][0]["kept_step"]
    assert kept < 30 and _last_training_loss(stopped_early) == pytest.approx(fmean(losses(stopped_early)[:kept][-10:]))


@pytest.mark.parametrize(("after", "finding"), [("{}.", "have changed a lot"), ("billing", "has lost")])
def test_answers_that_are_only_shorter_are_not_called_lost(after, finding):
    topics = ["Tokyo", "rhubarb", "Neptune", "quartz"]
    old = {x: f"{x}, since that is what most of those who were asked would say" for x in topics}
    samples = [{"prompt": x, "before": old[x], "after": after.format(x)} for x in topics]
    score = fmean(chrf(each["after"], each["before"]) for each in samples)
    assert finding in _forgetting({"score": score, "samples": samples}, "").finding


def test_too_few_rows_are_unclear_and_say_how_many_more(good):
    report = luthier.evaluate(good.path, rows(5, seed=1))
    assert (report["task"]["after"], report["verdict"]["outcome"]) == (1, "unclear")
    assert "About 5 more would settle it" in report["verdict"]["reasons"][0]


def test_near_duplicates_are_owned_up_to(train):
    near = [row | {"prompt": row["prompt"] + "."} for row in rows()[:3]]
    held_out = write_jsonl("held.jsonl", [*near, {"prompt": "1 2", "answer": "red"}])
    result = train(rows(), eval_data=held_out, eval_rows=None).result
    assert result["task"]["near_duplicates"] == 3
    assert "3 of the 4 rows nearly repeat" in " ".join(result["verdict"]["reasons"])


def test_without_a_hold_out_there_is_no_assessment(train):
    assert not {"task", "baselines", "retention", "verdict"} & train().result.keys()


def test_wrong_labels_head_the_rows_to_check(train):
    given = rows()
    for row in given[:8]:
        row |= {"prompt": f"={row['prompt']}", "answer": "blue" if row["answer"] != "blue" else "red"}
    run = train(given, eval_data=write_jsonl("held.jsonl", rows(10, seed=1)), eval_rows=None)
    with (run.path / "rows_to_check.csv").open(newline="") as file:
        listed = list(csv.DictReader(file))
    assert {row["prompt"] for row in listed[:8]} == {f"'{row['prompt']}" for row in given[:8]}
    assert all(row["other_answer"] == TEAMS[row["prompt"].split()[-1]] for row in listed[:8])


def test_a_users_metric_is_checked_first_cannot_lose_the_run_and_never_runs_unasked(train):
    Path("mine.py").write_text("def size(answer, expected): return len(expected)\ndef fails(answer, expected): 1 / 0\n")
    with pytest.raises(InputError, match="no function other"):
        train(metric="mine.py:other", out="refused")
    assert not Path("refused").exists()
    failed = train(metric="mine.py:fails", eval_rows=4)
    assert (failed.status, "--metric failed" in " ".join(failed.result["verdict"]["reasons"])) == ("done", True)
    run = train([{"prompt": f"what is {n}", "answer": "blue"} for n in range(12)], metric="mine.py:size", eval_rows=4)
    assert (run.result["task"]["metric"], run.result["task"]["after"]) == ("size", 4)
    Path("mine.py").write_text("raise SystemExit")
    assert "not run unasked" in luthier.evaluate(run.path)["warnings"][0]


def test_replay_keeps_general_answers_and_resumes_exactly(train, crashed, tiny):
    assert not set(general_prompts("replay")) & set(general_prompts("retention"))
    options = {"steps": 6, "replay": 0.2, "save_every": 3}
    whole, cut = train(rows(), **options), crashed(rows(), at={"event": "step", "step": 5}, **options)
    assert [event["examples"] for event in whole.events("step")] == [5] * 6
    assert_same_weights(luthier.resume(cut.path).output, whole.output)
    replayed = write_jsonl(
        "general.jsonl",
        [{"prompt": p, "answer": plain_reply(plain_model(tiny()), p, count=2)} for p in general_prompts("replay")[:20]],
    )
    runs = [train(rows(), **LEARNS | {"eval_rows": 0, "steps": 30, "replay": share}) for share in (0, 0.5)]
    forgot, kept = (luthier.evaluate(run.path, replayed, base=False)["loss"] for run in runs)
    assert kept < forgot


def test_compare_tells_runs_apart_only_where_they_differ(good, train, cli):
    weak = train(rows(), **LEARNS | {"steps": 1, "lr": 1e-6})
    report = json.loads(cli("compare", weak.path, good.path, "--json")[1])
    assert [(each["score"], each["is_behind"]) for each in report["runs"]] == [
        (0, True),
        (good.result["task"]["after"], False),
    ]
    assert (report["settings"]["training.steps"], report["settings"]["optimizer.lr"]) == ([1, 80], [1e-6, 1e-2])
    assert (
        "do not tell" in cli("compare", good.path, good.output, "--data", write_jsonl("new.jsonl", rows(20, seed=2)))[1]
    )
    with pytest.raises(InputError, match="--data"):
        luthier.compare(good.path, train(rows(seed=3), eval_rows=20).path)


@pytest.mark.usefixtures("llama_cpp")
def test_what_ships_is_checked_against_the_runs_answers(good):
    for form, out, options in (("merged", "merged", {}), ("gguf", "model.gguf", {"quant": "F32"})):
        report = luthier.export(good.path, form, out, **options)
        assert (report["same_answers"], report["compared_answers"]) == (20, 20)
    unseen = [*rows(27, seed=1), *({"prompt": f"the {topic}", "answer": "other"} for topic in TEAMS)]
    assert (
        luthier.evaluate("model.gguf", unseen)["task"]["after"] == luthier.evaluate(good.path, unseen)["task"]["after"]
    )


def test_an_exported_model_is_scored_on_the_columns_that_it_learnt(train):
    table = [{"a": each["prompt"], "b": each["answer"], "answer": "unused"} for each in rows(40)]
    run = train(table, prompt="a", answer="b", eval_rows=12, steps=1)
    luthier.export(run.path, "merged", "merged")
    report = luthier.evaluate("merged", run.path / "held_out.jsonl")
    assert report["loss"] == pytest.approx(luthier.evaluate(run)["loss"], rel=0.01)
    with pytest.raises(InputError, match="Name rows with --data"):
        luthier.compare(run.path, "merged")


def test_rows_that_were_trained_on_do_not_make_a_model_better(good):
    trained = [{"prompt": each.message, "answer": each.answer} for each in training_rows_of(Run(good.path))]
    misjudged = [row | {"answer": random.Random(n).choice(["red", "blue"])} for n, row in enumerate(rows(20, seed=1))]
    only_trained, mixed = (luthier.evaluate(good.path, data) for data in (trained[:60], trained[:60] + misjudged))
    assert only_trained["verdict"]["outcome"] == "unclear"
    assert "all of them were trained on" in only_trained["verdict"]["reasons"][0]
    assert (mixed["task"]["rows"], mixed["verdict"]["outcome"]) == (20, "unclear")
    assert "leaves out 60 rows of its training data" in " ".join(mixed["verdict"]["reasons"])
    warnings = luthier.compare([good.path, good.output], data=trained[:60])["warnings"]
    assert any("was trained on all of these rows" in each for each in warnings)


@pytest.mark.parametrize("metric", ["number", "tool_calls"])
def test_a_metric_with_nothing_to_score_is_refused(good, metric):
    with pytest.raises(InputError, match="none of the expected answers"):
        luthier.evaluate(good.path, rows(20, seed=1), metric=metric)


def test_new_rows_get_the_system_prompt_that_all_trained_rows_had(train):
    run = train([row | {"system": "Colour:"} for row in rows(20)], steps=1, eval_rows=0)
    plain = rows(10, seed=1)
    with_it = [row | {"system": "Colour:"} for row in plain]
    assert luthier.evaluate(run.path, plain)["loss"] == luthier.evaluate(run.path, with_it)["loss"]
