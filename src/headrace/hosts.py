"""Checks the `Host` header against DNS rebinding.

A web page can point its own domain at 127.0.0.1 and then read a local server as if it were its own. The
`Host` header still has the page's domain, so a server on loopback accepts only local names.
"""

import ipaddress
import re
import reprlib
import socket
from collections.abc import Iterable

from headrace.errors import HeadraceError

_HOST = re.compile(r"(?:(?P<name>[\w.-]+)|\[(?P<ipv6>[0-9a-f:.]+)\])(?::[0-9]*)?", re.ASCII)


class AllowedHosts:
    """Allows local names and `names`, with any port. `*` is any name, and is the default off loopback."""

    def __init__(self, address: str = "127.0.0.1", names: Iterable[str] = ()) -> None:
        """`address` is the one that the server listens on, as `--host` gives it."""
        self._listed = frozenset(map(_parse_entry, names))
        self._own = {"localhost", address.lower()}
        self._any = "*" in self._listed or not (self._listed or resolves_to_loopback(address))

    def rejection(self, header: str | None) -> str | None:
        """Returns why this `Host` is refused, or None. No browser leaves the header out."""
        if header is None or self._any:
            return None
        name = _hostname(header)
        if name in self._own or name in self._listed or _is_loopback(name):
            return None
        return (
            f"this server does not answer to the Host {reprlib.repr(header)}: use localhost or 127.0.0.1, "
            f"or start it with --allowed-hosts {name[:255] or 'NAME'}"
        )

    def is_listed(self, header: str) -> bool:
        """Whether the user listed this exact name."""
        return _hostname(header) in self._listed


def _hostname(header: str) -> str:
    """Returns the name in lower case, without a port, brackets or a final dot. Empty if it is malformed."""
    match = _HOST.fullmatch(header.lower())
    return (match["name"] or match["ipv6"]).removesuffix(".") if match else ""


def _parse_entry(entry: str) -> str:
    if name := entry if entry == "*" else _hostname(entry) or _hostname(f"[{entry}]"):
        return name
    raise HeadraceError(f"--allowed-hosts takes names or addresses like host.docker.internal, not {entry!r}")


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def resolves_to_loopback(address: str) -> bool:
    try:
        found = socket.getaddrinfo(address or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):  # listening on it fails too, and says why
        return True
    return any(_is_loopback(str(address[0])) for *_, address in found)
