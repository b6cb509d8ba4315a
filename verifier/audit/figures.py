"""The plots in an audit's report, as SVG."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from verifier.arrays import Floats
from verifier.audit.query import Trace
from verifier.audit.regions import RegionMap
from verifier.audit.signals import SystemDescription
from verifier.audit.tube import Tube
from verifier.report.plots import create_figure, render_svg

# From Okabe and Ito's colours. They differ in lightness too, for printing in grey.
_SAFE_COLOUR = "#BFE3F7"
_UNSAFE_COLOUR = "#D55E00"
_UNDECIDED_COLOUR = "#6E6E6E"
_SIMULATION_COLOUR = "#0072B2"
_MAX_PANELS = 12
_MAX_COLUMNS = 3
_MIN_OPACITY = 0.4
_MAX_MARKERS = 25  # along one edge of a panel
_MAX_PLOTTED_MAGNITUDE = 1e100  # a diverging run overflows the axes' arithmetic


def draw_map(regions: RegionMap, trace: Trace | None, system: SystemDescription) -> str:
    is_one_dimensional = len(regions.axes) == 1
    left, right = regions.box[regions.axes[0]]
    bottom, top = (-1, 1) if is_one_dimensional else regions.box[regions.axes[1]]
    with create_figure(6, 1.6 if is_one_dimensional else 3.6) as figure:
        axes = figure.subplots()
        extent = left, right, bottom, top
        axes.imshow(
            _compute_pixel_colours(regions),
            origin="lower",
            extent=extent,
            aspect="auto",
            interpolation="none",
        )
        axes.set_xlabel(_format_axis_label(regions.axes[0], system))
        if is_one_dimensional:
            axes.set_yticks([])
        else:
            axes.set_ylabel(_format_axis_label(regions.axes[1], system))
        axes.locator_params(nbins=6)
        names = {"safe": "proved safe", "unsafe": "proved unsafe", "undecided": "undecided"}
        legend_handles: list[Patch | Line2D] = [
            Patch(color=colour, label=f"{names[key]}, {format_percentage(regions.shares[key])}")
            for key, colour in zip(
                names, (_SAFE_COLOUR, _UNSAFE_COLOUR, _UNDECIDED_COLOUR), strict=True
            )
        ]
        if trace:
            x = trace.states[0].inputs[regions.axes[0]]
            y = 0 if is_one_dimensional else trace.states[0].inputs[regions.axes[1]]
            legend_handles += axes.plot(
                x, y, "kX", mec="white", ms=9, clip_on=False, label="counterexample"
            )
        figure.legend(handles=legend_handles, loc="outside right upper", frameon=False)
        return render_svg(figure)


def _compute_pixel_colours(regions: RegionMap) -> Floats:
    """Rows x columns x (red, green, blue)."""
    safe, unsafe = regions.pixels.swapaxes(1, 2)[..., None]
    undecided = (1 - safe - unsafe).clip(0)
    blue = np.array(to_rgb(_SAFE_COLOUR))
    orange = np.array(to_rgb(_UNSAFE_COLOUR))
    grey = np.array(to_rgb(_UNDECIDED_COLOUR))
    if not regions.has_hidden_inputs:
        return np.asarray(safe * blue + unsafe * orange + undecided * grey).clip(0, 1)
    image = np.broadcast_to(blue, (*safe.shape[:2], 3))
    for fraction, colour in ((undecided, grey), (unsafe, orange)):  # keeps thin regions visible
        opacity = _MIN_OPACITY + (1 - _MIN_OPACITY) * fraction
        image = np.where(fraction > 1e-9, 1 - opacity * (1 - colour), image)
    return np.asarray(image).clip(0, 1)


def draw_tube(tube: Tube, trace: Trace | None, system: SystemDescription) -> str:
    names = list(tube.bounds)[:_MAX_PANELS]
    column_count = 2 if len(names) == 4 else min(len(names), _MAX_COLUMNS)
    row_count = -(-len(names) // column_count)
    with create_figure(max(3.4 * column_count, 5), 2.3 * row_count + 0.4) as figure:
        for panel_number, name in enumerate(names, 1):
            axes = figure.add_subplot(row_count, column_count, panel_number)
            simulated = tube.simulated[name]
            steps = np.arange(len(simulated))
            limits = _find_axis_limits(simulated)
            bounds = tube.bounds[name].clip(*limits)
            axes.fill_between(steps, *bounds.T, color=_SAFE_COLOUR, label="proved bounds")
            axes.plot(
                steps,
                simulated.clip(*limits),
                ":",
                color=_SIMULATION_COLOUR,
                label=["simulated extremes", "_"],
            )
            if trace:
                trajectory = [state.inputs[name] for state in trace.states]
                axes.plot(steps, trajectory, ".-", color=_UNSAFE_COLOUR, label="counterexample")
            _mark_cropping(axes, tube.bounds[name], limits)
            axes.set(xlabel="step", ylabel=_format_axis_label(name, system), xlim=(0, steps[-1]))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        legend_handles = {
            label: handle
            for panel in figure.axes
            for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
        }
        figure.legend(
            legend_handles.values(),
            legend_handles,
            loc="outside lower center",
            ncols=2 if len(legend_handles) > 3 else 3,
            frameon=False,
        )
        return render_svg(figure)


def list_cropped_states(tube: Tube) -> list[str]:
    """List the plotted states whose bounds exceed their axis limits."""
    return [
        name
        for name, bounds in list(tube.bounds.items())[:_MAX_PANELS]
        if (bounds != bounds.clip(*_find_axis_limits(tube.simulated[name]))).any()
    ]


def _find_axis_limits(simulated: Floats) -> tuple[float, float]:
    """Return limits near the `simulated` values. Much wider bounds would flatten the plot."""
    finite = simulated[np.abs(simulated) < _MAX_PLOTTED_MAGNITUDE]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    margin = 2 * (high - low) or 1.0
    return low - margin, high + margin


def _mark_cropping(axes: Axes, bounds: Floats, limits: tuple[float, float]) -> None:
    """Mark the steps at which `bounds` exceed `limits`, and give their full extent as the title."""
    steps = np.arange(len(bounds))
    sides = ("bottom", "v", bounds[:, 0] < limits[0]), ("top", "^", bounds[:, 1] > limits[1])
    for limit, (side, marker, is_cropped) in zip(limits, sides, strict=True):
        if not is_cropped.any():
            continue
        marked = steps[is_cropped][:: -(-len(steps) // _MAX_MARKERS)]
        label = "bounds leave the axes"
        axes.plot(
            marked, np.full(len(marked), limit), f"k{marker}", ms=5, clip_on=False, label=label
        )
        axes.set_ylim(limit if side == "bottom" else None, limit if side == "top" else None)
        extent = f"{bounds[:, 0].min():,.5g} to {bounds[:, 1].max():,.5g}"
        axes.set_title(f"cropped: bounds span {extent}", fontsize=9, pad=8)


def format_percentage(fraction: float) -> str:
    return "under 0.01%" if 1e-12 < fraction < 5e-5 else f"{fraction:.2%}"


def _format_axis_label(name: str, system: SystemDescription) -> str:
    return f"{name} ({unit})" if (unit := system.get_unit(name)) else name
