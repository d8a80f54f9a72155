"""Pictures as a model is shown them, and where each one that this process has met can be read again.

A picture is known by a key that follows from its pixels. Texts and tokens hold only that key.
"""

import base64
import hashlib
import io
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from luthier.data.rows import BadRow
from luthier.display import PICTURE
from luthier.errors import InputError, first_line
from luthier.sequences.pictures import KEY_DIGITS, Ids, spans_in
from luthier.storage import atomic_file

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow would hand some others to an outside program."""
MOST_PIXELS, THUMBNAIL_PIXELS = 64_000_000, 320
DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,", re.IGNORECASE)


def is_image(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.") and hasattr(value, "getbands")


def _in_eight_bits(levels: Any) -> Any:
    """Scans have 12 or 16 bits, or fractions of 1. Pillow would clip them to white or black."""
    levels = np.nan_to_num(levels.astype(np.float64))
    black = min(0.0, levels.min())
    white = next((top for top in (1, 255, 4095, 65535) if levels.max() <= top), levels.max())
    return np.rint((levels - black) * 255 / (white - black)).astype(np.uint8)


def as_seen(image: Any) -> Any:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_in_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def padded(image: Any, ratio: int | None) -> Any:
    """With white around it, until one side is at most `ratio` times the other."""
    from PIL import ImageOps

    if not ratio or (least := max(image.size) // ratio) <= min(image.size):
        return image
    return ImageOps.pad(image, (max(image.width, least), max(image.height, least)), color="white")


def _opened(source: Any, name: str) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        if is_image(source):
            return as_seen(source)
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as image:
            return as_seen(image)
    except Image.DecompressionBombError:
        cause = f"has more than {MOST_PIXELS:,} pixels; shrink it"
    except FileNotFoundError:
        cause = "is missing"
    except UnidentifiedImageError:
        cause = f"is damaged, or is none of {', '.join(FORMATS)}"
    except Exception as error:  # Each of Pillow's decoders has errors of its own for a damaged file.
        cause = f"cannot be read ({first_line(error)})"
    raise BadRow(f"the picture {name} {cause}")


def _key_of(image: Any) -> str:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:KEY_DIGITS]


def _as_file(image: Any, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(image: Any, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(_as_file(image, kind)).decode()}"


@dataclass(frozen=True, eq=False)
class Picture:
    key: str
    name: str
    """What messages call it."""
    size: tuple[int, int]
    source: Path | bytes

    def __str__(self) -> str:
        return f"[picture {self.key}]"

    def open(self) -> Any:
        try:
            if _key_of(image := _opened(self.source, self.name)) == self.key:
                return image
            cause = f"the picture {self.name} has changed since it was read"
        except BadRow as error:
            cause = str(error)
        raise InputError(cause=f"{cause[0].upper()}{cause[1:]}.", fix="Restore it, or start again.")

    def thumbnail(self) -> str:
        (image := self.open()).thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        return data_url(image, "jpeg")

    def copied_to(self, folder: Path) -> "Picture":
        if not (path := folder / self.key).exists():
            with atomic_file(path) as staging:
                staging.write_bytes(self.source if isinstance(self.source, bytes) else self.source.read_bytes())
        return replace(self, source=path)

    def stored(self) -> list[Any]:
        return [self.key, self.name, self.size, str(self.source)]

    @classmethod
    def load(cls, stored: list[Any]) -> "Picture":
        key, name, (width, height), path = stored
        if not PICTURE.fullmatch(f"[picture {key}]"):  # It names files.
            raise ValueError(f"{key!r:.40} is not a picture's key")
        return cls(key, name, (width, height), Path(path))


_on_disk: dict[str, Picture] = {}
_in_memory: WeakValueDictionary[str, Picture] = WeakValueDictionary()
"""Such a picture is forgotten with the row or the request that holds it."""


def remember(picture: Picture) -> Picture:
    if isinstance(picture.source, bytes):
        return _in_memory.setdefault(picture.key, picture)
    _on_disk[picture.key] = picture
    return picture


def find(key: str) -> Picture | None:
    return _in_memory.get(key) or _on_disk.get(key)


def require(key: str) -> Picture:
    if (picture := find(key)) is None:
        cause = "A picture of the run's held-out rows is missing from its folder pictures."
        raise InputError(cause=cause, fix="Restore that folder, or name a data file to score on.")
    return picture


def pictures_of(tokens: Ids) -> list[Picture]:
    return [require(span.key) for span in spans_in(tokens) if not span.part]


def read_picture(source: Any, name: str) -> Picture:
    """From a path, a file's bytes, a data URL or an image of Pillow's."""
    if isinstance(source, str):
        try:
            source = base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise BadRow(f"the picture {name} is not valid base64") from None
    image = _opened(source, name)
    source = _as_file(image, "png") if is_image(source) else source
    return remember(Picture(_key_of(image), name, image.size, source))


def split_at_pictures(text: str) -> list[str | Picture]:
    """Text that only looks like a reference, to no picture that is known, stays text."""
    pieces, start = list[str | Picture](), 0
    for match in PICTURE.finditer(text):
        if picture := find(match[1]):
            pieces += [text[start : match.start()], picture]
            start = match.end()
    return [each for each in (*pieces, text[start:]) if each]


def pictures_in(texts: Iterable[str]) -> list[Picture]:
    return [each for text in texts for each in split_at_pictures(text) if isinstance(each, Picture)]


def as_parts(text: str, part_for: Callable[[Picture], dict[str, Any]]) -> list[dict[str, Any]]:
    """A message's content as templates and servers take it."""
    return [{"type": "text", "text": x} if isinstance(x, str) else part_for(x) for x in split_at_pictures(text)]


def with_names(text: str) -> str:
    """For people."""
    return "".join(x if isinstance(x, str) else f"[picture {x.name}]" for x in split_at_pictures(text))
