"""Every way of saving the same rows gives the same rows."""

import csv
import gzip
import io
import json
import re
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from helpers import chat
from hypothesis import given
from hypothesis import strategies as st

from luthier import InputError
from luthier.data.readers import json_rows, text
from luthier.data.readers.any_file import read_rows
from luthier.data.readers.data_file import DataFile
from luthier.data.rows import MAX_ROW_CHARACTERS, Tally
from luthier.recipe.schema import Data

ROWS = [
    {"prompt": 'Café, "naïve"; yes', "answer": "007"},
    {"prompt": "two\nlines", "answer": "NA"},
    {"prompt": " 1.50", "answer": "TRUE"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(
        [rows[0], *(map(row.get, rows[0]) for row in rows)]
    )
    return buffer.getvalue()


def read(name, content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = list(read_rows(DataFile.local(Path(name)), Data(**settings), Tally()))
    return [f"{row.place}: {row.problem}" if row.problem else row.fields for row in rows]


SAVED = {
    "plain.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table(delimiter="\t").encode("utf-16"),
    "unmarked.csv": table().encode("utf-16-le"),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Export of March, all teams\n".replace(",", "") + "\n" + table(),
    "padded-title.csv": "Export;\n;\n" + table(delimiter=";"),
    "blanks.csv": "\n" + table().replace("007\n", "007\n\n,\n") + "\n\n",
    "spaces.csv": table().replace("prompt,answer", " prompt , answer,"),
    "tabs.tsv": table(delimiter="\t"),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "lines.jsonl": LINES,
    "lines.json": "\ufeff" + LINES.replace("}\n", "}\r\n\r\n"),
    "lines.txt": LINES,
    "zipped.jsonl.gz": gzip.compress(LINES.encode("utf-16")),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}, indent=1),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "by-id.json": json.dumps({f"id{n}": row for n, row in enumerate(ROWS)}),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_files_as_people_save_them(name):
    assert read(name, SAVED[name]) == ROWS


def test_binary_formats():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), "a.arrow")
    torch.save(ROWS, "a.pt")
    workbook = openpyxl.Workbook()
    for cells in (["A title"], [], list(ROWS[0]), *(list(row.values()) for row in ROWS)):
        workbook.active.append(cells)
    workbook.save("a.xlsx")
    assert [read(f"a.{kind}") for kind in ("parquet", "arrow", "pt", "xlsx")] == [ROWS] * 4


def test_workbook_cells_read_as_shown():
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for cells in (["a", "b", "c", "d"], [7, 0.25, 1.5, 4.0], ["=1+1", 1, 1, 1]):
        sheet.append(cells)
    sheet["A2"].number_format, sheet["B2"].number_format, sheet["C2"].number_format = "000", "0%", "0.00"
    workbook.save("a.xlsx")
    first, second = read("a.xlsx")
    assert first == {"a": "007", "b": "25%", "c": "1.50", "d": "4"}
    assert "row 3: the formula in A3 has no result" in second


def test_one_object_is_one_row():
    for row in (ROWS[0], chat("a", "b"), {"input_ids": [1, 2], "labels": [3, 4]}):
        assert read("one.json", json.dumps(row, indent=1)) == [row]


def test_tsv_without_quoting_keeps_its_quotes():
    assert read("a.tsv", 'q\ta\n"Hi" she said\t5"\n"open\tb\n') == [
        {"q": '"Hi" she said', "a": '5"'},
        {"q": '"open', "a": "b"},
    ]


def test_rows_gain_no_keys_from_each_other():
    rows = [{"call": {"arguments": {"x": 1}}}, {"call": {"arguments": {"y": "b"}}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert read("a.parquet") == read("a.json", json.dumps(rows)) == rows


def test_class_numbers_become_their_names(trained):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    rows.to_parquet("a.parquet")
    assert trained("a.parquet") == trained(rows) == ["yes<|im_end|>", "no<|im_end|>"]


class RunsCode:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_a_pickle_is_never_run():
    torch.save([RunsCode()], "a.pt")
    with pytest.raises(InputError, match="could run code"):
        read("a.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "q,a\n1,2\n3,4,5\n", "line 3: has 3 cells, but the header has 2"),
        ("a.csv", "q,a\n1,2\n3\n", "line 3: has 1 cells"),
        ("a.csv", 'q,a\n1,"2\n3,4\n5,6\n', "line 2: has a quotation mark that is not closed"),
        ("a.csv", "q,a,q\n1,2,3\n", "two columns are called 'q'"),
        ("a.csv", "text\nHello, world\nand, more\n", "line 2: has 2 cells"),
        ("a.csv", "q,a\nПривет,мир\n".encode() + b"\xff,x\n", "line 3: q is not valid UTF-8"),
        ("a.csv", bytes(range(256)) * 4 + bytes(99), "is binary"),
        ("a.jsonl", '{"q": "1", "a": "2"}\n{"q": "1", "a": \n', "line 2: is not valid JSON"),
        ("a.jsonl", '{"q": "1", "a": "2", "a": "3"}\n', "line 1: has the field a twice"),
        ("a.jsonl", "[" * 70 + "]" * 70 + "\n", "nested deeper"),
        ("a.json", "[" * 100_000, "nested deeper"),
        ("a.json", '[\n{"q": "1", "a": "2"},\n{"q": "1", "a": "2"}\n', "line 4: the file ends inside the list"),
        ("a.json", '[\n{"q": "1", "a": "2"},\n{"q": 1 2}]', "line 3: is not valid JSON"),
        ("a.jsonl", lambda: json.dumps({"text": "x" * MAX_ROW_CHARACTERS}), "longer than the limit"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.parquet", "text", "cannot be read as .parquet"),
        ("a.xlsx", "text", "cannot be read as .xlsx"),
        ("a.csv", "", "has no rows"),
        ("a.odt", "x", "cannot read this type"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damage_is_named(inspect, name, content, message):
    content = content() if callable(content) else content
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=f"{name}.*{re.escape(message)}"):
        inspect(name)


def test_a_named_encoding_is_used():
    assert read("a.csv", "q,a\nПривет,мир\n".encode("cp1251"), encoding="cp1251") == [{"q": "Привет", "a": "мир"}]


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=15).map(lambda cell: f"{cell}.")
TABLES = st.lists(st.fixed_dictionaries({"prompt": CELLS, "answer": CELLS}), min_size=1, max_size=6)


@given(TABLES, st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_table_survives_csv(rows, delimiter, encoding):
    assert read("a.csv", table(rows, delimiter=delimiter).encode(encoding)) == rows


@given(TABLES, st.integers(1, 40), st.sampled_from([None, 1]))
def test_any_array_survives_any_chunk_size(monkeypatch, rows, chunk, indent):
    monkeypatch.setattr(json_rows, "CHUNK", chunk)
    assert read("a.json", json.dumps(rows, indent=indent, ensure_ascii=False)) == rows


@given(st.text("ab \n", min_size=1, max_size=80), st.integers(4, 30))
def test_a_text_read_in_parts_loses_nothing(monkeypatch, content, size):
    monkeypatch.setattr(text, "PART_CHARACTERS", size)
    assert "".join(row["text"] for row in read("a.md", f"x{content}", format="text")) == f"x{content}"


def test_a_space_after_every_separator_is_layout():
    assert read("a.csv", 'q, a\n"x, y", "z"\n') == [{"q": "x, y", "a": "z"}]
