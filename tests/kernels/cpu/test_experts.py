"""CPU experts, against float64 on the values that `gguf` dequantizes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.int8 import rounded

from headrace.bench.kernel_checks.compare import TOLERANCES
from headrace.bench.kernel_checks.rig import Rig
from headrace.formats.types import Type
from headrace.kernels import task_queue
from headrace.kernels.backend import open_backend
from headrace.kernels.cpu.experts import serve_request
from headrace.kernels.cpu.thread_pool import ThreadPool
from headrace.kernels.operands import NO_EXPERT, Layout
from headrace.kernels.quant.reference import dequantize
from headrace.kernels.reference.elementwise import apply_activation
from headrace.layers.linear import Linear
from headrace.layers.moe import Experts
from headrace.layers.weights import Vector, Weight
from headrace.offload.cpu_experts import CpuExperts
from headrace.offload.pinning import Pinner

COUNT, TOP_K, TOKENS = 5, 2, 19


def projections(rig, type, count, rows, width, affine):
    """Yield `count` projections that share one tensor, each with its float64 reference."""
    data = rig.matrix(Layout(type, COUNT * count * rows, width)).data.numpy()
    tensor = SimpleNamespace(type=type, shape=(COUNT, count * rows, width), bytes=data, nbytes=data.nbytes)
    values = (
        dequantize(data.reshape(COUNT * count * rows, -1), type)
        .reshape(COUNT, count, rows, width)
        .astype(float)
    )
    for number in range(count):
        scale, bias = rig.random.normal(size=COUNT), rig.random.normal(size=(COUNT, rows))
        vectors = [Vector(scale.size, scale.copy), Vector(bias.size, bias.ravel)] if affine else []

        def reference(expert, x, matrices=values[:, number], scale=scale, bias=bias):
            product = matrices[expert] @ x.numpy()
            return torch.tensor(product * scale[expert] + bias[expert] if affine else product)

        yield Linear(Weight(tensor, rows, number * rows), *vectors), reference


def serve(experts, x, routing, int8, threads):
    def addresses(tensor, count):
        return tensor.bytes.ctypes.data + tensor.nbytes // count * np.arange(count)

    cpu = torch.device("cpu")
    executor = CpuExperts({0: experts}, [0], TOKENS, torch.zeros(1, 2), Pinner(cpu), addresses, int8)
    queue, pool = executor.queue, ThreadPool(threads)
    queue.inputs[:], queue.experts[:], queue.outputs[:] = x.flatten(), routing.flatten(), torch.nan
    queue.header[task_queue.REQUEST_ID], queue.header[task_queue.TOKENS] = 1, TOKENS
    with pool.awake():
        assert serve_request().call(pool.address, executor.routine[1])
    assert queue.header[task_queue.REPLY_ID] == 1
    assert queue.header[task_queue.EXPERTS_COMPUTED] == len(set(routing.flatten().tolist()) - {NO_EXPERT})
    return queue.outputs.view(TOKENS, TOP_K, -1)


@pytest.mark.parametrize(
    ("activation", "types", "width", "hidden", "affine"),
    [
        ("swiglu", (Type.Q4_K, Type.Q6_K), 512, 256, False),
        ("clamped_swiglu", (Type.MXFP4, Type.MXFP4), 320, 1088, True),
        ("geglu", (Type.Q4_K, Type.Q5_1), 256, 96, True),
        ("squared_relu", (Type.Q8_0, Type.Q8_0), 96, 160, False),
        ("swiglu", (Type.IQ4_KS_R4, Type.IQ2_KL), 512, 256, False),
    ],
)
@pytest.mark.parametrize("int8", [False, True])
def test_experts_match_float64_with_any_threads(activation, types, width, hidden, affine, int8):
    rig, gated = Rig(open_backend("cpu")), activation != "squared_relu"
    linears, (*gate, up, down) = zip(
        *projections(rig, types[0], 1 + gated, hidden, width, affine),
        *projections(rig, types[1], 1, width, hidden, affine),
        strict=True,
    )
    experts = Experts(COUNT, TOP_K, activation, list(linears))
    x, routing = 3 * rig.normal(torch.float32, TOKENS, width), rig.routing(TOKENS, COUNT, TOP_K)
    x[1], x[2, 7], x[3, 5], routing[4::3, 0] = 0, 1000, torch.nan, NO_EXPERT
    ours = serve(experts, x, routing, int8, threads=1)
    for (token, choice), expert in np.ndenumerate(routing.numpy()):
        if expert == NO_EXPERT or token == 3:
            assert ours[token, choice].isnan().all()
        else:
            inputs = rounded(x[token]) if int8 else x[token]
            gates = gate[0](expert, inputs) if gated else None
            values = apply_activation(activation, gates, up(expert, inputs))
            expected = down(expert, rounded(values) if int8 else values)
            assert (ours[token, choice] - expected).norm() <= TOLERANCES[torch.float16] * expected.norm()
    assert torch.equal(serve(experts, x, routing, int8, threads=3).nan_to_num(), ours.nan_to_num())
