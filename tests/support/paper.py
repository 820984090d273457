"""Full-size synthetic models that are only a header, planned for GPUs that are only a datasheet."""

from functools import cache
from pathlib import Path

import numpy as np

from headrace.bench.plan_report import Hardware, build_scenario
from headrace.bench.synthetic.presets import SHAPES
from headrace.config import ModelConfig, OffloadConfig
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_header import Header, TensorEntry
from headrace.formats.metadata import Metadata
from headrace.sizes import GIB


def header_of(name):
    shape, path = SHAPES[name], Path(f"{name}.gguf")
    keys = {f"{shape.architecture}.{key}": value for key, value in shape.keys().items()}
    keys = {key: np.array(value) if isinstance(value, list) else value for key, value in keys.items()}
    metadata = Metadata(path, {"general.architecture": shape.architecture, **keys})
    tensors = [TensorEntry(tensor.name, tensor.type, tensor.shape, 0) for tensor in shape.tensors()]
    return GgufFile(path, {path: Header(metadata, tensors, 0)})


@cache
def on_paper(name, gpu="h100", context=32768):
    hardware = Hardware("cpu", "auto", OffloadConfig(ram=512 * GIB), False, gpu, None, None)
    return build_scenario(header_of(name), ModelConfig(context), hardware)
