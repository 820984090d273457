"""Makes a real engine say given texts, in place of its random weights' own."""

from headrace.engine.sampler import Sampler
from support import llama_cpp
from support.gguf_edit import rewrite


def dictate(monkeypatch, tokenizer, *replies):
    """The next replies are these, each ended by a stop token."""
    ids = [token for reply in replies for token in (*tokenizer.encode(reply, False), tokenizer.eos)]
    monkeypatch.setattr(Sampler, "sample", lambda *_: ids.pop(0))


def with_template(model, name, folder):
    """A copy of the model with one of llama.cpp's templates."""
    source = (llama_cpp.source() / "models/templates" / f"{name}.jinja").read_text()
    return rewrite(model, folder / f"{name}.gguf", {"tokenizer.chat_template": source})
