"""The effect of casting an input to a model's input types. Boxes are 2 x inputs."""

import numpy as np

from verifier.arrays import Floats
from verifier.network.model import Model


def include_cast_inputs(model: Model, box: Floats) -> Floats:
    """Widen `box` to also contain the cast of each of its points."""
    cast_box = box.copy()
    for port in model.inputs:
        with np.errstate(over="ignore"):
            cast_box[:, port.variables] = box[:, port.variables].astype(port.dtype)
    return np.array([np.minimum(box[0], cast_box[0]), np.maximum(box[1], cast_box[1])])


def bound_cast_error(model: Model, box: Floats) -> Floats:
    """Bound |cast(x) - x| in `box` for each input. A factor of 2 covers the caller's rounding."""
    magnitudes = np.abs(box).max(axis=0)
    errors = np.zeros(len(magnitudes))
    for port in model.inputs:
        precision = np.finfo(port.dtype.name)
        relative_errors = float(precision.eps) * magnitudes[port.variables]
        errors[port.variables] = relative_errors + float(precision.smallest_subnormal)
    return errors
