"""Norms and rotations in native code."""

from torch import Tensor

from headrace.kernels.cpu.assembly import FLOAT, Code, Size, native
from headrace.kernels.cpu.crew import Call, Crew, are_rows, pitch
from headrace.kernels.cpu.floats import Floats, Variable, applied, lanes_for, real, total_of
from headrace.kernels.cpu.tracing import Values


def rms_norm(
    crew: Crew, x: Tensor, weight: Tensor | None, epsilon: float, out: Tensor,
    before: Tensor | None = None, after: Tensor | None = None,
) -> list[Call]:  # fmt: skip
    if before is not None or after is not None or not are_rows(x, weight, out):
        return []
    width = x.shape[-1]
    x, out, weights = x.view(-1, width), out.view(-1, width), 0 if weight is None else weight.numel()
    arguments = x, pitch(x), x.shape[0], width, weight, weights, float(epsilon), out, pitch(out)
    return [crew.alone(_normalise(lanes_for(width)), *arguments)]


def rotate(
    crew: Crew, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool
) -> list[Call]:
    if not are_rows(x, frequencies):
        return []
    (tokens, heads, _), pairs = x.shape, frequencies.numel()
    spacing = (2, 1) if adjacent else (1, pairs)
    rows = x, pitch(x), pitch(x, 1), tokens, heads
    return [crew.alone(_rotate(), *rows, positions, frequencies, pairs, float(gain), *spacing)]


@native
def _normalise(
    lanes: int, code: Code, x: Size, x_pitch: Size, rows: Size, width: Size,
    weight: Size, weights: Size, epsilon: Size, out: Size, out_pitch: Size,
) -> None:  # fmt: skip
    with code.loop(rows) as row:
        inputs, outputs = Floats(x + row * x_pitch, lanes), Floats(out + row * out_pitch, lanes)
        squares = Variable(code, 0.0, lanes)
        with code.loop(width, lanes) as column:
            squares.values += inputs[column] * inputs[column]
        size = applied("llvm.sqrt.f32", total_of(squares.values) / _as_real(width) + real(epsilon))
        with code.loop(width, lanes) as column:
            outputs[column] = inputs[column] / size
        with code.when(weights > 0):
            own = Floats(weight + row * width % weights * 4, lanes)
            with code.loop(width, lanes) as column:
                outputs[column] *= own[column]


@native
def _rotate(
    code: Code, x: Size, token_pitch: Size, head_pitch: Size, tokens: Size, heads: Size,
    positions: Size, frequencies: Size, pairs: Size, gain: Size, step: Size, apart: Size,
) -> None:  # fmt: skip
    """Pairs begin every `step` values, and the two of a pair lie `apart`."""
    with code.loop(tokens) as token, code.loop(pairs) as pair:
        angle = _as_real(positions[token]) * Floats(frequencies)[pair]
        cos, sin = (applied(f"llvm.{name}.f32", angle) * real(gain) for name in ("cos", "sin"))
        with code.loop(heads) as head:
            own = Floats(x + token * token_pitch + head * head_pitch + pair * step * 4)
            a, b = own[0], own[apart]
            own[0], own[apart] = a * cos - b * sin, a * sin + b * cos


def _as_real(count: Size) -> Values:
    return Values(count.code, count.value).converted("sitofp", FLOAT)
