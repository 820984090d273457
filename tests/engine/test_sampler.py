"""Each setting alone. tests/server compares whole seeded replies with llama-server's."""

import math
from collections import Counter
from pathlib import Path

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
from headrace.formats.metadata import Metadata
from headrace.kernels.reference import Kernels
from headrace.runner.logits import Logits

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0}
LOGITS = torch.tensor([0.15, 0.4, 0.04, 0.3, 0.1, 0.01]).log()


def with_block_maxima(values):
    logits = Logits.empty(1, len(values))
    logits.copy_from(Kernels(), values[None].float())
    return logits[0]


def bans(tokens):
    return dict.fromkeys(tokens, -math.inf)


def draws(logits, count, banned=(), **settings):
    sampler, row = Sampler(SamplingParams(**OFF | settings), bans(banned)), with_block_maxima(logits)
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


@pytest.mark.parametrize(("penalty", "bias"), [(0, 0), (9, 0), (-3, 0), (0, 3), (9, -1)])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 5}, {"top_k": 40}, {"top_k": 1000}])
def test_a_shortlist_draws_what_the_whole_vocabulary_does(settings, penalty, bias):
    """With ties, and with the best tokens banned or penalized."""
    values = torch.randn(20_001, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    values[-1] = 4
    row, order = with_block_maxima(values), values.argsort(descending=True).tolist()
    history, sampling = (
        order[2:30] + order[500:520],
        SamplingParams(**OFF | settings, presence_penalty=penalty),
    )
    short, whole = (Sampler(sampling, bans(order[:2]) | {order[900]: bias}) for _ in range(2))
    for _ in range(30):
        assert short.sample(row, history) == whole.sample(row, history, np.arange(len(values)))


def highest(values, count):
    """What the runner returns in place of the row. Ties go to the lower id."""
    ids = values.argsort(descending=True, stable=True)[:count].sort().values
    return Logits(values[ids].numpy(), values[ids].numpy(), ids.int().numpy())


def test_the_runner_returns_the_highest_logits():
    values = torch.randn(1, 20_001, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    (top := Logits.empty(1, 0, top_k_only=True)).copy_from(Kernels(), values)
    assert top.ids[0].tolist() == highest(values[0], top.ids.shape[1]).ids.tolist()


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("window", [2, 8, -1])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "presence_penalty": 9},
        {"top_k": 5},
        {"top_k": 5, "repeat_penalty": 9},
        {"top_k": 40, "top_p": 0.9, "frequency_penalty": 1, "presence_penalty": -0.5},
    ],
)
def test_the_logits_needed_draw_what_the_whole_row_does(settings, window, drafts):
    """The worst case: many logits tie, and the highest are the ones that are biased, repeated and drafted."""
    random, params = np.random.default_rng(0), SamplingParams(**OFF | settings, repeat_last_n=window)
    values = torch.tensor(random.normal(size=500).round(1), dtype=torch.float32)
    order = values.argsort(descending=True, stable=True).tolist()
    short, whole = (Sampler(params, {order[0]: -math.inf, order[1]: -5}) for _ in range(2))
    for _ in range(25):
        history = random.choice(order[:12], random.integers(1, 12)).tolist()
        top = highest(values, short.logits_needed(history, drafts))
        for _ in range(drafts + 1):
            assert short.sample(top, history) == whole.sample(
                with_block_maxima(values), history, np.arange(500)
            )
            history.append(next(token for token in order[2:] if token not in history))


@pytest.mark.parametrize(
    ("settings", "bias", "drafts", "needed"),
    [
        ({}, {}, 7, 40),
        ({"temperature": 0}, {1: -1, 2: -math.inf, 3: 0}, 0, 3),
        ({"repeat_penalty": 1.1}, {}, 0, 43),
        ({"repeat_penalty": 1.1}, {7: -1, 1: -1}, 0, 44),  # 7 counts once
        ({"repeat_penalty": 1.1}, {}, 2, 45),
        ({"repeat_penalty": 1.1, "repeat_last_n": 2}, {}, 0, 41),
        ({"repeat_penalty": 1.1, "repeat_last_n": 2}, {}, 7, 42),
        ({"presence_penalty": -1, "repeat_last_n": 0}, {}, 0, 40),
        ({"presence_penalty": 1, "frequency_penalty": -0.01}, {}, 0, 43),
        ({"presence_penalty": 1, "frequency_penalty": -0.02}, {}, 0, math.inf),  # from 51 repeats on
        ({"presence_penalty": -1}, {}, 0, math.inf),
        ({"repeat_penalty": 0.9}, {}, 0, math.inf),
        ({}, {1: 0.1}, 0, math.inf),
        ({"top_k": 0}, {}, 0, math.inf),
    ],
)
def test_no_more_logits_are_asked_for_than_can_matter(settings, bias, drafts, needed):
    assert Sampler(SamplingParams(**settings), bias).logits_needed([7, 8, 7, 9, 9], drafts) == needed


def test_flags_come_before_the_file_and_a_bad_value_in_it_is_passed_over(caplog):
    suggested = {"temp": float(np.float32(0.6)), "top_k": 20, "top_p": 7.0, "penalty_last_n": 8, "min_p": 0.5}
    metadata = Metadata(Path("a.gguf"), {f"general.sampling.{key}": one for key, one in suggested.items()})
    expected = SamplingParams(temperature=0.6, top_k=20, repeat_last_n=8, min_p=0)
    assert SamplingParams.for_model(metadata, min_p=0) == expected
    assert "general.sampling.top_p is ignored" in caplog.text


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
