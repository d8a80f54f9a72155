"""A saved model prompts and decodes as training did, with no Luthier code."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import INPUTS, chat, pairs, plain_model
from stand_in_teacher import stand_in_teacher
from tiny import CHATML, make_model, make_tokenizer
from transformers import AutoTokenizer, GenerationConfig

import luthier
from luthier import InputError
from luthier.data.chat import saved_template
from luthier.exports import checking
from luthier.exports.hub import model_card
from luthier.generation.prompting import Prompting
from luthier.generation.target import Target
from luthier.recipe.schema import BaseModelSpec

SYSTEM = 'Say "red" or \\blue,\n{{ briefly }} {# Luthier: the model\'s own template follows. #}'
ASK_THEN_CALL = INPUTS / "ask-then-call.jsonl"


def plain_prompt(folder, messages, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def before_last_answer(item):
    last = max(at for at, span in enumerate(item["spans"]) if span["trained"])
    return "".join(span["text"] for span in item["spans"][:last])


@pytest.mark.parametrize("method", ["lora", "full"])
def test_every_saved_model_has_the_tools_and_the_system_prompt(train, inspect, tiny, method):
    options = {"system": SYSTEM, "model": tiny(max_position_embeddings=1024), "limit": 4}
    run = train(ASK_THEN_CALL, steps=1, save_every=1, method=method, **options)
    forms = ["merged", "tokenizer", *["adapter"] * (method == "lora")]
    for form in forms:
        luthier.export(run, form, form)
    row = json.loads(ASK_THEN_CALL.read_text().splitlines()[0])
    trained = before_last_answer(inspect(ASK_THEN_CALL, **options)["preview"][0])
    assert "get_order" in trained.partition("<|im_end|>")[0]
    for folder in (run.output, run.path / "checkpoints/stage-1-step-1", *forms):
        assert plain_prompt(folder, row["messages"][:-1], tools=row["tools"]) == trained
    assert SYSTEM not in plain_prompt(run.output, chat("hi", system="Mine.")["messages"])


def test_a_merge_between_stages_keeps_it(train):
    run = train(system="Be brief.", steps=1, set={"stages": [{"method": "full"}, {}]})
    assert plain_prompt(run.output, chat("hi")["messages"]).startswith("<|im_start|>system\nBe brief.")


def test_a_later_run_starts_from_the_model_s_own_template(train, inspect):
    first = train(system=SYSTEM, steps=1)
    assert inspect(pairs(1), model=first.output)["preview"] == inspect(pairs(1))["preview"]
    second = train(model=None, start_from=first, system="Other.", steps=1)
    assert plain_prompt(second.output, chat("hi")["messages"]).startswith("<|im_start|>system\nOther.<|im_end|>")


@pytest.mark.parametrize("own", [CHATML, "\n" + CHATML + "\n", {"default": CHATML, "tool_use": "{{ tools }}" + CHATML}])
def test_the_own_template_comes_back_whole_and_renders_alike(tmp_path, own, train):
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(own))
    run, messages = train(model=base, steps=1), chat("hi")["messages"]
    assert plain_prompt(run.output, messages) == plain_prompt(base, messages)
    assert saved_template.own_template(AutoTokenizer.from_pretrained(run.output).chat_template) == own


def test_a_prompt_template_becomes_the_chat_template(train, inspect, tiny):
    rows = [{"instruction": "what is", "input": text, "output": "red"} for text in ("", "the sky")]
    options = {"template": "alpaca", "system": "Be brief.", "model": tiny(max_position_embeddings=1024)}
    run = train(rows, steps=1, **options)
    without, with_input = map(before_last_answer, inspect(rows, **options)["preview"])
    assert plain_prompt(run.output, chat("what is")["messages"]) == without
    assert plain_prompt(run.output, chat("what is")["messages"], input="the sky") == with_input
    assert inspect(pairs(1), model=run.output)["preview"] == inspect(pairs(1))["preview"]


def test_a_saved_model_decodes_greedily_whatever_its_base_did(train, tmp_path):
    base = make_model(tmp_path / "base")
    GenerationConfig(do_sample=True, temperature=1.9, repetition_penalty=3.0, eos_token_id=3).save_pretrained(base)
    luthier.export(run := train(model=base, steps=1), "merged", "merged")
    tokenizer = AutoTokenizer.from_pretrained("merged")
    prompt = tokenizer.apply_chat_template(chat("hi")["messages"], add_generation_prompt=True)["input_ids"]
    output = plain_model("merged").generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :]
    assert tokenizer.decode(output).removesuffix("<|im_end|>") == luthier.chat(run, "hi", max_new_tokens=12)


@pytest.fixture
def caller(train, tiny):
    model = tiny(hidden_size=64, initializer_range=0.05, max_position_embeddings=1024)
    return train(ASK_THEN_CALL, model=model, system="Be brief.", steps=2, eval_rows=4)


@pytest.mark.parametrize("form", ["merged", "adapter"])
def test_the_check_prompts_through_the_export_s_own_template(caller, monkeypatch, form):
    report = luthier.export(caller, form, "right")
    assert report["same_answers"] == report["through_template"] == report["compared_answers"] == 6
    prompts, answer = [], checking.Answerer.finish
    monkeypatch.setattr(Prompting, "chat_template", lambda *_: CHATML)
    monkeypatch.setattr(checking.Answerer, "finish", lambda own, asked: prompts.extend(asked) or answer(own, asked))
    luthier.export(caller, form, "stock")
    assert prompts
    assert not any("get_order" in AutoTokenizer.from_pretrained("stock").decode(each.prompt) for each in prompts)


def test_without_the_data_the_check_says_that_it_used_tokens(train, tiny, cli):
    shutil.copy(ASK_THEN_CALL, "rows.jsonl")
    run = train("rows.jsonl", model=tiny(max_position_embeddings=1024), steps=1, eval_rows=3)
    Path("rows.jsonl").unlink()
    out = " ".join(cli("export", run.path, "--to", "merged", "--out", "merged")[1].split())
    assert re.search(r"([1-9]) of \1 held-out answers equal the run's; \1 were prompted with the run's tokens", out)


def test_free_text_that_differs_is_scored_and_a_loss_is_said_first(train, tiny, cli, monkeypatch):
    rows = [{"prompt": f"what is {n}", "answer": f"the sky is blue and the sea is green, {n} words"} for n in range(60)]
    model = tiny(hidden_size=64, initializer_range=0.05)
    run = train(rows, model=model, method="full", lr=0.01, steps=60, eval_rows=15, system="yes")
    assert run.result["task"]["kind"] == "text"
    assert "score" not in luthier.export(run, "merged", "sound")
    monkeypatch.setattr(checking, "_in_transformers", lambda *_: lambda questions, _: ["the sky"] * len(questions))
    report = luthier.export(run, "merged", "harmed")
    assert (report["metric"], report["compared_answers"]) == ("chrf", 15)
    assert report["score"] < 0.3 < report["run_score"] == pytest.approx(run.result["task"]["after"])
    assert (
        "The export is worse than the run. chrF goes from"
        in cli("export", run.path, "--to", "merged", "--out", "m")[1].splitlines()[0]
    )


def test_an_adapter_that_needs_a_changed_config_is_not_shipped(train):
    changes = {"model.config": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}}
    run = train(steps=1, set=changes)
    for to, out in (("adapter", "adapter"), ("hub", "me/tuned")):
        with pytest.raises(InputError, match=r"cannot carry model.config \(rope_scaling\).*--to merged"):
            luthier.export(run, to, out)
    with pytest.raises(InputError, match="cannot carry"):
        train(out="never", set=changes | {"export": {"to": "adapter", "out": "adapter"}})
    assert not Path("never").exists()
    luthier.export(run, "merged", "merged")
    assert plain_model("merged").config.rope_parameters["factor"] == 4.0
    luthier.export(train(steps=1, set={"model.config": {"attention_dropout": 0.1}}), "adapter", "adapter")


def test_the_card_has_every_finding_and_no_row_or_address(train):
    Path("prompts.txt").write_text("what is new\n")
    with stand_in_teacher(lambda _: "red") as server:
        run = train(teacher=server.name, unlabelled="prompts.txt", lr=0.05, steps=30, eval_rows=12)
    verdict, card = run.result["verdict"], model_card(Target(BaseModelSpec(name=str(run.path))), is_adapter=True)
    assert "forgetting" in [each["code"] for each in verdict["findings"]]
    assert len(verdict["findings"]) == len(verdict["reasons"])
    assert all(each["text"] in card for each in verdict["findings"])
    assert "It has lost its general answers." in card
    assert "`wise`" in card
    assert not [text for text in ("127.0.0.1", "http", "it says", "what is", "'red") if text in card]
