"""Enumerates the regions on which a network is linear. Shares no code with the verifier.

A function that is linear on each region has its extrema at their vertices. Regions are split by
the double description method, which needs no solver.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

_PLANE_TOLERANCE = 1e-12  # relative to the maximum magnitude of a kink function


class LinearRegion(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray  # vertices x planes: 1 where the vertex lies on the plane


def build_cube(dimension):
    """Return [-1, 1]^`dimension`, as a list of one region."""
    vertices = np.array(list(product((-1.0, 1.0), repeat=dimension)))
    return [LinearRegion(vertices, 1.0 * np.c_[vertices < 0, vertices > 0])]


def stack_vertices(regions):
    return np.concatenate([region.vertices for region in regions])


def split_regions(regions, kinks):
    """Split `regions` until no column of `kinks(points)` changes sign within one.

    The columns must be linear on each of `regions`.
    """
    points = stack_vertices(regions)
    dimension = points.shape[1]
    values = kinks(points)
    table = np.c_[points, values / (np.abs(values).max(axis=0) + 1e-300)]
    tables = np.split(table, np.cumsum([len(region.vertices) for region in regions])[:-1])
    pending = [(rows, region.faces) for rows, region in zip(tables, regions, strict=True)]
    finished = []
    while pending:
        table, faces = pending.pop()
        values = table[:, dimension:]
        crosses = np.minimum(values.max(axis=0), -values.min(axis=0)) > _PLANE_TOLERANCE
        if crosses.any():
            pending += _split_region(table, faces, values[:, crosses.argmax()], dimension)
        else:
            finished.append(LinearRegion(table[:, :dimension], faces))
    return finished


def _split_region(table, faces, z, dimension):
    """Split at `z` = 0. Two vertices form an edge if they share `dimension` - 1 planes."""
    above = z > _PLANE_TOLERANCE
    below = z < -_PLANE_TOLERANCE
    a, b = np.nonzero((faces @ faces.T >= dimension - 1) & above[:, None] & below)
    share = (z[a] / (z[a] - z[b]))[:, None]
    table = np.concatenate([table, table[a] + share * (table[b] - table[a])])
    is_new = np.ones(len(a), bool)
    on_plane = np.concatenate([~(above | below), is_new])
    faces = np.column_stack([np.concatenate([faces, faces[a] * faces[b]]), on_plane])
    sides = (np.concatenate([~other, is_new]) for other in (above, below))
    return [(table[side], faces[side]) for side in sides]
