"""`predict` asks as training did, and gives the user's table back as it came."""

import csv
import datetime
import json
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from data.test_misread_files import LONG
from helpers import INPUTS, write_jsonl
from tiny import CHATML

import luthier
from luthier import InputError
from luthier.data.chat.vocabulary import Vocabulary
from luthier.generation.jobs import Job
from luthier.storage import Journal

IDS = INPUTS / "formatted-ids.xlsx"


@pytest.fixture
def run(train):
    return train(
        [{"text": f"what is {n}", "label": ("red", "blue")[n % 2]} for n in range(8)], steps=1, system="Colour:"
    )


def test_a_missing_prompt_column_is_refused_until_it_is_left_out_by_name(train):
    rows = [{"premise": f"the sky {n}", "hypothesis": "the sea", "label": ("yes", "no")[n % 2]} for n in range(8)]
    run = train(rows, prompt="premise,hypothesis", answer="label", steps=1)
    with pytest.raises(InputError, match=r"has no hypothesis.*premise \+ hypothesis.*--prompt premise$"):
        luthier.predict(run, write_jsonl("one.jsonl", [{"premise": "a"}]), "out.csv")
    with pytest.raises(InputError, match="has no premise and no hypothesis"):
        luthier.predict(run, write_jsonl("other.jsonl", [{"text": "a", "question": "b"}]), "out.csv")
    with pytest.raises(InputError, match="has no hypothesis"):
        luthier.load(run).predict([{"premise": "a"}])
    assert not list(Path().glob("out*"))
    assert luthier.predict(run, "one.jsonl", "out.csv", prompt="premise")["problems"] == 0
    late = write_jsonl("late.jsonl", [{"premise": "a"}] * 210 + rows[:1])
    assert luthier.predict(run, late, "late.csv")["prompt_columns"] == ["premise", "hypothesis"]


def test_a_workbook_s_cells_come_out_as_they_went_in(run):
    luthier.predict(run, IDS, "out.xlsx")
    given, written = (
        [
            [(cell.value, cell.number_format, cell.data_type) for cell in row[:12]]
            for row in openpyxl.load_workbook(name).active
        ]
        for name in (IDS, "out.xlsx")
    )
    assert written == given


def test_they_keep_their_values_in_other_formats(run):
    for suffix in ("parquet", "csv", "jsonl"):
        luthier.predict(run, IDS, f"out.{suffix}")
    same = {"id": "007", "zip": "00501", "amt": 1234.5678, "pct": 0.12345, "flag": True}
    typed = {"dur": datetime.timedelta(hours=30), "time": datetime.time(9, 30), "when": datetime.datetime(2024, 3, 4)}
    written = {"dur": "30:00:00", "time": "09:30:00", "when": "2024-03-04", "stamp": "2024-03-04 05:06:07"}
    assert (same | typed).items() <= pyarrow.parquet.read_table("out.parquet").to_pylist()[0].items()
    assert (same | written).items() <= json.loads(Path("out.jsonl").read_text().splitlines()[0]).items()
    as_text = {key: str(value) for key, value in same.items()} | written | {"flag": "TRUE"}
    assert as_text.items() <= next(csv.DictReader(Path("out.csv").read_text().splitlines())).items()


def test_parquet_keeps_its_types_and_class_numbers(run):
    features = {"kind": {"_type": "ClassLabel", "names": ["a", "b"]}}
    columns = {
        "text": ["what is", "the sky"],
        "kind": pa.array([1, 0], pa.int8()),
        "price": pa.array([Decimal("4.50"), None], pa.decimal128(9, 2)),
        "about": [{"a": 1, "b": None}, {"a": None, "b": None}],
        "when": pa.array([0, 10**9], pa.timestamp("s", "UTC")),
    }
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, "in.parquet")
    luthier.predict(run, "in.parquet", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").select(list(columns)) == pyarrow.parquet.read_table("in.parquet")


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ((INPUTS / "excel-export.csv").read_bytes().decode("utf-8-sig"), "utf-8-sig"),
        ("sep=|\r\nid|text\r\n1|Die Saite ist zu groß\r\n", "utf-16"),
        ("id;text\n1;Die Saite ist zu groß für die Geige\n", "cp1252"),
    ],
)
def test_a_csv_file_keeps_its_form(run, content, encoding):
    Path("in.csv").write_bytes(content.encode(encoding))
    luthier.predict(run, "in.csv", "out.csv")
    written, sign = Path("out.csv").read_bytes(), "|" if "|" in content else ";"
    assert written.startswith(content.partition("text")[0].encode(encoding))
    lines = written.decode(encoding).splitlines(keepends=True)
    for ours, theirs in zip(lines, content.splitlines(keepends=True), strict=True):
        assert ours.startswith(theirs.rstrip("\r\n"))
        assert ours.endswith("\r\n") == theirs.endswith("\r\n")
    assert 0 < float(lines[-1].split(sign)[3]) < 1


def test_confidences_get_the_decimal_comma_of_a_file_that_has_one(run):
    Path("in.csv").write_text("price;text\n4,50;the sky\n")
    luthier.predict(run, "in.csv", "out.csv")
    confidence = Path("out.csv").read_text().splitlines()[1].split(";")[3]
    assert "." not in confidence
    assert 0 < float(confidence.replace(",", ".")) < 1


def change_system(run):
    stored = run.output / "luthier.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"system": "Other:"}))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda _: {"precision": "bf16"}, r"precision \(fp32\)"),
        (change_system, "system prompt"),
        (lambda run: (run.output / "chat_template.jinja").write_text("!" + CHATML) and None, "template"),
        (lambda _: Path("mine.jinja").write_text("?" + CHATML) and None, "template"),
    ],
)
def test_answers_made_otherwise_are_never_mixed(run, monkeypatch, change, named):
    Path("prompts.txt").write_text("a\nb\nc\n")
    Path("mine.jinja").write_text(CHATML)
    own = {"template": "mine.jinja"} if "mine.jinja" in change.__code__.co_consts else {}
    options, append = {"precision": "fp32", **own}, Journal.append

    def append_one(journal, prediction):
        if len(list(journal.lines())) > 1:
            raise KeyboardInterrupt
        append(journal, prediction)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", append_one)
        luthier.predict(run, "prompts.txt", "out.csv", **options)
    luthier.generate(run, "prompts.txt", "answers.jsonl", limit=1, max_new_tokens=1, **options)
    options |= change(run) or {}
    with pytest.raises(InputError, match=f"holds unfinished predictions for another {named}"):
        luthier.predict(run, "prompts.txt", "out.csv", **options)
    with pytest.raises(InputError, match="with these settings"):
        luthier.generate(run, "prompts.txt", "answers.jsonl", max_new_tokens=1, **options)


@pytest.fixture
def tokenized(monkeypatch):
    """The lengths of the texts that are tokenized."""
    lengths, encode = [], Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda own, text: lengths.append(len(text)) or encode(own, text))
    return lengths


def test_a_huge_cell_is_refused_by_its_length(run, tokenized):
    report = luthier.predict(run, write_jsonl("in.jsonl", [{"text": "the sky " * 600_000}, {"text": "a"}]), "out.jsonl")
    assert (report["problems"], "far more than the limit" in Path("out.jsonl").read_text()) == (1, True)
    assert sum(tokenized) < 100_000


def test_predict_cuts_a_long_prompt_as_training_did(train, inspect, run, monkeypatch, tokenized):
    cutter = train(LONG, max_length=64, steps=1)
    trained = [item["tokens"][: item["weights"].index(1)] for item in inspect(LONG, max_length=64)["preview"]]
    huge = {"text": LONG[0]["text"].replace("sky and sea ", "sky and sea " * 5000)}
    model, prompts, begin = luthier.load(cutter), [], Job.__init__
    monkeypatch.setattr(
        Job, "__init__", lambda job, prompt, *others: prompts.append(prompt) or begin(job, prompt, *others)
    )
    with pytest.warns(match="middle is cut to fit 64 tokens"):
        assert [row["problem"] for row in model.predict([*LONG, huge])] == [""] * 13
    assert prompts == [*trained, trained[0]]
    assert sum(tokenized) < 500_000 < len(huge["text"])
    assert luthier.predict(run, write_jsonl("in.jsonl", [huge]), "refused.csv")["problems"] == 1
    assert luthier.predict(run, "in.jsonl", "cut.csv", overlong="cut")["problems"] == 0


def test_a_cell_that_excel_would_cut_is_refused_before_any_answer(run):
    write_jsonl("in.jsonl", [{"text": "the sky", "notes": "x" * 40_000}])
    with pytest.raises(InputError, match=r"line 1: has a cell of over 32,767"):
        luthier.predict(run, "in.jsonl", "out.xlsx")
    assert not list(Path().glob("out.*"))


@pytest.mark.parametrize("content", ["ticket_id\nT-1\n", "date,id\n2024-01-02,7\n"])
def test_an_id_is_not_taken_for_the_missing_prompt(run, content):
    Path("in.csv").write_text(content)
    with pytest.raises(InputError, match="the model's prompts were made of"):
        luthier.predict(run, "in.csv", "out.csv")
