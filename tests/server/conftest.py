"""A real server over a scripted engine with Qwen3.5's template, and clients for it."""

from contextlib import nullcontext

import httpx
import pytest
from server.scripted import PATIENCE, ChatEngine, running

from headrace.engine.async_engine import AsyncEngine
from headrace.server.app import listening


@pytest.fixture(scope="module")
def chat_server():
    async_engine, engine = AsyncEngine(), ChatEngine()
    with listening(async_engine, "127.0.0.1", 0) as url, running(async_engine, lambda: nullcontext(engine)):
        yield url, engine


@pytest.fixture
def model(chat_server):
    _, engine = chat_server
    engine.say("Hm.\n</think>\n\nHé")
    return engine


@pytest.fixture(scope="module")
def http(chat_server):
    with httpx.Client(base_url=chat_server[0], timeout=PATIENCE, trust_env=False) as client:
        yield client
