"""Model-written rows in the layouts of well-known public data sets."""

import json
import re
import shlex

import pytest
from helpers import END, INPUTS, chat

from luthier import InputError

WOODS = [f"{age} {wood}" for age in ("old", "young", "dry") for wood in ("spruce", "maple", "cedar", "ebony")]


def about_woods(**columns):
    """A row for each wood. A text is filled in with it, and a tuple gives its items in turn."""
    return [
        {
            name: value[number % len(value)]
            if isinstance(value, tuple)
            else value.format(wood)
            if isinstance(value, str)
            else value
            for name, value in columns.items()
        }
        for number, wood in enumerate(WOODS)
    ]


def following_the_advice(inspect, rows, **options):
    """The first example's text, under the first flags that the refusal offers."""
    with pytest.raises(InputError) as refusal:
        inspect(rows, **options)
    advice = shlex.split(re.search(r"--prompt .*", str(refusal.value))[0])
    named = {flag[2:]: value for flag, value in zip(advice[::2], advice[1::2], strict=True)}
    return inspect(rows, **options, **named)["preview"][0]


CARVING, USING = "A man is carving a piece of {} in his shop.", "Somebody uses {}."


@pytest.mark.parametrize("name", ["text_pair", "text2", "hypothesis"])
@pytest.mark.parametrize("second", [USING, "In his shop a man is carving a piece of {} today."])
def test_the_second_text_of_a_pair_is_shown(inspect, name, second):
    shown = inspect(about_woods(text=CARVING, **{name: second}, label=(0, 1)))["preview"][0]["text"]
    assert f"{CARVING.format(WOODS[0])}\n\n{second.format(WOODS[0])}" in shown


ENDINGS = {f"ending{number}": f"{verb} the {{}} slowly." for number, verb in enumerate(("dries", "burns", "sells"))}
OPTIONS = {"opa": "dry {}", "opb": "burn {}", "opc": "sell {}"}


@pytest.mark.parametrize(
    ("columns", "shown", "hidden", "answer"),
    [
        ({"query": "{} plank", "product_title": "{} board", "label": ("Exact", "Other")}, "board", "?", "Exact"),
        ({"question": CARVING, "answer": USING, "label": ("relevant", "irrelevant")}, "Somebody", "?", "relevant"),
        (
            {"prompt": CARVING, "response": USING, "label": (0, 1), "label_text": ("human", "bot")},
            "Somebody",
            "?",
            "human",
        ),
        ({"Tweet": CARVING, "Target": ("Saws", "Glue", "Wax"), "Stance": ("FOR", "AGAINST")}, "Saws", "?", "FOR"),
        ({"start": CARVING + " He", "sent1": CARVING, "sent2": "He", **ENDINGS, "label": (0, 1, 2)}, "sells", "?", "0"),
        ({"question": CARVING, **OPTIONS, "cop": (0, 1, 2), "exp": "Ans is a, as {} needs it."}, "burn", "Ans", "0"),
        ({"question": CARVING, "student_answer": "It is a piece of {}.", "correct": (1, 0)}, "It is", "?", "1"),
    ],
)
def test_the_advice_for_labelled_texts_trains_the_label_from_all_of_them(inspect, columns, shown, hidden, answer):
    first = following_the_advice(inspect, about_woods(**columns))
    assert (shown in first["text"], hidden in first["text"], first["trained"]) == (True, False, answer + END)


@pytest.mark.parametrize(
    ("columns", "read_as"),
    [
        ({"Message": CARVING, "Category": ("a", "b")}, "prompt: Message, answer: Category"),
        ({"Beschreibung": CARVING, "Kategorie": ("a", "b")}, "prompt: Beschreibung, answer: Kategorie"),
        (
            {"Eingang": ("3.1.2026", "14.02.26 9:30", "2026-03-01"), "Nachricht": CARVING, "Art": ("a", "b")},
            "prompt: Nachricht, answer: Art; not used: Eingang",
        ),
        ({"comment": CARVING, "stars": (1, 2, 5)}, "prompt: comment, answer: stars"),
        ({"label": ("a", "b"), "headline": CARVING}, "prompt: headline, answer: label"),
        (
            {"Class Index": (3, 1), "Title": "{} rises", "Description": CARVING},
            "prompt: Title + Description, answer: Class Index",
        ),
        ({"style": ("a", "b"), "blurb": CARVING}, None),
        ({"Message": CARVING, "Priority": ("a", "b"), "Queue": ("c", "d")}, None),
        ({"Message": CARVING, "thing": "{}", "label": ("a", "b")}, None),
    ],
)
def test_the_only_text_beside_a_label_is_the_prompt_under_any_name(inspect, columns, read_as):
    if read_as:
        assert inspect(about_woods(**columns))["columns"] == [read_as]
    else:
        with pytest.raises(InputError, match="cannot tell which columns"):
            inspect(about_woods(**columns))


def test_a_stored_recipe_is_asked_no_new_question(inspect):
    rows = about_woods(question=CARVING, answer=USING, label=("relevant", "irrelevant"))
    assert inspect(rows, set={"defaults": 2})["preview"][0]["trained"] == USING.format(WOODS[0]) + END


@pytest.mark.parametrize("column", ["truncated", "rejected"])
def test_marks_beside_a_class_drop_nothing(trained, column):
    assert len(trained(about_woods(text=CARVING, **{column: (True, False)}, label=("a", "b", "c")))) == len(WOODS)


def test_a_turn_that_a_server_cut_short_is_not_trained(trained):
    rows = [chat("the sky", answer) for answer in ("blue", "gre")]
    rows[1]["messages"][-1]["finish_reason"] = "length"
    assert trained(rows) == ["blue" + END]


GOOD, BAD = "Dry the wood slowly in a shed.", "Put the wood into the oven."
TWO = {"response_a": (GOOD, BAD), "response_b": (BAD, GOOD)}


@pytest.mark.parametrize(
    "columns",
    [
        {**TWO, "score_a": 0.6, "score_b": 0.5, "human_preference": ("A", "B")},
        {**TWO, "chosen": ("A", "B"), "rejected": ("B", "A")},
        {"chosen": [GOOD], "rejected": [BAD]},
        {"chosen": {"text": GOOD, "model": "a"}, "rejected": {"text": BAD, "model": "b"}},
        {"prompt": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "chosen": GOOD, "rejected": BAD},
    ],
)
def test_other_layouts_of_pairs_equal_the_plain_one(inspect, columns):
    plain = inspect(about_woods(prompt="{}", chosen=GOOD, rejected=BAD), objective="dpo")["preview"]
    assert inspect(about_woods(**{"prompt": "{}"} | columns), objective="dpo")["preview"] == plain


def test_a_strength_is_not_taken_for_an_answers_number(inspect):
    with pytest.raises(InputError, match="cannot tell which answer wins"):
        inspect(about_woods(prompt="{}", response_1=BAD, response_2=GOOD, preference_strength=(1, 2)), objective="dpo")


def test_the_advice_for_pairs_names_only_columns_of_the_file(inspect):
    rows = about_woods(history=CARVING, human_ref_A=GOOD, human_ref_B=BAD, score_A=30, score_B=3, labels=1)
    assert following_the_advice(inspect, rows, objective="dpo")["trained"] == GOOD + END


WORKED = "First add them. That gives \\boxed{{999}}, in 2 steps."


@pytest.mark.parametrize(
    "columns",
    [
        {"problem": "{}", "answer": "7", "messages": chat("Add.", WORKED)["messages"]},
        {"question": "{}", "solution": [WORKED], "final_answer": ["7"]},
        {"prompt": "{}", "reward_model": {"ground_truth": ["7"], "style": "rule"}},
        {"prompt": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "answer": 7},
    ],
)
def test_rewards_expect_the_bare_result(inspect, columns):
    plan = inspect(about_woods(**columns), objective="grpo")
    first = plan["preview"][0]
    assert (plan["rewards"], first["expected"], first["text"].count("<|im_start|>user")) == ("number", "7", 1)


def test_a_long_passage_is_cut_and_not_the_question_and_options_after_it(inspect):
    row = {"passage": "the sky " * 150, "question": "what is it?", "options": "red or blue or " * 8, "answer": "blue"}
    first = inspect([row], prompt="passage,question,options", max_length=200)["preview"][0]
    assert f"{row['question']}\n\n{row['options']}" in first["text"]
    assert len(first["tokens"]) <= 200


@pytest.mark.parametrize("name", ["winner-flags.csv", "signed-preference.jsonl", "unspaced-pairs.jsonl"])
def test_without_an_objective_the_only_advice_for_votes_is_one(inspect, name):
    with pytest.raises(InputError, match="--objective dpo") as refusal:
        inspect(INPUTS / name)
    assert "--answer" not in str(refusal.value)


def test_no_advice_puts_the_solution_into_the_prompt(inspect):
    with pytest.raises(InputError, match="--prompt problem --answer"):
        inspect(INPUTS / "solution-and-answer.jsonl")


@pytest.mark.parametrize(
    "others",
    [{"baseline": {"final_answer": 0}}, {"model_output": {"answer": 0}}, {"correct_answer": True}],
)
def test_rewards_do_not_expect_what_some_model_said(inspect, others):
    assert inspect(about_woods(question="{}", answer="7", **others), objective="grpo")["preview"][0]["expected"] == "7"


def test_a_list_that_is_the_answer_stays_one_for_rewards(inspect):
    assert inspect(about_woods(question="{}", answer=["oak"]), objective="grpo")["preview"][0]["expected"] == '["oak"]'


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"sql": "SELECT {}", "label": (True, False)}, "sql"),
        ({"label": ("a", "b", "c"), "is_correct": (1, 0)}, "label"),
    ],
)
def test_answers_that_are_marked_as_wrong_are_dropped_under_any_name(trained, columns, answer):
    assert len(trained(about_woods(text=CARVING, **columns), prompt="text", answer=answer)) == len(WOODS) / 2


def test_a_reason_for_rejecting_is_no_rejected_answer(inspect):
    rows = about_woods(prompt="{}", response=(GOOD, BAD), label=(True, False), rejected=("", "off topic"))
    assert inspect(rows, objective="kto")["dropped"] == {}


def test_a_dialogue_that_was_asked_for_as_json_stays_json(inspect):
    good, bad = (json.dumps(chat("the sky", answer)) for answer in ("blue", "red"))
    rows = about_woods(prompt="Write a dialogue on {}.", chosen=(good,), rejected=(bad,))
    assert inspect(rows, objective="dpo")["preview"][0]["trained"] == good + END


@pytest.mark.parametrize(
    "columns",
    [
        {"text": CARVING, "product": ("old spruce", "dry maple", "young cedar"), "label": ("a", "b")},
        {"subject": "carving {}", "text": CARVING, "category": ("a", "b")},
        {"question": CARVING, "answer": USING, "label": ("easy", "hard")},
        {"question": CARVING, "answer": USING, "weight": ("0.3 kg", "250")},
    ],
)
def test_everyday_columns_raise_no_question(inspect, columns):
    plan = inspect(about_woods(**columns))
    assert (plan["dropped"], max(plan["preview"][0]["weights"])) == ({}, 1)


def test_the_advice_leaves_names_and_addresses_out(inspect):
    people = {"customer": "Ann {}", "address_1": "7 {}", "address_2": "Near {}"}
    rows = about_woods(
        **{name: (*(text.format(x.replace(" ", "")) for x in WOODS),) for name, text in people.items()},
        description=CARVING,
        category=("a", "b"),
    )
    assert "Ann" not in (text := following_the_advice(inspect, rows)["text"]) and "Near" not in text
