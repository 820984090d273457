"""A mock of the Hugging Face hub on a local port."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/model"
COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # of the one repository, by name
        self.refusal = None  # a status and an error code for every request
        self.requests = 0
        self.downloads = []  # of whole files
        self.serves_ranges = True
        self.range_bytes = 0


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        name = path.partition("/resolve/")[2].partition("/")[2]
        if hub.refusal or f"/{REPOSITORY}/" not in f"{path}/":
            status, code = hub.refusal or (404, "RepoNotFound")
            self.respond(status, b"", {"X-Error-Code": code})
        elif path.startswith("/api/"):
            listing = {
                "id": REPOSITORY,
                "sha": COMMIT,
                "siblings": [{"rfilename": file} for file in hub.files],
            }
            self.respond(200, json.dumps(listing).encode(), {})
        elif name in hub.files and hub.serves_ranges and (asked := self.headers["Range"]):
            first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", asked).groups())
            part, size = hub.files[name][first : last + 1], len(hub.files[name])
            hub.range_bytes += len(part)
            self.respond(206, part, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{size}"})
        elif name in hub.files:
            if self.command == "GET":
                hub.downloads.append(name)
            body = hub.files[name]
            self.respond(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()})
        else:
            self.respond(404, b"", {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def respond(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Quiet."""


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
