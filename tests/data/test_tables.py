"""Tables, texts and archives as people really save them."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch
from data.test_readers import LINES, ROWS, read
from helpers import END, INPUTS, offered_flags, shared

from luthier import InputError
from luthier.data.readers import json_rows
from luthier.data.readers.data_file import zstd
from luthier.data.readers.workbook import show_date, show_number
from luthier.data.rows import MAX_ROW_CHARACTERS
from luthier.data.shapes.shape import embedded_json
from luthier.web.workspace import Workspace


def test_a_late_quotation_mark_merges_no_rows():
    header, *lines = (INPUTS / "late-quote.tsv").read_text().splitlines()
    expected = [dict(zip(header.split("\t"), line.split("\t"), strict=True)) for line in lines]
    assert read(INPUTS / "late-quote.tsv") == expected


def test_quotation_marks_that_swallow_rows_of_a_csv_are_reported(inspect):
    Path("a.csv").write_text('q,a\n"Stradivari made it,no\nSay one,1\nIs it 14",yes\n')
    assert "line 2: quotation marks join 3 lines" in inspect("a.csv")["warnings"][0]


def test_quotation_marks_that_swallow_labelled_rows_are_refused_until_they_are_confirmed(inspect):
    Path("a.csv").write_text('q,a\nIs it?,yes\nWas it?,no\n"Stradivari made it,no\nSay so,yes\nIs it 14",yes\n')
    with pytest.raises(InputError, match="line 4: quotation marks join 3 lines"):
        inspect("a.csv")
    assert len(inspect("a.csv", set={"data.quote": '"'})["preview"]) == 3


@pytest.mark.parametrize("totals", ["Total,,7", 'Grand total:,2,"$1,207.00"'])
def test_a_row_of_totals_is_dropped(inspect, totals):
    Path("a.csv").write_text(f"context,question,answer\nThe shop,How many?,7\nThe shop,And?,1200\n{totals}\n")
    plan = inspect("a.csv")
    assert (len(plan["preview"]), plan["dropped"]) == (2, {"a row of totals": 1})


def test_the_word_total_beside_a_label_is_a_row(trained):
    Path("a.csv").write_text("text,label\nadd these up,1\nhello,0\ntotal,1\n")
    assert len(trained("a.csv")) == 3


def test_an_empty_question_is_reported(inspect):
    Path("a.csv").write_text("context,question,answer\nThe shop,How many?,7\nThe bench,,7\n")
    assert any("question is empty" in each for each in inspect("a.csv")["warnings"])


def test_a_table_in_a_text_file_is_a_table(trained, inspect, tmp_path):
    assert trained(INPUTS / "unicode-text.txt") == [f"Épicéa{END}", f"La chanterelle{END}"]
    assert inspect(INPUTS / "unicode-text.txt", format="text")["format"] == "text"
    for text in ("prompt,answer\nHi,Hello\nBye,Goodbye", "Export\nQuestion; Answer\nHi; Hello\nBye; Goodbye\n"):
        assert trained(Workspace(tmp_path, 1).add_pasted(text)) == [f"Hello{END}", f"Goodbye{END}"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "Paths use\n/\nas a separator.\n"),
        ("a.txt", "# Layout\n\nThe root is\n/\nand all is under it.\n"),
        ("a.txt", "The tree:\n```\n/\nusr\n```\n"),
        ("a.txt", "Well, the top is spruce.\nThen, the back is maple.\nSo, that is all.\n"),
        ("a.txt", "def f():\n\treturn 1\n\tpass\n\tpass\n"),
    ],
)
def test_a_document_stays_a_document(inspect, name, text):
    Path(name).write_text(text)
    assert inspect(name)["preview"][0]["text"] == text + END


def test_cells_read_as_the_sheet_shows_them_and_an_error_is_a_bad_row(inspect, trained):
    with pytest.raises(InputError, match="row 5: answer holds the spreadsheet error #N/A"):
        inspect(INPUTS / "formats.xlsx")
    assert trained(INPUTS / "formats.xlsx", bad_rows="skip") == [f"1,234.50{END}", f"$4.50{END}", f"007{END}"]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (2.675, "0.00", "2.68"),
        (-1234.5, "#,##0.00", "-1,234.50"),
        (-5, '"$"#,##0_);[Red]("$"#,##0)', "($5)"),
        (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"_);_(@_)', "-"),
        (3.5, "#,##0.00\\ [$€-407]", "3.50 €"),
        (0.256, "0.0%", "25.6%"),
        (12345, "0.00E+00", "1.23E+04"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (5551234, "000-0000", "555-1234"),
        (1.5, "# ?/?", "1 1/2"),
        (0.5, "#.##", ".5"),
        (4, 'General" kg"', "4 kg"),
        (-0.1 - 0.2, "General", "-0.3"),
    ],
)
def test_number_formats(value, code, shown):
    assert show_number(value, code) == shown


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("d mmm yyyy", "5 Mar 2024"),
        ("dd/mm/yy hh:mm", "05/03/24 14:07"),
        ("[$-409]dddd, mmmm d;@", "Tuesday, March 5"),
        ("h:mm AM/PM", "2:07 PM"),
        ("mm-dd-yy", "2024-03-05 14:07:00"),
    ],
)
def test_date_formats(code, shown):
    assert show_date(datetime.datetime(2024, 3, 5, 14, 7), code) == shown


def test_cells_sort_by_value_and_an_unused_error_does_no_harm(train):
    workbook = openpyxl.Workbook()
    for cells in (["q", "a", "day", "rate"], ["long one", "b", datetime.date(2024, 4, 1), "#N/A"]):
        workbook.active.append(cells)
    workbook.active.append(["a", "b", datetime.date(2024, 3, 9), 1])
    workbook.active["C2"].number_format = workbook.active["C3"].number_format = "d mmm"
    workbook.save("a.xlsx")
    first, second = train("a.xlsx", order="by:day", steps=2, batch_size=1).events("step")
    assert first["tokens"] < second["tokens"]


def test_the_sheet_with_the_table_is_read(inspect):
    plan = inspect(INPUTS / "notes-first.xlsx")
    assert [item["trained"] for item in plan["preview"]] == [f"Hello{END}", f"Goodbye{END}"]
    assert "only the sheet Data is read, not Notes" in plan["warnings"][0]


def test_a_long_name_in_a_script_without_spaces_is_a_header(trained):
    lines = [f"注文した商品が{n}日たってもまだ届いていません。,{['配送', '請求'][n % 2]}\n" for n in range(30)]
    Path("named.csv").write_text("".join(["お問い合わせ内容,カテゴリ\n", *lines]), encoding="utf-8")
    Path("bare.csv").write_text("".join(lines), encoding="utf-8")
    assert trained("named.csv") == trained("bare.csv", prompt="1", answer="2") == [f"配送{END}", f"請求{END}"] * 15


def test_options_that_numpy_printed_stay_apart():
    options = ["a cat", "it's a 'dog'", 'a "fox"', "", "\\", "x " * 50]
    assert embedded_json(str(np.array(options))) == embedded_json(repr(options)) == options


def test_a_table_without_a_header_says_so_and_loses_no_row(inspect, trained):
    with pytest.raises(InputError, match="has no header") as asked:
        inspect(INPUTS / "no-header.tsv")
    assert trained(INPUTS / "no-header.tsv", **offered_flags(asked.value)) == [f"delivery{END}", f"billing{END}"] * 2
    Path("words.csv").write_text("cat,Katze\ndog,Hund\n")
    assert trained("words.csv", prompt="1", answer="2") == [f"Katze{END}", f"Hund{END}"]
    assert trained("words.csv", prompt="1", answer="2", set={"data.header": True}) == [f"Hund{END}"]
    Path("named.csv").write_text("question,team\nHi,sales\n")
    assert trained("named.csv", prompt="1", answer="2") == [f"sales{END}"]


@pytest.mark.parametrize(("name", "encoding"), [("chinese-gbk.csv", "gbk"), ("italian-cp1252.csv", "cp1252")])
def test_code_pages_are_recognised(name, encoding):
    assert read(INPUTS / name) == read("plain.csv", (INPUTS / name).read_text(encoding))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Où est le garçon ?,À côté de la fenêtre", "cp1252"),
        ("It’s “fine” – really,£5", "cp1252"),
        ("Qual é a ação?,Não sei", "cp1252"),
        ("Сколько струн у скрипки?,У скрипки четыре струны.", "cp1251"),
        ("Ile strun mają skrzypce?,Zażółć gęślą jaźń", "cp1250"),
        ("バイオリンの弦は何本ですか,四本です", "shift_jis"),
    ],
)
def test_other_code_pages(text, encoding):
    assert read("a.csv", f"q,a\n{text}\n".encode(encoding)) == [dict(zip("qa", text.split(","), strict=True))]


@pytest.mark.parametrize(("suffix", "module"), [("zst", zstd), ("xz", lzma), ("bz2", bz2)])
def test_other_compressions(suffix, module):
    assert read(f"a.jsonl.{suffix}", module.compress(LINES.encode())) == ROWS


def test_a_pdf_gets_advice_that_helps_whatever_its_name(inspect):
    for name in ("a.pdf", "a.txt"):
        Path(name).write_bytes(b"%PDF-1.7\n1 0 obj\n")
        with pytest.raises(InputError, match=r"(?s)synthesize.*--format text|End its name in \.pdf") as refusal:
            inspect(name)
        assert "rename" not in str(refusal.value)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unreadable_shard_is_skipped_and_counted(inspect, stream):
    Path("shards").mkdir()
    for name in ("a", "c"):
        torch.save([{"input_ids": [1, 2, 3]}], f"shards/{name}.pt")
    Path("shards/b.pt").write_bytes(Path("shards/a.pt").read_bytes()[:100])
    with pytest.raises(InputError, match=r"b\.pt: cannot be read"):
        inspect("shards", stream=stream)
    plan = inspect("shards", bad_rows="skip", stream=stream)
    assert (plan["examples"], plan["dropped"], "b.pt" in plan["warnings"][0]) == (2, {"bad row": 1}, True)


def test_an_endless_line_is_refused_without_reading_on(inspect, monkeypatch):
    first = gzip.compress(b'{"q": "a", "a": "b"}\n')
    block = gzip.compress(b"x" * MAX_ROW_CHARACTERS)
    Path("bomb.jsonl.gz").write_bytes(first + block * 3 + b"reading this far would be another error")
    with pytest.raises(InputError, match="line 2: is longer than the limit"):
        inspect("bomb.jsonl.gz")
    monkeypatch.setattr(json_rows, "MOST_SKIPPED_CHARACTERS", 1000)
    assert "has no end" in inspect("bomb.jsonl.gz", bad_rows="skip")["warnings"][0]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("name", ["gsm8k_train.jsonl", "emotions_train.jsonl", "pandalm_pairs.jsonl"])
def test_prose_full_of_commas_is_split_only_at_its_delimiter(name, delimiter):
    rows = [json.loads(line) for line in shared(f"data/{name}").read_text().splitlines()[:400]]
    rows = [{key: str(row.get(key, "")) for key in rows[0]} for row in rows]
    for start, size in ((0, 400), *((at, size) for at in range(0, 200, 25) for size in (2, 5, 30))):
        with Path("a.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows[start : start + size])
        assert [list(row) for row in read("a.csv")] == [list(rows[0])] * size


def test_a_tab_in_a_tsv_file_and_long_rows_decide_the_separator():
    lines = "".join(f"Yes, I have {number}.\tOui, j'en ai {number}.\n" for number in range(20))
    assert {len(row) for row in read("a.tsv", lines.encode(), header=False)} == {2}
    rows = [{"article": "We saw it, then left. " * (400 + number), "summary": "Seen."} for number in range(40)]
    text = "article;summary\n" + "".join(f"{row['article']};{row['summary']}\n" for row in rows)
    assert read("a.csv", text.encode()) == rows


def test_apostrophes_around_a_word_under_a_plain_header_stay():
    assert read("a.csv", b"q,a\nSay oak,'oak'\nSay elm,'elm'\n")[0] == {"q": "Say oak", "a": "'oak'"}


def test_a_few_accents_are_not_read_in_the_wrong_code_page():
    text = "text,label\n" + "How do I reset my laptop?,billing\n" * 200 + "Is there crème brûlée à la carte?,food\n"
    try:
        assert read("a.csv", text.encode("cp1252"))[-1]["text"] == "Is there crème brûlée à la carte?"
    except InputError as error:
        assert "data.encoding=cp1252" in str(error)
