"""The defaults that follow the kind of data, and the two things that they switch on: LoRA+ and prompt noise."""

import json
from itertools import islice

import pytest
import torch
from helpers import INPUTS, assert_same_weights, chat, losses, pairs, plain_loss, plain_model, weights, write_jsonl
from peft import PeftModel, get_peft_model_state_dict
from peft.optimizers import create_loraplus_optimizer
from steps import previewed

import luthier
from luthier import InputError
from luthier.data.corpus.feeds import Cursor
from luthier.recipe.loading import load_recipe
from luthier.sequences.rows import examples_of
from luthier.training.augmenting import with_noise
from luthier.training.plan import plan_data

RECORDS = [{"prompt": f"what is {n}", "answer": json.dumps({"number": n})} for n in range(200)]
PROSE = [{"prompt": f"what is {n}", "answer": f"it is {n} and red"} for n in range(200)]


def rules_of(plan):
    return plan["lora_plus"] > 1, plan["prompt_noise"] > 0


def test_defaults_follow_the_kind_of_answer(inspect):
    assert [inspect(rows)["lora_plus"] for rows in (pairs(200), RECORDS, PROSE)] == [32, 16, 1]


def test_only_the_second_edition_has_prompt_noise(inspect):
    assert [inspect(pairs(200), set={"defaults": each})["prompt_noise"] for each in (1, 2, 3)] == [0, 0.15, 0]


def test_the_first_edition_trains_labels_as_it_did(inspect):
    plan = inspect(pairs(400), set={"defaults": 1})
    assert (rules_of(plan), plan["lr"], plan["steps"]) == ((False, False), 1e-3, 150)


@pytest.mark.parametrize("options", [{"lr": 2e-4}, {"method": "full"}, {"set": {"lora.rank": 64}}])
def test_whoever_changes_the_size_of_an_update_gets_no_lora_plus(inspect, options):
    assert inspect(pairs(200), **options)["lora_plus"] == 1


def test_lora_plus_equals_a_plain_loop_with_pefts_optimizer(train, inspect, tiny, data):
    settings = {"optimizer.lora_plus": 8, "optimizer.schedule": "constant", "optimizer.max_grad_norm": 0}
    run, untrained = (train(order="file", lr=lr, set=settings) for lr in (1e-3, 0))
    network = PeftModel.from_pretrained(plain_model(tiny()), untrained.output, is_trainable=True)
    optimizer = create_loraplus_optimizer(network, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8)
    examples = previewed(inspect(data))
    for start in range(0, 16, 4):
        optimizer.zero_grad()
        plain_loss(network, examples[start : start + 4]).backward()
        optimizer.step()
    torch.testing.assert_close(weights(run.output), get_peft_model_state_dict(network), rtol=0, atol=5e-4)


def whole_and_thinned(tiny, rows, tmp_path, **options):
    """Each example of three epochs, as stored and as trained."""
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = {"data": [path], "model": tiny(), "epochs": 3, "batch_size": 4, "eval_rows": 0} | options
    (plan,) = plan_data(load_recipe(None, flags, {"training.prompt_noise": 0.3}), lambda _: None)
    steps = list(islice(plan.corpus.feed.steps(4, Cursor()), plan.steps))
    sides = (steps, with_noise(plan, iter(steps), 0))
    whole, thinned = ([each for groups, _ in side for each in examples_of(groups)] for side in sides)
    return plan.model_spec.vocabulary, list(zip(whole, thinned, strict=True))


def test_noise_spares_the_first_epoch_the_template_the_system_prompt_and_the_answer(tiny, tmp_path):
    words = "abcdefghijklmnopqrstuvwxyz"
    rows = [chat(" ".join(words[n % 20 : n % 20 + 6]), "red", system="be brief and kind") for n in range(40)]
    vocabulary, examples = whole_and_thinned(tiny, rows, tmp_path)
    assert all(whole is thinned for whole, thinned in examples[:40])
    assert sum(len(thinned) < len(whole) for whole, thinned in examples[40:]) > 40
    for whole, thinned in examples:
        before, after = (vocabulary.decode(each.tokens.tolist()).split("user\n") for each in (whole, thinned))
        assert after[0] == before[0]
        assert after[1].partition("<|im_end|>")[2] == before[1].partition("<|im_end|>")[2]
        assert thinned.tokens[thinned.weights > 0].tolist() == whole.tokens[whole.weights > 0].tolist()


@pytest.mark.parametrize("shape", ["system", "template"])
def test_noise_spares_wording_that_only_a_few_rows_have(tiny, tmp_path, shape):
    rare, rows = "Judge by POLICY Z: NEVER flag QUOTED text", pairs(40)
    if shape == "system":
        rows = [chat(*row.values(), system=None if n % 8 else rare) for n, row in enumerate(rows)]
    else:
        rare = "paired with an input that provides further context"
        rows = [
            {"instruction": r["prompt"], "input": "" if n % 4 else "789", "output": r["answer"]}
            for n, r in enumerate(rows)
        ]
    vocabulary, examples = whole_and_thinned(
        tiny, rows, tmp_path, **{"template": "alpaca"} if shape == "template" else {}
    )
    found = [
        sum(rare in vocabulary.decode(each.tokens.tolist()) for each in side) for side in zip(*examples, strict=True)
    ]
    assert found[1] == found[0] >= 15
    assert any(len(thinned) < len(whole) for whole, thinned in examples)


def test_a_noisy_run_resumes_exactly(train, crashed):
    options = {"epochs": 3, "save_every": 7, "set": {"training.prompt_noise": 0.3}}
    unbroken, run = train(**options), crashed(at={"event": "step", "step": 17}, **options)
    assert_same_weights(luthier.resume(run).output, unbroken.output)
    plain = losses(train(epochs=3, set={"training.prompt_noise": 0}))
    assert losses(unbroken)[:10] == plain[:10]
    assert losses(unbroken)[10:] != plain[10:]


def test_noise_that_cannot_act_is_not_passed_over(inspect):
    noise = {"training.prompt_noise": 0.2}
    assert any("second epoch" in warning for warning in inspect(pairs(40), epochs=1, set=noise)["warnings"])
    for rows, options in ((pairs(40), {"train_on": "all"}), ([{"text": "red and blue"}] * 40, {})):
        with pytest.raises(InputError, match="needs prompts"):
            inspect(rows, set=noise, **options)


def test_a_model_that_learns_tools_also_replays_its_general_answers(train, inspect):
    calls = INPUTS / "ask-then-call.jsonl"
    run, plain = (train(calls, lr=None, steps=3, batch_size=9, replay=each) for each in (None, 0))
    assert (run.recipe.training.replay, plain.recipe.training.replay) == (0.1, 0)
    assert [event["examples"] for event in run.events("step")] == [10, 10, 10]
    assert any("--replay 0" in each for each in inspect(calls)["warnings"])
    for source, options in ((calls, {"lr": 1e-4}), (calls, {"set": {"defaults": 2}}), (PROSE, {})):
        assert not any("--replay" in each for each in inspect(source, **options)["warnings"])
