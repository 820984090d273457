"""`headrace receive` and its client."""

import hashlib
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from server.scripted import wait_until
from support.handoff import PATIENCE, TOKEN, receiver

from headrace.errors import HeadraceError
from headrace.handoff.client import authorization
from headrace.handoff.files import STALE_SECONDS, temporary_name
from headrace.handoff.slot_dir import CHECKSUM, ROUTE, RemoteSlotDir
from headrace.server import connections
from headrace.server import receiver as module

LIMIT = 3 << 20


@pytest.fixture
def served(tmp_path):
    (folder := tmp_path / "slots").mkdir()
    (folder / "old").write_bytes(b"qsgg kept")
    with receiver(folder, LIMIT) as url:
        yield SimpleNamespace(url=url, folder=folder)
    assert [(path.name, path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file()] == [
        ("old", b"qsgg kept")
    ]


def put(server, name, body=b"new", token=TOKEN, checksummed=b"new"):
    headers = {b"Authorization": authorization(token), CHECKSUM: hashlib.sha256(checksummed).hexdigest()}
    return httpx.put(server.url + ROUTE + name, content=body, headers=headers, trust_env=False, verify=False)


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), PATIENCE)


def begin_upload(url, name, body):
    """Returns a connection that has sent only the headers."""
    connection, checksum = connect(url), hashlib.sha256(body).hexdigest()
    head = f"PUT {ROUTE}{name} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    connection.sendall(f"{head}{CHECKSUM}: {checksum}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
    return connection


def test_a_file_makes_a_round_trip(served):
    folder, data = RemoteSlotDir(served.url, TOKEN), b"qsgg" + os.urandom(LIMIT - 4)
    folder.put("a.slot", [data[:5], memoryview(data)[5:]])
    assert (served.folder / "a.slot").read_bytes() == data
    assert folder.get("a.slot").tobytes() == data
    assert folder.get("a.slot", 9).tobytes() == data[:9]
    folder.delete("a.slot")
    with pytest.raises(HeadraceError, match=r"there is no a\.slot"):
        folder.get("a.slot")


def test_every_method_needs_the_token(served):
    with pytest.raises(HeadraceError, match="the token is missing or wrong"):
        RemoteSlotDir(served.url, "another")
    for method in ("GET", "PUT", "DELETE"):
        assert (
            httpx.request(method, served.url + ROUTE + "old", trust_env=False, verify=False).status_code
            == 401
        )


def test_a_foreign_host_is_refused_even_with_the_token(served):
    headers = {b"Authorization": authorization(TOKEN), "Host": "rebound.example"}
    reply = httpx.delete(served.url + ROUTE + "old", headers=headers, trust_env=False, verify=False)
    assert reply.status_code == 403


@pytest.mark.parametrize(
    "name", ["", "%2E%2E", "..%2Fout", "a/b", "a%5Cb", ".hidden", "a%00", "a%0A", "x" * 201]
)
def test_only_plain_names(served, name):
    assert "is not a plain file name" in put(served, name).text


def test_a_symlink_is_not_followed(served):
    (link := served.folder / "link").symlink_to("old")
    with pytest.raises(HeadraceError, match="is a link"):
        RemoteSlotDir(served.url, TOKEN).get("link")
    link.unlink()


def test_only_slot_files_are_written_read_or_deleted(served):
    (model := served.folder / "model.gguf").write_bytes(b"GGUF")
    folder = RemoteSlotDir(served.url, TOKEN)
    for act in (folder.get, folder.delete, lambda name: folder.put(name, [b"qsgg"])):
        with pytest.raises(HeadraceError, match=r"model\.gguf is not a slot file"):
            act(model.name)
    with pytest.raises(HeadraceError, match="is not a slot file"):
        folder.put("old", [b"GGUF"])
    assert model.read_bytes() == b"GGUF"
    model.unlink()


def test_idle_connections_do_not_keep_a_client_out(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(connections, "CROWDED_SECONDS", 0.2)
    with receiver(tmp_path) as url, ExitStack() as stack:
        idle = [stack.enter_context(connect(url)) for _ in "abc"]
        RemoteSlotDir(url, TOKEN).put("new", [b"qsgg"])
        assert idle[0].recv(1) == b""


@pytest.mark.parametrize(("folder_mode", "mode"), [(0o777, 0o600), (0o2770, 0o640)])
def test_a_file_is_private_unless_the_folder_is_shared_with_a_group(tmp_path, folder_mode, mode):
    tmp_path.chmod(folder_mode)
    with receiver(tmp_path) as url:
        RemoteSlotDir(url, TOKEN).put("new", [b"qsgg"])
    assert (tmp_path / "new").stat().st_mode & 0o777 == mode


def test_too_large_or_damaged_replaces_nothing(served):
    with pytest.raises(HeadraceError, match="--max-size is 3MiB"):
        RemoteSlotDir(served.url, TOKEN).put("old", [bytes(LIMIT + 1)])
    assert "does not match its checksum" in put(served, "old", b"mew").text


def test_an_upload_that_breaks_off_leaves_nothing(served, caplog):
    with begin_upload(served.url, "old", b"qsgg and more") as connection:
        connection.sendall(b"qsgg")
    wait_until(lambda: "the file ended early" in caplog.text)


def test_an_upload_times_out_only_when_idle_and_is_never_crowded_out(tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(connections, "CROWDED_SECONDS", 0.2)
    monkeypatch.setattr(module, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(module, "IDLE_SECONDS", 1)
    body = b"qsgg" + bytes(11)
    with (
        receiver(tmp_path) as url,
        begin_upload(url, "slow", body) as slow,
        begin_upload(url, "idle", body) as idle,
    ):
        for byte in body:
            slow.sendall(bytes([byte]))
            time.sleep(0.1)
        assert slow.recv(12) == b"HTTP/1.1 200"
        assert idle.recv(1) == b""
    assert [path.name for path in tmp_path.iterdir()] == ["slow"]


def test_a_connection_that_presents_no_token_is_closed(served, monkeypatch):
    monkeypatch.setattr(module, "TOKEN_SECONDS", 0.1)
    with connect(served.url) as connection:
        connection.sendall(b"GET /v1")
        assert connection.recv(1) == b""


def test_stopping_aborts_an_upload_and_leaves_nothing(tmp_path):
    with ExitStack() as stack, receiver(tmp_path) as url:
        stack.enter_context(begin_upload(url, "new", b"qsgg"))
        wait_until(lambda: list(tmp_path.iterdir()))
    assert not list(tmp_path.iterdir())


def test_the_command_needs_no_torch_and_sweeps_what_a_crash_left(tmp_path):
    stale, recent, foreign = (tmp_path / name for name in (temporary_name(), temporary_name(), "mine.slot"))
    for path in (stale, recent, foreign):
        path.touch()
    for path in (stale, foreign):
        os.utime(path, (0, path.stat().st_mtime - 2 * STALE_SECONDS))
    (tmp_path / "mine.slot.0123abcd.partial").write_bytes(b"qsgg and a prompt")
    program = "import sys; sys.modules['torch'] = sys.modules['triton'] = None; "
    program += "from headrace.__main__ import main; main()"
    command = [sys.executable, "-c", program, "receive", tmp_path, "--token", TOKEN, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            RemoteSlotDir(process.stderr.readline().split()[-1], TOKEN).put("new", [b"qsgg state"])
        finally:
            process.terminate()
    assert process.returncode == 0
    assert set(tmp_path.iterdir()) == {recent, foreign, tmp_path / "new"}
