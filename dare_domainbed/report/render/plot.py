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
# Okabe and Ito's colours, and then Tol's, which colour-blind readers can tell apart.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288", "#888888", "#44AA99", "#CC6677"),
)
_MARKERS = "osD^vPX<>*h"  # They serve in grey. Their count shares no factor with the colours'.
_STYLE: Any = {"font.size": 9, "pdf.fonttype": 42, "svg.hashsalt": "dare", "text.parse_math": False}
_USUAL_ROWS = (
    *("DARE", "ERM-probe", "ERM", "cheating-probe", "cheating-full", "Ensemble-probe"),
    *("Adaptive-probe", "DARE-JIT", "T3A-probe", "IRM-probe", "GroupDRO-probe"),
)
_MAX_PIXELS = 30_000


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
    n_styles, found = len(_COLOURS) * len(_MARKERS), {}
    for label in sorted(labels):
        if label in _USUAL_ROWS:
            found[label] = _USUAL_ROWS.index(label)
            continue
        spare = range(len(_USUAL_ROWS), n_styles)
        start = zlib.crc32(label.encode(errors="replace")) % len(spare)
        free = (one for one in (*spare[start:], *spare[:start]) if one not in found.values())
        found[label] = next(free, spare[start])
    return found


def _draw(axes: Any, panel: Panel) -> None:
    handles, identities = [], [panel.identities.get(label, label) for label in panel.series]
    kept = styles(identities)
    for place, estimates in enumerate(panel.series.values()):
        shift = 0.7 * ((place + 0.5) / len(panel.series) - 0.5)
        style = place if panel.positions else kept[identities[place]]
        handles.append(
            axes.errorbar(
                panel.positions or [tick + shift for tick in range(len(panel.ticks))],
                [math.nan if e.mean is None else e.mean for e in estimates],
                [math.nan if e.stderr is None else e.stderr for e in estimates],
                color=_COLOURS[style % len(_COLOURS)],
                marker=_MARKERS[style % len(_MARKERS)],
                linestyle="-" if panel.positions else "",
                markersize=4.5,
                linewidth=1.1,
                capsize=2,
            )
        )
    if panel.positions:
        axes.set_xscale("symlog", linthresh=min(filter(None, panel.positions), default=1))
        axes.minorticks_off()
    else:
        for tick in range(0, len(panel.ticks), 2):
            axes.axvspan(tick - 0.5, tick + 0.5, color="0.95", linewidth=0, zorder=0)
        axes.set_xlim(-0.5, len(panel.ticks) - 0.5)
    slant = {"rotation": 25, "ha": "right"} if sum(map(len, panel.ticks)) > 60 else {}
    axes.set_xticks(
        panel.positions or range(len(panel.ticks)), [*map(one_line, panel.ticks)], **slant
    )
    axes.set(xlabel=panel.axis, ylabel=panel.measure)
    axes.set_title(one_line(panel.title), loc="left", fontsize=10)
    axes.grid(axis="y", color="0.85", linewidth=0.5)
    axes.spines[["top", "right"]].set_visible(False)
    labels = [textwrap.fill(label, 32) for label in panel.series]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def figure_bytes(panels: Sequence[Panel], suffix: str) -> bytes:
    import matplotlib  # Slow to import, and most reports have no plot.
    from matplotlib.figure import Figure

    lines = [sum(len(textwrap.wrap(label, 32)) for label in panel.series) for panel in panels]
    heights = [max(2.8, 0.9 + 0.2 * count) for count in lines]
    points = max(len(p.series) * len(p.ticks) for p in panels if not p.positions)
    with matplotlib.rc_context(_STYLE):
        figure = Figure((min(max(7.5, 2.5 + points / 12), 24), sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, panel in zip(grid[:, 0], panels, strict=True):
            _draw(axes, panel)
        output = io.BytesIO()
        undated: Any = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
        dpi = min(200, _MAX_PIXELS / sum(heights))
        figure.savefig(output, format=suffix, dpi=dpi, metadata={**undated[suffix]})
    return output.getvalue()
