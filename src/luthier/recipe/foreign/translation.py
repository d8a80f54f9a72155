"""Reading a foreign config key by key, so that each is mapped, reported as having no effect, or refused."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from luthier.errors import InputError

SECRET = re.compile(r"(_key|hub_token|auth_token|hf_token|password|secret)$")


class Translation:
    def __init__(self, source: Any, place: str, prefix: str = "") -> None:
        if not isinstance(source, Mapping | None):
            raise InputError(f"{place}: {prefix.rstrip('.')} should hold keys with values, but is {source!r:.40}.")
        self.source, self.place, self.prefix = {str(key): value for key, value in (source or {}).items()}, place, prefix
        self.asked: set[str] = set()
        self.parts: list[Translation] = []
        self.remarks: list[str] = []

    def refuse(self, key: str, cause: str) -> InputError:
        return InputError(f"{self.place}: {self.prefix}{key}: {cause}")

    def take(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        value = self.source.get(key)
        return default if value is None else value

    def take_all(self) -> dict[str, Any]:
        self.asked |= self.source.keys()
        return self.source

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.take(key, default)
        try:
            if not isinstance(value, bool):
                return value if value is None or isinstance(value, int) else float(value)
        except (TypeError, ValueError):
            pass
        raise self.refuse(key, f"should be a number, but is {value!r:.40}.")

    def switch(self, key: str, default: bool | None = False) -> Any:
        value = self.take(key, default)
        if not isinstance(value, bool | None):
            raise self.refuse(key, f"should be true or false, but is {value!r:.40}.")
        return value

    def names(self, key: str, default: Any = ()) -> list[str]:
        value = self.take(key, default)
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        return [str(item).strip() for item in items if str(item).strip()]

    def choice(self, key: str, meanings: Mapping[Any, Any], default: Any) -> Any:
        value = self.take(key, default)
        if isinstance(value, dict | list) or value not in meanings:
            raise self.refuse(key, f"{value!r:.40} is not supported. Use one of: {', '.join(map(str, meanings))}.")
        return meanings[value]

    def required(self, key: str) -> Any:
        if (value := self.take(key)) is None:
            self.require_no_typos()
            raise self.refuse(key, "is missing. Add it.")
        return value

    def part(self, key: str, source: Any = None) -> "Translation":
        self.parts.append(Translation(self.take(key) if source is None else source, self.place, f"{self.prefix}{key}."))
        return self.parts[-1]

    def items(self, key: str) -> list["Translation"]:
        value = self.take(key, [])
        if not isinstance(value, list | dict):
            raise self.refuse(key, f"should be a list, but is {value!r:.40}.")
        return [
            self.part(f"{key}.{name}", item or {})
            for name, item in (value.items() if isinstance(value, dict) else enumerate(value))
        ]

    def forbid(self, *keys: str, cause: str) -> None:
        for key in keys:
            if self.take(key):
                raise self.refuse(key, cause)

    def remark(self, key: str, text: str) -> None:
        if self.take(key) is not None:
            self.remarks.append(f"{self.prefix}{key} {text}")

    def _all(self) -> Iterator["Translation"]:
        yield self
        for part in self.parts:
            yield from part._all()

    def require_no_typos(self) -> None:
        for key in self.source.keys() - self.asked:
            if nearest := get_close_matches(key, self.asked - self.source.keys(), n=1, cutoff=0.92):
                raise self.refuse(key, f"no such setting. Did you mean {nearest[0]}?")

    def notes(self) -> list[str]:
        """Never with a value, which might be a secret."""
        idle, notes = [], []
        for part in self._all():
            part.require_no_typos()
            idle += [part.prefix + key for key in part.source if key not in part.asked]
            notes += part.remarks
        notes += [
            f"{key} is not read or stored. Put secrets in the environment or in .env."
            for key in idle
            if SECRET.search(key)
        ]
        idle = [key for key in idle if not SECRET.search(key)]
        return notes + ([f"These keys have no effect here: {', '.join(idle)}."] if idle else [])


def without_nulls(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {key: without_nulls(value) for key, value in settings.items() if value is not None}
    return [without_nulls(item) for item in settings] if isinstance(settings, list) else settings
