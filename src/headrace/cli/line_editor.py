"""Reads a chat's messages from a terminal, with editing and history."""

import logging
import os
import select
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output

_log = logging.getLogger(__name__)

QUOTES = '"""'
PASTE_GAP = 0.02  # seconds. Keys that follow each other sooner were not typed
_PASTED_KEYS = (Keys.ControlM, Keys.ControlJ, Keys.Tab)  # besides printable characters

_keys = KeyBindings()
_editing = has_focus(DEFAULT_BUFFER)  # and not searching the history


def typed_messages(keep_history: bool) -> Iterator[str]:
    """Yields messages until Ctrl-D. It draws on whichever of standard output and error is a terminal."""
    editor = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        history=_private_history() if keep_history else InMemoryHistory(),
        key_bindings=_keys,
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            text = editor.prompt()
        except EOFError:
            return
        quoted = text.startswith(QUOTES) and text.endswith(QUOTES) and text.count(QUOTES) == 2
        yield text.removeprefix(QUOTES).removesuffix(QUOTES) if quoted else text


class _LenientHistory(FileHistory):
    """A full or read-only disk must not cost the user the message."""

    def store_string(self, string: str) -> None:
        try:
            super().store_string(string)
        except OSError as error:
            _log.warning("the message was not added to %s: %s", self.filename, error.strerror)


def _private_history() -> History:
    """Messages may hold secrets, so only the user can read the file."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    path = state / "headrace" / "history"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.chmod(0o700)
        path.touch(0o600)
        path.chmod(0o600)
    except OSError as error:
        _log.warning("this chat's history will not be kept in %s: %s", path, error.strerror)
        return InMemoryHistory()
    return _LenientHistory(path)


@_keys.add("enter", filter=_editing)
def _send_or_continue(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if _is_pasting(event) or (buffer.text.startswith(QUOTES) and buffer.text.count(QUOTES) == 1):
        buffer.insert_text("\n")
    elif buffer.text.endswith("\\") and buffer.document.is_cursor_at_the_end:
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _is_pasting(event: KeyPressEvent) -> bool:
    """Whether more text is waiting. Not every terminal marks a paste, and none does during a reply."""
    processor, source = event.key_processor, event.app.input
    if not processor.input_queue and select.select([source.fileno()], [], [], PASTE_GAP)[0]:
        processor.feed_multiple(source.read_keys())
    return any(
        not isinstance(press.key, Keys) or press.key in _PASTED_KEYS for press in processor.input_queue
    )


@_keys.add("escape", "enter", filter=_editing)
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_keys.add("tab", filter=_editing)
def _tab(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\t")


@_keys.add("c-c", filter=_editing)
def _discard_or_leave(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset()
    else:
        event.app.exit(exception=KeyboardInterrupt)
