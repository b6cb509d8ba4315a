"""Properties written in Python."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from verifier.arrays import Floats
from verifier.errors import InputError
from verifier.network.builder import MAX_VARIABLES
from verifier.spec.balls import build_ball_condition
from verifier.spec.formula import All, Atom, Formula, list_columns, negate_formula
from verifier.spec.parsers.expressions import parse_condition
from verifier.spec.property import ClassRanking, Property, declare_flat_network


def box_property(
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    ensure: str | Sequence[str],
    assume: str | Sequence[str] = (),
) -> Property:
    """Return the property that `ensure` holds for all inputs in the box that satisfy `assume`.

    A condition is a string such as `x[0] ** 2 <= x[1]` or `y[0] > 0 or y[1] > 0`.
    A list is the conjunction of its conditions. A limit may be infinite if `assume` implies one.
    """
    lower = _flatten_numbers(lower, "lower")
    upper = _flatten_numbers(upper, "upper")
    if len(lower) != len(upper):
        raise InputError(f"lower has {len(lower)} numbers, but upper has {len(upper)}")
    check_box(lower, upper)
    if not ensure:
        raise InputError("ensure needs at least one condition")
    precondition = _parse_conditions(assume, len(lower))
    postcondition = _parse_conditions(ensure, len(lower))
    unsafe = All((*_build_box_atoms(lower, upper), precondition, negate_formula(postcondition)))
    return Property(unsafe, declare_flat_network(len(lower), None))


def check_box(lower: Floats, upper: Floats) -> None:
    """Raise InputError for an empty box, on which every property would hold."""
    if empty := np.flatnonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf)).tolist():
        index = empty[0]
        raise InputError(
            f"the interval [{lower[index]}, {upper[index]}] of input {index} is empty; "
            "give the lower bound first"
        )


def robustness(
    point: ArrayLike,
    radius: float,
    label: int | None = None,
    clip: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    norm: float = np.inf,
) -> Property:
    """Return the property that class `label` has the strictly highest score near `point`.

    The inputs are the ball of `radius` in `norm`, which is 2 or infinity, intersected with the
    (lower, upper) of `clip`. `label` defaults to the model's prediction at `point`.
    """
    centre = _flatten_numbers(point, "the point")
    _check_ball(centre, radius)
    lower, upper = np.full((2, len(centre)), [[-np.inf], [np.inf]])
    if clip is not None:
        clip_lower, clip_upper = _broadcast_clip(clip, np.shape(point))
        if outside := np.flatnonzero((centre < clip_lower) | (centre > clip_upper)).tolist():
            raise InputError(
                f"element {outside[0]} of the point, {centre[outside[0]]:g}, is outside clip"
            )
        lower, upper = np.maximum(lower, clip_lower), np.minimum(upper, clip_upper)
    ranking = ClassRanking(label, tuple(centre.tolist()))
    inputs = All(_intersect_with_ball(lower, upper, centre, radius, norm))
    return Property(inputs, declare_flat_network(len(lower), None), ranking=ranking)


def _intersect_with_ball(
    lower: Floats, upper: Floats, centre: Floats, radius: float | None, norm: float
) -> tuple[Formula, ...]:
    """Return the conjuncts of the box and of the ball. With no `radius`, there is no ball."""
    if norm not in (2, np.inf):
        raise InputError(f"norm must be 2 or infinity, but is {norm!r}")
    if radius is None:
        return _build_box_atoms(lower, upper)
    if norm == 2 and radius > 0:
        return (*_build_box_atoms(lower, upper), build_ball_condition(centre, radius))
    return _build_box_atoms(np.maximum(lower, centre - radius), np.minimum(upper, centre + radius))


def _check_ball(centre: Floats, radius: float) -> None:
    if not 0 <= radius < np.inf:
        raise InputError(f"the radius must be finite and not negative, but is {radius}")
    if non_finite := np.flatnonzero(~np.isfinite(centre)).tolist():
        raise InputError(f"the point or the box must be finite, but input {non_finite[0]} is not")


def _broadcast_clip(
    clip: tuple[ArrayLike, ArrayLike], shape: tuple[int, ...]
) -> tuple[Floats, Floats]:
    try:
        lower, upper = (np.broadcast_to(bound, shape) for bound in clip)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"clip must be (lower, upper), each a number or an array of the point's shape {shape}"
        ) from error
    return _flatten_numbers(lower, "clip"), _flatten_numbers(upper, "clip")


def build_input_set(
    input_count: int,
    point: ArrayLike | None,
    radius: float | None,
    box: tuple[ArrayLike, ArrayLike] | None,
    assume: str | Sequence[str],
    norm: float = np.inf,
) -> tuple[Formula, Floats]:
    """Return a condition on the inputs, and `point` or, if it is None, the centre of `box`."""
    if radius is None and box is None:
        raise InputError("give a point and a radius, or a box, or all three")
    if radius is not None and point is None:
        raise InputError(f"radius={radius} needs a point: give a point and a radius, or a box")
    box = box or (-np.inf, np.inf)
    lower = _broadcast_to_inputs(box[0], input_count, "the box's lower side")
    upper = _broadcast_to_inputs(box[1], input_count, "the box's upper side")
    check_box(lower, upper)
    if point is None:
        centre: Floats = (lower + upper) / 2
    else:
        centre = _broadcast_to_inputs(point, input_count, "the point", allow_scalar=False)
    _check_ball(centre, radius or 0)
    if outside := np.flatnonzero((centre < lower) | (centre > upper)).tolist():
        k = outside[0]
        raise InputError(f"input {k}, at {centre[k]:g}, is not from {lower[k]:g} to {upper[k]:g}")
    assumption = _parse_conditions(assume, input_count)
    if (column := min(list_columns(assumption), default=0)) < 0:
        raise InputError(f"'assume' may refer only to the inputs here, but has y[{~column}]")
    return All((*_intersect_with_ball(lower, upper, centre, radius, norm), assumption)), centre


def count_assumed_inputs(assume: str | Sequence[str]) -> int:
    """Return the number of inputs up to the last one that `assume` reads."""
    columns = list_columns(_parse_conditions(assume, MAX_VARIABLES))
    if max(columns, default=-1) < 0:
        raise InputError("without a 'box', 'assume' must bound every input, but it reads none")
    return max(columns) + 1


def _broadcast_to_inputs(
    values: ArrayLike, input_count: int, name: str, allow_scalar: bool = True
) -> Floats:
    flat = _flatten_numbers(values, name)
    if len(flat) != input_count and not (allow_scalar and len(flat) == 1):
        raise InputError(f"{name} has {len(flat)} numbers, but the model has {input_count} inputs")
    return np.broadcast_to(flat, input_count).copy()


def _flatten_numbers(values: ArrayLike, name: str) -> Floats:
    try:
        result = np.asarray(values, np.float64).ravel()
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not an array of numbers") from error
    if np.isnan(result).any() or not len(result):
        raise InputError(f"{name} is empty or contains a NaN")
    return result


def _build_box_atoms(lower: Floats, upper: Floats) -> tuple[Atom, ...]:
    return tuple(
        Atom((column,), (sign,), -sign * limit)
        for sign, limits in ((-1.0, lower), (1.0, upper))
        for column, limit in enumerate(limits.tolist())
        if sign * limit < np.inf
    )


def _parse_conditions(texts: str | Sequence[str], input_count: int) -> Formula:
    texts = [texts] if isinstance(texts, str) else texts
    return All(tuple(parse_condition(text, input_count) for text in texts))
