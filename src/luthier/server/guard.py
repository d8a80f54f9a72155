"""Who may ask, and how much they may send."""

import secrets

from starlette.requests import Request

from luthier.network import comes_from_another_site, names_another_host
from luthier.server.errors import ApiError

MOST_BODY_BYTES = 2_000_000


def require_access(request: Request, key: str | None) -> None:
    if key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode("latin-1"), key.encode()):
            message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")
    elif names_another_host(request.headers) or comes_from_another_site(request.headers):
        message = "Without a key, the server answers only at localhost, and not to web pages. Set LUTHIER_API_KEY."
        raise ApiError(403, message)


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"A request may have {MOST_BODY_BYTES:,} bytes.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    return bytes(body)
