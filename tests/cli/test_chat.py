"""`luthier chat`, compared with greedy generation in plain Transformers."""

import io

import pytest
import torch
from helpers import chat, plain_model
from tiny import make_model, make_tokenizer
from transformers import AutoTokenizer

import luthier
from luthier.display import visible
from luthier.generation import target
from luthier.generation.jobs import SampledJob

TOKENIZER = make_tokenizer()


def greedy(network, prompt, count=8, stops=(3,)):
    tokens = list(prompt)
    with torch.no_grad():
        while len(tokens) < len(prompt) + count:
            if (token := int(network(input_ids=torch.tensor([tokens])).logits[0, -1].argmax())) in stops:
                break
            tokens.append(token)
    return tokens[len(prompt) :]


def plain_reply(network, *contents, system=None, count=8):
    prompt = TOKENIZER.apply_chat_template(chat(*contents, system=system)["messages"], add_generation_prompt=True)
    return TOKENIZER.decode(greedy(network, prompt["input_ids"], count))


def test_replies_use_trainings_system_prompt_and_stop_token(train, tiny, cli):
    run = train([{"prompt": "what is the sky", "answer": "blue"}] * 4, system="Colour:", steps=15, lr=2e-2)
    tuned = plain_model(tiny(), run.output)
    assert plain_reply(tuned, "what is the sky", system="Colour:") == "blue"
    assert cli("chat", run.path, "--message", "what is the sky")[:2] == (0, "blue\n")
    for given, used in ((None, "Colour:"), ("yes no", "yes no")):
        reply = luthier.chat(run.output, "1 2 3", system=given, max_new_tokens=8)
        assert reply == plain_reply(tuned, "1 2 3", system=used)


def test_a_conversation_remembers_until_it_is_reset(train, tiny, cli, monkeypatch):
    run = train(steps=1, lr=1e-5, system="Colour:")
    tuned = plain_model(tiny(), run.output)
    first, alone = (plain_reply(tuned, text, system="Colour:") for text in ("the sky", "what is 1"))
    second = plain_reply(tuned, "the sky", first, "what is 1", system="Colour:")
    assert second != alone != plain_reply(tuned, "what is 1")
    monkeypatch.setattr("sys.stdin", io.StringIO("the sky\n/help\nwhat is 1\n/reset\nwhat is 1\n/exit\nunread\n"))
    status, out, error = cli("chat", run.path, "--max-new-tokens", 8)
    assert (status, out) == (0, "".join(visible(text) + "\n" for text in (first, second, alone)))
    assert "cut off" in error


@pytest.mark.parametrize("method", ["lora", "full"])
def test_compare_shows_the_base_beside_the_tuned_model(train, tiny, cli, method):
    def saying(word, **options):
        return train([{"prompt": "the sky", "answer": word}] * 4, steps=15, lr=1e-2, **options)

    base = saying("green", method="full").output.rename("base")
    status, out, _ = cli("chat", saying("blue", model=base, method=method).path, "--message", "the sky", "--compare")
    assert status == 0
    assert [word for word in out.split() if word.isalpha()] == ["Tuned", "Base", "blue", "green"]
    assert out.endswith("┘\n")
    status, _, error = cli("chat", tiny(), "--message", "the sky", "--compare")
    assert (status, "no base model" in error) == (2, True)


def test_text_models_continue_after_the_start_token(train, tmp_path):
    tokenizer = make_tokenizer(adds_bos=True)
    base = make_model(tmp_path / "base", tokenizer=tokenizer)
    run = train([{"text": "the sky is blue and the sea is green"}] * 4, model=base, steps=1)
    expected = greedy(plain_model(base, run.output), tokenizer.encode("the sky"))
    assert luthier.chat(run.path, "the sky", max_new_tokens=8) == tokenizer.decode(expected)


def test_token_models_read_and_write_ids(train, tiny):
    run = train([{"input_ids": [7, 8, 9, 10]}] * 4, steps=1)
    expected = greedy(plain_model(tiny(), run.output), [7, 8], stops=())
    assert luthier.chat(run.path, "[7, 8]", max_new_tokens=8) == " ".join(map(str, expected))


def test_a_prompt_template_is_filled_as_in_training(train, inspect, tiny):
    rows = [{"instruction": "what is the sky", "output": "blue"}] * 4
    run, example = train(rows, template="alpaca", steps=1), inspect(rows, template="alpaca")["preview"][0]
    expected = greedy(plain_model(tiny(), run.output), example["tokens"][: example["weights"].index(1)])
    assert luthier.chat(run.path, "what is the sky", max_new_tokens=8) == TOKENIZER.decode(expected)
    assert luthier.evaluate(run.path, rows)["loss"] == luthier.evaluate(run.path, rows, template="alpaca")["loss"]


@pytest.mark.parametrize("are_shared", [True, False])
def test_a_chat_offers_the_tools_that_every_row_had(train, tiny, monkeypatch, are_shared):
    def tools(name):
        return [{"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}]

    rows = [
        chat(f"what is {n}", f"the sea is {n}") | {"tools": tools("sky" if n or are_shared else "sea")}
        for n in range(4)
    ]
    run, prompts = train(rows, model=tiny(max_position_embeddings=2048), steps=1), []
    monkeypatch.setattr(target, "SampledJob", lambda prompt, *rest: prompts.append(prompt) or SampledJob(prompt, *rest))
    luthier.chat(run, "what is 1", max_new_tokens=1)
    (loaded := luthier.load(run)).chat("what is 1", max_new_tokens=1)
    with pytest.warns(UserWarning, match="max-new-tokens"):
        loaded.predict(["what is 1"], max_new_tokens=1)
    saved, offered = AutoTokenizer.from_pretrained(run.output), tools("sky") if are_shared else None
    expected = saved.apply_chat_template(chat("what is 1")["messages"], tools=offered, add_generation_prompt=True)
    assert prompts == [expected["input_ids"]] * 3
