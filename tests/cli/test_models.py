import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from support.hub import REPOSITORY, cancel_at, limit_disk, no_work, standing_in

from headrace.errors import HeadraceError
from headrace.models.catalog import local_models
from headrace.models.removal import plan_removal
from headrace.models.resolver import resolve

SHARDS = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
FILES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf", "m-Q8_0-imat.gguf", *SHARDS]
PROJECTOR = "mmproj-F16.gguf"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with standing_in(tmp_path, monkeypatch) as hub:
        hub.serve([*FILES, "README.md"])
        yield hub


@pytest.fixture
def folder(tiny):
    return tiny.checkpoint("granitemoe")


def listed():
    return {model.name.removeprefix(REPOSITORY): model.status for model in local_models()}


def stored(folder):
    """Every file and link but locks."""
    paths = (Path(at, name) for at, _, names in os.walk(folder) for name in names)
    return {path for path in paths if not path.name.endswith(("lock", ".TAG"))}


def test_pull_list_and_rm(cli, tmp_path):
    assert "No models yet" in cli("list").err
    pulled = cli("pull", f"hf.co/{REPOSITORY}:Q6_K", REPOSITORY)
    assert [Path(line).read_text() for line in pulled.out.splitlines()] == [SHARDS[0], "m-Q4_K_M.gguf"]
    assert f"{REPOSITORY} is m-Q4_K_M.gguf\nDownloading 13B" in pulled.err

    rows = [line.split() for line in cli("list").out.splitlines()[1:]]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        (f"{REPOSITORY}:Q4_K_M", "13B", "ready"),
        (f"{REPOSITORY}:Q6_K", "62B", "ready"),
    ]
    assert [model["path"] for model in json.loads(cli("list", "--json").out)] == pulled.out.split()[::-1]

    assert "frees 62B" in cli("rm", f"hf.co/{REPOSITORY}:q6_k", REPOSITORY).err
    assert not stored(tmp_path / "hub")


def test_pull_refuses_a_small_disk_at_the_start(cli, hub, tmp_path, monkeypatch):
    limit_disk(monkeypatch, 61)
    assert "needs 62B more" in cli("pull", f"{REPOSITORY}:Q6_K", status=1).err
    assert (hub.sent, stored(tmp_path / "hub")) == (0, set())


def test_each_listed_name_loads_and_removes_its_own_file(hub):
    hub.serve([*FILES, PROJECTOR])
    for name in (*FILES, PROJECTOR):
        huggingface_hub.hf_hub_download(REPOSITORY, name)
    ready = dict.fromkeys([":Q4_K_M", ":UD-Q4_K_M", ":Q6_K", ":Q8_0", ":m-Q8_0-imat.gguf"], "ready")
    assert listed() == ready | {":mmproj-F16.gguf": "companion"}
    hub.requests = 0
    while models := local_models():
        assert [resolve(model.name, no_work) for model in models] == [model.path for model in models]
        plan_removal(models[0].name).run()
        assert {model.path for model in local_models()} == {model.path for model in models[1:]}
    assert hub.requests == 0


@pytest.mark.parametrize(
    "name", ["owner/model", "owner/model:Q4_K", "owner/model:Q4_K_M", "a/b", "", ".", "x"]
)
def test_rm_does_not_guess_and_one_wrong_name_stops_it(cli, tmp_path, name):
    kept = resolve(f"{REPOSITORY}:UD-Q4_K_M")
    before = stored(tmp_path)
    assert cli("rm", f"{REPOSITORY}:UD-Q4_K_M", name, status=1).err.count("\n") == 1
    assert "is a path" in cli("rm", kept, status=1).err
    assert stored(tmp_path) == before


def test_rm_takes_every_version_and_leaves_the_rest(hub, tmp_path):
    hub.files["m-F16.gguf"] = hub.files["m-Q8_0.gguf"]  # one blob
    kept = [resolve(f"{REPOSITORY}:F16"), Path(huggingface_hub.hf_hub_download(REPOSITORY, "README.md"))]
    resolve(f"{REPOSITORY}:Q8_0")
    hub.push({"m-Q8_0.gguf": b"mended"})
    resolve(f"{REPOSITORY}:Q8_0", update=True)
    assert plan_removal(f"{REPOSITORY}:Q8_0").run() == len(b"mended")
    assert listed() == {":F16": "ready"}
    assert [path.read_text() for path in kept] == ["m-Q8_0.gguf", "README.md"]
    assert huggingface_hub.scan_cache_dir(tmp_path / "hub").warnings == []


def test_a_blob_that_repositories_share_goes_with_the_last(tmp_path):
    """`huggingface_hub` 2 keeps what it fetches through Xet in one store, and links to it."""
    blob, shared = resolve(REPOSITORY).resolve(), tmp_path / "hub/blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    blob.replace(shared)
    blob.symlink_to(os.path.relpath(shared, blob.parent))
    shutil.copytree(blob.parents[1], tmp_path / "hub/models--owner--copy", symlinks=True)
    assert plan_removal(REPOSITORY).run() == 0
    assert resolve("owner/copy").read_text() == "m-Q4_K_M.gguf"
    assert (plan_removal("owner/copy").run(), stored(tmp_path / "hub")) == (13, set())


def test_a_blob_that_was_moved_out_of_the_cache_stays(tmp_path):
    blob = resolve(REPOSITORY).resolve()
    blob.symlink_to(blob.replace(tmp_path / "mine.gguf"))
    assert (plan_removal(REPOSITORY).run(), stored(tmp_path)) == (0, {tmp_path / "mine.gguf"})


def test_an_unfinished_download_is_listed_and_removed_once_it_stops(tmp_path):
    def progress(stage, done, total):
        with pytest.raises(HeadraceError, match="is being downloaded"):
            plan_removal(f"{REPOSITORY}:Q6_K").run()
        cancel_at("Downloading", 0.6)(stage, done, total)

    with pytest.raises(KeyboardInterrupt):
        resolve(f"{REPOSITORY}:Q6_K", progress)
    assert listed() == {":Q6_K": "incomplete"}
    assert (plan_removal(f"{REPOSITORY}:Q6_K").run(), stored(tmp_path)) == (62, set())


@pytest.mark.parametrize(
    ("cancelled", "status"), [("Downloading", "incomplete"), ("Converting", "incomplete"), (None, "ready")]
)
def test_a_checkpoint_goes_with_its_conversion(hub, folder, tmp_path, cancelled, status):
    hub.serve_checkpoint(folder)
    if cancelled:
        with pytest.raises(KeyboardInterrupt):
            resolve(REPOSITORY, cancel_at(cancelled))
    else:
        assert resolve(REPOSITORY) == local_models()[0].path
    assert listed() == {"": status}
    assert local_models()[0].size == plan_removal(REPOSITORY).run()
    assert not stored(tmp_path)


def test_a_checkpoint_that_another_program_fetched_stays(cli, hub, folder, tmp_path):
    hub.serve_checkpoint(folder)
    for name in hub.files:
        huggingface_hub.hf_hub_download(REPOSITORY, name)
    before = stored(tmp_path)
    assert listed() == {}
    cli("rm", REPOSITORY, status=1)
    resolve(REPOSITORY)
    assert "The checkpoint stays" in cli("rm", REPOSITORY).err
    assert (listed(), stored(tmp_path)) == ({}, before)


@pytest.mark.parametrize("by_folder", [True, False])
def test_only_the_conversion_of_a_folder_is_removed(folder, tmp_path, by_folder):
    before, path = stored(folder), resolve(folder)
    assert listed() == {str(path): "ready"}
    plan_removal(str(folder if by_folder else path)).run()
    assert (stored(folder), stored(tmp_path)) == (before, set())


def test_listing_imports_nothing_slow():
    script = "import sys, headrace.models.catalog; print(*{'numpy', 'httpx', 'filelock'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_a_projector_comes_with_the_first_model_and_goes_with_the_last(hub, tmp_path):
    hub.serve([*FILES, "mmproj-F32.gguf", PROJECTOR])
    assert resolve(f"{REPOSITORY}:Q6_K", mmproj=False) and listed() == {":Q6_K": "ready"}
    assert resolve(REPOSITORY).with_name(PROJECTOR).read_text() == PROJECTOR
    plan_removal(REPOSITORY).run()
    assert listed() == {":Q6_K": "ready", f":{PROJECTOR}": "companion"}
    plan_removal(f"{REPOSITORY}:Q6_K").run()
    assert not stored(tmp_path / "hub")
