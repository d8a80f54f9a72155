"""The layers that an adapter is put on, which PEFT takes as a list of names or as one regular expression."""

import re
from typing import Any

from luthier.recipe.foreign.translation import Translation

PATTERN_SIGNS = re.compile(r"[\\^$*+?()\[\]{}|]")
EVERY_LINEAR_LAYER = (["all"], ["all-linear"])


def targets(config: Translation, key: str, default: str = "") -> dict[str, Any]:
    """The key as `target_modules` or `target_pattern`."""
    items = config.texts(key, default)
    if not any(map(PATTERN_SIGNS.search, items)):
        names = config.names(key, default)
        return {"target_modules": [] if names in EVERY_LINEAR_LAYER else names}
    # A plain name among patterns stands for the end of a layer's name, as it does in a list of names.
    patterns = [item if PATTERN_SIGNS.search(item) else rf"(.*\.)?{re.escape(item)}" for item in items]
    pattern = patterns[0] if len(patterns) == 1 else "|".join(f"(?:{each})" for each in patterns)
    try:
        re.compile(pattern)
    except re.error as error:
        raise config.refuse(key, f"is not a regular expression ({error.msg}).", "Correct it, or list names.") from None
    return {"target_pattern": pattern}
