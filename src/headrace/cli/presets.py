"""Turns the router's command line, its folder and its presets file into each model's command line."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from typer import BadParameter

from headrace.cli.options import split_commas
from headrace.cli.text_input import read_text
from headrace.errors import HeadraceError
from headrace.server.router.presets import GLOBAL, STOP_SECONDS, Preset, Setting, parse_ini, scan_folder

_log = logging.getLogger(__name__)

IDLE_SECONDS = 1800
SOURCES = ("model", "model_flag", "hf_repo")  # the parameters that name a model

_SECRETS = ("hf_token", "decode_key", "slot_token")
_PRESET_SWITCHES = ("load-on-startup", "dedup-cache-models")
_SWITCH_WORDS = dict.fromkeys(("true", "on", "enabled", "yes", "1"), True) | dict.fromkeys(
    ("false", "off", "disabled", "no", "0"), False
)

Values = dict[str, Any]  # by the name of a parameter of `serve`, or by a key that only presets have


@dataclass(frozen=True)
class PresetReader:
    ctx: Any  # Typer's, of `serve`
    reserved: frozenset[str]  # those that are the router's alone
    temporary_cache: Values  # the flags for a model that has no `cache-dir` of its own
    given: Values  # which override the presets

    @cached_property
    def parameters(self) -> dict[str, Any]:
        return {parameter.name: parameter for parameter in self.ctx.command.params}

    def read(self, folder: Path | None, file: Path | None) -> list[Preset]:
        sections = parse_ini(read_text(file), file) if file else {}
        shared = self._values(sections.pop(GLOBAL, ()))
        if shared.keys() & {*SOURCES, "alias"}:
            raise HeadraceError(f"{file}: a model's path and aliases belong under its [name]")
        found = scan_folder(folder) if folder else {} if sections else _downloaded()
        models: dict[str, Values] = {name: {"model_flag": path} for name, path in sorted(found.items())}
        for name, settings in sections.items():
            own = self._values(settings)
            if own.keys() & SOURCES:
                models[name] = own
            elif name in models or "/" in name:
                models[name] = models.get(name, {"hf_repo": name}) | own
            else:
                _log.warning("%s: skipping [%s], which has no `model` and is not in --models-dir", file, name)
        if not models and (folder or file):
            raise HeadraceError(f"there are no models in {folder or file}")
        if not models:
            raise HeadraceError("give a MODEL: a GGUF file, a folder of them, or owner/repo[:quant]")
        presets = [self.preset(name, shared | own) for name, own in models.items()]
        _check_names(presets)
        return presets

    def preset(self, name: str, own: Values) -> Preset:
        defaults = {} if "cache_dir" in own else self.temporary_cache
        values = defaults | own | self.given
        on_startup = values.get("load-on-startup", False)
        idle = values.pop("sleep_idle_seconds", -1 if on_startup else IDLE_SECONDS)
        aliases, tags = (split_commas(f"[{name}] {key}", values.pop(key, None)) for key in ("alias", "tags"))
        environment = {self.parameters[key].envvar[0]: values.pop(key) for key in _SECRETS if key in values}
        flags = (
            _words(self.parameters[key], value) for key, value in values.items() if key in self.parameters
        )
        return Preset(
            name,
            (*(word for words in flags for word in words), "--alias", name),
            aliases,
            tags,
            environment,
            on_startup,
            idle if idle > 0 else math.inf,
            values.get("stop-timeout", STOP_SECONDS),
            cache_is_temporary=bool(defaults),
        )

    def _values(self, settings: Iterable[Setting]) -> Values:
        values: Values = {}
        for key, text, where in settings:
            try:
                name, value = self._parse(key, text)
            except (BadParameter, HeadraceError, ValueError) as error:
                raise HeadraceError(f"{where}: {key}: {error}") from None
            if name in self.reserved:
                _log.warning("%s: ignoring %s, which belongs on the command line", where, key)
            else:
                values[name] = [*values.get(name, ()), *value] if isinstance(value, list) else value
        return values

    def _parse(self, key: str, text: str) -> tuple[str, object]:
        if key in _PRESET_SWITCHES:
            return key, _switch(text)
        if key == "stop-timeout":
            return key, int(text)
        parameter, is_opposite = self._find(key)
        if parameter.name.startswith("api_key"):  # to ignore it would leave the server open
            raise HeadraceError("keys are for the whole server; give them on its command line")
        if parameter.is_flag:
            return parameter.name, _switch(text) != is_opposite
        if parameter.multiple:
            return parameter.name, [text]
        return parameter.name, parameter.process_value(self.ctx, text)

    def _find(self, key: str) -> tuple[Any, bool]:
        """Finds the parameter that a key names, and says whether the key is its opposite, like `no-mmap`."""
        flag = key.removeprefix("LLAMA_ARG_").lower() if key.startswith("LLAMA_ARG_") else key
        spellings = {dashes + flag.replace("_", "-") for dashes in ("-", "--")}
        for parameter in self.parameters.values():
            if spellings.intersection(parameter.opts) or key in (parameter.envvar or ()):
                return parameter, False
            if spellings.intersection(parameter.secondary_opts):
                return parameter, True
        raise HeadraceError("`headrace serve` has no such flag")


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_WORDS:
        raise HeadraceError(f"expected true or false, not {text!r}")
    return _SWITCH_WORDS[text.lower()]


def _words(parameter: Any, value: Any) -> list[str]:
    if parameter.param_type_name == "argument":
        return ["--model", str(value)]
    if parameter.is_flag:
        return list((parameter.opts if value else parameter.secondary_opts)[-1:])
    flag = next(flag for flag in parameter.opts if flag.startswith("--"))
    return [word for one in (value if parameter.multiple else [value]) for word in (flag, str(one))]


def _downloaded() -> dict[str, str]:
    """Each is loaded by its name, since its path changes when it is updated or converted again."""
    from headrace.models.catalog import local_models

    return {model.name: model.name for model in local_models() if model.status == "ready"}


def _check_names(presets: list[Preset]) -> None:
    owners: dict[str, str] = {}
    for preset in presets:
        for name in (preset.name, *preset.aliases):
            if owners.setdefault(name, preset.name) != preset.name:
                raise HeadraceError(f"the name {name!r} is both [{owners[name]}]'s and [{preset.name}]'s")
