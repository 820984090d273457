"""Images in the engine: passes, caches, drafts and memory. Replies are checked against a plain prefill."""

import threading
from contextlib import contextmanager

import pytest
import torch
from server.scripted import PATIENCE, running
from support.fake_gpu import FakeGpu
from support.logits import error, tolerance
from support.serving import Client, together, watch_passes
from support.vision_models import all_logits, picture, prompt_of, seeing

from headrace.config import EngineConfig, ModelConfig, OffloadConfig, VisionConfig
from headrace.engine import loader
from headrace.engine.async_engine import AsyncEngine, CacheLimits
from headrace.engine.request import Finished, Token
from headrace.engine.sampler import SamplingParams
from headrace.errors import HeadraceError
from headrace.kv_cache.entry import common_prefix_length
from headrace.planner.memory import Budget
from headrace.progress import silent
from headrace.runner.image_encoder import ImageEncoder
from headrace.vision.tokens import Prompt

SIZE = 192, 144
LONG = "SOME WORDS THAT GO ON FOR A WHILE " * 3
FIRST, SECOND, THIRD = (picture(SIZE, seed) for seed in range(3))


@contextmanager
def serving(name, limits=None, **options):
    async_engine = AsyncEngine(limits)
    with running(async_engine, lambda: seeing(name).load(products="fp16", **options)):
        yield async_engine


@pytest.fixture
def encoded(monkeypatch):
    """The bytes of each image that is encoded."""
    images, encode = [], ImageEncoder.__call__
    monkeypatch.setattr(
        ImageEncoder, "__call__", lambda self, tile: images.append(tile.image.data) or encode(self, tile)
    )
    return images


class Viewer(Client):
    def __init__(self, async_engine, *parts, tokens=5, **fields):
        self.own = prompt_of(async_engine.engine, *parts)
        fields = {
            "sampling": SamplingParams(seed=1, repeat_penalty=1.1),
            "ignore_eos": True,
            "n_probs": 264,
        } | fields
        super().__init__(async_engine, self.own.ids, images=self.own.images, max_tokens=tokens, **fields)

    def end(self):
        *events, end = self.wait()
        assert isinstance(end, Finished), end
        self.tokens = [event for event in events if isinstance(event, Token)]
        return end


def assert_right(name, *viewers):
    with seeing(name).load(products="fp16", context=2048) as engine:
        for viewer in viewers:
            ids, images = viewer.own
            right = all_logits(engine, Prompt(ids + [token.id for token in viewer.tokens[:-1]], images))[
                len(ids) - 1 :
            ]
            ours = torch.tensor([[logprob for _, logprob in sorted(t.top_logprobs)] for t in viewer.tokens])
            assert error(ours + (right - ours).mean(-1, keepdim=True), right) < tolerance("cpu")


@pytest.mark.parametrize("name", ["qwen3vl", "qwen35", "gemma4v"])
def test_a_later_turn_pays_only_for_its_new_image(name, encoded):
    history = LONG, FIRST, LONG, SECOND, LONG
    with serving(name, context=2048) as server:
        (first := Viewer(server, *history)).end()
        later = (second := Viewer(server, *history, THIRD, "AND?")).end()
        assert encoded == [FIRST, SECOND, THIRD]
        assert later.cached > first.own.images[1].stop
        # Another picture of the same size matches only up to its place, and positions are rewound to there.
        other = (third := Viewer(server, LONG, FIRST, LONG, THIRD, LONG)).end()
        assert other.cached <= third.own.images[1].start and encoded[-1] == THIRD
        assert (other.cached > third.own.images[0].stop) == (name != "qwen35")
    assert_right(name, first, second, third)


def test_decode_right_after_an_image_pools_keys_at_its_positions():
    """Flash-Next rotates a block's keys by the position of its first token."""
    with serving("qwen4exp") as server:
        viewers = []
        for start in range(4):
            viewers.append(Viewer(server, "A" * (20 + start), FIRST, cache_prompt=False))
            viewers[-1].end()
    assert_right("qwen4exp", *viewers)


def test_a_stored_conversation_keeps_its_images_and_positions(tmp_path, encoded):
    with serving("qwen3vl", CacheLimits(folder=tmp_path), context=2048) as server:
        Viewer(server, LONG * 3, FIRST, LONG).end()
    with serving("qwen3vl", CacheLimits(folder=tmp_path), context=2048) as server:
        viewer = Viewer(server, LONG * 3, FIRST, LONG, "MORE")
        assert viewer.end().cached > viewer.own.images[0].stop
    assert encoded == [FIRST]
    with serving("qwen3vl", CacheLimits(folder=tmp_path), context=2048, image_min_tokens=5) as server:
        assert Viewer(server, LONG * 3, FIRST, LONG).end().cached <= viewer.own.images[0].start
    assert_right("qwen3vl", viewer)


@pytest.mark.parametrize("name", ["qwen3vl", "gemma4v", "gemma4v-edge"])
@pytest.mark.parametrize("cut", ["chunks", "passes"])
def test_images_across_chunks_and_passes(name, cut, monkeypatch):
    with (model := seeing(name)).load(products="fp16") as engine:
        if cut == "chunks":
            monkeypatch.setattr("headrace.runner.batch.CHUNK_TOKENS", 34 if "gemma" in name else 9)
        else:
            monkeypatch.setattr(type(engine.plan), "passes", lambda plan, tokens: -(-tokens // 9))
        assert error(all_logits(engine, model.prompt(engine)), model.logits) < tolerance("cpu")


@pytest.mark.parametrize("name", ["qwen35", "gemma4v"])
def test_prompts_with_images_share_a_pass(name):
    with serving(name, slots=3) as server:
        passes = watch_passes(server)
        with together(server):
            viewers = [
                Viewer(server, *parts) for parts in (["A", FIRST, "B"], ["TEXT"], [SECOND, "C", THIRD])
            ]
        for viewer in viewers:
            viewer.end()
    assert len(passes[0]) == 3
    assert_right(name, *viewers)


def test_drafts_follow_an_image_and_change_nothing(monkeypatch):
    model = seeing("qwen3vl")
    monkeypatch.setattr("headrace.spec_decode.policy.DraftPolicy.prices", lambda _, limit: [1e-9] * limit)
    with serving("qwen3vl", spec_type="draft-simple,ngram-simple", spec_draft_model=model.path) as server:
        viewer = Viewer(
            server, "ABAB", FIRST, "ABAB", FIRST, tokens=40, sampling=SamplingParams(temperature=0)
        )
        assert viewer.end().drafted
    assert_right("qwen3vl", viewer)


def test_the_encoder_borrows_the_expert_cache_and_takes_nothing_from_text():
    model = seeing("glm5v")
    with model.load(products="fp16") as engine:
        vram = engine.plan.arena_bytes - engine.plan.footprint.expert_bytes // 2
    with model.load(products="fp16", vram=vram, mmproj=False) as engine:
        plain = engine.plan
    with model.load(products="fp16", vram=vram) as engine:
        assert engine.plan.offloads and engine.plan.encoder_bytes
        assert (engine.plan.cache_bytes, engine.plan.kept_bytes) == (plain.cache_bytes, plain.kept_bytes)
        text = engine.logits(range(3, 60))
        assert error(all_logits(engine, model.prompt(engine)), model.logits) < tolerance("cpu")
        assert torch.equal(engine.logits(range(3, 60)), text)


def test_images_shrink_where_memory_is_short(caplog):
    with (model := seeing("qwen3vl")).load(mmproj=False) as engine:
        vram = engine.plan.arena_bytes + (1 << 20)
    with caplog.at_level("INFO"), model.load(vram=vram, image_max_tokens=16384) as engine:
        assert 64 < engine.images.tokens.most < 16384 and "no room for more" in caplog.text
        prompt = prompt_of(engine, picture((6000, 3000), format="JPEG"))
        assert engine.runner.image_encoder(prompt.images[0].tile).shape[1] > engine.images.tokens.most * 0.8


def test_a_negative_id_is_no_image():
    with serving("qwen3vl") as server:
        ids, images = prompt_of(server.engine, "A", FIRST, "B")
        with pytest.raises(HeadraceError, match="token id -7 is outside"):
            Client(server, [*ids, -7], images=images)


def test_images_whose_first_ids_collide_do_not_match():
    assert common_prefix_length([5, 6, -9, -8, -7, 4], [5, 6, -9, -8, -1, 4]) == 2
    assert common_prefix_length([5, 6, -9, -8, 3], [5, 6, -9, -8, 4]) == 4


@pytest.mark.parametrize("name", ["qwen35", "gemma4v"])
def test_on_a_fake_gpu_the_encoder_waits_for_its_weights_and_no_graph_skips_an_image(name, monkeypatch):
    model, gpu = seeing(name), FakeGpu(monkeypatch)
    monkeypatch.setattr(loader, "budgets", lambda *_: [Budget("the test", 1 << 26)])
    vision = VisionConfig(True, *model.variant.tokens)
    config = EngineConfig(model=ModelConfig(128), offload=OffloadConfig(cpu_share=0), vision=vision)
    with loader.load_file(model.path, gpu.backend, config, silent) as engine:
        engine.logits(range(3, 3 + len(model.ids)))  # a graph of the same shape
        replays = gpu.replays
        assert replays and error(all_logits(engine, model.prompt(engine)), model.logits) < tolerance("cpu")
        assert gpu.replays == replays


def test_replies_go_on_while_an_image_is_decoded(monkeypatch):
    with serving("qwen35", slots=2) as server:
        processor, decoded = server.engine.images, threading.Event()
        pixels = processor.pixels
        monkeypatch.setattr(processor, "pixels", lambda tile: decoded.wait(PATIENCE) and pixels(tile))
        talker = Viewer(server, "TEXT", tokens=300)
        while not isinstance(talker.events.get(timeout=PATIENCE), Token):
            pass
        viewer = Viewer(server, "A", FIRST, "B")
        talker.end()
        assert not viewer.state.output.generated
        decoded.set()
        viewer.end()
