import math
import random

import pytest
from support.ledgers import row

from headrace.bench.ledger.fit import fit
from headrace.bench.ledger.row import parse_row

EXPERTS, PCIE, TOKEN, ATTENTION = 40e9, 6e9, 3e-4, 2e-9


def compute(tokens):
    return TOKEN * tokens + ATTENTION * tokens**2


def chunked(tokens):
    return math.ceil(tokens / 8192) * EXPERTS / PCIE + compute(tokens)


def overlapped(tokens):
    return max(EXPERTS / PCIE, compute(tokens))


def rows(seconds, lengths, **fields):
    return [parse_row(row(n, seconds(n), **{"expert_bytes": EXPERTS} | fields), "") for n in lengths]


@pytest.mark.parametrize("noise", [0, 0.003])
@pytest.mark.parametrize(
    ("seconds", "fields"), [(chunked, {"chunk_tokens": 8192}), (overlapped, {"schedule": "layer-major"})]
)
def test_every_term_is_recovered(seconds, fields, noise):
    rng, lengths = random.Random(0), [500, 2000, 8000, 9000, 24000, 48000, 100_000, 200_000]
    found = fit(rows(lambda n: seconds(n) * rng.gauss(1, noise), lengths, **fields))
    terms = found.link_bytes_per_s, found.token_s, found.attention_s
    assert terms == pytest.approx((PCIE, TOKEN, ATTENTION), rel=1e-9 + 20 * noise)
    assert found.notes == []


@pytest.mark.parametrize(
    ("seconds", "lengths", "schedule", "decided"),
    [
        (chunked, [8000], "chunked", []),
        (chunked, [8192, 32768, 65536, 131072], "chunked", ["attention_s"]),  # passes grow as tokens do
        (overlapped, [500, 2000, 8000], "layer-major", ["link_bytes_per_s"]),
        (overlapped, [48000, 100_000, 200_000, 400_000], "layer-major", ["token_s", "attention_s"]),
    ],
)
def test_a_term_that_the_points_do_not_show_is_undecided(seconds, lengths, schedule, decided):
    found = fit(rows(seconds, lengths), schedule, 8192 if schedule == "chunked" else None)
    assert [
        name for name in ("link_bytes_per_s", "token_s", "attention_s") if getattr(found, name)
    ] == decided


def test_one_slow_prompt_is_not_taken_for_slow_pcie():
    lengths = [48000, 100_000, 200_000, 400_000]
    found = fit(rows(lambda n: compute(n) * (1.2 if n == 48000 else 1), lengths), "layer-major")
    assert (found.link_bytes_per_s, found.transfer_s) == (None, None)
    assert found.token_s == pytest.approx(TOKEN)
    assert found.notes == ["only one length seems to be transfer-bound"]


def test_times_that_fall_give_no_negative_cost():
    found = fit(rows(lambda n: 10 - n / 1000, [1000, 2000, 4000, 8000], chunk_tokens=8192))
    assert (found.token_s, found.attention_s) == (None, None)
    assert found.notes == ["the schedule does not explain these times"]


def test_measured_bytes_take_precedence_over_expert_bytes():
    found = fit(rows(overlapped, [500, 2000, 8000], bytes_moved=EXPERTS / 4), "layer-major")
    assert found.link_bytes_per_s == pytest.approx(PCIE / 4)


def test_no_pcie_rate_without_a_chunk_size():
    found = fit(rows(chunked, [500, 2000, 4000, 8000]))
    assert found.link_bytes_per_s is None and found.transfer_s == pytest.approx(EXPERTS / PCIE)
