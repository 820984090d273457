"""A layer split gives the bits of one device."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from server.scripted import running
from support.drafting import foretell, head_logits, with_head
from support.golden import VARIANTS, golden
from support.long_context import overflow
from support.placement import Forward
from support.serving import RECURRENT, Asker, ids, serving
from support.vision_models import all_logits, seeing
from support.workers import ROOM, conversation, deepened, load_on_fake_gpus, worker_thread

import headrace
from headrace.config import DeviceConfig, ModelConfig, SplitConfig
from headrace.distributed.pipeline import PipelineRunner
from headrace.engine import scheduler
from headrace.engine.async_engine import AsyncEngine, CacheLimits
from headrace.formats.gguf import GgufFile
from headrace.layers.attention import kv_cache
from headrace.models.registry import build
from headrace.planner import split_choice
from headrace.runner import batch
from headrace.runner.batch import BatchEntry

# State of each kind; layers that share keys; several residual streams with a selection among them.
USUAL = ("qwen35moe", "gemma4-edge", "glm5-next")
load = partial(headrace.load, context=512, split_mode="layer")


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 16)


@pytest.fixture(params=["local", "worker"])
def further(request):
    """Gives the options for a second device, which gets all the layers that it can."""
    with ExitStack() as stack:

        def options(model, **own):
            if request.param == "local":
                return {"device": "cpu,cpu", "vram": ROOM, "tensor_split": "0,1"}
            return {
                "device": "cpu",
                "rpc": stack.enter_context(worker_thread(model, **own)),
                "tensor_split": "1,0",
            }

        yield options


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in USUAL else pytest.mark.thorough) for n in VARIANTS]
)
def test_every_family_keeps_its_bits(name, monkeypatch, tmp_path):
    monkeypatch.setattr(batch, "CHUNK_TOKENS", 50)
    path, prompt = golden(name).path, golden(name).prompt[:120]
    with GgufFile(path) as file:
        if len(build(file, ModelConfig()).layers) < 3:  # the first and the last stay together
            path = deepened(path, tmp_path / "deep.gguf", 2)
    with load(path, device="cpu") as engine:
        right = conversation(engine, prompt)
    with load(path, device="cpu,cpu", vram=ROOM, tensor_split="0,1") as engine:
        assert isinstance(engine.runner, PipelineRunner)
        assert torch.equal(conversation(engine, prompt), right)


@pytest.mark.parametrize("in_turn", [False, True])
def test_three_devices_and_a_worker(deep, in_turn, monkeypatch):
    deal = split_choice.split_layers
    monkeypatch.setattr(split_choice, "split_layers", lambda *own: deal(*own[:2], [in_turn] * 3 + [False]))
    with load(deep, device="cpu") as engine:
        right = conversation(engine, ids(90, 1))
    with (
        worker_thread(deep) as address,
        load(deep, device="cpu,cpu,cpu", vram=ROOM, rpc=address, tensor_split="2,3,2,2") as engine,
    ):
        layers = [list(own.model.layer_indices) for own in (engine.runner, *engine.runner._stages)]
        assert layers == (
            [[0, 5, 8], [3, 6], [4, 7], [1, 2]] if in_turn else [[0, 7, 8], [1, 2], [3, 4], [5, 6]]
        )
        assert torch.equal(conversation(engine, ids(90, 1)), right)


def test_a_pass_makes_one_trip_with_only_hidden_states(deep):
    with worker_thread(deep) as address, load(deep, device="cpu", rpc=address, tensor_split="1,1") as engine:
        (session := engine.session()).prefill(ids(20, 1))
        connection = engine.runner._stages[0].connection
        sent, request = [], connection.request
        connection.request = lambda kind, *arrays: (
            sent.append(sum(a.nbytes for a in arrays)) or request(kind, *arrays)
        )
        session.prefill([7])
        assert len(sent) == 1 and 0 < sent[0] - 4 * engine.model.loader.width < 128


def test_drafts_and_an_mtp_head(further, tmp_path):
    model, prompt = with_head("qwen35moe", tmp_path / "headed.gguf"), ids(40, 3)
    with load(model, device="cpu", spec_type="draft-mtp") as engine, engine.session() as session:
        session.prefill(prompt)
        right = head_logits(engine, session._sequence, [7, 8])
        history = prompt + list(session.generate(24, temperature=0, ignore_eos=True))
    with load(model, spec_type="draft-mtp", **further(model)) as engine, engine.session() as session:
        session.prefill(prompt)
        assert torch.equal(head_logits(engine, session._sequence, [7, 8]), right)
        foretell(engine, [history], wrong=lambda position: position % 5 == 0)
        assert prompt + list(session.generate(24, temperature=0, ignore_eos=True)) == history
        assert 0 < session.draft.accepted < session.draft.drafted


def test_conversations_are_reused_and_stored_whatever_the_split(further, tmp_path, monkeypatch):
    """With KV arrays that grow and move, and replies that go on between a prompt's layers."""
    overflow(monkeypatch, 200)
    monkeypatch.setattr(scheduler, "PREFILL_SLICE", 0)
    model, limits = golden(RECURRENT).path, CacheLimits(folder=tmp_path)
    with running(server := AsyncEngine(limits), lambda: load(model, context=1024, slots=2, **further(model))):
        assert isinstance(server.engine.runner, PipelineRunner) and server.engine.kv_cache.store.sizes.elastic
        talker = Asker(server, ids(20, 1), tokens=30)
        (reader := Asker(server, ids(300, 2))).checked()
        talker.checked()
        (turn := Asker(server, reader.history + ids(50, 3))).checked()
        assert turn.state.output.cached >= 300
    with serving(model, folder=tmp_path) as server:
        assert Asker(server, [*turn.history, 5]).checked().cached >= 350


@pytest.mark.parametrize("name", ["qwen35", "gemma4v"])
def test_images_keep_their_positions_and_masks(name, further, tmp_path):
    model = seeing(name)
    vision = {"mmproj": next(model.path.parent.glob("mmproj*")), "products": "fp16"}
    path = deepened(model.path, tmp_path / "deep.gguf", 2)
    with load(path, device="cpu", **vision) as engine:
        right = all_logits(engine, model.prompt(engine))
    with load(path, **vision, **further(path, products="fp16")) as engine:
        assert isinstance(engine.runner, PipelineRunner)
        assert torch.equal(all_logits(engine, model.prompt(engine)), right)


@pytest.mark.parametrize(
    ("name", "share", "tokens"), [("deep", 0.2, 40), ("deep", 9, 90), ("heavy_gguf", 0.3, 90)]
)
def test_simulated_gpus_replay_a_graph_for_each_block(name, share, tokens, monkeypatch, request):
    model = request.getfixturevalue(name)
    with load_on_fake_gpus(model, monkeypatch, share) as (engine, _):
        right = conversation(engine, ids(tokens, 1))
    split = SplitConfig((DeviceConfig("second", None, None),), (), "layer", (1, 1))
    with load_on_fake_gpus(model, monkeypatch, share, split) as (engine, gpu):
        assert torch.equal(conversation(engine, ids(tokens, 1)), right)
        (session := engine.session()).prefill(ids(9, 1))
        launches, replays = gpu.launches, gpu.replays
        session.prefill([5])
        blocks = sum(len(runner.blocks) for runner in engine.runner.local_runners)
        assert gpu.replays - replays == blocks > 2 and gpu.launches - launches < 5  # those of the output head


def test_every_device_fetches_experts_before_its_turn(heavy_gguf):
    """So the links work side by side."""
    with load(heavy_gguf, device="cpu,cpu", vram="15MiB", tensor_split="1,1", context=400) as engine:
        second = engine.runner.local_runners[1]
        next(forward := Forward(engine, BatchEntry(engine.kv_cache.open(), ids(350, 1))))
        assert second.memory_plan.offloads and second.arena.cache.bytes_moved > 0
        forward.close()
