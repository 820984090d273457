"""The page at /: a chat, and a live view of the weights, the slots and recent requests."""

from functools import partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.server.page import markdown

_SCRIPTS = ("page.js", "chat.js", "attachments.js", "markdown.js", "status.js", "common.js")
_FILES = {"/": "index.html"} | {f"/{name}": name for name in ("page.css", *_SCRIPTS)}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # Even if a model's text were ever taken for markup, it could run nothing and call nobody.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'",
    "X-DNS-Prefetch-Control": "off",  # or a browser looks up the hosts of a reply's links
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def routes() -> list[Route]:
    return [*(Route(path, partial(_file, name)) for path, name in _FILES.items()), *markdown.routes()]


async def _file(name: str, _: Request) -> Response:
    content, kind = files(__name__).joinpath(name).read_bytes(), _TYPES[name.partition(".")[2]]
    return Response(content, headers=_HEADERS, media_type=kind)
