"""The page at /: a chat, and a live view of the slots, speeds and memory."""

from functools import partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FILES = {"/": "index.html", "/page.css": "page.css", "/page.js": "page.js"}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
# Even if a model's text were ever taken for markup, it could run nothing and call nobody.
_POLICY = "default-src 'self'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"


def routes() -> list[Route]:
    return [Route(path, partial(_file, name)) for path, name in _FILES.items()]


async def _file(name: str, _: Request) -> Response:
    content, kind = files(__name__).joinpath(name).read_bytes(), _TYPES[name.partition(".")[2]]
    return Response(content, headers={"Content-Security-Policy": _POLICY}, media_type=kind)
