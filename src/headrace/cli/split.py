"""The options of `headrace serve` that move state to and from a llama-server."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from headrace.cli.prefill import SlotLike, SlotVersion
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.engine.async_engine import AsyncEngine
    from headrace.server.handoff_routes import HandoffRoutes


@dataclass(frozen=True)
class SplitOptions:
    slot_save_path: Annotated[
        Path | None, Option(metavar="DIR", help="Save and restore slots in this folder.")
    ] = None
    slot_version: SlotVersion = None
    slot_like: SlotLike = None
    decode_on: Annotated[
        str | None, Option(metavar="URL", help="Only read prompts, and let this llama-server reply.")
    ] = None
    decode_key: Annotated[str | None, Option(metavar="KEY", help="That server's API key.")] = None
    slot_dir: Annotated[
        str | None, Option(metavar="DIR", help="Its --slot-save-path, or the URL of `headrace receive`.")
    ] = None
    slot_token: Annotated[str | None, Option(metavar="SECRET", help="The receiver's token.")] = None
    handoff_min_tokens: Annotated[
        int | None, Option(min=0, metavar="N", help="Hand over from N new tokens. Default: if it is faster.")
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

    def extras(self, async_engine: "AsyncEngine", device: str) -> "HandoffRoutes":
        from headrace.handoff.client import DecodeClient
        from headrace.handoff.files import open_slot_dir
        from headrace.handoff.layout import LayoutOptions
        from headrace.handoff.slot_dir import RemoteSlotDir, SharedSlotDir
        from headrace.server.handoff_routes import HandoffRoutes

        extras = HandoffRoutes(async_engine)
        if self.slot_save_path:
            extras.enable_slot_files(
                open_slot_dir(self.slot_save_path), LayoutOptions(self.slot_version, self.slot_like)
            )
        if self.decode_on is not None and self.slot_dir:
            decoder, place, token = (
                DecodeClient(self.decode_on, self.decode_key),
                self.slot_dir,
                self.slot_token,
            )
            folder = SharedSlotDir(Path(place)) if token is None else RemoteSlotDir(place, token)
            decoder.check()
            extras.decode_on(decoder, folder, self.handoff_min_tokens, device)
        return extras
