"""Which encoding a text file was saved in."""

import codecs

from charset_normalizer import from_bytes

from luthier.data.rows import Tally
from luthier.errors import InputError

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
CODE_PAGES = ["cp1252", "gb18030", "cp932", "cp949", "big5", "cp1251", "cp1250", "cp1253", "cp1254", "cp1255", "cp1256"]
"""What spreadsheets save, the likeliest first: a short file fits several equally well."""
WIDE = ["utf_16_le", "utf_16_be"]
AS_GOOD = 0.1
"""The library's scores run from 0 to 1. Closer ones than this are a tie."""


def marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def detect_encoding(head: bytes, name: str, tally: Tally) -> str:
    """The encoding of a file that has no byte-order mark and begins with `head`."""
    text, is_wide = head.decode("utf-8", "ignore"), head.count(0) > max(2, len(head) / 100)
    broken_bytes, sound_characters = len(head) - len(text.encode()), len(text) - len(text.encode("ascii", "ignore"))
    if not is_wide and broken_bytes <= sound_characters:
        return "utf-8"  # A few broken bytes fail only the rows that hold them.
    sample = head if is_wide else b"\n".join([line for line in head.splitlines() if not line.isascii()][:200])
    matches = list(from_bytes(sample, cp_isolation=WIDE if is_wide else CODE_PAGES, preemptive_behaviour=False))
    if not matches:
        raise InputError(
            name,
            "is binary, or text in an unknown encoding.",
            "Check the file and its extension. Save text as UTF-8, or name its encoding, for example --set "
            "data.encoding=koi8-r",
        )
    tidy = [each for each in matches if each.chaos <= min(other.chaos for other in matches) + AS_GOOD]
    fluent = [each for each in tidy if each.coherence >= max(other.coherence for other in tidy) - AS_GOOD]
    possible = [encoding for each in fluent for encoding in each.could_be_from_charset]
    encoding = min(possible, key=[*WIDE, *CODE_PAGES].index)
    if not is_wide:
        example = sample.decode(encoding).partition("\n")[0]
        start = max(0, next(at for at, character in enumerate(example) if not character.isascii()) - 12)
        tally.warn(
            f"{name} is not UTF-8 and is read as {encoding}, which gives {example[start : start + 40]!r}. "
            "If that is wrong, set data.encoding."
        )
    return encoding
