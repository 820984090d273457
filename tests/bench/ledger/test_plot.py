from xml.etree import ElementTree

import numpy as np
import pytest

from headrace.bench.ledger import plot


def parts(svg, tag):
    return list(ElementTree.fromstring(svg).iterfind(f"{{*}}{tag}"))


def test_points_lie_at_their_ticks_on_logarithmic_axes():
    svg = plot.line_plot({"a <b> & \0c": [(100_000, 10), (1000, 50), (10_000, 20)]})
    texts = {text.text: (float(text.get("x")), float(text.get("y"))) for text in parts(svg, "text")}
    line = next(line for line in parts(svg, "polyline") if line.get("stroke") == plot.COLORS[0])
    xs, ys = np.array([point.split(",") for point in line.get("points").split()], float).T
    assert list(xs) == [texts[tick][0] for tick in ("1,000", "10,000", "100,000")]
    assert ys + 4 == pytest.approx([texts[tick][1] for tick in ("50", "20", "10")])
    assert xs[1] == pytest.approx(xs.mean(), abs=0.1) and ys[0] < ys[1] < ys[2]
    assert "a <b> &  c" in texts


@pytest.mark.parametrize("values", [[1], [512, 513], [0.03, 0.5], [1e-9, 1e15]])
def test_any_range_has_a_few_ticks(values):
    assert 2 <= len(plot._Axis(values, 0, 1).ticks) <= 11


def test_bars_start_at_zero():
    short, long = (float(bar.get("width")) for bar in parts(plot.bar_plot([("a", 1), ("b", 4)]), "rect"))
    assert long == 4 * short


@pytest.mark.parametrize("color", [plot.TEXT_COLOR, *plot.COLORS])
def test_colors_have_wcags_contrast_on_light_and_dark_pages(color):
    def luminance(color):
        channels = np.array(list(bytes.fromhex(color[1:]))) / 255
        linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    assert min(luminance("#ffffff") / luminance(color), luminance(color) / luminance("#0d1117")) >= 3
