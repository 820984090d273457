"""A pytest plugin that runs llama-server's own tests, from a copy of its source, on a stand-in model.

    python -m support.llama_server_suite {headrace,llama-server} [pytest's arguments]

Each test starts its own server. The plugin swaps the model, and for Headrace translates the flags.
"""

import json
import multiprocessing
import os
import shutil
import socket
import string
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import TokenType
from text.vocabularies import prefixed, sentence_pieces

from headrace.formats.gguf_writer import write_gguf
from support import llama_cpp
from support.gguf_edit import planned
from support.granite import TEXT

# The other files need models that cannot be had here (embeddings, the router, a second model that drafts), or
# test what Headrace does not offer: audio, images, LoRA, tools of the server's own, and llama-server's log.
FILES = "basic chat_completion compat_anthropic compat_oai_responses completion ctx_shift ignore_eos infill"
FILES += " metrics security slot_save template tokenize tool_call"
# These reach beyond the server on loopback, so they are never run.
NOT_LOCAL = "multiple_addresses allows_same_origin cors_proxy test_tools_ vision media_file"
STORIES = "ggml-org-dev/test-model-stories260K"  # with or without "-infill"

SAME_FLAGS = "--host --port --temp --seed --alias --parallel --n-predict --api-key --cors-origins --cache-ram"
SAME_FLAGS += " --slot-save-path --chat-template-file --reasoning --verbose --no-ui --no-slots --slots"
ABSENT_FEATURES = "--context-shift --model-draft --tools --ui-mcp-proxy --chat-template"


def stand_in(out):
    """Random weights in the shape of their model: a Llama with 512 SentencePiece tokens, and ours for infill.

    It never writes a byte or control token. Its template is ChatML with tools, where theirs has none.
    """
    characters = "▁" + string.ascii_letters + string.digits + string.punctuation
    spaced = TEXT.replace(" ", "▁")
    pairs = Counter(a + b for a, b in pairwise(spaced) if a in characters and b.isalpha())
    fim = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    pieces = [*characters, *(pair for pair, _ in pairs.most_common(253 - len(characters) - len(fim))), *fim]
    keys = sentence_pieces({piece: -rank for rank, piece in enumerate(pieces)})
    keys["token_type"][-len(fim) :] = [int(TokenType.CONTROL)] * len(fim)
    template = (llama_cpp.source() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    sizes = {"context_length": 8192, "embedding_length": 64, "feed_forward_length": 128, "block_count": 2}
    sizes |= {
        "attention.head_count": 2,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }

    random = np.random.default_rng(0)
    shapes = {"token_embd": (512, 64), "output": (512, 64), "output_norm": (64,)}
    for layer in ("blk.0", "blk.1"):
        shapes |= {f"{layer}.attn_{name}": (64, 64) for name in ("q", "k", "v", "output")}
        shapes |= {f"{layer}.{name}_norm": (64,) for name in ("attn", "ffn")}
        shapes |= {
            f"{layer}.ffn_gate": (128, 64),
            f"{layer}.ffn_up": (128, 64),
            f"{layer}.ffn_down": (64, 128),
        }
    values = {name: random.normal(len(shape) == 1, 0.1, shape) for name, shape in shapes.items()}
    values["token_embd"][:, 0] = 4  # a constant, by which the output can hold tokens down
    values["output"][:, 0] = np.where(np.array(keys["token_type"]) == TokenType.NORMAL, 0, -4)
    values["output"][:, 1:] *= 2
    metadata = {f"llama.{key}": value for key, value in sizes.items()} | {"tokenizer.chat_template": template}
    tensors = [planned(f"{name}.weight", array.astype(np.float32)) for name, array in values.items()]
    write_gguf(out, "llama", metadata | prefixed(keys), tensors)
    return out


class Suite:
    def __init__(self, server, model):
        self._server, self._model = server, model
        self.outcomes = {}

    def pytest_collection_modifyitems(self, items):
        utils = sys.modules["utils"]
        utils.ServerPreset.load_all = lambda: None
        utils.subprocess = SimpleNamespace(Popen=self._start, TimeoutExpired=subprocess.TimeoutExpired)
        for item in items:
            if any(word in item.name for word in NOT_LOCAL.split()) or "mmproj_server" in item.fixturenames:
                item.add_marker(pytest.mark.skip("needs images or other addresses"))
            elif item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip("needs another model"))

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes.setdefault(report.nodeid.removeprefix("unit/"), report.outcome)

    def _start(self, command, env, **_):
        flags = {}
        for word in command[1:]:
            if word.startswith("--") or word in ("-ctk", "-ctv", "-fa"):
                flags[flag := word] = []
            else:
                flags[flag].append(word)
        if not flags.pop("--hf-repo", [""])[0].startswith(STORIES):
            pytest.skip("needs another model")
        if absent := flags.keys() & ABSENT_FEATURES.split():
            pytest.skip(f"needs {min(absent)}")
        if self._server == "llama-server":
            words = [word for flag, values in flags.items() for word in (flag, *values)]
            return subprocess.Popen(
                [llama_cpp.tool("llama-server"), "-m", self._model, "-t", "1", *words], env=env
            )
        # Headrace's slots share the context, so a request gets as much as it would from llama-server.
        context = int(flags["--ctx-size"][0]) // (
            1 if "--kv-unified" in flags else int(flags["--parallel"][0])
        )
        words = [word for flag in SAME_FLAGS.split() if flag in flags for word in (flag, *flags[flag])]
        words.append("--metrics" if "--metrics" in flags else "--no-metrics")  # whose default differs
        return _Forked(["serve", str(self._model), "-dev", "cpu", "-t", "1", "-c", str(context), *words])


class _Forked:
    """`headrace` as a `Popen`, without the seconds that importing takes."""

    def __init__(self, words):
        import headrace.engine.loader
        import headrace.server.app
        from headrace.cli.main import main

        def run():
            sys.argv = [headrace.__name__, *words]
            main()

        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("headrace", timeout)


def main(server, *arguments):
    """Ends by printing each test's outcome, as one line of JSON."""
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as probe:
        tree = llama_cpp.source()
        Path(scratch, "models").symlink_to(tree / "models")
        os.chdir(shutil.copytree(tree / "tools/server/tests", Path(scratch, "tools/server/tests")))
        os.environ["PORT"] = os.environ["LLAMA_SERVER_TEST_PORT_BASE"] = str(probe.getsockname()[1])
        probe.close()
        sys.modules["wget"] = SimpleNamespace()  # nothing is downloaded
        suite = Suite(server, stand_in(Path(scratch, "stand-in.gguf")))
        pytest.main([*(f"unit/test_{name}.py" for name in FILES.split()), "-q", *arguments], [suite])
    print(json.dumps(suite.outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
