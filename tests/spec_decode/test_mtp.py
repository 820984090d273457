"""The MTP head's draft tokens are compared with those in llama-server's log."""

import re
import shutil
import time
from collections import defaultdict
from contextlib import closing
from itertools import islice

import httpx
import pytest
import torch
from support import llama_cpp
from support.drafting import HEADED, head_logits, with_head
from support.fake_gpu import FakeGpu
from support.gguf_edit import rewrite
from support.golden import golden
from support.logits import error, tolerance
from support.mtp_reference import write_head
from support.placement import continue_from, let_the_device_fetch, load_with
from support.serving import Client, ids, serving

import headrace
from headrace.config import OffloadConfig, SpeculativeConfig
from headrace.kv_cache.host_state import HostState, restore_sequence, to_host_state
from headrace.runner import batch
from headrace.runner.batch import BatchEntry

LOGGED = re.compile(r"draft candidate +(\d+), pos +\d+: +(\d+) \( *([\d.]+)\)|new n_tokens = (\d+)")
PROMPT, REPLY = ids(40, 3), 12


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return with_head("qwen35moe", tmp_path_factory.mktemp("head") / "headed.gguf")


def drafts_of_llama_server(model, log):
    """All the tokens and, by length, each draft's likeliest tokens with their shares of the best ten."""
    flags = "--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0 -t 1 -c 256 -np 1 -v"
    body = {
        "prompt": PROMPT,
        "n_predict": REPLY,
        "seed": 1,
        "return_tokens": True,
        "grammar": "root ::= [A-z]{99}",
    }
    with llama_cpp.server(model, *flags.split(), "--log-file", log) as url:
        reply = httpx.post(f"{url}/completion", json=body, trust_env=False)
        for _ in range(100):  # another thread writes the log
            if "total time" in (text := log.read_text(errors="replace")):
                break
            time.sleep(0.02)
    steps, length = defaultdict(list), len(PROMPT)
    for rank, token, share, new_length in LOGGED.findall(text):
        if new_length:
            length = int(new_length)
        else:
            steps[length] += [{}] * (rank == "0")
            steps[length][-1][int(token)] = float(share)
    return PROMPT + reply.json()["tokens"], steps


def assert_same_drafts(model, log, most_steps=None):
    history, steps = drafts_of_llama_server(model, log)
    assert len(steps) >= 5
    with headrace.load(model, device="cpu", context=256) as engine, engine.session() as session:
        for length, step in list(steps.items())[:most_steps]:
            session.prefill(history[len(session.tokens) : length])
            drafts = [next(iter(shares)) for shares in step]
            rows = head_logits(engine, session._sequence, [history[length], *drafts[:-1]])
            for row, shares in zip(rows, step, strict=True):
                slack, best = 2 * tolerance("cpu") * row.std(), row.topk(10).values
                assert torch.allclose(row[list(shares)], best[: len(shares)], rtol=0, atol=slack)
                if len(shares) > 1:  # to three places
                    ours = (row[list(shares)] - best.logsumexp(0)).exp()
                    assert torch.allclose(ours, torch.tensor([*shares.values()]), rtol=slack, atol=5e-4)
    return steps.values()


def test_it_drafts_what_llama_cpp_drafts(tmp_path):
    """Build 9222 logs only the best token, and gives the head its states before the last norm."""
    assert_same_drafts(with_head("qwen35moe", tmp_path / "a.gguf", plain_norms=True), tmp_path / "log")


@pytest.mark.recent
@pytest.mark.parametrize(
    "name", ["bailingmoe3", "cohere2moe", "deepseek32", "hy_v3", "mellum", "mimo2", "step35"]
)
def test_further_families_draft_what_a_current_llama_cpp_drafts(name, tmp_path):
    assert_same_drafts(write_head(name, tmp_path / "a.gguf", with_model=True), tmp_path / "log")


@pytest.mark.thorough
@pytest.mark.parametrize("name", HEADED)
def test_its_probabilities_are_those_of_a_recent_llama_cpp(name, tmp_path):
    if "--spec-draft-sampling" not in llama_cpp.run(llama_cpp.tool("llama-server"), "--help"):
        pytest.skip("this llama-server is too old")
    # After a rejection it decodes this family's token again, and gives the head the last rejected state.
    most_steps = 1 if name == "qwen3next" else None
    steps = assert_same_drafts(with_head(name, tmp_path / "a.gguf"), tmp_path / "log", most_steps)
    assert all(len(shares) == 3 for step in steps for shares in step)


def logits_after(model, chunks, device="cpu", **options):
    with headrace.load(model, device=device, context=256, **options) as engine, engine.session() as session:
        for chunk in chunks:
            last = session.prefill(chunk)
        return last, head_logits(engine, session._sequence, [7, 8])


@pytest.mark.parametrize("name", ["qwen35", "glm4-moe-lite"])
def test_it_follows_a_prompt_however_that_is_chunked(name, device, tmp_path, monkeypatch):
    model = with_head(name, tmp_path / "a.gguf")
    last, whole = logits_after(model, [PROMPT], device)
    with headrace.load(model, device=device, context=256, spec_type="none") as engine:
        assert engine._parts.proposer.drafter is None
        assert torch.equal(engine.session().prefill(PROMPT), last)
    monkeypatch.setattr(batch, "CHUNK_TOKENS", 16)
    _, chunked = logits_after(model, [PROMPT[:1], PROMPT[1:38], PROMPT[38:39], PROMPT[39:]], device)
    assert error(chunked, whole) < 2**0.5 * tolerance(device)
    assert error(logits_after(model, [PROMPT[1:]], device)[1], whole) > 10 * tolerance("cpu")


def test_it_may_be_in_a_file_of_its_own(headed, tmp_path):
    model = shutil.copy(golden("qwen35moe").path, tmp_path / "model.gguf")
    (mirror := tmp_path / "mirror").mkdir()
    shutil.copy(model, mirror)
    alone, (_, right) = (
        with_head("qwen35moe", tmp_path / "head.gguf", alone=True),
        logits_after(headed, [PROMPT]),
    )
    assert torch.equal(logits_after(model, [PROMPT], spec_draft_model=alone)[1], right)
    alone.rename(tmp_path / "mtp-model.gguf")
    assert torch.equal(logits_after(model, [PROMPT], mirrors=[mirror])[1], right)


@pytest.mark.parametrize("source", ["fetched", "staged", "sent", "disk"])
def test_its_experts_are_cached_like_a_layers(source, tmp_path, monkeypatch):
    """On a simulated GPU, from a file of its own. Its graph is replayed wherever a step's is."""
    gpu, model = FakeGpu(monkeypatch), shutil.copy(golden("qwen35moe").path, tmp_path / "model.gguf")
    speculation = SpeculativeConfig.parse("draft-mtp", 1, with_head("qwen35moe", tmp_path / "h", alone=True))
    (mirror := tmp_path / "mirror").mkdir()
    shutil.copy(model, mirror)
    offload = OffloadConfig(cpu_share=0, mirrors=(mirror,))
    if source == "staged":
        gpu.driver.allows = lambda memory: memory.flags.writeable

    def drafts(share, ram=None):
        with load_with(model, gpu.backend, share, 64, ram, offload, speculation=speculation) as engine:
            if source == "sent":
                let_the_device_fetch(engine, False)
            session, cache = engine.session(), engine.runner.arena.cache
            session.prefill(PROMPT[:30])  # in one pass, however little memory there is
            misses, launches = cache.misses, gpu.launches
            with closing(engine._parts.proposer.drafter.drafts(None, session._sequence, 7)) as tokens:
                found = list(islice(tokens, 4))
            engine.runner.streamer.count(engine.runner.plan([BatchEntry(session._sequence, [7])]))
            return found, cache.misses > misses, gpu.launches > launches

    right, missed, launched = drafts(20)
    assert not missed and not launched
    assert drafts(1.2, 0 if source == "disk" else None) == (right, True, source in ("sent", "disk"))


def test_a_head_that_cannot_be_had_is_an_error_only_if_it_was_asked_for(headed, tmp_path):
    plain, other = golden("qwen35moe").path, golden("glm4moe").path
    broken = rewrite(headed, tmp_path / "broken.gguf", drop=["blk.3.nextn.hnorm.weight"])
    for model, options, message in [
        (plain, {"spec_type": "draft-mtp"}, "has no draft head"),
        (other, {"spec_draft_model": headed, "spec_type": "draft-mtp"}, "has no draft head .* for glm4moe"),
        (plain, {"spec_draft_model": tmp_path / "absent"}, "cannot read .*absent"),
        (broken, {"spec_type": "draft-mtp"}, "hnorm.weight is missing"),
        (plain, {"spec_type": "draft-eagle3"}, "is not implemented"),
        (plain, {"spec_type": "none", "spec_draft_model": headed}, "of no use"),
        (plain, {"spec_draft_n_max": -1}, "from 0 up"),
    ]:
        with pytest.raises(headrace.HeadraceError, match=message):
            headrace.load(model, device="cpu", context=64, **options)
    with headrace.load(broken, device="cpu", context=64) as engine:
        assert engine.drafts and engine._parts.proposer.drafter is None


def test_its_state_goes_wherever_a_conversation_goes(headed, device, tmp_path):
    _, right = logits_after(headed, [PROMPT], device)
    with serving(headed, device, context=256, folder=tmp_path) as server:
        Client(server, PROMPT, max_tokens=1).wait()
    with serving(headed, device, context=256, folder=tmp_path) as server:

        def resumed(slots):
            sequence, *_ = slots.cache.match_prefix([*PROMPT, 7], True, [])
            return head_logits(server.engine, sequence, [7, 8])

        assert error(server.schedule(resumed).result(), right) < 2**0.5 * tolerance(device)


def test_a_slot_file_has_none_of_its_state_and_needs_none(headed):
    with headrace.load(headed, device="cpu", context=256) as engine, engine.session() as session:
        manager, records = engine.kv_cache, engine.model.loader.records
        session.prefill(PROMPT)
        arrays = to_host_state(manager, session._sequence).arrays
        saved = {record.state: arrays[record.state] for record in records}
        assert len(saved) == len(arrays) - 3  # its keys, values and hidden states
        right = list(session.generate(6, seed=1))
        session.rewind(0)
        for kv in engine.runner.kv.views(slice(None)).values():
            kv.fill_(torch.nan)
        continue_from(session, restore_sequence(manager, HostState.of(PROMPT, saved)))
        session.prefill(right[:1])
        assert head_logits(engine, session._sequence, right[1:2]).isfinite().all()
