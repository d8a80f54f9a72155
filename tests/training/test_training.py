"""Whole runs, against a plain PyTorch loop and plain PEFT."""

import json
import math
import shutil

import datasets
import pytest
import torch
import yaml
from helpers import assert_same_weights, chat, losses, pairs, plain_logits, plain_loss, plain_model, weights
from peft import AutoPeftModelForCausalLM
from steps import previewed
from tiny import make_model, make_tokenizer
from transformers import AutoTokenizer, get_scheduler

import luthier


def test_full_tuning_equals_a_plain_loop(train, inspect, tiny, data):
    settings = {"optimizer.warmup": 2, "optimizer.weight_decay": 0.1, "optimizer.schedule": "cosine"}
    run = train(method="full", order="file", steps=6, lr=1e-2, set=settings)
    network, examples = plain_model(tiny()), previewed(inspect(data))
    groups = [
        {"params": [each for each in network.parameters() if (each.ndim > 1) == bool(decay)], "weight_decay": decay}
        for decay in (0.1, 0)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    schedule = get_scheduler("cosine", optimizer, 2, 6)
    for number, event in enumerate(run.events("step")):
        step = examples[4 * number : 4 * number + 4]
        optimizer.zero_grad()
        loss = plain_loss(network, step)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        expected = {"stage": 1, "step": number + 1, "loss": loss.item(), "grad_norm": norm.item(), "examples": 4}
        expected |= {"lr": schedule.get_last_lr()[0], "tokens": sum(map(len, step))}
        expected |= {"trained_tokens": sum(item.weights.sum() for item in step)}
        assert {key: event[key] for key in expected} == pytest.approx(expected, rel=1e-3)
        assert 0 < event["computed_tokens"] < event["tokens"]
        assert event["memory_bytes"] > 1e6
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(plain_model(run.output).state_dict(), network.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_before_and_after_are_what_plain_libraries_measure(train, inspect, tiny, method):
    held_out = pairs(60)[40:]
    run = train(method=method, eval_data=held_out, eval_rows=None, steps=40, lr=1e-2)
    tuned = AutoPeftModelForCausalLM.from_pretrained(run.output) if method == "lora" else plain_model(run.output)
    examples = previewed(inspect(held_out))
    for network, scores in ((plain_model(tiny()), run.result["before"]), (tuned, run.result["after"])):
        loss = plain_loss(network, examples).item()
        hits = [(plain_logits(network, e).argmax(-1).numpy() == e.tokens[1:])[e.weights[1:] > 0] for e in examples]
        expected = {"examples": 20, "loss": loss, "perplexity": math.exp(loss)}
        expected |= {
            "token_accuracy": sum(map(sum, hits)) / sum(map(len, hits)),
            "exact_match": sum(map(all, hits)) / 20,
        }
        assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert run.result["after"]["loss"] < run.result["before"]["loss"] - 1
    assert (run.status, run.result["status"], run.result["steps"]) == ("done", "done", 40)


def test_default_adapter_covers_every_linear_layer_but_the_head(train):
    run = train()
    config = json.loads((run.output / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (16, 32, 0)
    assert len(weights(run.output)) == 2 * 7 * 2


def test_the_stored_recipe_repeats_the_run_from_anywhere(train, tmp_path, monkeypatch):
    first = train(pairs(30), seed=5, eval_rows=4, set={"lora.dropout": 0.2})
    moved = shutil.move(first.path, tmp_path / "moved")
    assert yaml.safe_load((moved / "recipe.yaml").read_text())["version"] == 1
    monkeypatch.chdir(moved / "output")
    second = luthier.train(config=moved / "recipe.yaml", out=tmp_path / "again")
    assert_same_weights(moved / "output", second.output)
    assert losses(train(pairs(30), seed=6, eval_rows=4, set={"lora.dropout": 0.2})) != losses(second)


def test_rows_may_be_a_list_a_dataset_or_a_file(train):
    expected = losses(train())
    assert losses(train(pairs(40))) == expected
    assert losses(train(datasets.Dataset.from_list(pairs(40)))) == expected


def test_an_epoch_trains_every_example_once(train):
    run = train(pairs(10), epochs=1.5)
    assert [event["examples"] for event in run.events("step")] == [4, 4, 2, 4, 4]


def test_a_model_without_a_template_gets_one_that_is_saved(train, inspect, tmp_path):
    model = make_model(tmp_path / "base", "gpt2", tokenizer=make_tokenizer(None, adds_bos=True))
    plan = inspect([chat("sky", "blue")], model=model)
    assert plan["preview"][0]["text"] == "<s>### User:\nsky\n\n### Assistant:\nblue<|im_end|>\n\n"
    assert "no chat template" in plan["warnings"][0]
    saved = AutoTokenizer.from_pretrained(train(model=model).output)
    assert saved.apply_chat_template(chat("sky", "blue")["messages"])["input_ids"] == plan["preview"][0]["tokens"]


def test_defaults_follow_the_method_and_the_amount_of_data(inspect):
    few, many, full = inspect(pairs(40)), inspect(pairs(3000), rows=0), inspect(pairs(40), method="full")
    assert [(plan["batch_size"], plan["epochs"]) for plan in (few, many)] == [(2, 8), (8, 5)]
    assert (few["lr"], full["lr"]) == (3.5e-4, 1e-4)


def test_a_repeated_held_out_row_is_shown_once(train):
    run = train(steps=1, eval_data=[chat("sky", "blue")] * 2 + [chat("sea", "green")], eval_rows=3)
    assert [sample["prompt"] for sample in run.result["samples"]] == ["sky", "sea"]
