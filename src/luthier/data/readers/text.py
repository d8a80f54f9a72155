"""Text and Markdown: one document, or pasted pairs."""

import re
from collections.abc import Iterator
from typing import IO

from luthier.data.readers.data_file import DataFile
from luthier.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, Tally
from luthier.data.shapes.plain_text import PART
from luthier.errors import InputError
from luthier.recipe.schema import Data, Separators

PART_CHARACTERS = 500_000
MARGIN = re.compile(r"(\d+[.)]|\d+:\d+|[^\t]{1,30}:)\t[^\t]*")
MARKUP = (".md", ".markdown", ".rst")


def _parts(text: IO[str], name: str) -> Iterator[Row]:
    line, pending, first = 1, "", True
    while True:
        pending += text.read(PART_CHARACTERS)
        last = len(pending) < PART_CHARACTERS
        # Cut before a space that follows a word, where tokenizers split anyway.
        cut = len(pending) if last else len(pending[: pending.rstrip().rfind(" ")].rstrip()) or len(pending) - 1
        if pending[:cut].strip() or not first:
            yield Row(f"{name}, line {line}", {"text": pending[:cut], PART: (first, last)})
        if last:
            return
        line, pending, first = line + pending.count("\n", 0, cut), pending[cut:], False


def _split(text: str, separator: str) -> list[str]:
    """Split a text at a separator. Spaces at the end of its line cannot be seen, so they do not count."""
    if separator.strip() and separator.endswith("\n"):
        return re.split(re.escape(separator[:-1]) + r"[ \t]*\n", text)
    return text.split(separator)


def _pasted(text: IO[str], name: str, separators: Separators) -> Iterator[Row]:
    line, pending = 1, ""
    while True:
        more = text.read(PART_CHARACTERS)
        *examples, pending = _split(pending + more, separators.examples)
        if len(pending) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {line}", f"{TOO_LARGE}.", "Check data.separators.examples.")
        for example in examples if more else [*examples, pending.removesuffix(separators.examples.rstrip("\n"))]:
            sides = _split(example, separators.answer)
            if len(sides) == 2:
                variables = _split(sides[0].lstrip("\n"), separators.variables)
                yield Row(f"{name}, line {line}", {"variables": variables, "output": re.sub(r"\n\s*\Z", "", sides[1])})
            elif example.strip():
                cause = f"has {len(sides) - 1} of the separator {separators.answer!r} between input and output, not one"
                yield Row(f"{name}, line {line}", {}, cause)
            line += example.count("\n") + separators.examples.count("\n")
        if not more:
            return


def looks_pasted(head: str, settings: Data) -> bool:
    """Whether most of a text is pairs between the separators, which a document may also hold by chance."""
    blocks = _split(head, settings.separators.examples)
    prompts = [sides[0] for block in blocks if len(sides := _split(block, settings.separators.answer)) > 1]
    prompts = [prompt for prompt in prompts if prompt.count("```") % 2 == 0]  # The others end inside code.
    if len(blocks) == 1 and re.search(r"^#{1,6} \S", "".join(prompts), re.MULTILINE):
        return False
    return 2 * len(prompts) >= len(blocks) and (len(blocks) > 1 or len(head) < 2000)


def has_margin(head: str) -> bool:
    """Whether the lines' only tab follows a number such as 1. or 3:16, or a speaker, so that they are no table."""
    lines = [line for line in head.splitlines()[:200] if line.strip()]
    return all(MARGIN.fullmatch(line) for line in lines[:-1] or lines)


def read_text(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    with file.open_text(settings.encoding, tally) as text:
        is_pasted = settings.format == "pasted"
        if settings.format == "auto":
            is_pasted = looks_pasted(text.read(PART_CHARACTERS), settings) or bool(settings.prompt_template)
            text.seek(0)
            if is_pasted and file.suffix in MARKUP:
                tally.warn(f"{file.name} is read as a document. If it holds pasted pairs, use --format pasted.")
                is_pasted = False
        yield from _pasted(text, file.name, settings.separators) if is_pasted else _parts(text, file.name)
