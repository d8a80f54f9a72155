"""Hold-out, order, mixing, streams and the cache."""

from itertools import islice
from pathlib import Path

import pytest
from helpers import chat, write_jsonl
from tiny import CHATML, make_model, make_tokenizer

from luthier import InputError
from luthier.api.common import build_recipe
from luthier.data.corpus import parsing, store
from luthier.data.corpus.feeds import Cursor
from luthier.data.readers import text
from luthier.sequences.rows import examples_of
from luthier.training.plan import plan_data


def numbered(numbers):
    return [{"input_ids": [5, number // 100, number % 100]} for number in numbers]


def number(group):
    (item,) = group.examples
    return int(item.tokens[1] * 100 + item.tokens[2])


@pytest.fixture
def corpus(tiny):
    def prepare(data, settings=(), **options):
        recipe = build_recipe(data, None, settings, {"model": tiny(), "eval_rows": 0} | options)
        return plan_data(recipe, lambda _: None)[0].corpus

    return prepare


def seen(corpus, steps, batch_size=1):
    return [number(item) for examples, _ in islice(corpus.feed.steps(batch_size, Cursor()), steps) for item in examples]


def test_one_prompt_with_two_answers_stays_on_one_side(inspect):
    plan = inspect([chat(f"q{n}", answer) for n in range(50) for answer in "ab"], eval_rows=20)
    assert (plan["held_out"], plan["eval_overlap"]) == (20, 0)


def test_overlap_with_given_held_out_data_is_reported(inspect):
    plan = inspect([chat("a", "b"), chat("c", "d")], eval_data=[chat("a", "x"), chat("e", "f")], eval_rows=None)
    assert plan["eval_overlap"] == 1
    assert "1 of 2 held-out" in plan["warnings"][0]


def test_orders(corpus):
    rows = [row | {"level": level} for row, level in zip(numbered(range(5)), ["10", 9, 2.5, "9", 1], strict=True)]
    assert seen(corpus(rows, order="file"), 7) == [0, 1, 2, 3, 4, 0, 1]
    assert seen(corpus(rows, order="by:level"), 5) == [4, 2, 1, 3, 0]
    shuffled = seen(corpus(numbered(range(30))), 60)
    assert sorted(shuffled[:30]) == sorted(shuffled[30:]) == list(range(30))
    assert list(range(30)) != shuffled[:30] != shuffled[30:]
    with pytest.raises(InputError, match="Did you mean level"):
        corpus(rows, order="by:levl")


@pytest.mark.parametrize("stream", [False, True])
def test_a_mix_follows_its_weights_and_loses_no_row(corpus, stream):
    sources = [
        {"path": write_jsonl("a.jsonl", numbered(range(10))), "weight": 3},
        {"path": write_jsonl("b.jsonl", numbered(range(100, 130))), "weight": 1},
    ]
    drawn = seen(corpus(None, {"data.sources": sources}, order="file", stream=stream), 120)
    assert [sum(each < 100 for each in drawn[start : start + 8]) for start in range(0, 80, 8)] == [6] * 10
    assert set(drawn) == {*range(10), *range(100, 130)}


def test_a_stream_with_steps_is_not_read_to_its_end(corpus, monkeypatch):
    path = write_jsonl("long.jsonl", numbered(range(6000)))
    with Path(path).open("a") as file:
        file.write("not json\n")
    assert len(set(seen(corpus(path, stream=True, steps=5), 5, 16))) == 80


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["rows", "long text"])
def test_any_cursor_continues_the_same_sequence(corpus, monkeypatch, stream, kind):
    monkeypatch.setattr(parsing, "BATCH_ROWS", 2)
    monkeypatch.setattr(text, "PART_CHARACTERS", 20)
    Path("book.txt").write_text(" ".join(f"w{n}" for n in range(80)))
    feed = corpus(numbered(range(29)) if kind == "rows" else "book.txt", stream=stream, max_length=12).feed

    def following(cursor, count):
        return [
            ([item.tokens.tolist() for item in examples_of(step)], after)
            for step, after in islice(feed.steps(3, cursor), count)
        ]

    unbroken = following(Cursor(), 25)
    assert unbroken[-1][1].epoch > 0
    for done, (_, cursor) in enumerate(unbroken[:-3], 1):
        assert following(cursor, 3) == unbroken[done : done + 3]


def test_a_text_read_in_parts_predicts_every_token_once(trained, monkeypatch):
    monkeypatch.setattr(text, "PART_CHARACTERS", 25)
    content = " ".join(f"é{n}" for n in range(60)).replace("é", "w")
    Path("book.txt").write_text(content)
    assert "".join(trained("book.txt", max_length=10)) == content[1:] + "<|im_end|>"


def test_the_cache_is_used_and_is_never_stale(inspect, monkeypatch, tmp_path):
    builds, build = [], store._build
    monkeypatch.setattr(store, "_build", lambda *arguments: builds.append(build(*arguments)))

    def text_of(**options):
        return inspect("unique.jsonl", **options)["preview"][0]["text"]

    write_jsonl("unique.jsonl", [chat("a", "b")])
    assert (text_of() == text_of(seed=1), len(builds)) == (True, 1)
    write_jsonl("unique.jsonl", [chat("a", "c")])
    assert "\nc<" in text_of()
    assert "sys" in text_of(system="sys")
    assert text_of(model=make_model(tmp_path / "m", tokenizer=make_tokenizer("!" + CHATML))).startswith("!")
    for file in store.cache_folder("examples").glob("*/tokens"):
        file.write_bytes(b"")
    assert "\nc<" in text_of()
