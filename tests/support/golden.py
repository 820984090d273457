"""Tiny models of the families that only llama.cpp converts, with both oracles' logits for a prompt.

For DeepSeek-V4.1, which transformers lacks, a float64 reference takes its place.
They are made together, once, and each is cached under a hash of its definition. Reading them needs neither
transformers nor llama.cpp.
"""

import fcntl
import hashlib
import inspect
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from support import golden_variants, llama_cpp, variants_attention, variants_hybrid
from support.golden_maker import make_golden_models

NAMES = list(golden_variants.VARIANTS)  # the tests of the engine and the server choose among these
RECENT = [name for name in NAMES if golden_variants.VARIANTS[name].recent]
FURTHER = variants_attention.VARIANTS | variants_hybrid.VARIANTS  # models/test_families.py checks these
VARIANTS = golden_variants.VARIANTS | FURTHER
_MAKERS = ["golden_maker.py", "golden_weights.py", "routing.py", "deepseek41.py"]


@dataclass(frozen=True)
class GoldenModel:
    path: Path
    prompt: list[int]
    by_transformers: np.ndarray  # float32 [positions, vocabulary]; of a long prompt, the last positions
    by_llama_cpp: np.ndarray | None  # unless the family is too recent
    layers: int

    @property
    def by_oracles(self):
        return [logits for logits in (self.by_transformers, self.by_llama_cpp) if logits is not None]


def golden(name):
    if not _folder(name).exists():  # a copied cache may be read-only
        make_missing([other for other in VARIANTS if VARIANTS[other].thorough == VARIANTS[name].thorough])
    with np.load(_folder(name) / f"{name}.npz") as saved:
        return GoldenModel(
            _folder(name) / f"{name}.gguf",
            saved["prompt"].tolist(),
            saved["by_transformers"],
            saved.get("by_llama_cpp"),
            int(saved["layers"]),
        )


def case(name, *more):
    """A test's parameters, marked as the variant asks."""
    return pytest.param(name, *more, marks=[pytest.mark.thorough] if VARIANTS[name].thorough else [])


def make_missing(names):
    """Makes several at a time, because the converter takes seconds to start."""
    (root := llama_cpp.CACHE / "golden").mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=root) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if missing := {name: VARIANTS[name] for name in names if not _folder(name).exists()}:
            for folder in make_golden_models(missing, Path(scratch)):
                folder.rename(_folder(folder.name))


@cache
def _folder(name):
    fields = vars(VARIANTS[name])
    hooks = [Path(inspect.getfile(value)) for value in fields.values() if callable(value)]
    data = {key: value for key, value in fields.items() if key not in ("distinctive", "thorough")}
    definition = repr({key: getattr(value, "__name__", value) for key, value in data.items()}).encode()
    sources = b"".join(path.read_bytes() for path in [*map(Path(__file__).with_name, _MAKERS), *hooks])
    return llama_cpp.CACHE / "golden" / f"{name}-{hashlib.sha256(definition + sources).hexdigest()[:16]}"
