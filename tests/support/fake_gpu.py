"""CUDA's streams, events, graphs and driver over CPU memory, so that CI runs the GPU's control flow.

It does everything as late as CUDA allows: a stream's work waits in a queue until something waits for it. So
a missing event or fence gives wrong bytes every time. The kernels are the PyTorch reference.
"""

import ctypes
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.kernels.backend import Backend
from headrace.kernels.gpu import launcher
from headrace.kernels.operands import CompressedKV, KVTensor
from headrace.kernels.reference import Kernels
from headrace.offload import copier, pinning, transfer
from headrace.offload.pinning import Pinner
from headrace.platforms.cuda import PinError
from headrace.platforms.files import BLOCK


class _Device(str):
    """PyTorch takes it for the CPU, and Headrace for a GPU."""

    type = "cuda"


DEVICE = _Device("cpu")


class FakeGpu:
    """The `compute` stream works at once unless it is `stalled`, since PyTorch's own operators do."""

    def __init__(self, monkeypatch):
        self.lock, self.streams = threading.RLock(), []
        self.compute = Stream(self)
        self.compute.stalled = False
        self.driver = Driver(self)
        self.backend, self._thread = self.open(DEVICE), threading.local()
        self.graphs = []  # all that have been captured
        self.capturing = None  # the graph
        self.compiled, self.compiled_late = set(), set()  # kernels' names: by `compile_only`, or at a launch
        self.launches = 0  # of kernels, outside graphs
        self._compiling, self._current = False, self.compute

        cuda = {
            "Stream": lambda device=None, priority=0: Stream(self),
            "Event": Event,
            "stream": self._on_stream,
            "current_stream": lambda device=None: self._current,
            "synchronize": self.synchronize,
            "set_device": partial(setattr, self._thread, "device"),
            "current_device": lambda: getattr(self._thread, "device", None),
            "graph_pool_handle": object,
            "get_device_properties": lambda device: SimpleNamespace(multi_processor_count=4, major=8),
        }
        for name, fake in cuda.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        for name in ("empty", "zeros"):
            monkeypatch.setattr(torch, name, partial(_without_pinning, getattr(torch, name)))
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr("headrace.runner.graphs.CUDAGraph", partial(Graph, self))
        monkeypatch.setattr(launcher, "compile_only", self._compile_only)
        monkeypatch.setattr(transfer, "Pinner", lambda device, limit: Pinner(DEVICE, limit))
        for module in (copier, pinning, transfer):
            monkeypatch.setattr(module, "Driver", lambda: self.driver)
        monkeypatch.setattr(transfer.CudaTransferQueue, "BUFFER_BYTES", 8 * BLOCK)
        monkeypatch.setattr(copier, "BUFFER_BYTES", 3 * BLOCK)

    def open(self, device=None):
        """Another GPU, which shares the streams. Its kernels fail unless it is the current one."""
        device = device or _Device("cpu")
        return Backend(device, _Kernels(self, device), torch.float32, torch.float32, tensor_cores=True)

    @property
    def replays(self):
        return sum(graph.replays for graph in self.graphs)

    @property
    def idle(self):
        return not any(stream.pending for stream in self.streams)

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.synchronize()

    def launch(self, name, kernel, *arguments, **keywords):
        def call():
            kernel(*map(_followed, arguments), **keywords)

        if self._compiling:
            self.compiled.add(name)
        elif self.capturing:
            assert name in self.compiled | self.compiled_late, f"{name} would compile inside a capture"
            self.capturing.add(call)
        else:
            self.compiled_late |= {name} - self.compiled
            self.launches += 1
            call()

    @contextmanager
    def _compile_only(self, progress):
        self._compiling = True
        yield
        self._compiling = False

    @contextmanager
    def _on_stream(self, stream):
        before, self._current = self._current, stream
        yield
        self._current = before


class Stream:
    device = DEVICE

    def __init__(self, gpu):
        self.gpu, self.pending, self.stalled = gpu, deque(), True
        gpu.streams.append(self)

    def enqueue(self, work):
        with self.gpu.lock:
            self.pending.append(work)
            if not self.stalled:
                self.synchronize()

    def run_until(self, done):
        with self.gpu.lock:
            while not done():
                self.pending.popleft()()

    def synchronize(self):
        assert not self.gpu.capturing, "the host waited inside a capture"
        self.run_until(self.query)

    def query(self):
        return not self.pending

    def wait_event(self, event):
        self.enqueue(event.synchronize)

    def wait_stream(self, stream):
        if graph := self.gpu.capturing:
            graph.calls += graph.forked.pop(stream, [])
            return
        (event := Event()).record(stream)
        self.wait_event(event)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.synchronize = lambda: None

    def record(self, stream=None):
        stream, reached = stream or torch.cuda.current_stream(), threading.Event()
        stream.enqueue(reached.set)
        self.synchronize = partial(stream.run_until, reached.is_set)


class Graph(TorchDispatchMode):
    """Records kernels and PyTorch's operators with their operands, and computes nothing until `replay`."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.calls, self.replays = gpu, [], 0
        self.forked = {}  # the calls of other streams, which wait until they are joined

    def add(self, call):
        stream = torch.cuda.current_stream()
        (self.calls if stream is self._stream else self.forked.setdefault(stream, [])).append(call)

    def capture_begin(self, pool, mode):
        assert not self.gpu.capturing and torch.cuda.current_stream() is not self.gpu.compute
        self._stream, self.gpu.capturing = torch.cuda.current_stream(), self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.gpu.capturing = None
        self.gpu.graphs.append(self)
        assert not self.forked, "a stream was not joined"

    def replay(self):
        torch.cuda.current_stream().enqueue(self._run)

    def _run(self):
        self.replays += 1
        for call in self.calls:
            call()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        call = partial(operator, *arguments, **(keywords or {}))
        if operator.is_view or operator in (
            torch.ops.aten.empty.memory_format,
            torch.ops.aten.new_empty.default,
        ):
            return call()
        if operator._schema.is_mutable:
            self.add(call)
            return (keywords or {}).get("out", arguments[0])
        results = call()
        assert isinstance(results, torch.Tensor | tuple), f"{operator} reads the device inside a capture"
        for result in _as_tuple(results):
            result.zero_()
        self.add(lambda: torch._foreach_copy_(_as_tuple(results), _as_tuple(call())))
        return results


class Driver:
    """Stands in for `platforms.cuda.Driver`. It pins what it `allows`."""

    def __init__(self, gpu):
        self._gpu, self.allows = gpu, lambda memory: True
        self.pinned = {}  # sizes by address
        self.slept = 0.0  # seconds

    def register(self, memory):
        if not self.allows(memory):
            raise PinError("the driver answers CUDA_ERROR_OUT_OF_MEMORY")
        self.pinned[memory.ctypes.data] = memory.nbytes
        return memory.ctypes.data

    def unregister(self, memory):
        unfinished = [work for stream in self._gpu.streams for work in stream.pending]
        sources = [work.args[1] for work in unfinished if getattr(work, "func", None) is ctypes.memmove]
        assert not any(self._region(source) == memory.ctypes.data for source in sources), "it is being copied"
        del self.pinned[memory.ctypes.data]

    def upload(self, source, target, nbytes, stream):
        """Pinned memory is read when the copy runs, and any other now."""
        data = source if self._region(source) else ctypes.string_at(source, nbytes)
        stream.enqueue(partial(ctypes.memmove, target, data, nbytes))

    def download(self, source, target, nbytes, stream):
        stream.enqueue(partial(ctypes.memmove, target, source, nbytes))

    move = download

    def sleep(self, seconds, stream):
        stream.enqueue(lambda: setattr(self, "slept", self.slept + seconds))

    def _region(self, address):
        regions = list(self.pinned.items()) if isinstance(address, int) else ()
        return next((start for start, size in regions if start <= address < start + size), None)


class _Kernels:
    def __init__(self, gpu, device):
        self._gpu, self._device, self._reference = gpu, device, Kernels()

    def __getattr__(self, name):
        return partial(self._launch, name, getattr(self._reference, name))

    def _launch(self, name, *arguments, **keywords):
        current = torch.cuda.current_device()
        assert (current or DEVICE) is self._device, f"{name} was launched on another GPU"
        self._gpu.launch(name, *arguments, **keywords)


def _followed(operand):
    """A KV array where its anchor says that it is now, which is where a Triton kernel looks."""
    if isinstance(operand, KVTensor):
        return KVTensor(_moved(operand.values, operand.anchor), _moved(operand.scales, operand.scales_anchor))
    if isinstance(operand, CompressedKV):
        return operand._replace(values=_moved(operand.values, operand.anchor))
    return operand


def _moved(view, anchor):
    """It may have grown too, so it gets more rows than any test has. Only those in use are touched."""
    if not anchor:
        return view
    rows, address = 1 << 16, view.data_ptr() + int(anchor[0][0]) - anchor[1].data_ptr()
    memory = (ctypes.c_byte * ((rows * view.stride(0) + view[0].numel()) * view.itemsize)).from_address(
        address
    )
    return torch.frombuffer(memory, dtype=view.dtype).as_strided((rows, *view.shape[1:]), view.stride())


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _without_pinning(allocate, *shape, pin_memory=False, **options):
    return allocate(*shape, **options)
