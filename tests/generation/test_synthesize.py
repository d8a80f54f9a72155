"""`luthier synthesize`, with a stand-in teacher whose replies are known."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import docx
import pytest
from helpers import END
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject
from stand_in_teacher import stand_in_teacher

import luthier
from luthier import InputError
from luthier.data.passages import LONGEST, find_documents, read_passages
from luthier.data.rows import Tally
from luthier.generation.synthesis import _pairs, objection, wording_of

FACT = "The café opens at 7 on weekdays, and serves rye bread from a stone oven."
REPLY = """Here they are.

1. **Question:** When does the café open?
**Answer:** It opens at 7 on weekdays.
Q: when does the CAFÉ open
A: At 7.
Q: When does it close?
A: It closes at 9.
Q: What is it known for?
Q: What does it serve?
A: Rye br…"""


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))


def write_pdf(name, pages):
    writer = PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica", "/Encoding": "/WinAnsiEncoding"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    for text in pages:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        page[NameObject("/Resources")] = DictionaryObject(
            {NameObject("/Font"): DictionaryObject({NameObject("/F"): font})}
        )
        stream.set_data(f"BT /F 9 Tf 20 700 Td ({text}) Tj ET".encode("cp1252"))
        page.replace_contents(stream)
    writer.write(name)


def passages(*names):
    tally = Tally()
    return read_passages(find_documents(names, tally), None, tally, lambda _: None), " ".join(tally.messages())


def test_every_format_gives_the_same_passage():
    table = "Day: Monday; Loaves: 40"
    Path("a.md").write_text(
        f"# Shop\n## Hours\n{FACT.replace('rye', '*rye*')}\n\n| Day | Loaves |\n|-|-|\n| Monday | 40 |\n"
    )
    page = f"<h1>Shop</h1><nav>Home</nav><h2>Hours</h2><p>{FACT.replace('rye', '<b>ry</b>e')}<script>x()</script>"
    page += "<table><tr><th>Day</th><th>Loaves</th></tr><tr><td>Monday</td><td>40</td></tr></table>"
    Path("a.HTML").write_bytes(f"<meta charset=latin-1>{page}".encode("latin-1"))
    document = docx.Document()
    document.add_heading("Shop", 1), document.add_heading("Hours", 2), document.add_paragraph(FACT)
    for cell, text in zip(document.add_table(2, 2)._cells, ("Day", "Loaves", "Monday", "40"), strict=True):
        cell.text = text
    document.tables[0].rows[0]._tr.get_or_add_trPr().append(docx.oxml.OxmlElement("w:tblHeader"))
    document.save("a.docx")
    for name in ("a.md", "a.HTML", "a.docx"):
        assert passages(name) == ([(name, None, "Shop > Hours", f"{FACT}\n{table}")], "")
    Path("a.txt").write_text(FACT.replace(", ", ",\r\n"), encoding="utf-16")
    assert passages("a.txt") == ([("a.txt", None, "", FACT)], "")
    write_pdf("a.pdf", ["", FACT])
    found, said = passages("a.pdf")
    assert found == [("a.pdf", 2, "", FACT)]
    assert "OCR" in said


def test_what_a_reader_sees_is_what_is_read():
    rows = "<table><tr><th>Weight<td>10<sup>2</sup> kg<tr><th>Height<td>40 cm</table>"
    Path("a.html").write_text(f"<html><head><title>x</title><body><p>{FACT}{rows}")
    assert passages("a.html")[0][0].text == f"{FACT}\nWeight | 10^2 kg\nHeight | 40 cm"
    Path("a.md").write_text(f"---\ntitle: x\n---\n<!-- private -->\n{FACT} Type <name>.\n<script>\nx()\n</script>\n")
    assert passages("a.md")[0] == [("a.md", None, "", f"{FACT} Type <name>.")]
    document, inserted = docx.Document(), docx.oxml.OxmlElement("w:ins")
    paragraph = document.add_paragraph(FACT)
    inserted.append(paragraph.add_run(" Not on Mondays.")._r)
    paragraph._p.append(inserted)
    document.save("a.docx")
    assert passages("a.docx")[0][0].text == f"{FACT} Not on Mondays."


def test_a_label_that_the_teacher_repeats_is_not_trained():
    reply = SimpleNamespace(text="Q: The question: Who?\nA: The answer: Ada.", problem=None, ended=True)
    assert list(_pairs(reply)) == [("Who?", "Ada.")]


def test_questions_that_differ_in_a_symbol_are_no_duplicates():
    assert len(set(map(wording_of, ["What is C++?", "What is C#?", "What is C?", "what is  c"]))) == 3


def test_long_text_is_cut_between_sentences_and_nothing_is_lost():
    text = " ".join(f"Sentence {number} is about as long as this one is." for number in range(100))
    Path("docs/.hidden").mkdir(parents=True)
    for name in ("a.txt", "b.txt", "c.png", ".hidden/d.txt"):
        Path("docs", name).write_text(text)
    found, said = passages("docs")
    assert " ".join(each.text for each in found) == text
    assert all(len(each.text) <= LONGEST and each.text.endswith(".") for each in found)
    assert "repeats another" in said
    assert "c.png" in said


@pytest.mark.parametrize(
    ("question", "answer", "reason"),
    [
        ("What does the café serve?", "It is serving rye breads.", None),
        ("When does the café open?", "7", None),
        ("When does the café open?", "It opens at 8 on weekdays.", "support"),
        ("What does the café serve?", "It serves croissants and bread.", "support"),
        ("What does the café serve?", "It does not serve rye bread.", "support"),
        ("When does the café open?", "It opens at seven.", None),
        ("When does the café open?", "It opens at ten on weekdays, and serves rye bread from a stone oven.", "support"),
        ("When does the café open?", "At -7.", "support"),
        ("Does the café serve rye bread?", "Yes, it serves rye bread.", "adds nothing"),
        ("What is served, according to the passage?", "Rye bread.", "refers"),
    ],
)
def test_an_answer_must_stand_in_its_passage(question, answer, reason):
    found = objection(question, answer, FACT)
    assert found is None if reason is None else reason in found


def test_rows_name_their_source_and_train_without_it(cli, inspect):
    Path("a.txt").write_text(FACT)
    with stand_in_teacher(lambda _: REPLY) as server:
        status, printed, _ = cli("synthesize", "a.txt", "--teacher", server.name, "--out", "rows.jsonl", "--json")
    report, (row,) = json.loads(printed), map(json.loads, Path("rows.jsonl").read_text().splitlines())
    assert (status, report["rows"], list(report["dropped"].values())) == (0, 1, [1, 1, 1, 1])
    assert (*row["source"].values(), row["origin"], row["teacher"]) == (
        "a.txt",
        None,
        "",
        FACT,
        "model-written",
        "wise",
    )
    (shown,) = inspect("rows.jsonl")["preview"]
    assert shown["trained"] == f"It opens at 7 on weekdays.{END}"
    assert "stone oven" not in shown["text"]
    assert not [each for each in inspect("rows.jsonl")["warnings"] if "--prompt" in each]


def test_it_goes_on_after_a_failure_and_overwrites_nothing():
    Path("a.md").write_text(
        "".join(f"# Day {n}\nOn this day the bakers made {n} loaves of rye bread.\n" for n in range(30))
    )
    failing = {"17"}

    def reply(messages):
        number = re.search(r"Day (\d+)", messages[0]["content"])[1]
        return 403 if number in failing else f"Q: What was made on day {number}?\nA: Loaves of rye bread."

    with stand_in_teacher(reply) as server:
        with pytest.raises(InputError, match="403"):
            luthier.synthesize("a.md", server.name, "rows.jsonl")
        failing.clear()
        report = luthier.synthesize("a.md", server.name, "rows.jsonl")
        assert luthier.synthesize(["a.md"], server.name, "rows.jsonl")["resumed_at"] == 30
        with pytest.raises(InputError, match="holds other rows"):
            luthier.synthesize("a.md", server.name, "rows.jsonl", limit=3)
    assert (report["rows"], len(server.answered)) == (30, 30)
    assert report["resumed_at"] >= 10
    assert len(Path("rows.jsonl").read_text().splitlines()) == 30


def test_a_local_teacher_is_held_to_the_form_and_its_nonsense_is_dropped(tiny, tmp_path):
    Path("a.txt").write_text(FACT)
    with pytest.raises(InputError, match="no row that can be kept"):
        luthier.synthesize("a.txt", tiny(max_position_embeddings=2048), "rows.jsonl", questions=1)
    (journal,) = (tmp_path / "cache" / "answers").glob("*/*.jsonl")
    assert json.loads(journal.read_text())[2].startswith("Q: ")
    assert not Path("rows.jsonl").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.pdf", "cannot be read as .pdf"), ("a.docx", "cannot be read as .docx"), ("a.csv", "is no document")],
)
def test_a_file_that_cannot_be_read_is_named(tiny, name, message):
    Path(name).write_text(FACT)
    with pytest.raises(InputError, match=f"{name}: {message}"):
        luthier.synthesize(name, tiny(), "rows.jsonl")


def test_train_offers_both_ways_to_learn_a_document(inspect, trained):
    Path("docs").mkdir()
    write_pdf("docs/a.pdf", [FACT])
    for name in ("docs", "docs/a.pdf"):
        with pytest.raises(InputError, match=r"(?s)synthesize docs/a\.pdf.*--format text"):
            inspect(name)
        assert FACT[4:] in trained(name, format="text")[0]
    Path("a.md").write_text(FACT)
    assert "synthesize a.md" in inspect("a.md")["tip"]
