"""Ordinary accidents end in one clear message, and lose nothing."""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same_weights, chat, free_port, losses
from huggingface_hub import constants
from transformers import PreTrainedTokenizerBase

import luthier
from luthier import InputError, Recipe, RunError, storage
from luthier.api.common import build_recipe
from luthier.cli.parameters import print_json
from luthier.display import amount
from luthier.recipe.stages import split_stages
from luthier.runs.checkpoints import read_state
from luthier.training.optimizers import FIRST_LOSS_SCALE
from luthier.weights import origin

STEP_3 = {"event": "step", "step": 3}


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_closed_pipe_does_not_end_a_run(tiny, data):
    command = [sys.executable, "-m", "luthier", "train", data, "--model", tiny(), "--steps", "2", "--out", "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert luthier.Run("run").status == "done"


@pytest.mark.parametrize("network", ["refuses", "never answers"])
def test_a_cached_model_needs_no_network(train, tiny, hub, monkeypatch, network):
    hub.repositories["team/tiny"] = {path.name: path.read_bytes() for path in Path(tiny()).iterdir()}
    online = train(model="team/tiny")
    monkeypatch.setattr(origin, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: pytest.fail("a request was retried"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{free_port() if network == 'refuses' else silent.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        run = train(model="team/tiny")
        luthier.export(run, "merged", "merged")
    assert losses(run) == losses(online)
    assert "The Hub cannot be reached" in run.events("plan")[0]["warnings"][-1]


def test_a_missing_record_is_named(crashed, cli):
    run = crashed(at=STEP_3, save_every=2)
    (run.path / "run.json").unlink()
    status, _, err = cli("resume", run.path)
    assert (status, "run.json: is missing" in err, "--start-from" in err) == (2, True, True)


def test_an_empty_result_is_named_and_can_be_written_again(train, cli):
    run = train(eval_rows=4)
    result = run.result
    (run.path / "result.json").write_text("")
    status, _, err = cli("watch", run.path)
    assert (status, "result.json: is empty. Write it again with: luthier resume" in err) == (2, True)
    assert "result.json: is empty" in luthier.evaluate(run)["warnings"][0]
    assert (cli("resume", run.path)[0], run.result) == (0, result)


def test_a_deleted_event_log_is_named_and_costs_only_the_curves(train, crashed, cli):
    finished, unfinished = train(eval_rows=4), crashed(at=STEP_3, save_every=2)
    for run in (finished, unfinished):
        run.events_path.unlink()
        status, out, _ = cli("resume", run.path)
        assert (status, run.status, "events.jsonl" in out) == (0, "done", True)
    assert luthier.evaluate(finished)["examples"] == 4


@pytest.mark.parametrize("to", ["merged", "tokenizer"])
def test_a_full_disk_in_an_export(train, monkeypatch, to):
    def fail_as_tokenizers_does(*_, **__):
        raise Exception("No space left on device (os error 28)")

    run = train()
    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", fail_as_tokenizers_does)
    with pytest.raises(RunError, match=r"No space left on device.*free space\. Nothing was left"):
        luthier.export(run, to, "exports/out")
    assert not list(Path("exports").iterdir())


@pytest.mark.parametrize("failing", ["luthier.runs.run.write_atomically", "luthier.evaluation.records.np.savez"])
def test_a_full_disk_at_start_up_leaves_the_directory_free(train, monkeypatch, failing):
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space left on device\. Check the disk"):
        patch.setattr(failing, full_disk)
        train(out="run")
    assert train(out="run").status == "done"


def test_a_full_or_unwritable_cache_is_named(inspect, data, monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space left on device.*Set LUTHIER_CACHE"):
        patch.setattr(storage, "_sync", full_disk)
        inspect(data)
    assert not list(Path("cache/examples").iterdir())
    monkeypatch.delenv("LUTHIER_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", data)  # Not even root can make a folder inside a file.
    for source in (data, [chat("a", "b")]):
        with pytest.raises(RunError, match=r"cache cannot be written there.*Set LUTHIER_CACHE"):
            inspect(source)


def test_an_unwritable_home_is_not_blamed_on_the_connection(inspect, data, hub, tiny, monkeypatch):
    hub.repositories["team/tiny"] = {path.name: path.read_bytes() for path in Path(tiny()).iterdir()}
    monkeypatch.setattr(constants, "HF_HUB_CACHE", f"{data}/hub")
    with pytest.raises(InputError, match=r"cannot be downloaded to .*Set HF_HOME"):
        inspect(data, model="team/tiny")


def test_what_a_killed_process_left_is_removed_and_a_living_one_s_is_not(train):
    run = train()
    abandoned = storage.partial_path(Path("exports/out"))
    shutil.copytree(run.output, abandoned)
    with storage.staging_folder(Path("exports/other")) as in_use:
        luthier.export(run, "adapter", "exports/out")
        assert (abandoned.exists(), in_use.exists()) == (False, True)
    assert [path.name for path in Path("exports").iterdir()] == ["out"]


def test_a_path_that_the_locale_cannot_spell(data):
    shutil.copy(data, "données.jsonl")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "luthier", "inspect", "données.jsonl"]
    process = subprocess.run(command, env=os.environ | ascii_only, capture_output=True, text=True)
    assert (process.returncode, "locale" in process.stderr, "PYTHONUTF8=1" in process.stderr) == (2, True, True)


def test_chat_takes_a_list_of_turns(tiny):
    turns = chat("hi", system="Be brief.")["messages"]
    assert luthier.chat(tiny(), turns, max_new_tokens=5) == luthier.chat(
        tiny(), "hi", system="Be brief.", max_new_tokens=5
    )
    for wrong in (["hi"], [], chat("a", "b")["messages"], 5):
        with pytest.raises(InputError, match="Give a text, or turns such as"):
            luthier.chat(tiny(), wrong)


@pytest.mark.parametrize(
    "wrong", [{"batch_size": 0}, {"max_new_tokens": -1}, {"batch_size": 1.5}, {"temperature": float("nan")}]
)
def test_generate_refuses_impossible_numbers(tiny, data, wrong):
    with pytest.raises(InputError, match=f"^{next(iter(wrong))}: should be"):
        luthier.generate(tiny(), data, "out.jsonl", **wrong)
    assert not Path("out.jsonl").exists()


def test_the_step_after_generate_names_a_student(tiny, data, cli):
    out = cli("generate", tiny(), data, "--out", "out.jsonl", "--limit", 1, "--max-new-tokens", 1)[1]
    assert "train out.jsonl --model STUDENT" in out


def test_json_has_no_nan_inside_lists(capsys):
    print_json({"worst": [{"loss": float("nan")}], "interval": (0.0, float("inf"))})
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert printed == {"worst": [{"loss": None}], "interval": [0, None]}


def test_sizes_never_print_as_exponents():
    assert [amount(each) for each in (999_600_000, 999_600, 135e6, 1.24e9, 1e12, 4321)] == [
        "1B",
        "1M",
        "135M",
        "1.24B",
        "1T",
        "4,321",
    ]


@pytest.mark.parametrize("cleared", [{}, None, {"min_lr_rate": None}])
def test_a_stage_can_clear_schedule_options(train, cleared):
    top = {"optimizer.schedule": "cosine_with_min_lr", "optimizer.schedule_options": {"min_lr_rate": 0.5}}
    run = train(lr=0.01, set=top | {"stages": [{}, {"optimizer": {"schedule": "linear", "schedule_options": cleared}}]})
    assert [event["lr"] for event in run.events("step")][4:] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert losses(luthier.train(config=run.path / "recipe.yaml")) == losses(run)


def test_data_beside_a_dict_config_wins_as_it_does_beside_a_file(data):
    config = {"data": {"sources": Path("old.jsonl"), "max_length": 9}, "stages": [{"data": "other.jsonl"}, {}]}
    stages = split_stages(build_recipe(data, config, (), {}))
    assert [(stage.data.sources[0].path, stage.data.max_length) for stage in stages] == [(data, 9)] * 2
    with pytest.raises(InputError, match="is a whole recipe, and config is another"):
        luthier.inspect(Recipe(data=data), config={"method": "full"})


def test_resuming_fp32_as_fp16_scales_the_loss(crashed):
    run = crashed(at=STEP_3, save_every=2, precision="fp32")
    luthier.resume(run, set={"runtime.precision": "fp16"})
    assert read_state(run.path / "checkpoints/stage-1-step-4")["loss_scale"][0] >= FIRST_LOSS_SCALE / 16


def test_dir_lists_the_verbs():
    assert {"train", "inspect", "resume", "evaluate", "chat", "export", "generate", "dry_run"} <= set(dir(luthier))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("recipe.yaml", None, "recipe.yaml: is missing"),
        ("output/adapter_model.safetensors", None, "adapter_model.safetensors is missing"),
        ("output/adapter_config.json", "{}", "adapter_config.json is damaged"),
        ("output/chat_template.jinja", "", "chat_template.jinja is empty"),
    ],
)
def test_a_damaged_output_is_named(train, name, content, cause):
    path = train().path
    (path / name).unlink() if content is None else (path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        luthier.evaluate(path)


def test_a_finished_run_without_its_output_does_not_advise_resuming(train):
    run = train()
    shutil.rmtree(run.output)
    for verb in (luthier.evaluate, luthier.resume):
        with pytest.raises(InputError, match="its output/ is gone"):
            verb(run.path)


def test_an_emptied_record_is_called_damaged(crashed):
    run = crashed(at=STEP_3, save_every=2)
    (run.path / "run.json").write_text("{}")
    with pytest.raises(InputError, match=r"run\.json: is damaged"):
        luthier.resume(run.path)


def fill_the_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("full_at", "said", "steps_again"),
    [
        (["luthier.training.stages.record_end"], "The checkpoint of step 4 is kept", 0),
        (["luthier.training.stages.assess_run"], "The trained model is saved", 0),
        (["luthier.training.stages.record_end", "luthier.training.learner.write_tensors"], "will begin again", 4),
    ],
)
def test_a_full_disk_in_the_verdict_says_truly_what_is_kept(train, monkeypatch, full_at, said, steps_again):
    with monkeypatch.context() as patch, pytest.raises(luthier.RunError, match=said):
        for name in full_at:
            patch.setattr(name, fill_the_disk)
        train(out="run", eval_rows=4)
    run = luthier.resume("run")
    assert (len(run.events("step")) - 4, "verdict" in run.result) == (steps_again, True)
    assert_same_weights(run.output, train(eval_rows=4).output)
