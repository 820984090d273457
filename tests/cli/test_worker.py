"""The flags for several devices, and `torchrun`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from support.golden import golden
from support.paper import header_of
from support.workers import wait_for, worker_thread

import headrace
from headrace.cli.options import Loader
from headrace.config import Address
from headrace.sizes import GIB


def config(**flags):
    return Loader(model="a.gguf", **flags).config(None)


def test_each_device_has_its_own_budget_and_workers_come_first_in_a_split():
    own = config(device="cuda:1, cuda:0", vram="8GiB,12GiB", rpc="box,[::1]:7", tensor_split="1/2/3/4")
    assert (own.device_names, [each.vram for each in own.offloads]) == (
        ["cuda:1", "cuda:0"],
        [8 * GIB, 12 * GIB],
    )
    assert own.split.workers == (Address("box", 50052), Address("::1", 7))
    assert own.split.proportions == (3, 4, 1, 2)


def test_one_device_ignores_the_split_as_in_llama_cpp():
    alone = config().split
    assert config(split_mode="row", tensor_split="3,1").split == alone
    assert config(device="cuda:0,cuda:1", split_mode="none").split == alone


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "cuda:0,cuda:1", "vram": "1G,2G,3G"}, "has 3 values, and --device names 2"),
        ({"vram": "8,5GiB"}, "is not a size"),
        ({"device": "cuda,cuda:0"}, "named twice needs --vram"),
        ({"device": "auto,cpu"}, "auto only by itself"),
        ({"rpc": "box", "split_mode": "row"}, "'row' is not implemented"),
        ({"rpc": "box,box:50052"}, "each worker once"),
        *(
            ({"rpc": text}, "is not an address")
            for text in ("http://box", "box:0", "box:99999", "a,,b", "192.168..20")
        ),
        *(
            ({"rpc": "box", "tensor_split": text}, "must be 2")
            for text in ("1", "1,x", "0,0", "-1,2", "nan,1")
        ),
    ],
)
def test_bad_values_are_refused(flags, message):
    with pytest.raises(headrace.HeadraceError, match=message):
        config(**flags)


def test_plan_predicts_described_gpus(cli, monkeypatch):
    monkeypatch.setattr("headrace.models.resolver.resolve_header", header_of)

    def decode(count):
        flags = "--gpu", f"{count}x rtx-4060", "--link", "6GB/s", "--ram", "99G", "--cpu-share", 0, "-p", 512
        flags += "--vram", ",".join(["7GiB"] * count)
        splits = json.loads(cli("plan", "gpt-oss-120b", *flags, "--json").out)["splits"]
        return next(own["tokens_per_s"] for own in splits if own["chosen"])

    assert decode(2) < decode(4) < decode(8)
    assert (
        "2 links, for 3 devices" in cli("plan", "x", "--gpu", "3x3060", "--link", "pcie4,pcie3", status=1).err
    )


def test_plan_and_run_with_a_worker(cli):
    model, flags = golden("qwen35moe").path, ("--device", "cpu", "-c", 256)
    with worker_thread(model) as address:
        text = cli("plan", model, *flags, "--rpc", address, "-ts", "1,1").out
    assert re.search(rf"\* layers in ranges: 2 on cpu, 1 on {address}", text)
    assert f"exchanges 768B with {address}; round trips: 1" in text
    asking = "run", model, *flags, "-p", "Hi", "-n", 8, "--temp", 0
    with worker_thread(model) as address:
        split = cli(*asking, "--rpc", address, "-sm", "layer", "-ts", "1,1")
    assert split.out == cli(*asking).out and "Using layers in ranges" in split.err


@pytest.mark.thorough
def test_torchrun_makes_workers_of_the_other_ranks(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model, log = golden("qwen35moe").path, tmp_path / "log"
    command = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    flags = f"-m headrace serve {model} --device cpu -c 256 -t 1 --port 0 -sm layer -ts 1,1"
    with log.open("w") as out:
        process = subprocess.Popen([sys.executable, *command.split(), *flags.split()], stderr=out)
    try:
        wait_for(lambda: "Ready" in log.read_text() or process.poll())
        url = re.search(r"http://[\d.:]+", log.read_text())[0]
        body = {
            "prompt": [5, 6, 7],
            "n_predict": 4,
            "temperature": 0,
            "return_tokens": True,
            "ignore_eos": True,
        }
        tokens = httpx.post(f"{url}/completion", json=body, trust_env=False).json()["tokens"]
        assert "Computing all of 1 layers" in log.read_text()
    finally:
        os.kill(process.pid, signal.SIGTERM)
        process.wait(60)
    with headrace.load(model, device="cpu", context=256) as engine, engine.session() as session:
        session.prefill([5, 6, 7])
        assert list(session.generate(4, temperature=0, ignore_eos=True)) == tokens
