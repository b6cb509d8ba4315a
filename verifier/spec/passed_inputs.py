"""Outputs that are a model's inputs, passed through unchanged.

Such an output shares its input's variable, so a condition on it becomes a limit of the input box.
That is wrong where the box holds no number of the input's type: the output is then the rounded
input, which lies outside the box. The same holds for a threshold that is propagated to an input.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from verifier.network.builder import Builder
from verifier.network.graph import Network
from verifier.network.model import flatten_variables
from verifier.spec.formula import Atom, Formula, map_atoms
from verifier.spec.query import Query
from verifier.spec.thresholds import propagate_threshold_backward


def separate_rounded_outputs(query: Query) -> Query:
    """Give its own variable to each output that is an input whose box may need rounding."""
    input_count = query.network.input_count
    if not (query.outputs < input_count).any():
        return query
    is_rounded = np.isin(query.outputs, list_rounded_inputs(query))
    if not is_rounded.any():
        return query
    builder = Builder(input_count)
    builder.include(query.network, builder.inputs)
    outputs = query.outputs.copy()
    outputs[is_rounded] = builder.add_weighted_sum(outputs[is_rounded, None], 1.0)
    return replace(query, network=builder.build(), outputs=outputs)


def propagate_threshold(
    atom: Atom, network: Network, list_rounded: Callable[[], Collection[int]]
) -> Formula:
    """Apply `propagate_threshold_backward`, unless it reaches an input in `list_rounded()`."""
    result = propagate_threshold_backward(atom, network)
    if result is atom or not isinstance(result, Atom):
        return result
    (variable,) = result.columns
    return atom if variable < network.input_count and variable in list_rounded() else result


def list_rounded_inputs(query: Query) -> list[int]:
    """The inputs with a lower and an upper limit between the same two numbers of their type."""
    types = {
        variable: port.dtype.type
        for model, copy in zip(query.models, query.copies, strict=True)
        for port in model.inputs
        for variable in copy[flatten_variables([port])].tolist()
    }
    sides_by_gap: dict[tuple[int, float], set[bool]] = defaultdict(set)

    def register_limit(atom: Atom) -> Atom:
        if len(atom.columns) == 1 and atom.columns[0] >= 0:
            variable = int(query.inputs[atom.columns[0]])
            is_upper = atom.coefficients[0] > 0
            limit = -atom.constant / atom.coefficients[0]
            with np.errstate(over="ignore"):
                nearest = types[variable](float(limit))
            if float(nearest) != limit:
                is_below = float(nearest) < limit
                floor = nearest if is_below else np.nextafter(nearest, types[variable](-np.inf))
                sides_by_gap[variable, float(floor)].add(is_upper)
        return atom

    map_atoms(query.unsafe, register_limit)
    return [variable for (variable, _), sides in sides_by_gap.items() if len(sides) == 2]
