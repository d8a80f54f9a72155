"""PDF, Word, HTML, Markdown and text as paragraphs and headings."""

import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from luthier.data.readers.data_file import DataFile
from luthier.data.rows import Row, Tally
from luthier.display import counted, program, quoted_path
from luthier.errors import InputError, require
from luthier.recipe.schema import Data

WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
MATH = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
WITH_TEXT = re.compile(r"word/(document|footnotes|endnotes)\d*\.xml")


def _bracketed(text: str) -> str:
    return text if re.fullmatch(r"\w?|[\d.]+", text) else f"({text})"


def _setting(element: Element, name: str, default: str) -> str:
    found = element.find(f"{element.tag}Pr/{MATH}{name}")
    return default if found is None else found.get(f"{MATH}val", default)


def _linear(element: Element) -> str:
    """An equation on one line, as in (a+b)/2 or x^2."""

    def part(name: str) -> str:
        return "".join(map(_linear, element.findall(MATH + name)))

    def scripts(lower: str = "sub") -> str:
        return "".join(sign + _bracketed(text) for sign, name in (("_", lower), ("^", "sup")) if (text := part(name)))

    if element.tag == f"{WORD}del":
        return ""
    match element.tag.rpartition("}")[2]:
        case "t":
            return element.text or ""
        case "f" if _setting(element, "type", "bar") == "noBar":
            return f"{_bracketed(part('num'))} choose {_bracketed(part('den'))}"
        case "acc" | "bar" as kind:
            return _bracketed(part("e")) + _setting(element, "chr", "\u0302" if kind == "acc" else "\u0304")
        case "f":
            return f"{_bracketed(part('num'))}/{_bracketed(part('den'))}"
        case "sSup" | "sSub" | "sSubSup":
            return part("e") + scripts()
        case "limLow":
            return part("e") + scripts("lim")
        case "rad":
            return f"({part('e')})^(1/{part('deg')})" if part("deg") else f"√({part('e')})"
        case "nary":
            return f"{_setting(element, 'chr', '∫')}{scripts()} {part('e')}"
        case "func":
            return f"{part('fName')} {part('e')}"
        case "d":
            inner = _setting(element, "sepChr", "|").join(map(_linear, element.findall(f"{MATH}e")))
            return _setting(element, "begChr", "(") + inner + _setting(element, "endChr", ")")
        case "m" | "eqArr" | "mr" as kind:
            return (", " if kind == "mr" else "; ").join(filter(None, map(_linear, element)))
    return "".join(map(_linear, element))


def _as_runs(element: Element) -> list[Element]:
    if element.tag in (f"{MATH}oMath", f"{MATH}oMathPara"):
        run = Element(f"{WORD}r")
        ElementTree.SubElement(run, f"{WORD}t").text = " ".join(map(_linear, element.iter(f"{MATH}oMath")))
        return [run]
    element[:] = [each for child in element for each in _as_runs(child)]
    # A field holds the runs of its last result, and the others only wrap runs.
    is_wrapper = element.tag in (f"{WORD}{name}" for name in ("fldSimple", "customXml", "moveTo", "dir", "bdo"))
    return list(element) if is_wrapper else [element]


def with_plain_runs(archive: zipfile.ZipFile) -> io.BytesIO:
    rewritten = io.BytesIO()
    with zipfile.ZipFile(rewritten, "w") as copy:
        for name in archive.namelist():
            content = archive.read(name)
            if WITH_TEXT.fullmatch(name):
                content = ElementTree.tostring(_as_runs(ElementTree.fromstring(content))[0])
            copy.writestr(name, content)
    return rewritten


LARGEST_BYTES = 100_000_000
HEADING, BREAK = "\ue000", "\ue001"
"""Private characters, which mark places in a page's text."""
BLOCK_TAGS = ("p", "div", "li", "dt", "dd", "pre", "blockquote", "section", "article", "figcaption", "table", "br")
HIDDEN_IN_MARKDOWN = re.compile(
    r"\A---\n\w+:.*?\n---\n|(?<!`)<!--.*?-->|^<(script|style)\b.*?</\1>", re.DOTALL | re.MULTILINE
)
LIGATURE = re.compile("[\ufb00-\ufb06]")
BROKEN_WORD = re.compile(r"\b(\w+)[-\u2010] *\n\s*(\w+)")
UNREAD_ELEMENT = re.compile(r"unrecognised element was ignored: (?:\{.*\})?(\S+)")
NOT_CONTENT = ("script", "style", "nav", "template", "noscript", "head", "svg")


class NoRows(InputError):
    """A document was given where rows are needed."""


class Paragraph(NamedTuple):
    text: str
    level: int = 0
    """Of a heading."""
    page: int | None = None


def _content(file: DataFile) -> bytes:
    with file.open_bytes() as stream:
        content: bytes = stream.read(LARGEST_BYTES + 1)
    if len(content) > LARGEST_BYTES:
        raise InputError(file.name, f"is larger than the limit of {LARGEST_BYTES // 10**6} MB.", "Split it.")
    return content


def _text(file: DataFile, encoding: str | None, tally: Tally) -> str:
    _content(file)
    with file.open_text(encoding, tally) as stream:
        text = stream.read()
    if re.search("[\udc80-\udcff\0]", text):
        raise InputError(file.name, "is not text in one encoding.", "Save it as UTF-8, or set data.encoding.")
    return text


def _table_lines(table: Any) -> list[str]:
    """Where the columns have names, each row has them too, so that it can be read alone."""
    cells = [row(["th", "td"], recursive=False) for row in table("tr")]
    header, *body = [[" ".join(x.get_text().replace(BREAK, " ").split()) for x in row] for row in cells if row] or [[]]
    has_names = bool(body) and all(cell.name == "th" for cell in cells[0])
    if not has_names or any(len(row) != len(header) for row in body):
        return [" | ".join(row) for row in (header, *body)]
    pairs = (zip(header, row, strict=True) for row in body)
    return ["; ".join(f"{name}: {cell}" if name else cell for name, cell in row if cell) for row in pairs]


def _page_blocks(markup: str | bytes, encoding: str | None = None) -> Iterator[Paragraph]:
    purpose = "Reading HTML, Markdown and Word"
    require("html5lib", purpose, "documents")  # It closes the tags that a page may leave open, as browsers do.
    page = require("bs4", purpose, "documents").BeautifulSoup(markup, "html5lib", from_encoding=encoding)
    for tag in page(NOT_CONTENT):
        tag.extract()
    for tag in page("math"):  # Its parts would run together, as x2 for a square.
        source = tag.find("annotation")
        if written := tag.get("alttext") or (source and source.get_text()):
            tag.string = written
    for name, sign in (("msup", "^"), ("msub", "_"), ("mfrac", "/")):
        for tag in page(name):
            for part in tag(True, recursive=False)[1:]:
                part.insert_before(sign)
            for part in tag("mrow", recursive=False):
                part.insert(0, "(")
                part.append(")")
    for tag in page("sup"):
        tag.insert_before("^")
    for tag in page(BLOCK_TAGS):
        tag.insert_before(BREAK)
        tag.insert_after(BREAK)
    for tag in page("pre"):
        tag.string = tag.get_text().replace("\n", BREAK)
    for tag in page(re.compile("^h[1-6]$")):
        tag.string = f"{BREAK}{HEADING}{tag.name[1]}{tag.get_text().replace(BREAK, ' ')}{BREAK}"
    for table in reversed(page("table")):
        if HEADING not in table.get_text():  # Otherwise it only lays the page out.
            table.string = BREAK.join([table.caption.get_text() if table.caption else "", *_table_lines(table)])
    for cell in page(["td", "th"]):
        cell.insert_after(BREAK)
    for text in (" ".join(piece.split()) for piece in page.get_text().split(BREAK)):
        yield Paragraph(text[2:].strip(), int(text[1])) if re.match(f"{HEADING}[1-6]", text) else Paragraph(text)


def _html(file: DataFile, encoding: str | None, tally: Tally) -> Iterator[Paragraph]:
    content = _content(file)
    with suppress(UnicodeDecodeError):  # A page that names no encoding would be taken for Windows-1252.
        return _page_blocks(content.decode("utf-8-sig"))
    return _page_blocks(content, encoding)


def _markdown(file: DataFile, encoding: str | None, tally: Tally) -> Iterator[Paragraph]:
    # As HTML, a word such as <name> would vanish.
    parser = require("markdown_it", "Reading Markdown", "documents").MarkdownIt("js-default")
    return _page_blocks(parser.render(HIDDEN_IN_MARKDOWN.sub("", _text(file, encoding, tally))))


def _plain(file: DataFile, encoding: str | None, tally: Tally) -> Iterator[Paragraph]:
    return (Paragraph(" ".join(each.split())) for each in re.split(r"\n\s*\n", _text(file, encoding, tally)))


def _as_written(pages: list[str]) -> list[str]:
    """The pages without what typesetting did: ligatures, and hyphens at the ends of lines."""
    pages = [LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), page) for page in pages]
    compounds = set(re.findall(r"(?=\b(\w+-\w+))", " ".join(pages).lower()))

    def joined(found: re.Match[str]) -> str:
        start, rest = found.groups()
        has_own_hyphen = f"{start}-{rest}".lower() in compounds or not (start[-1].isalpha() and rest[0].islower())
        return f"{start}- {rest}" if rest in ("and", "or", "und", "oder") else start + "-" * has_own_hyphen + rest

    return [BROKEN_WORD.sub(joined, re.sub("\xad\\s*", "", page)) for page in pages]


def _pdf(file: DataFile, encoding: str | None, tally: Tally) -> Iterator[Paragraph]:
    reader = require("pypdf", "Reading PDF", "documents").PdfReader(io.BytesIO(_content(file)))
    if reader.is_encrypted and not reader.decrypt(""):  # Many are locked only against editing, with no password.
        fix = "Save a copy without one, for example with: qpdf --password=PASSWORD --decrypt FILE COPY"
        raise InputError(file.name, "is locked with a password.", fix)
    pages = _as_written([page.extract_text().encode(errors="replace").decode() for page in reader.pages])
    texts = [" ".join(page.split()) for page in pages]
    if blank := [number for number, text in enumerate(texts, 1) if not text]:
        found = f"{counted(len(blank), 'page')} without text, such as page {blank[0]}"
        tally.warn(f"{file.name} has {found}. A scan needs OCR first, for example with ocrmypdf.")
    return (Paragraph(text, page=number) for number, text in enumerate(texts, 1))


def _word(file: DataFile, encoding: str | None, tally: Tally) -> Iterator[Paragraph]:
    mammoth = require("mammoth", "Reading .docx", "documents")
    file.require_unlocked()
    archive = zipfile.ZipFile(io.BytesIO(_content(file)))
    if sum(part.file_size for part in archive.infolist()) > 5 * LARGEST_BYTES:
        raise InputError(file.name, f"unpacks to more than the limit of {5 * LARGEST_BYTES // 10**6} MB.", "Split it.")
    options = {"style_map": "p.Title => h1:fresh", "convert_image": mammoth.images.img_element(lambda _: {})}
    converted = mammoth.convert_to_html(with_plain_runs(archive), **options)
    pictures = converted.value.count("<img")
    unread = [found[1] for each in converted.messages if (found := UNREAD_ELEMENT.search(each.message))]
    if left_out := [*[counted(pictures, "picture")] * bool(pictures), *unread]:
        tally.warn(f"{file.name}: these parts are not text, and are left out: {', '.join(left_out)}.")
    return _page_blocks(converted.value)


DocumentReader = Callable[[DataFile, str | None, Tally], Iterator[Paragraph]]
LAID_OUT: dict[str, DocumentReader] = {".pdf": _pdf, ".docx": _word, ".html": _html, ".htm": _html}
"""Training reads these only when it is told to."""
DOCUMENTS = LAID_OUT | {".md": _markdown, ".markdown": _markdown} | dict.fromkeys((".txt", ".text", ".rst"), _plain)


def blocks_of(file: DataFile, encoding: str | None, tally: Tally) -> list[Paragraph]:
    return [block for block in DOCUMENTS[file.suffix](file, encoding, tally) if block.text]


def synthesize_command(name: str) -> str:
    return f"{program()} synthesize {quoted_path(name)} --teacher MODEL --out questions.jsonl"


def read_document(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    if settings.format != "text":
        fix = (
            f"\nTo learn to answer questions about it, make rows first: {synthesize_command(file.name)}"
            "\nTo learn to write like it, train on its plain text: --format text"
        )
        raise NoRows(file.name, "is a document, and has no rows.", fix)
    if blocks := blocks_of(file, settings.encoding, tally):
        yield Row(file.name, {"text": "\n\n".join(block.text for block in blocks)})
