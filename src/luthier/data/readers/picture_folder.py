"""A folder of pictures as rows. A picture's answer is in a text file of its name, or else is its subfolder's name."""

import io
from collections.abc import Iterator, Sequence
from os.path import commonpath
from pathlib import Path, PurePosixPath

from luthier.data.readers.data_file import DataFile
from luthier.data.rows import Row, Tally
from luthier.recipe.schema import Data
from luthier.storage import digest


def caption_names(picture: str) -> tuple[str, str]:
    """The second is what OCR tools call it."""
    stem = picture.rpartition(".")[0]
    return f"{stem}.txt", f"{stem}.gt.txt"


def _caption_of(path: Path) -> Path | None:
    return next(filter(Path.is_file, map(path.with_name, caption_names(path.name))), None)


def folder_as_file(name: str, root: Path, pictures: Sequence[str]) -> DataFile:
    """`pictures` are paths from the root."""
    paths = tuple(root / each for each in pictures)
    files = [each for path in paths for each in (path, _caption_of(path)) if each and each.is_file()]
    stamps = [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in files]
    return DataFile(name, io.BytesIO, revision=digest(stamps), listed_pictures=paths, root=root)


def read_picture_folder(file: DataFile, settings: Data, tally: Tally) -> Iterator[Row]:
    captions = list(map(_caption_of, file.listed_pictures))
    names = [PurePosixPath(path.relative_to(file.folder).as_posix()) for path in file.listed_pictures]
    folders = {name.parent.parts for name in names}
    has_labels, shared = (
        any(folders),
        len(Path(commonpath([name.parent for name in names])).parts) if len(folders) > 1 else 0,
    )
    has_captions = sum(map(bool, captions)) > (len(captions) / 2 if len(folders) > 1 else 0)
    for caption, name in zip(captions, names, strict=True):
        fields = {"image": str(name)}
        if has_captions and caption:
            with DataFile.local(caption).open_text(settings.encoding, tally) as text:
                fields["text"] = text.read().strip()
        elif has_captions:
            fields["text"] = ""
        elif has_labels:
            fields["label"] = "/".join(name.parent.parts[shared:])
        yield Row(f"{file.name}/{name}", fields)
