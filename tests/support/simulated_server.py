"""A completion server whose work takes no real time: it moves a clock that the client reads instead."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VOCABULARY = 5000


class Machine:
    """The servers on it share its clock, its noise, and a drift that slows it as it warms."""

    def __init__(self, noise=0.0, drift=0.0):
        self.now, self.requests, self.lock = 0.0, [], threading.Lock()
        self._noise, self._drift, self._rng = noise, drift, random.Random(0)

    def work(self, seconds):
        self.now += seconds * (1 + self._drift) ** len(self.requests) * self._rng.gauss(1, self._noise)


class Simulated:
    """Prefills 1,000 tokens a second and decodes 100, both over `slowness`. The first request adds 5 s."""

    def __init__(self, machine, slowness=1.0, api="native", text="water"):
        self.machine, self.slowness, self.api, self.text = machine, slowness, api, text
        self.cache, self.always_caches, self.max_generated = None, False, 10**9
        self.refusal, self.device_bytes = 400, 0
        self.arguments = '{"city": "Oslo"}'

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "mill.gguf", "meta": {"n_vocab": VOCABULARY}}]}
        if path == "/props" and self.api == "native":
            return 200, {"build_info": f"build {self.slowness}"}
        if path == "/metrics" and self.api == "native":
            sizes = {"headrace:expert_bytes": 10**9, "headrace:disk_bytes": 5 * 10**8}  # for each request
            count = len(self.machine.requests)
            return 200, f"headrace:device_bytes {self.device_bytes}\n" + "".join(
                f"# TYPE {n}_total counter\n{n}_total {count * s}\n" for n, s in sizes.items()
            )
        if path == "/v1/chat/completions":
            call = {"name": body["tools"][0]["function"]["name"], "arguments": self.arguments}
            return 200, {"choices": [{"message": {"tool_calls": [{"function": call}]}}]}
        if path == {"native": "/completion", "openai": "/v1/completions"}[self.api]:
            prompt = body["prompt"]
            if not (isinstance(prompt, str) or (isinstance(prompt, list) and max(prompt) < VOCABULARY)):
                return self.refusal, {"error": {"message": "a bad prompt"}}
            return 200, self._complete(body)
        return 404, {"error": {"message": "no such route"}}

    def _complete(self, body):
        prompt, count = (
            list(body["prompt"]),
            min(body.get("n_predict") or body["max_tokens"], self.max_generated),
        )
        reused, cached = 0, (self.cache or []) if body.get("cache_prompt") or self.always_caches else []
        while reused < min(len(cached), len(prompt) - 1) and cached[reused] == prompt[reused]:
            reused += 1
        self.machine.work(self.slowness * ((len(prompt) - reused) / 1000 + (count - 1) / 100))
        self.machine.now += 5 * (self.cache is None)
        self.machine.requests.append((self, body))
        self.cache = prompt + [7] * (count - 1)
        if self.api == "native":
            top = [{"top_logprobs": [{"token": token} for token in self.text]}]
            reply = {"content": self.text, "tokens": [7] * count, "completion_probabilities": top}
            return reply | {"timings": {"cache_n": reused, "predicted_n": count}}
        choice = {"text": self.text, "logprobs": {"top_logprobs": [dict.fromkeys(self.text, -1.0)]}}
        usage = {"completion_tokens": count, "prompt_tokens_details": {"cached_tokens": reused}}
        return {"choices": [choice], "usage": usage}


@contextmanager
def serving(simulated):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            with simulated.machine.lock:
                status, reply = simulated.answer(self.path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
