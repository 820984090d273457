import math

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.vision.sizes import TokenRange, nearest_grid, padded_grid

SIDES = st.integers(1, 9000)
quickly = settings(max_examples=300, derandomize=True, deadline=None)


@quickly
@given(st.integers(50, 9000), st.integers(50, 9000))
def test_sizes_are_those_of_transformers(width, height):
    from transformers.models.glm5_next.image_processing_pil_glm5_next import smart_resize as glm
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize as qwen

    size, tokens = (width, height), TokenRange(64, 4096)
    assert nearest_grid(size, 32, tokens)[::-1] == qwen(height, width, 32, 64 * 32**2, 4096 * 32**2)
    assert padded_grid(size, 28, tokens)[1][::-1] == glm(2, height, width, 2, 28, *tokens)


@quickly
@given(SIDES, SIDES, st.integers(1, 300), st.integers(0, 300))
def test_any_image_gets_whole_tokens_and_no_more_than_the_most(width, height, least, more):
    tokens = TokenRange(least, least + more)
    scaled, canvas = padded_grid((width, height), 28, tokens)
    assert 0 < scaled.width <= canvas.width and 0 < scaled.height <= canvas.height
    for size in (nearest_grid((width, height), 28, tokens), canvas):
        assert size.width % 28 == size.height % 28 == 0
        assert 1 <= math.prod(size) // 28**2 <= tokens.most
