"""A search with onnxruntime itself, for counterexamples that only its rounding creates."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from verifier.arrays import Floats

_INITIAL_SAMPLE_COUNT = 64
_ELITE_COUNT = 4
_STEP_EXPONENTS = -22, -1  # the range of log2(step size / box width)


def search_with_runtime(
    compute_margin: Callable[[Floats], float],
    box: tuple[Floats, Floats],
    starts: Sequence[Floats],
    evaluation_count: int,
    rng: np.random.Generator,
) -> Iterator[Floats]:
    """Yield the points of `box` whose margin is at most 0.

    Rounding has no gradient, so this mutates the best points so far, with steps of all sizes.
    """
    lower, upper = box
    elite: list[tuple[float, Floats]] = []
    initial_points = [*starts, lower, upper, (lower + upper) / 2]
    for index in range(len(initial_points) + evaluation_count):
        if index < len(initial_points):
            point = initial_points[index].clip(lower, upper)
        elif index < len(initial_points) + _INITIAL_SAMPLE_COUNT:
            point = _sample_point(lower, upper, rng)
        else:
            point = _mutate_point(elite[rng.integers(len(elite))][1], lower, upper, rng)
        margin = compute_margin(point)
        if margin <= 0:
            yield point
        elite.insert(0, (np.inf if np.isnan(margin) else margin, point))
        elite = sorted(elite, key=lambda entry: entry[0])[:_ELITE_COUNT]


def _sample_point(lower: Floats, upper: Floats, rng: np.random.Generator) -> Floats:
    """Equal inputs make a long sum's errors accumulate, so some points are on the diagonal."""
    fractions = rng.random(1 if rng.random() < 0.3 else len(lower))
    return lower + (upper - lower) * (fractions.round() if rng.random() < 0.3 else fractions)


def _mutate_point(point: Floats, lower: Floats, upper: Floats, rng: np.random.Generator) -> Floats:
    step = (upper - lower) * 2 ** rng.uniform(*_STEP_EXPONENTS)
    is_moved = rng.random(len(point)) < rng.choice([1.0, 0.5, 1.5 / len(point)])
    direction = rng.normal(size=1 if rng.random() < 0.2 else len(point))
    return np.asarray((point + step * is_moved * direction).clip(lower, upper))
