"""The HiGHS adapter. Its callbacks receive solutions and interrupt, but cannot cut or branch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import SEEK_END
from pathlib import Path
from typing import Any

import numpy as np

from verifier.errors import InputError
from verifier.files import replace_atomically, report_write_errors
from verifier.numerics.solver_tolerances import HIGHS_SMALL_MATRIX_VALUE
from verifier.solvers.model import Callbacks, Limits, SolverResult, SparseModel, Status
from verifier.solvers.options import OptionValue, build_solver_error, convert_option, open_log_pipe

_STATUS = {
    "kInfeasible": Status.INFEASIBLE,
    "kOptimal": Status.OPTIMAL,
    "kTimeLimit": Status.TIME_LIMIT,
}
# Presolve ignores the time limit, and is where false infeasibility has been reported.
_DEFAULT_OPTIONS: dict[str, OptionValue] = {
    "output_flag": False,
    "log_to_console": False,
    "threads": 1,
    "presolve": "off",
    "small_matrix_value": HIGHS_SMALL_MATRIX_VALUE,
}
_LAST_LINES = {".mps": b"\nENDATA", ".lp": b"\nend"}
NO_HEURISTICS = {
    "mip_heuristic_effort": 0.0,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_detect_symmetry": False,
    "mip_allow_restart": False,
}


def create_solver(options: Mapping[str, Any]) -> Any:
    import highspy  # imported late, as most queries need no solver

    highs = highspy.Highs()
    for name, value in (_DEFAULT_OPTIONS | dict(options)).items():
        _set_option(highs, name, value)
    return highs


def check_option(name: str, value: OptionValue) -> OptionValue:
    """Return a user's `value` in the type of the option `name`, or raise InputError."""
    highs = create_solver({})
    with suppress(ValueError):  # `_set_option` reports it
        value = convert_option(value, highs.getOptionValue(name)[1])
    _set_option(highs, name, value)
    # HiGHS fixes the count at a thread's first solve, which is an LP, and then rejects any other.
    if name == "threads" and value not in (0, 1):
        raise InputError(
            f"solver_options.threads={value} is not supported: each HiGHS instance has one thread; "
            "use the setting 'threads' to run several at once"
        )
    return value


def _set_option(highs: Any, name: str, value: OptionValue) -> None:
    with suppress(TypeError):  # an integer that is out of range
        if highs.setOptionValue(name, value).name != "kError":
            return
    raise InputError(f"HiGHS has no option '{name}' that takes {value!r}")


@contextmanager
def _redirect_log(highs: Any, options: Mapping[str, OptionValue]) -> Iterator[None]:
    """Send the log to stderr, if `options` enable it and name no `log_file`."""
    if not options.get("output_flag") or options.get("log_file"):
        yield
        return
    with open_log_pipe() as path:
        highs.setOptionValue("log_file", path)
        try:
            yield
        finally:
            highs.setOptionValue("log_file", "")


def load_model(model: SparseModel, integral: bool, options: Mapping[str, Any]) -> Any:
    """Return a HiGHS instance with `model`, or with its LP relaxation unless `integral`."""
    from highspy import MatrixFormat, ObjSense

    highs = create_solver(options)
    integrality = np.zeros(len(model.cost), np.int32)
    integrality[model.binaries] = integral
    matrix = model.matrix
    status = highs.passModel(
        matrix.shape[1],
        matrix.shape[0],
        matrix.nnz,
        int(MatrixFormat.kRowwise),
        int(ObjSense.kMinimize),
        0.0,
        model.cost,
        model.lower,
        model.upper,
        model.row_lower,
        model.row_upper,
        matrix.indptr,
        matrix.indices,
        matrix.data,
        integrality,
    )
    if status.name == "kError":
        raise ArithmeticError("HiGHS rejected the model's coefficients")
    return highs


def solve(model: SparseModel, callbacks: Callbacks, limits: Limits) -> SolverResult:
    options = {"time_limit": limits.budget.get_remaining_seconds(), "random_seed": limits.seed}
    user_options = {name: check_option(name, value) for name, value in limits.options.items()}
    highs = load_model(
        model, True, NO_HEURISTICS | options | user_options | {"log_to_console": False}
    )
    # The objective_bound option does not act as a cutoff in a MIP; a row does.
    (cost_columns,) = np.nonzero(model.cost)
    highs.addRow(-np.inf, limits.cutoff, len(cost_columns), cost_columns, model.cost[cost_columns])
    failures: list[BaseException] = []

    def on_solution(event: Any) -> None:
        try:
            callbacks.solution(np.array(event.data_out.mip_solution))
        except BaseException as failure:  # HiGHS would discard it
            failures.append(failure)

    def on_interrupt(event: Any) -> None:
        is_at_node_limit = (
            limits.nodes is not None and event.data_out.mip_node_count >= limits.nodes
        )
        if failures or is_at_node_limit or not limits.budget.get_remaining_seconds():
            event.interrupt()

    highs.cbMipImprovingSolution.subscribe(on_solution)
    highs.cbMipInterrupt.subscribe(on_interrupt)
    with _redirect_log(highs, user_options):
        run_status = highs.run()
    nodes = max(highs.getInfo().mip_node_count, 1)
    iteration_count = get_iteration_count(highs)
    if failures:
        return SolverResult(Status.FAILED, nodes, failures, iteration_count)
    # kSolveError is a numerical failure on this model, which the caller's LP tree can handle.
    if run_status.name == "kError" and highs.getModelStatus().name != "kSolveError":
        raise build_solver_error("HiGHS", limits.options, "it returned kError")
    status = _STATUS.get(highs.getModelStatus().name, Status.FAILED)
    if highs.getModelStatus().name == "kInterrupt":
        status = Status.NODE_LIMIT if limits.budget.get_remaining_seconds() else Status.TIME_LIMIT
    if status is Status.OPTIMAL:
        callbacks.solution(np.array(highs.getSolution().col_value))
    return SolverResult(status, nodes, iteration_count=iteration_count)


def get_iteration_count(highs: Any) -> int:
    """Return the number of simplex iterations in the last run of `highs`."""
    return max(int(highs.getInfoValue("simplex_iteration_count")[1]), 0)


def write_model(model: SparseModel, names: Sequence[str], path: Path) -> None:
    """Write `model` as MPS or LP, by the extension of `path`. `names` are the columns'."""
    highs = load_model(model, True, {})
    for column, name in enumerate(names):
        highs.passColName(column, name)
    with report_write_errors(path), replace_atomically(path, path.suffix) as temporary_path:
        temporary_path.touch()  # raises the OSError that HiGHS would not report
        status = highs.writeModel(str(temporary_path))
        if status.name == "kError" or not _is_complete(temporary_path):
            raise InputError(f"{path}: cannot be written in full; is the disk full?")


def _is_complete(path: Path) -> bool:
    """HiGHS ignores failed writes, so a truncated file shows only by its missing last line."""
    with path.open("rb") as file:
        file.seek(-min(path.stat().st_size, 16), SEEK_END)
        return file.read().rstrip().endswith(_LAST_LINES[path.suffix])
