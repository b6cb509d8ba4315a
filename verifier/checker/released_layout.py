"""A query with its rows numbered as in the certificates of version 0.1.

That version lowered the first cast to each coarser type as two layers, x / 2 and 2 x, and any other
cast as none. Here the rounding of such a cast moves to the row before it, where that is sound.
Where it is not, the cast keeps its row, and the certificate is rejected.
"""

from dataclasses import replace

import numpy as np

from verifier.arrays import Array, Ints
from verifier.network.builder import Builder
from verifier.network.float_types import CAST, EXACT
from verifier.network.graph import LINEAR
from verifier.network.model import Model, flatten_variables
from verifier.network.onnx.lowering import Port
from verifier.numerics.rounding import DOUBLE
from verifier.spec.property import Property
from verifier.spec.query import Query, bind_query


def convert_query(query: Query, is_real: bool) -> Query:
    """With `is_real`, rounding is ignored, so every cast can lose its row."""
    if not (query.network.rounding["model"] == CAST).any():
        return query
    models = {
        declaration.name: _convert_model(model, is_real)
        for declaration, model in zip(query.declarations, query.models, strict=True)
        if not declaration.equal_to
    }
    return bind_query(Property(query.unsafe, query.declarations, query.source), models)


def _convert_model(model: Model, is_real: bool) -> Model:
    network = model.network
    rounding = network.rounding.copy()
    roundoff = rounding["roundoff"][: network.input_count].max()
    first_placeholder = min(network.output_placeholders, default=network.size)
    reads = np.r_[network.weights.indices, flatten_variables(model.outputs + model.hidden)]
    reader_counts = np.bincount(reads, minlength=network.size)
    split_starts = set()
    merged_starts = set()
    for rows, _, block in network.iterate_layers():
        if rounding["model"][rows.start] != CAST:
            continue
        is_coarser = rounding["roundoff"][rows.start] > roundoff
        roundoff = max(roundoff, rounding["roundoff"][rows.start])
        if is_coarser and rows.start < first_placeholder:
            split_starts.add(rows.start)
            continue
        is_read_once = (reader_counts[block.indices] == 1).all()
        if is_real or (is_read_once and _move_rounding(model, rounding, rows, block.indices)):
            merged_starts.add(rows.start)
    return _renumber_model(model, rounding, split_starts, merged_starts)


def _move_rounding(model: Model, rounding: Array, cast: slice, sources: Ints) -> bool:
    """Make `sources`, which only `cast` reads, round as it does. Return whether that is sound."""
    network = model.network
    source_rounding = rounding[sources]
    roundoff = rounding["roundoff"][cast.start]
    if (
        source_rounding["roundoff"] >= roundoff
    ).all():  # a widening cast, of a value that is read once
        return True
    if not ((network.kind[sources] == LINEAR) & (source_rounding["model"] != EXACT)).all():
        return False
    if (np.diff(network.weights.indptr)[sources] > 1).all():
        rounding["roundoff"][sources] = roundoff  # a sum's error includes a rounded result
        return True
    is_plain = all(row[0] == DOUBLE and not any(row[2:]) for row in source_rounding.tolist())
    is_scaling = (np.diff(network.weights.indptr)[sources] == 1) & (network.bias[sources] == 0)
    if is_plain and is_scaling.all():
        # The slack of a cast's error term, 2**-20 of it, covers a division in float64.
        rounding[sources] = rounding[cast]
        return True
    return False


def _renumber_model(
    model: Model, rounding: Array, split_starts: set[int], merged_starts: set[int]
) -> Model:
    network = model.network
    builder = Builder(network.input_count)
    builder.copy_input_types(network, builder.inputs)
    indices = np.arange(network.size)
    for rows, kind, block in network.iterate_layers():
        terms = indices[block.indices]
        if rows.start in merged_starts:
            indices[rows] = terms
            continue
        if rows.start in split_starts:
            terms = builder.combine([terms], [0.5])
            block = 2 * block
        (indices[rows],) = builder.repeat(
            block, terms[None], network.bias[rows], kind, rounding[rows]
        )
    for variable, placeholder in network.output_placeholders.items():
        logits = tuple(indices[list(placeholder.logits)].tolist())
        builder.output_placeholders[int(indices[variable])] = replace(placeholder, logits=logits)
    outputs, hidden = (_renumber_ports(ports, indices) for ports in (model.outputs, model.hidden))
    return replace(model, network=builder.build(), outputs=outputs, hidden=hidden)


def _renumber_ports(ports: tuple[Port, ...], indices: Ints) -> tuple[Port, ...]:
    return tuple(replace(port, variables=indices[port.variables]) for port in ports)
