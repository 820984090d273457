"""The Markdown of the page's chat."""

import httpx
import pytest
from bs4 import BeautifulSoup
from server.scripted import PATIENCE

from headrace import limits
from headrace.engine.async_engine import AsyncEngine
from headrace.server.app import listening
from headrace.server.page.markdown import render

REPLY = """# A title
Words
under a line
---
1. One

2. Two
   ```py
   a = 1

   b = 2
   ```

10 is no item.

| a | b |
|--:|:-:|
| 1 | 2 |

> Quoted
lazily

    indented

    code
- [x][1]

[1]: https://example.com
"""


def html(text):
    rendered = render(text)
    return rendered.closed + rendered.open


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        '<img src="x" onerror="alert(1)">',
        "[a](javascript:alert(1))",
        "[a](JaVaScRiPt:alert(1))",
        "<javascript:alert(1)>",
        "[a](data:image/png;base64,AA)",
        "[a](file:///notes)",
        "[a](/slots)",
        "[a](//example.com)",
        "$<b>$",
        "[1]: https://example.com",
        r"\(a_1 * b\) and \[x *y* z\] and $$a\,b$$ and $a*b*c$",
    ],
)
def test_what_stays_as_it_was_written(text):
    [paragraph] = BeautifulSoup(html(text), "html.parser").find_all()
    assert (paragraph.name, paragraph.text) == ("p", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("![a](https://example.com/a.png)", '<p>!<a href="https://example.com/a.png">a</a></p>'),
        ("[a](java&#115;cript:b)", "<p>[a](javascript:b)</p>"),
        ('[a](http://b/"c=d)', '<p><a href="http://b/%22c=d">a</a></p>'),
        ('```"><b>\n<i>\n```', '<pre><code class="language-&quot;&gt;&lt;b&gt;">&lt;i&gt;\n</code></pre>'),
        ("$5 **or** $6, `$a$`", "<p>$5 <strong>or</strong> $6, <code>$a$</code></p>"),
        ("one\ntwo", "<p>one<br>\ntwo</p>"),
    ],
)
def test_what_is_marked_up(text, expected):
    assert html(text) == expected + "\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_stream_shows_what_the_whole_text_would(line_end):
    text, closed, rest = REPLY.replace("\n", line_end), "", ""
    for character in text:
        rendered = render(rest + character)
        closed, rest = closed + rendered.closed, rendered.open_text
    assert closed + rendered.open == html(REPLY)
    assert rest.startswith("- [x]")


def test_the_route_needs_no_model_and_has_limits(monkeypatch):
    with (
        listening(AsyncEngine(), "127.0.0.1", 0) as url,
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):

        def post(text):
            return client.post("/markdown", json={"text": text}).json()

        assert post("*a*") == {"closed": "", "open": "<p><em>a</em></p>\n", "open_text": "*a*"}
        assert "65,536 characters" in post("a" * 65537)["error"]["message"]
        assert "levels of nesting" in post(">" * 200 + "a")["error"]["message"]
        monkeypatch.setattr(limits, "MARKDOWN_MS", 10)
        for slow in ("`a` " * 16_000, "|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250):
            assert "ms to parse" in post(slow)["error"]["message"]
