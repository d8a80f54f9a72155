"""Which rows are held out."""

import random

import pytest
from helpers import INPUTS, chat, write_jsonl
from tiny import CHATML, make_model, make_tokenizer

from luthier.api.common import build_recipe
from luthier.training.plan import plan_data

LABELS = ("red", "blue", "green", "sky", "sea")


def labelled(numbers, labels=LABELS):
    return [{"prompt": f"what is {n}", "answer": labels[n % len(labels)]} for n in numbers]


@pytest.fixture
def plans(tiny):
    def plan(data, settings=(), **options):
        return plan_data(build_recipe(data, None, settings, {"model": tiny()} | options), lambda _: None)

    return plan


@pytest.fixture
def held(plans):
    """The texts of the rows that are kept from training."""

    def texts(*arguments, **options):
        plan = plans(*arguments, **options)[-1]
        return [plan.decoder.texts(group) for group in plan.corpus.scorable]

    return texts


def test_rows_stay_on_their_side_as_the_file_changes(held):
    rows = labelled(range(600))
    first = set(held(rows))
    assert 90 < len(first) < 150
    assert {row for row in held(labelled(range(660))) if int(row.message.split()[-1]) < 600} == first
    assert set(held(rows[1:])) == {row for row in first if row.message != "what is 0"}
    assert set(held(random.Random(0).sample(rows, len(rows)), seed=5)) == first


def test_a_much_larger_file_holds_out_no_row_that_a_smaller_one_trained(held):
    large = held(labelled(range(5000)))
    assert 350 < len(large) < 650
    assert {row for row in large if int(row.message.split()[-1]) < 600} < set(held(labelled(range(600))))


def test_the_split_follows_the_prompt_as_it_was_written(held, tmp_path):
    rows = labelled(range(200))
    first = {row.message for row in held(rows)}
    other_model = make_model(tmp_path / "other", tokenizer=make_tokenizer("!" + CHATML))
    as_chats = [chat(row["prompt"], row["answer"], system="Answer.") for row in rows]
    assert {row.message for row in held(as_chats, model=other_model)} == first
    shouted = [row | {"prompt": f" {row['prompt'].upper()}"} for row in rows]
    assert {row.message.lower() for row in held(shouted)} == first
    instructions = [{"instruction": row["prompt"], "output": row["answer"]} for row in rows]
    assert {row.message for row in held(instructions, template="alpaca")} == first


@pytest.mark.parametrize("eval_rows", [None, 5])
@pytest.mark.parametrize("start", range(0, 90, 30))
def test_every_label_is_on_both_sides_where_it_can_be(plans, start, eval_rows):
    (plan,) = plans([*labelled(range(start, start + 15)), {"prompt": "the sky", "answer": "word"}], eval_rows=eval_rows)
    sides = plan.corpus.held_out, plan.corpus.training_groups(100)
    held, trained = ({plan.decoder.texts(group).answer for group in side} for side in sides)
    assert (held, trained) == ({*LABELS}, {*LABELS, "word"})


def test_repeated_rows_stay_together_and_count_once(plans, held):
    rows = labelled(range(80))
    assert sorted(held(rows * 4)) == sorted(held(rows))
    (plan,) = plans(rows * 4)
    assert plan.corpus.per_epoch == 4 * (80 - len(plan.corpus.scorable))


def test_a_prompt_that_opens_a_longer_conversation_is_not_scored(held):
    rows = [chat(f"what is {n}", "red") for n in range(40)] + [
        chat(f"what is {n}", "red", "and?", "sky") for n in range(40)
    ]
    assert {row.message for row in held(rows)} == {"and?"}


@pytest.mark.parametrize("length", [{}, {"steps": 500}], ids=["counted", "uncounted"])
def test_a_sorted_stream_is_split_as_stored_data_is(plans, held, length):
    rows = sorted(labelled(range(3000)), key=lambda row: row["answer"])
    path = write_jsonl("sorted.jsonl", rows + rows[:50])
    assert held(path, stream=True, **length) == held(path, **length)
    corpus = plans(path, stream=True, **length)[0].corpus
    trained = {group.key for block in corpus.feed.blocks(corpus.tally) for group in corpus.feed.trained_in(block)}
    assert len(trained | {group.key for group in corpus.scorable}) == len(trained) + len(corpus.scorable) == 3000


def test_a_short_run_scores_fewer_rows_and_the_plan_says_how_sure_it_will_be(inspect):
    rows = labelled(range(1000))
    long, short = (inspect(rows, eval_rows=None, steps=steps) for steps in (5000, 10))
    assert (long["held_out"] > 150, short["held_out"]) == (True, 40)
    assert "it scores 40 of the" in " ".join(short["warnings"])
    assert short["task"]["margin_of_error"] == pytest.approx(0.148, abs=1e-3)  # Wilson's interval of 20 in 40.


def test_conversations_with_one_opening_are_split_by_all_that_was_asked(inspect):
    plan = inspect(INPUTS / "ask-then-call.jsonl", eval_rows=None)
    assert (plan["task"]["kind"], plan["held_out"] >= 3) == ("tool_calls", True)


def test_too_few_prompts_are_said_to_be_so(inspect):
    plan = inspect(labelled(range(3)) * 30, eval_rows=None)
    assert (plan["held_out"], "too few different prompts" in " ".join(plan["warnings"])) == (0, True)
