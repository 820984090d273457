"""A mock of the Hugging Face hub on a local port."""

import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

REPOSITORY = "owner/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # of the one repository, by name
        self.history = {}  # its files at each earlier commit
        self.refusal = None  # a status and an error code for every request
        self.faults = []  # each takes the next file's body, and returns the bytes that arrive or a status
        self.serves_ranges = True
        self.requests = 0
        self.downloads = []  # the files that were asked for up to their last byte
        self.sent = 0  # bytes of files

    @property
    def commit(self):
        return f"{len(self.history):040x}"

    def push(self, changes):
        self.history[self.commit] = self.files
        self.files = self.files | changes

    def serve(self, names):
        """Each file holds its own name."""
        self.files = {name: name.encode() for name in names}

    def serve_checkpoint(self, folder):
        self.serve(
            ["README.md", "pytorch_model.bin", "original/model.safetensors", "consolidated.safetensors"]
        )
        self.files |= {file.name: file.read_bytes() for file in folder.iterdir()}

    def handle_error(self, *arguments):
        """Clients hang up when they are cancelled."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        files = hub.history.get(revision, hub.files)
        if hub.refusal or f"/{REPOSITORY}/" not in f"{path}/":
            status, code = hub.refusal or (404, "RepoNotFound")
            self.respond(status, b"", {"X-Error-Code": code})
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(body)} for name, body in files.items()]
            listing = {"id": REPOSITORY, "sha": hub.commit, "siblings": siblings}
            self.respond(200, json.dumps(listing).encode(), {})
        elif name not in files:
            self.respond(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif name.endswith(".gguf") and self.command == "GET" and not path.startswith("/cdn/"):
            self.respond(302, b"", {"Location": f"{hub.url}/cdn{self.path}"})
        elif self.command == "HEAD":
            commit = revision if revision in hub.history else hub.commit
            self.respond(200, files[name], {"X-Repo-Commit": commit, "ETag": _etag(name, files[name])})
        else:
            self.send_file(name, files[name])

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, name, body):
        hub, size = self.server, len(body)
        status, headers, last = 200, {}, size - 1
        if hub.serves_ranges and (asked := self.headers["Range"]):
            first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", asked).groups())
            status, body = 206, body[first : last + 1]
            headers = {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{size}"}
        if last == size - 1:
            hub.downloads.append(name)
        arrives = hub.faults.pop(0)(body) if hub.faults else body
        if isinstance(arrives, int):
            self.respond(arrives, b"", {})
        else:
            hub.sent += len(arrives)
            self.respond(status, arrives, {"Content-Length": len(body), **headers})

    def respond(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Quiet."""


def _etag(name, body):
    """Weights are in Git LFS, and other files in git."""
    if name.endswith((".gguf", ".safetensors")):
        return hashlib.sha256(body).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def standing_in(folder, monkeypatch):
    """Points this process at a mock, with downloads in `folder`/hub and conversions under `folder`/cache."""
    with serving() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield hub


def limit_disk(monkeypatch, free):
    usage = shutil.disk_usage("/")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def no_work(stage, done, total):
    pytest.fail(f"{stage} again")


def cancel_at(wanted, share=0.0):
    """Returns a `Progress` that presses Ctrl-C once more than this share of a stage is done."""

    def progress(stage, done, total):
        if stage.startswith(wanted) and done > share * total:
            raise KeyboardInterrupt

    return progress
