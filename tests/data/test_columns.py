"""Every column is trained, shown to the model or named, and a guess is checked against the values."""

import json
from pathlib import Path

import pytest
from helpers import END, INPUTS, chat, offered_flags, shared, write_jsonl

import luthier
from luthier import InputError

STORIES = [f"A maker carves {n} scrolls and sells some of them." for n in range(12)]
WOODS = ["spruce", "ebony", "maple"]


def prompts(plan):
    return [item["spans"][0]["text"].split("user\n")[-1].split(END)[0] for item in plan["preview"]]


def question(inspect, source, **options):
    with pytest.raises(InputError, match="cannot tell which columns") as asked:
        inspect(source, **options)
    return asked.value


def test_the_text_that_a_question_asks_about_joins_the_prompt(inspect):
    plan = inspect(INPUTS / "context-column.jsonl")
    assert prompts(plan)[0] == "A shop has 12 violins and sells 5.\n\nHow many are left?"
    assert plan["columns"] == ["prompt: Setting + Question, answer: Answer; not used: ID"]
    assert "also has the text in Setting" in plan["warnings"][0]
    assert prompts(inspect(INPUTS / "context-column.jsonl", prompt="Question"))[0] == "How many are left?"


@pytest.mark.real_model
def test_svamp_needs_no_flag_and_keeps_its_equation_out(inspect):
    first = json.loads(shared("data/SVAMP.json").read_text())[0]
    plan = inspect(shared("data/SVAMP.json"), model=None, rows=1)
    assert prompts(plan) == [f"{first['Body']}\n\n{first['Question']}"]
    assert plan["columns"][0].endswith("not used: ID, Equation, Type")


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"vignette": STORIES[n], "question": f"Why {n}?", "answer": n},
        lambda n: {"question": f"Why {n}?", "answer": n, "source_passage": STORIES[n]},
        lambda n: {"question": "How many?", "answer": n, "facts": STORIES[n]},
        lambda n: {"facts": STORIES[n], "prompt": f"Why {n}?", "chosen": "yes", "rejected": "no"},
        lambda n: {"context": STORIES[n], **chat(f"Why {n}?", "yes")},
        lambda n: {"context": STORIES[n], "prompt": chat(f"Why {n}?")["messages"], "answer": "yes"},
    ],
)
def test_prose_joins_by_its_place_its_name_or_the_answers_that_it_tells_apart(inspect, row):
    assert STORIES[3] in prompts(inspect([row(n) for n in range(12)]))[3]


@pytest.mark.parametrize("answer", [{"category": "sales"}, {"tags": ["sales", "wood"]}])
def test_a_heading_joins_the_text_that_is_judged_unless_it_is_a_category(inspect, answer):
    rows = [{"Subject": f"Order {n}", "body": story, **answer} for n, story in enumerate(STORIES)]
    assert prompts(inspect(rows))[0] == f"Order 0\n\n{STORIES[0]}"
    assert prompts(inspect([row | {"Subject": WOODS[n % 3]} for n, row in enumerate(rows)]))[0] == STORIES[0]


def test_a_label_of_any_name_is_found_beside_a_heading_and_a_text(inspect):
    rows = [{"Subject": f"Order {n}", "Body": story, "Team": WOODS[n % 3]} for n, story in enumerate(STORIES)]
    assert inspect(rows)["columns"] == ["prompt: Subject + Body, answer: Team"]


def test_prose_in_doubt_is_asked_about_with_flags_for_both_ways(inspect):
    rows = [{"question": f"Why {n}?", "answer": n, "support": STORIES[n]} for n in range(12)]
    asked = question(inspect, rows)
    assert prompts(inspect(rows, **offered_flags(asked)))[0] == f"Why 0?\n\n{STORIES[0]}"
    assert prompts(inspect(rows, **offered_flags(str(asked).splitlines()[-1])))[0] == "Why 0?"


@pytest.mark.parametrize(
    "extra",
    [
        lambda n: {"id": n, "uuid": f"a-{n}", "docId": f"d{n}"},
        lambda n: {"explanation": STORIES[n], "Best Incorrect Answer": STORIES[n]},
        lambda n: {"topic": "history of violin making", "url": f"https://example.org/{n}"},
        lambda n: {"notes": STORIES[n]},
        lambda n: {"text": f"### Question: Why is that so {n}? ### Answer: {n}"},
        lambda n: {"rater1": n, "rater2": n, "rater3": n},
    ],
)
def test_other_columns_are_named_and_are_no_reason_to_ask(inspect, extra):
    plan = inspect([{"question": f"Why is that so {n}?", "answer": n, **extra(n)} for n in range(12)])
    assert prompts(plan)[0] == "Why is that so 0?"
    assert plan["columns"][0].endswith(f"not used: {', '.join(extra(0))}")


def test_every_one_of_many_unused_columns_is_named(inspect):
    others = [f"measure {letter}{letter}" for letter in "klmnopqrstuvwxyz"]
    assert inspect([{"q": "x", "a": "y", **dict.fromkeys(others, 1)}])["columns"][0].endswith(", ".join(others))


def test_an_id_does_not_hide_the_one_column_that_is_left(trained):
    rows = [{"id": 1, "english": "wood", "french": "bois"}]
    assert trained(rows, prompt="english") == trained(rows, answer="french") == [f"bois{END}"]


def test_options_join_the_prompt_and_the_key_is_the_answer(inspect):
    plan = inspect(INPUTS / "answer-column.jsonl")
    assert prompts(plan)[1] == "Which wood is black?\n\na. spruce\nb. ebony\nc. maple"
    assert [item["trained"] for item in plan["preview"]] == [f"a{END}", f"b{END}", f"c{END}"]


@pytest.mark.parametrize(
    ("names", "key", "answers"),
    [
        (["A", "B", "C"], "answer", "ABC"),
        (["option_a", "option_b", "option_c"], "correct", "ABC"),
        (["ending0", "ending1", "ending2"], "label", [0, 1, 2]),
        (["choice1", "choice2", "choice3"], "answer", WOODS),
        (["first", "second", "third"], "pick", ["first", "second", "third"]),
    ],
)
def test_other_layouts_of_options(inspect, names, key, answers):
    rows = [{"question": f"Wood {n}?", **dict(zip(names, WOODS, strict=True)), key: answers[n % 3]} for n in range(9)]
    plan = inspect(rows)
    assert all(wood in prompts(plan)[1] for wood in WOODS)
    assert plan["preview"][1]["trained"] == f"{answers[1]}{END}"


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"question": f"Wood {n}?", "opa": "spruce", "opb": "ebony", "opc": "maple", "cop": n % 3},
        lambda n: {"question": f"Wood {n}?", "candidates": WOODS, "answer": "ABC"[n % 3]},
    ],
)
def test_options_in_doubt_are_asked_about(inspect, row):
    rows = [row(n) for n in (2, 1, 4, 3)]
    assert all(wood in prompts(inspect(rows, **offered_flags(question(inspect, rows))))[0] for wood in WOODS)


@pytest.mark.parametrize("stream", [False, True])
def test_conflicting_and_constant_answers_are_reported(inspect, stream):
    constant = inspect(INPUTS / "answer-column.jsonl", prompt="question", answer="a", stream=stream)
    assert "never varies: it is 'spruce'" in constant["warnings"][0]
    conflicting = inspect(INPUTS / "context-column.jsonl", prompt="Question", stream=stream)
    assert "3 examples have the same prompt as another but a conflicting answer" in conflicting["warnings"][0]
    assert not inspect([chat("a", "b"), chat("a", "b"), chat("c", "d")], stream=stream)["warnings"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_field_counts_wherever_it_first_appears(inspect, stream):
    late = inspect(INPUTS / "late-field.jsonl", stream=stream)
    rows = [json.loads(line) for line in (INPUTS / "late-field.jsonl").read_text().splitlines()]
    early = inspect(rows[::-1], stream=stream)
    assert late["preview"] == early["preview"][::-1]
    assert late["columns"] == early["columns"]
    assert "The bow" in late["preview"][-2]["text"] and "Answer in Italian." in late["preview"][-1]["text"]


def test_late_columns_can_be_named_and_are_named(inspect):
    assert prompts(inspect(INPUTS / "late-field.jsonl", prompt="context,instruction"))[-2].startswith("The bow")
    rows = [{"q": n, "a": n} for n in range(300)] + [{"q": 1, "a": 1, "grade": 3}]
    assert inspect(rows)["columns"] == ["prompt: q, answer: a; not used: grade"]


def test_a_column_that_is_empty_at_first_counts_too(inspect):
    Path("a.csv").write_text("setting,question,answer\n" + ",q,a\n" * 250 + f"{STORIES[0]},Why?,b\n")
    assert prompts(inspect("a.csv"))[-1] == f"{STORIES[0]}\n\nWhy?"


def test_numbers_are_as_written_at_any_depth(trained):
    assert trained(INPUTS / "nested-number.jsonl") == ['{"price": 4.50, "code": 1e3}' + END]


def test_nothing_to_extract_is_an_answer(trained):
    assert trained([{"text": "hi", "answer": {}}, {"text": "at 7", "answer": {"time": 7}}])[0] == "{}" + END


def test_dotted_paths_are_suggested_and_work(inspect):
    offer = offered_flags(question(inspect, INPUTS / "nested-fields.jsonl"))
    assert offer == {"prompt": "translation.en", "answer": "translation.de"}
    plan = inspect(INPUTS / "nested-fields.jsonl", **offer)
    assert (prompts(plan)[0], plan["preview"][0]["trained"]) == ("The violin", f"Die Geige{END}")
    plan = inspect([{"x": {"ask": "a", "say": [{"text": "b"}], "by": 1}}], prompt="x.ask", answer="x.say.0.text")
    assert plan["columns"] == ["prompt: x.ask, answer: x.say.0.text; not used: x.by"]


def test_squad_needs_no_flags(inspect):
    plan = inspect(INPUTS / "paragraphs.json")
    assert [item["trained"] for item in plan["preview"]] == [f"spruce{END}", f"maple{END}"]
    assert prompts(plan)[1] == "What are backs made of?\n\nTops are made of spruce and backs of maple."


def test_advice_is_given_only_if_it_would_train_something_sensible(inspect):
    rows = [{"message_id": n, "role": "user", "state": "ready", "words": STORIES[n]} for n in range(5)]
    asked = str(question(inspect, rows))
    assert "--answer role" not in asked and "--answer state" not in asked
    assert asked.endswith("--format text --answer words")
    pairs = [
        {"premise": STORIES[n], "hypothesis": f"The maker has {n} scrolls left.", "label": n % 2} for n in range(5)
    ]
    assert offered_flags(question(inspect, pairs)) == {"prompt": "premise,hypothesis", "answer": "label"}


def test_generate_reads_prompts_as_training_does(tiny):
    rows = [{"ID": n, "Setting": STORIES[n], "Question": "How many?"} for n in range(2)]
    report = luthier.generate(tiny(), write_jsonl("prompts.jsonl", rows), "out.jsonl", max_new_tokens=1)
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert first["messages"][0]["content"] == f"{STORIES[0]}\n\nHow many?"
    assert "not used: ID" in " ".join(report["warnings"])


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"text": f"Q: Define {n} A: {STORIES[n]}", "instruction": f"Define {n}", "output": STORIES[n]},
        lambda n: {"example": STORIES[n], "input": f"Define {n}", "output": STORIES[n]},
        lambda n: {"draft": f"Well. {STORIES[n]}", "input": f"Define {n}", "output": STORIES[n]},
        lambda n: {"analysis": STORIES[n], "question": f"Define {n}", "answer": n},
    ],
)
def test_a_column_that_gives_the_answer_away_does_not_join(inspect, row):
    assert prompts(inspect(write_jsonl("rows.jsonl", map(row, range(12)))))[0] == "Define 0"


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        (lambda n: {"instruction": "Mend it.", "incorrect_text": STORIES[n], "output": f"It is {n}."}, STORIES[0]),
        (lambda n: {"article": STORIES[n], "answer": "AB"[n % 2], "question": "Which?", "options": WOODS}, STORIES[0]),
        (lambda n: {"question": f"Which {n}?", "choices": {"text": WOODS}, "answerKey": "ABC"[n % 3]}, "ebony"),
        (lambda n: {"question": f"Which {n}?", "answers": WOODS, "label": n % 3}, "ebony"),
        (lambda n: {"question": f"Which {n}?", "answer_options": WOODS, "answer": "ABC"[n % 3]}, "ebony"),
        (lambda n: {"sentence": STORIES[n], "option1": "spruce", "option2": "ebony", "answer": 1 + n % 2}, "ebony"),
    ],
)
def test_the_offered_flags_show_the_model_what_it_needs(inspect, row, wanted):
    source = write_jsonl("rows.jsonl", map(row, range(12)))
    plan = inspect(source, **offered_flags(question(inspect, source)))
    assert wanted in prompts(plan)[0]
    assert plan["preview"][0]["trained"].split(END)[0] == str([*row(0).values()][1 if "article" in row(0) else -1])


def test_no_answer_is_offered_among_equals(inspect):
    Path("quiz.csv").write_text("".join(f"{story},oak {n},ash {n},{'AB'[n % 2]}\n" for n, story in enumerate(STORIES)))
    asked = str(question(inspect, "quiz.csv"))
    assert "for example" not in asked
    assert "4: 'A'" in asked


def test_options_are_counted_as_the_answer_counts_them(inspect):
    options = dict(zip(("answerA", "answerB", "answerC"), WOODS, strict=True))
    rows = [{"question": f"Which {n}?", **options, "label": 1 + n % 3} for n in range(12)]
    assert "1. spruce" in prompts(inspect(write_jsonl("rows.jsonl", rows)))[0]


def test_a_form_may_have_sentences_for_a_header(inspect):
    rows = "".join(f"2024/03/{n + 1},{story},Reply {n}\n" for n, story in enumerate(STORIES))
    Path("form.csv").write_text(f"Timestamp,What is your question for us?,Staff reply\n{rows}")
    assert inspect("form.csv", **offered_flags(question(inspect, "form.csv")))["rows"] == len(STORIES)


@pytest.mark.parametrize("margin", ["{}.", "3:{}", "ANNA:"])
def test_text_with_a_margin_is_no_table(inspect, margin):
    Path("lines.txt").write_text("".join(f"{margin.format(n)}\t{story}\n" for n, story in enumerate(STORIES)))
    assert inspect("lines.txt")["format"] == "text"


def test_answers_that_pandas_printed_are_read_as_a_list(inspect):
    Path("squad.csv").write_text("question,answers\nWhich?,\"{'text': ['spruce'], 'answer_start': [20]}\"\n")
    assert inspect("squad.csv")["preview"][0]["trained"].split(END)[0] == "spruce"
