import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
from support.hub import REPOSITORY, cancel_at, limit_disk, no_work, standing_in

from headrace.errors import HeadraceError
from headrace.formats import hub_download
from headrace.formats.hub import latest_revision
from headrace.formats.hub_download import Download
from headrace.progress import silent

NAME = "Q8_0/m.gguf"
BODY = random.Random(0).randbytes(300_000)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_download, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr("headrace.platforms.locks.LOCK_POLL_SECONDS", 0.01)
    with standing_in(tmp_path, monkeypatch) as hub:
        hub.files = {NAME: BODY, "config.json": b"{}", "empty.txt": b""}
        yield hub


def download(name=NAME):
    return Download(latest_revision(REPOSITORY), [name])


def fetched(progress=silent, name=NAME):
    return (download(name).run(progress) / name).read_bytes()


def cut(size):
    return lambda body: body[:size]


def interrupt(hub):
    """Leaves 100,000 bytes."""
    hub.faults = [cut(100_000), cut(0), cut(0)]
    with pytest.raises(HeadraceError, match="run the command again to resume"):
        fetched()
    assert not download().cache.files()


def test_the_hubs_client_finds_what_was_downloaded(hub, tmp_path):
    snapshot = Download(latest_revision(REPOSITORY), list(hub.files)).run(silent)
    for name, body in hub.files.items():
        assert huggingface_hub.hf_hub_download(REPOSITORY, name, local_files_only=True) == str(
            snapshot / name
        )
        assert (snapshot / name).read_bytes() == body
    scan = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    assert (scan.warnings, scan.size_on_disk) == ([], len(BODY) + 2)


def test_a_later_run_resumes_even_after_a_push(hub):
    interrupt(hub)
    hub.push({"config.json": b"[]"})
    assert (fetched(), hub.sent) == (BODY, len(BODY))
    assert not download().cache.partial_files()


def test_ctrl_c_keeps_what_has_arrived(hub):
    with pytest.raises(KeyboardInterrupt):
        fetched(cancel_at("Downloading", 0.5))
    hub.sent = 0
    assert fetched() == BODY
    assert hub.sent < len(BODY) / 2


def test_it_retries_for_as_long_as_bytes_arrive(hub, monkeypatch):
    monkeypatch.setattr(hub_download, "RANGE_BYTES", 70_000)
    hub.faults = [cut(1000), lambda _: 503, cut(1000), lambda _: 429, cut(1000), cut(1000)]
    assert (fetched(), hub.sent) == (BODY, len(BODY))


def test_a_hub_without_ranges_sends_it_all_again(hub):
    interrupt(hub)
    hub.serves_ranges = False
    assert fetched() == BODY


def test_the_start_of_a_file_that_has_changed_is_dropped(hub):
    interrupt(hub)
    hub.push({NAME: BODY[::-1]})
    assert fetched() == BODY[::-1]
    assert not download().cache.partial_files()


@pytest.mark.parametrize("name", [NAME, "config.json"])
def test_damage_on_the_way_is_caught(hub, name):
    hub.faults = [lambda body: body[::-1]]
    with pytest.raises(HeadraceError, match="does not match the hub's checksum"):
        fetched(name=name)
    assert not download().cache.files()
    assert fetched(name=name) == hub.files[name]


def test_damage_to_a_partial_file_is_caught(hub):
    interrupt(hub)
    (partial,) = download().cache.partial_files()
    partial.write_bytes(bytes(100_000))
    with pytest.raises(HeadraceError, match="checksum"):
        fetched()
    assert fetched() == BODY


def test_a_file_that_was_cut_short_is_fetched_again():
    (download().run(silent) / NAME).write_bytes(BODY[:9])
    assert fetched() == BODY


def test_only_the_missing_bytes_need_room(hub, monkeypatch):
    interrupt(hub)
    limit_disk(monkeypatch, 199_999)
    with pytest.raises(HeadraceError, match=r"needs 195\.32KiB more"):
        download().check_space({})
    limit_disk(monkeypatch, 200_000)
    download().check_space({})


def test_a_second_download_waits_for_the_first(hub):
    waiting, second = threading.Event(), []

    def start_second(*_):
        if not second:
            second.append(pool.submit(fetched, lambda *_: waiting.set()))
            assert waiting.wait(60)

    with ThreadPoolExecutor() as pool:
        assert fetched(start_second) == second[0].result() == BODY
    assert hub.sent == len(BODY)


def test_a_drive_without_links_holds_the_file_once(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert fetched() == fetched(no_work) == BODY
    assert not list(download().cache.blobs.iterdir())


def test_a_missing_file_and_a_bad_listing_are_refused(hub):
    with pytest.raises(HeadraceError, match=r"lacks absent\.gguf"):
        download("absent.gguf")
    hub.serve(["../m.gguf"])
    with pytest.raises(HeadraceError, match="invalid commit or file name"):
        latest_revision(REPOSITORY)
