"""Self-contained SVG plots. They have no background, and every color reads on both white and black."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle

from headrace.bench.tables import figure, one_line

Points = Sequence[tuple[float, float]]

WIDTH = 720
SVG_START = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} '
TEXT_COLOR = "#777e87"
COLORS = ("#2f81f7", "#d9640d", "#1f9d55", "#b45fd6", "#e0487a", "#12979e", "#a3850a")
# Dash patterns and marker outlines. With the colors, they tell 21 series apart.
STYLES = (("none", "m-5,0l5,-5l5,5l-5,5z"), ("7 4", "m-3.5,-3.5h7v7h-7z"), ("2 3", "m0,-5l5,9h-10z"))

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, WIDTH - 28, 32, 300
_ROW = 20  # the height of a line of the legend, or of a bar
_MAX_LABEL = 88


def line_plot(series: Mapping[str, Points], title: str = "Prompt tokens a second") -> str:
    """Plots series of positive (prompt tokens, value) points on logarithmic axes."""
    x_axis = _Axis([x for points in series.values() for x, _ in points], _LEFT, _RIGHT)
    y_axis = _Axis([y for points in series.values() for _, y in points], _BOTTOM, _TOP)
    parts = [_text(4, 16, title, 'font-weight="bold"')]
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "Prompt tokens", 'text-anchor="middle"'))
    for tick in x_axis.ticks:
        x = x_axis.position(tick)
        parts += _grid(x, _TOP, x, _BOTTOM), _text(x, _BOTTOM + 18, f"{tick:,.9g}", 'text-anchor="middle"')
    for tick in y_axis.ticks:
        y = y_axis.position(tick)
        parts += _grid(_LEFT, y, _RIGHT, y), _text(_LEFT - 6, y + 4, f"{tick:,.9g}", 'text-anchor="end"')

    y = _BOTTOM + 42
    for (name, points), color, (dashes, marker) in zip(series.items(), cycle(COLORS), cycle(STYLES)):
        y += _ROW
        positions = [(x_axis.position(tokens), y_axis.position(value)) for tokens, value in sorted(points)]
        stroke = f'fill="none" stroke="{color}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts += [_line(positions, stroke), _line([(_LEFT, y - 4), (_LEFT + 28, y - 4)], stroke)]
        for left, top in [*positions, (_LEFT + 14, y - 4)]:
            parts.append(f'<path d="M{left:.1f},{top:.1f}{marker}" fill="{color}"/>')
        parts.append(_text(_LEFT + 36, y, name))
    return _svg(title, y + 10, parts)


def bar_plot(bars: Sequence[tuple[str, float]], title: str = "Prompt tokens a second") -> str:
    """Plots named positive values as bars, on a linear axis from zero."""
    parts, longest, y = [_text(4, 16, title, 'font-weight="bold"')], max(value for _, value in bars), 24
    for name, value in bars:
        y += 2 * _ROW
        width = (WIDTH - 80) * value / longest
        parts += [_text(4, y - _ROW, name), _text(width + 10, y - 4, figure(value))]
        parts.append(f'<rect x="4" y="{y - 15}" width="{width:.1f}" height="13" fill="{COLORS[0]}"/>')
    return _svg(title, y + 10, parts)


class _Axis:
    """A logarithmic axis, with a small margin beyond the values."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = math.log10(min(values)), math.log10(max(values))
        margin = max(0.05 * (high - low), (0.6 - (high - low)) / 2)  # wide enough for two ticks
        self._low, self._span = low - margin, high - low + 2 * margin
        self._start, self._end = start, end
        steps = (1,) if self._span > 3.5 else (1, 2, 5) if self._span > 1 else (1, 1.5, 2, 3, 5, 7)
        powers = range(math.floor(self._low), math.ceil(high + margin), math.ceil(self._span / 8))
        ticks = (step * 10.0**power for power in powers for step in steps)
        self.ticks = [tick for tick in ticks if self._low <= math.log10(tick) <= high + margin]

    def position(self, value: float) -> float:
        return self._start + (self._end - self._start) * (math.log10(value) - self._low) / self._span


def _svg(title: str, height: int, parts: list[str]) -> str:
    style = f'font-family="system-ui, sans-serif" font-size="13" fill="{TEXT_COLOR}"'
    root = f'{SVG_START}{height}" role="img" {style}>'
    return "\n".join([root, f"<title>{escape(one_line(title))}</title>", *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    shown = text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"
    return f'<text x="{x:.1f}" y="{y:.1f}"{style and " " + style}>{escape(one_line(shown))}</text>'


def _line(positions: Points, stroke: str) -> str:
    return f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in positions)}" {stroke}/>'


def _grid(x1: float, y1: float, x2: float, y2: float) -> str:
    return _line([(x1, y1), (x2, y2)], f'stroke="{TEXT_COLOR}" stroke-opacity="0.3"')
