"""Small charts of curves or points, and a figure of them for a file."""

import io
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dare_domainbed.notices import one_line
from dare_domainbed.report.render.plot import COLOURS, STYLE, save_figure

# They serve in grey, and where two rows have one colour.
DASHES = ((), (5, 2), (1.5, 1.5), (6, 2, 1.5, 2), (10, 3), (3, 4))
_CHART_INCHES = (3.0, 2.3)
_LEGEND_INCHES = 2.4
_LEGEND_CHARACTERS = 28


class Series(NamedTuple):
    """One line, or one colour's points. Its place in a chart decides a line's dashes."""

    name: str
    points: Sequence[tuple[float, float]]
    style: int

    @property
    def colour(self) -> str:
        return COLOURS[self.style % len(COLOURS)]

    def finite_points(self) -> list[tuple[float, float]]:
        return [(x, y) for x, y in self.points if math.isfinite(y)]


@dataclass(frozen=True)
class Chart:
    """One pair of axes."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    is_curve: bool = False
    is_logarithmic: bool = False
    """Whether the x axis is."""
    categories: Sequence[str] = ()
    """If given, an x is a place among these."""


@dataclass(frozen=True)
class ChartGroup:
    """Lines of charts whose series have the same names, and so share a legend."""

    title: str
    lines: Sequence[Sequence[Chart]]

    @property
    def legend(self) -> Sequence[Series]:
        return self.lines[0][0].series


def dashes(place: int) -> tuple[float, ...]:
    return DASHES[place % len(DASHES)]


def _draw_curves(axes: Any, chart: Chart, dataset: str) -> None:
    for place, series in enumerate(chart.series):
        points = series.finite_points()
        axes.plot(
            [x for x, _ in points],
            [y for _, y in points],
            color=series.colour,
            dashes=dashes(place),
            linewidth=1.2,
            marker="o" if len(points) == 1 else "",
        )
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.set_title(one_line(f"{dataset}. {chart.title}"), loc="left", fontsize=9)
    axes.grid(axis="y", color="0.85", linewidth=0.5)
    axes.spines[["top", "right"]].set_visible(False)


def curves_figure(groups: Sequence[ChartGroup], suffix: str) -> bytes:
    """Draw each line of charts with its legend, as a file in one of the `PLOT_FORMATS`."""
    import matplotlib  # Slow to import, and most tables have no plot.
    from matplotlib.figure import Figure

    lines = []
    for group in groups:
        for charts in group.lines:
            lines.append((group, charts))
    n_columns = max(len(charts) for _, charts in lines)
    width, height = _CHART_INCHES
    output = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        size = (width * n_columns + _LEGEND_INCHES, height * len(lines))
        figure = Figure(size, layout="constrained")
        grid = figure.add_gridspec(len(lines), n_columns)
        for row, (group, charts) in enumerate(lines):
            for column, chart in enumerate(charts):
                axes = figure.add_subplot(grid[row, column])
                _draw_curves(axes, chart, group.title)
            labels = []
            for series in group.legend:
                labels.append(textwrap.fill(one_line(series.name), _LEGEND_CHARACTERS))
            axes.legend(axes.lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        save_figure(figure, output, suffix)
    return output.getvalue()
