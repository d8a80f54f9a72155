"""Which encoding a text file was saved in. That is chardet's work."""

import chardet

from luthier.data.rows import Tally
from luthier.errors import InputError

SAVED_BY_PROGRAMS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{number}" for number in (*range(1250, 1257), 874, 932, 949)),
    *("gb18030", "big5", "mac-roman", "koi8-r"),
]
LEAST_CONFIDENCE = 0.02
"""chardet's grows with the text, and stays low for Latin letters. Below this it often picks the wrong code page."""
NEAR_TIE = 0.8


def _has_only_stray_bytes(head: bytes) -> bool:
    """To chardet one broken byte makes all of a UTF-8 file a code page. It should fail only the row that holds it."""
    text = head.decode("utf-8", "ignore")
    return b"\0" not in head and len(head) - len(text.encode()) <= len(text) - len(text.encode("ascii", "ignore"))


def detect_encoding(head: bytes, name: str, tally: Tally) -> str:
    """The encoding of a file that begins with `head`."""
    found, *others = chardet.detect_all(
        head, ignore_threshold=True, max_bytes=len(head) or 1, include_encodings=SAVED_BY_PROGRAMS, prefer_superset=True
    )
    encoding = (found["encoding"] or "").lower()
    if encoding.startswith("utf"):
        return encoding
    if _has_only_stray_bytes(head):
        return "utf-8"
    fix = f"Save it as UTF-8, or name its encoding, for example --set data.encoding={encoding or 'cp1252'}"
    if not encoding:
        raise InputError(name, "is binary, or text in an unknown encoding.", fix)
    text = head.decode(encoding, "replace")
    start = max(0, next((at for at, character in enumerate(text) if not character.isascii()), 0) - 12)
    example = repr(text[start : start + 40])
    western = next((each["confidence"] for each in others if each["encoding"] == "Windows-1252"), 0)
    if western > NEAR_TIE * found["confidence"] and text != (in_western := head.decode("cp1252", "replace")):
        raise InputError(
            name,
            "is not UTF-8, and has too few accents to tell what it is.",
            f"\nIf it says {in_western[start : start + 40]!r}: --set data.encoding=cp1252"
            f"\nIf it says {example}: --set data.encoding={encoding}",
        )
    if found["confidence"] < LEAST_CONFIDENCE:
        raise InputError(
            name, f"is not UTF-8, and has too little text to tell what it is. As {encoding} it has {example}.", fix
        )
    tally.warn(
        f"{name} is not UTF-8 and is read as {encoding}, which gives {example}. If that is wrong, set data.encoding."
    )
    return encoding
