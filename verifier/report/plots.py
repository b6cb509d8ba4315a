"""The plots of a comparison, as SVG. A time is infinite where the run was not solved."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from verifier.arrays import Floats
from verifier.report.statistics import VIRTUAL_BEST

type Series = Sequence[tuple[str, Sequence[float]]]  # the name and the seconds of each variant
_MIN_SECONDS = 1e-4  # a log scale cannot show 0
_MAX_PANELS = 24
# Okabe and Ito's colour-blind-safe palette.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F"
_DASHES = "-", "--", "-."
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a dollar sign in a name is literal text
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "vesper",
    "font.size": 9,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts render the text
        yield Figure(figsize=(width, height), layout="constrained")


def draw_cactus_plot(series: Series) -> str:
    """Plot, for each variant in `series`, the time of its n-th fastest solved run."""
    with create_figure(6, 3.8) as figure:
        axes = figure.subplots()
        for index, (name, times) in enumerate(series):
            solved = np.sort(_select_finite(_clamp_seconds(times)))
            marker = "." if len(solved) <= 60 else None
            axes.plot(
                np.arange(len(solved)) + 1, solved, marker=marker, **_get_line_style(index, name)
            )
        if not any(len(_select_finite(_clamp_seconds(times))) for _, times in series):
            axes.set(xlim=(0, 1), ylim=(0.1, 10))
        axes.set(xlabel="runs solved", ylabel="seconds for each", yscale="log")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _set_decimal_ticks(axes.yaxis)
        return render_svg(figure, axes, series)


def draw_performance_profile(series: Series) -> str:
    """Plot the Dolan-Moré profile: the percentage solved within a factor of the best time."""
    times = np.array([_clamp_seconds(variant_times) for _, variant_times in series])
    with np.errstate(invalid="ignore"):
        ratios = times / times.min(axis=0)
    max_factor = 1.2 * _select_finite(ratios).max(initial=2)
    with create_figure(6, 3.8) as figure:
        axes = figure.subplots()
        for index, ((name, _), variant_ratios) in enumerate(zip(series, ratios, strict=True)):
            solved = np.sort(_select_finite(variant_ratios))
            factors = np.unique(np.r_[1, solved, max_factor])
            percentages = 100 * np.searchsorted(solved, factors, side="right") / len(variant_ratios)
            axes.step(factors, percentages, where="post", **_get_line_style(index, name))
        axes.set(xscale="log", xlim=(1, max_factor), ylim=(0, 102))
        axes.set(xlabel="factor of the fastest variant's time", ylabel="% of runs solved within it")
        _set_decimal_ticks(axes.xaxis)
        return render_svg(figure, axes, series)


def draw_scatter_plots(series: Series) -> str:
    """Plot the times of each variant in `series` against those of the first variant."""
    baseline, base_times = series[0]
    others = series[1 : _MAX_PANELS + 1]
    solved = _select_finite(np.array([_clamp_seconds(times) for _, times in series]))
    low = float(solved.min()) / 1.5 if len(solved) else 0.1
    high = float(solved.max()) * 1.5 if len(solved) else 10
    column_count = 2 if len(others) == 4 else min(len(others), 3)
    row_count = math.ceil(len(others) / column_count)
    with create_figure(3.6 * column_count, 3.5 * row_count) as figure:
        for index, (name, times) in enumerate(others, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            x, y = (np.minimum(_clamp_seconds(values), high) for values in (base_times, times))
            axes.plot([low, high], [low, high], color="0.6", linewidth=0.8)
            axes.plot([low, high, high], [high, high, low], ":", color="0.3", linewidth=0.8)
            axes.scatter(
                x, y, s=14, alpha=0.7, color=_get_line_style(index, name)["color"], linewidths=0
            )
            limits = low, 1.2 * high
            axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
            axes.set(xlabel=_wrap_label(f"{baseline} (s)"), ylabel=_wrap_label(f"{name} (s)"))
            _set_decimal_ticks(axes.xaxis)
            _set_decimal_ticks(axes.yaxis)
        return render_svg(figure)


def _clamp_seconds(times: Sequence[float]) -> Floats:
    return np.array([max(seconds, _MIN_SECONDS) for seconds in times], float)


def _select_finite(values: Floats) -> Floats:
    return values[np.isfinite(values)]


def _wrap_label(label: str, width: int = 42) -> str:
    return textwrap.fill(label, width, max_lines=3, placeholder="...")


def _get_line_style(index: int, name: str) -> dict[str, Any]:
    if name == VIRTUAL_BEST:
        return {"color": "black", "linestyle": ":", "linewidth": 1.2}
    dash_index, colour_index = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour_index], "linestyle": _DASHES[dash_index % len(_DASHES)]}


def _set_decimal_ticks(axis: Any) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def render_svg(figure: Figure, axes: Axes | None = None, series: Series = ()) -> str:
    """Return `figure` as SVG. If `axes` is passed, add a legend of its lines, one per `series`."""
    if axes:
        names = [_wrap_label(name, 80) for name, _ in series]
        column_count = max(1, min(4, 90 // (max(map(len, names), default=0) + 8)))
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(names) / column_count))
        figure.legend(
            axes.lines, names, loc="outside lower center", ncols=column_count, frameon=False
        )
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
