"""A zip is unpacked into the cache once, and is then read as a folder."""

import shutil
import zipfile
import zlib
from pathlib import Path

from luthier.display import file_size, short_path
from luthier.errors import InputError, first_line
from luthier.storage import atomic_folder, cache_folder, files_digest, writing_to_cache

MOST_GROWTH, ALWAYS_UNPACKED_BYTES, MOST_FILES = 100, 100_000_000, 2_000_000
UNPACK_IT = "Unpack it yourself, and name the folder."


def _require_room(archive: zipfile.ZipFile, path: Path, cache: Path) -> None:
    members = archive.infolist()
    size = sum(member.file_size for member in members)
    if size > max(ALWAYS_UNPACKED_BYTES, MOST_GROWTH * path.stat().st_size) or len(members) > MOST_FILES:
        cause = f"would unpack to {len(members):,} files of {file_size(size)}, which is far more than its own size."
        raise InputError(short_path(path), cause, UNPACK_IT)
    if size > shutil.disk_usage(cache).free:
        cause = f"unpacks to {file_size(size)}, for which {cache} has no room."
        raise InputError(short_path(path), cause, "Set LUTHIER_CACHE to a folder on a larger disk.")


def unpacked(path: Path) -> Path:
    folder = cache_folder("unpacked") / files_digest([path.absolute()])
    if not folder.exists():
        try:
            with writing_to_cache(), zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
                _require_room(archive, path, folder.parent)
                for member in archive.infolist():  # PowerShell writes the separator of Windows.
                    member.filename = member.filename.replace("\\", "/")
                with atomic_folder(folder) as staging:
                    archive.extractall(staging, archive.infolist())  # It keeps them inside, and makes no links.
        except UnicodeDecodeError:
            raise InputError(short_path(path), "has file names that are not in UTF-8.", UNPACK_IT) from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # The last is for a password.
            if not folder.exists():  # Otherwise another process has just unpacked it.
                raise InputError(short_path(path), f"cannot be unpacked ({first_line(error)}).", UNPACK_IT) from None
    inside = [each for each in folder.iterdir() if not each.name.startswith((".", "__"))]
    is_wrapped = len(inside) == 1 and inside[0].is_dir()  # As when a folder is zipped, and not its content.
    return inside[0] if is_wrapped else folder
