"""Tiny models of the families that only llama.cpp converts, with both oracles' logits for a prompt.

For DeepSeek-V4.1, which transformers lacks, a float64 reference takes its place.
They are made together, once, and cached. Reading them needs neither transformers nor llama.cpp.
"""

import fcntl
import hashlib
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from support import llama_cpp
from support.golden_maker import make_golden_models
from support.golden_variants import VARIANTS

NAMES = list(VARIANTS)
RECENT = [name for name in NAMES if VARIANTS[name].recent]
_DEFINED_BY = [
    "golden_variants.py",
    "golden_maker.py",
    "golden_weights.py",
    "routing.py",
    "deepseek41.py",
]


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
    with np.load(_folder() / f"{name}.npz") as saved:
        return GoldenModel(
            _folder() / f"{name}.gguf",
            saved["prompt"].tolist(),
            saved["by_transformers"],
            saved.get("by_llama_cpp"),
            int(saved["layers"]),
        )


@cache
def _folder():
    definition = b"".join(Path(__file__).with_name(name).read_bytes() for name in _DEFINED_BY)
    folder = llama_cpp.CACHE / "golden" / hashlib.sha256(definition).hexdigest()[:16]
    if folder.exists():  # a copied cache may be read-only
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                make_golden_models(NAMES, Path(scratch)).rename(folder)
    return folder
