"""A stand-in's draft head, in a file of its own, as llama.cpp's converter writes one."""

from dataclasses import replace

from headrace.bench.standin_families import Keys, Shape
from headrace.bench.standin_parts import Tensor, matrix, norms
from headrace.errors import HeadraceError

HEADED = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2")
LIKE = 3  # a layer that has attention, and experts if any layer does


def head_of(shape: Shape) -> tuple[Keys, list[Tensor]]:
    if shape.architecture not in HEADED:
        raise HeadraceError(f"a stand-in of {shape.architecture} has no draft head")
    keys = shape.keys() | {"block_count": shape.layers + 1, "nextn_predict_layers": 1}
    keys.pop("attention.recurrent_layers", None)  # the interval says the same
    block = [
        *shape.layer(LIKE),
        matrix("nextn.eh_proj", shape.width, 2 * shape.width, type=shape.trunk),
        *norms(shape.width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"),
    ]
    return keys, [*shape.ends(), *(replace(each, name=f"blk.{shape.layers}.{each.name}") for each in block)]
