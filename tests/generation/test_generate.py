"""`luthier generate`."""

import json
from pathlib import Path

import pytest
from cli.test_chat import plain_reply
from helpers import chat, pairs, plain_model

import luthier
from luthier import InputError


def read(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def test_batched_answers_equal_plain_ones_and_can_be_trained_on(tiny, cli, train, trained):
    prompts, network = [row["prompt"] for row in pairs(5)], plain_model(tiny())
    Path("prompts.txt").write_text("\n\n".join(prompts))
    options = ("--out", "a.jsonl", "--max-new-tokens", 8, "--system", "Colour:", "--json")
    status, out, _ = cli("generate", tiny(), "prompts.txt", *options)
    assert (status, json.loads(out)["rows"]) == (0, 5)
    answers = [plain_reply(network, prompt, system="Colour:") for prompt in prompts]
    expected = [chat(*pair, system="Colour:")["messages"] for pair in zip(prompts, answers, strict=True)]
    assert [row["messages"] for row in read("a.jsonl")] == expected
    finished = [row | {"cut_off": False} for row in read("a.jsonl")]
    assert trained(finished) == [answer + "<|im_end|>" for answer in answers if answer]
    assert train(finished, steps=1).status == "done"


def test_earlier_answers_are_context_and_the_last_is_replaced(tiny, trained):
    luthier.generate(tiny(), [chat("the sky", "blue", "the sea", "green")], "a.jsonl", max_new_tokens=8)
    finished = [row | {"cut_off": False} for row in read("a.jsonl")]
    assert trained(finished) == [plain_reply(plain_model(tiny()), "the sky", "blue", "the sea") + "<|im_end|>"]


def test_a_resumed_file_equals_an_unbroken_one_even_when_sampling(tiny):
    def generate(out, **changes):
        options = {"batch_size": 3, "max_new_tokens": 6, "temperature": 1.0} | changes
        return luthier.generate(tiny(), pairs(8), out, **options)

    generate("whole.jsonl")
    whole = Path("whole.jsonl").read_bytes()
    Path("cut.jsonl").write_bytes(b"".join(whole.splitlines(keepends=True)[:5])[:-9])
    assert [generate("cut.jsonl")["resumed_at"] for _ in range(2)] == [4, 8]
    with pytest.raises(InputError, match="Pick a new file"):
        generate("cut.jsonl", seed=1)
    assert Path("cut.jsonl").read_bytes() == whole
    generate("other.jsonl", seed=1)
    assert read("other.jsonl")[0]["messages"] != read("whole.jsonl")[0]["messages"]


@pytest.mark.parametrize("content", ['{"prompt": "mine"}\n', json.dumps(chat("mine", "too"))])
def test_someone_elses_file_is_left_alone(tiny, content):
    Path("mine.jsonl").write_text(content)
    with pytest.raises(InputError, match="Pick a new file"):
        luthier.generate(tiny(), pairs(2), "mine.jsonl", max_new_tokens=2)
    assert Path("mine.jsonl").read_text() == content


def test_a_prompt_that_fills_the_context_does_not_cut_other_answers(tiny):
    base = tiny("gpt2", max_position_embeddings=40)
    luthier.generate(base, [{"prompt": "7" * 40}, {"prompt": "the sky"}], "a.jsonl", max_new_tokens=8)
    assert [row["messages"][1]["content"] for row in read("a.jsonl")] == ["", plain_reply(plain_model(base), "the sky")]
