"""Using a model from the Hub's cache when the Hub does not answer. Its client would retry for minutes first."""

import threading
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_session, try_to_load_from_cache

PATIENCE_SECONDS = 3


def cached_folder(name: str, revision: str | None) -> Path | None:
    """The cache's copy of a Hub model, which is named after its commit."""
    with suppress(ValueError):  # The name is a path.
        cached = None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json", revision=revision)
        return Path(cached).parent if isinstance(cached, str) else None
    return None


def _hub_answers() -> bool:
    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):  # The HTTP library has errors of its own.
            if get_session().head(constants.ENDPOINT, timeout=PATIENCE_SECONDS).status_code < 502:
                answered.set()

    asking = threading.Thread(target=ask, daemon=True)  # No timeout covers looking up a host's name.
    asking.start()
    asking.join(PATIENCE_SECONDS)
    return answered.is_set()


def must_use_cache(name: str, revision: str | None) -> bool:
    return cached_folder(name, revision) is not None and not _hub_answers()


def has_cached_weights(name: str, revision: str | None) -> bool:
    folder = cached_folder(name, revision)
    return folder is not None and any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())
