"""Transfers state to and from the decode server, after a handshake that checks its model."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import numpy as np

from headrace.engine.engine import Engine
from headrace.errors import HeadraceError
from headrace.formats.slot_file import SlotError, SlotReader
from headrace.handoff.client import DecodeClient, ServerInfo
from headrace.handoff.codec import SlotCodec
from headrace.handoff.files import temporary_name
from headrace.handoff.layout import SlotLayout
from headrace.handoff.model_check import MAX_SAMPLE_TOKENS, SAMPLE_TEXT, find_mismatch
from headrace.handoff.policy import Rate
from headrace.handoff.slot_dir import SlotDir
from headrace.kv_cache.host_state import HostState

_log = logging.getLogger(__name__)

HEADER_WORDS = 8  # the most that come with a file's tokens
_STATE_NAME = "the decode server's state"


class Connector:
    """The constructor runs the engine, and raises unless the decode server has the same model."""

    def __init__(self, engine: Engine, client: DecodeClient, slot_dir: SlotDir) -> None:
        self.client, self.codec, self._slot_dir = client, SlotCodec(engine.model), slot_dir
        self.prefill_rate = Rate()  # the decode server's, in tokens
        self.transfer_rate = Rate()  # in bytes written, sent and restored
        self.stop_tokens = engine.tokenizer.stop_tokens
        self._text_tokens = engine.tokenizer.encode(SAMPLE_TEXT, add_special=False)
        client.wait_until_loaded()
        self.info = client.info()
        room = min(MAX_SAMPLE_TOKENS, engine.context - 1, self.info.context - 2)
        with engine.session() as session:
            session.prefill(engine.tokenizer.encode(SAMPLE_TEXT)[:room])
            self._sample = session.host_state()
        self._accepted: ServerInfo | None = None  # the server as it was when it last passed a handshake
        self._rejected: tuple[ServerInfo, str] | None = None  # and when it last failed one, with the reason
        self.handshake(0)

    @property
    def mismatch(self) -> str | None:
        """Why the decode server, as it was last seen, does not run this model."""
        return self._rejected[1] if self._rejected and self._rejected[0] == self.info else None

    def needs_handshake(self) -> bool:
        """Whether the server has changed. A handshake clears a slot, so one that failed is not retried."""
        self.info = info = self.client.info()
        if self.mismatch:
            raise HeadraceError(self.mismatch)
        return info != self._accepted

    def check_unchanged(self) -> None:
        """Call it as a state is transferred: a prefill may have taken minutes since the last check."""
        if self.needs_handshake():
            raise HeadraceError(f"the decode server at {self.client.url} changed during the handoff")

    def handshake(self, slot: int) -> None:
        """Learns the layout and both rates from a small handoff in each direction."""
        tokens, info = self._sample.tokens, self.info
        if self.client.tokenize(SAMPLE_TEXT, add_special=False) != self._text_tokens:
            self._reject(info, "it splits text into other tokens")
        timings = self.client.prefill(slot, tokens)
        try:
            theirs, self.layout = self.fetch(slot)
        except SlotError as error:
            self._reject(info, error.reason)
        if theirs.tokens != tokens:
            raise HeadraceError(
                f"another client is using slot {slot} of the decode server at {self.client.url}"
            )
        if mismatch := find_mismatch(self.codec.sections.records, self._sample, theirs, self.layout):
            self._reject(info, f"{mismatch}. Compare the weights, the RoPE settings and any adapter")

        start, name = time.perf_counter(), temporary_name()
        try:
            self.send(name, self._sample)
            with _hint("If it runs as another user, give the folder a group of both, and `chmod g+rwxs`"):
                self.restore(slot, name)
            self.transfer_rate.observe(self.file_size(len(tokens)), time.perf_counter() - start)
        finally:
            self.delete(name)
        self.client.slot_action(slot, "erase", name)
        self.prefill_rate.observe(timings["prompt_n"], timings["prompt_ms"] / 1e3)
        self._accepted = info
        _log.info("The decode server runs the same model. Its slot files have %s", self.layout)

    def fetch(self, slot: int) -> tuple[HostState, SlotLayout]:
        with self._saved(slot) as data:
            return self.codec.decode(data, _STATE_NAME)

    def fetch_tokens(self, slot: int) -> list[int]:
        with self._saved(slot, first_bytes=4 * (self.info.context + HEADER_WORDS)) as data:
            return SlotReader(data, _STATE_NAME).tokens

    def send(self, name: str, state: HostState) -> None:
        self._slot_dir.put(name, self.codec.encode(state, self.layout))

    def restore(self, slot: int, name: str) -> None:
        if self.layout.version < 4 and self.codec.sections.limited_rewind:
            # Such a server keeps a slot's checkpoints through a restore, and would resume another prompt's.
            self.client.prefill(slot, self._sample.tokens[-1:])
        try:
            self.client.slot_action(slot, "restore", name)
        except HeadraceError:
            self._accepted = None  # its layout may have changed
            raise

    def delete(self, name: str) -> None:
        try:
            self._slot_dir.delete(name)
        except (HeadraceError, OSError) as error:
            _log.warning("%s is left in the decode server's folder: %s", name, error)

    def file_size(self, tokens: int) -> int:
        return self.codec.sections.nbytes(tokens, self.layout)

    def _reject(self, info: ServerInfo, reason: str) -> NoReturn:
        message = f"the decode server at {self.client.url} does not run this model: {reason}"
        self._rejected = info, message
        raise HeadraceError(message)

    @contextmanager
    def _saved(self, slot: int, first_bytes: int | None = None) -> Iterator[np.ndarray]:
        """Has the server save a slot, and yields the file's bytes."""
        self._slot_dir.delete(name := temporary_name())  # if this fails, the file would be left behind
        try:
            self.client.slot_action(slot, "save", name)
            with _hint("Does --slot-dir lead to the decode server's --slot-save-path?"):
                data = self._slot_dir.get(name, first_bytes)
            yield data
        finally:
            self.delete(name)


@contextmanager
def _hint(text: str) -> Iterator[None]:
    try:
        yield
    except HeadraceError as error:
        raise HeadraceError(f"{error}. {text}") from error
