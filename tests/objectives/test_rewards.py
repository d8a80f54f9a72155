"""What rewards are given, and what the built-in ones make of it."""

import json
from pathlib import Path

import pytest
import torch
from helpers import chat, plain_model
from transformers import AutoTokenizer

from luthier import InputError
from luthier.generation.rollouts import Answer
from luthier.objectives.base.rewards import RewardFunction
from luthier.recipe.schema import Rewards
from luthier.sequences.rows import Asked

OPENING = "<|im_start|>user\nsky<|im_end|>\n<|im_start|>assistant\n"


def reward(name, text, expected=None, tokens=1):
    function = RewardFunction(Rewards(use=[name]), 10)
    return function.score(Asked("row 1", "sky", expected, {}), [Answer(text, [5] * tokens, True)])[0].reward


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (("exact", " blue\n", "blue"), 1),
        (("EXACT", "blue sky", "blue"), 0),
        (("exact", "blue"), None),
        (("number", "3 and 4 make $1,200.", "so #### 1200.0"), 1),
        (("number", "1200 or 7", "1200"), 0),
        (("number", "7", "none"), None),
        (("number", r"\frac{2}{3}", r"\frac{1}{3}"), 0),
        (("json", '{"a": 1}'), 1),
        (("json", "{a: 1}", "{}"), 0),
        (("json", '{"a": 1, "b": 3}', '{"b": 2, "a": 1}'), 0.525),
        (("json", "{}", '{"a": 1}'), 0.05),
        (("json", '{"a": null, "b": null}', '{"a": 1, "b": null}'), 0.05),
        ((r"regex:^<t>.*</t>\d$", "<t>a\nb</t>4"), 1),
        (("regex:A:B", "a:b"), 0),
        (("length", "", None, 4), 0.6),
        (("length:6", "", None, 4), 1),
        (("length:6", "", None, 9), 0.25),
    ],
)
def test_built_in_rewards(arguments, wanted):
    assert reward(*arguments) == wanted


def test_a_local_judge_gives_its_mean_grade(tiny):
    function, tokenizer = RewardFunction(Rewards(use=f"judge:{tiny()}"), 10), AutoTokenizer.from_pretrained(tiny())
    row = Asked("row 1", "sky", None, {})
    (grader,), (rewarded,) = function.graders.values(), function.score(row, [Answer("blue", [5], True)])
    turns = [{"role": "user", "content": grader._question(row, "blue")}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    chances = plain_model(tiny())(prompt).logits[0, -1, tokenizer.convert_tokens_to_ids(list("12345"))].softmax(-1)
    assert rewarded.reward == pytest.approx((chances @ torch.tensor([0, 0.25, 0.5, 0.75, 1])).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "sky"}, None),
        ({"text": "sky"}, None),
        ({"Question": "sky", "Answer": 4}, "4"),
        ({"prompt": "sky", "hint": "It is the colour of the sea, as everybody knows.", "digits": [1]}, None),
        ({"prompt": chat("sky")["messages"], "solution": "blue"}, "blue"),
        ({"prompt": chat("sky")["messages"]}, None),
        (chat("sky"), None),
        (chat("sky", "blue"), "blue"),
    ],
    ids=str,
)
def test_every_layout_gives_the_prompt_alone(inspect, row, expected):
    (shown,) = inspect([row], objective="grpo", reward="length")["preview"]
    assert (shown["text"], shown["trained"], shown["expected"]) == (OPENING, "", expected)


def test_a_begun_answer_is_not_taken_for_the_expected_one(inspect):
    with pytest.raises(InputError, match="begun answer"):
        inspect([{"prompt": chat("sky", "<think>")["messages"], "answer": "3"}], objective="grpo")


def test_a_text_file_has_a_prompt_a_line_and_a_template_is_filled(inspect):
    Path("prompts.txt").write_text("sky\n\nsea\n")
    assert len(inspect("prompts.txt", objective="grpo", reward="length")["preview"]) == 2
    rows = [{"instruction": "sky", "output": "blue"}, {"instruction": "sea", "output": ""}]
    plan = inspect(rows, objective="grpo", reward="exact", template="alpaca")
    assert [(each["text"][-10:], each["expected"]) for each in plan["preview"]] == [
        ("Response:\n", x) for x in ("blue", None)
    ]
    assert "no expected answer" in str(plan["warnings"])


@pytest.mark.parametrize(("answer", "name"), [("12", "number"), ('{"a": 1}', "json"), ("Gate 1", "exact")])
def test_without_a_reward_one_is_chosen_by_the_answers(inspect, answer, name):
    assert inspect([{"prompt": "sky", "answer": answer}], objective="grpo")["rewards"] == name


@pytest.mark.parametrize("as_turns", [False, True])
def test_a_function_gets_what_trl_gives_it(train, as_turns):
    Path("helper.py").write_text("SCALE = 2")
    Path("mine.py").write_text(
        "import json, signal\nfrom helper import SCALE\n"
        "async def seen(prompts, completions, completion_ids, trainer_state, **columns):\n"
        "    signal.signal(signal.SIGALRM, signal.SIG_IGN)\n"
        "    print('noise')\n"
        "    json.dump([prompts, completions, columns['digits'], columns['late']], open('seen.json', 'w'))\n"
        "    return [SCALE * len(each) for each in completion_ids]\n"
    )
    prompt = chat("sky")["messages"] if as_turns else "sky"
    rows = [{"prompt": prompt, "digits": [1, 2]}, {"prompt": prompt, "digits": [], "late": 1}]
    options = {"samples": 2, "max_new_tokens": 3, "batch_size": 1, "steps": 1, "order": "file"}
    train(rows, objective="grpo", reward="mine.py:seen", **options)
    prompts, completions, *columns = json.loads(Path("seen.json").read_text())
    assert (prompts, columns) == ([prompt] * 2, [[[1, 2]] * 2, [None] * 2])
    assert [each[0]["role"] if as_turns else type(each) for each in completions] == [
        "assistant" if as_turns else str
    ] * 2
