import struct

import numpy as np
import pytest

from headrace.errors import HeadraceError
from headrace.formats.atomic import check_destination
from headrace.formats.kl_base import KL_BASE, KlBase, write_kl_base

CHUNKS = np.arange(16).reshape(2, 8)  # three scored tokens in each
VOCABULARY = 17  # odd, so that rows are padded
FIRST_ROW = 20 + 4 * 16


@pytest.fixture
def log_probs():
    logits = np.random.default_rng(0).normal(0, 8, (6, VOCABULARY))
    logits[1] = 0  # a row with no range
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@pytest.fixture
def path(tmp_path, log_probs):
    with write_kl_base(tmp_path / "base.kld", CHUNKS, VOCABULARY) as append:
        append(log_probs[:4])
        append(log_probs[4:])
    return tmp_path / "base.kld"


def test_values_return_within_half_a_level_down_to_the_floor(path, log_probs):
    base = KlBase(path)
    floored = np.maximum(log_probs, log_probs.max(axis=1, keepdims=True) - 16)
    assert (floored != log_probs).any()
    assert np.array_equal(base.chunks, CHUNKS)
    np.testing.assert_allclose(base.log_probs(1, 5), floored[1:], rtol=0, atol=8 / 65535 + 4e-6)


def patched(offset, data):
    return lambda whole: whole[:offset] + data + whole[offset + len(data) :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: b"", "not a KL base file"),
        (lambda whole: whole[:12], "not a KL base file"),
        (patched(0, b"GGUF"), "not a KL base file"),
        (lambda whole: whole[:-1], "347 bytes where its header calls for 348"),
        (lambda whole: whole + b"\0", "349 bytes"),
        (patched(8, struct.pack("<I", 0)), "chunks of 0"),
        (patched(8, struct.pack("<Iii", 2**32 - 1, 2**31 - 1, 2**31 - 1)), "348 bytes where"),
        (patched(16, struct.pack("<i", -2)), "-2 chunks"),
        (patched(24, struct.pack("<i", VOCABULARY)), "outside its vocabulary"),
        (patched(24, struct.pack("<i", -1)), "outside its vocabulary"),
        (patched(FIRST_ROW, struct.pack("<f", np.nan)), "prediction 0"),
        (patched(FIRST_ROW, struct.pack("<f", 1e38)), "prediction 0"),
        (lambda whole: whole[:-44] + bytes(44), "prediction 5"),
    ],
)
def test_damage_is_refused_by_name(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(HeadraceError, match=rf"base\.kld.*{cause}"):
        KlBase(path).log_probs(0, 6)


def test_an_interrupted_write_keeps_the_old_file(path, log_probs):
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), write_kl_base(path, CHUNKS, VOCABULARY) as append:
        append(log_probs[3:])
        raise KeyboardInterrupt
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_only_a_base_file_may_be_replaced(path):
    check_destination(path, KL_BASE)
    path.write_text("someone's only copy of a text")
    with pytest.raises(HeadraceError, match="will not overwrite"):
        check_destination(path, KL_BASE)
