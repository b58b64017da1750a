"""Charts as SVG inside a page.

A large sweep has a thousand charts. Written here, one takes a few kB and a millisecond, where
matplotlib's takes tens of each.
"""

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from dare_domainbed.notices import one_line
from dare_domainbed.report.render.charts import Chart, ChartGroup, Series, dashes

# The picture, and the edges of the area in which points lie, in pixels.
_WIDTH, _HEIGHT = 260, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 240, 22, 152
_INSET = 5  # It keeps points off the axes.
_MOST_TICKS = 4
_CHARACTERS_ACROSS = 34  # So many fit below a chart.
STYLE = """
.charts { display: flex; flex-wrap: wrap }
.charts svg { font-size: 11px; text-anchor: middle }
.charts .y { text-anchor: end }
svg.key { vertical-align: middle; margin-right: .3em }
.charts path, .key path { fill: none }
.grid { stroke: #ddd }
.dots { stroke-width: 5; stroke-linecap: round; opacity: .65 }
.curve { stroke-width: 1.6 }
.key .dots { stroke-width: 8 }
.legend span { display: inline-block; margin-right: 1.2em }
"""


def _text(text: str, longest: int | None = None) -> str:
    text = one_line(text)
    if longest and len(text) > longest:
        text = text[: max(longest - 1, 1)] + "…"
    return html.escape(text)


class _Axis(NamedTuple):
    """The range of an axis, and the label at each tick."""

    low: float
    high: float
    ticks: dict[float, str]

    def pixel(self, value: float, start: int, end: int) -> int:
        return round(start + (end - start) * (value - self.low) / (self.high - self.low))


def _linear_axis(values: Sequence[float]) -> _Axis:
    from matplotlib.ticker import MaxNLocator  # Slow to import, and only HTML has charts.

    low, high = min(values, default=0), max(values, default=1)
    if math.isclose(low, high):
        margin = abs(low) / 100 or 1
        low, high = low - margin, high + margin
    are_whole = all(float(value).is_integer() for value in values)
    locator = MaxNLocator(_MOST_TICKS, steps=[1, 2, 2.5, 5, 10], integer=are_whole)
    ticks = {}
    for tick in locator.tick_values(low, high):
        if low <= tick <= high:
            ticks[tick] = f"{tick:.5g}"
    return _Axis(low, high, ticks)


def _logarithmic_axis(exponents: Sequence[float]) -> _Axis:
    """Give an axis from one power of ten to another."""
    low, high = math.floor(min(exponents)), math.ceil(max(exponents))
    stride = math.ceil((high - low) / _MOST_TICKS)
    ticks: dict[float, str] = {}
    for exponent in range(low, high + 1, stride):
        ticks[exponent] = f"{10.0**exponent:g}" if low > -3 and high < 4 else f"1e{exponent}"
    return _Axis(low, high, ticks)


def _points(series: Series, chart: Chart) -> list[tuple[float, float]]:
    if chart.is_logarithmic:
        return [(math.log10(x), y) for x, y in series.finite_points()]
    return series.finite_points()


def _x_axis(chart: Chart) -> _Axis:
    if chart.categories:
        return _Axis(-0.5, len(chart.categories) - 0.5, dict(enumerate(chart.categories)))
    values = []
    for series in chart.series:
        values += [x for x, _ in _points(series, chart)]
    return _logarithmic_axis(values) if chart.is_logarithmic else _linear_axis(values)


def _y_axis(chart: Chart) -> _Axis:
    values = []
    for series in chart.series:
        values += [y for _, y in series.finite_points()]
    return _linear_axis(values)


def _x_pixel(axis: _Axis, value: float) -> int:
    return axis.pixel(value, _LEFT + _INSET, _RIGHT)


def _y_pixel(axis: _Axis, value: float) -> int:
    return axis.pixel(value, _BOTTOM - _INSET, _TOP)


def _frame(chart: Chart, x_axis: _Axis, y_axis: _Axis) -> list[str]:
    """Give the grid, the axes and all text."""
    middle = (_LEFT + _RIGHT) // 2
    grid = ""
    parts = []
    for tick, label in y_axis.ticks.items():
        y = _y_pixel(y_axis, tick)
        grid += f"M{_LEFT} {y}H{_RIGHT}"
        parts.append(f'<text class="y" x="{_LEFT - 4}" y="{y + 4}">{label}</text>')
    longest = _CHARACTERS_ACROSS // len(chart.categories) if chart.categories else None
    for tick, label in x_axis.ticks.items():
        x = _x_pixel(x_axis, tick)
        grid += f"M{x} {_TOP}V{_BOTTOM}"
        parts.append(f'<text x="{x}" y="{_BOTTOM + 14}">{_text(label, longest)}</text>')
    title = _text(chart.title, _CHARACTERS_ACROSS)
    x_label = _text(chart.x_label, _CHARACTERS_ACROSS)
    return [
        f'<path class="grid" d="{grid}"/>',
        f'<path stroke="#555" d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>',
        *parts,
        f'<text x="{middle}" y="13" font-weight="600">{title}</text>',
        f'<text x="{middle}" y="{_HEIGHT - 8}">{x_label}</text>',
        f'<text transform="translate(10 {(_TOP + _BOTTOM) // 2})rotate(-90)">'
        f"{_text(chart.y_label)}</text>",
    ]


def _mark(pixels: Sequence[str], series: Series, place: int, is_curve: bool) -> str:
    """Give a line through these pixels, or a dot at each, in the style of a series."""
    if is_curve and len(pixels) > 1:
        pattern = " ".join(map(str, dashes(place))) or "none"
        style = f'class="curve" stroke-dasharray="{pattern}"'
        path = "M" + " ".join(pixels)
    else:
        style = 'class="dots"'
        path = "".join(f"M{pixel}h0" for pixel in pixels)
    return f'<path {style} stroke="{series.colour}" d="{path}"/>'


def _chart(chart: Chart) -> str:
    x_axis = _x_axis(chart)
    y_axis = _y_axis(chart)
    parts = _frame(chart, x_axis, y_axis)
    for place, series in enumerate(chart.series):
        # Points that fall on one pixel are written once, which bounds a chart's size.
        pixels: dict[str, None] = {}
        for x, y in _points(series, chart):
            pixels[f"{_x_pixel(x_axis, x)} {_y_pixel(y_axis, y)}"] = None
        if pixels:
            parts.append(_mark(list(pixels), series, place, chart.is_curve))
    label = _text(f"{chart.y_label} against {chart.x_label}. {chart.title}".strip())
    start = f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img" aria-label="{label}">'
    return start + "".join(parts) + "</svg>"


def group_html(group: ChartGroup) -> str:
    """Give a group's legend, and then each line of its charts."""
    is_curve = group.lines[0][0].is_curve
    keys = []
    for place, series in enumerate(group.legend):
        mark = _mark(["0 5", "26 5"] if is_curve else ["20 5"], series, place, is_curve)
        keys.append(
            f'<span><svg class="key" width="26" height="10">{mark}</svg>{_text(series.name)}</span>'
        )
    lines = [f'<p class="legend">{"".join(keys)}</p>']
    for charts in group.lines:
        lines.append(f'<div class="charts">{"".join(map(_chart, charts))}</div>')
    return "\n".join(lines)
