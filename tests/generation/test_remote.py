"""Teachers and judges behind an address, whose servers differ in what they take and give."""

from pathlib import Path

import pytest
from stand_in_teacher import stand_in_teacher

from luthier import InputError
from luthier.generation.remote import Server
from luthier.recipe.addresses import remote_model

QUESTION = {"messages": [{"role": "user", "content": "hi"}]}
REFUSALS = {
    "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
    "max_tokens": "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
    "max_completion_tokens": "Extra inputs are not permitted: max_completion_tokens",
}


@pytest.mark.parametrize(
    ("refused", "sent"),
    [
        ([], {"temperature": 0, "max_tokens": 9}),
        (["temperature"], {"max_tokens": 9}),
        (["max_tokens", "temperature"], {"max_completion_tokens": 9}),
        (["max_tokens", "max_completion_tokens"], {"temperature": 0}),
    ],
)
def test_a_refused_field_is_dropped_or_renamed_once(refused, sent):
    with stand_in_teacher(lambda _: "red", {field: REFUSALS[field] for field in refused}) as stand_in:
        server = Server(remote_model(stand_in.name), "KEY", "the teacher")
        assert [server.ask(QUESTION, 9).text for _ in range(3)] == ["red"] * 3
    assert len(stand_in.bodies) == 3 + len(refused)
    assert stand_in.bodies[-1] == {"model": "wise", **QUESTION, **sent}


def test_a_prompt_that_is_too_long_does_not_lift_the_limit():
    refusals = {"max_tokens": "The prompt and max_tokens exceed the model's context."}
    with stand_in_teacher(lambda _: "red", refusals) as stand_in:
        assert "exceed" in Server(remote_model(stand_in.name), "KEY", "the teacher").ask(QUESTION, 9).problem
    assert len(stand_in.bodies) == 1


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ({"message": {"content": None, "reasoning": "Hm"}, "finish_reason": "length"}, "reasoning used up the token"),
        ({"message": {"content": "<think>Hm, so"}, "finish_reason": "length"}, r"sampling\.max_new_tokens=4000"),
        ({"message": {"content": None, "refusal": "I can't."}, "finish_reason": "stop"}, "refused: .I can't"),
        ({"message": {"content": ""}, "finish_reason": "stop"}, "answer is empty"),
    ],
)
def test_empty_answers_stop_the_teacher_early_and_are_not_cached(train, choice, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))
    Path("prompts.txt").write_text("".join(f"the sky {n}\n" for n in range(200)))
    replies = [choice]
    with stand_in_teacher(lambda _: replies[-1]) as stand_in:
        with pytest.raises(InputError, match=cause):
            train(teacher=stand_in.name, unlabelled="prompts.txt")
        assert len(stand_in.bodies) <= 16
        assert not list(tmp_path.glob("cache/answers/*/*"))
        replies.append("red")
        run = train(teacher=stand_in.name, unlabelled="prompts.txt", steps=1)
    assert "answered 200 of the 200" in " ".join(run.events("plan")[0]["warnings"])
