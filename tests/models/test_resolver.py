import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import huggingface_hub
import numpy as np
import pytest
from support.hub import REPOSITORY, cancel_at, limit_disk, no_work, standing_in

from headrace.errors import HeadraceError, ModelError
from headrace.formats.gguf import GgufFile
from headrace.formats.types import Type
from headrace.models.convert import cache
from headrace.models.resolver import resolve, resolve_header

QUANTS = [
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K_S.gguf",
    "m-Q8_0.gguf",
    "m.q5_k_m.gguf",
    "m-UD-Q4_K_XL.gguf",
    "Q6_K/m-Q6_K-00001-of-00002.gguf",
    "Q6_K/m-Q6_K-00002-of-00002.gguf",
    "mmproj-F16.gguf",
    "mmproj-F32.gguf",
    "README.md",
]


@pytest.fixture
def home(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with standing_in(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.checkpoint("granitemoe"), tmp_path / "granite")


def converted_files(home):
    return list(home.rglob("*.gguf*"))


def test_a_file_is_used_where_it_is(tiny_gguf):
    assert resolve(str(tiny_gguf), no_work) == tiny_gguf


@pytest.mark.parametrize(
    "name", ["absent.gguf", "models/absent.gguf", "/a/b", "./a/b", "a/b/c", "a/b:", "x" * 300]
)
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, name):
    with pytest.raises(ModelError, match=re.escape(name)):
        resolve(name)
    assert hub.requests == 0


def test_a_folder_that_is_no_checkpoint(tmp_path):
    with pytest.raises(ModelError, match=r"has no config\.json"):
        resolve(tmp_path)
    for name in ("config.json", "m-00001-of-00002.gguf", "m-00002-of-00002.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(ModelError, match=r"GGUF files: m-00001-of-00002\.gguf$"):
        resolve(tmp_path)


def test_a_checkpoint_is_converted_once(folder, home):
    reports = []
    path = resolve(folder, lambda *report: reports.append(report))
    with GgufFile(path) as file:
        assert file.tensors["blk.0.ffn_up_exps.weight"].type == Type.Q8_0
        size = sum(tensor.nbytes for tensor in file.tensors.values())
    assert reports[-1] == ("Converting", size, size)
    assert converted_files(home) == [path] == [resolve(folder, no_work)]


@pytest.mark.parametrize(
    "changed", ["config.json", "model.safetensors", "tokenizer_config.json", "converter"]
)
def test_a_change_replaces_the_conversion(folder, home, monkeypatch, changed):
    before = resolve(folder)
    if changed == "converter":
        monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    else:
        os.utime(folder / changed, (0, 0))
    after = resolve(folder)
    assert after != before
    assert converted_files(home) == [after]


def test_a_checkpoint_that_changes_during_its_conversion_leaves_nothing(folder, home):
    with pytest.raises(ModelError, match="changed while it was being converted"):
        resolve(folder, lambda *_: os.utime(folder / "model.safetensors", (0, 0)))
    assert converted_files(home) == []


def test_checkpoints_of_one_name_are_kept_apart(folder, tmp_path):
    paths = {resolve(folder), resolve(shutil.copytree(folder, tmp_path / "other" / folder.name))}
    assert [path.exists() for path in paths] == [True, True]


def test_a_cancelled_conversion_leaves_nothing(folder, home):
    with pytest.raises(KeyboardInterrupt):
        resolve(folder, cancel_at("Converting"))
    assert converted_files(home) == []


def test_a_killed_conversion_is_cleared_away(folder, home):
    script = (
        "import signal, sys; from headrace.models.resolver import resolve;"
        "resolve(sys.argv[1], lambda stage, done, total: done and signal.raise_signal(signal.SIGKILL))"
    )
    assert subprocess.run([sys.executable, "-c", script, folder], check=False).returncode == -signal.SIGKILL
    assert [path.suffix for path in converted_files(home)] == [".partial"]
    path = resolve(folder)
    GgufFile(path).close()
    assert converted_files(home) == [path]


def test_a_second_run_waits_for_the_first(folder, home):
    waiting, stages, second = threading.Event(), set(), []

    def watch_second(stage, done, total):
        stages.add(stage)
        waiting.set()

    def start_second(stage, done, total):
        if done and not second:
            second.append(pool.submit(resolve, folder, watch_second))
            assert waiting.wait(60)

    with ThreadPoolExecutor() as pool:
        path = resolve(folder, start_second)
    assert converted_files(home) == [path] == [second[0].result()]
    assert stages == {"Waiting for another conversion"}


def test_a_cache_that_cannot_be_written(folder, home):
    home.touch()
    with pytest.raises(HeadraceError, match=r"cannot write the conversion cache .*XDG_CACHE_HOME"):
        resolve(folder)


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":q8_0", ["m-Q8_0.gguf"]),
        (":Q5_K_M", ["m.q5_k_m.gguf"]),
        (":Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (":UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q6_K", ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]),
    ],
)
def test_the_quant_is_downloaded_once(hub, tag, wanted):
    hub.serve(QUANTS)
    reports = []
    path = resolve(REPOSITORY + tag, lambda *report: reports.append(report))
    assert path.read_text() == wanted[0]
    assert hub.downloads == [*wanted, "mmproj-F16.gguf"]
    size = sum(map(len, hub.downloads))
    assert reports[-1] == (f"Downloading {size}B", size, size)

    hub.requests = 0
    assert resolve(REPOSITORY + tag, no_work) == path
    assert hub.requests == 0


def test_another_cached_quant_is_not_the_default(hub):
    hub.serve(QUANTS)
    resolve(f"{REPOSITORY}:Q8_0")
    assert resolve(REPOSITORY).name == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("names", [["only.gguf", "mmproj-Q8_0.gguf"], ["m-Q8_0.gguf", "m-F16.gguf"]])
def test_a_repository_without_the_default_quant_works_offline(hub, monkeypatch, names):
    hub.serve(names)
    path = resolve(REPOSITORY)
    assert path.name == names[0]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolve(REPOSITORY, no_work) == path


@pytest.mark.parametrize("quant", ["Q4_K", "F32", "Q2_K"])
def test_a_missing_quant_lists_the_choices(hub, quant):
    hub.serve(QUANTS)
    with pytest.raises(ModelError, match=rf"no {quant} file.*m-Q8_0\.gguf") as caught:
        resolve(f"{REPOSITORY}:{quant}")
    assert "mmproj" not in str(caught.value)
    assert hub.downloads == []


@pytest.mark.parametrize(
    "name", ["hf.co/owner/model", "huggingface.co/Owner/Model:q4_k_m", "https://hf.co/owner/model:latest"]
)
def test_other_spellings_find_the_same_download(hub, name):
    hub.serve(QUANTS)
    path = resolve(f"hf.co/{REPOSITORY}:Q4_K_M")
    hub.requests = 0
    assert (resolve(name, no_work), path.name, hub.requests) == (path, "m-Q4_K_M.gguf", 0)


SHARDED = {"Q4_K_M/big-MTP-Q4_K_M-00001-of-00002.gguf": 10, "Q4_K_M/big-MTP-Q4_K_M-00002-of-00002.gguf": 1000}


@pytest.mark.parametrize(
    ("draft", "size"),
    [
        ("dspark-big-Q4_K_M.gguf", 900),
        ("MTP/big-Q4_K_M-MTP.gguf", 900),
        ("DFlash/big-DFlash2-Q4_K_M.gguf", 900),
        ("big-DFlash2-Q4_K_M.gguf", 50),
        ("assistant-Q4_K_M.gguf", 200),
    ],
)
def test_a_draft_is_taken_only_by_its_whole_name(hub, draft, size):
    hub.files = {name: name.encode().ljust(size) for name, size in (SHARDED | {draft: size}).items()}
    assert resolve(REPOSITORY).name == "big-MTP-Q4_K_M-00001-of-00002.gguf"
    assert resolve(f"{REPOSITORY}:{draft}").read_bytes() == hub.files[draft]
    assert resolve(f"{REPOSITORY}:Q4_K_M").name == "big-MTP-Q4_K_M-00001-of-00002.gguf"


def test_a_draft_is_not_taken_for_a_quant_that_the_model_lacks(hub):
    hub.files = {"m-Q8_0.gguf": bytes(1000), "m-BF16-MTP.gguf": bytes(60)}
    with pytest.raises(ModelError, match=r"no BF16 file.* among m-Q8_0\.gguf$"):
        resolve(f"{REPOSITORY}:BF16")


def test_only_an_imatrix_without_a_quant_is_skipped(hub):
    hub.serve(["X-Imatrix-Q5_K_M.gguf", "imatrix_unsloth.gguf", "X-imatrix.gguf"])
    assert resolve(REPOSITORY).name == "X-Imatrix-Q5_K_M.gguf"


def test_the_only_quant_with_a_prefix_is_found_and_remembered(hub):
    hub.serve([*QUANTS, "m-MXFP4_MOE.gguf"])
    assert resolve(f"{REPOSITORY}:MXFP4").name == "m-MXFP4_MOE.gguf"
    hub.requests = 0
    assert (resolve(f"{REPOSITORY}:mxfp4", no_work).name, hub.requests) == ("m-MXFP4_MOE.gguf", 0)

    resolve(REPOSITORY)
    with pytest.raises(ModelError, match="no Q4_K file"):  # though only one such is downloaded
        resolve(f"{REPOSITORY}:Q4_K")


def test_what_the_hubs_client_downloaded_is_found_in_every_snapshot(hub, monkeypatch, caplog):
    """The release downloaded with this client, which moves `refs/main` on each download."""
    hub.serve(QUANTS)
    older = huggingface_hub.hf_hub_download(REPOSITORY, "m-Q4_K_M.gguf")
    hub.push({"README.md": b"news"})
    newer = huggingface_hub.hf_hub_download(REPOSITORY, "m-Q8_0.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with caplog.at_level("INFO", "headrace"):
        found = [str(resolve(REPOSITORY + tag, no_work)) for tag in ("", ":Q4_K_M", ":Q8_0")]
    assert found == [older, older, newer]
    assert caplog.messages[0] == f"{REPOSITORY} is m-Q4_K_M.gguf"


def test_a_guess_for_a_bare_name_is_announced_and_not_kept(hub, caplog):
    hub.serve(QUANTS)
    resolve(f"{REPOSITORY}:Q8_0")
    hub.refusal = (503, "")
    assert resolve(REPOSITORY).name == "m-Q8_0.gguf"
    assert "is taken to mean the downloaded m-Q8_0.gguf" in caplog.text
    hub.refusal = None
    assert resolve(REPOSITORY).name == "m-Q4_K_M.gguf"


def test_a_name_changes_its_file_only_on_an_update(hub):
    hub.serve(["m-Q8_0.gguf", "m-F16.gguf"])
    path = resolve(REPOSITORY)
    hub.push({"m-Q4_K_M.gguf": b"new", "m-Q8_0.gguf": b"mended"})
    resolve(f"{REPOSITORY}:Q4_K_M")
    assert resolve(REPOSITORY, no_work) == resolve(f"{REPOSITORY}:Q8_0", no_work) == path
    assert resolve(f"{REPOSITORY}:Q8_0", update=True).read_text() == "mended"
    assert resolve(REPOSITORY, no_work).read_text() == "mended"
    assert resolve(REPOSITORY, update=True) == resolve(REPOSITORY, no_work)
    assert resolve(REPOSITORY).read_text() == "new"


def test_an_update_keeps_a_downloaded_mtp_head_beside_the_model(hub):
    hub.serve(["m-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"])
    assert not resolve(REPOSITORY).with_name("mtp-m-Q4_K_M.gguf").exists()
    resolve(f"{REPOSITORY}:mtp-m-Q4_K_M.gguf")
    hub.push({"README.md": b"news"})
    assert resolve(REPOSITORY, no_work, update=True).with_name("mtp-m-Q4_K_M.gguf").exists()


def test_a_push_does_not_part_the_shards(hub):
    hub.serve(QUANTS)
    last = "Q6_K/m-Q6_K-00002-of-00002.gguf"
    first = resolve(f"{REPOSITORY}:Q6_K", lambda *_: hub.push({last: b"of another build"}))
    assert (first.parent.parent / last).read_text() == last


def test_a_checkpoint_is_not_converted_again_after_a_push(hub, folder):
    hub.serve_checkpoint(folder)
    for file in folder.iterdir():
        huggingface_hub.hf_hub_download(REPOSITORY, file.name)
    path = resolve(REPOSITORY)
    hub.push({"README.md": b"news"})
    huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
    assert resolve(REPOSITORY, no_work) == resolve(REPOSITORY, no_work, update=True) == path


def test_the_disk_must_hold_a_checkpoint_and_its_conversion(hub, folder, monkeypatch):
    hub.serve_checkpoint(folder)
    limit_disk(monkeypatch, int(1.1 * len(hub.files["model.safetensors"])))
    with pytest.raises(HeadraceError, match=r"needs .* more in .*, but only .* is free"):
        resolve(REPOSITORY)
    assert "model.safetensors" not in hub.downloads


def test_a_sharded_checkpoint_on_the_hub(hub, tiny, folder):
    (folder / "model.safetensors").unlink()
    tiny.model("granitemoe").save_pretrained(folder, max_shard_size="600KB")
    hub.serve_checkpoint(folder)
    with pytest.raises(KeyboardInterrupt):
        resolve(REPOSITORY, cancel_at("Downloading", 0.9))
    path = resolve(REPOSITORY)
    assert set(hub.downloads) == {file.name for file in folder.iterdir()}
    with GgufFile(path) as ours, GgufFile(resolve(tiny.checkpoint("granitemoe"))) as unsharded:
        assert ours.tensors.keys() == unsharded.tensors.keys()
        assert all(
            (tensor.bytes == unsharded.tensors[name].bytes).all() for name, tensor in ours.tensors.items()
        )

    hub.requests = 0
    assert resolve(REPOSITORY, no_work) == path
    assert hub.requests == 0
    with pytest.raises(ModelError, match="leave out :Q4_K_M"):
        resolve(f"{REPOSITORY}:Q4_K_M")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", b'{"model_type": "bert"}', "'bert'"),
        ("tokenizer.json", b"{}", "not a valid tokenizer"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_before_its_weights(hub, folder, name, contents, message):
    hub.serve_checkpoint(folder)
    hub.files[name] = contents
    with pytest.raises(ModelError, match=message):
        resolve(REPOSITORY)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (None, "holds neither GGUF files nor a safetensors checkpoint"),
        ((404, "RepoNotFound"), "neither a local path nor a repository"),
        ((403, "GatedRepo"), "is gated"),
        ((503, ""), "HTTP 503"),
    ],
)
def test_refusals_by_the_hub(hub, refusal, message):
    hub.serve(["config.json", "pytorch_model.bin"])
    hub.refusal = refusal
    with pytest.raises(ModelError, match=f"^{REPOSITORY} .*{message}"):
        resolve(REPOSITORY)


def test_a_hub_that_does_not_answer(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match="hub cannot be reached"):
        resolve(REPOSITORY)


def tensors_of(file):
    return {name: (tensor.type, tensor.shape, tensor.nbytes) for name, tensor in file.tensors.items()}


@pytest.fixture
def shards(hub, tmp_path):
    """A header of over 1 MiB, and two shards of 8 MiB."""
    writer = gguf.GGUFWriter(tmp_path / "m-Q4_K_M.gguf", "test", split_max_tensors=1, small_first_shard=True)
    writer.add_array("words", ["water" * 200] * 1500)
    for name in ("upper", "lower"):
        writer.add_tensor(name, np.zeros((2048, 1024), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    paths = sorted(tmp_path.glob("*.gguf"))
    hub.files = {f"Q4/{path.name}": path.read_bytes() for path in paths}
    return paths


def test_resolve_header_fetches_only_the_headers(hub, shards):
    with resolve_header(REPOSITORY) as remote, GgufFile(shards[0]) as local:
        assert tensors_of(remote) == tensors_of(local)
        assert remote.metadata.texts("words") == local.metadata.texts("words")
    assert hub.downloads == []
    assert hub.sent == shards[0].stat().st_size + 2 * 2**20


@pytest.mark.parametrize(
    ("shard", "change", "message"),
    [
        (0, lambda data: data[: 2**20 + 99], r"00001-of-00003\.gguf is cut short or damaged"),
        (2, lambda data: data[:-9], r"00003-of-00003\.gguf is cut short: it has"),
        (1, lambda data: b"<html>", "is not a GGUF file"),
        (1, None, "HTTP 404"),
    ],
)
def test_resolve_header_names_a_damaged_shard(hub, shards, shard, change, message):
    data = hub.files.pop(name := list(hub.files)[shard])
    if change:
        hub.files[name] = change(data)
    with pytest.raises(ModelError, match=message):
        resolve_header(REPOSITORY)


def test_resolve_header_does_not_fetch_a_whole_file_from_a_hub_without_ranges(hub):
    hub.serve(QUANTS)
    hub.serves_ranges = False
    with pytest.raises(ModelError, match=r"does not serve parts of m-Q4_K_M\.gguf"):
        resolve_header(REPOSITORY)


def test_the_header_of_a_checkpoint_is_what_converting_it_gives(hub, folder, home):
    hub.serve_checkpoint(folder)
    headers = [tensors_of(resolve_header(name)) for name in (REPOSITORY, str(folder))]
    assert (hub.downloads, converted_files(home)) == (["config.json"], [])
    with GgufFile(resolve(folder)) as file:
        assert headers == [tensors_of(file)] * 2
