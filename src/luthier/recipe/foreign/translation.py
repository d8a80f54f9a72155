"""Reading a foreign config key by key, with a record of what was read, remarked on and found lacking."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from luthier.errors import InputError

REMOVE = "Remove it to train without."
TYPO_SIMILARITY = 0.92


def _kind(value: Any) -> str:
    """What a wrong value is, without showing it: it might be a secret."""
    if isinstance(value, bool):
        return "true" if value else "false"
    kinds = ((Mapping, "a mapping"), (list, "a list"), (int | float, "a number"))
    return next((name for kind, name in kinds if isinstance(value, kind)), "text")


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


NO_RULES = KeyRules()


class Translation:
    def __init__(self, source: Any, place: str, prefix: str = "", rules: KeyRules = NO_RULES) -> None:
        if not isinstance(source, Mapping | None):
            raise InputError(f"{place}: {prefix.rstrip('.')}", f"should hold keys with values, but is {_kind(source)}.")
        self.source = {str(key): value for key, value in (source or {}).items()}
        self.place, self.prefix, self.rules = place, prefix, rules
        self.asked: set[str] = set()
        self.parts: list[Translation] = []
        self.remarks: list[str] = []
        self.refusals: list[InputError] = []

    def refuse(self, key: str, cause: str, fix: str = "") -> InputError:
        return InputError(f"{self.place}: {self.prefix}{key}", cause, fix, key="")

    def lacks(self, key: str, feature: str, fix: str = REMOVE) -> None:
        """Refuse a key once the whole config is read, so that one message names every such key."""
        self.asked.add(key)
        self.refusals.append(self.refuse(key, f"Luthier has no {feature}.", fix))

    def require_off(self, keys: str, feature: str, fix: str = REMOVE) -> None:
        """Refuse those of these keys, separated by spaces, that are on."""
        for key in filter(self.is_on, keys.split()):
            self.lacks(key, feature, fix)

    def remark(self, key: str, text: str) -> None:
        if self.take(key) is not None:
            self.remarks.append(f"{self.prefix}{key} {text}")

    def ignore(self, keys: str) -> None:
        """Declare that these keys, separated by spaces, have no effect in this config."""
        self.rules += KeyRules(idle=keys)

    def peek(self, key: str) -> Any:
        """A value that decides something else. The key itself is still left to the rules."""
        return self.source.get(key)

    def is_on(self, key: str) -> bool:
        return not is_off(self.take(key))

    def take(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        value = self.source.get(key)
        return default if value is None else value

    def take_all(self) -> dict[str, Any]:
        self.asked |= self.source.keys()
        return self.source

    def text(self, key: str, default: str | None = None) -> Any:
        """A key's text; empty counts as unset. A number is text too: YAML reads a subset named 2024 as one."""
        value = self.take(key)
        if value is None or value == "" or value is False:
            return default
        if isinstance(value, Mapping | list | bool):
            raise self.refuse(key, f"should be one text, but is {_kind(value)}.")
        return str(value)

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.take(key, default)
        try:
            if not isinstance(value, bool):
                return value if value is None or isinstance(value, int) else float(value)
        except (TypeError, ValueError):
            pass
        raise self.refuse(key, f"should be a number such as 8 or 0.5, but is {_kind(value)}.")

    def switch(self, key: str, default: bool | None = False) -> Any:
        value = self.take(key, default)
        if value is None:
            return None
        word = str(value).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise self.refuse(key, f"should be true or false, but is {_kind(value)}.")
        return word in ("true", "1")

    def texts(self, key: str, default: Any = ()) -> list[str]:
        """A list of texts, or one text, exactly as written."""
        value = self.take(key, default)
        items = value if isinstance(value, list | tuple) else [value] if value else []
        if nested := [item for item in items if isinstance(item, Mapping | list)]:
            raise self.refuse(key, f"should be a list of names, but holds {_kind(nested[0])}.")
        return [str(item) for item in items if item is not None and item != ""]

    def names(self, key: str, default: Any = ()) -> list[str]:
        """A list of names, or one text with commas between them."""
        items = self.texts(key, default)
        if items and not isinstance(self.take(key, default), list | tuple):
            items = items[0].split(",")
        return [item.strip() for item in items if item.strip()]

    def choice(self, key: str, meanings: Mapping[Any, Any], default: str | None, feature: str) -> Any:
        """The meaning of the key's value. Another value is refused, and the default's meaning stands in till then."""
        value = self.text(key, default)
        if value not in meanings:
            known = ", ".join(name for name in meanings if name)
            self.lacks(key, f"{feature} {value!r:.60}", f"Use one of: {known}.")
            value = default
        return meanings[value]

    def required(self, key: str) -> Any:
        value = self.take(key)
        if value is False or value in (None, "", []):
            self.require_no_typos()
            raise self.refuse(key, "is missing.", "Add it.")
        return value

    def part(self, key: str, source: Any = None, rules: KeyRules = NO_RULES) -> "Translation":
        source = (self.take(key) or None) if source is None else source
        self.parts.append(Translation(source, self.place, f"{self.prefix}{key}.", rules))
        return self.parts[-1]

    def items(self, key: str, rules: KeyRules = NO_RULES) -> list["Translation"]:
        value = self.take(key) or []
        if not isinstance(value, list | dict):
            raise self.refuse(key, f"should be a list, but is {_kind(value)}.")
        named = value.items() if isinstance(value, dict) else enumerate(value)
        return [self.part(f"{key}.{name}", item or {}, rules) for name, item in named]

    def with_parts(self) -> Iterator["Translation"]:
        yield self
        for part in self.parts:
            yield from part.with_parts()

    def unread(self) -> list[str]:
        """The keys that are set and were not translated."""
        return [key for key, value in self.source.items() if key not in self.asked and value is not None]

    def require_supported(self) -> None:
        """Raise one refusal for all that Luthier lacks."""
        refusals = []
        for part in self.with_parts():
            for key in part.unread():
                if (feature := part.rules.feature(key)) and not is_off(part.source[key]):
                    refusals.append(part.refuse(key, f"Luthier has no {feature}.", REMOVE))
            refusals += part.refusals
        if refusals:
            first, *others = {str(refusal): refusal for refusal in refusals}.values()
            raise first.with_others(others) from None

    def require_no_typos(self) -> None:
        lacking = {name for keys in self.rules.lacking for name in keys.split() if "*" not in name}
        absent = (self.asked | lacking) - self.source.keys()
        for key in self.unread():
            if self.rules.knows(key):
                continue
            spelling = key.strip().lower().replace("-", "_").replace(" ", "_")
            if nearest := get_close_matches(spelling, sorted(absent), n=1, cutoff=TYPO_SIMILARITY):
                raise self.refuse(key, "no such setting.", f"Did you mean {nearest[0]}?")


HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
FILE_NAME = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt)(\.\w+)?$", re.IGNORECASE)


def root_of(config: Translation, name: str) -> Path | None:
    """The folder in which a relative name exists: the config's, the working directory, or one above the config.

    Other tools are started at the top of a project, and their configs lie deeper in it.
    """
    folder = Path(config.place).absolute().parent
    roots = folder, Path.cwd(), *folder.parents
    # Unlike pathlib, this does not raise for a name that cannot be a path.
    return next((root for root in roots if os.path.exists(root / name)), None)  # noqa: PTH110


def is_hub_name(config: Translation, name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not FILE_NAME.search(name) and root_of(config, name) is None


SECRET = re.compile(r"(_key|hub_token|auth_token|access_token|hf_token|password|secret|webhook_url)$")


def notes(config: Translation) -> list[str]:
    """What the user is told of keys that are not applied. Their values might be secrets, and are left out."""
    remarks, idle, unknown = [], [], []
    for part in config.with_parts():
        remarks += part.remarks
        for key in part.unread():
            name, value = part.prefix + key, part.source[key]
            if SECRET.search(key):
                if not is_off(value) and value is not True:
                    remarks.append(f"{name} is not read or stored. Put secrets in the environment or in .env.")
            elif part.rules.feature(key):
                continue  # It is off, or the config would have been refused.
            elif difference := part.rules.difference(key):
                if not is_off(value):
                    remarks.append(f"{name} is not applied: {difference}.")
            elif part.rules.is_idle(key):
                idle.append(name)
            else:
                unknown.append(name)
    if unknown:
        cause = f"Luthier does not know these keys, and trains without them: {', '.join(unknown)}."
        remarks.insert(0, f"{cause} If they change the job in their own tool, this run differs from it.")
    if idle:
        remarks.append(f"These keys have no effect here: {', '.join(idle)}.")
    return list(dict.fromkeys(remarks))
