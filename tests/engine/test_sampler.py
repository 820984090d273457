"""Each setting alone. tests/server compares whole seeded replies with llama-server's."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from headrace.engine.sampler import Sampler, SamplingParams, top_k_indices
from headrace.errors import HeadraceError
from headrace.kernels.operands import TOP_LOGITS
from headrace.kernels.reference import Kernels
from headrace.runner.logits import Logits

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0}
LOGITS = torch.tensor([0.15, 0.4, 0.04, 0.3, 0.1, 0.01]).log()


def with_block_maxima(values):
    logits = Logits.empty(1, len(values))
    Kernels().block_max(logits.values.copy_(values), logits.peaks)
    return logits[0]


def draws(logits, count, banned=(), **settings):
    sampler, row = Sampler(SamplingParams(**OFF | settings), banned), with_block_maxima(logits)
    return [sampler.sample(row, []) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_k": 1000}, []),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"top_p": 0}, [TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"min_p": 1}, [TopKLogitsWarper(1)]),
        ({"top_k": 3, "top_p": 0.8}, [TopKLogitsWarper(3), TopPLogitsWarper(0.8)]),
        ({"min_p": 0.5, "temperature": 5}, [MinPLogitsWarper(0.5), TemperatureLogitsWarper(5.0)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(settings, warpers):
    expected = LogitsProcessorList(warpers)(None, LOGITS[None])[0].softmax(-1)
    counts = Counter(draws(LOGITS, 3000, **settings))
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / 3000 for token in range(6)] == pytest.approx(expected.tolist(), abs=0.03)


@pytest.mark.parametrize(
    ("logits", "history", "settings", "expected"),
    [
        ([4, 2.1], [0], {"repeat_penalty": 2}, 1),
        ([4, 1.9], [0, 0], {"repeat_penalty": 2}, 0),  # once, however often it came
        ([-1, -1.9], [0], {"repeat_penalty": 2}, 1),  # a negative logit is multiplied
        ([4, 2.5], [0, 0], {"presence_penalty": 1}, 0),
        ([4, 2.5], [0, 0], {"frequency_penalty": 1}, 1),
        ([4, 3, 0], [0, 2, 2], {"presence_penalty": 2, "repeat_last_n": 2}, 0),
        ([4, 3, 0], [0, 2, 2], {"presence_penalty": 2, "repeat_last_n": 3}, 1),
        ([4, 3, 0], [0] + [2] * 99, {"presence_penalty": 2, "repeat_last_n": -1}, 1),
        ([4, 3], [0], {"presence_penalty": 2, "repeat_last_n": 0}, 0),
        ([4, 3], [], {"presence_penalty": 2}, 0),
    ],
)
def test_penalties(logits, history, settings, expected):
    row = with_block_maxima(torch.tensor(logits))
    assert Sampler(SamplingParams(temperature=0, **settings)).sample(row, history) == expected
    assert row.values.tolist() == pytest.approx(logits)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-320}, {"top_k": 1}, {"top_p": 0.1}]
)
def test_a_banned_token_gives_way_to_the_next_best(settings):
    assert set(draws(LOGITS, 50, banned={1}, **settings)) == {3}


@pytest.mark.parametrize("count", [1, 40, 2500, 9999, 10_000, 20_000])
def test_top_k_indices_are_the_start_of_a_full_sort(count):
    scores = torch.randn(10_000, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    assert (
        top_k_indices(scores.numpy(), count).tolist()
        == scores.argsort(descending=True, stable=True)[:count].tolist()
    )


@pytest.mark.parametrize("penalty", [0, 9, -3])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 5}, {"top_k": 40}, {"top_k": 1000}])
def test_a_shortlist_draws_what_the_whole_vocabulary_does(settings, penalty):
    """With ties, and with the best tokens banned or penalized."""
    values = torch.randn(20_001, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    values[-1] = 4
    row, order = with_block_maxima(values), values.argsort(descending=True).tolist()
    history, sampling = (
        order[2:30] + order[500:520],
        SamplingParams(**OFF | settings, presence_penalty=penalty),
    )
    short, whole = Sampler(sampling, order[:2]), Sampler(sampling, order[:2])
    for _ in range(30):
        assert short.sample(row, history) == whole.sample(row, history, np.arange(len(values)))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 5}, {"top_k": 62, "top_p": 0.9}])
def test_the_top_logits_alone_draw_what_the_whole_vocabulary_does(settings):
    values = torch.randn(1, 20_001, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    (top := Logits.empty(1, 0, top_k_only=True)).copy_from(Kernels(), values)
    banned = values[0].topk(2).indices.tolist()
    short, whole = (Sampler(SamplingParams(**OFF | settings), banned) for _ in range(2))
    assert short.logits_needed <= TOP_LOGITS
    for _ in range(300):
        assert short.sample(top[0], []) == whole.sample(with_block_maxima(values[0]), [], np.arange(20_001))


@pytest.mark.parametrize(
    "settings", [{"top_k": 0}, {"top_k": 63}, {"temperature": 0, "presence_penalty": -1}]
)
def test_other_settings_need_more_than_the_top_logits(settings):
    assert Sampler(SamplingParams(**settings), [0, 1]).logits_needed > TOP_LOGITS


def test_a_seed_repeats_and_no_seed_does_not():
    flat = torch.zeros(1000)
    assert draws(flat, 20, seed=7) == draws(flat, 20, seed=7) != draws(flat, 20, seed=8)
    for seed in (None, -1):
        assert draws(flat, 20, seed=seed) != draws(flat, 20, seed=seed)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[
            ("temperature", math.nan),
            ("temperature", math.inf),
            ("temperature", "hot"),
            ("temperature", 10**400),
        ],
        *[("top_p", 1.5), ("min_p", -0.1), ("repeat_penalty", 0), ("presence_penalty", 1e300)],
        *[("top_k", 1.5), ("repeat_last_n", -2), ("seed", "x")],
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(HeadraceError, match=f"{name} must be"):
        SamplingParams(**{name: value})
