"""Every layout of pairs and thumbs gives the tokens that the plainest one does."""

import csv
import json
from pathlib import Path

import pytest
from helpers import END, chat, write_jsonl
from tiny import make_model, make_tokenizer

from luthier import InputError
from luthier.recipe.loading import load_recipe
from luthier.training.plan import plan_data

Q, GOOD, BAD = "what is the sky", "blue", "red sea"
USER, GOOD_TURN, BAD_TURN = (
    {"role": role, "content": text} for role, text in (("user", Q), ("assistant", GOOD), ("assistant", BAD))
)
PLAIN = {"prompt": Q, "chosen": GOOD, "rejected": BAD}
LAYOUTS = {
    "turns": [{"prompt": [USER], "chosen": [GOOD_TURN], "rejected": [BAD_TURN]}],
    "implicit turns": [{"chosen": [USER, GOOD_TURN], "rejected": [USER, BAD_TURN]}],
    "prompt beside whole turns": [{"prompt": Q, "chosen": [USER, GOOD_TURN], "rejected": [USER, BAD_TURN]}],
    "sharegpt": [
        {
            "conversations": [{"from": "human", "value": Q}],
            "chosen": {"from": "gpt", "value": GOOD},
            "rejected": {"from": "gpt", "value": BAD},
        }
    ],
    "openai": [{"input": {"messages": [USER]}, "preferred_output": [GOOD_TURN], "non_preferred_output": [BAD_TURN]}],
    "hh": [{side: f"\n\nHuman: {Q}\n\nAssistant: {PLAIN[side]}" for side in ("chosen", "rejected")}],
    "hh with a prompt": [{"prompt": f"\n\nHuman: {Q}\n\nAssistant:", "chosen": f" {GOOD}", "rejected": f" {BAD}"}],
    "alpaca": [{"instruction": Q, "input": "", "output": "green", "rejected": BAD, "chosen": GOOD}],
    "other words": [{"Question": Q, "Bad Answer": BAD, "Good Answer": GOOD}],
    "scored objects": [{"prompt": Q, "completions": [{"response": BAD, "score": 2}, {"response": GOOD, "score": 4.5}]}],
    "ranked objects": [{"prompt": Q, "answers": [{"answer": BAD, "rank": 2}, {"answer": GOOD, "rank": 1}]}],
    "two lists": [{"prompt": Q, "responses": [BAD, GOOD], "scores": [-1, 0]}],
    "numbered scores": [{"prompt": Q, "answer_1": BAD, "score_1": "3,5", "answer_2": GOOD, "score_2": "10"}],
    "a winner": [{"prompt": Q, "response_a": BAD, "response_b": GOOD, "winner": "model_b"}],
    "a row each": [{"id": 1, "prompt": Q, "answer": BAD, "rank": 2}, {"id": 2, "prompt": Q, "answer": GOOD, "rank": 1}],
    "thumbs": [{"prompt": Q, "completion": BAD, "label": False}, {"prompt": Q, "completion": GOOD, "label": True}],
    "an end token": [PLAIN | {"chosen": GOOD + END}],
}


def sides(plan):
    return [(each["side"], each["text"], each["trained"]) for each in plan["preview"]]


def as_csv(rows):
    with Path("rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    return "rows.csv"


@pytest.mark.parametrize("form", [list, as_csv])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_plain_pair(inspect, layout, form):
    prompt = f"<|im_start|>user\n{Q}{END}\n<|im_start|>assistant\n"
    expected = [(side, f"{prompt}{PLAIN[side]}{END}\n", PLAIN[side] + END) for side in ("chosen", "rejected")]
    assert sides(inspect(form(LAYOUTS[layout]), objective="dpo")) == expected


def test_two_columns_can_be_named(inspect):
    rows = [{"prompt": Q, "draft": BAD, "edited": GOOD}]
    with pytest.raises(InputError, match="--answer BETTER,WORSE"):
        inspect(rows, objective="dpo")
    assert sides(inspect(rows, objective="dpo", answer="edited,draft")) == sides(inspect([PLAIN], objective="dpo"))


def test_only_what_follows_the_parting_is_scored_and_tools_are_kept(inspect):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    row = {
        "input": chat("yes", "no", Q) | {"tools": tools},
        "preferred_output": [GOOD_TURN],
        "non_preferred_output": [BAD_TURN],
    }
    early = {"chosen": chat(Q, GOOD, "yes", "no")["messages"], "rejected": chat(Q, BAD)["messages"]}
    (_, text, trained), _ = sides(inspect([row], objective="dpo"))
    assert (trained, "weather" in text) == (GOOD + END, True)
    assert [each[2] for each in sides(inspect([early], objective="dpo"))] == [f"{GOOD}{END}no{END}", BAD + END]


def test_texts_without_a_prompt_are_compared_after_their_common_words(inspect):
    plan = inspect([{"chosen": "the sky is blue", "rejected": "the sky is black"}], objective="dpo")
    assert [each[2] for each in sides(plan)] == [f" blue{END}", f" black{END}"]


def test_several_answers_give_every_pair_that_differs(inspect):
    row = {"prompt": Q, "answers": ["red", "blue", "green", "sea"], "scores": [1, 3, 2, 1]}
    found = [each[2].removesuffix(END) for each in sides(inspect([row], objective="dpo"))]
    assert list(zip(found[::2], found[1::2], strict=True)) == [
        *[("blue", other) for other in ("green", "red", "sea")],
        *[("green", other) for other in ("red", "sea")],
    ]


def test_both_sides_have_one_boundary(inspect, tmp_path):
    model = make_model(tmp_path / "m", tokenizer=make_tokenizer("{{ messages[0].content }}"))
    Path("prompt.json").write_text(
        json.dumps({"variables": ["prompt"], "default": "prompt", "prompt": "{prompt} Colour: "})
    )
    plan = inspect(
        [{"prompt": Q, "chosen": "red", "rejected": "7"}], objective="dpo", model=model, template="prompt.json"
    )
    prompts = [each["tokens"][: each["weights"].index(1)] for each in plan["preview"]]
    assert prompts[0] == prompts[1]
    assert [each["trained"] for each in plan["preview"]] == [f" red{END}", f" 7{END}"]


def test_pairs_that_teach_nothing_are_dropped_and_odd_ones_are_counted(inspect):
    long = "the sea is " * 30
    rows = [
        PLAIN,
        PLAIN,
        PLAIN | {"chosen": BAD, "rejected": GOOD},
        PLAIN | {"rejected": GOOD},
        PLAIN | {"rejected": ""},
        {"prompt": "yes", "chosen": long + "blue", "rejected": long + "red"},
        {"prompt": "no", "chosen": long, "rejected": 4},
    ]
    plan = inspect(rows, objective="dpo", max_length=40)
    assert plan["dropped"] == {
        "its two answers are the same": 1,
        "no answer": 1,
        "cutting to --max-length 40 makes its two sides equal": 1,
    }
    assert plan["feedback"] == {
        "pairs": 4,
        "good": 0,
        "bad": 0,
        "repeated": 1,
        "contradictory": 3,
        "chosen_is_longer": 0.5,
    }
    assert plan["truncated"] == 1
    different = {"chosen": chat("yes", GOOD)["messages"], "rejected": chat("no", BAD)["messages"]}
    assert inspect([*LAYOUTS["implicit turns"], different], objective="dpo")["dropped"] == {
        "its two sides have different prompts": 1
    }


@pytest.mark.parametrize("stream", [False, True])
def test_no_held_out_prompt_is_trained_on(tiny, stream):
    rows = [{"prompt": f"what is {n % 5}", "chosen": f"blue {n}", "rejected": "red"} for n in range(40)]
    options = {
        "data": write_jsonl("rows.jsonl", rows),
        "model": tiny(),
        "objective": "dpo",
        "eval_rows": 2,
        "stream": stream,
    }
    (plan,) = plan_data(load_recipe(None, options), lambda _: None)

    def prompts(groups):
        return {each.tokens[: each.trained[0]].tobytes() for group in groups for each in group.examples}

    held, trained = prompts(plan.corpus.held_out), prompts(group for step in plan.sampled_steps for group in step)
    assert (bool(held), held & trained, len(held | trained)) == (True, set(), 5)


@pytest.mark.parametrize("thumbs", [(True, False), ("Up", "down"), ("👍", "👎"), ("1", "0"), ("TRUE", "FALSE")])
def test_thumbs_are_read_however_they_are_written(inspect, thumbs):
    rows = [chat("yes", "no", Q, answer) | {"label": thumb} for answer, thumb in zip((GOOD, BAD), thumbs, strict=True)]
    assert [each[::2] for each in sides(inspect(rows, objective="kto"))] == [("good", GOOD + END), ("bad", BAD + END)]


@pytest.mark.parametrize(
    "marks", [("kto", "feedback", "up", "down"), ("dpo", "vote", "👍", "👎"), ("dpo", "score", 5, 2)]
)
@pytest.mark.parametrize("cell", ["", "N/A", None, "absent"])
def test_answers_that_nobody_rated_are_dropped_and_counted(inspect, marks, cell):
    objective, column, good, bad = marks
    rated = [{"prompt": Q, "answer": GOOD, column: good}, {"prompt": Q, "answer": BAD, column: bad}]
    unrated = [{"prompt": Q, "answer": f"green {n}"} | ({} if cell == "absent" else {column: cell}) for n in range(20)]
    plan = inspect(unrated + rated, objective=objective)
    assert plan["dropped"] == {"its answer is not rated": 20}
    assert sides(plan) == sides(inspect(rated, objective=objective))


def test_what_is_not_feedback_or_is_unclear_is_refused_with_its_place(inspect, cli, tiny):
    with pytest.raises(InputError, match="does not say which answers are better"):
        inspect([{"prompt": Q, "answer": GOOD}], objective="kto")
    scored = [*LAYOUTS["two lists"], {"prompt": Q, "responses": [BAD, GOOD], "scores": [1, "high"]}]
    with pytest.raises(InputError, match="line 2: scores should be a number"):
        inspect(write_jsonl("rows.jsonl", scored), objective="dpo")
    _, out, _ = cli("inspect", write_jsonl("pairs.jsonl", [PLAIN]), "--model", tiny(), "--objective", "DPO")
    assert ("(chosen)" in out, "(rejected)" in out, "1 pair, with the longer answer chosen in 0%" in out) == (True,) * 3
    assert "--objective dpo" in " ".join(inspect([PLAIN])["warnings"])


@pytest.mark.parametrize("answers", [("Yes", "No"), (42, 7), (1, 0)], ids=str)
def test_answers_may_look_like_marks(inspect, answers):
    plan = inspect([dict(zip(PLAIN, (Q, *answers), strict=True))], objective="dpo")
    assert [each["trained"] for each in plan["preview"]] == [f"{answer}{END}" for answer in answers]


def test_a_row_s_reasoning_stays_with_its_answer(inspect):
    rows = [{"prompt": Q, "reasoning": f"think {n}", "answer": text, "score": n} for n, text in enumerate((BAD, GOOD))]
    alone = [inspect([{key: row[key] for key in ("prompt", "reasoning", "answer")}])["preview"][0] for row in rows]
    assert "think 0" in alone[0]["text"]
    texts = [each["text"] for each in inspect(rows, objective="dpo")["preview"]]
    assert texts == [each["text"] for each in reversed(alone)]


def test_an_input_that_comes_late_tells_prompts_apart(inspect):
    rows = [{"instruction": f"what is {n // 2}", "answer": f"blue {n}", "score": n} for n in range(210)]
    rows += [{"instruction": Q, "input": f"sea {n // 2}", "answer": f"red {n}", "score": n} for n in range(4)]
    assert inspect(rows, objective="dpo")["feedback"]["pairs"] == 107


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"prompt": Q, "response1": GOOD, "response2": BAD, "preference": -1}], "cannot tell which answer wins"),
        ([{"prompt": Q, "responses": [GOOD, BAD], "scores": ["1,200", "950"]}], "thousands or decimals"),
        ([{"prompt": Q, "answer": f"blue {n}", "score": n} for n in range(17)], "line 17.* limit of 16"),
    ],
)
def test_a_rating_that_could_be_misread_is_refused(inspect, rows, cause):
    with pytest.raises(InputError, match=cause):
        inspect(write_jsonl("rows.jsonl", rows), objective="dpo")


def test_a_neutral_rating_is_no_thumb_down(inspect):
    rows = [{"prompt": Q, "answer": answer, "rating": n} for n, answer in enumerate((BAD, "green", GOOD), -1)]
    good = {each["trained"] for each in inspect(rows, objective="kto", rows=9)["preview"] if each["side"] != "bad"}
    assert "green" + END in good


def test_what_is_done_to_a_rejected_answer_is_said(inspect):
    warnings = inspect([PLAIN, PLAIN | {"rejected": {"colour": "red"}}], objective="dpo")["warnings"]
    assert "A worse answer holds a list or object" in " ".join(warnings)


@pytest.mark.parametrize("first", [{}, {"objective": "orpo", "eval": {"rows": 0}}], ids=str)
def test_an_earlier_stage_leaves_out_what_the_last_one_holds_out(tiny, first):
    rows = write_jsonl("rows.jsonl", [PLAIN | {"prompt": f"what is {n}"} for n in range(30)])
    stages = [first, {"objective": "dpo", "eval": {"rows": 10}}]
    earlier, last = plan_data(load_recipe(None, {"data": rows, "model": tiny()}, {"stages": stages}), lambda _: None)
    trained = {group.examples[0].tokens.tobytes() for step in earlier.sampled_steps for group in step}
    assert len(trained) == earlier.corpus.per_epoch
    assert trained.isdisjoint(group.examples[0].tokens.tobytes() for group in last.corpus.held_out)
    assert "whose prompts the last stage holds out" in " ".join(earlier.describe()["warnings"])


def test_rated_answers_point_to_dpo_unless_a_later_stage_does_that(inspect, tmp_path):
    rows = [{"prompt": f"q{n}", "response_a": "red", "response_b": "blue", "winner": "a"} for n in range(4)]
    with pytest.raises(InputError, match="--objective dpo"):
        inspect(rows)
    pairs = [{"prompt": f"q{n}", "chosen": "red", "rejected": "blue"} for n in range(4)]
    said = " ".join(inspect(pairs, set={"stages": [{}, {"objective": "dpo"}]})["warnings"])
    assert "the rejected one is not" in said
    assert "--objective" not in said
