"""Which `Host` headers a server answers.

A web page can point its own domain at 127.0.0.1 and then read a local server as if it were its own (DNS
rebinding). The `Host` header still has the page's domain, so a server on loopback takes only local names.
"""

import ipaddress
import re
import reprlib
import socket
from collections.abc import Iterable

from headrace.errors import HeadraceError

_HOST = re.compile(r"(?:(?P<name>[\w.-]+)|\[(?P<ipv6>[0-9a-f:.]+)\])(?::[0-9]*)?", re.ASCII)


class AllowedHosts:
    """Local names and `names`, with any port. `*` is any name, and is the default off loopback."""

    def __init__(self, address: str = "127.0.0.1", names: Iterable[str] = ()) -> None:
        """`address` is the one that the server listens on, as `--host` gives it."""
        self._listed = frozenset(map(_listed_name, names))
        self._own = {"localhost", address.lower()}
        self._any = "*" in self._listed or not (self._listed or _resolves_to_loopback(address))

    def refusal(self, header: str | None) -> str | None:
        """Why a request with this `Host` is refused, if it is. No browser leaves the header out."""
        if header is None or self._any:
            return None
        name = _name(header)
        if name in self._own or name in self._listed or _is_loopback(name):
            return None
        return (
            f"this server does not answer to the Host {reprlib.repr(header)}: use localhost or 127.0.0.1, "
            f"or start it with --allowed-hosts {name[:255] or 'NAME'}"
        )

    def lists(self, header: str) -> bool:
        """Whether the user gave this very name."""
        return _name(header) in self._listed


def _name(header: str) -> str:
    """In lower case, without a port, brackets or a final dot. Empty if the header is malformed."""
    match = _HOST.fullmatch(header.lower())
    return (match["name"] or match["ipv6"]).removesuffix(".") if match else ""


def _listed_name(entry: str) -> str:
    if name := entry if entry == "*" else _name(entry) or _name(f"[{entry}]"):
        return name
    raise HeadraceError(f"--allowed-hosts takes names or addresses like host.docker.internal, not {entry!r}")


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _resolves_to_loopback(address: str) -> bool:
    try:
        found = socket.getaddrinfo(address or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):  # listening on it fails too, and says why
        return True
    return any(_is_loopback(str(place[0])) for *_, place in found)
