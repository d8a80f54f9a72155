"""A file to read, wherever it is, and its text however it was saved."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import chardet

from luthier.data.rows import Tally
from luthier.display import short_path
from luthier.errors import InputError
from luthier.storage import cache_root, file_digest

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
        cause = f"is not UTF-8, and has too little text to tell what it is. As {encoding} it has {example}."
        raise InputError(name, cause, fix)
    tally.warn(
        f"{name} is not UTF-8 and is read as {encoding}, which gives {example}. "
        "If that is wrong, name the right one with --set data.encoding=NAME."
    )
    return encoding


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SNIFF_BYTES = 1 << 20
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
"""By the bytes that such a file begins with."""
COMPRESSED_SUFFIX = re.compile(r"\.(gz|zstd?|xz|bz2)$")


class DamagedFile(InputError):
    """A file cannot be read any further. `--bad-rows skip` goes on with the next one."""


@dataclass(frozen=True)
class DataFile:
    name: str
    """What messages call it."""
    open_raw: Callable[[], IO[bytes]]
    path: Path | None = None
    """Where it is, if it is on this machine."""
    sheet: str | None = None
    revision: str | None = None
    """The commit of a file that is streamed from the Hub."""
    stamp: tuple[int, ...] | None = None
    """A local file's identity, size and time of change when it was found."""
    listed_pictures: tuple[Path, ...] = ()
    """If it is not a file, but stands for these pictures in a folder."""
    root: Path | None = None

    @property
    def folder(self) -> Path:
        """Where the paths in its rows begin."""
        return self.root or (self.path.parent if self.path else Path())

    @classmethod
    def local(cls, path: Path, name: str | None = None, sheet: str | None = None) -> "DataFile":
        return cls(name or shown(path), lambda: path.open("rb"), path, sheet, stamp=_stamp(path))

    def fingerprint(self) -> str:
        try:
            return file_digest(self.path) if self.path else f"{self.revision}/{self.name}"
        except OSError as error:
            raise InputError(self.name, f"cannot be read ({error.strerror}).", "Check its permissions.") from None

    def require_unchanged(self, fingerprint: str | None = None) -> None:
        """Refuse a file that was edited after it was found. Given a fingerprint, also compare its content."""
        if (self.path and _stamp(self.path) != self.stamp) or (fingerprint and self.fingerprint() != fingerprint):
            fix = "Start again when nothing is writing to it, or restore it to resume a run that streams it."
            raise InputError(self.name, "has changed while it was being read.", fix)

    def require_unlocked(self) -> None:
        """Office keeps a file that has a password in its old container, and not in a zip."""
        with self.open_bytes() as stream:
            if stream.read(8) == b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1":
                cause = "is locked with a password, or is in Office's old format."
                raise InputError(self.name, cause, f"Open it, and save a copy as {self.suffix} without a password.")

    @property
    def suffix(self) -> str:
        return data_suffix(self.name)

    @contextmanager
    def open_bytes(self) -> Iterator[Any]:
        with self.open_raw() as raw:
            head = raw.read(10)
            raw.seek(0)
            decompress = next((each for start, each in COMPRESSIONS.items() if head.startswith(start)), None)
            yield decompress(raw) if decompress else raw

    @contextmanager
    def open_text(self, encoding: str | None, tally: Tally) -> Iterator[io.TextIOWrapper]:
        """Open the file as text. Undecodable bytes become surrogates, which fail the row that holds them."""
        with self.open_bytes() as stream:
            head = stream.read(SNIFF_BYTES)
            stream.seek(0)
            whole_lines = head.rpartition(b"\n")[0] if len(head) == SNIFF_BYTES and b"\0" not in head else head
            if head.startswith(BYTE_ORDER_MARKS):
                encoding = None  # A file's own mark outranks the setting.
            encoding = encoding or detect_encoding(whole_lines or head, self.name, tally)
            try:
                text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            except LookupError:
                cause = f"{encoding!r} is not a text encoding."
                raise InputError("data.encoding", cause, "Try cp1252.", key="data.encoding") from None
            yield text


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def data_suffix(name: str) -> str:
    return PurePosixPath(COMPRESSED_SUFFIX.sub("", name.lower())).suffix


def shown(path: Path) -> str:
    return path.name if path.parent == cache_root() / "rows" else short_path(path)
