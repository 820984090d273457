from contextlib import closing

import pytest
import torch
from support.fake_gpu import FakeGpu

from headrace.offload import copier
from headrace.offload.copier import CudaCopier


@pytest.mark.parametrize("later", [False, True], ids=["at once", "behind the computation"])
def test_copies_follow_the_computation_and_lose_no_byte(later, monkeypatch):
    gpu = None if torch.cuda.is_available() else FakeGpu(monkeypatch)
    device, size = gpu.backend.device if gpu else torch.device("cuda", 0), copier.BUFFER_BYTES
    shapes = [
        (5,),
        (size // 4 - 5,),
        (0, 7),
        (size + 3, 2),
        (1, 3, 3),
    ]  # some straddle two buffers
    right = dict(
        enumerate(torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in shapes)
    )
    arrays = {key: torch.zeros(array.shape, device=device) for key, array in right.items()}
    with closing(CudaCopier(device)) as own:
        own.copy(zip(right.values(), arrays.values(), strict=True))

        def compute():
            for array in arrays.values():
                array.neg_()

        if gpu:
            gpu.compute.stalled = True
        (gpu.compute.enqueue if gpu else lambda work: work())(compute)
        copies = own.download_later(arrays).result() if later else own.download(arrays)
    assert all(torch.equal(copies[key], -array) for key, array in right.items())
