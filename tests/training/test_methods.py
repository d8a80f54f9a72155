"""Quantization, adapter options, optimizers, new tokens and stages."""

import json
import math
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, losses, pairs, plain_loss, plain_model, weights
from peft import AutoPeftModelForCausalLM
from steps import assert_matches, awkward_examples, load, previewed
from tiny import CHATML, make_model, make_tokenizer
from transformers import BitsAndBytesConfig, get_scheduler

import luthier
from luthier import InputError
from luthier.recipe.schema import BaseModelSpec
from luthier.weights.model_spec import read_model_spec

HELD_OUT = {"eval_data": pairs(46)[40:], "eval_rows": None}


def four_bit(kind="nf4", double=True):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double)
    return {"quantization_config": config, "device_map": "cpu"}


def loss_in_plain_peft(inspect, network, **options):
    for module in network.modules():
        module.support_avx512bf16_for_cpu = False
    return plain_loss(network, previewed(inspect(HELD_OUT["eval_data"], **options))).item()


@pytest.mark.parametrize(
    "settings",
    [
        {"lora.dora": True},
        {"lora.rslora": True, "lora.target_modules": ["q_proj", "up_proj"]},
        {"lora.bias": "all"},
        {"lora.target_modules": ["lm_head", "v_proj"]},
        {"lora.modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
        {"lora.train_tokens": [0, 7, 81]},
        {"lora.options": {"layers_to_transform": [1]}},
        {"runtime.activation_checkpointing": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("tied", [False, True])
def test_adapter_options_are_exact_have_an_effect_and_load_in_peft(train, inspect, tiny, settings, tied):
    base = tiny("qwen2", tie_word_embeddings=tied)
    model, reference, notices = load(base, **settings)
    is_left_to_torch = "lora.dora" in settings or "lora.modules_to_save" in settings
    assert ["CPU kernels are off" in each for each in notices] == [True] * is_left_to_torch
    assert_matches(model, reference, awkward_examples())
    run, default = (train(model=base, lr=1e-2, set={"eval.samples": 0} | each, **HELD_OUT) for each in (settings, {}))
    assert (losses(run) != losses(default)) == ("runtime.activation_checkpointing" not in settings)
    measured = loss_in_plain_peft(inspect, plain_model(base, run.output), model=base)
    assert run.result["after"]["loss"] == pytest.approx(measured, rel=1e-4)


@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("fp4", False)])
def test_qlora_equals_plain_bitsandbytes_even_between_evaluations(train, inspect, tiny, kind, double):
    settings = {"quantization": {"type": kind, "double": double}}
    run = train(method="qlora", lr=1e-2, eval_every=1, set=settings | {"eval.keep_best": False}, **HELD_OUT)
    assert losses(run) == pytest.approx(
        losses(train(method="qlora", lr=1e-2, set=settings | {"runtime.fast_path": False})), rel=1e-3
    )
    assert not run.events("notice")
    measured = loss_in_plain_peft(inspect, plain_model(tiny(), run.output, **four_bit(kind, double)))
    assert run.result["after"]["loss"] == pytest.approx(measured, rel=1e-3)


def test_8_bit_and_already_quantized_bases(train, tiny):
    exact, eight = losses(train(lr=1e-2)), losses(train(method="qlora", lr=1e-2, set={"quantization.bits": 8}))
    assert exact != eight == pytest.approx(exact, rel=0.03)
    plain_model(tiny(), **four_bit()).save_pretrained("stored")
    make_tokenizer().save_pretrained("stored")
    assert losses(train(model="stored")) == pytest.approx(losses(train(method="qlora")), rel=1e-4)
    with pytest.raises(InputError, match="quantized already"):
        train(model="stored", method="full")


def test_loftq_lowers_the_quantization_error(train, tiny):
    def error(loftq):
        run = train(method="qlora", steps=1, lr=0, set={"lora.loftq": loftq})
        tokens, network = torch.arange(50)[None], plain_model(tiny(), run.output, **four_bit()).train()
        return (network(tokens).logits - plain_model(tiny())(tokens).logits).norm().item()

    assert error(True) < 0.6 * error(False)


@pytest.mark.parametrize(
    "settings",
    [
        *({"optimizer.name": name} for name in ("adamw_8bit", "paged_adamw_8bit", "adafactor", "galore")),
        {"optimizer.max_grad_norm": 0},
        {"training.neftune_alpha": 5},
    ],
    ids=str,
)
def test_training_options_change_the_run_and_still_learn(train, settings):
    changed, default = (losses(train(method="full", steps=12, lr=1e-2, set=each)) for each in (settings, {}))
    assert changed != default
    assert changed[-1] < 0.8 * changed[0]


@pytest.mark.parametrize(
    ("name", "options"), [("polynomial", {"power": 2}), ("cosine_with_min_lr", {"min_lr_rate": 0.1})]
)
def test_schedules_are_those_of_transformers(train, name, options):
    run = train(steps=8, lr=0.01, set={"optimizer": {"schedule": name, "schedule_options": options, "warmup": 0.25}})
    factor = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], lr=0.01), 2, 8, options).lr_lambdas[0]
    assert [event["lr"] for event in run.events("step")] == pytest.approx([0.01 * factor(step) for step in range(8)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.name": "galore"}, "Use --method full"),
        ({"optimizer.name": "galore_8bit", "method": "full"}, "Use optimizer.name=galore"),
        ({"optimizer.name": "adamw_8bit", "runtime.shard": True, "runtime.devices": 2}, "Use optimizer.name=adamw"),
        ({"lora.loftq": True}, "Use --method qlora"),
        ({"runtime.device_map": "auto", "runtime.max_memory": {0: "20GiB"}}, "names a GPU"),
        ({"lora.target_modules": ["q_proj", "k_prj"]}, "Did you mean k_proj"),
        ({"lora.options": {"r": 4}}, "Set lora.rank"),
        ({"model.config": {"hiden_act": "gelu"}}, "Did you mean hidden_act"),
        ({"stages": [{"model": "x"}]}, "Move it to the top"),
        ({"teacher.alpha": 0.1}, "name a teacher"),
    ],
)
def test_what_cannot_work_is_refused_with_an_alternative(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(set=settings)


def test_config_overrides_apply_before_loading(train, inspect, tiny):
    run = train(set={"model.config": {"rope_scaling": {"type": "linear", "factor": 4.0}}}, **HELD_OUT)
    scaled = plain_model(tiny(), rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4})
    assert run.result["before"]["loss"] == pytest.approx(loss_in_plain_peft(inspect, scaled), rel=1e-5)
    assert run.result["before"]["loss"] != pytest.approx(loss_in_plain_peft(inspect, plain_model(tiny())), rel=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_added_codes_learn_a_continuation(train, inspect, tiny, tied):
    def codes(start, count):
        return 320 + (start + 3 * torch.arange(count)) % 16

    torch.save([{"input_ids": codes(n, 2 + n // 16), "labels": codes(n, 8 + n // 16)[-6:]} for n in range(64)], "a.pt")
    base = tiny(tie_word_embeddings=tied)
    run = train(
        "a.pt",
        model=base,
        steps=50,
        batch_size=8,
        lr=2e-2,
        eval_data="a.pt",
        eval_rows=8,
        set={"model.vocab_size": 336},
    )
    assert run.result["after"]["loss"] < 0.5 * math.log(16)
    assert max(len(each) for each in weights(run.output).values()) < 100, "only the new rows are stored"
    examples = previewed(inspect("a.pt", model=run.path, limit=8))
    measured = plain_loss(AutoPeftModelForCausalLM.from_pretrained(run.output), examples).item()
    assert measured == pytest.approx(run.result["after"]["loss"], rel=1e-3)


def test_spare_rows_are_kept_and_frozen_untrained_ones_are_reported(train, tiny):
    base, rows = tiny(vocab_size=400), [{"input_ids": [1, 390, 5]}]
    assert "untrained and are frozen" in train(rows, model=base).events("notice")[0]["text"]
    run = train(rows, model=base, method="full", set={"model.add_tokens": ["<new>"]})
    assert json.loads((run.output / "config.json").read_text())["vocab_size"] == 400


STAGES = {
    "continued": [{}, {"optimizer": {"lr": 5e-3}}],
    "stacked": [{"lora": {"rslora": True}}, {"lora": {"rank": 4, "target_modules": ["q_proj", "lm_head"]}}],
    "merged, then full": [{"lora": {"dora": True}}, {"method": "full"}],
    "full, then adapter": [{"method": "full"}, {}],
}


@pytest.mark.parametrize("case", STAGES)
def test_stages_chain_resume_and_load_without_luthier(train, crashed, inspect, case):
    options = {"lr": 1e-2, "save_every": 2, "set": {"stages": STAGES[case], "eval.samples": 0}, **HELD_OUT}
    run = train(**options)
    curve = [event["loss"] for event in run.events("eval")]
    assert curve[1] == pytest.approx(curve[2], rel=1e-4), "the second stage starts where the first ended"
    assert (run.result["steps"], curve[3] < curve[2] < curve[0]) == (8, True)
    for at in ({"event": "plan", "stage": 2}, {"event": "step", "stage": 2, "step": 3}):
        assert_same_weights(luthier.resume(crashed(at=at, **options)).output, run.output)
    alone = run.output.rename("alone")
    run.path.rename("gone")
    network = AutoPeftModelForCausalLM.from_pretrained(alone) if "full" not in case else plain_model(alone)
    assert loss_in_plain_peft(inspect, network) == pytest.approx(curve[3], rel=1e-4)


def test_starting_from_a_run_a_checkpoint_or_a_hub_adapter(train, hub):
    first = train(lr=1e-2, save_every=4, **HELD_OUT)
    hub.repositories["team/adapter"] = {path.name: path.read_bytes() for path in first.output.iterdir()}
    for start in (first.path, first.path / "checkpoints/stage-1-step-4", "team/adapter"):
        second = train(model=None, start_from=start, steps=1, **HELD_OUT)
        assert second.result["before"]["loss"] == pytest.approx(first.result["after"]["loss"], rel=1e-5)


def test_a_separate_tokenizer_and_attention_are_used(inspect, train, tiny):
    make_tokenizer("!" + CHATML).save_pretrained("other")
    assert inspect(pairs(2), set={"model.tokenizer": "other"})["preview"][0]["text"].startswith("!")
    model, _, _ = load(tiny(), **{"model.attention": "eager", "runtime.fast_path": False})
    assert model.transformer.config._attn_implementation == "eager"
    with pytest.raises(InputError, match="cannot be built"):
        train(set={"model.attention": "imaginary"})


def test_remote_code_is_not_run_unasked(inspect, tmp_path):
    folder = Path(make_model(tmp_path / "custom"))
    custom = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}}
    (folder / "config.json").write_text(json.dumps(custom))
    (folder / "code.py").write_text("open('ran', 'w').close()")
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        inspect(pairs(2), model=folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize("rope", [{"factor": 2.0}, {"type": "Linear", "factor": 2}, {"type": "linear", "factor": "2"}])
def test_rope_scaling_that_would_be_ignored_is_refused(inspect, data, rope):
    with pytest.raises(InputError, match=r"model\.config\.rope_scaling: its (type|factor) is"):
        inspect(data, set={"model.config": {"rope_scaling": rope}})


def test_a_models_own_rope_scaling_can_be_given_another_factor(tmp_path):
    folder = make_model(tmp_path / "m", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    (rope,) = read_model_spec(BaseModelSpec(name=folder, config={"rope_scaling": {"factor": 4.0}})).ropes
    assert (rope["rope_type"], rope["factor"]) == ("linear", 4.0)
