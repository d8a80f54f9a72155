import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import write_jsonl
from transformers import PreTrainedModel


def test_train_prints_the_plan_the_progress_and_the_result(cli, tiny, data):
    status, out, err = cli("train", data, "--model", tiny(), "--steps", 3, "--out", "run")
    assert (status, err) == (0, "")
    order = ["prompt: prompt, answer: answer", "trainable", "fp32", "⟦red<|im_end|>⟧", "tokens/s", "step 3/3"]
    places = [out.index(text) for text in [*order, "Accuracy went", "Loss", "Sample", "run/output", "Next"]]
    assert places == sorted(places)
    assert "\x1b" not in out


def test_json_is_alone_on_stdout(cli, tiny, data):
    result = json.loads(cli("train", data, "--model", tiny(), "--steps", 1, "--json")[1])
    assert (result["status"], Path(result["run"]).parent.name) == ("done", "runs")
    plan = json.loads(cli("inspect", data, "--model", tiny(), "--json", "--rows", 2)[1])
    assert (plan["rows"], plan["examples"], plan["held_out"], len(plan["preview"])) == (40, 40, 10, 2)


def test_users_text_is_shown_as_text(cli, tiny):
    data = write_jsonl("rows.jsonl", [{"prompt": "[bold]x[/nope] \x1b]0;title\x07", "answer": ":smile:"}])
    _, out, _ = cli("inspect", data, "--model", tiny())
    assert "[bold]x[/nope] \\x1b]0;title\\x07" in out
    assert ":smile:" in out


@pytest.fixture
def no_weights(tiny, monkeypatch):
    """Patched on Transformers' class, so that it holds whichever module of Luthier does the loading."""
    tiny()
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))


def test_the_guard_against_loading_can_fail(cli, tiny, data, no_weights):
    with pytest.raises(pytest.fail.Exception, match="weights were loaded"):
        cli("train", data, "--model", tiny())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pair.jsonl"], "Did you mean pairs.jsonl?"),
        ([], "No data to train on"),
        (["pairs.jsonl", "--model", "./nowhere"], "no such folder"),
        (["pairs.jsonl", "--model", "taken"], "config cannot be loaded"),
        (["pairs.jsonl", "--epoch", "1"], "--epochs"),
        (["pairs.jsonl", "--set", "lora.rnak=4"], "Did you mean lora.rank?"),
        (["pairs.jsonl", "--method", "fast"], "--method: should be 'lora'"),
        (["pairs.jsonl", "--batch-size", "0"], "--batch-size"),
        (["pairs.jsonl", "--out", "taken"], "never overwritten"),
        (["pairs.jsonl", "--out", "pairs.jsonl/run"], "--out"),
        (["pairs.jsonl", "--prompt", "promt"], "Did you mean prompt?"),
        (["pairs.jsonl", "--max-length", "4"], "the prompt alone fills --max-length 4"),
        (["pairs.jsonl", "--eval-rows", "40"], "leaves nothing to train on"),
        (["tickets.csv"], "Found: id, body, team, priority.\nName them, for example: --prompt body --answer team"),
        (["pairs.jsonl", "--config", "none.yaml"], "none.yaml: cannot be read"),
    ],
)
def test_bad_input_is_refused_before_weights_load(cli, tiny, data, no_weights, arguments, message):
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("mine")
    Path("tickets.csv").write_text("id,body,team,priority\n1,My parcel is late,post,high\n")
    status, out, err = cli("train", "--model", tiny(), *arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert not Path("runs").exists()
    assert Path("taken/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("arguments", [["train", "--help"], ["train", "x.csv", "--set", "a=1"], ["train", "x.csv"]])
def test_help_and_early_errors_import_no_torch(arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "luthier", *arguments], capture_output=True, text=True
    )
    assert process.returncode == (0 if "--help" in arguments else 2)
    assert "luthier.cli.main" in process.stderr
    assert not any(name in process.stderr for name in ("torch", "transformers"))


@pytest.mark.parametrize(("found", "program"), [(None, ".venv/bin/luthier"), ("/usr/bin/luthier", "luthier")])
def test_the_next_command_runs_as_printed(cli, train, monkeypatch, found, program):
    train(steps=1, out="run")
    monkeypatch.setattr("sys.argv", [".venv/bin/luthier"])
    monkeypatch.setattr("shutil.which", lambda _: found)
    assert f"Next     {program} chat run" in cli("watch", "run")[1]
    assert f"List the runs with: {program} runs" in cli("watch", ".")[2]


def test_only_an_unfinished_run_is_offered_for_resuming(cli, train, crashed, data):
    train(steps=1, out="run")
    status, _, error = cli("train", data, "--out", "run")
    assert (status, "--start-from run" in error, "resume" in error) == (2, True, False)
    assert "done already" in cli("resume", "run")[1]
    assert "luthier resume" in cli("train", data, "--out", crashed(at={"event": "step"}).path)[2]


def test_help_offers_only_what_the_command_takes(cli):
    assert "[[" not in cli("train", "--help")[1] + cli("runs", "--help")[1]
    for command in ("eval", "chat", "export", "generate", "resume"):
        assert "Any recipe field" not in cli(command, "--help")[1]


ENDING = """
import atexit, sys, tempfile, threading, time
from luthier.hardware.heap import run_and_exit

def work():
    global folder
    folder = tempfile.TemporaryDirectory(dir=".")
    atexit.register(print, "handler", end="")
    threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
    {}

run_and_exit(work)
"""


@pytest.mark.parametrize(("last", "status"), [("pass", 0), ("sys.exit(3)", 3), ("sys.exit('why')", 1), ("1 / 0", 1)])
def test_the_quick_end_of_a_process_loses_nothing(last, status, tmp_path):
    ended = subprocess.run([sys.executable, "-c", ENDING.format(last)], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout, bool(ended.stderr)) == (status, "thread\nhandler", status == 1)
    assert not list(tmp_path.iterdir())
