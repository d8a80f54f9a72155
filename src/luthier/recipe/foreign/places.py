"""Where the files that a config names are found."""

import re
from pathlib import Path

from luthier.recipe.foreign.translation import Translation

HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
FILE_NAME = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt)(\.\w+)?$", re.IGNORECASE)


def root_of(config: Translation, name: str) -> Path | None:
    """The folder in which a relative name exists: the config's, the working directory, or one above the config.

    Other tools are started at the top of a project, and their configs lie deeper in it.
    """
    folder = Path(config.place).absolute().parent
    return next((root for root in (folder, Path.cwd(), *folder.parents) if _exists(root / name)), None)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def is_hub_name(config: Translation, name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not FILE_NAME.search(name) and root_of(config, name) is None
