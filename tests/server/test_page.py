"""The page at /, in headless Chromium. Run with `pytest -m browser`, after `pip install playwright`."""

import shutil
from contextlib import nullcontext

import pytest
from server.scripted import ChatEngine, running

from headrace.engine.async_engine import AsyncEngine
from headrace.errors import HeadraceError
from headrace.server.app import listening
from headrace.server.auth import AccessPolicy

pytestmark = pytest.mark.browser

MARKUP = '<b>bold</b> <img src="x" onerror="document.title = 1">\n\n  &amp; é'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def engine():
    return ChatEngine()


@pytest.fixture
def page(browser, engine, expect):
    """Opened with a key, and before the model has loaded."""
    async_engine, faults = AsyncEngine(), []
    with listening(async_engine, "127.0.0.1", 0, AccessPolicy(keys=("secret",))) as url:
        page = browser.new_page(http_credentials={"username": "", "password": "secret"})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        expect(page.locator("#model")).to_have_text("Loading model")
        with running(async_engine, lambda: nullcontext(engine)):
            expect(page.locator("#model")).to_have_text("scripted.gguf, context 8,192")
            yield page
        page.close()
    assert not faults


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_stays_text_and_its_second_turn_has_the_first(page, engine, expect):
    engine.say(f"<i>Hm.\n</think>\n\n{MARKUP}")
    send(page, "<u>One")
    expect(page.locator(".note")).to_contain_text("Reused 0 tokens")
    shown = [page.locator(part).text_content() for part in (".user", ".reasoning", ".answer")]
    assert shown == ["<u>One", "<i>Hm.", MARKUP]
    assert page.locator("#chat :is(b, i, u, img)").count() == 0

    send(page, "Two")
    expect(page.locator(".note").last).to_contain_text("generated")
    assert engine.prompt.index("<u>One") < engine.prompt.index(MARKUP) < engine.prompt.index("Two")
    expect(page.get_by_role("row", name="Conversations").get_by_role("cell")).to_have_text(["1", "0", "0"])
    expect(page.locator("#memory tr").first.get_by_role("cell")).to_have_text(["3 GiB", "512 MiB", "0 B"])

    page.get_by_text("New chat").click()
    send(page, "Three")
    expect(page.locator(".note")).to_contain_text("generated")
    assert "One" not in engine.prompt


def test_a_prefill_is_shown_and_can_be_stopped(page, engine, expect):
    engine.release.clear()
    send(page, "Long")
    expect(page.locator("#slots progress")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#slots")).to_have_text("0: idle")
    expect(page.get_by_label("Message")).to_have_value("Long")


def test_a_refusal_and_a_failure_are_shown(page, engine, expect):
    send(page, "x" * 9000)
    expect(page.locator(".error")).to_contain_text("exceeds the available context size")
    engine.say(HeadraceError("<damaged>"))
    send(page, "Short")
    expect(page.locator(".error").last).to_have_text("<damaged>")
