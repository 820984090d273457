"""Real llama-servers, Headrace servers and receivers for tests of handoffs."""

from contextlib import contextmanager

import httpx
import numpy as np
from server.scripted import running

import headrace
from headrace.cli.handoff import HandoffOptions
from headrace.engine.async_engine import AsyncEngine
from headrace.server.app import listening
from headrace.server.receiver import receiving
from support import llama_cpp
from support.gguf_edit import planned, rewrite, values_of
from support.golden import VARIANTS, golden
from support.golden_maker import _for_llama_cpp

TOKEN = "a sécret"
PATIENCE = 120
PLAIN_TOKEN = 60  # it is ASCII in every tiny vocabulary, and llama-server fails on a reply that is not UTF-8


def with_narrower_latent(model, out, rank=160):
    """With its rotated part it is a multiple of 64, as real ones are, so llama-server rotates it."""
    cuts = {
        "attn_kv_a_mqa": lambda values: values[32:],
        "attn_kv_a_norm": lambda values: values[32:],
        "attn_k_b": lambda values: values[:, 32:],
        "attn_v_b": lambda values: values[..., 32:],
    }
    tensors = [
        planned(name, np.ascontiguousarray(cut(values)))
        for name, values in values_of(model).items()
        if (cut := cuts.get(name.split(".")[-2]))
    ]
    sizes = {"kv_lora_rank": rank, "value_length": rank, "key_length": rank + 32}
    return rewrite(model, out, {f"deepseek2.attention.{key}": size for key, size in sizes.items()}, tensors)


def with_draft_layer(model, out):
    """Adds an MTP layer, a copy of the attention layer, which slot file versions count differently."""
    values, ones = values_of(model), np.ones(96, "f")
    draft = {name.removeprefix("blk.1."): values[name] for name in values if name.startswith("blk.1.")}
    draft |= {
        "nextn.eh_proj.weight": np.ones((96, 192), "f"),
        "nextn.enorm.weight": ones,
        "nextn.hnorm.weight": ones,
    }
    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": None}
    tensors = [planned(f"blk.3.{name}", array) for name, array in draft.items()]
    return rewrite(model, out, {f"qwen35moe.{key}": value for key, value in keys.items()}, tensors)


TWINS = {
    "narrower-latent": ("glm4-moe-lite", with_narrower_latent),
    "draft-layer": ("qwen35moe", with_draft_layer),
}


def subject(name, tiny, folder):
    """Returns a tiny model that llama-server loads, and a prompt on which no router comes near a tie."""
    if name in TWINS:
        original, change = TWINS[name]
        model, prompt = subject(original, tiny, folder)
        return change(model, folder / "changed.gguf"), prompt
    if name not in VARIANTS:
        return tiny.gguf(name), tiny.prompt(name)
    return _for_llama_cpp(golden(name).path, folder / "twin.gguf"), golden(name).prompt


class Server:
    def __init__(self, client):
        self.client, self.url = client, str(client.base_url)

    def post(self, route, **body):
        reply = self.client.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def slot(self, action, name="", id=0):
        return self.post(f"/slots/{id}?action={action}", filename=name)

    def complete(self, prompt, **body):
        plain = {"n_predict": 1, "temperature": 0, "logit_bias": [[PLAIN_TOKEN, 1000]]}
        return self.post("/completion", prompt=prompt, **plain | body)

    def scores(self, prompt, **body):
        """Returns how many tokens were reused, and the next one's logits minus their mean."""
        reply = self.complete(prompt, n_probs=1000, **body)
        entries = sorted(reply["completion_probabilities"][0]["top_logprobs"], key=lambda entry: entry["id"])
        return reply["timings"]["cache_n"], centered([entry["logprob"] for entry in entries])


def centered(logits):
    return np.asarray(logits, np.float32) - np.mean(np.asarray(logits))


@contextmanager
def connected(url):
    with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False) as client:
        yield Server(client)


@contextmanager
def decode_server(model, folder, flags="-np 1", context=1024):
    quiet = ["-t", 1, "--threads-http", 4, "--no-warmup", "-fit", "off"]
    with (
        llama_cpp.server(model, "-c", context, "--slot-save-path", folder, *quiet, *flags.split()) as url,
        connected(url) as server,
    ):
        yield server


@contextmanager
def headrace_server(model, context=1024, slots=1, limits=None, **options):
    """`options` are those of `serve`, by their names in Python."""
    async_engine = AsyncEngine(limits)
    handoff = HandoffOptions(**options).build_routes(async_engine, "cpu")
    engine = handoff.load(lambda: headrace.load(model, device="cpu", context=context, slots=slots))
    with (
        listening(async_engine, "127.0.0.1", 0, extra_routes=handoff.routes) as url,
        running(async_engine, lambda: engine),
        connected(url) as server,
    ):
        server.async_engine = async_engine
        yield server


def receiver(folder, max_size=1 << 30):
    return receiving(folder, "127.0.0.1", 0, TOKEN, max_size)
