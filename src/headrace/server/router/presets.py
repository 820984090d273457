"""The models that a router offers: those in a folder, and those in llama-server's INI file of presets."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.formats.gguf_names import GgufIndex

GLOBAL = "*"  # the section that applies to every model
STOP_SECONDS = 120.0  # to save the prefix cache and exit

_COMMENT = r"\s*(?:[;#].*)?"
_CASED_KEY = re.compile(r"LLAMA_\w+|C[brd]*")  # variables, and CPU masks: -C is not -c
_SECTION = re.compile(rf"\[(?P<name>[^]]+)\]{_COMMENT}")
_SETTING = re.compile(
    rf"""-*(?P<key>[A-Za-z_][\w.-]*)\s*=\s*(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<bare>[^;#]*)){_COMMENT}"""
)
FOLDER_MODELS = ("config.json", "model_index.json")  # by which a checkpoint and a pipeline are known


@dataclass(frozen=True)
class Preset:
    name: str
    arguments: tuple[str, ...]  # of `headrace serve`
    aliases: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)  # secrets, which `ps` would show in arguments
    load_on_startup: bool = False
    idle_seconds: float = float("inf")
    stop_seconds: float = STOP_SECONDS
    cache_is_temporary: bool = False  # the router deletes it as it stops


class Setting(NamedTuple):
    key: str
    value: str
    where: str  # for messages


def parse_ini(text: str, path: Path) -> dict[str, list[Setting]]:
    """Returns each section's settings. As in llama-server, a comment may begin anywhere in a line."""
    sections: dict[str, list[Setting]] = {}
    name = GLOBAL
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        where = f"{path}, line {number}"
        if (header := _SECTION.fullmatch(line)) and (name := header["name"].strip()):
            if name in sections and name != GLOBAL:
                raise HeadraceError(f"{where}: there is a section [{name}] already")
            sections.setdefault(name, [])
        elif setting := _SETTING.fullmatch(line):
            value = setting["double"] or setting["single"] or (setting["bare"] or "").rstrip()
            if value.startswith("~/"):
                value = str(Path(value).expanduser())
            key = setting["key"] if _CASED_KEY.fullmatch(setting["key"]) else setting["key"].lower()
            if key != "version":
                sections.setdefault(name, []).append(Setting(key, value, where))
        elif not re.fullmatch(_COMMENT, line):
            raise HeadraceError(f"{where}: expected [name] or key = value, not {line[:80]!r}")
    return sections


def scan_folder(folder: Path) -> dict[str, Path]:
    """Names each GGUF by its file, or by its subfolder if it is alone there. Other models are folders."""
    if not folder.is_dir():
        raise HeadraceError(f"--models-dir: {folder} is not a folder")
    models = _ggufs(folder)
    for subfolder in sorted(filter(os.path.isdir, folder.glob("[!.]*"))):
        found = _ggufs(subfolder)
        if len(found) > 1:
            models |= {f"{subfolder.name}/{name}": path for name, path in found.items()}
        elif found or any(os.access(subfolder / name, os.R_OK) for name in FOLDER_MODELS):
            name = f"{subfolder.name}/" if subfolder.name in models else subfolder.name
            models[name] = next(iter(found.values()), subfolder)
    return models


def _ggufs(folder: Path) -> dict[str, Path]:
    files = filter(os.path.isfile, folder.glob("[!.]*.gguf"))
    names = GgufIndex({file.name: file.stat().st_size for file in files}).models
    return {re.sub(r"(-00001-of-\d+)?\.gguf$", "", name): folder / name for name in names}
