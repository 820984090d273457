import os
import re
import struct

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Value
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile
from headrace.formats.types import Type

SCALARS = {
    Value.UINT8: 255,
    Value.INT8: -128,
    Value.UINT16: 65535,
    Value.INT16: -32768,
    Value.UINT32: 2**32 - 1,
    Value.INT32: -(2**31),
    Value.UINT64: 2**64 - 1,
    Value.INT64: -(2**63),
    Value.FLOAT32: 0.375,
    Value.FLOAT64: 0.1,
    Value.BOOL: True,
    Value.STRING: "café 水",
}
TENSORS = {
    "norm": (np.arange(5, dtype=np.float32), Type.F32),
    "matrix": (np.linspace(-1, 1, 3 * 64, dtype=np.float32).reshape(3, 64), Type.Q8_0),
    "stack": (np.linspace(0, 9, 2 * 3 * 32, dtype=np.float32).reshape(2, 3, 32), Type.Q4_0),
}


def write_with_gguf(path, tensors=TENSORS, alignment=None, **split):
    writer = gguf.GGUFWriter(path, "test", **split)
    if alignment:
        writer.add_custom_alignment(alignment)
    for type, value in SCALARS.items():
        writer.add_key_value(type.name, value, type)
        writer.add_key_value(f"{type.name}s", [value, value], Value.ARRAY, type)
    writer.add_array("nested", [["a"], ["b", "c"]])
    for name, (values, type) in tensors.items():
        writer.add_tensor(name, gguf.quantize(values, type), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_shards(folder, tensors=TENSORS, per_shard=2):
    folder.mkdir(exist_ok=True)
    write_with_gguf(folder / "model.gguf", tensors, split_max_tensors=per_shard, small_first_shard=True)
    return sorted(folder.glob("model-*.gguf"))


def assert_holds_the_tensors(file):
    assert list(file.tensors) == list(TENSORS)
    for name, (values, type) in TENSORS.items():
        tensor, stored = file.tensors[name], gguf.quantize(values, type).tobytes()
        assert (tensor.name, tensor.type, tensor.shape) == (name, type, values.shape)
        assert tensor.bytes.tobytes() == stored
        assert os.pread(tensor.shard.descriptor, tensor.nbytes, tensor.offset) == stored
        assert not tensor.bytes.flags.writeable


def refusal(path):
    with pytest.raises(ModelError) as caught:
        GgufFile(path)
    assert path.name in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("version", [2, 3])
def test_reads_what_gguf_wrote(tmp_path, alignment, version):
    path = write_with_gguf(tmp_path / "model.gguf", alignment=alignment)
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    with GgufFile(path) as file:
        assert_holds_the_tensors(file)
        for type, value in SCALARS.items():
            assert file.metadata.raw(type.name) == value
            assert list(file.metadata.raw(f"{type.name}s")) == [value, value]
        assert file.metadata.raw("nested") == [["a"], ["b", "c"]]


def test_metadata_is_typed(tmp_path):
    with GgufFile(write_with_gguf(tmp_path / "model.gguf")) as file:
        metadata = file.metadata
    assert metadata.integer("INT8") == -128
    assert (metadata.real("FLOAT32"), metadata.real("UINT8")) == (0.375, 255.0)
    assert metadata.flag("BOOL") is True
    assert metadata.text("STRING") == "café 水"
    assert metadata.texts("STRINGs") == ["café 水"] * 2
    assert metadata.numbers("INT16s").tolist() == [-32768] * 2
    assert metadata.integer("absent", None) is None
    wrong = {
        metadata.integer: ("BOOL", "FLOAT32", "UINT32s"),
        metadata.real: ("BOOL", "STRING"),
        metadata.flag: ("UINT8",),
        metadata.text: ("STRINGs",),
        metadata.texts: ("nested", "UINT8s", "STRING"),
        metadata.numbers: ("STRINGs", "UINT8"),
    }
    for read, keys in wrong.items():
        for key in (*keys, "absent"):
            with pytest.raises(ModelError, match=rf"model\.gguf.* {key}\b"):
                read(key)


def test_views_outlive_the_descriptor(tmp_path):
    with GgufFile(write_with_gguf(tmp_path / "model.gguf")) as file:
        tensor = file.tensors["norm"]
    file.close()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(tensor.shard.descriptor)
    assert tensor.bytes.view(np.float32).tolist() == [0, 1, 2, 3, 4]


def test_any_shard_opens_the_whole_model(tmp_path):
    shards = write_shards(tmp_path)
    assert len(shards) == 3
    for shard in shards:
        with GgufFile(shard) as file:
            assert file.path == shards[0]
            assert file.metadata.text("general.architecture") == "test"
            assert_holds_the_tensors(file)


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_shard_is_named(tmp_path, lost):
    shards = write_shards(tmp_path)
    shards[lost].unlink()
    assert f"download {shards[lost].name} into" in refusal(shards[lost - 1])


def test_a_renamed_shard_is_not_taken_for_a_whole_model(tmp_path):
    assert "one of 3 shards" in refusal(write_shards(tmp_path)[0].rename(tmp_path / "renamed.gguf"))


def test_swapped_shards(tmp_path):
    first, second, third = write_shards(tmp_path)
    third.write_bytes(second.read_bytes())
    assert f"{third.name} has split.no 1, not 2" in refusal(first)


def test_a_shard_of_another_model(tmp_path):
    ours = write_shards(tmp_path / "ours")
    write_shards(tmp_path / "theirs", {**TENSORS, "more": TENSORS["norm"]})[2].replace(ours[2])
    assert "split.tensors.count 4, not 3" in refusal(ours[0])


def test_a_download_cut_short(tmp_path):
    path = write_with_gguf(tmp_path / "model.gguf")
    needed = max(tensor.data_offset + tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    os.truncate(path, needed)
    GgufFile(path).close()
    os.truncate(path, needed - 1)
    assert re.search(f"has {needed - 1:,} bytes.* need {needed:,}; download it again", refusal(path))
    for size in reversed(range(4, needed)):
        os.truncate(path, size)
        assert "cut short" in refusal(path)


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def key(name, type, payload):
    return text(name) + struct.pack("<I", type) + payload


def array(type, count, payload=b""):
    return struct.pack("<IQ", type, count) + payload


def entry(name, sizes=(8,), type=Type.F32, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type, offset)


def built(keys=(), tensors=(), version=3, counts=None):
    start = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    return b"".join([start, *keys, *tensors, bytes(1024)])


DAMAGE = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "not a GGUF file: it starts with b'<!DOCTYPE": b"<!DOCTYPE html><title>Not found</title>",
    "GGUF version 1": built(version=1),
    "GGUF version 4": built(version=4),
    "big-endian": built(version=3 << 24),
    "claims 1,099,511,627,776 tensors": built(counts=(1 << 40, 0)),
    "claims 1,099,511,627,776 keys": built(counts=(0, 1 << 40)),
    "claims 1,099,511,627,776 strings in k": built([key("k", Value.ARRAY, array(Value.STRING, 1 << 40))]),
    "header needs at least 8,000,024": built(counts=(1_000_000, 0)),
    "header needs at least 4,398,046": built([key("k", Value.ARRAY, array(Value.INT32, 1 << 40))]),
    "header needs at least 18,446,744": built([key("k", Value.STRING, b"\xff" * 8)]),
    "k nests lists": built([key("k", Value.ARRAY, array(Value.ARRAY, 1) * 5000)]),
    "k has the unknown value type 13": built([key("k", 13, b"")]),
    "'k' appears twice": built([key("k", Value.UINT8, b"1")] * 2),
    "general.alignment is 0": built([key("general.alignment", Value.UINT8, b"\0")]),
    "general.alignment is 24": built([key("general.alignment", Value.UINT8, b"\x18")]),
    "tensor a has the unknown type id 134": built(tensors=[entry("a", type=134)]),
    "tensor a has type Q4_K_R4, which is repacked": built(tensors=[entry("a", (256, 4), 212)]),
    "tensor a has 6 rows, but IQ4_K_R4 stores them 4": built(tensors=[entry("a", (256, 6), Type.IQ4_K_R4)]),
    "up to a, need 1,216": built(tensors=[entry("a", (256, 8), Type.IQ4_KS)]),  # each row has a header
    "tensor a has the unknown type id 4": built(tensors=[entry("a", type=4)]),
    "tensor a has 5 dimensions": built(tensors=[entry("a", (1,) * 5)]),
    "tensor a is empty": built(tensors=[entry("a", (1 << 63, 0))]),
    "tensor a has rows of 640 values, but a Q4_K block": built(tensors=[entry("a", (640, 2), Type.Q4_K)]),
    "tensor a is not aligned to 32": built(tensors=[entry("a", offset=16)]),
    "tensor a appears twice": built(tensors=[entry("a"), entry("a", offset=32)]),
    "tensors b and a overlap": built(tensors=[entry("a", offset=32), entry("b", (9,))]),
    "up to a, need 1,048,": built(tensors=[entry("a", offset=1 << 20)]),
    "up to a, need 73,786,976": built(tensors=[entry("a", (1 << 32, 1 << 32))]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    path = tmp_path / "model.gguf"
    path.write_bytes(DAMAGE[message])
    assert message in refusal(path)


def test_a_large_file_does_not_allow_a_large_header(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(built([key("k", Value.ARRAY, array(Value.UINT8, 1 << 30))]))
    os.truncate(path, 1 << 31)
    assert "limit of 256MiB" in refusal(path)


def test_things_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "a folder" in refusal(tmp_path)
    assert "pipe, not a GGUF" in refusal(tmp_path / "pipe")
    assert "No such file" in refusal(tmp_path / "absent.gguf")


def test_any_damage_is_refused_or_stays_inside_the_file(tmp_path):
    path = write_with_gguf(tmp_path / "model.gguf", alignment=32)
    whole = path.read_bytes()

    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.dictionaries(st.integers(0, len(whole) - 1), st.integers(0, 255), min_size=1, max_size=3))
    def check(changes):
        path.write_bytes(bytes(changes.get(place, byte) for place, byte in enumerate(whole)))
        try:
            with GgufFile(path) as file:
                assert all(len(tensor.bytes) == tensor.nbytes > 0 for tensor in file.tensors.values())
        except ModelError as error:
            assert path.name in str(error)

    check()
