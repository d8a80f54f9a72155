"""Real processes: detaching, killing, and ranks on gloo."""

import json
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
from helpers import assert_same_weights, free_port, losses, notices, wait_for, weights, workers_of, write_jsonl

import luthier
from luthier import InputError, RunError
from luthier.hardware import heap
from luthier.runs.run import locked


def test_detach_kill_resume_and_stop(train, cli):
    options = {"steps": 150, "save_every": 1, "set": {"lora.dropout": 0.1}}
    run = train(detach=True, **options)
    assert run.status == "running"
    wait_for(lambda: len(run.events("step")) >= 3)
    workers_of(run)[0].kill()
    assert run.wait() == "crashed"
    command = [sys.executable, "-m", "luthier", "resume", run.path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: run.events("resume"))
        if platform.libc_ver()[0] == "glibc":
            assert "tcache_count=0" in psutil.Process(process.pid).environ()["GLIBC_TUNABLES"]
        process.terminate()
        assert "luthier resume" in process.communicate()[1]
    assert (process.returncode, run.status) == (128 + signal.SIGTERM, "stopped")
    luthier.resume(run, on_event=lambda event: event["event"] == "step" and run.stop(wait=False))
    assert (run.status, cli("stop", run.path)[0]) == ("stopped", 0)
    luthier.resume(run, set={"checkpoints.every": None})
    assert_same_weights(run.output, train(**options | {"save_every": None}).output)
    assert not workers_of(run)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_the_heap_is_tuned_once_and_the_users_tunables_win(monkeypatch):
    monkeypatch.delenv(heap.TUNED, raising=False)
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    tuned = heap.tuned_environment()
    assert tuned["GLIBC_TUNABLES"] == f"{heap.TUNABLES}:glibc.malloc.hugetlb=0"
    monkeypatch.setenv(heap.TUNED, tuned[heap.TUNED])
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("it would restart for ever"))
    heap.restart_with_tuned_heap()


@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_match_one_and_their_checkpoint_resumes_on_one(train, tiny, shard):
    # 36 rows in steps of 5 end an epoch with one example, which leaves a rank idle; small packs make the work uneven.
    stages = [{"method": "lora"}, {"method": "full"}, {"method": "qlora", "teacher": tiny(num_hidden_layers=3)}]
    options = {"model": tiny(tie_word_embeddings=True), "steps": 9, "batch_size": 5, "eval_rows": 4, "save_every": 4}
    options["set"] = {"runtime.pack_tokens": 45, "stages": stages, "checkpoints.keep": 9, "optimizer.eps": 1e-4}
    one, two = train(**options), train(devices=2, shard=shard, **options)
    assert losses(two) == pytest.approx(losses(one), rel=1e-3)
    assert losses(two)[:18] == pytest.approx(losses(one)[:18], rel=1e-5)
    assert two.result["after"]["loss"] == pytest.approx(one.result["after"]["loss"], rel=1e-3)
    for stage in ("stages/1", "stages/2"):
        assert_same_weights(one.path / stage, two.path / stage, 2e-5)
    parts = sorted(path.name for path in two.path.glob("checkpoints/stage-2-step-8/optimizer*"))
    assert parts == (
        [f"optimizer-rank000{rank}.safetensors" for rank in (0, 1)] if shard else ["optimizer.safetensors"]
    )
    for finished in ("output", "stages/2", "stages/3"):
        (two.path / finished).rename(two.path / f"old-{finished[-1]}")
    with two.events_path.open("a") as log:
        log.write('{"event": "start", "time": 0}\n')
    assert luthier.resume(two, devices=1).events("resume")[0]["step"] == 8
    assert_same_weights(one.path / "stages/2", two.path / "stages/2", 2e-5)


def test_sharded_full_tuning_in_bf16_follows_one_process(train):
    options = {"method": "full", "precision": "bf16", "steps": 8, "lr": 3e-3}
    one, two = train(**options), train(devices=2, shard=True, **options)
    assert losses(one)[-1] < 0.8 * losses(one)[0]
    assert losses(two) == pytest.approx(losses(one), rel=0.02)
    assert not notices(two)
    assert {values.dtype for values in weights(two.output).values()} == {torch.float32}


def test_a_dry_run_times_sharded_ranks(tiny, data):
    events = []
    estimate = luthier.dry_run(data, model=tiny(), devices=2, shard=True, steps=50, eval_rows=0, on_event=events.append)
    assert (estimate["ranks"], estimate["sharded"]) == (2, True)
    assert estimate["seconds"] == pytest.approx(50 * estimate["seconds_per_step"])
    assert estimate["memory_measured_bytes"] > 1e8
    assert [event["event"] for event in events].count("plan") == 1


def test_a_dead_rank_ends_the_run_which_then_resumes(train):
    def kill_one(event):
        if event["event"] == "checkpoint" and event["step"] == 2:
            workers_of(luthier.Run("run"))[-1].kill()

    with pytest.raises(RunError, match=r"Rank \d was killed by SIGKILL"):
        train(devices=2, steps=60, save_every=2, out="run", on_event=kill_one)
    run = luthier.Run("run")
    assert (run.status, workers_of(run)) == ("failed", [])
    luthier.resume(run, devices=1, set={"checkpoints.every": None})
    assert losses(run) == pytest.approx(losses(train(steps=60)), rel=1e-3)


def on_two_hosts(*command):
    """A torchrun agent for each, with one rank."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    options = {"env": environment, "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
    return [subprocess.Popen([*torchrun, f"--node-rank={n}", "-m", "luthier", *command], **options) for n in range(2)]


def test_a_silent_host_ends_the_job_and_the_same_command_finishes_it(train, tiny, data, monkeypatch):
    monkeypatch.setenv("LUTHIER_SILENT_SECONDS", "8")
    flags = ["--steps=60", "--batch-size=4", "--eval-rows=0", "--save-every=5", "--out=run", "--resume"]
    first, second = on_two_hosts(*(command := ["train", data, "--model", tiny(), *flags]))
    run = luthier.Run("run")
    wait_for(lambda: first.poll() is not None or (run.events_path.exists() and run.events("checkpoint")))
    (lost,) = psutil.Process(second.pid).children()
    lost.suspend()  # Its sockets stay open, as when a link is cut.
    try:
        assert "Rank 1 has been silent for 8 seconds" in first.communicate(timeout=60)[1]
    finally:
        lost.kill()
        second.kill()
        second.communicate()
    assert run.status == "crashed"
    agents = on_two_hosts(*command)
    errors = [agent.communicate(timeout=240)[1] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], errors
    assert run.events("plan")[-1]["ranks"] == 2
    assert losses(run) == pytest.approx(losses(train(steps=60)), rel=1e-3)


def test_ranks_share_a_file_to_predict_and_write_one_ordered_output(tiny):
    rows = write_jsonl("rows.jsonl", [{"prompt": f"the sky {n * 37}"} for n in range(531)])
    agents = on_two_hosts("predict", tiny(), rows, "--out=shared.jsonl", "--max-new-tokens=2")
    errors = [agent.communicate(timeout=240)[1] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], errors
    luthier.predict(tiny(), rows, "alone.jsonl", max_new_tokens=2)
    shared, alone = ([*map(json.loads, Path(f"{x}.jsonl").read_text().splitlines())] for x in ("shared", "alone"))
    assert shared == [row | {"confidence": pytest.approx(row["confidence"], rel=2e-3)} for row in alone]


def test_resume_starts_a_run_goes_on_with_it_and_then_leaves_it(train, crashed):
    run = crashed(at={"event": "step", "step": 3}, save_every=2, resume=True)
    train(out=run.path, save_every=2, resume=True)
    assert_same_weights(run.output, train().output)
    events = run.events_path.read_text()
    assert train(out=run.path, save_every=2, resume=True).status == "done"
    assert run.events_path.read_text() == events
    with pytest.raises(InputError, match="holds a run that another command began"):
        train(out=run.path, save_every=2, resume=True, lr=0.5)
    with pytest.raises(InputError, match="--out"):
        train(resume=True)


def test_a_second_ctrl_c_exits_at_once():
    program = (
        "from signal import SIGINT, raise_signal\n"
        "from luthier.runs.processes import catching_signals\n"
        "with catching_signals():\n"
        "    raise_signal(SIGINT); print('saving', flush=True); raise_signal(SIGINT); print('saved')"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (130, "saving\n")


def test_a_queued_run_waits_for_the_others_in_its_folder(train):
    first = train(out="runs/first")
    with ExitStack() as lock:
        lock.enter_context(locked(first.path))
        seen = []

        def release_later(event):
            if event["event"] == "queued":
                seen.append(luthier.Run("runs/second").status)
                threading.Timer(0.7, lambda: (seen.append(time.time()), lock.close())).start()

        second = train(out="runs/second", queue=True, on_event=release_later)
    assert seen[0] == "queued"
    assert second.events("start")[0]["time"] > seen[1]
