"""The cases that `check` runs. Sizes are deliberately ragged, and together reach every tile shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from headrace.bench.kernel_checks import attention, elementwise, gemm, moe, offload, sparse, ssm
from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.formats.types import Type
from headrace.kernels.operands import LimitedActivation, PlainActivation
from headrace.kernels.quant import QUANT_FORMATS, WEIGHT_TYPES


@dataclass(frozen=True)
class Case:
    problem: Callable[..., Result]
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return " ".join(f"{key}={getattr(value, 'name', value)}" for key, value in self.settings.items())

    def run(self, rig: Rig) -> Result:
        return self.problem(rig, **self.settings)


def _case(problem: Callable[..., Result], **settings: Any) -> Case:
    return Case(problem, settings)


_LIMITED = LimitedActivation("limited_swiglu", 10.0, 8.0), LimitedActivation("capped_swiglu", 1.0, 2.0)
_ACTIVATIONS = *get_args(PlainActivation), *_LIMITED, LimitedActivation("situ", 4.0, 25.0)
_RAGGED = (Type.MXFP4, 2), (Type.MXFP4, 70), (Type.F32, 1)


def _each_kernel(type: Type) -> list[Case]:
    return [
        _case(gemm.dequantize, type=type),
        *([_case(gemm.dequantize_to_int8, type=type)] if type in QUANT_FORMATS else []),
        *(_case(gemm.linear, type=type, tokens=tokens) for tokens in (3, 11, 70)),
        *(_case(moe.experts, type=type, tokens=tokens) for tokens in (2, 20)),
    ]


BY_TYPE = [case for type in sorted(WEIGHT_TYPES) for case in _each_kernel(type)]
CASES = [
    *(
        _case(elementwise.rms_norm, rows=count, width=width)
        for count, width in ((3, 2880), (50, 96), (2, 20480))
    ),
    *(_case(elementwise.gated_norm, gate=gate) for gate in ("before", "after")),
    *(_case(elementwise.add_gated, whole_rows=whole) for whole in (False, True)),
    _case(elementwise.softplus_gate),
    _case(elementwise.fill),
    _case(elementwise.multiply),
    _case(elementwise.scale_by_position),
    _case(elementwise.layer_norm),
    _case(elementwise.block_max),
    *(_case(elementwise.topk, width=width) for width in (300, 20001)),
    *(_case(elementwise.activate, activation=activation) for activation in _ACTIVATIONS),
    *(
        _case(elementwise.rope, size=128, pairs=n, adjacent=adjacent)
        for n in (64, 24)
        for adjacent in (False, True)
    ),
    *(
        _case(attention.attend, size=size, group=group, tokens=tokens)
        for size, group in ((64, 3), (128, 8), (256, 2), (512, 1))
        for tokens in (5, 70)
    ),
    _case(attention.attend, size=64, group=8, tokens=1, sinks=True),
    _case(attention.attend, size=24, group=1, tokens=170),
    _case(attention.attend, size=80, group=2, tokens=70, window=37),
    *(_case(attention.attend, size=576, group=5, tokens=tokens, latent=512) for tokens in (1, 20)),
    *(
        _case(attention.attend, size=size, group=4, tokens=n, cache="q8_0")
        for size, n in ((128, 40), (256, 1), (256, 40))
    ),
    *(
        _case(attention.attend_after_prefix, size=size, tokens=2100, past=12300, sinks=size == 64)
        for size in (64, 128, 256)
    ),
    _case(attention.attend_after_prefix, size=64, tokens=150, past=1000, sinks=True),
    _case(attention.attend_sliding_window, size=64, tokens=170, chunked=False),
    _case(attention.attend_sliding_window, size=128, tokens=170, chunked=True),
    *(_case(attention.attend_sliding_window, size=256, tokens=tokens, chunked=False) for tokens in (1, 70)),
    *(
        _case(attention.attend_sliding_window, size=192, tokens=n, chunked=False, value_size=128)
        for n in (1, 70)
    ),
    _case(attention.attend, size=576, group=5, tokens=20, latent=512, cache="q8_0"),
    *(_case(attention.store_kv, cache=cache) for cache in ("f16", "q8_0", "q4_0")),
    _case(attention.attend, size=96, group=4, tokens=1, cache="q4_0"),
    _case(attention.attend, size=256, group=4, tokens=70, cache="q4_0"),
    _case(attention.attend, size=576, group=5, tokens=1, latent=512, cache="q4_0"),
    _case(sparse.attend_sparse, size=576, group=5, tokens=1, latent=512, cache="q4_0"),
    _case(attention.store_sliding_window),
    *map(_case, (elementwise.hc_read, elementwise.hc_write, elementwise.similarity_gate)),
    *(
        _case(elementwise.hc_weights, streams=count, width=width)
        for count, width in ((3, 15), (4, 24), (4, 4), (4, 8))
    ),
    *(_case(elementwise.depth_attention, count=count) for count in (1, 5)),
    *(_case(elementwise.hc_mix, mixed=mixed) for mixed in (False, True)),
    *(_case(sparse.pool_keys, gated=gated) for gated in (False, True)),
    _case(sparse.select_blocks, heads=64, block=2, tokens=9, past=270, whole=False, shortlisted=True),
    *(
        _case(sparse.compress, block=block, reach=reach, size=size)
        for block, reach, size in ((4, 8, 96), (128, 128, 512), (2, 0, 128))
    ),
    _case(sparse.attend_compressed, size=512, heads=40, tokens=7, block=4, listed=True),
    _case(sparse.attend_compressed, size=512, heads=20, tokens=1, block=128),
    _case(sparse.attend_compressed, size=96, heads=6, tokens=7, block=0),
    _case(sparse.select_blocks, heads=4, block=4, tokens=35, past=270),
    _case(sparse.select_blocks, heads=3, block=1, tokens=2, past=9000),
    *(_case(sparse.attend_sparse, size=256, group=12, tokens=tokens) for tokens in (1, 7)),
    _case(sparse.attend_sparse, size=96, group=20, tokens=2, cache="q8_0"),
    _case(sparse.attend_by_head, tokens=9, past=635, block=128, local=1),
    _case(sparse.attend_by_head, tokens=1, past=4300, block=16, local=2),
    _case(attention.attend_within_images),
    _case(attention.gather_kv),
    _case(attention.previous_rows),
    _case(sparse.attend_sparse, size=576, group=40, tokens=7, latent=512),
    _case(sparse.attend_sparse, size=96, group=3, tokens=1, sinks=True),
    _case(sparse.attend_sparse, size=576, group=5, tokens=1, latent=512, cache="q8_0"),
    *(_case(ssm.causal_conv, tokens=tokens) for tokens in (2, 70)),
    *(_case(ssm.causal_conv, tokens=tokens, silu=False) for tokens in (2, 70)),
    _case(ssm.causal_conv_decode),
    _case(ssm.delta_rule, tokens=3, grouped=True),
    _case(ssm.delta_rule, tokens=150, grouped=False),
    *(_case(ssm.channel_delta_rule, tokens=tokens) for tokens in (3, 100)),
    *(_case(ssm.channel_delta_rule, tokens=tokens, floor=None) for tokens in (3, 100)),
    *(_case(ssm.scan, tokens=tokens, size=80) for tokens in (1, 150)),
    *(_case(moe.route, count=count, top_k=top_k) for count, top_k in ((8, 2), (512, 10))),
    _case(moe.route, count=40, top_k=6, normalized=False),
    _case(moe.route, count=384, top_k=6, biased=True, scoring="root_softplus"),
    _case(moe.route_by_id),
    _case(moe.route, count=120, top_k=8, biased=True, scoring="sigmoid", scale=2.5, groups=6, kept_groups=2),
    *(_case(moe.sort, tokens=tokens, count=12, top_k=3) for tokens in (1, 7, 100, 3000)),
    *(_case(offload.fetch, tokens=tokens, staged=staged) for tokens in (1, 40) for staged in (False, True)),
    *(_case(offload.cpu_experts, tokens=tokens) for tokens in (1, 12)),
    _case(moe.dequantize_experts, type=Type.Q6_K),
    _case(gemm.linear, type=Type.F16, tokens=150, rows=112),
    *(_case(gemm.linear, type=Type.F16, tokens=1030, rows=rows, width=128) for rows in (1552, 2576)),
    _case(gemm.linear, type=Type.Q8_0, tokens=1, width=96),
    *(_case(gemm.fused_gemv, tokens=tokens) for tokens in (1, 11)),
    *(_case(gemm.linear, type=type, tokens=n, width=2880, rows=48) for type, n in _RAGGED),
    _case(gemm.linear, type=Type.F16, tokens=150, width=48),
    *(_case(gemm.linear_by_head, type=type, tokens=n) for type, n in ((Type.Q8_0, 3), (Type.F16, 150))),
    *(
        _case(moe.mixed_experts, activation=a, tokens=360)
        for a in ("clamped_swiglu", "squared_relu", _LIMITED[1])
    ),
    *(_case(moe.mixed_experts, activation=a, tokens=1) for a in ("geglu", "squared_relu")),
    *(_case(moe.mixed_experts, activation="swiglu", tokens=tokens) for tokens in (5, 40, 100)),
    *(_case(moe.long_reduction, tiles=tiles) for tiles in (2, 9)),
    *(
        _case(problem, width=width)
        for problem in (gemm.quantize_activations, gemm.int8_linear)
        for width in (512, 160)
    ),
    *(_case(moe.int8_experts, gated=gated) for gated in (False, True)),
    _case(gemm.linear, type=Type.F32, tokens=40),
    *(_case(gemm.linear, type=Type.Q5_K, tokens=tokens, width=1024) for tokens in (12, 20)),
    *BY_TYPE,
]
