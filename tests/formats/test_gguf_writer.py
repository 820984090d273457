import os
import resource
import threading

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Value

from headrace.errors import HeadraceError
from headrace.formats.gguf_writer import PlannedTensor, write_gguf
from headrace.formats.types import Type

ROWS = np.linspace(-3, 3, 5 * 64, dtype=np.float32).reshape(5, 64)
TENSORS = [
    PlannedTensor("rows", (5, 64), Type.Q8_0, lambda: (gguf.quantize(row, Type.Q8_0) for row in ROWS)),
    PlannedTensor("columns", (64, 5), Type.F32, lambda: [ROWS.T]),
]


@pytest.mark.parametrize("alignment", [32, 256])
def test_gguf_reads_it_back(tmp_path, alignment):
    keys = {
        "general.alignment": (alignment, [Value.UINT32]),
        "negative": (-1, [Value.INT64]),
        "large": (1 << 40, [Value.INT64]),
        "real": (0.5, [Value.FLOAT32]),
        "flag": (False, [Value.BOOL]),
        "text": ("水", [Value.STRING]),
        "texts": (["a", "é"], [Value.ARRAY, Value.STRING]),
        "flags": ([True, False], [Value.ARRAY, Value.BOOL]),
        "integers": ([1, -2], [Value.ARRAY, Value.INT32]),
        "reals": ([0.25, -8.0], [Value.ARRAY, Value.FLOAT32]),
    }
    reports = []
    metadata = {key: value for key, (value, _) in keys.items()}
    write_gguf(tmp_path / "out.gguf", "test", metadata, TENSORS, lambda *report: reports.append(report))

    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    assert {key: (reader.fields[key].contents(), reader.fields[key].types) for key in keys} == keys
    assert reader.fields["general.architecture"].contents() == "test"
    np.testing.assert_array_equal(reader.tensors[0].data, gguf.quantize(ROWS, Type.Q8_0))
    np.testing.assert_array_equal(reader.tensors[1].data, ROWS.T)
    assert reports == [("Writing", done, 1620) for done in (68, 136, 204, 272, 340, 1620)]


def test_writes_may_be_short_and_end_out_of_order(tmp_path, monkeypatch):
    write_gguf(tmp_path / "plain.gguf", "test", {}, TENSORS)
    pwrite, last_began = os.pwrite, threading.Event()

    def awkward_pwrite(descriptor, data, offset):
        if len(data) == ROWS.nbytes:
            last_began.set()
        assert last_began.wait(10)
        return pwrite(descriptor, data[:50], offset)

    monkeypatch.setattr(os, "pwrite", awkward_pwrite)
    write_gguf(tmp_path / "awkward.gguf", "test", {}, TENSORS, threads=6)
    assert (tmp_path / "awkward.gguf").read_bytes() == (tmp_path / "plain.gguf").read_bytes()


@pytest.fixture
def old_file(tmp_path):
    """Must be all that the folder holds afterwards, unchanged."""
    path = tmp_path / "out.gguf"
    path.write_bytes(b"GGUF, old")
    yield path
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"GGUF, old")]


def test_an_interruption(old_file):
    def interrupt(*report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_gguf(old_file, "test", {}, TENSORS, interrupt)


def test_chunks_of_the_wrong_size(old_file):
    with pytest.raises(ValueError, match="short gave 256 bytes, not 1280"):
        write_gguf(old_file, "test", {}, [PlannedTensor("short", (5, 64), Type.F32, lambda: [ROWS[0]])])


def test_a_file_larger_than_the_disk_is_not_begun(old_file):
    with pytest.raises(HeadraceError, match=r"out\.gguf: it needs .* is free"):
        write_gguf(old_file, "test", {}, [PlannedTensor("vast", (1 << 30, 1 << 30), Type.F32, list)])


def test_running_out_of_room_midway(old_file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(HeadraceError, match=r"cannot write .*out\.gguf: File too large"):
            write_gguf(old_file, "test", {}, TENSORS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("place", "reason"),
    [("absent/new.gguf", "No such file"), ("out.gguf/new.gguf", "Not a directory"), ("", "not a plain file")],
)
def test_a_place_that_cannot_be_written(old_file, place, reason):
    with pytest.raises(HeadraceError, match=f"cannot write .*{place}: .*{reason}"):
        write_gguf(old_file.parent / place, "test", {}, TENSORS)
