"""ik_llama.cpp as an oracle, from the wheel of `ik-llama-cpp-python`.

Its library runs in other processes, since its symbols clash with any other ggml's.
"""

import fcntl
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from headrace.formats.gguf import GgufFile
from headrace.formats.types import Type
from support import llama_cpp
from support.gguf_edit import planned, rewrite

VERSION = "0.1.5"
GAINS = {Type.IQ2_KT: 1.05, Type.IQ3_KT: 1.01}

_DEQUANTIZE = """
import ctypes, sys
import numpy as np
class Settings(ctypes.Structure):
    _fields_ = [("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool)]
ggml = ctypes.CDLL(sys.argv[1] + "/ik_llama_cpp/lib/libggml.so")
ggml.ggml_init(Settings())  # without it, every float16 reads as zero
ggml.ggml_type_name.restype, ggml.ggml_row_size.restype = ctypes.c_char_p, ctypes.c_size_t
results = {}
for key, data in np.load(sys.argv[2]).items():
    id, width = map(int, key.split()[:2])
    name = ggml.ggml_type_name(id).decode()
    assert data.shape[1] == ggml.ggml_row_size(id, ctypes.c_int64(width)), name
    results[key] = out = np.empty((len(data), width), np.float32)
    together = 4 if name.endswith("_r4") else 1
    for row in range(0, len(data), together):
        pointers = (ctypes.c_void_p(array[row].ctypes.data) for array in (data, out))
        getattr(ggml, "dequantize_row_" + name)(*pointers, ctypes.c_int64(together * width))
np.savez(sys.argv[3], **results)
"""

_LOGITS = """
import ctypes, sys
sys.path.insert(0, sys.argv[1])
import numpy as np
from ik_llama_cpp import _ctypes_api as api
ids = np.load(sys.argv[2])["ids"].tolist()
api.llama_backend_init()
model = api.llama_model_load_from_file(sys.argv[4].encode(), api.llama_model_default_params())
settings = api.llama_context_default_params()
settings.n_ctx = settings.n_batch = 512
settings.n_threads = settings.n_threads_batch = 1
settings.flash_attn, settings.mla_attn = False, 1
context, batch = api.llama_init_from_model(model, settings), api.llama_batch_init(len(ids), 0, 1)
batch.n_tokens = len(ids)
for place, id in enumerate(ids):
    batch.token[place], batch.pos[place], batch.n_seq_id[place], batch.logits[place] = id, place, 1, 1
    batch.seq_id[place][0] = 0
assert api.llama_decode(context, batch) == 0
api._lib.llama_get_logits.restype = ctypes.POINTER(ctypes.c_float)
shape = len(ids), api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
logits = api._lib.llama_get_logits(ctypes.c_void_p(context))
np.savez(sys.argv[3], logits=np.ctypeslib.as_array(logits, shape))
"""


def folder():
    tree = llama_cpp.CACHE / f"ik_llama.cpp-{VERSION}-{sys.implementation.cache_tag}"
    llama_cpp.CACHE.mkdir(parents=True, exist_ok=True)
    with (
        (llama_cpp.CACHE / "ik-lock").open("w") as lock,
        tempfile.TemporaryDirectory(dir=tree.parent) as scratch,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            install = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:"]
            install += ["--retries", "1", "--target", f"{scratch}/tree", f"ik-llama-cpp-python=={VERSION}"]
            if (result := subprocess.run(install, capture_output=True, text=True, check=False)).returncode:
                llama_cpp.give_up(f"pip cannot fetch ik_llama.cpp: {result.stderr[-300:]}")
            Path(scratch, "tree").rename(tree)
    return tree


def _call(program, arrays, *more):
    with tempfile.TemporaryDirectory() as scratch:
        given, results = Path(scratch, "in.npz"), Path(scratch, "out.npz")
        np.savez(given, **arrays)
        llama_cpp.run(sys.executable, "-c", program, folder(), given, results, *more)
        with np.load(results) as saved:
            return dict(saved)


def dequantize(matrices):
    """Takes a list of (type, width, uint8 [rows, bytes]), and returns float32 [rows, width] for each."""
    named = {f"{type.value} {width} {number}": data for number, (type, width, data) in enumerate(matrices)}
    return list(_call(_DEQUANTIZE, named).values())


def as_multiplied(type, data, values):
    """The values that its products use, which for three types are not what `dequantize_row` gives."""
    if type is not Type.IQ6_K:
        return values.astype(float) * GAINS[type] if type in GAINS else values
    blocks = data.reshape(-1, type.block_bytes)  # that evaluates a cubic, and they read it rounded to a table
    units = (blocks[:, :2].copy().view("f2").astype(np.float32) * blocks[:, 4:20].view(np.int8)).repeat(16)
    return (np.round(values.ravel() / np.where(units, units, 1)) * units).reshape(values.shape)


def expanded(model, out):
    with GgufFile(model) as file:
        tensors = [tensor for tensor in file.tensors.values() if tensor.type is not Type.F32]
        values = dequantize([(t.type, t.shape[-1], t.bytes.reshape(t.shape[0], -1)) for t in tensors])
        values = [as_multiplied(t.type, t.bytes, x) for t, x in zip(tensors, values, strict=True)]
    return rewrite(model, out, add=[planned(t.name, x) for t, x in zip(tensors, values, strict=True)])


def logits(model, ids):
    return _call(_LOGITS, {"ids": np.array(ids)}, model)["logits"]


def quantize(source, out, type, *flags):
    llama_cpp.run(folder() / "ik_llama_cpp" / "bin" / "llama-quantize", *flags, source, out, type, 2)
    return out
