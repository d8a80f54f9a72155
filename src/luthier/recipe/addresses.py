"""A model behind an OpenAI-compatible server, which is written MODEL@ADDRESS."""

import re
from typing import NamedTuple

from luthier.errors import InputError


class RemoteModel(NamedTuple):
    name: str
    address: str


def remote_model(given: str) -> RemoteModel | None:
    found = re.fullmatch(r"(.+?)@(https?://.+)", given, re.IGNORECASE)
    return RemoteModel(found[1], found[2].rstrip("/")) if found else None


class SecretInAddress(Exception):
    """No `ValueError`, whose message pydantic would follow with the secret itself."""

    def explained(self) -> InputError:
        cause = "A model's address has a login or a query, which would be stored with the run."
        return InputError(cause=cause, fix="Put the key in LUTHIER_TEACHER_KEY or LUTHIER_JUDGE_KEY instead.")


def without_secrets(given: str) -> str:
    if (remote := remote_model(given)) and re.search("[@?#]", remote.address):
        raise SecretInAddress
    return given
