"""A column of labels or numbers means the same however it was saved."""

import json
import random
from pathlib import Path

import pytest
from helpers import END, write_jsonl

from luthier import InputError
from luthier.tasks.regression import number_in

DRAW = random.Random(0)
SMALL = [round(DRAW.uniform(-1, 4), 3) for _ in range(40)]
LARGE = [DRAW.randrange(-200, 3000) for _ in range(40)]
PRICES = [DRAW.randrange(50_000, 300_000_000) / 100 for _ in range(40)]
GERMAN = str.maketrans(",.", ".,")


def table(cells, column="score"):
    lines = (f"The parcel number {at} came late;{cell}\n" for at, cell in enumerate(cells))
    Path("rows.csv").write_text(f"text;{column}\n" + "".join(lines), encoding="utf-8")
    return "rows.csv"


def answers(plan):
    return [item["trained"].removesuffix(END) for item in plan["preview"]]


@pytest.mark.parametrize(
    ("numbers", "spell", "column"),
    [
        (SMALL, "{:.3f}".format, "score"),
        (SMALL, lambda x: f"{x:.3f}".translate(GERMAN), "score"),
        (SMALL, lambda x: f"{x:g}".translate(GERMAN), "target"),
        (SMALL, "{:g} kg".format, "weight"),
        (SMALL, lambda x: f"{x:g}°C".translate(GERMAN), "temperature"),
        (LARGE, "{:,}".format, "price"),
        (LARGE, lambda x: f"{x:,}".translate(GERMAN), "price"),
        (PRICES, "${:,.2f}".format, "price"),
        (PRICES, lambda x: f"{x:,.2f} €".translate(GERMAN), "score"),
        (PRICES, lambda x: f"{x:,.2f}".replace(",", "\u202f").replace(".", ","), "price"),
        (PRICES, lambda x: f"{x:,.2f}".replace(",", "'"), "price"),
        ([0, *(1 + abs(x) for x in SMALL)], lambda x: f"{x:.3f}" if x else "0", "score"),
    ],
)
def test_numbers_are_read_in_the_notation_of_their_column(inspect, numbers, spell, column):
    plan = inspect(table(map(spell, numbers), column))
    assert plan["task"]["kind"] == "regression"
    assert list(map(number_in, answers(plan))) == pytest.approx(numbers)


def test_the_first_rows_notation_holds_for_the_later_ones(inspect):
    numbers = [n / 100 for n in range(100, 350)] + [3.464]
    plan = inspect(table(f"{x:g}".translate(GERMAN) for x in numbers))
    assert list(map(number_in, answers(plan))) == pytest.approx(numbers)


@pytest.mark.parametrize("step", [1, -1], ids=["rising", "falling"])
def test_a_sorted_column_that_shows_its_notation_late_is_refused(inspect, step):
    prices = list(range(700, 1300))[::step]
    with pytest.raises(InputError, match=r"line 302: price has 1\.\d+ beside \d{3},"):
        inspect(table((f"{x:,}".translate(GERMAN) for x in prices), "price"), answer="price")
    plan = inspect(table(map("{:,}".format, prices), "price"), answer="price")
    assert list(map(number_in, answers(plan))) == prices


def test_commas_that_could_be_either_are_named(inspect):
    plan = inspect(table(f"{1 + abs(x):.3f}".translate(GERMAN) for x in SMALL), task="regression")
    assert any("are read as thousands" in each for each in plan["warnings"])


@pytest.mark.parametrize(
    ("cells", "column"),
    [
        ([f"{n % 5 + 1} stars" for n in range(40)], "rating"),
        ([f"{n} years" for n in range(0, 80, 2)], "output"),
        ([f"{n}.500" if n % 2 else f"{n + 100}" for n in range(1, 41)], "answer"),
        ([f"{n % 9 + 1}.100" if n % 2 else "100" for n in range(40)], "category"),
        ([f"{3 * n} {'kg' if n % 2 else 'g'}" for n in range(40)], "mass"),
    ],
)
def test_labels_and_written_answers_stay_as_typed(inspect, cells, column):
    assert answers(inspect(table(cells, column), answer=column)) == cells


@pytest.mark.parametrize("column", ["label", "target"])
def test_a_label_is_the_same_with_a_decimal_zero(inspect, column):
    plan = inspect(table((f"{n % 2}{'.0' * (n % 3 == 0)}" for n in range(40)), column))
    assert answers(plan) == [str(n % 2) for n in range(40)]


def test_held_out_labels_take_the_spelling_of_the_trained_ones(train):
    floats = write_jsonl("test.jsonl", [{"text": f"Another one, {n}", "label": float(n % 2)} for n in range(12)])
    run = train(table([n % 2 for n in range(40)], "label"), eval_data=floats, eval_rows=None, steps=1)
    assert [each["label"] for each in run.result["task"]["per_label"]] == ["0", "1"]
    assert "lack" not in json.dumps(run.events("plan")[0]["warnings"])


def test_a_comma_in_the_name_of_a_tag_s_column_makes_no_second_tag(inspect):
    lines = (f"The parcel number {n} came late,{n % 2},{int(n % 3 == 0)}\n" for n in range(30))
    Path("rows.csv").write_text('text,"Shipping, delivery",Fees\n' + "".join(lines))
    with pytest.raises(InputError, match="--answer 2,Fees"):
        inspect("rows.csv")
    plan = inspect("rows.csv", answer="2,Fees")
    assert answers(plan)[:4] == ["Fees", "Shipping delivery", "(none)", "Fees, Shipping delivery"]
    assert not any("No row is marked" in each for each in plan["warnings"])


def test_word_breaks_make_no_second_label_and_a_likely_slip_is_named(inspect):
    usual = ["card_arrival", "pin_blocked", "A", "A-", "level 10"] * 6
    plan = inspect(table([*usual, "Card arrival", "pin-blocked", "card_arival", "level 11"], "label"))
    assert answers(plan) == [*usual, "card_arrival", "pin_blocked", "card_arival", "level 11"]
    (warning,) = (each for each in plan["warnings"] if "typing errors" in each)
    assert warning.endswith(": 'card_arival' (1 row) for 'card_arrival'.")
    (note,) = (each for each in plan["warnings"] if "several ways" in each)
    assert note.endswith("(2 rows; first: rows.csv, line 32: 'Card arrival' as 'card_arrival').")


def test_a_tag_that_is_respelt_is_named(inspect):
    plan = inspect(table([*["fees, late", "late", "fees"] * 8, "Fees, Late"], "tags"))
    assert answers(plan)[-1] == "fees, late"
    (note,) = (each for each in plan["warnings"] if "several ways" in each)
    assert note.endswith("(1 row; first: rows.csv, line 26: 'Fees' as 'fees').")
