"""Files that are easy to read wrongly, each with other forms of its kind. Advice is followed, to see what it trains."""

import csv
import io
import json
import re
import shlex
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from helpers import END, INPUTS, chat, losses, offered_flags, pairs, plain_loss, plain_model, write_jsonl
from steps import example

import luthier
from luthier import InputError


def rows_in(name):
    return [json.loads(line) for line in (INPUTS / name).read_text().splitlines()]


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def exchanges(found):
    """Each example's last question and what is trained."""
    return [
        (item["text"].rpartition("user\n")[2].partition(END)[0], item["trained"].removesuffix(END))
        for item in found["preview"]
    ]


def sides(found):
    texts = [item["trained"].removesuffix(END) for item in found["preview"]]
    assert [item["side"] for item in found["preview"]] == ["chosen", "rejected"] * (len(texts) // 2)
    return list(zip(texts[::2], texts[1::2], strict=True))


def refusal_of(inspect, source, **options):
    with pytest.raises(InputError) as refusal:
        inspect(source, **options)
    return str(refusal.value)


def classes(names=("unhappy", "happy"), answer="label_text"):
    return [{"text": f"Order {n} came.", "label": n % 2, answer: names[n % 2]} for n in range(12)]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (rows_in("label-and-name.jsonl"), {}),
        (sorted(classes(), key=lambda row: row["label"]), {}),
        (classes(answer="mood"), {"answer": "mood"}),
        (classes(answer="sentiment"), {"answer": "sentiment"}),
        ([{"question": f"Is {n} odd?", "answer": ("no", "yes")[n % 2], "label": n % 2 == 1} for n in range(12)], {}),
        ([chat(f"Order {n}", ("bad", "good")[n % 2]) | {"label": n % 2} for n in range(12)], {}),
        ([{"text": f"Order {n}", "category": "ab"[n % 2], "accepted": n % 3 > 0} for n in range(12)], {}),
    ],
)
def test_a_class_number_is_no_mark_of_a_bad_row(inspect, rows, options):
    for source in (rows, write_csv("rows.csv", rows)) if "messages" not in rows[0] else (rows,):
        found = inspect(source, **options)
        assert (found["examples"], found["dropped"], len({item["trained"] for item in found["preview"]})) == (12, {}, 2)


def rated_replies(column, good, bad):
    return [
        {"question": f"Where is order {n}?", "reply": f"It is at depot {n} now.", column: (good, bad)[n % 2]}
        for n in range(12)
    ]


@pytest.mark.parametrize(
    "marks", [("feedback", "👍🏽", "👎"), ("rating", "Thumbs up", "thumbs_down."), ("Liked", 1, 0)]
)
def test_a_reply_with_a_thumb_down_is_not_imitated(inspect, marks):
    rows = rated_replies(*marks)
    plan = inspect(rows)
    assert [each["trained"] for each in plan["preview"]] == [each["reply"] + END for each in rows[::2]]
    assert "--objective kto" in " ".join(plan["warnings"])
    assert inspect(rows, objective="kto")["feedback"]["bad"] == 6
    assert inspect(rows, set={"defaults": 2})["examples"] == 12


@pytest.mark.parametrize("marks", [("feedback", "up", "down"), ("correct", "yes", "no"), ("rejected", False, True)])
@pytest.mark.parametrize("others", [["N/A"] * 20, ["ask Sam"]])
def test_rows_that_are_not_marked_do_not_void_the_marks_of_the_rest(inspect, marks, others):
    unmarked = [
        {"question": f"Is {n} late?", "reply": f"It takes {n} days.", marks[0]: x} for n, x in enumerate(others)
    ]
    assert inspect(rated_replies(*marks) + unmarked)["dropped"] == {f"marked as bad by {marks[0]}": 6}


@pytest.mark.parametrize("marks", [("liked", 1, 0, 7), ("label", "yes", "no", "unknown")])
def test_a_count_or_a_third_class_is_no_mark(inspect, marks):
    rows = rated_replies(*marks[:3])
    rows[0][marks[0]] = marks[3]
    assert inspect(rows, answer="reply")["examples"] == 12


def test_an_opinion_that_may_be_about_the_prompt_drops_nothing(inspect):
    plan = inspect(rated_replies("feedback", "positive", "negative"))
    assert plan["examples"] == 12
    assert "whatever feedback says" in " ".join(plan["warnings"])


def test_thumbs_that_cannot_be_paired_lead_to_kto(inspect):
    rows = [
        {key.replace("reply", "bot text"): x for key, x in row.items()} for row in rated_replies("vote", "up", "down")
    ]
    assert "Use --objective kto" in refusal_of(inspect, rows, objective="dpo")


@pytest.mark.parametrize("answer", ["completion", "answer"])
def test_a_thumb_still_is(trained, answer):
    rows = [{"prompt": f"{n // 2}", answer: ("Steel", "Spruce")[n % 2], "label": n % 2} for n in range(6)]
    assert trained(rows) == [f"Spruce{END}"] * 3


WOODS = [("Spruce.", "Steel.")] * 6


def test_sides_that_are_conversations_in_json_text(inspect):
    rows = rows_in("sides-as-json-text.jsonl")
    as_objects = [{key: json.loads(text) for key, text in row.items()} for row in rows]
    for source in (rows, as_objects, write_csv("rows.csv", rows)):
        assert sides(inspect(source, objective="dpo")) == WOODS
        assert exchanges(inspect(source)) == [(f"Name wood {n}.", "Spruce.") for n in range(6)]
    assert exchanges(inspect([{"request": row["chosen"]} for row in rows]))[0] == ("Name wood 0.", "Spruce.")


def judged(values, first="response_1", second="response_2", column="label"):
    """The first of `values` is for rows in which the first answer is the wood."""
    orders = [("Spruce.", "Steel."), ("Steel.", "Spruce.")]
    return [
        {"prompt": f"Name wood {n}.", first: orders[n % 2][0], second: orders[n % 2][1], column: values[n % 2]}
        for n in range(6)
    ]


@pytest.mark.parametrize(
    ("rows", "right"),
    [
        (rows_in("signed-preference.jsonl"), 0),
        (judged((0, 1)), 0),
        (judged((1, 0)), 1),
        (judged((True, False), "response_a", "response_b"), 1),
        (judged((-3, 2), "response1", "response2", "overall_preference"), 0),
    ],
)
def test_a_scale_is_never_guessed(inspect, rows, right):
    for options in ({}, {"bad_rows": "skip"}, {"answer": ",".join(list(rows[0])[1:3])}):
        question = refusal_of(inspect, rows, objective="dpo", **options)
        assert "cannot tell which answer wins" in question
        assert "skip" not in question
    readings = [shlex.split(each) for each in re.findall(r"--set (.*)", question)]
    assert sides(inspect(rows, objective="dpo", set=readings[right])) == WOODS
    assert sides(inspect(rows, objective="dpo", set=readings[1 - right])) == [pair[::-1] for pair in WOODS]


def test_a_scale_that_shows_late_stops_the_run_and_any_scale_can_be_named(inspect):
    rows = judged((1, 2)) * 40 + judged((0, 7))
    assert "data.winners" in refusal_of(inspect, rows, objective="dpo", bad_rows="skip")
    rows = [*judged((7, 1), "left", "right", "vote"), judged((4, 4), "left", "right", "vote")[0]]
    found = inspect(rows, objective="dpo", set={"data.winners": {"left": [6, 7], "right": [1, 2], "tie": 4}})
    assert (sides(found), found["dropped"]) == (WOODS, {"a tie": 1})


@pytest.mark.parametrize("rows", [judged((1, 2)), judged(("A", "model_b"), "response_a", "response_b", "winner")])
def test_a_winner_that_names_its_answer_is_read(inspect, rows):
    assert sides(inspect(rows, objective="dpo")) == WOODS


def test_a_column_for_each_winner(inspect):
    for options in ({}, {"answer": "response_a,response_b"}):
        assert sides(inspect(INPUTS / "winner-flags.csv", objective="dpo", **options)) == WOODS
    row = {"prompt": '["Hi", "Name a wood."]', "response_a": '["Yes?", "Steel."]', "response_b": '["Yes?", "Spruce."]'}
    flags = [{"winner_model_a": 0, "winner_model_b": won, "winner_tie": 1 - won} for won in (1, 0)]
    found = inspect(write_csv("arena.csv", [row | each for each in flags]), objective="dpo")
    assert (sides(found), found["dropped"]) == (WOODS[:1], {"a tie": 1})
    assert "[" not in found["preview"][0]["text"]


def test_a_rejected_answer_beside_the_chosen_one(inspect):
    rows = rows_in("rejected-beside-chat.jsonl")
    whole = [
        {"messages": row["messages"], "rejected_messages": chat(row["messages"][0]["content"], "Steel.")["messages"]}
        for row in rows
    ]
    flat = [{"query": f"Name wood {n}.", "response": "Spruce.", "rejected_response": "Steel."} for n in range(6)]
    for source in (rows, whole, flat):
        assert sides(inspect(source, objective="dpo")) == WOODS


def test_texts_without_spaces_part_where_they_differ(inspect):
    found = inspect(INPUTS / "unspaced-pairs.jsonl", objective="dpo")
    assert sides(found) == [("请慢慢拧紧。", "扔掉吧。")] * 6


def test_advice_on_two_sentences_trains_on_both(inspect):
    quora = [
        {"id": n, "qid1": n, "question1": f"Why {n}?", "question2": f"How {n}?", "is_duplicate": n % 2}
        for n in range(9)
    ]
    other = [
        {"lead": f"A maker carves {n} scrolls.", "follow_up": "He works with wood.!"[: 19 + n % 2], "gold": "ab"[n % 2]}
        for n in range(9)
    ]
    for source, first in [
        (
            INPUTS / "sentence-pairs.jsonl",
            ("A maker carves 2 scrolls before noon.\n\nSomebody works with wood.", "entailment"),
        ),
        (INPUTS / "scored-pairs.csv", ("A maker glues 0 ribs.\n\nA dog barks 0 times.", "0.22")),
        (quora, ("Why 0?\n\nHow 0?", "0")),
    ]:
        question = refusal_of(inspect, source)
        assert exchanges(inspect(source, **offered_flags(question)))[0] == first
        assert "--format text" not in question
    question = refusal_of(inspect, other)
    assert "for example" not in question or offered_flags(question) == {"prompt": "lead,follow_up", "answer": "gold"}


def test_no_flags_are_offered_where_any_would_train_another_task(inspect):
    words = [{"comment_text": f"Ticket {n} about my viola", "toxic": n % 2 == 0, "rude": n % 3 == 0} for n in range(9)]
    scored = [
        {"source": f"A maker glues {n} ribs today.", "mt": f"Ein Mann leimt heute {n} Zargen.", "score": n / 9}
        for n in range(9)
    ]
    for source in (INPUTS / "label-columns.csv", words, scored):
        offered = re.findall(r"--(?:prompt|answer) (?!and|with)[\w']\S*", refusal_of(inspect, source))
        assert offered in ([], ["--answer billing,delivery,damage"], ["--answer toxic,rude"])


def test_rows_that_are_arrays(inspect):
    question = refusal_of(inspect, INPUTS / "array-rows.json")
    first = ("peg 0 slips in train", "repair")
    assert exchanges(inspect(INPUTS / "array-rows.json", **offered_flags(question)))[0] == first
    assert exchanges(inspect(INPUTS / "array-rows.json", split="test", prompt="1", answer="2"))[0][0].endswith("test")
    rows = json.loads((INPUTS / "array-rows.json").read_text())["train"]
    Path("headed.json").write_text(json.dumps([["text", "label"], *rows]))
    Path("pandas.json").write_text(json.dumps({"columns": ["text", "label"], "index": list(range(8)), "data": rows}))
    for source in ("headed.json", "pandas.json", write_jsonl("lines.jsonl", [["text", "label"], *rows])):
        assert (exchanges(found := inspect(source))[0], found["rows"]) == (first, 8)


def test_cells_in_single_quotes(inspect):
    for settings in ([], ["data.delimiter=;", "data.quote='"]):
        found = exchanges(inspect(INPUTS / "single-quoted.csv", prompt="2", answer="1", set=settings))
        assert (len(found), found[1]) == (12, ("Nummer 1 klingt warm, weich; der Steg sitzt gut.", "Cello"))


def test_a_delimiter_and_a_quote_can_be_named(inspect):
    Path("rows.csv").write_text('prompt^answer\n"a, b^c\n')
    assert "data.quote" in refusal_of(inspect, "rows.csv")
    assert exchanges(inspect("rows.csv", set=["data.delimiter=^", "data.quote=none"])) == [('"a, b', "c")]


def test_a_file_too_short_to_tell_its_encoding_names_the_setting(inspect):
    Path("rows.csv").write_bytes("q,a\nnaïve,x\n".encode("cp1252"))
    assert re.search("too little text to tell.*--set data.encoding=", refusal_of(inspect, "rows.csv"))
    assert exchanges(inspect("rows.csv", set=["data.encoding=cp1252"])) == [("naïve", "x")]


def test_unfinished_answers_are_dropped_and_counted(inspect):
    rows = rows_in("cut-off.jsonl")
    unfinished = sum(row["cut_off"] for row in rows)
    logged = [{"messages": row["messages"], "finish_reason": "length" if row["cut_off"] else "stop"} for row in rows]
    for source in (rows, logged):
        found = inspect(source)
        assert (list(found["dropped"].values()), found["examples"]) == ([unfinished], len(rows) - unfinished)
        assert not [item for item in found["preview"] if "and then take a<" in item["text"]]


def test_no_default_changes_a_question(train, tiny):
    run = train(INPUTS / "lettered-options.jsonl", epochs=2, batch_size=120)
    first, second = run.events("step")
    assert (run.recipe.training.prompt_noise, first["tokens"]) == (0, second["tokens"])
    from luthier.recipe.stages import NOISE, with_search

    assert NOISE not in with_search(luthier.Recipe()).search


def mark(found, text):
    from luthier.objectives.base.rewards import Answer, check_named

    return check_named(found["rewards"], 99)(Answer(text, [], True), found["preview"][2]["expected"])


def test_a_worked_solution_is_rewarded_by_its_result(inspect):
    boxed, both = rows_in("boxed-solutions.jsonl"), rows_in("solution-and-answer.jsonl")
    announced = [
        row | {"solution": f"{row['solution']} The answer is: {row['answer']}", "answer": None} for row in both
    ]
    announced = [{"query": row["problem"], "response": row["solution"]} for row in announced]
    for rows in (boxed, both, announced, rows_in("nested-truth.jsonl")):
        found = inspect(rows, objective="grpo")
        assert (found["rewards"], mark(found, "So \\boxed{4} in 2 steps."), mark(found, "5")) == ("number", 1, 0)
        assert "Doubling" not in found["preview"][2]["text"]
        assert "Twice a number" not in found["preview"][2]["text"]
    assert inspect(both, objective="grpo")["preview"][2]["expected"] == "4"
    symbols = [row | {"solution": f"It is $\\boxed{{x^{{{n}}} + 1}}$."} for n, row in enumerate(boxed)]
    found = inspect(symbols, objective="grpo")
    assert (found["rewards"], mark(found, "Hence \\boxed{x^{2}+1}"), mark(found, "\\boxed{1}")) == ("number", 1, 0)
    sentences = [{"prompt": f"{n}?", "answer": f"Wood number {n} is much lighter than the others."} for n in range(9)]
    assert "a reward has to be named" in refusal_of(inspect, sentences, objective="grpo")


def test_a_reward_gets_the_column_that_the_answer_is_in(train):
    options = {"objective": "grpo", "reward": f"{INPUTS / 'nested-truth.py'}:right", "samples": 2, "max_new_tokens": 3}
    assert train(INPUTS / "nested-truth.jsonl", answer="reward_model.ground_truth", steps=1, **options).status == "done"


def text_of(inspect, source):
    found = inspect(source, format="text")
    return found["preview"][0]["text"].removesuffix(END), " ".join(found["warnings"])


def test_word_s_equations_and_fields_are_kept(inspect):
    text, _ = text_of(inspect, INPUTS / "equation-and-field.docx")
    assert text == "The tension is T=75 newtons.\n\nThe warranty lasts 24 months."

    def run(text):
        return f"<m:r><m:t>{text}</m:t></m:r>"

    square = f"<m:sSup><m:e>{run('x')}</m:e><m:sup>{run('2')}</m:sup></m:sSup>"
    fraction = (
        f"<m:f><m:num>{square}{run('+1')}</m:num><m:den><m:rad><m:deg/><m:e>{run('y')}</m:e></m:rad></m:den></m:f>"
    )
    with zipfile.ZipFile(INPUTS / "equation-and-field.docx") as source, zipfile.ZipFile("more.docx", "w") as copy:
        for name in source.namelist():
            content = source.read(name).decode().replace(run("T=75"), fraction)
            copy.writestr(name, content.replace("</w:body>", "<w:altChunk/></w:body>"))
    text, warnings = text_of(inspect, "more.docx")
    assert ("is (x^2+1)/(√(y)) newtons" in text, "left out: w:altChunk" in warnings) == (True, True)
    Path("page.html").write_text("<p>It is <math><msup><mi>x</mi><mn>2</mn></msup></math>.</p>")
    assert text_of(inspect, "page.html")[0] == "It is x^2."


def test_a_typeset_pdf_gives_plain_words(inspect):
    from luthier.data.readers.documents import _as_written

    assert text_of(inspect, INPUTS / "typeset.pdf")[0] == "The finish on the instrument must dry for five days."
    assert _as_written(["a well-\nknown, Anglo-\nSaxon 3-\nway glue; well-known"]) == [
        "a well-known, Anglo-Saxon 3-way glue; well-known"
    ]


def test_a_locked_file_says_so(inspect):
    assert "is locked with a password" in refusal_of(inspect, INPUTS / "locked.pdf", format="text")
    for name, options in (("locked.docx", {"format": "text"}), ("locked.xlsx", {})):
        Path(name).write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600))
        assert "is locked with a password" in refusal_of(inspect, name, **options)


LONG = [{"text": f"{n} is the {'sky and sea ' * 40}word", "label": ("red", "blue green")[n % 2]} for n in range(12)]


@pytest.mark.parametrize("options", [{"system": "Colour: red"}, {"template": "short.json"}])
def test_a_long_prompt_is_cut_and_its_label_kept(inspect, options):
    Path("short.json").write_text(json.dumps({"variables": ["text"], "default": "p", "p": "question {text} answer"}))
    found = inspect(LONG, max_length=64, **options)
    assert [item["trained"].removesuffix(END) for item in found["preview"]] == [row["label"] for row in LONG]
    assert (found["truncated"], found["dropped"]) == (12, {})
    assert {item["weights"].index(1) for item in found["preview"]} == {48}, "the length must not tell the label"
    for number, item in enumerate(found["preview"]):
        assert re.search(
            rf"{number} is the sky.*sea word(<\|im_end\|>\n<\|im_start\|>assistant\n| answer)", item["text"]
        )
        assert options.get("system", "question") in item["text"]


def test_documents_in_one_block_do_not_see_each_other(train, inspect, tiny):
    rows = [{"text": f"the {colour} sea is {n}"} for n in range(4) for colour in ("red", "blue")]
    found = inspect(rows)
    alone = [example(item["tokens"]) for item in inspect(rows, set={"data.pack_text": False})["preview"]]
    assert (found["examples"], len(alone)) == (1, 8)
    expected = plain_loss(plain_model(tiny()), alone).item()
    for options in ({}, {"stream": True}, {"set": {"runtime.fast_path": False}}):
        assert losses(train(rows, steps=1, precision="fp32", **options)) == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("column", ["weight", "sample_weight"])
def test_a_row_s_weight_counts_as_that_many_copies(train, column):
    rows, options = pairs(2), {"steps": 2, "batch_size": 4, "precision": "fp32", "lr": 0.01}
    weighted = train([rows[0] | {column: 3}, rows[1] | {column: 1}, rows[1] | {column: 0}], **options)
    assert losses(weighted) == pytest.approx(losses(train([rows[0]] * 3 + rows[1:], **options)), rel=1e-4)


def test_the_weight_of_a_parcel_is_no_row_weight(inspect):
    rows = [row | {"weight": 2.5 * n, "price": 3} for n, row in enumerate(pairs(4))]
    found = inspect(rows)
    assert (found["examples"], {max(item["weights"]) for item in found["preview"]}) == (4, {1})


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_an_objective_that_cannot_weigh_rows_refuses_them(inspect, objective):
    answers = {"answer": "red"} if objective == "grpo" else {"chosen": "red", "rejected": "blue"}
    rows = [{"prompt": f"{n}", **answers, "weight": n} for n in range(3)]
    assert inspect(rows[:2], objective=objective)["dropped"] == {"marked as bad by weight": 1}
    advice = shlex.split(refusal_of(inspect, rows, objective=objective).partition("--set ")[2])
    assert inspect(rows, objective=objective, set=advice)["dropped"] == {}


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_the_experts_balancing_loss_is_in_every_objective(train, tiny, objective):
    rows = [{"prompt": f"what is {n}", "chosen": "red", "rejected": "blue sea"} for n in range(4)]
    options = {"reward": "regex:e", "samples": 8, "max_new_tokens": 3} if objective == "grpo" else {}

    def first_step(coefficient):
        model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=coefficient)
        run = train(rows, model=model, objective=objective, method="full", steps=1, precision="fp32", **options)
        return run.events("step")[0]

    plain, some, more = map(first_step, (0.0, 1.0, 2.0))
    balance = some["loss"] - plain["loss"]
    assert balance > 0.5, "evenly used experts give the number that each token picks, 2"
    assert more["loss"] - plain["loss"] == pytest.approx(2 * balance, rel=1e-3)
    assert not torch.isclose(torch.tensor(some["grad_norm"]), torch.tensor(plain["grad_norm"]))


def as_parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def both_formats(hub):
    rows = {"train": pairs(5), "test": pairs(2)}
    files = {f"data/{split}.parquet": as_parquet(each) for split, each in rows.items()}
    files |= {f"data/{split}.csv": Path(write_csv("rows.csv", each[:-1])).read_bytes() for split, each in rows.items()}
    hub.repositories["team/rows"] = files
    return files


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("team/rows", 5),
        ("team/rows@v1", 5),
        ("hf://datasets/team/rows@v1/data/test.parquet", 2),
        ("https://huggingface.co/datasets/team/rows/blob/main/data/train.csv", 4),
        ("https://huggingface.co/datasets/team/rows/resolve/v1/data/test.csv?download=true", 1),
        ("https://huggingface.co/datasets/team/rows/tree/main", 5),
        ("https://hf.co/datasets/team/rows/tree/v1/data", 5),
        ("https://huggingface.co/datasets/team/rows/viewer/default/test?row=1", 2),
    ],
)
def test_hub_links_and_formats(inspect, hub, both_formats, name, rows):
    assert inspect(name)["rows"] == rows
    assert any(path.endswith("/revision/v1") for _, path in hub.requests) == ("v1" in name)


def test_a_link_to_something_else_is_named(inspect, hub):
    assert "is a link to a model" in refusal_of(inspect, "https://huggingface.co/team/base")


def test_a_folder_is_read_in_one_format_only_where_the_rows_would_repeat(inspect, both_formats):
    Path("clone/data").mkdir(parents=True)
    for name, content in both_formats.items():
        Path("clone", name).write_bytes(content)
    Path("own").mkdir()
    for name in ("march", "april"):
        write_csv(f"own/{name}.csv", pairs(3))
    write_jsonl("own/april.jsonl", pairs(3))
    assert (inspect("clone")["rows"], inspect("own")["rows"]) == (5, 6)


WRITTEN_OUT = {
    "guanaco": "### System: Be brief### Human: the sky### Assistant: blue### Human: the grass### Assistant: green",
    "llama 2": "<s>[INST] <<SYS>>\nBe brief\n<</SYS>>\n\nthe sky [/INST] blue </s>"
    "<s>[INST] the grass [/INST] green </s>",
    "llama 3": "<|begin_of_text|>"
    + "".join(
        f"<|start_header_id|>{role}<|end_header_id|>\n\n{said}<|eot_id|>"
        for role, said in zip(
            ["system", *["user", "assistant"] * 2], ["Be brief", "the sky", "blue", "the grass", "green"], strict=True
        )
    ),
    "zephyr": "<|system|>\nBe brief</s>\n<|user|>\nthe sky</s>\n<|assistant|>\nblue</s>\n"
    "<|user|>\nthe grass</s>\n<|assistant|>\ngreen</s>\n",
}


@pytest.mark.parametrize("text", WRITTEN_OUT.values(), ids=WRITTEN_OUT)
def test_a_conversation_in_another_models_format_trains_as_its_turns(inspect, text):
    said = [("system", "Be brief"), ("user", "the sky"), ("assistant", "blue"), ("user", "the grass")]
    turns = [{"role": role, "content": content} for role, content in [*said, ("assistant", "green")]]
    assert inspect([{"text": text}])["preview"] == inspect([{"messages": turns}])["preview"]
    for as_it_is in ({"format": "text"}, {"set": {"defaults": 2}}):
        assert inspect([{"text": text}], **as_it_is)["format"] == "text"


def test_alpacas_text_column_trains_as_its_other_columns(inspect):
    text = (
        "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
        "response that appropriately completes the request.\n\n### Instruction:\nName it\n\n### Input:\nthe sky\n\n"
        "### Response:\nblue"
    )
    columns = {"instruction": "Name it", "input": "the sky", "output": "blue"}
    assert inspect([{"text": text}])["preview"] == inspect([columns])["preview"]


@pytest.mark.parametrize("text", ["Write [INST] the sky [/INST] blue.", "### Response: blue### Instruction: sky"])
def test_a_text_that_only_has_such_marks_in_it_stays_a_text(inspect, text):
    assert inspect([{"text": text}])["format"] == "text"


def test_both_sides_of_a_pair_lose_the_same_part_of_a_long_prompt(inspect):
    row = {"prompt": "first " + "the sky " * 200 + "last", "chosen": "blue", "rejected": "green and red " * 4}
    chosen, rejected = inspect([row], objective="dpo", max_length=96)["preview"]
    assert (chosen["trained"], rejected["trained"]) == (f"blue{END}", row["rejected"] + END)
    prompt = chosen["text"].partition("blue")[0]
    assert "first" in prompt and "last" in prompt
    assert rejected["text"].startswith(prompt) and len(rejected["tokens"]) <= 96


def test_a_stray_value_among_the_winners_flags_is_named(inspect):
    Path("a.csv").write_text((INPUTS / "winner-flags.csv").read_text() + "Name a metal.,Steel.,Spruce.,N/A,0,0\n")
    with pytest.raises(InputError, match=r"line 8: winner_model_a should be 0 or 1, but is 'N/A'"):
        inspect("a.csv", objective="dpo")
