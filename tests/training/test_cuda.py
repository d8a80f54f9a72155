"""Whole runs on a GPU. They are skipped where there is none."""

from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, losses, notices, plain_outputs, topic_rows, write_jsonl
from objectives.test_grpo import REWARDS
from objectives.test_preferences import OBJECTIVES, rows
from tiny_vision import FAMILIES, coloured_folder, picture
from training.test_resume import CASES, step

import luthier

pytestmark = pytest.mark.gpu
ON_CUDA = CASES | {
    "8-bit base": {"method": "qlora", "set": {"quantization.bits": 8}},
    "8-bit galore": {"method": "full", "set": {"optimizer": {"name": "galore_8bit", "galore": {"rank": 4}}}},
    "device map": {"set": {"runtime.device_map": "auto"}},
}


@pytest.mark.parametrize("case", ON_CUDA)
def test_runs_learn_and_resume_bit_for_bit(train, crashed, case):
    options = {"steps": 16, "save_every": 6, "lr": 3e-3, "eval_rows": 4, **ON_CUDA[case]}
    unbroken = train(**options)
    assert (unbroken.events("plan")[0]["device"], unbroken.events("notice")) == ("cuda", [])
    assert unbroken.result["after"]["loss"] < unbroken.result["before"]["loss"]
    assert_same_weights(luthier.resume(crashed(at=step(14), **options)).output, unbroken.output)


@pytest.mark.parametrize("top_k", [None, 32])
def test_distillation_equals_the_cpus(train, tiny, top_k):
    options = {"teacher": tiny(num_hidden_layers=3), "precision": "fp32", "method": "full"}
    cuda, cpu = (
        losses(train(**options, set={"teacher.cache_top_k": top_k, "runtime.device": each})) for each in ("cuda", "cpu")
    )
    assert cuda == pytest.approx(cpu, rel=2e-3)


def on_both(train, *source, set=(), **options):
    """The run with a GPU's defaults, and the same on a CPU in fp32."""
    on_cpu = {"runtime.device": "cpu", "runtime.precision": "fp32"}
    return train(*source, set=dict(set), **options), train(*source, set=dict(set) | on_cpu, **options)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_preferences_are_learnt_as_on_a_cpu(train, objective, method):
    data = write_jsonl("preferences.jsonl", rows(40))
    cuda, cpu = on_both(train, data, objective=objective, method=method, steps=8, lr=1e-3, eval_rows=4)
    assert losses(cuda) == pytest.approx(losses(cpu), rel=0.05, abs=0.02)


@pytest.mark.parametrize("options", [{}, {"method": "qlora"}, {"objective": "dpo"}], ids=str)
def test_cuda_graphs_change_no_step_and_no_verdict(train, monkeypatch, options):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("the GPU kernels need Ampere or later")
    varied = [{"prompt": f"what is {n}", "answer": f"{n} red sky " * (1 + n * n % 23)} for n in range(200)]
    data = write_jsonl("rows.jsonl", rows(200) if "objective" in options else varied)
    options, replays = options | {"steps": 60, "lr": 1e-3, "eval_rows": 8, "eval_every": 10}, []
    launched, replay = train(data, **options), torch.cuda.CUDAGraph.replay
    monkeypatch.setenv("LUTHIER_CUDA_GRAPHS", "1")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    replayed = train(data, **options)
    assert len(replays) >= 2 * 60
    assert losses(replayed) == pytest.approx(losses(launched), rel=0.03, abs=0.01)
    assert replayed.result["after"]["loss"] == pytest.approx(launched.result["after"]["loss"], rel=0.03, abs=0.01)


@pytest.mark.parametrize("graphs", ["0", "1"])
def test_grpo_raises_its_reward(train, monkeypatch, graphs):
    monkeypatch.setenv("LUTHIER_CUDA_GRAPHS", graphs)
    Path("mine.py").write_text(REWARDS)
    data = write_jsonl("prompts.jsonl", [{"prompt": f"what is number {n}"} for n in range(80)])
    options = {"reward": "mine.py:low", "samples": 8, "max_new_tokens": 6, "lr": 0.01, "method": "full"}
    rewards = [each["reward"] for each in train(data, objective="grpo", steps=20, **options).events("step")]
    assert rewards[-1] > rewards[0] + 0.3


@pytest.mark.parametrize("task", ["labels", "tags", "regression"])
def test_an_encoder_learns_and_loads_on_a_cpu(encoder, task):
    data, texts = write_jsonl("rows.jsonl", topic_rows(240, task)), [row["text"] for row in topic_rows(8, task, seed=1)]
    run = luthier.train(data, model=encoder(), lr=2e-3, epochs=6, eval_rows=60)
    assert run.result["verdict"]["outcome"] == "better"
    assert len(luthier.load(run).predict(texts)) == len(plain_outputs(run.output, texts)) == 8
    assert luthier.evaluate(run)["task"]["after"] == pytest.approx(run.result["task"]["after"], abs=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_pictures_are_learnt_as_on_a_cpu(train, seeing, family):
    options = {"model": seeing(family), "lr": 3e-3, "eval_rows": 3, "set": {"model.picture_size": 32}}
    cuda, cpu = on_both(train, coloured_folder("data", 6), **options)
    assert losses(cuda) == pytest.approx(losses(cpu), rel=0.03)
    assert " is off" not in notices(cuda)
    assert luthier.load(cuda).predict([picture(99, colour="red")])[0]["prediction"] in ("red", "green", "blue")
    assert luthier.export(cuda, "merged", "merged")["compared_answers"] == 3


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_a_run_that_is_timed_can_be_put_to_work(tiny, method):
    data = write_jsonl("rows.jsonl", topic_rows(200))
    assert luthier.dry_run(data, model=tiny(), method=method)["device"] == "cuda"
    run = luthier.train(data, model=tiny(), method=method, minutes=0.3, lr=1e-2, eval_rows=30)
    labels = {row["label"] for row in topic_rows(200)}
    assert {row["prediction"] for row in luthier.load(run).predict(topic_rows(20, seed=1))} <= labels
    assert luthier.chat(run, "apple", temperature=1.0) in labels
    report = luthier.export(run, "merged", "merged")
    assert report["same_answers"] >= 0.8 * report["compared_answers"] > 0


def test_a_step_that_runs_out_of_memory_is_repeated_in_smaller_packs(train, tiny):
    data = write_jsonl("long.jsonl", [{"prompt": f"what is {n}", "answer": f"{n} red sky " * 30} for n in range(128)])
    options = {"model": tiny(intermediate_size=16384, num_hidden_layers=4), "batch_size": 64, "steps": 2}
    torch.cuda.reset_peak_memory_stats()
    before, roomy = torch.cuda.memory_allocated(), train(data, **options)
    allowed = (before + torch.cuda.max_memory_allocated()) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        cramped = train(data, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory, so the step is repeated" in notices(cramped)
    assert losses(cramped) == pytest.approx(losses(roomy), rel=0.01)
