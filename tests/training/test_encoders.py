"""Encoders as models like any other: which runs get one, and the loop, the verdict and the verbs with it."""

import csv
import json
import random
import re
import shutil
from pathlib import Path
from string import ascii_lowercase
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_weights, chat, losses, plain_outputs, topic_rows, weights, write_jsonl
from transformers import AutoModel, AutoTokenizer

import luthier
from luthier.data.chat.vocabulary import TextBytes
from luthier.data.corpus.preparing import prepare_corpus
from luthier.errors import InputError
from luthier.evaluation import embeddings
from luthier.evaluation.records import kept_eval_set
from luthier.kernels.cpu.library import why_missing
from luthier.model import heads
from luthier.recipe.command import train_command
from luthier.recipe.loading import load_recipe
from luthier.recipe.resolved import resolve_data
from luthier.recipe.schema import DEFAULT_MODEL, BaseModelSpec, Recipe
from luthier.runs.history import Pace
from luthier.training import encoder_plan, plan
from luthier.training.encoder_plan import with_chosen_model
from luthier.weights.model_spec import read_model_spec

ENGLISH = "I have been waiting for my new card for {} days, and it has still not arrived."
GERMAN = "Ich warte seit {} Tagen auf meine neue Karte, und sie ist immer noch nicht angekommen."


def labelled(count=60, text=ENGLISH):
    return [{"text": text.format(n), "label": "ab"[n % 2]} for n in range(count)]


def chosen(rows, settings=(), config=None, **options):
    recipe = load_recipe(config, {"data": str(write_jsonl("rows.jsonl", rows)), **options}, dict(settings))
    return with_chosen_model(recipe, lambda _: None)[0].model.name


@pytest.fixture
def rows(tmp_path):
    return write_jsonl(tmp_path / "topics.jsonl", topic_rows(80))


@pytest.fixture
def tune(encoder, rows):
    return lambda source=rows, **options: luthier.train(source, **{"model": encoder(), "lr": 2e-3} | options)


@pytest.mark.parametrize("task", ["labels", "tags", "regression"])
def test_these_tasks_get_an_encoder(task):
    assert chosen(topic_rows(60, task)) in (*embeddings.LARGE.values(), *embeddings.SMALL.values())


def paired(count, first="sentence1", second="sentence2", labels=("fits", "unrelated")):
    return [{first: ENGLISH.format(n), second: f"It is day {n}.", "label": labels[n % 2]} for n in range(count)]


def test_lettered_texts_are_a_pair_unless_the_answer_picks_one():
    named = {"prompt": "text_a,text_b", "answer": "label"}
    assert chosen(paired(60, "text_a", "text_b", (0, 1)), **named) == embeddings.LARGE[True]
    assert chosen(paired(60, "text_a", "text_b", "AB"), **named) == DEFAULT_MODEL


@pytest.mark.parametrize(
    ("rows", "prompt", "is_deep", "folds"),
    [
        (paired(40), "sentence1,sentence2", True, 5),
        (paired(800), "sentence1,sentence2", True, 0),
        (paired(600, "subject", "body"), "subject,body", False, 5),
        ([{"text": ENGLISH.format(n), "label": n / 7} for n in range(100)], "text", True, 5),
        ([{"text": ENGLISH.format(n), "label": n / 7} for n in range(900)], "text", True, 0),
    ],
    ids=["few pairs", "pairs", "a heading", "few scores", "scores"],
)
def test_cross_validation_gives_way_to_the_layers_that_a_task_needs(monkeypatch, rows, prompt, is_deep, folds):
    monkeypatch.setattr(encoder_plan, "_rate", lambda _: 250e9)
    recipe = load_recipe(None, {"data": str(write_jsonl("rows.jsonl", rows)), "prompt": prompt, "answer": "label"})
    corpus = prepare_corpus(recipe, resolve_data(recipe.data, None), TextBytes(), lambda _: None)
    effort = encoder_plan._best_affordable(recipe, corpus, encoder_plan.LARGE_SIZE)
    assert (effort.layers >= 6, effort.folds) == (is_deep, folds)


def test_the_baseline_for_pairs_sees_how_alike_the_two_texts_are(encoder, tune, monkeypatch):
    monkeypatch.setenv("LUTHIER_EMBEDDINGS", str(encoder()))
    texts = [row["text"] for row in topic_rows(161)]
    rows = [{"one": texts[n], "two": texts[n + n % 2], "label": ("same", "other")[n % 2]} for n in range(160)]
    run = tune(write_jsonl("pairs.jsonl", rows), prompt="one,two", answer="label", steps=1, eval_rows=40)
    assert {each["name"]: each["score"] for each in run.result["baselines"]}["embeddings"] >= 0.85


def test_the_encoder_follows_the_language_the_length_and_the_minutes():
    long_ones = labelled(1100, ENGLISH + " It was sent by post." * 60)
    assert chosen(labelled()) == embeddings.LARGE[True]
    assert chosen(labelled(text=GERMAN)) == embeddings.LARGE[False]
    assert chosen(labelled(48) + labelled(12, GERMAN)) == embeddings.LARGE[False]
    assert chosen(long_ones) == embeddings.SMALL[True]
    assert chosen(long_ones, minutes=120, settings={"runtime.memory_gb": 4}) == embeddings.LARGE[True]
    assert chosen(labelled(1100), minutes=0.5) == embeddings.SMALL[True]


def test_a_chosen_encoder_that_cannot_be_had_is_not_blamed_on_the_user(rows, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(encoder_plan, "_best_encoder", lambda *_: (str(tmp_path / "empty"), "it suits"))
    with pytest.raises(InputError, match=r"Luthier chose it .* --model"):
        luthier.inspect(rows)
    with pytest.raises(InputError, match="Name a Transformers model's folder"):
        luthier.inspect(rows, model=str(tmp_path / "empty"))


@pytest.fixture
def one_fast_core(monkeypatch):
    monkeypatch.setattr(encoder_plan, "rate_of_machine", lambda _: 250e9)
    monkeypatch.setattr("luthier.hardware.devices._container_limits", list)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16e9, available=16e9))


@pytest.mark.usefixtures("one_fast_core")
def test_minutes_buy_the_largest_encoder_for_english_labels_alone():
    assert chosen(labelled(), minutes=30) == encoder_plan.LARGEST
    assert chosen(labelled(), {"runtime.memory_gb": 4}, minutes=30) == embeddings.LARGE[True]
    assert chosen(labelled(text=GERMAN), minutes=30) == embeddings.LARGE[False]
    assert chosen(topic_rows(60, "tags"), minutes=30) in embeddings.LARGE.values()
    named = {"prompt": "text_a,text_b", "answer": "label"}
    assert chosen(paired(60, "text_a", "text_b", (0, 1)), **named, minutes=30) == embeddings.LARGE[True]


@pytest.mark.usefixtures("one_fast_core")
def test_the_largest_encoder_is_not_bought_with_the_cross_validation():
    rows = labelled(900)
    assert chosen(rows, minutes=4) == embeddings.LARGE[True]
    assert chosen(rows, {"eval.folds": 0}, minutes=4) == encoder_plan.LARGEST
    assert chosen(rows, minutes=10) == encoder_plan.LARGEST


@pytest.mark.usefixtures("one_fast_core")
def test_the_largest_encoder_gives_up_folds_before_depth_and_keeps_the_layers_that_were_named(monkeypatch):
    monkeypatch.setattr(encoder_plan, "_int8_gain", lambda _: 1)
    options = {"data": str(write_jsonl("rows.jsonl", labelled(2000))), "model": encoder_plan.LARGEST}
    recipe = load_recipe(None, options)
    corpus = prepare_corpus(recipe, resolve_data(recipe.data, None), TextBytes(), lambda _: None)

    def effort(minutes, settings=()):
        recipe = load_recipe(None, options | {"minutes": minutes}, dict(settings))
        found = encoder_plan._best_affordable(recipe, corpus, encoder_plan.LARGEST_SIZE)
        return found.layers, found.frozen_top, found.folds

    assert [effort(minutes) for minutes in (90, 22, 16, 10)] == [(8, 0, 5), (2, 6, 3), (2, 3, 3), (2, 0, 3)]
    assert effort(22, {"encoder.layers": 2}) == (2, 0, 5)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_frozen_top_stays_as_it_was_and_its_recipe_trains_the_same_again(tune, encoder, precision):
    if precision == "int8" and why_missing():
        pytest.skip("needs the CPU kernels")
    run = tune(steps=6, precision=precision, set={"encoder.layers": 1, "encoder.frozen_top": 1})
    before, after = (AutoModel.from_pretrained(each).encoder.layer for each in (encoder(), run.output))
    are_same = [torch.equal(x.output.dense.weight, y.output.dense.weight) for x, y in zip(before, after, strict=True)]
    assert are_same[-3:] == [True, False, True]
    assert_same_weights(luthier.train(config=run.path / "recipe.yaml", out="again").output, run.output)
    with pytest.raises(InputError, match=r"encoder.frozen_top.*at most"):
        tune(set={"encoder.layers": 2, "encoder.frozen_top": len(before) - 1})


@pytest.mark.usefixtures("one_fast_core")
def test_fewer_minutes_give_fewer_folds_before_they_hold_rows_out():
    recipe = load_recipe(None, {"data": str(write_jsonl("rows.jsonl", labelled(2000))), "minutes": 1})
    corpus = prepare_corpus(recipe, resolve_data(recipe.data, None), TextBytes(), lambda _: None)
    recipes = (recipe.replace(minutes=minutes) for minutes in (15, 8, 4))
    efforts = [encoder_plan._best_affordable(each, corpus, encoder_plan.LARGE_SIZE) for each in recipes]
    assert [each.folds for each in efforts] == [5, 3, 0]
    assert all(each.layers >= 4 and each.epochs == 3 for each in efforts)


@pytest.mark.parametrize(
    "options",
    [
        {"model": DEFAULT_MODEL},
        {"method": "lora"},
        {"method": "full"},
        {"rank": 16},
        {"system": "Sort it."},
        {"objective": "grpo"},
        {"replay": 0.1},
        {"stream": True},
        {"max_length": 2048},
        {"teacher": "some/model"},
        {"task": "text"},
        {"settings": {"export": [{"to": "gguf", "out": "model.gguf"}]}},
        {"config": {"version": 1}},
        {"config": {"defaults": 2}},
        {"config": Recipe(model=DEFAULT_MODEL)},
    ],
    ids=repr,
)
def test_what_only_a_language_model_has_gets_one(options):
    assert chosen(labelled(), **options) == DEFAULT_MODEL


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": f"What is {n}?", "answer": f"It is the number after {n - 1}."} for n in range(40)],
        [chat(f"Is {n} even?", "no" if n % 2 else "yes") for n in range(40)],
        [
            {"question": f"What is {n} + 1?", "a": n + 1, "b": n + 7, "c": n + 9, "answer": "abc"[n % 3]}
            for n in range(40)
        ],
        [{"text": f"Which is {n}?\nA. one\nB. two", "label": "AB"[n % 2]} for n in range(40)],
        [{"text": f"A line of plain text, the {n}th."} for n in range(40)],
    ],
    ids=["free text", "chats", "option columns", "options in the text", "plain text"],
)
def test_other_data_gets_a_language_model(rows):
    assert chosen(rows) == DEFAULT_MODEL


def test_the_command_of_a_recipe_keeps_a_named_default_model():
    assert f"--model {DEFAULT_MODEL}" in train_command(Recipe(model=DEFAULT_MODEL))


def test_the_plan_says_which_encoder_and_why_and_shows_what_it_reads(encoder, rows, monkeypatch, cli):
    for english in (True, False):
        monkeypatch.setitem(embeddings.LARGE, english, encoder())
    status, out, _ = cli("inspect", rows)
    first = topic_rows(1)[0]
    assert status == 0
    assert re.search(r"Model .*an encoder with 3 of its 3 layers tuned\nWhy +an encoder suits", out)
    assert "all 80 rows by 5-fold cross-validation" in out
    assert f"[CLS] {first['text'].lower()} [SEP] → ⟦{first['label']}⟧" in out


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"method": "qlora"}, "--method qlora is for language models"),
        ({"objective": "dpo"}, "--objective is for language models"),
        ({"system": "Sort it."}, "--system is for language models"),
        ({"task": "text"}, "The task here is"),
        ({"max_length": 100}, "read in several windows"),
        ({"set": {"encoder.layers": 4}}, "more than the model's 3"),
        ({"set": {"eval.folds": 3}, "eval_rows": 10}, "does not go with --eval-rows"),
        ({"set": {"export": [{"to": "gguf", "out": "x.gguf"}]}}, f"--model {DEFAULT_MODEL}"),
    ],
    ids=repr,
)
def test_what_an_encoder_cannot_do_is_refused_before_training(tune, tmp_path, options, said):
    with pytest.raises(InputError, match=said):
        tune(out="run", **options)
    assert not (tmp_path / "run").exists()


def test_a_conversation_is_refused_with_its_place(tune):
    with pytest.raises(InputError, match=r"chats.jsonl, line 1.*not one text with one answer"):
        tune(write_jsonl("chats.jsonl", [chat("a", "b", "c", "d")] * 3))


def test_a_step_follows_the_formula(encoder, tune):
    """The head starts at each label's mean embedding with its name, and the loss is on the scaled cosine."""
    rows = [row | {"weight": 1 + at % 3} for at, row in enumerate(topic_rows(30))]
    run = tune(write_jsonl("rows.jsonl", rows), eval_rows=0, steps=1, batch_size=30, set={"data.row_weights": True})
    tokenizer, network = AutoTokenizer.from_pretrained(encoder()), AutoModel.from_pretrained(encoder())

    def embed(text):
        return torch.nn.functional.normalize(network(torch.tensor([tokenizer(text)["input_ids"]]))[0].mean(1))[0]

    labels = sorted({row["label"] for row in rows})
    means = [embed(label) + sum(embed(row["text"]) for row in rows if row["label"] == label) for label in labels]
    cosines = torch.stack([embed(row["text"]) for row in rows]) @ torch.nn.functional.normalize(torch.stack(means)).T
    scores = 96 * cosines  # The highest scale, since a random encoder finds all texts alike.
    each = torch.nn.functional.cross_entropy(
        scores, torch.tensor([labels.index(x["label"]) for x in rows]), reduction="none"
    )
    shares = torch.tensor([float(row["weight"]) for row in rows])
    assert losses(run)[0] == pytest.approx((each @ shares / shares.sum()).item(), rel=1e-4)


@pytest.mark.parametrize(("task", "least"), [("labels", 0.9), ("tags", 0.85), ("regression", 0.7)])
def test_each_task_is_learnt_and_judged(encoder_run, task, least):
    result = encoder_run(task).result
    assert (result["task"]["kind"], result["verdict"]["outcome"]) == (task, "better")
    assert result["task"]["after"] > least
    again = luthier.evaluate(encoder_run(task))
    assert [again["task"][side] for side in ("before", "after")] == pytest.approx(
        [result["task"][side] for side in ("before", "after")], abs=1e-3
    )


def test_only_the_last_layers_matrices_change(encoder, tune):
    run, before = tune(eval_rows=0, steps=2, set={"encoder.layers": 1}), weights(encoder())
    changed = [name for name, each in weights(run.output).items() if not torch.equal(each, before[name])]
    assert len(changed) == 6
    assert all(name.startswith("encoder.layer.2.") for name in changed)


@pytest.mark.parametrize("options", [{"eval_rows": 20}, {}], ids=["held out", "cross-validated"])
def test_a_crashed_run_resumes_to_the_same_model_and_verdict(encoder, rows, crashed, train, options):
    settings = {"model": encoder("mpnet"), "steps": 6, "save_every": 2, "eval_rows": None, "set": {"encoder.layers": 2}}
    whole = train(rows, **settings | options)
    run = luthier.resume(crashed(rows, at={"event": "step", "step": 5}, **settings | options))
    assert run.events("resume")[0]["step"] == 4
    for folder in (".", "3_Dense"):
        assert_same_weights(whole.output / folder, run.output / folder)
    assert run.result["task"] == whole.result["task"]


def test_packs_and_ranks_change_no_step(tune):
    common = {"eval_rows": 12, "steps": 3, "batch_size": 9}
    whole, others = tune(**common), [tune(**common, set={"runtime.pack_tokens": 12}), tune(**common, devices=2)]
    for other in others:
        assert losses(other) == pytest.approx(losses(whole), rel=1e-3)
        assert other.result["task"]["after"] == whole.result["task"]["after"]


def test_a_small_file_with_a_rare_label_is_given_the_time_for_folds(monkeypatch):
    monkeypatch.setattr(encoder_plan, "_rate", lambda _: encoder_plan.OTHER_CORE_RATE)

    def folds(every):
        rows = [{"text": ENGLISH.format(n), "label": "no" if n % every else "yes"} for n in range(400)]
        recipe = load_recipe(None, {"data": str(write_jsonl(f"{every}.jsonl", rows))})
        corpus = prepare_corpus(recipe, resolve_data(recipe.data, None), TextBytes(), lambda _: None)
        return encoder_plan._best_affordable(recipe, corpus, encoder_plan.LARGE_SIZE).folds

    assert (folds(2), folds(30)) == (0, 5)


def test_near_duplicates_share_a_fold_unless_they_are_all_that_a_label_has(tune):
    draw = random.Random(0)
    texts = [" ".join("".join(draw.choices(ascii_lowercase, k=6)) for _ in range(8)) for _ in range(20)]
    forms = ("{}", "Re: {}", "{} Thanks")
    copies = [{"text": form.format(text), "label": "xy"[n % 2]} for n, text in enumerate(texts) for form in forms]
    templated = [{"text": ENGLISH.format(n), "label": "z"} for n in range(5)]
    eval_set = kept_eval_set(tune(write_jsonl("copies.jsonl", copies + templated), steps=1))

    def folds_with(text):
        return {fold for each, fold in zip(eval_set.questions, eval_set.folds, strict=True) if text in each.message}

    assert ({len(folds_with(text)) for text in texts}, len(folds_with("waiting"))) == ({1}, 5)


def test_cross_validation_scores_no_row_that_its_model_has_seen(tune):
    """Labels that mean nothing can be learnt by heart, and cannot be predicted."""
    noise = [row | {"label": "xy"[at % 2]} for at, row in enumerate(topic_rows(60))]
    run = tune(write_jsonl("noise.jsonl", noise), epochs=25, batch_size=30, lr=5e-3)
    by_heart = [row["prediction"] == row["label"] for row in luthier.load(run).predict(noise)]
    assert sum(by_heart) >= 57
    scores = {each["name"]: each["score"] for each in run.result["baselines"]} | {"model": run.result["task"]["after"]}
    assert max(scores.values()) < 0.7
    assert (run.result["task"]["rows"], run.result["task"]["folds"]) == (60, 5)
    assert run.result["verdict"]["outcome"] != "better"
    assert any("The saved model is trained on every row" in each for each in run.result["verdict"]["reasons"])
    assert luthier.evaluate(run, fail_under=0.8)["passed"] is False


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_stop_during_cross_validation_keeps_the_training_and_the_finished_folds(tune, is_damaged):
    def stop(event):
        if "fold 3" in event.get("name", ""):
            Path("stopped/stop").touch()

    whole, stopped = tune(steps=4), tune(steps=4, out="stopped", on_event=stop)
    assert stopped.status == "stopped"
    if is_damaged:
        Path("stopped/folds.safetensors").write_bytes(b"cut off")
    later = []
    run = luthier.resume(stopped, on_event=lambda event: later.append(event.get("name", "")))
    assert re.findall(r"fold (\d)", " ".join(later)) == list("12345" if is_damaged else "345")
    assert (run.events("resume")[0]["step"], run.result["task"]) == (4, whole.result["task"])
    assert run.result["after"] == whole.result["after"]
    assert_same_weights(whole.output, run.output)
    assert not list(run.path.glob("folds*"))


def test_a_test_file_with_other_labels_is_named_before_training(tune):
    rows = topic_rows(120)[80:]
    with pytest.raises(InputError, match="has none of the training labels"):
        tune(eval_data=write_jsonl("other.jsonl", [row | {"label": row["label"][0]} for row in rows]))
    partly = write_jsonl("partly.jsonl", [row | {"label": "fish"} for row in rows[:20]] + rows[20:])
    run = tune(eval_data=partly, epochs=6)
    assert any("lack the answer of 20 rows, such as 'fish'" in each for each in run.events("plan")[0]["warnings"])
    codes = [each["code"] for each in run.result["verdict"]["findings"]]
    assert ("unknown_labels" in codes, "overfitting" in codes) == (True, False)


def test_eval_says_what_a_file_cannot_show_and_what_became_of_the_run_s_threshold(encoder_run, cli):
    run = luthier.Run(shutil.copytree(encoder_run().path, "run"))
    rows = [row | {"text": f"{row['text']} {row['text']}"} for row in topic_rows(90)]
    birds = luthier.evaluate(run, write_jsonl("birds.jsonl", [row for row in rows if row["label"] == "bird"]))
    assert any("says nothing about 2 of the 3 labels" in each for each in birds["verdict"]["reasons"])

    rows = [row | {"label": "bird"} for row in rows[:30]] + rows[30:]
    least = run.result["task"]["acceptable"][0]["threshold"]
    right = [x["prediction"] == x["label"] for x in luthier.load(run).predict(rows) if x["confidence"] >= least]
    _, out, _ = cli("eval", run.path, write_jsonl("changed.jsonl", rows))
    assert f"accepts {len(right) / 90:.0%} of these rows, and {sum(right) / len(right):.1%} of those" in out
    assert sum(right) < 0.9 * len(right)


def test_eval_names_a_column_of_the_run_that_the_file_lacks(tune):
    rows = [
        {"text": row["text"], "p": at % 2, "q": at % 3 % 2, "r": at % 5 % 2} for at, row in enumerate(topic_rows(30))
    ]
    run = tune(write_jsonl("tags.jsonl", rows), answer="p,q,r", steps=1, eval_rows=0)
    with pytest.raises(InputError, match=r"has no column 'q'.*trained with that column"):
        luthier.evaluate(
            run, write_jsonl("less.jsonl", [{key: row[key] for key in ("text", "p", "r")} for row in rows])
        )


def test_predict_loses_no_cell_of_a_row_that_has_too_many(encoder_run):
    Path("new.csv").write_text("id;text\n1;a bird\n2;a tool; or a fruit; or both\n3;a fruit\n4;a tool\n")
    luthier.predict(encoder_run(), "new.csv", "out.jsonl")
    row = json.loads(Path("out.jsonl").read_text().splitlines()[1])
    assert (row["text"], "has 4 cells" in row["problem"]) == ("a tool; or a fruit; or both", True)


def test_minutes_and_a_search_work(tune, encoder, rows):
    timed = tune(minutes=0.5)
    assert (timed.recipe.minutes, timed.recipe.training.steps) == (None, timed.result["steps"])
    searched = luthier.tune(rows, model=encoder(), minutes=0.1, epochs=1)
    assert "scores" in searched.result["tuning"]["trials"][0]
    assert luthier.dry_run(rows, model=encoder())["seconds"] > 0


def test_a_later_run_keeps_the_head_and_adds_a_label(encoder_run):
    parent, digits = encoder_run(), [{"text": f"{n} {n + 1} 7", "label": "digits"} for n in range(40)]
    update = write_jsonl("update.jsonl", topic_rows(120, seed=1) + digits)
    run = luthier.train(update, start_from=parent, lr=1e-3)
    assert run.result["parent"]["before"] == pytest.approx(parent.result["task"]["after"], abs=0.03)
    assert run.result["parent"]["after"] > 0.85
    answers = luthier.load(run).predict(["77 78 7", "Owl Hen Crow"])
    assert [each["prediction"] for each in answers] == ["digits", "bird"]
    assert plain_outputs(run.output, ["owl"]).shape == (1, 4)


def test_it_is_compared_with_a_language_model_on_the_same_rows(encoder_run, tiny):
    run = encoder_run()
    other = luthier.train(run.recipe.data.sources[0].path, model=tiny(), steps=2, eval_rows=60)
    for data in (None, write_jsonl("new.jsonl", topic_rows(30, seed=5))):
        comparison = luthier.compare(run, other, data=data)
        assert (comparison["best"].endswith("labels"), comparison["runs"][1]["is_behind"]) == (True, True)


@pytest.mark.parametrize("student", ["encoder", "tiny"])
@pytest.mark.parametrize(
    ("task", "has_data"), [("labels", True), ("labels", False), ("tags", False), ("regression", False)]
)
def test_it_teaches_with_unlabelled_rows(encoder_run, request, rows, student, task, has_data):
    texts = [{"text": row["text"]} for row in topic_rows(40, seed=3)]
    options = {
        "teacher": encoder_run(task),
        "unlabelled": write_jsonl("texts.jsonl", texts),
        "steps": 2,
        "eval_rows": 10,
    }
    run = luthier.train(rows if has_data else None, model=request.getfixturevalue(student)(), **options)
    (file,) = (run.path / "data").glob("model-written-*")
    taught = [[turn["content"] for turn in json.loads(line)["messages"]] for line in file.read_text().splitlines()]
    teacher = luthier.load(encoder_run(task))
    assert len(taught) > 30
    assert all(teacher.chat(text) == answer for text, answer in taught[:10])
    assert run.result["task"]["kind"] == task


@pytest.mark.parametrize("model", ["encoder", "tiny"])
def test_the_embeddings_baseline_is_told_before_the_first_step(encoder, rows, request, monkeypatch, model):
    from sklearn.svm import LinearSVC

    monkeypatch.setenv(embeddings.VARIABLE, encoder())
    test = topic_rows(40, seed=9)
    options = {"eval_data": write_jsonl("test.jsonl", test), "steps": 1}
    run = luthier.train(rows, model=request.getfixturevalue(model)(), **options)
    trained = topic_rows(80)
    test = [row for row in test if row not in trained]
    vectors = [
        torch.nn.functional.normalize(plain_outputs(encoder(), [x["text"] for x in each])) for each in (trained, test)
    ]
    linear = LinearSVC(random_state=0, tol=0.1).fit(vectors[0], [row["label"] for row in trained])
    expected = linear.score(vectors[1], [row["label"] for row in test])
    for result in (run.result, luthier.evaluate(run, "test.jsonl", base=False)):
        assert {each["name"]: each["score"] for each in result["baselines"]}["embeddings"] == pytest.approx(expected)
    kinds = [
        each["event"] for each in run.events() if each["event"] == "step" or "baseline to beat" in each.get("text", "")
    ]
    assert kinds == ["notice", "step"]
    assert "baseline to beat" not in (run.path / "report.html").read_text()


def test_a_baseline_that_cannot_be_fetched_is_left_out_and_named(tune, hub, monkeypatch):
    monkeypatch.setenv(embeddings.VARIABLE, "nobody/nothing")
    run = tune(eval_rows=20, steps=1)
    assert "embeddings" not in [each["name"] for each in run.result["baselines"]]
    assert any("embeddings is left out: nobody/nothing" in each for each in run.result["verdict"]["reasons"])


def test_long_texts_and_answers_that_are_no_number_are_told(tune):
    rows = [*topic_rows(40, "regression"), {"text": "owl " * 200, "sweetness": "n/a"}]
    run = tune(write_jsonl("rows.jsonl", rows), steps=2, eval_rows=0, batch_size=41)
    told = " ".join(run.events("plan")[0]["warnings"])
    assert "1 text would not fit the encoder at once" in told
    assert "1 row whose answer is no number" in told
    assert all(0 < loss < 2 for loss in losses(run))


def test_forgetting_is_found_after_a_cross_validated_run(tune):
    parent, renamed = tune(epochs=8), {"fruit": "tool", "tool": "bird", "bird": "fruit"}
    later = [row | {"label": renamed[row["label"]]} for row in topic_rows(120, seed=4)]
    run = luthier.train(write_jsonl("later.jsonl", later), start_from=parent, lr=5e-3, epochs=8)
    assert "parent_task_fell" in [each["code"] for each in run.result["verdict"]["findings"]]


def test_forgetting_leaves_out_what_was_only_known_by_heart_and_an_update_is_compared_with_its_parent(tune):
    rows, renamed = topic_rows(80), {"fruit": "tool", "tool": "bird", "bird": "fruit"}
    wrong = [row | {"label": renamed[row["label"]]} for row in rows[:8]]
    parent = tune(write_jsonl("spoilt.jsonl", wrong + rows[8:]), epochs=8)
    run = luthier.train(write_jsonl("later.jsonl", topic_rows(120, seed=4)), start_from=parent, steps=2)
    asked = {each[2] for each in json.loads((run.path / "answers/parent-exam.json").read_text())["record"]["questions"]}
    assert len(asked) == run.result["parent"]["rows"] > 50
    assert asked.isdisjoint(row["text"] for row in wrong)
    listed = [row["prompt"] for row in csv.DictReader((parent.path / "rows_to_check.csv").open(encoding="utf-8-sig"))]
    assert len(listed) == len(set(listed)) >= len(wrong)

    scores = [each["score"] for each in luthier.compare(parent, run)["runs"]]
    assert scores == [run.result["task"]["before"], run.result["task"]["after"]]


def test_to_learn_a_correction_is_not_to_forget(tune, cli):
    parent = tune(write_jsonl("first.jsonl", topic_rows(120)), epochs=8, eval_rows=45)
    merged = [row | {"label": row["label"].replace("bird", "fruit")} for row in topic_rows(120)]
    run = luthier.train(write_jsonl("merged.jsonl", merged), start_from=parent, lr=2e-3, epochs=8, eval_rows=45)
    held_out = [json.loads(line)["label"] for line in (parent.path / "held_out.jsonl").read_text().splitlines()]
    assert run.result["parent"]["rows"] == len(held_out) - held_out.count("bird") < len(held_out)
    assert run.result["verdict"]["outcome"] == "better"
    assert any("No row has 'bird'" in each for each in run.events("plan")[0]["warnings"])
    assert [each["is_behind"] for each in luthier.compare(parent, run)["runs"]] == [True, False]
    assert "with 75 trained rows" in " ".join(cli("eval", run.path, "merged.jsonl")[1].split())


def test_the_time_that_is_left_counts_the_folds(tune):
    run = tune(steps=5)
    pace = Pace(run.events("plan")[0])
    pace.add(run.events("step")[0] | {"seconds": 2.0})
    assert pace.seconds_left == 2.0 * (4 + 5 * 4)


def test_the_plan_names_the_setting_that_costs_a_table_its_encoder(rows, tiny, cli, monkeypatch):
    monkeypatch.setattr(plan, "read_model_spec", lambda _: read_model_spec(BaseModelSpec(name=tiny())))
    assert "a language model, because of --rank." in " ".join(cli("inspect", rows, "--rank", "8")[1].split())
    assert "because of" not in cli("inspect", rows, "--model", tiny())[1]


def test_a_small_update_keeps_the_calibration_and_one_new_label_keeps_the_old_ones(tune):
    parent = tune(epochs=8)
    run = luthier.train(
        write_jsonl("few.jsonl", [{"text": f"{n} 7", "label": "digits"} for n in range(6)]), start_from=parent
    )
    strange, usual = luthier.load(run).predict(["zzzq xxjk", "Owl Hen Crow"])
    assert strange["confidence"] < 0.4 < usual["confidence"]
    assert usual["prediction"] == "bird"


def test_rows_of_only_a_new_label_give_no_threshold_and_do_not_calibrate(tune, rows):
    parent, added = tune(epochs=8), [{"text": f"{n} 7 {n * n}", "label": "digits"} for n in range(60)]
    more = write_jsonl("more.jsonl", [*topic_rows(80) * 2, *added])
    run = luthier.train(more, start_from=parent, eval_rows=12)
    assert [each["label"] for each in run.result["task"]["per_label"] if each["rows"]] == ["digits"]
    assert "acceptable" in parent.result["task"].keys() - run.result["task"].keys()
    old, new = (json.loads((each.output / "luthier.json").read_text())["calibration"] for each in (parent, run))
    assert new["weights"] == old["weights"]


def test_an_update_reads_the_columns_that_were_named_for_its_parent(tune, cli):
    table = [
        {"code": f"c{at % 7}", "text": x["text"], "label": "z", "kind": x["label"]}
        for at, x in enumerate(topic_rows(90))
    ]
    parent = tune(write_jsonl("first.jsonl", table[:60]), prompt="code,text", answer="kind", steps=2)
    grown = write_jsonl("grown.jsonl", table)
    run = luthier.train(grown, start_from=parent, steps=2, eval_rows=20)
    assert (run.recipe.data.prompt, run.recipe.data.answer) == ("code,text", "kind")
    scored = [json.loads(line) for line in (run.path / "held_out.jsonl").read_text().splitlines()]
    assert len(scored) == 20
    assert all(row in table[60:] for row in scored)

    _, out, _ = cli("inspect", grown, "--start-from", parent.path, "--prompt", "text", "--answer", "kind")
    assert "The starting model read code + text, and this run reads text." in " ".join(out.split())
    status, out, _ = cli("inspect", write_jsonl("other.jsonl", topic_rows(30)), "--start-from", parent.path)
    assert (status, "The columns are those of" in out) == (0, False)


def test_columns_that_were_named_by_number_are_not_taken_for_those_of_another_table(tune):
    parent = tune(prompt="1", answer="2", steps=1)
    turned = [{"label": row["label"], "text": row["text"]} for row in topic_rows(30)]
    plan = luthier.inspect(write_jsonl("turned.jsonl", turned), start_from=parent)
    assert (plan["prompt_columns"], plan["answer_column"]) == (["text"], "label")


def test_wholly_other_labels_are_told_to_be_a_new_task(encoder_run, cli):
    _, out, _ = cli("inspect", write_jsonl("other.jsonl", labelled()), "--start-from", encoder_run().path)
    assert "the model will give only the new labels" in " ".join(out.split())


def test_a_later_run_takes_on_another_scale(encoder_run):
    rows = [row | {"sweetness": (row["sweetness"] - 100) * 1e-9} for row in topic_rows(120, "regression", seed=2)]
    run = luthier.train(write_jsonl("tiny.jsonl", rows), start_from=encoder_run("regression"), steps=2)
    task, baselines = run.result["task"], {each["name"]: each["score"] for each in run.result["baselines"]}
    assert task["mean_error"] < 0.6 * task["constant_mean_error"] < 1e-7
    assert baselines["linear"] > 0.7


@pytest.mark.parametrize(("scale", "mark", "other"), [(10, ".", ","), (0.01, ",", ".")])
def test_a_test_file_that_shows_no_notation_is_read_on_the_scale_that_was_learnt(tune, scale, mark, other):
    def saved(name, rows, spell):
        lines = (f"{row['text']};{spell(row['sweetness'] * scale)}\n" for row in rows)
        Path(name).write_text("text;sweetness\n" + "".join(lines))
        return name

    def local(number):
        """1.250 for 1250, or 1,250 for 1.25."""
        return f"{round(number, 3 * (scale < 1)):,.{3 * (scale < 1)}f}".replace(other, mark)

    def plain(number):
        return round(number, 3 * (scale < 1))

    test_rows = topic_rows(30, "regression", seed=1)
    run = tune(saved("train.csv", topic_rows(80, "regression"), plain), eval_data=saved("local.csv", test_rows, local))
    expected = luthier.evaluate(run, saved("plain.csv", test_rows, plain))["loss"]
    assert luthier.evaluate(run, "local.csv")["loss"] == pytest.approx(expected)
    assert run.result["after"]["loss"] == pytest.approx(expected, rel=1e-3)


def two_columns(count, seed, empty=False):
    """The label tells which column is the longer. With `empty`, only one is filled."""
    rows = []
    for n, row in enumerate(topic_rows(count, seed=seed)):
        first, *others = row["text"].split()
        cells = ["", row["text"]] if empty else [first, " ".join(others)]
        rows.append(dict(zip(("liked", "disliked"), cells[:: 1 - n % 2 * 2], strict=True)) | {"label": "xy"[n % 2]})
    return rows


@pytest.mark.parametrize("empty", [False, True])
def test_it_knows_which_column_a_text_is_in_and_so_do_other_tools(tune, cli, empty):
    data, new = write_jsonl("two.jsonl", two_columns(300, 0, empty)), two_columns(40, 1, empty)
    run = tune(data, prompt="liked,disliked", answer="label", epochs=8, eval_rows=40)
    assert run.result["task"]["after"] > 0.9
    reading = json.loads((run.output / "labels.json").read_text())
    texts = [reading["input"].format(**row | {"liked": row["liked"] or "(empty)"}).strip() for row in new]
    expected = plain_outputs(run.output, texts)
    for rows in (new, texts):
        found = luthier.load(run).predict(rows)
        assert [row["prediction"] for row in found] == [reading["labels"][at] for at in expected.argmax(1)]
    assert sum(row["prediction"] == given["label"] for row, given in zip(found, new, strict=True)) > 35
    assert '"{liked}\\n\\n{disliked}"' in cli("chat", run.path, "--message", "apple")[2]


def test_the_stated_layout_of_lettered_columns_is_the_trained_one(tune, inspect):
    rows = [{"topic": "fig", "text_a": x["liked"], "text_b": x["disliked"], **x} for x in two_columns(30, 0)]
    options = {"prompt": "topic,text_a,text_b", "answer": "label"}
    run = tune(data := write_jsonl("lettered.jsonl", rows), steps=1, eval_rows=0, **options)
    layout = json.loads((run.output / "labels.json").read_text())["input"]
    assert f"user\n{layout.format(**rows[0])}<" in inspect(data, **options)["preview"][0]["text"]
    assert json.dumps(layout) in luthier.export(run, "merged", "merged")["warnings"][0]


def test_an_empty_cell_does_not_part_an_encoder_s_held_out_rows_from_a_language_model_s(inspect, encoder):
    options = {"prompt": "liked,disliked", "answer": "label", "eval_rows": 20}
    data = write_jsonl("two.jsonl", two_columns(80, 0, empty=True))
    ours, theirs = (inspect(data, **options | other)["preview"] for other in ({"model": encoder()}, {}))
    assert [each["held_out"] for each in ours] == [each["held_out"] for each in theirs]


def test_a_repeated_prompt_flag_names_both_columns(cli, encoder):
    flags = "--prompt", "liked", "--prompt", "disliked", "--answer", "label", "--json"
    _, out, _ = cli("inspect", write_jsonl("two.jsonl", two_columns(30, 0)), "--model", encoder(), *flags)
    assert json.loads(out)["prompt_columns"] == ["liked", "disliked"]


def test_a_heading_in_another_script_needs_the_multilingual_encoder():
    assert "multilingual" in chosen(labelled(text=f"我的卡还没到\n\n{ENGLISH}"))
    assert "multilingual" not in chosen(labelled(text=f"{ENGLISH} Zoë's café is 5 μm away."))


def test_one_wild_answer_is_named_and_does_not_spoil_a_regression(tune):
    rows = [{"text": row["text"], "score": row["sweetness"]} for row in topic_rows(200, "regression")]
    run = tune(write_jsonl("wild.jsonl", [{"text": "Owl", "score": 999999}, *rows]), epochs=8)
    assert run.result["task"]["after"] > 0.7
    assert "Check that 999999 is meant" in (run.path / "events.jsonl").read_text()
    assert 90 < luthier.load(run).predict(["Hen Crow Owl"])[0]["prediction"] < 115


def test_the_letter_case_of_labels_does_not_count_and_untaught_labels_are_named(tune):
    rows = [row | {"label": row["label"].upper()} if at % 5 == 0 else row for at, row in enumerate(topic_rows(80))]
    run = tune(write_jsonl("cases.jsonl", rows))
    assert json.loads((run.output / "labels.json").read_text())["labels"] == ["bird", "fruit", "tool"]
    others = [row | {"label": row["label"].title().replace("Tool", "gear")} for row in topic_rows(30, seed=5)]
    reasons = luthier.evaluate(run, write_jsonl("others.jsonl", others))["verdict"]["reasons"]
    due = sum(row["label"] == "gear" for row in others)
    assert any(each.startswith(f"In {due} scored rows") and "'gear'" in each for each in reasons)


@pytest.mark.parametrize(
    ("words", "english"),
    [
        ("good bad lovely awful cheap slow quick broken perfect useless", True),
        ("schlecht schön teuer langsam kaputt wunderbar nutzlos günstig prima furchtbar", False),
        ("很好 太差了 不错 很慢 喜欢 讨厌 便宜 太贵 完美 坏了", False),
    ],
)
def test_the_language_of_single_words_is_told(words, english):
    assert embeddings.is_english(words.split() * 3) == english


def test_a_column_of_remarks_is_not_taken_for_the_answer(inspect):
    rows = [{"text": row["text"], "score": row["sweetness"], "Remarks": "seen"} for row in topic_rows(20, "regression")]
    assert inspect(write_jsonl("noted.jsonl", rows))["task"]["kind"] == "regression"


@pytest.mark.parametrize(("cosine", "scale"), [(0.1, 12), (0.5, 24), (0.75, 48), (0.99, 96)])
def test_labels_get_a_larger_scale_from_an_encoder_that_finds_all_texts_alike(cosine, scale):
    def embed(texts):
        own = (1 - cosine) ** 0.5 * torch.eye(len(texts), 15)
        return torch.nn.functional.pad(own, (1, 0), value=cosine**0.5)

    assert heads._scale_for(embed) == scale


def test_an_update_keeps_its_parent_s_scale(encoder_run, tune):
    update = tune(model=None, start_from=encoder_run().path, steps=1)
    first, second = (json.loads((run.output / "labels.json").read_text())["scale"] for run in (encoder_run(), update))
    assert first == second > 12
