import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.tiny import TinyModels  # brings in torch

    return TinyModels(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_gguf(tiny):
    """A tiny random F32 qwen3moe model with a tokenizer and a chat template."""
    return tiny.gguf("qwen3moe")
