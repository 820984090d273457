"""A proxy in one network namespace, and the decode server and its receiver in another."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from cli.test_serve import started
from server.scripted import wait_until
from support import llama_cpp
from support.handoff import TOKEN, Server, connected
from support.logits import error, tolerance

NEAR, FAR = "192.0.2.1", "192.0.2.2"
UNSHARE = ["unshare", "--map-root-user", "--net"]
CONTEXT = 256


@pytest.mark.thorough
def test_state_crosses_a_network(tiny, tmp_path):
    if subprocess.run([*UNSHARE, "ip", "link"], capture_output=True, check=False).returncode:
        pytest.skip("this machine makes no network namespaces")
    llama_cpp.tool("llama-server")
    paths = os.pathsep.join(map(str, [Path(__file__).parents[2], *sys.path]))
    command = [*UNSHARE, "env", f"PYTHONPATH={paths}", sys.executable, "-m", "server.proxy.test_two_machines"]
    llama_cpp.run(*command, tiny.gguf("qwen3moe"), tmp_path, *tiny.prompt("qwen3moe"))
    assert not list(tmp_path.iterdir())


def in_the_near_namespace(stack, model, folder, *ids):
    def start(*words):
        process = stack.enter_context(
            subprocess.Popen(
                list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
        )
        stack.callback(process.kill)
        return process

    holder = start("unshare", "--net", "sh", "-c", "echo; exec sleep 600")
    holder.stdout.readline()
    far = ["nsenter", "--net", "--target", holder.pid]
    llama_cpp.run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", holder.pid)
    for there, link, address in (([], "near", NEAR), (far, "far", FAR)):
        llama_cpp.run(*there, "ip", "address", "add", f"{address}/24", "dev", link)
        for name in (link, "lo"):
            llama_cpp.run(*there, "ip", "link", "set", name, "up")

    flags = ["-m", model, "-c", CONTEXT, "-np", 1, "-t", 1, "-fa", "off", "--api-key", "key"]
    llama = start(*far, "llama-server", *flags, "--host", FAR, "--port", 8080, "--slot-save-path", folder)
    receiver = start(
        *far, sys.executable, "-m", "headrace", "receive", folder, "--token", TOKEN, "--host", FAR
    )
    for process in (llama, receiver):
        next(line for line in process.stdout if "listening on" in line.lower())
    remote = stack.enter_context(connected(f"http://{FAR}:8080"))
    remote.client.headers["Authorization"] = "Bearer key"
    flags = ["--decode-on", remote.url, "--decode-key", "key", "--handoff-min-tokens", 9, "-c", CONTEXT]
    _, client = stack.enter_context(
        started(model, *flags, "--slot-dir", f"http://{FAR}:8081", "--slot-token", TOKEN, patience=300)
    )

    proxy, prompt = Server(client), list(map(int, ids))
    reused, handed = proxy.scores(prompt)
    assert reused == len(prompt) - 1
    assert error(handed, remote.scores(prompt, cache_prompt=False)[1]) < 2**0.5 * tolerance("cpu")
    wait_until(lambda: not list(Path(folder).iterdir()))
    receiver.kill()
    receiver.wait()
    assert proxy.scores(prompt[::-1])[0] == 0


if __name__ == "__main__":
    with ExitStack() as stack:
        in_the_near_namespace(stack, *sys.argv[1:])
