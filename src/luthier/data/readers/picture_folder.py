"""A folder of pictures as rows. A picture's answer is in a text file of its name, or else is its subfolder's name."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from luthier.data.readers.data_file import DataFile
from luthier.data.rows import Row, Tally
from luthier.recipe.schema import Data
from luthier.storage import digest


def folder_as_file(name: str, root: Path, pictures: Sequence[str]) -> DataFile:
    """`pictures` are paths from the root."""
    paths = tuple(root / each for each in pictures)
    files = [each for path in paths for each in (path, path.with_suffix(".txt")) if each.is_file()]
    stamps = [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in files]
    return DataFile(name, io.BytesIO, revision=digest(stamps), listed_pictures=paths, root=root)


def read_picture_folder(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    has_captions = any(path.with_suffix(".txt").is_file() for path in file.listed_pictures)
    names = [PurePosixPath(path.relative_to(file.folder).as_posix()) for path in file.listed_pictures]
    has_labels = any(name.parent.name for name in names)
    for path, name in zip(file.listed_pictures, names, strict=True):
        fields = {"image": str(name)}
        if has_captions and (caption := path.with_suffix(".txt")).is_file():
            with DataFile.local(caption).open_text(settings.encoding, tally) as text:
                fields["text"] = text.read().strip()
        elif has_captions:
            fields["text"] = ""
        elif has_labels:
            fields["label"] = "/".join(name.parent.parts)
        yield Row(f"{file.name}/{name}", fields)
