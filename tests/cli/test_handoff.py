import pytest
from support.handoff import decode_server

TEXT = "A headrace is the channel that carries water to a turbine.\nThe tailrace carries it away again."


@pytest.fixture
def prefill(cli, tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode() + b"\r\n")
    return lambda flags, **more: cli("prefill", tiny_gguf, "-c", 128, "-dev", "cpu", *flags.split(), **more)


def test_llama_server_has_only_the_last_token_left_to_prefill(prefill, tiny_gguf, tmp_path):
    with decode_server(tiny_gguf, tmp_path, "-np 2 -fa off") as server:
        server.slot("save", "empty")
        assert "an empty slot" in prefill("-f text --save-slot out --slot-like empty", status=1).err
        server.complete("Hello", id_slot=0)
        server.slot("save", "sample")
        said = prefill("-f text --save-slot out --slot-like sample").err
        assert "transposed f16 values, 2 streams" in said
        server.slot("restore", "out")
        timings = server.complete(TEXT, id_slot=0)["timings"]
    assert timings["prompt_n"] == 1
    assert f"Saved {timings['cache_n']} of" in said


@pytest.mark.parametrize(("flags", "version"), [("", 4), ("--slot-version 2", 2)])
def test_the_version(prefill, tmp_path, flags, version):
    prefill(f"-f text --save-slot out {flags}")
    assert (tmp_path / "out").read_bytes()[:8] == b"qsgg" + version.to_bytes(4, "little")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save-slot text", "would overwrite the prompt"),
        ("--save-slot no/out", "cannot write no/out"),
        ("--save-slot out --slot-version 3", "must be 2 or 4"),
        ("--save-slot out --slot-version 2 --slot-like text", "not both"),
        ("--save-slot out --slot-like text", "text is not a slot file"),
        ("--save-slot out --slot-like absent", "cannot read absent"),
    ],
)
def test_a_mistake_writes_nothing(prefill, tmp_path, flags, message):
    said = prefill(f"-f text {flags}", status=1).err
    assert message in said and said.startswith("Error")  # so before the model loads
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


def test_only_a_slot_file_is_replaced(prefill, tmp_path):
    (out := tmp_path / "out").write_bytes(b"GGUF and weights")
    assert "overwrite out, which is not a slot file" in prefill("-f text --save-slot out", status=1).err
    assert out.read_bytes() == b"GGUF and weights"
    out.write_bytes(b"qsgg")
    prefill("-f text --save-slot out")
    assert out.stat().st_size > 1000
