"""The `Kernels` interface on a GPU."""

from headrace.kernels.gpu import dequant, elementwise, gemm, gemv, hyper_connections, int8, norm, topk
from headrace.kernels.gpu.attention import flash, head_indexer, indexer, kv_store, sparse
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.moe import cpu_experts, fetching, grouped_gemm, routing
from headrace.kernels.gpu.ssm import conv, delta, mamba2
from headrace.kernels.reference import Kernels


class TritonKernels(GpuContext, Kernels):
    """Maps every kernel to its launcher. mypy checks the signatures, and a test that none is inherited.

    A launcher that is not static takes this object as its `GpuContext`.
    """

    # The only fallbacks to PyTorch: rare elementwise work, which it does in place at memory speed.
    copy = Kernels.copy
    scale = Kernels.scale
    soft_cap = Kernels.soft_cap
    # And those that only vision encoders need. PyTorch's attention is FlashAttention-2.
    clamp = Kernels.clamp
    gelu = Kernels.gelu
    attend_bidirectional = Kernels.attend_bidirectional

    add = staticmethod(elementwise.add)
    fill = staticmethod(elementwise.fill)
    multiply = staticmethod(elementwise.multiply)
    sigmoid_gate = staticmethod(elementwise.sigmoid_gate)
    softplus_gate = staticmethod(elementwise.softplus_gate)
    activate = staticmethod(elementwise.activate)
    scale_by_position = staticmethod(elementwise.scale_by_position)
    rope = staticmethod(elementwise.rope)
    rms_norm = staticmethod(norm.rms_norm)
    layer_norm = staticmethod(norm.layer_norm)
    block_max = staticmethod(topk.block_max)
    topk = staticmethod(topk.topk)

    hc_read = staticmethod(hyper_connections.hc_read)
    hc_write = staticmethod(hyper_connections.hc_write)
    hc_weights = staticmethod(hyper_connections.hc_weights)
    hc_mix = staticmethod(hyper_connections.hc_mix)
    depth_attention = staticmethod(hyper_connections.depth_attention)
    similarity_gate = staticmethod(hyper_connections.similarity_gate)

    linear = gemm.linear
    fused_gemv = gemv.fused_gemv
    dequantize = dequant.dequantize
    dequantize_experts = dequant.dequantize_experts
    quantize_activations = staticmethod(int8.quantize_activations)

    attend = flash.attend
    attend_sliding_window = flash.attend_sliding_window
    attend_sparse = sparse.attend_sparse
    attend_compressed = sparse.attend_compressed
    select_blocks = indexer.select_blocks
    select_by_head = head_indexer.select_by_head
    pool_keys = staticmethod(indexer.pool_keys)
    store_kv = staticmethod(kv_store.store_kv)
    gather_kv = staticmethod(kv_store.gather_kv)
    store_sliding_window = staticmethod(kv_store.store_sliding_window)
    previous_rows = staticmethod(kv_store.previous_rows)
    compress = staticmethod(kv_store.compress)

    causal_conv = staticmethod(conv.causal_conv)
    delta_rule = delta.delta_rule
    channel_delta_rule = delta.channel_delta_rule
    scan = staticmethod(mamba2.scan)

    route = staticmethod(routing.route)
    route_by_id = staticmethod(routing.route_by_id)
    mask_padding = staticmethod(routing.mask_padding)
    sort = staticmethod(routing.sort)
    expert_up = grouped_gemm.expert_up
    expert_down = grouped_gemm.expert_down
    combine = routing.combine

    update_cache = staticmethod(fetching.update_cache)
    request_staging = staticmethod(fetching.request_staging)
    fetch = staticmethod(fetching.fetch)
    assign_cpu_experts = staticmethod(cpu_experts.assign_cpu_experts)
    submit_cpu_request = staticmethod(cpu_experts.submit_cpu_request)
    wait_cpu_reply = staticmethod(cpu_experts.wait_cpu_reply)
    add_cpu_outputs = staticmethod(cpu_experts.add_cpu_outputs)
