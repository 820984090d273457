"""The flags of `serve` that say where it listens, and who may call it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Option

from headrace.cli.options import AllowedHostsOption, Host, Port, split_commas
from headrace.cli.text_input import read_text
from headrace.errors import HeadraceError
from headrace.hosts import AllowedHosts

if TYPE_CHECKING:
    from headrace.server.auth import AccessPolicy


@dataclass(frozen=True)
class AccessOptions:
    heading: ClassVar = "Access"

    host: Host = "127.0.0.1"
    port: Port = 8080
    api_key: Annotated[
        str | None, Option(metavar="KEY,...", help="Require one of these keys, except for /health.")
    ] = None
    api_key_file: Annotated[Path | None, Option(metavar="FILE", help="More keys, one on each line.")] = None
    cors_origins: Annotated[
        str | None, Option(metavar="ORIGIN,...", help="Let these web pages call the server; * is any.")
    ] = None
    allowed_hosts: AllowedHostsOption = None

    def policy(self) -> "AccessPolicy":
        from headrace.server.auth import AccessPolicy

        hosts = AllowedHosts(self.host, split_commas("--allowed-hosts", self.allowed_hosts))
        return AccessPolicy(self._keys(), split_commas("--cors-origins", self.cors_origins), hosts)

    def _keys(self) -> tuple[str, ...]:
        """A source of keys that turns out to be empty must not leave the server open."""
        keys = split_commas("--api-key", self.api_key)
        if self.api_key_file:
            lines = map(str.strip, read_text(self.api_key_file).split("\n"))
            if not (listed := [line for line in lines if line and not line.startswith("#")]):
                raise HeadraceError(f"--api-key-file: {self.api_key_file} has no keys in it")
            keys += tuple(listed)
        for name in ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"):  # Typer takes an empty one for unset
            if not keys and name in os.environ:
                raise HeadraceError(f"{name} is empty; unset it to serve without a key")
        return keys
