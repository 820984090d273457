"""An engine that says what it is told to, and stalls or fails on cue, for tests of what surrounds it."""

import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from gguf import TokenType
from support import llama_cpp
from text.vocabularies import byte_pairs, metadata

from headrace.errors import HeadraceError
from headrace.kernels.reference import Kernels
from headrace.kv_cache.manager import StatePool
from headrace.kv_cache.recurrent_state import Carry
from headrace.offload.status import Tiers, Uses
from headrace.progress import silent
from headrace.runner.logits import Logits
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

PATIENCE = 30  # seconds after which a test that would hang fails
LAYERS = 4


class ScriptedEngine:
    """Its own session and walker. A token is a byte. After the last ">" it writes `reply`, then stop tokens.

    A prompt with "~" in it is read until `release` is set. One with "!" fails, and one with "^" crashes.
    """

    file = SimpleNamespace(path=Path("scripted.gguf"))
    model = SimpleNamespace(layers=range(LAYERS))
    bytes_moved = device_bytes = draft_carries = 0
    drafts = False
    _drafter = SimpleNamespace(most_tokens=0, extend=lambda step: list(step.values()), stepped=lambda: None)
    tiers = Tiers(3 << 30, 1 << 29, 0, {}, None, None, Uses(0, 0, 0))

    def __init__(self, reply="Hello", context=64, slots=1):
        self.engine = self._walker = self
        self.spare_ram = 1 << 30
        self.tokenizer = Tokenizer(metadata(byte_pairs(merges=[])))
        self.context, self.slots = context, slots
        self.pool = StatePool(context, {})
        plan = SimpleNamespace(longest_pass=context, passes=lambda tokens: 1, footprint=self)
        self.store = SimpleNamespace(plan=plan, check_files=lambda idle: None)
        self.reply = self.tokenizer.encode(reply)
        self.tokens = []  # as a session
        self.passes = []  # the texts that each one read
        self.stalled, self.release = threading.Event(), threading.Event()

    @property
    def vocabulary_size(self):
        return self.tokenizer.size

    def rewind(self, length):
        self.tokens = self.tokens[:length]
        return len(self.tokens)

    def _append(self, ids, progress=silent):
        self.passes.append([self.tokenizer.decode(ids)])
        self.tokens = self.tokens + list(ids)
        return self.answer(self.tokens, Logits.empty(1, self.vocabulary_size))[0]

    def _step(self, token, draft):
        return self._append([token])

    def walk(self, entries, out):
        texts = [self.tokenizer.decode(entry.tokens) for entry in entries]
        self.pool.reserve({entry.sequence: entry.positions.stop for entry in entries})
        try:
            self.fail_on_cue("".join(texts))
            while self.stalls("".join(texts)) and not self.release.wait(0.01):
                self.stalled.set()
                yield 0
            yield from range(1, LAYERS + 1)
            self.passes.append(texts)
            for row, entry in enumerate(entries):
                self.pool.commit(entry.sequence, entry.tokens, {entry.positions.stop: Carry()}, set())
                self.answer(entry.sequence.tokens, out[row : row + 1])
        finally:
            for entry in entries:
                entry.sequence.reserved = len(entry.sequence.tokens)

    def fail_on_cue(self, text):
        if "!" in text:
            raise HeadraceError("the logits are not finite")
        if "^" in text:
            raise ZeroDivisionError("a bug")

    def stalls(self, text):
        return "~" in text

    def answer(self, tokens, out):
        values = torch.zeros(1, self.vocabulary_size)
        values[0, self.next_token(tokens)] = 50
        out.take(Kernels(), values)
        return out

    def next_token(self, tokens):
        written = tokens[::-1].index(*self.tokenizer.encode(">"))
        return self.reply[written] if written < len(self.reply) else self.tokenizer.eos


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

    def fail_on_cue(self, text):
        if isinstance(self.reply, Exception):
            raise self.reply

    def stalls(self, text):
        return True

    def next_token(self, tokens):
        if tokens[:-1] != self.tokens:  # a new prompt
            self.prompt = self.tokenizer.decode(tokens, special=True)
            self.unsaid = iter(self.tokenizer.encode(self.reply))
        self.tokens = list(tokens)
        return next(self.unsaid, self.tokenizer.eos)


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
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
