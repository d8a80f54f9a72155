"""What is known about the keys of a format that are not translated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any


def is_off(value: Any) -> bool:
    return not value or (isinstance(value, str) and value.strip().lower() in ("false", "none", "null"))


def _names_key(patterns: str, key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


@dataclass(frozen=True)
class KeyRules:
    """What untranslated keys mean. Fields hold names or shell patterns with spaces between, tried in order."""

    lacking: Mapping[str, str] = field(default_factory=dict)
    """Keys that ask for another job, with the feature that they need. They are refused unless they are off."""
    differing: Mapping[str, str] = field(default_factory=dict)
    """Keys that change a detail of the same job, with what Luthier does in their place."""
    idle: str = ""
    """Keys that leave what is learnt alone, and the options of features whose switch is in `lacking`.

    No pattern here may match a switch that is misspelt, which would then pass as idle.
    """

    def __add__(self, other: "KeyRules") -> "KeyRules":
        return KeyRules(
            {**self.lacking, **other.lacking}, {**self.differing, **other.differing}, f"{self.idle} {other.idle}"
        )

    def feature(self, key: str) -> str | None:
        return next((feature for keys, feature in self.lacking.items() if _names_key(keys, key)), None)

    def difference(self, key: str) -> str | None:
        return next((text for keys, text in self.differing.items() if _names_key(keys, key)), None)

    def is_idle(self, key: str) -> bool:
        return _names_key(self.idle, key)

    def knows(self, key: str) -> bool:
        return bool(self.feature(key) or self.difference(key) or self.is_idle(key))

    def lacking_names(self) -> Iterable[str]:
        return (name for keys in self.lacking for name in keys.split() if "*" not in name)


NO_RULES = KeyRules()
