"""Disaggregated prefill: `headrace prefill`, `headrace receive`, and the related options of `serve`."""

import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Argument, Option

from headrace.cli.console import Display, say
from headrace.cli.options import AllowedHostsOption, Context, Host, Loader, Port, loads_a_model, split_commas
from headrace.cli.text_input import read_text
from headrace.errors import HeadraceError
from headrace.sizes import format_size, parse_size

if TYPE_CHECKING:
    from headrace.engine.async_engine import AsyncEngine
    from headrace.server.handoff_routes import HandoffRoutes

SlotVersion = Annotated[
    int | None, Option(metavar="N", help="Slot file version: 4 (default), or 2 for an older llama-server.")
]
SlotLike = Annotated[
    Path | None, Option(metavar="FILE", help="Write slot files as the server that saved this one does.")
]


@loads_a_model
def prefill(
    load: Loader,
    file: Annotated[Path, Option("-f", "--file", help="A file that holds the prompt; -: standard input.")],
    save_slot: Annotated[Path, Option(metavar="FILE", help="The slot file to write.")],
    slot_version: SlotVersion = None,
    slot_like: SlotLike = None,
    context: Context = None,
) -> None:
    """Prefill a prompt, and save its state in a slot file for llama-server to restore."""
    text = read_text(file)
    if not save_slot.parent.is_dir() or save_slot.is_dir():
        raise HeadraceError(f"cannot write {save_slot}: it must name a file in a folder that exists")
    if save_slot.exists() and file.exists() and save_slot.samefile(file):
        raise HeadraceError(f"--save-slot would overwrite the prompt in {file}")

    from headrace.handoff.files import is_foreign_file, write_slot
    from headrace.handoff.layout import LayoutOptions

    if is_foreign_file(save_slot):
        raise HeadraceError(f"--save-slot would overwrite {save_slot}, which is not a slot file")
    options = LayoutOptions(slot_version, slot_like)

    from headrace.handoff.codec import SlotCodec

    with load(context) as engine, engine.session() as session:
        codec = SlotCodec(engine.model)
        layout = codec.layout_for(options)
        origin = codec.origin_for(layout)
        # The file holds no logits, so the server must have a token left to prefill.
        tokens = engine.tokenizer.encode(text)[:-1]
        if not tokens:
            raise HeadraceError(f"{file} has only one token, and the last is left for the server to prefill")
        with Display() as display:
            session.prefill(tokens, display)
        start = time.perf_counter()
        size = write_slot(save_slot, codec.encode(session.host_state(), layout), durable=True, origin=origin)
    seconds = time.perf_counter() - start
    say(f"Saved {len(tokens)} of {len(tokens) + 1} tokens in {seconds:.2f} s: {format_size(size)}, {layout}")


def receive(
    folder: Annotated[Path, Argument(metavar="DIR", help="The decode server's --slot-save-path.")],
    token: Annotated[str, Option(metavar="SECRET", help="Required of every request.")],
    host: Host = "127.0.0.1",
    port: Port = 8081,
    max_size: Annotated[str, Option(metavar="SIZE", help="The largest file to accept.")] = "32GiB",
    allowed_hosts: AllowedHostsOption = None,
) -> None:
    """Accept slot files from another machine's `serve --decode-on`, for a llama-server on this one."""
    from headrace.server.receiver import receiving

    names = split_commas("--allowed-hosts", allowed_hosts)
    with receiving(folder, host, port, token, parse_size(max_size), names) as url:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        say(f"Listening on {url}")
        signal.pause()


@dataclass(frozen=True)
class HandoffOptions:
    """The options of `serve` that move state to and from a llama-server."""

    heading: ClassVar = "Slot files and disaggregated prefill"

    slot_save_path: Annotated[
        Path | None, Option(metavar="DIR", help="Save and restore slots in this folder.")
    ] = None
    slot_version: SlotVersion = None
    slot_like: SlotLike = None
    decode_on: Annotated[
        str | None, Option(metavar="URL", help="Only prefill, and let this llama-server decode.")
    ] = None
    decode_key: Annotated[str | None, Option(metavar="KEY", help="That server's API key.")] = None
    slot_dir: Annotated[
        str | None, Option(metavar="DIR", help="Its --slot-save-path, or the URL of `headrace receive`.")
    ] = None
    slot_token: Annotated[str | None, Option(metavar="SECRET", help="The receiver's token.")] = None
    handoff_min_tokens: Annotated[
        int | None, Option(min=0, metavar="N", help="Hand off from N new tokens. Default: if it is faster.")
    ] = None

    def __post_init__(self) -> None:
        for name, needed in (
            ("slot_version", "slot_save_path"),
            ("slot_like", "slot_save_path"),
            ("decode_on", "slot_dir"),
            *((name, "decode_on") for name in ("slot_dir", "decode_key", "slot_token", "handoff_min_tokens")),
        ):
            if getattr(self, name) is not None and not getattr(self, needed):
                raise HeadraceError(f"--{name} needs --{needed}".replace("_", "-"))
        if self.slot_dir and ("://" in self.slot_dir) != (self.slot_token is not None):
            raise HeadraceError(
                "--slot-token goes with a --slot-dir that is a receiver's URL, which needs one"
            )

    def build_routes(self, async_engine: "AsyncEngine", device: str) -> "HandoffRoutes":
        from headrace.handoff.client import DecodeClient
        from headrace.handoff.files import open_slot_dir
        from headrace.handoff.layout import LayoutOptions
        from headrace.handoff.slot_dir import RemoteSlotDir, SharedSlotDir
        from headrace.server.handoff_routes import HandoffRoutes

        routes = HandoffRoutes(async_engine)
        if self.slot_save_path:
            folder = open_slot_dir(self.slot_save_path)
            routes.enable_slot_files(folder, LayoutOptions(self.slot_version, self.slot_like))
        if self.decode_on is not None and (where := self.slot_dir):
            client, token = DecodeClient(self.decode_on, self.decode_key), self.slot_token
            shared = SharedSlotDir(Path(where)) if token is None else RemoteSlotDir(where, token)
            client.check()
            routes.decode_on(client, shared, self.handoff_min_tokens, device)
        return routes
