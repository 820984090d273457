"""Clients of an `AsyncEngine`, and a check of each reply against one prefill of all its tokens."""

from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue

import torch
from server.scripted import PATIENCE, running

import headrace
from headrace.engine.async_engine import AsyncEngine, CacheLimits
from headrace.engine.request import Finished, Request, Token
from headrace.engine.sampler import SamplingParams
from support.golden import golden
from support.logits import error, tolerance
from support.placement import random_ids

RECURRENT, WINDOWED = "qwen35", "gemma4"  # dense, so that no rounding can change a routing
VOCABULARY = 264


def ids(count, seed):
    return random_ids(count, seed, VOCABULARY)


class Client:
    def __init__(self, async_engine, prompt, log=None, **fields):
        self.prompt = async_engine.engine.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self.events, self._log = SimpleQueue(), [] if log is None else log
        self.state = async_engine.submit(Request(self.prompt, **fields), self._take)

    def _take(self, event):
        self._log.append((self, event))
        self.events.put(event)

    def wait(self):
        events = [self.events.get(timeout=PATIENCE)]
        while not isinstance(events[-1], Finished | Exception):
            events.append(self.events.get(timeout=PATIENCE))
        return events

    def text(self):
        return "".join(event.text for event in self.wait() if isinstance(event, Token))


class Asker(Client):
    """Asks a real model, for the probability of every token at each step."""

    def __init__(self, async_engine, prompt, tokens=3, **fields):
        self._engine = async_engine.engine
        fixed = {"sampling": SamplingParams(seed=1), "ignore_eos": True, "n_probs": VOCABULARY}
        super().__init__(async_engine, prompt, max_tokens=tokens, **fixed, **fields)

    def checked(self):
        """The end of the reply. `history` is then the prompt with the reply."""
        *events, end = self.wait()
        assert isinstance(end, Finished), end
        tokens = [event for event in events if isinstance(event, Token)]
        assert len(tokens) == self.state.output.request.max_tokens
        self.history = self.prompt + [token.id for token in tokens]
        ours = torch.tensor([[logprob for _, logprob in sorted(token.top_logprobs)] for token in tokens])
        right = _reference(self._engine.file.path).logits(self.history[:-1], len(self.prompt) - 1)
        logits = ours + (right - ours).mean(-1, keepdim=True)
        assert error(logits, right) < tolerance(self._engine.device.type)
        return end


def together(async_engine):
    """What is submitted inside arrives at once."""
    return async_engine._changed


@contextmanager
def serving(model, device="cpu", context=1024, slots=1, experts_used=None, **limits):
    path = golden(model).path if isinstance(model, str) else model
    async_engine = AsyncEngine(CacheLimits(**limits))
    options = {"device": device, "context": context, "slots": slots, "experts_used": experts_used}
    with running(async_engine, lambda: headrace.load(path, **options)):
        yield async_engine


def watch_passes(async_engine):
    """A list that gets the count of each sequence's tokens, for each pass."""
    runner, passes = async_engine.engine.runner, []
    forward = runner.forward

    def spy(entries, **options):
        passes.append([len(entry.tokens) for entry in entries])
        return forward(entries, **options)

    runner.forward = spy
    return passes


@cache
def _reference(path):
    return headrace.load(path, device="cpu", context=1024)
