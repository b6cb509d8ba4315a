"""Validates a certificate's fields, which are untrusted. The kernels do no bounds checking."""

from typing import Any

import numpy as np

from verifier.arrays import Array, Floats, Ints

Fields = dict[str, Any]
type Shape = tuple[int | None, ...]  # None matches any length


class Rejected(Exception):
    """The certificate does not prove its claim. The message identifies the failed check."""


def require(condition: Any, cause: str) -> None:
    if not condition:
        raise Rejected(cause)


def read_array(fields: Fields, name: str, dtype_kinds: str, shape: Shape) -> Array:
    """Return the array `name`, which must have `shape` and a `dtype.kind` in `dtype_kinds`."""
    value = fields.get(name)
    if not (isinstance(value, np.ndarray) and value.dtype.kind in dtype_kinds):
        raise Rejected(f"'{name}' is missing, or has the wrong type")
    sizes = zip(shape, value.shape, strict=False)
    if len(shape) != value.ndim or any(size not in (None, actual) for size, actual in sizes):
        raise Rejected(f"'{name}' has the shape {value.shape}, expected {shape}")
    return value


def read_floats(fields: Fields, name: str, *shape: int | None) -> Floats:
    """Return the array `name` in float64. All its entries must be finite."""
    value = read_array(fields, name, "f", shape).astype(np.float64)
    require(np.isfinite(value).all(), f"'{name}' is not finite")
    return value


def read_integers(
    fields: Fields, name: str, start: int, stop: int, length: int | None = None
) -> Ints:
    """Return the vector `name`, whose entries must be in range(start, stop)."""
    value = read_array(fields, name, "iu", (length,)).astype(np.int64)
    if len(value) and not start <= value.min() <= value.max() < stop:
        raise Rejected(f"'{name}' is out of range [{start}, {stop})")
    return value
