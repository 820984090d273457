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

from headrace.engine.scheduler import Scheduler
from headrace.engine.session import Session
from headrace.errors import HeadraceError
from headrace.kernels.reference import Kernels
from headrace.kv_cache.manager import KVCacheManager
from headrace.kv_cache.prefix_cache import PrefixCache
from headrace.kv_cache.storage import KVStorage
from headrace.kv_cache.store import DeviceStore
from headrace.offload.copier import Copier
from headrace.offload.stats import ExpertUses, Tiers
from headrace.runner.logits import Logits
from headrace.runner.model_runner import ForwardHandle
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

PATIENCE = 30  # seconds after which a test that would hang fails
LAYERS = 4


class ScriptedEngine:
    """Its own runner. A token is a byte. After the last ">" it generates `reply`, and then stop tokens.

    A prompt with "~" in it is prefilled until `release` is set. One with "!" fails, and one with "^" crashes.
    """

    file = SimpleNamespace(path=Path("scripted.gguf"), metadata=metadata({}))
    bytes_moved = device_bytes = draft_states = 0
    images = image_encoder = None
    drafts, spare_ram, using_threads = False, 1 << 30, nullcontext
    device_name, embeddings, ngrams = "GeForce", (), None
    plan = SimpleNamespace(state_bytes=1 << 28, footprint=SimpleNamespace(weights=1 << 30))
    local_runners = (SimpleNamespace(backend=SimpleNamespace(device=SimpleNamespace(type="cuda"))),)
    streamer = SimpleNamespace(check_files=lambda idle: None)
    tiers = Tiers(3 << 30, 1 << 29, 0, {}, None, None, ExpertUses(0, 0, 0))

    def __init__(self, reply="Hello", context=64, slots=1):
        self.engine = self.model = self
        self.tokenizer = Tokenizer(metadata(byte_pairs(merges=[])))
        self.context, self.slots = context, slots
        self.kv_cache = KVCacheManager(DeviceStore(KVStorage(context, {}), {}, Copier()))
        self.memory_plan = SimpleNamespace(longest_pass=context, passes=lambda tokens: 1, footprint=self)
        self.reply = self.tokenizer.encode(reply)
        self.passes = []  # the texts that each one computed
        self.stalled, self.release = threading.Event(), threading.Event()
        self.scheduler, self.session = self.serving(PrefixCache(self.kv_cache, 1, 0, None)), Session(self)

    @property
    def vocabulary_size(self):
        return self.tokenizer.size

    @property
    def tokens(self):
        """Those that its session has computed."""
        return self.session._sequence.tokens

    def serving(self, cache):
        proposer = SimpleNamespace(propose=lambda step: list(step.values()), end_step=lambda: None)
        return Scheduler(self, self.kv_cache, proposer, cache, self.slots)

    def warm_up_further(self):
        return False

    def forward(self, entries, top_k_only=False):
        return ForwardHandle(LAYERS, self._run(entries, top_k_only))

    def _run(self, entries, top_k_only):
        texts = [self.tokenizer.decode(entry.tokens) for entry in entries]
        self.fail_on_cue("".join(texts))
        while self.stalls("".join(texts)) and not self.release.wait(0.01):
            self.stalled.set()
            yield 0
        yield from range(1, LAYERS + 1)
        self.passes.append(texts)
        values = torch.zeros(len(entries), self.vocabulary_size)
        for row, entry in enumerate(entries):
            values[row, self.next_token(entry.sequence.tokens + entry.tokens)] = 50
        logits = Logits.empty(*values.shape, top_k_only=top_k_only)
        logits.copy_from(Kernels(), values)
        return logits

    def fail_on_cue(self, text):
        if "!" in text:
            raise HeadraceError("the logits are not finite")
        if "^" in text:
            raise ZeroDivisionError("a bug")

    def stalls(self, text):
        return "~" in text

    def next_token(self, tokens):
        generated = tokens[::-1].index(*self.tokenizer.encode(">"))
        return self.reply[generated] if generated < len(self.reply) else self.tokenizer.eos


class ChatEngine(ScriptedEngine):
    """Has a real chat template, and answers any prompt with what it was last told to `say`."""

    def __init__(self, template="Qwen3.5-4B", context=8192, controls=()):
        super().__init__(context=context)
        source = (llama_cpp.source() / "models/templates" / f"{template}.jinja").read_text()
        keys = metadata(byte_pairs(merges=[], added=dict.fromkeys(controls, TokenType.CONTROL)), source)
        self.tokenizer = Tokenizer(keys)
        self.template = ChatTemplate(keys, self.tokenizer)
        self._seen = []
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
        if tokens[:-1] != self._seen:  # a new prompt
            self.prompt, self.prompt_ids = self.tokenizer.decode(tokens, special=True), list(tokens)
            self.unsaid = iter(self.tokenizer.encode(self.reply))
        self._seen = list(tokens)
        return next(self.unsaid, self.tokenizer.eos)


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@contextmanager
def running(async_engine, load):
    """Runs `async_engine` on a thread, and waits for the engine."""
    thread = threading.Thread(target=async_engine.run, args=(load,), daemon=True)
    thread.start()
    try:
        wait_until(lambda: is_ready(async_engine) or not thread.is_alive(), 10 * PATIENCE)  # a GPU compiles
        yield async_engine.engine
    finally:
        async_engine.stop()
        thread.join(PATIENCE)
        assert not thread.is_alive()


def is_ready(async_engine):
    try:
        async_engine.check_ready()
    except HeadraceError:
        return False
    return True
