"""A new objective is one small class, and the rest of the code knows none by name."""

import json
import subprocess
import sys

import pytest
import torch
import toy
from helpers import free_port, losses, plain_logits, plain_model, write_jsonl
from steps import previewed
from torch.nn.functional import logsigmoid

import luthier
from luthier.objectives.base.objective import Step
from luthier.sequences.rows import Group


@pytest.fixture
def options(tiny):
    def row(number):
        answers = ("blue sky " * (1 + number % 3), "red sea" + " no" * (number % 4))
        return {"instruction": f"What is {number}?", "chosen": answers[0], "rejected": answers[1]}

    data = str(write_jsonl("pairs.jsonl", map(row, range(20))))
    return {"data": data, "model": tiny(), "method": "full", "batch_size": 5, "steps": 6, "lr": 2e-3, "eval_rows": 5}


def plain_pair_loss(network, examples):
    def log_probability(item):
        scores = plain_logits(network, item).log_softmax(-1)
        return scores[range(len(scores)), item.tokens[1:].tolist()] @ torch.tensor(item.weights[1:])

    first, second = torch.stack(list(map(log_probability, examples))).view(-1, 2).unbind(1)
    return -logsigmoid(0.1 * (first - second)).mean()


@pytest.mark.parametrize("runtime", [{}, {"pack_tokens": 1}, {"fast_path": False}])
def test_groups_of_two_train_as_the_formula_does(options, inspect, runtime):
    settings = {"runtime": runtime, "optimizer": {"schedule": "constant", "max_grad_norm": 0}}
    run = toy.train(**options | {"eval_rows": 0, "order": "file", "steps": 4}, set=settings)
    examples, network = previewed(inspect(options["data"], objective="dpo")), plain_model(options["model"])
    optimizer, expected = torch.optim.AdamW(network.parameters(), options["lr"], weight_decay=0), []
    for start in range(0, 40, 10):
        optimizer.zero_grad()
        loss = plain_pair_loss(network, examples[start : start + 10])
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses(run) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_whole_groups_are_held_out_and_scored_by_the_objective(options, stream):
    run = toy.train(**options | {"steps": 12, "stream": stream})
    before, after = run.result["before"], run.result["after"]
    assert (run.result["task"]["rows"], run.events("step")[0]["examples"]) == (5, 10)
    assert after["loss"] < before["loss"]
    assert after["pair_accuracy"] == 1 > before["pair_accuracy"]
    assert "Pair accuracy" in (run.path / "report.html").read_text()


def test_an_objective_may_replace_a_step_s_groups(options, monkeypatch):
    def swapped(self, model, packer, groups, state):
        return Step([Group(group.examples[::-1]) for group in groups], len(groups))

    monkeypatch.setattr(toy.PreferTheFirst, "prepare", swapped)
    run = toy.train(**options | {"steps": 12})
    answer = luthier.chat(run, "What is 3?", max_new_tokens=1)
    assert run.result["after"]["pair_accuracy"] == 1
    assert not answer.startswith("blue")


def test_two_ranks_give_the_result_of_one(options, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    options |= {"set": {"runtime.pack_tokens": 60}}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = json.dumps(options | {"out": "two", "shard": True})
    subprocess.run([*torchrun, f"--master-port={free_port()}", toy.__file__, arguments], check=True, timeout=240)
    one, two = toy.train(**options), luthier.Run("two")
    assert two.events("plan")[0]["ranks"] == 2
    assert losses(two) == pytest.approx(losses(one), rel=1e-4)
    assert two.result["after"]["loss"] == pytest.approx(one.result["after"]["loss"], rel=1e-3)
