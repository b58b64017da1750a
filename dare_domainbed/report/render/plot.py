"""Means with error bars, one panel for each comparison."""

import io
import math
import textwrap
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dare_domainbed.notices import one_line
from dare_domainbed.report.statistics import Estimate

PLOT_FORMATS = ("pdf", "png", "svg")
# Two sets of colours that colour-blind readers can tell apart.
_OKABE_AND_ITO = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_TOL = ("#882255", "#999933", "#332288", "#888888", "#44AA99", "#CC6677")
COLOURS = _OKABE_AND_ITO + _TOL
_MARKERS = "osD^vPX<>*h"  # They serve in grey. Their count shares no factor with the colours'.
STYLE: Any = {"font.size": 9, "pdf.fonttype": 42, "svg.hashsalt": "dare", "text.parse_math": False}
# These have the first styles, in this order.
_USUAL_ROWS = (
    "DARE",
    "ERM-probe",
    "ERM",
    "cheating-probe",
    "cheating-full",
    "Ensemble-probe",
    "Adaptive-probe",
    "DARE-JIT",
    "T3A-probe",
    "IRM-probe",
    "GroupDRO-probe",
)
# Without a date, the same results give the same file.
_UNDATED: Any = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_SPREAD = 0.7  # The share of the space between two ticks that one tick's points take.
_LEGEND_WIDTH = 32  # In characters.
_MOST_LEVEL_CHARACTERS = 60  # Longer tick labels would overlap, so they are slanted.
_DPI = 200
_MAX_PIXELS = 30_000  # Along a side, well within what matplotlib can draw.


@dataclass(frozen=True)
class Panel:
    """One pair of axes."""

    title: str
    axis: str
    ticks: Sequence[str]
    series: Mapping[str, Sequence[Estimate]]
    positions: Sequence[float] | None = None
    """Where the ticks lie on a logarithmic axis. With these, each series is a curve."""
    measure: str = "Accuracy (%)"
    identities: Mapping[str, str] = field(default_factory=dict)
    """What decides a series' colour and marker, where that is not its name."""


def styles(labels: Iterable[str]) -> dict[str, int]:
    """Give a row the same colour and marker in every plot, whichever rows stand beside it.

    Only where two rows of one plot would share both does one of them give way.
    """
    spare = range(len(_USUAL_ROWS), len(COLOURS) * len(_MARKERS))
    found: dict[str, int] = {}
    for label in sorted(labels):
        if label in _USUAL_ROWS:
            found[label] = _USUAL_ROWS.index(label)
            continue
        start = zlib.crc32(label.encode(errors="replace")) % len(spare)
        in_turn = [*spare[start:], *spare[:start]]
        free = [style for style in in_turn if style not in found.values()]
        found[label] = free[0] if free else spare[start]
    return found


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def _draw_series(axes: Any, panel: Panel) -> list[Any]:
    """Draw each series as a curve, or as points beside each tick. Give the legend's handles."""
    identities = [panel.identities.get(label, label) for label in panel.series]
    style_of = styles(identities)
    handles = []
    for place, estimates in enumerate(panel.series.values()):
        if panel.positions:
            style = place
            x = panel.positions
        else:
            style = style_of[identities[place]]
            shift = _SPREAD * ((place + 0.5) / len(panel.series) - 0.5)
            x = [tick + shift for tick in range(len(panel.ticks))]
        handle = axes.errorbar(
            x,
            [_or_nan(estimate.mean) for estimate in estimates],
            [_or_nan(estimate.stderr) for estimate in estimates],
            color=COLOURS[style % len(COLOURS)],
            marker=_MARKERS[style % len(_MARKERS)],
            linestyle="-" if panel.positions else "",
            markersize=4.5,
            linewidth=1.1,
            capsize=2,
        )
        handles.append(handle)
    return handles


def _draw_ticks(axes: Any, panel: Panel) -> None:
    """Lay out the x axis: logarithmic for curves, and otherwise with every other tick shaded."""
    if panel.positions:
        axes.set_xscale("symlog", linthresh=min(filter(None, panel.positions), default=1))
        axes.minorticks_off()
    else:
        for tick in range(0, len(panel.ticks), 2):
            axes.axvspan(tick - 0.5, tick + 0.5, color="0.95", linewidth=0, zorder=0)
        axes.set_xlim(-0.5, len(panel.ticks) - 0.5)
    positions = panel.positions or range(len(panel.ticks))
    labels = [one_line(tick) for tick in panel.ticks]
    if sum(map(len, labels)) > _MOST_LEVEL_CHARACTERS:
        axes.set_xticks(positions, labels, rotation=25, ha="right")
    else:
        axes.set_xticks(positions, labels)


def _draw(axes: Any, panel: Panel) -> None:
    handles = _draw_series(axes, panel)
    _draw_ticks(axes, panel)
    axes.set(xlabel=panel.axis, ylabel=panel.measure)
    axes.set_title(one_line(panel.title), loc="left", fontsize=10)
    axes.grid(axis="y", color="0.85", linewidth=0.5)
    axes.spines[["top", "right"]].set_visible(False)
    labels = [textwrap.fill(label, _LEGEND_WIDTH) for label in panel.series]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _height(panel: Panel) -> float:
    """Give inches enough for the panel's legend."""
    n_lines = sum(len(textwrap.wrap(label, _LEGEND_WIDTH)) for label in panel.series)
    return max(2.8, 0.9 + 0.2 * n_lines)


def _width(panels: Sequence[Panel]) -> float:
    """Give inches enough to keep the points of the fullest panel apart, within reason."""
    n_points = max(len(panel.series) * len(panel.ticks) for panel in panels if not panel.positions)
    return min(max(7.5, 2.5 + n_points / 12), 24)


def save_figure(figure: Any, output: io.BytesIO, suffix: str) -> None:
    """Write a figure in one of the `PLOT_FORMATS`, with fewer dots to the inch if it is huge."""
    dpi = min(_DPI, _MAX_PIXELS / max(figure.get_size_inches()))
    figure.savefig(output, format=suffix, dpi=dpi, metadata=dict(_UNDATED[suffix]))


def figure_bytes(panels: Sequence[Panel], suffix: str) -> bytes:
    """Draw the panels one above another, as a file in one of the `PLOT_FORMATS`."""
    import matplotlib  # Slow to import, and most reports have no plot.
    from matplotlib.figure import Figure

    heights = [_height(panel) for panel in panels]
    output = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure = Figure((_width(panels), sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, panel in zip(grid[:, 0], panels, strict=True):
            _draw(axes, panel)
        save_figure(figure, output, suffix)
    return output.getvalue()
