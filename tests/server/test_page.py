"""The page at /, in headless Chromium. Run with `pytest -m browser`, after `pip install playwright`."""

import shutil
from contextlib import contextmanager, nullcontext

import httpx
import pytest
from server.scripted import ChatEngine, running
from support.vision_models import picture, prompt_of, seeing

from headrace import limits
from headrace.engine.async_engine import AsyncEngine
from headrace.errors import HeadraceError
from headrace.server.app import listening
from headrace.server.auth import AccessPolicy
from headrace.server.options import ServerOptions
from headrace.server.router import app as router
from headrace.server.router.presets import Preset
from headrace.server.router.routes import RouterConfig

pytestmark = pytest.mark.browser

KEY = "secret"
MARKUP = '<b>bold</b> <img src="x" onerror="document.title = 1"> [a](javascript:alert(1)) é'
CODE = "if a < b:\n    print('" + "wide " * 40 + "')\n"
TABLE = "| a | b |\n|--|--:|\n| 1 | 2 |"
MARKDOWN = f"## Title\n\n1. **One**\n2. `two`\n\n```python\n{CODE}```\n\n{TABLE}\n\n{'long' * 60}"
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def engine():
    return ChatEngine()


@contextmanager
def opened(browser, url, **settings):
    """Fails on a script's error, on a breach of the page's policy, and on a request to another host."""
    faults = []
    page = browser.new_page(http_credentials={"username": "", "password": KEY}, **settings)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(url + "/") or faults.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert not faults


@pytest.fixture
def settings():
    return {"permissions": ["clipboard-read", "clipboard-write"]}


@pytest.fixture
def disabled():
    return frozenset()


@pytest.fixture
def page(browser, engine, expect, settings, disabled):
    """Opened with a key, and before the model has loaded."""
    async_engine, access, options = AsyncEngine(), AccessPolicy(keys=(KEY,)), ServerOptions(disabled=disabled)
    with (
        listening(async_engine, "127.0.0.1", 0, access, options=options) as url,
        opened(browser, url, **settings) as page,
    ):
        expect(page.locator("#model")).to_have_text("Loading model")
        with running(async_engine, lambda: nullcontext(engine)):
            expect(page.locator("#model")).to_have_text("scripted.gguf · 8,192 tokens of context")
            yield page


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    send(page, text)
    page.locator("article[aria-busy=false]", has_text=text).wait_for()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_markup_stays_text_and_reasoning_is_folded(page, engine, expect):
    engine.say(f"<i>Hm.\n</think>\n\n{MARKUP}\n\n![a](http://localhost/a.png)")
    ask(page, "<u>One **two**")
    expect(page.locator(".user")).to_have_text("<u>One **two**")
    expect(page.locator(".answer p")).to_have_text([MARKUP, "!a"])
    expect(page.get_by_text("<i>Hm.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("<i>Hm.")).to_be_visible()
    assert page.locator("#chat :is(b, i, u, img, strong)").count() == 0
    link = page.get_by_role("link").evaluate("a => [a.href, a.rel, a.target]")
    assert link == ["http://localhost/a.png", "noreferrer", "_blank"]


def test_markdown_is_rendered_and_its_source_is_copied_and_sent(page, engine, expect):
    engine.say(f"</think>{MARKDOWN}")
    ask(page, "First")
    expect(page.locator(".answer p")).to_have_text("long" * 60)
    expect(page.locator(".answer :is(h2, li strong, li code)")).to_have_text(["Title", "One", "two"])
    expect(page.locator(".answer td").last).to_have_css("text-align", "right")
    for button, text in (("Copy the code", CODE), ("Copy the reply", MARKDOWN)):
        press(page, button)
        expect(page.get_by_label(button)).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == text

    page.reload()
    expect(page.locator(".answer h2")).to_have_text("Title")
    ask(page, "Second")
    assert engine.prompt.index("First") < engine.prompt.index(MARKDOWN) < engine.prompt.index("Second")
    press(page, "New chat")
    ask(page, "Third")
    assert "First" not in engine.prompt


def test_what_the_server_will_not_render_is_shown_as_it_came(page, engine, expect, monkeypatch):
    monkeypatch.setattr(limits, "MARKDOWN_NESTING", 2)
    engine.say(f"</think>>>>> {MARKUP}")
    ask(page, "One")
    expect(page.locator(".answer")).to_have_text(f">>>> {MARKUP}")


def test_the_keyboard_alone_stops_retries_and_edits(page, engine, expect):
    def activate(name):
        for _ in range(8):
            if page.evaluate("document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
            page.keyboard.press("Shift+Tab")
        pytest.fail(f"{name} cannot be reached")

    engine.release.clear()
    for key in ("A", "Shift+Enter", "B", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#slots")).to_contain_text("Prefilled 0 of")
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_contain_text("Stopped")
    expect(page.locator("#slots")).to_contain_text("stopped, now only caching")
    expect(page.locator("#requests")).to_contain_text("stopped")
    engine.release.set()
    expect(page.locator("#slots")).to_contain_text("Idle")

    for reply in ("Wrong", "Right"):
        engine.say(f"</think>{reply}")
        activate("Retry")
        expect(page.locator("[aria-busy=false] .answer")).to_have_text([reply])
    assert (engine.prompt.count("A\nB"), "Wrong" in engine.prompt) == (1, False)
    activate("Edit")
    expect(page.get_by_label("Message")).to_have_value("A\nB")
    expect(page.get_by_label("Message")).to_be_focused()
    assert page.locator("article").count() == 0


def test_a_refusal_and_a_failure_are_shown_and_left_out(page, engine, expect):
    send(page, "x" * 9000)
    expect(page.locator(".note.error")).to_contain_text("exceeds the available context size")
    engine.say(HeadraceError("<damaged>"))
    ask(page, "Short")
    expect(page.locator(".note.error").last).to_contain_text("<damaged>")
    engine.say("</think>Well")
    ask(page, "Last")
    assert "Short" not in engine.prompt


def test_the_status_has_every_clients_figures_and_no_text(page, engine, expect):
    engine.say("Answer")
    body, headers = {"prompt": "Private"}, {"X-Api-Key": KEY}
    httpx.post(page.url + "completion", json=body, headers=headers, trust_env=False).raise_for_status()
    cells = page.locator("#requests tbody tr > *")
    expect(cells).to_contain_text(["/completion", "0", "7", "s", "7"])
    expect(page.locator("#weights .gauge span")).to_have_text(
        [
            "GeForce",
            "4.25 GiB (experts 3 GiB)",
            "RAM",
            "512 MiB",
            "Disk",
            "0 B",
        ]
    )
    bars = page.locator("#weights .bar .experts")
    assert bars.nth(0).bounding_box()["width"] == pytest.approx(
        6 * bars.nth(1).bounding_box()["width"], abs=1
    )
    expect(page.locator("#cache tbody td:nth-child(2)")).to_have_text(["1", "0", "0"])
    assert not {"Private", "Answer"} & set(page.locator("body").inner_text().split())


def test_the_view_stays_where_the_reader_has_scrolled(page, engine, expect):
    engine.say("</think>" + "Line\n\n" * 60)
    engine.release.clear()
    send(page, "Line\n" * 60)
    expect(page.locator(".note")).to_be_in_viewport()
    page.get_by_role("log").press("Home")
    expect(page.get_by_role("log")).to_have_js_property("scrollTop", 0)
    engine.release.set()
    expect(page.locator(".answer p")).to_have_count(60)
    expect(page.locator("#requests")).to_contain_text("/chat/completions")
    expect(page.get_by_role("log")).to_have_js_property("scrollTop", 0)


def test_the_key_may_be_in_the_address_and_storage_blocked(browser, page, expect):
    other = browser.new_page()
    other.add_init_script("Object.defineProperty(window, 'sessionStorage', { get() { throw Error() } })")
    other.goto(page.url.replace("//", f"//any:{KEY}@"))
    expect(other.locator("#slots")).to_contain_text("Idle")
    other.close()


@pytest.mark.parametrize("disabled", [frozenset({"slots", "metrics"})])
def test_the_chat_works_with_the_status_turned_off(page, engine, expect):
    engine.say("</think>Well")
    ask(page, "One")
    expect(page.locator(".answer")).to_have_text("Well")
    expect(page.locator("#slots")).to_have_text("Turned off by --no-slots")
    expect(page.locator("#requests")).to_have_text("Turned off by --no-metrics")


@pytest.mark.parametrize("settings", [PHONE | {"color_scheme": "dark"}])
def test_a_phone_scrolls_only_down_and_follows_the_reply(page, engine, expect):
    def overflows(selector):
        return page.locator(selector).evaluate("node => node.scrollWidth > node.clientWidth")

    engine.say(f"</think>{MARKDOWN}")
    send(page, "One")
    expect(page.get_by_label("Message")).to_have_value("One\n")
    press(page, "Send")
    expect(page.locator(".answer p")).to_have_text("long" * 60)
    expect(page.get_by_role("button", name="Retry")).to_be_in_viewport()
    assert [overflows(part) for part in ("html", "#chat", "pre")] == [False, False, True]
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 29)")
    press(page, "Status")
    expect(page.locator("#requests")).to_contain_text("/chat/completions")
    expect(page.locator("#chat")).to_be_hidden()
    assert not overflows("#status")


def test_a_model_is_picked_and_only_a_message_loads_it(browser, expect, tiny_gguf, tmp_path):
    (broken := tmp_path / "broken.gguf").write_text("Not a model")
    flags = "--device", "cpu", "-c", "256", "-n", "4"
    files = {"broken": broken, "owner/a&b:Q8_0": tiny_gguf}
    config = RouterConfig(lambda: [Preset(name, (str(path), *flags)) for name, path in files.items()])
    with (
        router.listening(config, "127.0.0.1", 0, AccessPolicy(keys=(KEY,))) as url,
        opened(browser, url) as page,
    ):
        page.set_default_timeout(300_000)
        expect(page.get_by_role("option")).to_have_text([*files])
        expect(page.locator("#model")).to_contain_text("Not loaded")
        ask(page, "One")
        expect(page.locator(".note.error")).to_contain_text("broken.gguf")
        expect(page.locator("#model.error")).to_contain_text("broken.gguf")

        page.get_by_label("Model").select_option("owner/a&b:Q8_0")
        page.reload()
        expect(page.get_by_label("Model")).to_have_value("owner/a&b:Q8_0")
        expect(page.locator("#model")).to_contain_text("Not loaded")
        press(page, "Retry")
        expect(page.locator("#model")).to_have_text("Loading model")
        page.locator("article[aria-busy=false]").wait_for()
        expect(page.locator(".note")).to_contain_text("owner/a&b:Q8_0 · Prefilled")
        expect(page.locator(".note")).to_contain_text("Cut off")
        expect(page.locator("#model")).to_have_text("256 tokens of context")
        expect(page.locator("#requests")).to_contain_text("/chat/completions")


def test_an_image_is_attached_sent_and_kept(browser, expect, monkeypatch):
    async_engine, requests, image = AsyncEngine(), [], picture((96, 64))
    submit = async_engine.submit
    monkeypatch.setattr(
        async_engine, "submit", lambda own, deliver: requests.append(own) or submit(own, deliver)
    )
    options = ServerOptions(fields={"n_predict": 3})
    with (
        listening(async_engine, "127.0.0.1", 0, options=options) as url,
        running(async_engine, seeing("qwen35").load),
        opened(browser, url) as page,
    ):
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        chooser.value.set_files(
            [{"name": f"{n}.png", "mimeType": "image/png", "buffer": image} for n in "ab"]
        )
        expect(page.locator("#attached img")).to_have_count(2)
        page.get_by_label("Remove this image").first.click()
        page.get_by_label("Message").fill("SAY")
        page.get_by_label("Message").press("Enter")
        expect(page.locator("article .note")).to_contain_text("Generated 3")
        assert list(requests[0].prompt) == prompt_of(async_engine.engine, "USER:", image, "SAY;A:").ids
        page.reload()
        expect(page.locator("article img")).to_have_count(1)
        page.get_by_role("button", name="Edit").click()
        expect(page.locator("#attached img")).to_have_count(1)
