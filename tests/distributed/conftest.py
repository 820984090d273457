import pytest
from support.golden import golden
from support.workers import deepened, describe_untimed


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    monkeypatch.setattr("headrace.distributed.cluster.describe", describe_untimed)


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """Nine hybrid layers with experts."""
    return deepened(golden("qwen35moe").path, tmp_path_factory.mktemp("deep") / "deep.gguf", 3)
