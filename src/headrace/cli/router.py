"""`headrace serve` with several models, or with one that is unloaded when idle."""

import math
import os
import shutil
import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from typer import Option

from headrace.cli.access import AccessOptions
from headrace.cli.console import LogOptions
from headrace.cli.options import Loader, split_commas
from headrace.cli.presets import IDLE_SECONDS, SOURCES, PresetReader, Values
from headrace.errors import HeadraceError
from headrace.server.router import RESPONSES_VARIABLE
from headrace.server.router.presets import FOLDER_MODELS, Preset
from headrace.sizes import MIB

FREE_DISK_SHARE = 0.25  # the most that the temporary prefix cache takes by default


@dataclass(frozen=True)
class OptionalLoader(Loader):
    needs_model: ClassVar = False


@dataclass(frozen=True)
class RouterOptions:
    heading: ClassVar = "Several models"

    models_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Serve the models in it, each loaded on demand.")
    ] = None
    models_preset: Annotated[
        Path | None, Option(metavar="FILE", help="An INI file with a section of flags for each model.")
    ] = None
    models_max: Annotated[int, Option(min=0, metavar="N", help="Models loaded at once; 0: no limit.")] = 1
    models_autoload: Annotated[
        bool, Option("--models-autoload/--no-models-autoload", help="Load a model that a request names.")
    ] = True
    sleep_idle_seconds: Annotated[
        int | None,
        Option(min=-1, metavar="N", help=f"Unload when idle; -1: never. With several: {IDLE_SECONDS}."),
    ] = None

    def is_needed(self, load: Loader) -> bool:
        if RESPONSES_VARIABLE in os.environ:  # this is a router's child
            return False
        return not self._is_single(load) or (self.sleep_idle_seconds or 0) > 0

    def serve(self, ctx: Any, load: Loader, access: AccessOptions, cache_disk: float) -> None:
        """Serves until a signal comes. `ctx` is Typer's, with all the flags of `serve`."""
        from headrace.server.router.app import listening
        from headrace.server.router.routes import RouterConfig
        from headrace.server.router.workspace import temporary_cache

        policy, single = access.policy(), self._is_single(load)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                signal.signal(number, _exit)
        with ExitStack() as stack:
            cache: Values = {}
            if cache_disk and not ctx.params["cache_dir"]:
                cache["cache_dir"] = folder = stack.enter_context(temporary_cache())
                if _source(ctx, "cache_disk") == "DEFAULT":
                    room = min(cache_disk, shutil.disk_usage(folder).free * FREE_DISK_SHARE)
                    cache["cache_disk"] = int(room // MIB)
            reader = _reader(ctx, cache)
            read = partial(_single, reader, ctx, load) if single else partial(reader.read, *self._paths(load))
            config = RouterConfig(read, self.models_max or math.inf, self.models_autoload, single)
            with listening(config, access.host, access.port, policy, ui=ctx.params["show_ui"]):
                signal.pause()

    def _is_single(self, load: Loader) -> bool:
        return bool(load.name) and not any(self._paths(load))

    def _paths(self, load: Loader) -> tuple[Path | None, Path | None]:
        """The folder of models and the presets file. MODEL may be either."""
        folder, file, model = self.models_dir, self.models_preset, Path(load.name)
        if not load.name:
            return folder, file
        if not folder and model.is_dir() and not any((model / name).exists() for name in FOLDER_MODELS):
            return model, file
        if not file and model.suffix.lower() == ".ini":
            return folder, model
        if folder or file:
            raise HeadraceError(f"give either {load.name!r} or --models-{'dir' if folder else 'preset'}")
        return None, None


def _reader(ctx: Any, cache: Values) -> PresetReader:
    """Also takes the router's own flags out of the environment, which its children inherit."""
    own = {field.name for group in (AccessOptions, LogOptions, RouterOptions) for field in fields(group)}
    withheld = own | {*SOURCES, "hf_file", "alias"}
    for parameter in ctx.command.params:
        for variable in (parameter.name in withheld and parameter.envvar) or ():
            os.environ.pop(variable, None)
    given = {
        name: value
        for name, value in ctx.params.items()
        if name not in withheld and _source(ctx, name) == "COMMANDLINE"
    }
    if (idle := ctx.params["sleep_idle_seconds"]) is not None:
        given["sleep_idle_seconds"] = idle
    return PresetReader(ctx, frozenset(own - {"sleep_idle_seconds"}), cache, given)


def _single(reader: PresetReader, ctx: Any, load: Loader) -> list[Preset]:
    """The model has the name that it would have without a router."""
    own = {name: ctx.params[name] for name in (*SOURCES, "hf_file", "alias") if ctx.params[name]}
    unaliased = load.hf_repo or (Path(load.name).name if Path(load.name).exists() else load.name)
    name = min(split_commas("--alias", own.get("alias")), default=unaliased)
    return [reader.preset(name, own | {"load-on-startup": True})]


def _source(ctx: Any, name: str) -> str:
    return str(ctx.get_parameter_source(name).name)


def _exit(*_: object) -> None:
    """A second SIGTERM or Ctrl-C does not wait for the children. A closing terminal sends SIGHUP twice."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.exit(0)
