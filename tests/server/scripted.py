"""An engine that says what it is told to, and stalls or fails on cue, for tests of what surrounds it."""

import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from gguf import TokenType
from support import llama_cpp
from text.vocabularies import byte_pairs, metadata

from headrace.errors import HeadraceError
from headrace.progress import silent
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

PATIENCE = 30  # seconds after which a test that would hang fails
LAYERS = 4


class ScriptedEngine:
    """Its own session. A token is a byte. After the last ">" it writes `reply`, then stop tokens.

    A prompt with "~" in it is read until `release` is set. One with "!" fails, and one with "^" crashes.
    """

    file = SimpleNamespace(path=Path("scripted.gguf"))
    bytes_moved = 0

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


class ChatEngine(ScriptedEngine):
    """Has a real chat template, and answers any prompt with what it was last told to `say`."""

    def __init__(self, template="Qwen3.5-4B", context=8192, controls=()):
        super().__init__(context=context)
        source = (llama_cpp.source() / "models/templates" / f"{template}.jinja").read_text()
        keys = metadata(byte_pairs(merges=[], added=dict.fromkeys(controls, TokenType.CONTROL)), source)
        self.tokenizer = Tokenizer(keys)
        self.template = ChatTemplate(keys, self.tokenizer)
        self.say("")

    def say(self, reply):
        """An exception is raised in place of a reply. Clear `release` to stall."""
        self.reply = reply
        self.release.set()

    def rewind(self, length):
        self.unsaid = None
        return super().rewind(length)

    def prefill(self, ids, progress=silent):
        while not self.release.wait(0.01):
            progress("Reading the prompt", 0, len(ids))
        if isinstance(self.reply, Exception):
            raise self.reply
        self.tokens = self.tokens + list(ids)
        if self.unsaid is None:
            self.prompt = self.tokenizer.decode(self.tokens, special=True)
            self.unsaid = iter(self.tokenizer.encode(self.reply))
        logits = torch.zeros(self.tokenizer.size)
        logits[next(self.unsaid, self.tokenizer.eos)] = 50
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
