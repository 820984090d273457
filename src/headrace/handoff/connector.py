"""A decoder together with its folder: states go to it and come from it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import numpy as np

from headrace.engine.engine import Engine
from headrace.errors import HeadraceError
from headrace.formats.slot_file import SlotError, SlotReader
from headrace.handoff import model_check
from headrace.handoff.client import DecodeClient, Description
from headrace.handoff.codec import SlotCodec
from headrace.handoff.files import passing_name
from headrace.handoff.layout import Layout
from headrace.handoff.policy import Rate
from headrace.handoff.slot_dir import SlotDir
from headrace.kv_cache.host_state import HostState

_log = logging.getLogger(__name__)

HEADER_WORDS = 8  # that come with a file's tokens, at most


class Peer:
    """Constructing one uses the engine, and refuses a decoder that is not like it."""

    def __init__(self, engine: Engine, decoder: DecodeClient, folder: SlotDir) -> None:
        self.decoder, self.codec, self._folder = decoder, SlotCodec(engine.model), folder
        self.reading, self.transfer = Rate(), Rate()  # in tokens; and in bytes written, sent and restored
        self.stop_tokens = engine.tokenizer.stop_tokens
        self._text_tokens = engine.tokenizer.encode(model_check.TEXT, add_special=False)
        decoder.wait()
        self.description = decoder.describe()
        room = min(model_check.MOST_TOKENS, engine.context - 1, self.description.context - 2)
        with engine.session() as session:
            session.prefill(engine.tokenizer.encode(model_check.TEXT)[:room])
            self._sample = session.freeze()
        self._greeted: Description | None = None  # the decoder as it was when it last passed
        self._refused: tuple[Description, str] | None = None  # and when it last failed, with the reason
        self.greet(0)

    @property
    def mismatch(self) -> str | None:
        """Why the decoder, as it was last seen, does not run this model."""
        return self._refused[1] if self._refused and self._refused[0] == self.description else None

    def needs_greeting(self) -> bool:
        """As after a restart. A greeting empties a slot, so a decoder that has failed one gets no other."""
        self.description = description = self.decoder.describe()
        if self.mismatch:
            raise HeadraceError(self.mismatch)
        return description != self._greeted

    def check_unchanged(self) -> None:
        """For the moment at which a state crosses: a prefill may have taken minutes since the last check."""
        if self.needs_greeting():
            raise HeadraceError(f"the decoder at {self.decoder.url} changed during the hand-over")

    def greet(self, slot: int) -> None:
        """Learns the layout and both rates, by going through a small hand-over in each direction."""
        tokens, description = self._sample.tokens, self.description
        if self.decoder.tokenize(model_check.TEXT, add_special=False) != self._text_tokens:
            self._refuse(description, "it splits text into other tokens")
        timings = self.decoder.read(slot, tokens)
        try:
            theirs, self.layout = self.fetch(slot)
        except SlotError as error:
            self._refuse(description, error.reason)
        if theirs.tokens != tokens:
            raise HeadraceError(f"something else is using slot {slot} of the decoder at {self.decoder.url}")
        if difference := model_check.difference(self.codec.sections.records, self._sample, theirs):
            self._refuse(description, f"{difference}. Compare the weights, the RoPE settings and any adapter")

        start, name = time.perf_counter(), passing_name()
        try:
            self.deliver(name, self._sample)
            self._restore_trial(slot, name)
            self.transfer.observe(self.size(len(tokens)), time.perf_counter() - start)
        finally:
            self.delete(name)
        self.decoder.act(slot, "erase", name)
        self.reading.observe(timings["prompt_n"], timings["prompt_ms"] / 1e3)
        self._greeted = description
        _log.info("The decoder runs the same model. Its slot files have %s", self.layout)

    def fetch(self, slot: int) -> tuple[HostState, Layout]:
        with self._saved(slot) as name:
            return self.codec.decode(self._get(name), "the decoder's state")

    def tokens(self, slot: int) -> list[int]:
        with self._saved(slot) as name:
            start = self._get(name, 4 * (self.description.context + HEADER_WORDS))
            return SlotReader(start, "the decoder's state").tokens

    def deliver(self, name: str, state: HostState) -> None:
        self._folder.put(name, self.codec.encode(state, self.layout))

    def restore(self, slot: int, name: str) -> None:
        if self.layout.version < 4 and self.codec.sections.forgets:
            # Such a server keeps a slot's checkpoints through a restore, and would resume another prompt's.
            self.decoder.read(slot, self._sample.tokens[-1:])
        try:
            self.decoder.act(slot, "restore", name)
        except HeadraceError:
            self._greeted = None  # its layout may have changed
            raise

    def delete(self, name: str) -> None:
        try:
            self._folder.delete(name)
        except (HeadraceError, OSError) as error:
            _log.warning("%s is left in the decoder's folder: %s", name, error)

    def size(self, tokens: int) -> int:
        return self.codec.sections.size(tokens, self.layout)

    def _restore_trial(self, slot: int, name: str) -> None:
        try:
            self.restore(slot, name)
        except HeadraceError as error:
            raise HeadraceError(
                f"{error}. If it runs as another user, give the folder a group of both, and `chmod g+rwxs`"
            ) from error

    def _refuse(self, description: Description, reason: str) -> NoReturn:
        message = f"the decoder at {self.decoder.url} does not run this model: {reason}"
        self._refused = description, message
        raise HeadraceError(message)

    @contextmanager
    def _saved(self, slot: int) -> Iterator[str]:
        self._folder.delete(name := passing_name())  # if that cannot be done now, the file would be stranded
        try:
            self.decoder.act(slot, "save", name)
            yield name
        finally:
            self.delete(name)

    def _get(self, name: str, first_bytes: int | None = None) -> np.ndarray:
        try:
            return self._folder.get(name, first_bytes)
        except HeadraceError as error:
            raise HeadraceError(
                f"{error}. Does --slot-dir lead to the decoder's --slot-save-path?"
            ) from error
