"""A file to read, wherever it is, and its text however it was saved."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from luthier.data.rows import Tally
from luthier.display import short_path
from luthier.errors import InputError
from luthier.storage import cache_folder, file_digest

SNIFF_BYTES = 1 << 20
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
WESTERN = set("àâäãåáçéèêëîïíôöõóùûüúÿñßæœø¿¡‘’“”„–—…€£°«»©®™·•´§½×\xa0")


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

    @classmethod
    def local(cls, path: Path, name: str | None = None, sheet: str | None = None) -> "DataFile":
        return cls(name or shown(path), lambda: path.open("rb"), path, sheet)

    def fingerprint(self) -> str:
        try:
            return file_digest(self.path) if self.path else f"{self.revision}/{self.name}"
        except OSError as error:
            raise InputError(f"{self.name}: cannot be read ({error.strerror}). Check its permissions.") from None

    @property
    def suffix(self) -> str:
        return data_suffix(self.name)

    @contextmanager
    def open_bytes(self) -> Iterator[Any]:
        with self.open_raw() as raw:
            compressed = raw.read(2) == b"\x1f\x8b"
            raw.seek(0)
            yield gzip.GzipFile(fileobj=raw) if compressed else raw

    @contextmanager
    def open_text(self, encoding: str | None, tally: Tally) -> Iterator[io.TextIOWrapper]:
        """Line ends become \\n. Undecodable bytes become surrogates, which fail the row that holds them."""
        with self.open_bytes() as stream:
            head = stream.read(SNIFF_BYTES)
            stream.seek(0)
            marked = next((name for mark, name in BYTE_ORDER_MARKS if head.startswith(mark)), None)
            encoding = marked or encoding or _guess_encoding(head, self.name, tally)
            try:
                text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            except LookupError:
                raise InputError(f"data.encoding: {encoding!r} is not a text encoding. Try cp1252.") from None
            yield text


def data_suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def shown(path: Path) -> str:
    return path.name if path.parent == cache_folder("rows") else short_path(path)


def _guess_encoding(head: bytes, name: str, tally: Tally) -> str:
    even, odd = head[0:2000:2].count(0), head[1:2000:2].count(0)
    if max(even, odd) > max(len(head[:2000]) / 8, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    if head.count(0) > max(2, len(head) / 100):
        raise InputError(f"{name}: is binary, not text. Check the file and its extension.")
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    undecoded = re.search("[\udc80-\udcff]", text)
    if undecoded is None or len(re.findall("[\x80-\ud7ff\ue000-\U0010ffff]", text)) >= len(
        re.findall("[\udc80-\udcff]", text)
    ):
        return "utf-8"
    western = head.decode("cp1252", "replace")
    runs = re.findall(r"[^\x00-\x7f]+", western)
    if max(map(len, runs)) <= 3 and set("".join(runs).lower()) <= WESTERN:
        at = western.index(runs[0])
        tally.warn(
            f"{name} is not UTF-8 and is read as Windows-1252, which gives {western[max(0, at - 12) : at + 12]!r}. "
            "If that is wrong, set data.encoding."
        )
        return "cp1252"
    raise InputError(
        f"{name}, line {text.count(chr(10), 0, undecoded.start()) + 1}: is not UTF-8 text. Save the file as UTF-8, "
        "or name its encoding, for example --set data.encoding=cp1251"
    )
