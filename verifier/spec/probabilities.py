"""Rows that compute the outputs of a final Softmax or LogSoftmax, which a network only names."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from verifier.errors import InputError
from verifier.network.builder import Builder
from verifier.network.graph import Network, OutputPlaceholder
from verifier.network.onnx.rules.softmax import compute_probabilities
from verifier.spec.formula import Atom


def add_probability_rows(builder: Builder, variables: Iterable[int]) -> dict[int, int]:
    """Map each placeholder among `variables` to a new row with the runtime's value of it.

    Raises InputError for a class label, and for an output that cannot be verified.
    """
    # Equal placeholders may have different types, so each gets its own rounding errors.
    occurrences = Counter[OutputPlaceholder]()
    groups = defaultdict(list)
    for variable in sorted(builder.output_placeholders.keys() & set(variables)):
        placeholder = builder.output_placeholders[variable]
        require_probability(placeholder)
        occurrences[placeholder] += 1
        groups[occurrences[placeholder]].append(variable)
    rows: dict[int, int] = {}
    for group in groups.values():
        computed = compute_probabilities(builder, np.array(group))
        rows.update(zip(group, computed.tolist(), strict=True))
    return rows


def require_probability(placeholder: OutputPlaceholder) -> None:
    if cause := placeholder.refusal:
        raise InputError(f"it reads an output that cannot be verified, because of {cause}")
    if placeholder.labels:
        raise InputError("a class label may be compared only with numbers and with other labels")


def extend_by_probabilities(
    network: Network, terms: Sequence[Atom]
) -> tuple[Network, tuple[Atom, ...]]:
    """Return `network` with rows for the probabilities that `terms` read, and `terms` on them."""
    columns = [column for term in terms for column in term.columns]
    if network.output_placeholders.keys().isdisjoint(columns):
        return network, tuple(terms)
    builder = Builder(network.input_count)
    builder.include(network, builder.inputs)
    rows = add_probability_rows(builder, columns)
    return builder.build(), tuple(term.rename_columns(rows) for term in terms)
