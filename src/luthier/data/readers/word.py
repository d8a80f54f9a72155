"""Rewriting as plain text what mammoth would leave out of a Word document: equations and simple fields."""

import io
import re
import zipfile
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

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
