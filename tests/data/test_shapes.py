"""What is trained for each shape of row."""

import json
import re
from pathlib import Path

import pytest
import torch
from helpers import chat, shared, write_jsonl

from luthier import InputError
from luthier.recipe.schema import DEFAULT_MODEL

END = "<|im_end|>"
ASK, SAY = chat("sky?", "blue")["messages"]
SAME_AS_A_PLAIN_CHAT = [
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "sky"}, {"type": "text", "text": "?"}]}, SAY]},
    {"id": 1, "conversations": [{"from": "human", "value": "sky?"}, {"from": "GPT", "value": "blue"}]},
    {"contents": [{"role": "user", "parts": [{"text": "sky?"}]}, {"role": "model", "parts": [{"text": "blue"}]}]},
    {"conversation": [{"human": "sky?", "assistant": "blue"}]},
    {"messages": json.dumps([ASK, SAY])},
    {"messages": [ASK], "response": "blue"},
    {"prompt": [ASK], "completion": [SAY]},
    {"instruction": "sky?", "input": "", "output": "blue"},
    {"instruction": "sky?", "prompt": "### Instruction:\nsky?", "output": "blue", "text": "all of it"},
    {"instruction": "sky?", "instances": [{"input": "", "output": "blue"}]},
    {"Question": "sky?", "ANSWER": "blue"},
    {"Q": "sky?", "A": "blue"},
    {"input": "sky?", "target": "blue"},
    {"src": "sky?", "tgt": "blue"},
    {"text": "sky?", "label": "blue"},
    {"text": "sky?", "label": 3, "label_text": "blue"},
    {"question": "sky?", "answers": {"text": ["blue"], "answer_start": [0]}},
    {"Question": "sky?", "Best Answer": "blue", "Best Incorrect Answer": "red", "Category": "x"},
    {"prompt": "sky?", "chosen": "blue", "rejected": "red"},
    {"instruction": "sky?", "output": "grey", "chosen": "blue", "rejected": "red"},
    {"prompt": "sky?", "chosen": [ASK, SAY], "rejected": chat("sky?", "red")["messages"]},
    {"conversations": [{"from": "human", "value": "sky?"}], "chosen": {"from": "gpt", "value": "blue"}},
    {"chosen": "\n\nHuman: sky?\n\nAssistant: blue", "rejected": "\n\nHuman: sky?\n\nAssistant: red"},
    {"input": {"messages": [ASK]}, "preferred_output": [SAY], "non_preferred_output": []},
    {"prompt": "sky?", "completion": "blue", "label": True},
    {"variables": ["sky?"], "output": "blue"},
]


@pytest.mark.parametrize("row", SAME_AS_A_PLAIN_CHAT, ids=lambda row: "-".join(row))
def test_shapes_that_mean_one_exchange(inspect, row):
    (item,) = inspect([row])["preview"]
    assert item["text"] == f"<|im_start|>user\nsky?{END}\n<|im_start|>assistant\nblue{END}\n"
    assert item["trained"] == f"blue{END}"


def test_alpaca_with_system_history_and_input(inspect):
    row = {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}
    assert inspect([row])["preview"] == inspect([chat("a", "b", "c\n\nd", "e", system="s")])["preview"]


def test_function_turns_agree_across_formats(inspect):
    call, tool = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "parameters": {}}
    openai = [
        ASK,
        {"role": "assistant", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": '{"y": 2}'},
        SAY,
    ]
    sharegpt = [("human", "sky?"), ("function_call", json.dumps(call)), ("observation", '{"y": 2}'), ("gpt", "blue")]
    gemini = [
        ("user", {"text": "sky?"}),
        ("model", {"functionCall": {"name": "f", "args": {"x": 1}}}),
        ("user", {"functionResponse": {"name": "f", "response": {"y": 2}}}),
        ("model", {"text": "blue"}),
    ]
    rows = [
        {"messages": openai, "tools": [{"type": "function", "function": tool}]},
        {"conversations": [{"from": who, "value": text} for who, text in sharegpt], "tools": json.dumps([tool])},
        {
            "contents": [{"role": who, "parts": [part]} for who, part in gemini],
            "tools": [{"functionDeclarations": [tool]}],
        },
    ]
    first, *others = (inspect([row])["preview"] for row in rows)
    assert others == [first, first]


@pytest.mark.parametrize(
    "bad",
    [
        {"prompt": "sky?", "completion": "red", "label": False},
        {"prompt": "sky?", "completion": "red", "label": "0"},
        {"prompt": "sky?", "completion": "red", "weight": 0},
        {"prompt": "sky?", "completion": "red", "rejected": True},
    ],
)
@pytest.mark.parametrize("train_on", ["answers", "all"])
def test_rows_marked_bad_are_never_trained(inspect, bad, train_on):
    plan = inspect([{"prompt": "sky?", "completion": "blue"}, bad], train_on=train_on)
    assert (plan["examples"], sum(plan["dropped"].values())) == (1, 1)
    assert "blue" in plan["preview"][0]["trained"]


def test_a_false_label_is_an_answer_in_classification(trained):
    assert trained([{"text": "a", "label": False}, {"text": "b", "label": 0}]) == [f"false{END}", f"0{END}"]


def test_turn_weights(inspect):
    row = chat("a", "b", "c", "d", "e", "f")
    row["messages"][1]["weight"], row["messages"][3]["weight"] = 0, 0.5
    (item,) = inspect([row])["preview"]
    assert (item["trained"], [weight for weight in item["weights"] if weight]) == (f"d{END}f{END}", [0.5, 0.5, 1, 1])


def test_preferences_say_what_is_trained(inspect):
    plan = inspect([{"chosen": chat("a", "b", "c", "d")["messages"], "rejected": []}])
    assert (plan["format"], plan["preview"][0]["trained"]) == ("preference", f"d{END}")
    assert "chosen answer" in plan["warnings"][0]


def test_numbers_are_trained_as_they_were_typed(trained):
    Path("a.jsonl").write_text('{"prompt": "a", "completion": 4}\n{"prompt": "b", "completion": 4.50}\n')
    assert trained("a.jsonl") == [f"4{END}", f"4.50{END}"]


def test_empty_rows_are_counted(inspect):
    plan = inspect([{"q": "a", "a": "b"}, {"q": "a", "a": " "}, {"q": "a", "a": None}, {"q": "", "a": "b"}])
    assert (plan["rows"], plan["examples"], plan["dropped"]) == (4, 1, {"no answer": 2, "no prompt": 1})


def test_system_option_fills_in_and_says_when_it_does_not(inspect):
    plan = inspect([chat("a", "b"), chat("a", "b", system="own")], system="mine")
    assert [item["text"].split(END)[0] for item in plan["preview"]] == [
        "<|im_start|>system\nmine",
        "<|im_start|>system\nown",
    ]
    assert "in place of --system" in plan["warnings"][0]


@pytest.mark.parametrize(
    "row",
    [
        {"english": "a", "french": "b"},
        {"question": "a", "answer": "b", "solution": "c"},
        {"question": "a", "query": "b", "answer": "c"},
        {"question": "a", "choices": ["x", "y"], "answer": 1},
        {"text": "a", "team": "b"},
    ],
)
def test_ambiguous_columns_are_asked_for(inspect, row):
    with pytest.raises(InputError, match=r"--prompt \S+ --answer \w+") as refusal:
        inspect([row])
    prompt, answer = re.search(r"--prompt (\S+) --answer (\w+)", str(refusal.value)).groups()
    assert inspect([row], prompt=prompt, answer=answer)["preview"][0]["trained"] == f"{row[answer]}{END}"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}, SAY]}, "messages[0] has the unknown speaker 'narrator'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}, SAY]},
            "content[0] is not text but image_url",
        ),
        ({"messages": [ASK, {"role": "assistant", "txt": "x"}]}, "messages[1] has no content"),
        ({"messages": [ASK, {**SAY, "weight": -1}]}, "messages[1].weight"),
        ({"messages": "hello"}, "should be a list of turns"),
        ({"message": [ASK, SAY]}, "has no field messages"),
        (chat("\ud83d", "b"), "not valid UTF-8"),
    ],
)
def test_a_bad_row_stops_the_run_or_is_counted(inspect, row, message):
    path = write_jsonl("rows.jsonl", [chat("a", "b"), row, chat("c", "d")])
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{re.escape(message)}"):
        inspect(path)
    plan = inspect(path, bad_rows="skip")
    assert (plan["examples"], plan["dropped"]) == (2, {"bad row": 1})


def test_overlong_rows_are_cut_dropped_or_refused(inspect):
    rows = [chat("a", "b"), chat("a", "b" * 50), chat("a" * 50, "b")]
    cut, dropped = inspect(rows, max_length=30), inspect(rows, max_length=30, overlong="drop")
    assert (cut["examples"], cut["truncated"], cut["preview"][2]["trained"]) == (3, 2, f"b{END}")
    assert END not in cut["preview"][1]["trained"], "a cut answer must not teach the model to stop there"
    assert (dropped["examples"], dropped["truncated"]) == (1, 0)
    with pytest.raises(InputError, match=r"line 2: has \d+ tokens.*\nRaise --max-length"):
        inspect(rows, max_length=30, overlong="error")


def test_a_missing_text_column_names_the_flag_that_gave_it(inspect):
    with pytest.raises(InputError, match="no column 'story' for --answer"):
        inspect([{"body": "the sky"}], format="text", answer="story")


def test_a_token_across_the_boundary_is_trained(inspect):
    Path("t.json").write_text(json.dumps({"prompt_input": "{instruction}{input}", "prompt_no_input": "{instruction} "}))
    (item,) = inspect([{"instruction": "Colour:", "output": "red"}], template="t.json")["preview"]
    assert (item["text"], item["trained"], sum(item["weights"])) == (f"Colour: red{END}", f" red{END}", 2)


def test_template_variables_choose_the_prompt(inspect):
    template = {"variables": ["x", "y"], "default": "both", "both": "{x}+{y}=", "prompt_with_x": "{{{x}}}="}
    Path("t.json").write_text(json.dumps(template))
    rows = [
        {"variables": ["{y}", "b"], "output": "c"},
        {"variables": {"x": "a"}, "output": "c"},
        {"x": 1, "y": 2, "output": 3},
    ]
    texts = [item["text"] for item in inspect(rows, template="t.json")["preview"]]
    assert texts == [f"{{y}}+b=c{END}", f"{{a}}=c{END}", f"1+2=3{END}"]


@pytest.mark.parametrize(("name", "prompt"), [("t.py", "{instruction}"), ("t.json", "{instruction.__class__}")])
def test_templates_are_data(inspect, name, prompt):
    Path(name).write_text(json.dumps({"prompt_input": prompt, "prompt_no_input": prompt}))
    with pytest.raises(InputError, match=f"{name}: (Python templates|.*not one of the variables)"):
        inspect([{"instruction": "a", "output": "b"}], template=name)


def test_pasted_pairs(inspect):
    expected = inspect([chat("a\n\nb", "c"), chat("d", "e\nf")])["preview"]
    Path("a.txt").write_text("a\n-\nb\n/\nc\n####\nd\n/\ne\nf\n")
    Path("b.txt").write_text("a+b=c\n\nd=e\nf")
    own = ["data.separators.examples=\\n\\n", "data.separators.answer==", "data.separators.variables=+"]
    assert inspect("a.txt")["preview"] == inspect("b.txt", set=own)["preview"] == expected


def test_prompt_turns_are_masked(trained):
    assert trained([{"text": "a\n\nb\n\nc\n\nd", "prompt_turns": 2}]) == [f"c\n\nd{END}"]
    assert trained([{"text": "a|b|c", "prompt_turns": 1}], set={"data.separators.turns": "|"}) == [f"b|c{END}"]


def test_plain_text_is_split_and_packed_and_none_is_lost(inspect):
    documents = ["ab", "cd", "x" * 70, "ef", "gh", "ij"]
    plan = inspect([{"text": text} for text in documents], max_length=16)
    assert (plan["truncated"], plan["dropped"], plan["lengths"]["max"]) == (0, {}, 16)
    assert ([item["text"] for item in plan["preview"][:2]], plan["examples"]) == ([f"ab{END}", f"cd{END}"], 7)
    assert "".join(item["trained"] for item in plan["preview"]).count("x") == 69, "all but a first token are targets"
    assert plan["trained_tokens"] == sum(sum(item["weights"]) for item in plan["preview"])
    assert inspect([{"text": "ab"}, {"text": "cd"}], set={"data.pack_text": False})["examples"] == 2


def masks(plan):
    return [(item["tokens"], item["weights"]) for item in plan["preview"]]


def test_token_pairs_train_only_the_continuation(inspect):
    torch.save([{"input_ids": torch.tensor([0, 5, 6, 7]), "labels": torch.tensor([0, 9, 0])}], "pairs.pt")
    assert masks(inspect("pairs.pt")) == [([0, 5, 6, 7, 0, 9, 0], [0, 0, 0, 0, 1, 1, 1])]
    assert masks(inspect("pairs.pt", max_length=5)) == [([6, 7, 0, 9, 0], [0, 0, 1, 1, 1])]
    assert masks(inspect("pairs.pt", max_length=3)) == [([7, 0, 9], [0, 1, 1])]


def test_pairs_or_aligned_labels_is_asked(inspect):
    rows = [{"input_ids": [4, 5], "labels": [6, 7]}]
    with pytest.raises(InputError, match=r"--format pairs .* --format tokens"):
        inspect(rows)
    assert masks(inspect(rows, format="pairs")) == [([4, 5, 6, 7], [0, 0, 1, 1])]
    with pytest.raises(InputError, match="Do not shift"):
        inspect(rows, format="tokens")


@pytest.mark.parametrize(
    ("row", "weights"),
    [
        ({"input_ids": [4, 0, 6]}, [0, 1, 1]),
        ({"input_ids": [4, 0, 6], "labels": [4, 0, 6]}, [0, 1, 1]),
        ({"input_ids": [4, 0, 6], "labels": [-100, -100, 6]}, [0, 0, 1]),
        ({"input_ids": [3, 4, 0, 6, 3], "attention_mask": [0, 1, 1, 1, 0]}, [0, 1, 1]),
        ({"input_ids": [4, 0, 6], "completion_mask": [0, 0, 1]}, [0, 0, 1]),
        ({"conversations": [4, 0, 6]}, [0, 1, 1]),
        ({"conversations": [{"input_ids": [4]}, {"input_ids": [0, 6]}]}, [0, 1, 1]),
        (
            {"conversations": [{"role": "user", "content": [4]}, {"content": "<|endoftext|>"}, {"content": [6]}]},
            [0, 1, 1],
        ),
    ],
)
def test_pre_tokenized_forms(inspect, row, weights):
    assert masks(inspect([row])) == [([4, 0, 6], weights)]


def test_an_id_beyond_the_table_is_named_with_its_row(inspect):
    with pytest.raises(InputError, match="line 2: token id 320 is outside"):
        inspect([{"input_ids": [1, 2]}, {"input_ids": [1, 320]}])


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("name", "shape", "rows", "answer"),
    [
        ("banking77_train.csv", "prompt-answer", 3075, "card_arrival<"),
        ("gsm8k_test.jsonl", "prompt-answer", 300, "Janet sells 16"),
        ("dolly_1000.jsonl", "alpaca", 1000, ""),
        ("toy_chat_fine_tuning.jsonl", "chat", 5, "It's great that"),
        ("drone_training.jsonl", "chat", 15, '<tool_call>\n{"name": "takeoff_drone", "arguments": {"altitude": 100}}'),
        ("sharegpt_dummy_conversation.json", "chat", 60, "I am Vicuna"),
        ("tinyshakespeare.txt", "text", 1, " Citizen:\nBefore we proceed"),
        ("TruthfulQA.csv", "prompt-answer", 100, "The watermelon seeds pass through your digestive system<"),
        ("preference_200.json", "preference", 200, 'The spelling of the given phrase "freind" is incorrect'),
    ],
)
def test_public_files_under_the_default_model(inspect, name, shape, rows, answer):
    plan = inspect(shared(f"data/{name}"), model=DEFAULT_MODEL, rows=1)
    assert (plan["format"], plan["rows"], plan["dropped"]) == (shape, rows, {})
    assert plan["preview"][0]["trained"].startswith(answer)
    assert "### Instruction" not in plan["preview"][0]["text"]


def test_spaces_around_a_label_are_not_trained(inspect):
    rows = [{"text": f"what is {n}", "label": ["red", "blue"][n % 2] if n else " red "} for n in range(40)]
    assert inspect(rows, eval_rows=0)["preview"][0]["trained"] == f"red{END}"
