"""Exports a query's MILP as a file for other solvers, or as a Pyomo block."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from verifier.api.warm_up import prepare_kernels
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.budget import Budget, count_usable_cores
from verifier.encodings.bigm import Encoding, encode_network
from verifier.errors import InputError
from verifier.files import require_replaceable
from verifier.network.model import flatten_variables
from verifier.network.nonlinear_operators import is_smooth
from verifier.search.approximation import approximate_network
from verifier.search.context import create_context
from verifier.search.root_bounds import build_root
from verifier.settings import Settings
from verifier.solvers import highs
from verifier.spec.formula import Atom
from verifier.spec.loading import PropertySource, load_property
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import Networks, Query, bind_query

DEFAULT_MAX_ERROR = 0.01
_EXPORTED_OBJECTIVE = re.compile(rb"obj: \+1 margin\s|\smargin +Obj +1\s")  # in LP, in MPS


@dataclass(frozen=True)
class _Column:
    index: int
    error: float  # a bound on the difference between its value and the model's


@dataclass(frozen=True)
class _Milp:
    encoding: Encoding
    inputs: range  # column indices
    outputs: Mapping[int, _Column]  # by output index; only those that have a MILP form
    logits: Mapping[int, _Column]
    missing_outputs: Mapping[int, str]  # why each other output has no MILP form
    margin_error: float | None  # None if the property adds no curve

    @property
    def named_columns(self) -> dict[str, _Column]:
        outputs = {f"Y_{index}": column for index, column in self.outputs.items()}
        columns = outputs | {f"logit_{index}": column for index, column in self.logits.items()}
        if self.margin_error is not None:
            columns["margin"] = _Column(self.encoding.margin, self.margin_error)
        return columns


def export(
    network: Networks,
    query: PropertySource,
    out: str | os.PathLike[str],
    *,
    max_error: float = DEFAULT_MAX_ERROR,
) -> dict[str, float]:
    """Write the MILP to `out`, as MPS or LP. The property fails if min `margin` is at most 0.

    Returns the error bound of each column `Y_k` and `logit_j`, and of `margin` if the property
    is nonlinear. `max_error` is their target.
    """
    path = Path(out)
    if path.suffix not in (".mps", ".lp"):
        raise InputError(f"{path}: the name must end in .mps or .lp, not {path.suffix!r}")
    require_replaceable(path, "a MILP that Vesper exported", _is_exported_milp)
    milp = _build_milp(network, query, max_error)
    names = [f"v_{column}" for column in range(len(milp.encoding.model.cost))]
    for prefix, columns in (("X", milp.inputs), ("d", milp.encoding.model.binaries)):
        for number, index in enumerate(columns):
            names[index] = f"{prefix}_{number}"
    for name, column in milp.named_columns.items():
        names[column.index] = name
    names[milp.encoding.margin] = "margin"
    highs.write_model(milp.encoding.model, names, path)
    return {name: column.error for name, column in milp.named_columns.items()}


def _is_exported_milp(data: bytes) -> bool:
    return b" X_0 " in data and bool(_EXPORTED_OBJECTIVE.search(data))


def pyomo_block(
    network: Networks, query: PropertySource, *, max_error: float = DEFAULT_MAX_ERROR
) -> Any:
    """Build a Pyomo block with `inputs`, `outputs`, `logits` and `margin`, and no objective.

    The margin is free, so the block models the network on the query's box. Constrain it to be at
    most 0 to admit counterexamples only. `output_errors` and `logit_errors` bound the distance from
    the model's values. A warning is issued if one of them exceeds `max_error`.
    """
    import pyomo.environ as pyo  # slow to import

    from verifier.solvers.pyomo_bridge import add_variables, build_block

    milp = _build_milp(network, query, max_error)
    block = build_block(milp.encoding.model)
    block.inputs = pyo.Reference([block.x[column] for column in milp.inputs])
    for name, columns, missing in (
        ("output", milp.outputs, milp.missing_outputs),
        ("logit", milp.logits, {}),
    ):
        add_variables(
            block, f"{name}s", {k: column.index for k, column in columns.items()}, missing
        )
        errors = {k: column.error for k, column in columns.items()}
        block.add_component(f"{name}_errors", pyo.Param(list(errors), initialize=errors))
    block.margin = pyo.Expression(expr=block.x[milp.encoding.margin])
    largest_error = max((column.error for column in milp.named_columns.values()), default=0)
    if largest_error > max_error:
        warnings.warn(
            f"the block's error bound is {largest_error:.3g}, above max_error={max_error:g}; "
            "a smaller input box reduces it",
            stacklevel=2,
        )
    return block


def _build_milp(network: Networks, source: PropertySource, max_error: float) -> _Milp:
    if not max_error > 0:
        raise InputError(f"max_error must be above 0, not {max_error}")
    prepare_kernels()
    query = bind_query(load_property(source), network)
    if query.network.is_gated:
        raise InputError(f"{query.source}: the MILP of a network with gates cannot be exported")
    problem = build_problem(query)
    if not len(problem):
        raise InputError(f"{query.source}: no input meets its conditions, so there is no MILP")
    outputs, logits, missing_outputs = _classify_outputs(query)
    observed = [*outputs.values(), *logits]
    # The margin of a nonlinear property has an error of its own.
    has_curves = is_smooth(problem.network.kind[query.network.size :]).any()
    atom_rows = (problem.network.size + np.arange(len(problem.atoms) * has_curves)).tolist()
    # Rows that copy the inputs and outputs keep a column for each of them through the reduction.
    problem = problem.merge_boxes(
        [Atom((v,), (1.0,), 0.0) for v in (*query.inputs.tolist(), *observed)]
    )
    context = create_context(Settings(arithmetic="real"), Budget(cores=count_usable_cores))
    root = build_root(problem, problem.box, context)
    disjunction = root.network.disjunction
    # Remove the disjuncts, so that no bound assumes the property's conditions.
    root = replace(root, network=root.network.select_disjuncts([]))
    reduced, errors = approximate_network(root, observed + atom_rows, max_error, context)
    errors, atom_errors = np.split(errors, [len(observed)])
    reduced = reduce_network(reduced, context, keep_atoms=True)
    reduced = reduce_network(bound_layers(reduced, Symbolic(10), context), context, keep_atoms=True)
    no_equalities = np.zeros_like(disjunction.equalities)
    reduced = replace(reduced, disjunction=replace(disjunction, equalities=no_equalities))
    first_output = reduced.size - len(observed)
    columns = [_Column(first_output + k, error) for k, error in enumerate(errors.tolist())]
    return _Milp(
        encode_network(reduced, is_scaled=False),
        inputs=range(first_output - len(query.inputs), first_output),
        outputs=dict(zip(outputs, columns[: len(outputs)], strict=True)),
        logits=dict(enumerate(columns[len(outputs) :])),
        missing_outputs=missing_outputs,
        margin_error=float(atom_errors.max()) if atom_rows else None,
    )


def _classify_outputs(query: Query) -> tuple[dict[int, int], list[int], dict[int, str]]:
    """Return the variables of the outputs and of the logits, and why other outputs have none."""
    models = zip(query.models, query.copies, strict=True)
    variables = np.concatenate([copy[flatten_variables(model.outputs)] for model, copy in models])
    outputs: dict[int, int] = {}
    logits: dict[int, None] = {}  # an ordered set
    missing_outputs: dict[int, str] = {}
    for index, variable in enumerate(variables.tolist()):
        placeholder = query.network.output_placeholders.get(variable)
        if placeholder is None:
            outputs[index] = variable
        elif placeholder.refusal:
            missing_outputs[index] = (
                f"output {index} has no MILP form, because of {placeholder.refusal}"
            )
        else:
            logits |= dict.fromkeys(placeholder.logits)
            meaning = "a class label" if placeholder.labels else "a result of a Softmax"
            missing_outputs[index] = (
                f"output {index} is {meaning}, which has no MILP form; use the block's `logits`"
            )
    return outputs, list(logits), missing_outputs
