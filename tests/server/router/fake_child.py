"""Stands in for `headrace serve`, starting at once. It stalls while a file says so, and logs what it does."""

import json
import os
import select
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

FLAGS = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
NAME, FOLDER = FLAGS["--alias"], Path(FLAGS["--folder"])


def log(event):
    with (FOLDER / "log").open("a") as file:
        file.write(f"{event}\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health" and (FOLDER / "fault").exists():
            (FOLDER / "fault").unlink()
            self.answer(503, {"error": {"message": "CUDA has failed"}})
        else:
            self.answer(200, {"model": NAME, "data": [{"id": NAME, "meta": {"n_ctx": 64}}]})

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(data or "{}")
        if body.get("refuse"):
            return self.answer(400, {"error": {"code": 400, "message": "the prompt is empty"}})
        log(f"begin {(tag := body.get('tag'))}")
        if body.get("stream"):
            self.answer(200, {"first": NAME}, "text/event-stream")
        while (FOLDER / f"stall-{tag}").exists():
            if select.select([self.connection], [], [], 0.005)[0]:
                return log(f"left {tag}")
        if body.get("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        log(f"end {tag}")
        if body.get("stream"):
            return self.wfile.write(b'c\r\ndata: "end"\n\r\n1\r\n\n\r\n0\r\n\r\n')
        return self.answer(200, {"model": NAME, "path": self.path, "body": data.decode()})

    def answer(self, status, content, kind="application/json"):
        data, framing = json.dumps(content), "Connection: close"
        if kind == "text/event-stream":
            data, framing = f"{len(data) + 8:x}\r\ndata: {data}\n\n\r\n", "Transfer-Encoding: chunked"
        self.wfile.write(f"HTTP/1.1 {status} \r\nContent-Type: {kind}\r\n{framing}\r\n\r\n{data}".encode())


def stop(*_):
    log(f"stop {NAME}")
    os._exit(0)


signal.signal(signal.SIGTERM, signal.SIG_IGN if NAME == "deaf" else stop)
log(f"load {NAME}")
while (FOLDER / f"stall-{NAME}").exists():
    time.sleep(0.005)
if NAME == "broken":
    sys.exit("Error: broken.gguf is cut short")
ThreadingUnixStreamServer(FLAGS["--host"], Handler).serve_forever()
