"""An engine that says what it is told to, and stalls or fails on cue, for tests of what surrounds it."""

import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from text.vocabularies import byte_pairs, metadata

from headrace.errors import HeadraceError
from headrace.progress import silent
from headrace.text.tokenizer import Tokenizer

PATIENCE = 30  # seconds after which a test that would hang fails
LAYERS = 4


class ScriptedEngine:
    """Its own session. A token is a byte. After the last ">" it writes `reply`, then stop tokens.

    A prompt with "~" in it is read until `release` is set. One with "!" fails, and one with "^" crashes.
    """

    file = SimpleNamespace(path=Path("scripted.gguf"))

    def __init__(self, reply="Hello", context=64):
        self.engine = self
        self.tokenizer = Tokenizer(metadata(byte_pairs(merges=[])))
        self.context = context
        self.reply = self.tokenizer.encode(reply)
        self.tokens = []
        self.passes = []
        self.stalled, self.release = threading.Event(), threading.Event()

    def session(self):
        return nullcontext(self)

    def rewind(self, length):
        self.tokens = self.tokens[:length]
        return len(self.tokens)

    def prefill(self, ids, progress=silent):
        text = self.tokenizer.decode(ids)
        if "!" in text:
            raise HeadraceError("the logits are not finite")
        if "^" in text:
            raise ZeroDivisionError("a bug")
        while "~" in text and not self.release.wait(0.01):
            self.stalled.set()
            progress("Reading the prompt", 0, len(ids))
        for layer in range(1, LAYERS + 1):
            progress("Reading the prompt", len(ids) * layer // LAYERS, len(ids))
        self.passes.append(list(ids))
        self.tokens = self.tokens + list(ids)

        written = self.tokens[::-1].index(*self.tokenizer.encode(">"))
        logits = torch.zeros(self.tokenizer.size)
        logits[self.reply[written] if written < len(self.reply) else self.tokenizer.eos] = 50
        return logits


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def running(scheduler, load):
    """Runs `scheduler` on a thread, and waits for the engine."""
    thread = threading.Thread(target=scheduler.run, args=(load,), daemon=True)
    thread.start()
    try:
        wait_until(lambda: is_ready(scheduler) or not thread.is_alive())
        yield scheduler.engine
    finally:
        scheduler.stop()
        thread.join(PATIENCE)
        assert not thread.is_alive()


def is_ready(scheduler):
    try:
        scheduler.check_ready()
    except HeadraceError:
        return False
    return True
