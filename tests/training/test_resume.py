"""A run that was cut off ends with the weights of one that was not."""

import errno
import json
import os
import shutil
import signal
import socket
from itertools import count
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, losses, pairs, plain_loss, plain_model, weights, write_jsonl
from steps import previewed
from tiny import make_model

import luthier
from luthier import InputError, RunError
from luthier.errors import Interrupted
from luthier.hardware import devices
from luthier.model.root import Model
from luthier.runs.history import History
from luthier.runs.run import locked
from luthier.training import learner
from luthier.training.optimizers import Updater


def step(number, stage=1):
    return {"event": "step", "stage": stage, "step": number}


CASES = {
    "dropout, second epoch": {"set": {"lora.dropout": 0.3, "training.neftune_alpha": 5}},
    "full": {"method": "full", "eval_rows": 4},
    "stream": {"stream": True},
    "fp16": {"precision": "fp16"},
    "qlora, 8-bit adam": {"method": "qlora", "set": {"optimizer.name": "adamw_8bit"}},
    "paged 8-bit adam": {"method": "full", "set": {"optimizer.name": "paged_adamw_8bit"}},
    "adafactor": {"set": {"optimizer.name": "adafactor"}},
    "galore": {"method": "full", "set": {"optimizer": {"name": "galore", "galore": {"rank": 4, "update_gap": 5}}}},
    "dora, new rows": {"set": {"lora.dora": True, "model.add_tokens": ["what is"], "lora.modules_to_save": ["norm"]}},
    "loftq": {"method": "qlora", "set": {"lora.loftq": True}},
}


@pytest.mark.parametrize("case", CASES)
def test_resuming_is_bit_identical(train, crashed, case):
    options = {"steps": 16, "save_every": 6, "lr": 3e-3, **CASES[case]}
    unbroken, run = train(**options), crashed(at=step(14), **options)
    assert run.status == "crashed"
    luthier.resume(run)
    assert_same_weights(run.output, unbroken.output)
    assert losses(run) == losses(unbroken)
    assert [event["step"] for event in run.events("resume")] == [12]
    assert (run.status, run.result["before"], run.result["after"]) == (
        "done",
        *map(unbroken.result.get, ("before", "after")),
    )


@pytest.mark.parametrize(
    "at", [{"event": "plan"}, step(1), {"event": "checkpoint", "step": 4}, {"event": "eval", "step": 4}]
)
def test_a_crash_at_either_end_resumes_too(train, crashed, at):
    options = {"save_every": 2, "eval_rows": 4}
    assert_same_weights(luthier.resume(crashed(at=at, **options)).output, train(**options).output)


def test_a_damaged_checkpoint_a_torn_log_and_a_move_are_survived(train, crashed):
    run = luthier.Run(shutil.move(crashed(pairs(40), at=step(7), steps=8, save_every=2).path, "moved"))
    assert sorted(path.name for path in run.path.glob("checkpoints/*")) == ["stage-1-step-4", "stage-1-step-6"]
    newest = run.path / "checkpoints/stage-1-step-6/optimizer.safetensors"
    newest.write_bytes(newest.read_bytes()[:-4] + b"flip")
    (run.path / "checkpoints/.partial-0-stage-1-step-8").mkdir()
    with run.events_path.open("a") as log:
        log.write('{"event": "st')
    luthier.resume(run)
    assert_same_weights(run.output, train(steps=8).output)
    assert "damaged" in run.events("notice")[0]["text"]
    assert all(json.loads(line)["time"] for line in run.events_path.read_text().splitlines())
    assert [x for x, _ in History(run.events()).curve("loss")] == list(range(1, 9))
    assert not list(run.path.rglob(".partial*"))


def test_changes_are_refused(crashed, data, tmp_path):
    model = make_model(tmp_path / "base")
    run = crashed(at=step(3), save_every=2, model=model)
    with pytest.raises(InputError, match=r"optimizer\.lr was"):
        luthier.resume(run, set={"optimizer.lr": 0.5})
    write_jsonl(data, [*pairs(39), {"prompt": "a", "answer": "b"}])
    with pytest.raises(InputError, match=r"its data .* has changed"):
        luthier.resume(run)
    write_jsonl(data, pairs(40))
    make_model(model, seed=1)
    with pytest.raises(InputError, match=r"its base model .* has changed"):
        luthier.resume(run)
    make_model(model)
    assert luthier.resume(run).status == "done"


def test_two_processes_never_write_one_run(crashed, cli):
    run = crashed(at=step(2))
    with locked(run.path):
        assert json.loads(cli("runs", "--json")[1])[0]["status"] == "running"
        with pytest.raises(InputError, match="running already"):
            luthier.resume(run)
    assert "crashed" in cli("runs")[1]
    assert cli("watch", run.path)[0] == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_at_the_next_step(train, number):
    def send(event):
        if step(2).items() <= event.items():
            os.kill(os.getpid(), number)

    with pytest.raises(Interrupted) as stop:
        train(steps=6, out="run", on_event=send)
    run = luthier.Run("run")
    assert (stop.value.signal_number, run.status, run.result["checkpoints"]) == (number, "stopped", ["stage-1-step-3"])
    assert_same_weights(luthier.resume(run).output, train(steps=6).output)


def test_checkpoints_by_time_and_by_fraction(train):
    assert [event["step"] for event in train(steps=8, save_every=0.25).events("checkpoint")] == [2, 4, 6, 8]
    assert len(train(set={"checkpoints.minutes": 1e-9}).events("checkpoint")) == 4


def test_the_best_step_is_kept_and_patience_ends_the_run(train, inspect, tiny):
    held_out = [{"prompt": row["prompt"], "answer": "the sky and the sea"} for row in pairs(4)]
    run = train(steps=60, lr=2e-2, eval_data=held_out, eval_rows=None, eval_every=2, set={"eval.patience": 3})
    curve = {event["step"]: event["loss"] for event in run.events("eval") if event["step"]}
    merits = {each["step"]: (each["validation_score"], -each["validation_loss"]) for each in run.events("eval")}
    best = max(curve, key=merits.get)
    assert run.result["steps"] == best + 6 < 60
    measured = plain_loss(plain_model(tiny(), run.output), previewed(inspect(held_out))).item()
    assert measured == pytest.approx(curve[best], rel=1e-4) == run.result["after"]["loss"]


def test_a_diverging_run_stops_and_keeps_no_ruined_weights(cli, tiny, data, monkeypatch):
    update, numbers = Updater.update, count(1)

    def ruin_at_step_3(updater, lr, norm):
        update(updater, lr, norm)
        if next(numbers) == 3:
            next(iter(updater.parameters.values())).data.fill_(float("nan"))

    monkeypatch.setattr(Updater, "update", ruin_at_step_3)
    status, _, err = cli("train", data, "--model", tiny(), "--steps", 12, "--out", "run", "--save-every", 1)
    run = luthier.Run("run")
    assert (status, run.status, run.output.exists(), "diverged" in err) == (1, "failed", False, True)
    assert sorted(path.name for path in run.path.glob("checkpoints/*")) == ["stage-1-step-1", "stage-1-step-2"]
    tensors = [each for folder in run.path.glob("checkpoints/*") for each in weights(folder).values()]
    assert tensors and all(each.isfinite().all() for each in tensors)


def test_too_high_a_learning_rate_ends_the_run_after_five_skipped_steps(cli, tiny, data):
    status, _, err = cli("train", data, "--model", tiny(), "--lr", 1e30, "--steps", 12, "--out", "run")
    assert (status, "diverged" in err, len(luthier.Run("run").events("skipped"))) == (1, True, 5)


def failing_forward(monkeypatch, fails):
    forward = Model.forward

    def patched(model, batch, scorer, scale=None):
        loss, terms = forward(model, batch, scorer, scale)
        return (fails(model, batch, loss) if model.training else loss), terms

    monkeypatch.setattr(Model, "forward", patched)


def test_one_bad_step_is_skipped(train, monkeypatch):
    calls = iter(range(99))
    failing_forward(monkeypatch, lambda model, batch, loss: loss * (float("nan") if next(calls) == 1 else 1))
    run = train()
    assert ([event["step"] for event in run.events("skipped")], run.status) == ([2], "done")
    assert all(each.isfinite().all() for each in weights(run.output).values())


def test_a_skipped_last_step_is_no_divergence_after_resuming_either(crashed, monkeypatch):
    run = crashed(at={"event": "checkpoint", "step": 3}, save_every=1)
    failing_forward(monkeypatch, lambda model, batch, loss: loss * float("nan"))
    assert luthier.resume(run.path).status == "done"
    assert [event["step"] for event in run.events("skipped")] == [4]


def test_out_of_memory_repeats_the_step_in_less(train, monkeypatch):
    expected = losses(train())

    def fail_when_large(model, batch, loss):
        if not model.recomputes or batch.tokens.numel() > 40:
            raise torch.OutOfMemoryError
        return loss

    failing_forward(monkeypatch, fail_when_large)
    run = train()
    assert losses(run) == pytest.approx(expected, rel=1e-5)
    assert "activation checkpointing" in run.events("notice")[-1]["text"]


def test_a_full_disk_keeps_the_last_checkpoint(train, monkeypatch):
    write = learner.write_tensors

    def fill_up(folder, *arguments, **options):
        if folder.name.endswith("step-4"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space left.*luthier resume"):
        patch.setattr(learner, "write_tensors", fill_up)
        train(steps=6, out="run", save_every=2, set={"checkpoints.keep": 1})
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["stage-1-step-2"]
    assert_same_weights(luthier.resume("run").output, train(steps=6).output)


def test_memory_is_planned_within_a_containers_limit(train, tiny, monkeypatch, tmp_path):
    rows = [{"input_ids": [n] * 200} for n in range(8)]
    roomy = luthier.dry_run(rows, model=tiny(), batch_size=8)
    assert roomy["seconds"] > 0
    assert not Path("runs").exists()
    tight = train(rows, steps=1, batch_size=8, set={"runtime.memory_gb": (roomy["memory_estimate_bytes"] - 1) / 1e9})
    assert tight.recipe.runtime.pack_tokens < roomy["pack_tokens"]
    (tmp_path / "memory.max").write_text("300000000\n")
    monkeypatch.setattr(devices, "CGROUP", tmp_path)
    with pytest.raises(InputError, match=r"needs about [\d.]+ MB on cpu, and there are 270\.0 MB.*--method qlora"):
        train()


def test_provenance_and_report(train):
    parent = train()
    rows = [{"prompt": f"<script>{n}</script>", "answer": "red"} for n in range(20)]
    run = train(rows, model=None, start_from=parent.path, eval_rows=4, eval_every=2)
    facts = run.result["provenance"]
    assert (facts["parent_run"], facts["host"]["name"], facts["data"][0]["rows"]) == (
        str(parent.path),
        socket.gethostname(),
        20,
    )
    assert facts["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert [x for x, _ in History(run.events()).curve("loss", held_out=True)] == [0, 2, 4]
    page = (run.path / "report.html").read_text()
    assert ("<script" in page, "&lt;script&gt;" in page, page.count("<circle")) == (False, True, 3)


def test_trackers_log_offline_and_cannot_stop_training(train, monkeypatch, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.summary import Writer

    for name in ("WANDB_MODE", "WANDB_ERROR_REPORTING"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    Path(".env").write_text("WANDB_MODE=offline\nWANDB_ERROR_REPORTING=false\n")
    run = train(set={"trackers": {"tensorboard": True, "wandb": {"project": "my-project", "tags": ["my-tag"]}}})
    assert not run.events("notice")
    logged = EventAccumulator(str(run.path / "tensorboard"), {"tensors": 0}).Reload().Tensors("train/loss")
    assert [entry.step for entry in logged] == [1, 2, 3, 4]
    pytest.importorskip("wandb").teardown()
    stored = next(run.path.glob("wandb/offline-*/*.wandb")).read_bytes()
    assert all(text in stored for text in (b"my-project", b"my-tag", b"train/loss"))
    monkeypatch.setattr(Writer, "add_scalar", lambda *_: 1 / 0)
    broken = train(set={"trackers.tensorboard": True})
    assert (broken.status, len(broken.events("notice"))) == ("done", 1)


def test_a_stream_cannot_be_read_differently_after_a_resume(crashed):
    with pytest.raises(InputError, match="has changed"):
        luthier.resume(crashed(at=step(2), stream=True), set={"data.prompt": "answer", "data.answer": "prompt"})


def test_a_marker_with_content_is_not_removed(train):
    Path("mine.txt").write_text("mine")
    train(set={"markers.while_training": "mine.txt"})
    assert Path("mine.txt").read_text() == "mine"
