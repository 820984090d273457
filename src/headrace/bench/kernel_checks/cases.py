"""What `check` runs. Sizes are ragged on purpose, and between them reach every tile shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from headrace.bench.kernel_checks import (
    attention,
    compression,
    integers,
    moe,
    offload,
    sparse_attention,
    ssm,
    streams,
)
from headrace.bench.kernel_checks import elementwise as rows
from headrace.bench.kernel_checks import gemm as products
from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.formats.types import Type
from headrace.kernels.operands import Activation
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


_RAGGED = (Type.MXFP4, 2), (Type.MXFP4, 70), (Type.F32, 1)


def _each_kernel(type: Type) -> list[Case]:
    return [
        _case(products.expand, type=type),
        *([_case(integers.expand_to_integers, type=type)] if type in QUANT_FORMATS else []),
        *(_case(products.linear, type=type, tokens=tokens) for tokens in (3, 11, 70)),
        *(_case(moe.experts, type=type, tokens=tokens) for tokens in (2, 20)),
    ]


BY_TYPE = [case for type in sorted(WEIGHT_TYPES) for case in _each_kernel(type)]
CASES = [
    *(_case(rows.rms_norm, rows=count, width=width) for count, width in ((3, 2880), (50, 96), (2, 20480))),
    *(_case(rows.gated_norm, gate=gate) for gate in ("before", "after")),
    *(_case(rows.add_gated, whole_rows=whole) for whole in (False, True)),
    _case(rows.fill),
    _case(rows.layer_norm),
    _case(rows.peaks),
    *(_case(rows.leaders, width=width) for width in (300, 20001)),
    *(_case(rows.activate, activation=activation) for activation in get_args(Activation)),
    *(_case(rows.rope, size=128, pairs=n, adjacent=adjacent) for n in (64, 24) for adjacent in (False, True)),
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
        _case(attention.attend, size=size, group=4, tokens=n, quantized=True)
        for size, n in ((128, 40), (256, 1), (256, 40))
    ),
    *(_case(attention.attend_after_prefix, size=size, tokens=2100, past=12300) for size in (64, 128, 256)),
    _case(attention.attend_ring, size=64, tokens=170, chunked=False),
    _case(attention.attend_ring, size=128, tokens=170, chunked=True),
    *(_case(attention.attend_ring, size=256, tokens=tokens, chunked=False) for tokens in (1, 70)),
    _case(attention.attend, size=576, group=5, tokens=20, latent=512, quantized=True),
    *(_case(attention.store, quantized=quantized) for quantized in (False, True)),
    _case(attention.remember),
    *map(_case, (streams.read_streams, streams.write_streams, streams.gate_by_match)),
    *(
        _case(streams.weigh_streams, streams=count, width=width)
        for count, width in ((3, 15), (4, 24), (4, 4))
    ),
    *(_case(streams.mix_streams, dealt=dealt) for dealt in (False, True)),
    *(_case(sparse_attention.pool, gated=gated) for gated in (False, True)),
    _case(sparse_attention.choose, heads=64, block=2, tokens=9, past=270, whole=False, shortlisted=True),
    *(
        _case(compression.compress, block=block, reach=reach, size=size)
        for block, reach, size in ((4, 8, 96), (128, 128, 512), (2, 0, 128))
    ),
    _case(compression.attend_compressed, size=512, heads=40, tokens=7, block=4, listed=True),
    _case(compression.attend_compressed, size=512, heads=20, tokens=1, block=128),
    _case(compression.attend_compressed, size=96, heads=6, tokens=7, block=0),
    _case(sparse_attention.choose, heads=4, block=4, tokens=35, past=270),
    _case(sparse_attention.choose, heads=3, block=1, tokens=2, past=9000),
    *(_case(sparse_attention.attend_chosen, size=256, group=12, tokens=tokens) for tokens in (1, 7)),
    _case(sparse_attention.attend_chosen, size=96, group=20, tokens=2, quantized=True),
    _case(attention.gather),
    _case(sparse_attention.attend_chosen, size=576, group=40, tokens=7, latent=512),
    _case(sparse_attention.attend_chosen, size=576, group=5, tokens=1, latent=512, quantized=True),
    *(_case(ssm.convolve, tokens=tokens) for tokens in (2, 70)),
    _case(ssm.convolve_steps),
    _case(ssm.delta_rule, tokens=3, grouped=True),
    _case(ssm.delta_rule, tokens=150, grouped=False),
    *(_case(ssm.channel_delta_rule, tokens=tokens) for tokens in (3, 100)),
    *(_case(ssm.scan, tokens=tokens, size=80) for tokens in (1, 150)),
    *(_case(moe.route, count=count, top_k=top_k) for count, top_k in ((8, 2), (512, 10))),
    _case(moe.route, count=40, top_k=6, normalized=False),
    _case(moe.route, count=384, top_k=6, biased=True, scoring="root_softplus"),
    _case(moe.route_by_id),
    _case(
        moe.route,
        count=120,
        top_k=8,
        biased=True,
        scoring="sigmoid",
        scale=2.5,
        groups=6,
        kept_groups=2,
    ),
    *(_case(moe.sort, tokens=tokens, count=12, top_k=3) for tokens in (1, 7, 100, 3000)),
    *(_case(offload.fetch, tokens=tokens, staged=staged) for tokens in (1, 40) for staged in (False, True)),
    *(_case(offload.delegate, tokens=tokens) for tokens in (1, 12)),
    _case(products.expand_experts, type=Type.Q6_K),
    _case(products.linear, type=Type.F16, tokens=150, rows=112),
    *(_case(products.linear, type=Type.F16, tokens=1030, rows=rows, width=128) for rows in (1552, 2576)),
    _case(products.linear, type=Type.Q8_0, tokens=1, width=96),
    *(_case(products.fused_gemv, tokens=tokens) for tokens in (1, 11)),
    *(_case(products.linear, type=type, tokens=n, width=2880, rows=48) for type, n in _RAGGED),
    _case(products.linear, type=Type.F16, tokens=150, width=48),
    *(_case(products.linear_by_head, type=type, tokens=n) for type, n in ((Type.Q8_0, 3), (Type.F16, 150))),
    *(_case(moe.mixed_experts, activation=a, tokens=360) for a in ("clamped_swiglu", "squared_relu")),
    *(_case(moe.mixed_experts, activation=a, tokens=1) for a in ("geglu", "squared_relu")),
    *(_case(moe.mixed_experts, activation="swiglu", tokens=tokens) for tokens in (5, 40, 100)),
    *(_case(moe.long_sums, tiles=tiles) for tiles in (2, 9)),
    *(
        _case(problem, width=width)
        for problem in (integers.round_rows, integers.integer_linear)
        for width in (512, 160)
    ),
    *(_case(integers.integer_experts, gated=gated) for gated in (False, True)),
    _case(products.linear, type=Type.F32, tokens=40),
    *(_case(products.linear, type=Type.Q5_K, tokens=tokens, width=1024) for tokens in (12, 20)),
    *BY_TYPE,
]
