"""Workers on loopback, in a thread or in a process of their own, and a conversation to compare splits by."""

import re
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch
from server.scripted import wait_until

from headrace.config import Address, EngineConfig, ModelConfig, OffloadConfig, SplitConfig
from headrace.distributed import cluster, stage
from headrace.distributed.link import Listener
from headrace.distributed.stage import LocalStage
from headrace.distributed.worker import Worker
from headrace.engine import loader
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import open_backend
from headrace.kv_cache.host_state import restore_sequence
from headrace.models.registry import build
from headrace.offload.budgets import budgets
from headrace.planner.datasheets import estimate_machine, parse_gpu
from headrace.planner.footprint import measure
from headrace.planner.machine import Machine
from headrace.planner.memory import SHORT_PASS, Budget
from headrace.planner.split_costs import Device
from headrace.planner.workspace import plan_workspace
from headrace.progress import silent
from support.fake_gpu import FakeGpu
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.placement import continue_from

PATIENCE = 60
ROOM = "64MiB"
wait_for = partial(wait_until, patience=PATIENCE)


def describe_untimed(name, backend, offload):
    """In place of a probe. The tests that use it name their split."""
    rates = estimate_machine(name, parse_gpu("rtx-3060")).with_rates(disk=1e9).rates
    return Device(
        name, Machine(name, None, False, rates), budgets(torch.device("cpu"), 1 << 26, None, 0), 1 << 30
    )


@contextmanager
def worker_thread(model, products="auto", **offload):
    """Yields its address. It ends when its server has said goodbye."""
    backend, listener = open_backend("cpu", products), Listener(Address("127.0.0.1", 0))
    with closing(LocalStage("cpu", model, backend, OffloadConfig(**offload))) as own:
        worker = Worker(own, describe_untimed("cpu", backend, None))
        thread = threading.Thread(target=worker.serve, args=[listener], kwargs={"once": True}, daemon=True)
        thread.start()
        yield str(listener.address)
        thread.join(PATIENCE)
        assert not thread.is_alive()


@contextmanager
def worker_process(model, folder, port=0):
    """`headrace worker`, with its `address`."""
    command = [
        sys.executable,
        "-m",
        "headrace",
        "worker",
        model,
        "--device",
        "cpu",
        "-t",
        "1",
        "--port",
        str(port),
    ]
    with (folder / "worker.log").open("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            text = wait_for(
                lambda: process.poll() or re.search(r"server on (\S+)", (folder / "worker.log").read_text())
            )
            assert process.poll() is None, (folder / "worker.log").read_text()
            process.address = text[1]
            yield process
        finally:
            process.kill()


@contextmanager
def load_on_fake_gpus(model, monkeypatch, share, split=None):
    """Yields the engine and the `FakeGpu`. Each arena is the least, plus a `share` of the experts."""
    with monkeypatch.context() as patch:
        gpu, cpu, options = FakeGpu(patch), open_backend("cpu"), ModelConfig(256)
        with GgufFile(model) as file:
            footprint = measure(build(file, options), gpu.backend)
        least = footprint.weights + footprint.state(256) + plan_workspace(footprint, SHORT_PASS, 0).nbytes
        budget = Budget("the test's arena", least + 256 + int(share * footprint.expert_bytes))
        for module in (loader, cluster, stage):
            patch.setattr(module, "budgets", lambda *_: [budget])
        patch.setattr(cluster, "open_backend", lambda name, _: cpu if name == "cpu" else gpu.open())
        config = EngineConfig(model=options, offload=OffloadConfig(cpu_share=0), split=split or SplitConfig())
        with loader.load_file(model, gpu.backend, config, silent) as engine:
            yield engine, gpu


def deepened(model, out, times):
    """Its layers so many times over, each time with their rows moved along. Leading dense ones come once."""
    keys, values = keys_of(model), values_of(model)
    count = keys[f"{(prefix := keys['general.architecture'])}.block_count"]
    dense = keys.get(f"{prefix}.leading_dense_block_count", 0)
    sources = [*range(count), *[*range(dense, count)] * (times - 1)]
    tensors = [
        planned(name.replace(f"blk.{source}.", f"blk.{layer}."), np.roll(array, layer // count, 0))
        for layer, source in enumerate(sources)
        for name, array in values.items()
        if name.startswith(f"blk.{source}.")
    ]
    lists = (key for key, own in keys.items() if isinstance(own, list) and len(own) == count)
    changes = {key: [keys[key][source] for source in sources] for key in lists if "sections" not in key}
    return rewrite(model, out, changes | {f"{prefix}.block_count": len(sources)}, tensors)


def conversation(engine, prompt):
    """The logits of a prompt and of steps, of a copy made on the device, and of one that has been to RAM."""
    with engine.session() as session:
        rows = [session.prefill(prompt[:-9]), *(session.prefill([token]) for token in prompt[-9:-6])]
        saved = session.host_state()
        continue_from(session, restore_sequence(engine.kv_cache, session._sequence))
        rows.append(session.prefill(prompt[-6:]))
        continue_from(session, restore_sequence(engine.kv_cache, saved))
        return torch.stack([*rows, session.prefill(prompt[-6:-1])])
