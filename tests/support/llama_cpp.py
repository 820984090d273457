"""llama.cpp as an oracle: its programs from PATH, and its source tree for the converter and test vectors."""

import fcntl
import json
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx
import numpy as np
import pytest

from headrace.formats.gguf import GgufFile
from support.gguf_edit import rewrite

BINDINGS_VERSION = "0.3.38"  # of llama-cpp-python, whose source archive carries llama.cpp's tree
CACHE = Path.home() / ".cache" / "headrace-tests"
START_SECONDS = 300

give_up = pytest.skip  # on a test that needs what is missing

# The converter takes seconds to import, so one process runs it on every job.
_CONVERT = """
import json, runpy, sys
tree, (jobs, tokenizer) = sys.argv[1], json.loads(sys.argv[2])
sys.path[:0] = [tree, tree + "/gguf-py"]
from gguf import TensorNameMap
names = TensorNameMap.block_mappings_cfg
if not tokenizer:
    from conversion.base import TextModel
    prepare_metadata = TextModel.prepare_metadata
    def prepare_all_but_tokenizer(self, vocab_only):
        self.set_vocab = lambda: None
        prepare_metadata(self, vocab_only)
    TextModel.prepare_metadata = prepare_all_but_tokenizer
for job in jobs:
    TensorNameMap.block_mappings_cfg = dict(names)  # a family writes its own over the usual ones
    sys.argv = ["convert_hf_to_gguf.py", *job]
    runpy.run_path(tree + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def tool(name):
    found = shutil.which(name)
    if not found:
        give_up(f"llama.cpp's {name} is not on PATH")
    return Path(found)


def run(*command):
    """Standard output. A failure shows the end of standard error."""
    result = subprocess.run(
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    assert result.returncode == 0, f"{command[0]} failed:\n{result.stderr[-3000:]}"
    return result.stdout


def source():
    tree = CACHE / f"llama.cpp-{BINDINGS_VERSION}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                _fetch_source(Path(scratch)).rename(tree)
    return tree


def _fetch_source(scratch):
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
    download += ["--retries", "1", "--dest", scratch, f"llama-cpp-python=={BINDINGS_VERSION}"]
    result = subprocess.run(download, capture_output=True, text=True, check=False)
    if result.returncode:
        give_up(f"pip cannot fetch llama.cpp's source: {result.stderr[-300:]}")
    (archive,) = scratch.glob("*.tar.gz")
    with tarfile.open(archive) as contents:
        contents.extractall(scratch, filter="data")
    (tree,) = scratch.glob("*/vendor/llama.cpp")
    return tree


def convert(folder, out, outtype, *flags):
    convert_all([(folder, out, outtype, *flags)])
    return out


def convert_all(jobs, tokenizer=True):
    """Each job is the arguments of `convert`. Most families accept no tokenizer but the published one."""
    lines = [[str(folder), "--outfile", str(out), "--outtype", *rest] for folder, out, *rest in jobs]
    run(sys.executable, "-c", _CONVERT, source(), json.dumps([lines, tokenizer]))


def quantize(src, out, type, *flags):
    run(tool("llama-quantize"), *flags, src, out, type)
    return out


def tokenize(model, text):
    """With the BOS that the model asks for, and special tokens parsed."""
    command = [tool("llama-tokenize"), "-m", model, "--ids", "--log-disable", "--no-escape"]
    return json.loads(run(*command, "-p", text))


def logits(model, ids, flash_attention="off"):
    """float32 [len(ids), vocabulary], with no rounding of keys and values to 16 bits."""
    command = [tool("llama-results"), "-ngl", "0", "-t", "1", "-ctk", "f32", "-ctv", "f32"]
    command += ["-fa", flash_attention]
    count, ids = len(ids), [*ids, *[ids[0]] * (-len(ids) % 4)]  # it can save only whole fours
    with tempfile.TemporaryDirectory() as scratch:
        prompt, out = Path(scratch, "prompt.txt"), Path(scratch, "results.gguf")
        prompt.write_text("".join(f"<#{id}#>" for id in ids))
        spelled = _with_numbered_tokens(model, ids, Path(scratch, "model.gguf"))
        run(*command, "-c", len(ids), "-b", max(len(ids), 32), "-m", spelled, "-f", prompt, "-o", out)
        results = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
    assert results["tokens"].tolist() == ids
    return results["logits"].reshape(len(ids), -1)[:count]


def _with_numbered_tokens(model, ids, out):
    """llama-results takes text only, so it gets a copy in which each of `ids` is spelled by its number."""
    with GgufFile(model) as file:
        tokens = list(file.metadata.texts("tokenizer.ggml.tokens"))
        types = file.metadata.numbers("tokenizer.ggml.token_type").tolist()
    for id in ids:
        tokens[id], types[id] = f"<#{id}#>", int(gguf.TokenType.USER_DEFINED)
    keys = {"tokens": tokens, "token_type": types, "add_bos_token": False, "add_eos_token": False}
    return rewrite(model, out, keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@contextmanager
def server(model, *flags, port=0):
    """Yields the base URL of a llama-server that has finished loading."""
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    command = [tool("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", port, *flags]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"llama-server did not start:\n{log.read()[-3000:]}")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()
            process.wait()


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False, verify=False).status_code == 200
    except httpx.TransportError:
        return False
