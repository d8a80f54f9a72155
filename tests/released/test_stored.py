"""What release 0.1, commit af594e7, stored opens, evaluates, exports, resumes and repeats."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, losses, plain_logits, plain_model, weights
from laying import ROUNDING, assert_scores_as_released, lay_out
from steps import example
from transformers import AutoTokenizer

import luthier
from luthier import migrations
from luthier.objectives.distillation.cache import TeacherCache
from luthier.recipe import resolved
from luthier.recipe.schema import LATEST_DEFAULTS, Lora, Optimizer, Recipe

RELEASE = Path(__file__).parent / "af594e7"
STOPPED = ("stopped", "streamed", "misread")
"""Each was trained twice: stopped at step 6, and to its end as NAME-unbroken."""
FINISHED = ["lora", "qlora", "full", "continued", "tokens", "staged", "distilled"]
FINISHED += [f"{name}-unbroken" for name in STOPPED]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    return lay_out(RELEASE, tmp_path, monkeypatch)


def test_the_files_stay_small():
    assert sum(path.stat().st_size for path in RELEASE.rglob("*") if path.is_file()) < 5_000_000


def test_runs_are_listed_and_shown(stored, cli):
    listed = {line["name"]: line["status"] for line in json.loads(cli("runs", "--json")[1])}
    assert listed == dict.fromkeys(FINISHED, "done") | dict.fromkeys(STOPPED, "stopped")
    for name in listed:
        status, out, _ = cli("watch", f"runs/{name}", "--json")
        assert (status, json.loads(out)["steps"]) == (0, len(losses(stored(name))))


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_scores_what_it_did(stored, name):
    assert_scores_as_released(RELEASE, name)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_exports_and_answers(stored, name):
    report = luthier.export(stored(name), "merged", "merged", dtype="fp32")
    assert report["logit_difference"] < 1e-3
    tokenizer = AutoTokenizer.from_pretrained("merged")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "what is 3"}], add_generation_prompt=True)
    output = plain_model("merged").generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=4, do_sample=False)
    expected = tokenizer.decode(output[0, len(prompt["input_ids"]) :]).removesuffix("<|im_end|>")
    assert luthier.chat(stored(name), "what is 3", max_new_tokens=4) == expected


def test_a_checkpoint_exports_as_plain_peft_loads_it(stored):
    checkpoint, item = stored("stopped").path / "checkpoints/stage-1-step-6", example(list(range(5, 25)))
    luthier.export(checkpoint, "merged", "merged", dtype="fp32")
    expected = plain_logits(plain_model("base", checkpoint), item)
    torch.testing.assert_close(plain_logits(plain_model("merged"), item), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_at_the_weights_that_the_release_reached(stored, name):
    run, unbroken = luthier.resume(stored(name)), stored(f"{name}-unbroken")
    assert [event["step"] for event in run.events("resume")] == [6]
    assert losses(run) == pytest.approx(losses(unbroken), rel=1e-3)
    assert_same_weights(run.output, unbroken.output, ROUNDING)
    before, after = weights(run.path / "checkpoints/stage-1-step-6"), weights(run.output)
    assert max((before[key] - after[key]).abs().max() for key in after) > 50 * ROUNDING


def test_the_staged_run_resumes_inside_its_second_stage(stored):
    run = stored("staged")
    finished = shutil.move(run.output, "finished")
    for folder in ("stages/2", "checkpoints/stage-2-step-4"):
        shutil.rmtree(run.path / folder)
    lines = run.events_path.read_text().splitlines(keepends=True)
    run.events_path.write_text("".join(lines[:-1]))
    assert run.status == "crashed"
    assert [(event["stage"], event["step"]) for event in luthier.resume(run).events("resume")] == [(2, 2)]
    assert_same_weights(run.output, finished, ROUNDING)


def assert_repeats(run):
    again = luthier.train(config=run.path / "recipe.yaml")
    assert losses(again) == pytest.approx(losses(run), rel=1e-3)
    assert again.result["after"]["loss"] == pytest.approx(run.result["after"]["loss"], rel=1e-3)


@pytest.mark.parametrize("name", FINISHED)
def test_a_stored_recipe_repeats_its_run(stored, name):
    assert_repeats(stored(name))


@pytest.fixture
def change_defaults(monkeypatch):
    """Act as a later release that has other defaults, in the schema and in the rules."""

    def change():
        for kind in resolved.TASK_DEFAULTS:
            monkeypatch.setitem(resolved.TASK_DEFAULTS, kind, resolved.TaskDefaults(10, 1, 1, lora_plus=3))
        monkeypatch.setattr(resolved, "BATCH_SIZE", 1)
        monkeypatch.setattr(resolved, "LR_TIMES_WIDTH", 0.001)
        monkeypatch.setitem(migrations.EDITION_SETTINGS, LATEST_DEFAULTS + 1, {})
        later = {
            "defaults": LATEST_DEFAULTS + 1,
            "optimizer": Optimizer(schedule="cosine", weight_decay=0.1),
            "lora": Lora(rank=4),
        }
        for name, value in later.items():
            monkeypatch.setattr(Recipe.model_fields[name], "default", value)
        Recipe.model_rebuild(force=True)

    yield change
    monkeypatch.undo()
    Recipe.model_rebuild(force=True)


def test_stored_recipes_repeat_their_runs_after_the_defaults_change(stored, change_defaults):
    today = luthier.train("rows.csv", model="base")
    change_defaults()
    later = luthier.train("rows.csv", model="base")
    assert (later.recipe.lora.rank, later.recipe.training.batch_size) == (4, 1)
    assert losses(later) != losses(today)
    assert_repeats(stored("lora"))
    assert_repeats(today)


def test_the_release_s_choice_of_columns_needs_no_cache(stored):
    shutil.rmtree("cache")
    assert_scores_as_released(RELEASE, "stopped-unbroken")
    assert_repeats(stored("stopped-unbroken"))
    assert_same_weights(luthier.resume(stored("stopped")).output, stored("stopped-unbroken").output, ROUNDING)


def test_the_teacher_cache_is_used(stored, monkeypatch):
    monkeypatch.setattr(TeacherCache, "add", lambda *_: pytest.fail("the teacher was asked again"))
    assert_repeats(stored("distilled"))


def test_the_whole_folder_can_have_been_moved(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("cache"))
    for name in ("lora", "continued", "staged"):
        assert_scores_as_released(RELEASE, name)
    assert luthier.evaluate("runs/staged/checkpoints/stage-2-step-4")["loss"] == pytest.approx(
        luthier.evaluate("runs/staged")["loss"], rel=1e-4
    )
    assert_same_weights(luthier.resume("runs/stopped").output, "runs/stopped-unbroken/output", ROUNDING)


def test_what_has_changed_since_is_refused(stored):
    shutil.rmtree("cache")
    with pytest.raises(luthier.InputError, match="or the Luthier that began it misread that data"):
        luthier.resume(stored("misread"))
    shutil.copy("teacher/model.safetensors", "base")
    with pytest.raises(luthier.InputError, match="its base model, base, has changed"):
        luthier.evaluate(stored("lora"))
