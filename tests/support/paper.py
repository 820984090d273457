"""Full-size synthetic models that are only a header, planned for GPUs that are only a datasheet."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from headrace.bench.plan_report import Hardware, build_scenario
from headrace.bench.synthetic.presets import SHAPES
from headrace.bench.synthetic.writer import _mtp_head
from headrace.config import ModelConfig, OffloadConfig, SpeculativeConfig
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_header import Header, TensorEntry
from headrace.formats.metadata import Metadata
from headrace.sizes import GIB


def header_of(name, layers=None, vocabulary=None, *, head=False):
    """With `head`, the file has an MTP head too."""
    real, path = SHAPES[name], Path(f"{name}.gguf")
    shape = replace(real, layers=layers or real.layers, vocabulary_size=vocabulary or real.vocabulary_size)
    head_keys, head_tensors = _mtp_head(shape, 1) if head else ({}, [])
    keys = {
        f"{shape.architecture}.{key}": np.array(value) for key, value in (shape.keys() | head_keys).items()
    }
    keys = {key: value if value.ndim else value.item() for key, value in keys.items()}
    metadata = Metadata(path, {"general.architecture": shape.architecture, **keys})
    tensors = {t.name: TensorEntry(t.name, t.type, t.shape, 0) for t in (*head_tensors, *shape.tensors())}
    return GgufFile(path, {path: Header(metadata, list(tensors.values()), 0)})


@cache
def on_paper(name, gpu="h100", context=32768, *, head=False):
    hardware = Hardware("cpu", "auto", OffloadConfig(ram=512 * GIB), False, gpu, None, None)
    config = ModelConfig(context, speculation=SpeculativeConfig(mtp=head, max_drafts=7 * head))
    return build_scenario(header_of(name, head=head), config, hardware)
