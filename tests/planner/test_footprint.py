import pytest
from support.paper import on_paper


@pytest.mark.parametrize(
    ("name", "per_token", "per_sequence"),
    [
        ("qwen3moe-30b", 48 * 2 * 4 * 128 * 2, 0),
        (
            "qwen35moe-35b",
            10 * 2 * 2 * 256 * 2,
            30 * 4 * (32 * 128 * 128 + 3 * 8192),
        ),  # 30 of 40 are recurrent
        ("gpt-oss-120b", 18 * 2 * 8 * 64 * 2, 18 * 2 * 8 * 64 * 2 * (128 + 256)),  # 18 of 36 see 128 tokens
        ("glm47-flash", 47 * (512 + 64) * 2, 0),  # one latent serves as key and value
    ],
)
def test_state_is_that_of_the_published_shapes(name, per_token, per_sequence):
    placed = on_paper(name).memory_report()
    assert (placed["state_per_token"], placed["state_per_sequence"]) == (per_token, per_sequence)
