"""Listening for requests, and telling those of this machine's user from those of other sites."""

import ipaddress
import os
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from luthier.errors import InputError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        fix = "Pick another --port or --host."
        raise InputError(cause=f"Cannot listen on {host}, port {port} ({cause}).", fix=fix) from None


def names_another_host(headers: Mapping[str, str]) -> bool:
    """Whether a request is addressed to more than loopback. Another site can point a name of its own at that."""
    try:
        return not is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
    except ValueError:
        return True


def comes_from_another_site(headers: Mapping[str, str]) -> bool:
    """Whether a page from elsewhere has made the user's browser send the request."""
    return "origin" in headers and headers["origin"].partition("//")[2] != headers.get("host")
