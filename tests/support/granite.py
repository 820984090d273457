"""Trained models, as llama.cpp's own tools convert and quantize them, and a text to score."""

from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

from support import llama_cpp

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"  # it calls tools
TEXT = "\n".join(topics[name] for name in ("execmodel", "exceptions", "compound"))  # Python's own manual


def cached(name, make):
    path = llama_cpp.CACHE / name
    if not path.exists():
        llama_cpp.CACHE.mkdir(parents=True, exist_ok=True)
        make(path.with_suffix(".part")).rename(path)
    return path


def f16():
    return cached(
        "granite-f16.gguf", lambda out: llama_cpp.convert(snapshot_download(REPOSITORY), out, "f16")
    )


def q4_k_m():
    return cached("granite-q4_k_m.gguf", lambda out: llama_cpp.quantize(f16(), out, "Q4_K_M"))


def granite_4():
    return cached(
        "granite-4-bf16.gguf", lambda out: llama_cpp.convert(snapshot_download(GRANITE_4), out, "bf16")
    )
