"""`headrace prefill`, and the options that say how slot files are written."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from headrace.cli.console import Display, say
from headrace.cli.loading import Context, Loader, loads_a_model
from headrace.cli.text_file import read_text
from headrace.errors import HeadraceError
from headrace.sizes import format_size

SlotVersion = Annotated[
    int | None, Option(metavar="N", help="Of slot files: 4 (the default), or 2 for an older llama-server.")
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
    """Read a prompt, and save its state in a slot file for llama-server to restore."""
    text = read_text(file)
    if not save_slot.parent.is_dir() or save_slot.is_dir():
        raise HeadraceError(f"cannot write {save_slot}: it must name a file in a folder that exists")
    if save_slot.exists() and file.exists() and save_slot.samefile(file):
        raise HeadraceError(f"--save-slot would overwrite the prompt in {file}")

    from headrace.handoff.files import is_foreign_file, write_slot
    from headrace.handoff.layout import LayoutOptions

    if is_foreign_file(save_slot):
        raise HeadraceError(f"--save-slot would overwrite {save_slot}, which is not a slot file")
    target = LayoutOptions(slot_version, slot_like)

    from headrace.handoff.codec import SlotCodec

    with load(context) as engine, engine.session() as session:
        codec = SlotCodec(engine.model)
        layout = codec.layout_for(target)
        origin = codec.origin_for(layout)
        # The file holds no logits, so the server must have a token left to read.
        tokens = engine.tokenizer.encode(text)[:-1]
        if not tokens:
            raise HeadraceError(f"{file} has only one token, and the last is left for the server to read")
        with Display() as display:
            session.prefill(tokens, display)
        start = time.perf_counter()
        size = write_slot(save_slot, codec.encode(session.freeze(), layout), durable=True, origin=origin)
    seconds = time.perf_counter() - start
    say(f"Saved {len(tokens)} of {len(tokens) + 1} tokens in {seconds:.2f} s: {format_size(size)}, {layout}")
