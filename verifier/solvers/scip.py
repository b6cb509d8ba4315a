"""The SCIP adapter, with the callbacks as a separator, a propagator and a branching rule."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import pyscipopt
from pyscipopt import SCIP_EVENTTYPE, SCIP_PARAMSETTING, SCIP_PROPTIMING, SCIP_RESULT, SCIP_STAGE

from verifier.arrays import Floats, Ints
from verifier.errors import InputError
from verifier.solvers.model import Callbacks, Limits, Node, SolverResult, SparseModel, Status
from verifier.solvers.options import OptionValue, build_solver_error, convert_option, open_log_pipe

_STATUS = {
    "infeasible": Status.INFEASIBLE,
    "optimal": Status.OPTIMAL,
    "timelimit": Status.TIME_LIMIT,
    "nodelimit": Status.NODE_LIMIT,
}
_PARAMETERS: dict[str, OptionValue] = {
    "misc/catchctrlc": False,
    "misc/usesymmetry": 0,
    # Callbacks use constraints unknown to SCIP, so it must not discard points as dominated.
    "misc/allowstrongdualreds": False,
    "misc/allowweakdualreds": False,
    "presolving/maxrestarts": 0,
    "estimation/restarts/restartpolicy": "n",
}
_STRONG_BRANCHING_ITERATIONS = 50
_MIN_BOUND_INCREASE = 1e-9  # keeps a product of two increases positive
_PLUGIN_PRIORITY = 10**6  # a priority above all of SCIP's built-in plugins


def solve(model: SparseModel, callbacks: Callbacks, limits: Limits) -> SolverResult:
    scip = pyscipopt.Model()
    scip.hideOutput()
    # These calls also disable any plugin that is already included.
    for set_emphasis in (scip.setPresolve, scip.setSeparating, scip.setHeuristics):
        set_emphasis(SCIP_PARAMSETTING.OFF)
    adapter = _CallbackAdapter(scip, _add_model(scip, model), model.binaries, callbacks, limits)
    scip.includeEventhdlr(_EventHandler(adapter), "vesper", "")
    if callbacks.separate:
        scip.includeSepa(_Separator(adapter), "vesper", "", priority=_PLUGIN_PRIORITY, freq=1)
        scip.setParam("separating/vesper/expbackoff", 1)
    if callbacks.propagate:
        timing = SCIP_PROPTIMING.BEFORELP
        scip.includeProp(
            _Propagator(adapter), "vesper", "", 0, 0, timing, priority=_PLUGIN_PRIORITY, delay=False
        )
    if callbacks.shortlist:
        scip.includeBranchrule(_BranchingRule(adapter), "vesper", "", _PLUGIN_PRIORITY, -1, 1.0)
    scip.setObjlimit(limits.cutoff)
    _set_parameters(scip, limits)
    try:
        with _redirect_log(scip, limits):
            scip.optimizeNogil()
        status = _STATUS.get(scip.getStatus(), Status.FAILED)
    except Exception as error:  # a numerical failure is raised as a plain Exception
        if limits.options and not adapter.failures:
            raise build_solver_error("SCIP", limits.options, str(error)) from error
        status = Status.FAILED
    if adapter.failures:
        status = Status.FAILED
    elif adapter.is_iteration_limit_reached and scip.getStatus() == "userinterrupt":
        status = Status.NODE_LIMIT
    nodes = max(scip.getNTotalNodes(), 1)
    iteration_count = _get_iteration_count(scip)
    scip.free()
    return SolverResult(status, nodes, adapter.failures, iteration_count)


def _get_iteration_count(scip: Any) -> int:
    """Return the simplex iterations so far, including those of strong branching."""
    if scip.getStage() not in (SCIP_STAGE.SOLVING, SCIP_STAGE.SOLVED):
        return 0
    return int(scip.getNLPIterations() + scip.getNStrongbranchLPIterations())


@contextmanager
def _redirect_log(scip: Any, limits: Limits) -> Iterator[None]:
    """Send the log to stderr, if the user has set its verbosity."""
    if "display/verblevel" not in limits.options:
        yield
        return
    with open_log_pipe() as path:
        scip.setLogfile(path)
        try:
            yield
        finally:
            scip.setLogfile(None)


def _add_model(scip: Any, model: SparseModel) -> list[Any]:
    types = np.full(len(model.cost), "C")
    types[model.binaries] = "B"
    columns = zip(types.tolist(), model.lower, model.upper, model.cost, strict=True)
    variables = [
        scip.addVar(vtype=t, lb=lower, ub=upper, obj=cost) for t, lower, upper, cost in columns
    ]
    terms = [next(iter(variable.terms)) for variable in variables]  # the keys of an Expr
    keys = [terms[j] for j in model.matrix.indices.tolist()]
    data = model.matrix.data.tolist()
    rows = zip(pairwise(model.matrix.indptr), model.row_lower, model.row_upper, strict=True)
    for row, ((start, stop), lower, upper) in enumerate(rows):
        expression = pyscipopt.Expr(dict(zip(keys[start:stop], data[start:stop], strict=True)))
        sides = (float(side) if np.isfinite(side) else None for side in (lower, upper))
        scip.addCons(pyscipopt.ExprCons(expression, *sides), name=str(row))
    return variables


def _set_parameters(scip: Any, limits: Limits) -> None:
    limit_parameters: dict[str, OptionValue] = {
        "limits/time": min(limits.budget.get_remaining_seconds(), 1e9),
        "limits/nodes": limits.nodes or -1,
        "randomization/randomseedshift": limits.seed,
    }
    for name, value in (_PARAMETERS | limit_parameters | dict(limits.options)).items():
        try:
            scip.setParam(name, convert_option(value, scip.getParam(name)))
        except (LookupError, ValueError, TypeError, OverflowError) as error:
            raise InputError(f"SCIP has no option '{name}' that takes {value!r}") from error


class _CallbackAdapter:
    """Reads SCIP's state as arrays, and stores exceptions until the solve has stopped."""

    def __init__(
        self, scip: Any, variables: list[Any], binaries: Ints, callbacks: Callbacks, limits: Limits
    ) -> None:
        self.scip = scip
        self.callbacks = callbacks
        self.failures: list[BaseException] = []
        self._original_variables = variables
        self._binary_columns = binaries
        self._budget = limits.budget
        self._iteration_limit = limits.iteration_limit
        self.is_iteration_limit_reached = False
        self.variables: list[Any] = []
        self.binaries: list[Any] = []

    def run_guarded(self, step: Callable[[], Any]) -> dict[str, Any]:
        """Run `step` for a plugin. After any exception, interrupt the solve instead."""
        try:
            if not self.variables:
                self.variables = [self.scip.getTransformedVar(v) for v in self._original_variables]
                self.binaries = [self.variables[column] for column in self._binary_columns]
            if not self.failures:
                return {"result": step()}
        except BaseException as failure:  # SCIP would print it and raise one with no cause
            self.failures.append(failure)
        self.scip.interruptSolve()
        return {"result": SCIP_RESULT.DIDNOTRUN}

    def get_fixed_binaries(self) -> Ints:
        return np.array([round(v.getLbLocal() + v.getUbLocal()) - 1 for v in self.binaries], int)

    def get_node(self) -> Node:
        values = np.array([variable.getLPSol() for variable in self.variables])
        return Node(
            self.scip.getDepth(),
            self.get_fixed_binaries(),
            values,
            self._get_duals,
            self.scip.getNSepaRounds(),
        )

    def _get_duals(self, rows: Ints) -> Floats:
        # By name, because SCIP frees constraints that it finds redundant.
        duals = {row.name: row.getDualsol() for row in self.scip.getLPRowsData()}
        return np.array([duals.get(str(row), 0.0) for row in rows.tolist()])

    def handle_event(self, event: Any) -> None:
        if self._budget.is_cancelled:
            self._budget.check()
        if event.getType() == SCIP_EVENTTYPE.BESTSOLFOUND:
            best = self.scip.getBestSol()
            self.callbacks.solution(
                np.array([best[variable] for variable in self._original_variables])
            )
        elif (
            self._iteration_limit is not None
            and _get_iteration_count(self.scip) > self._iteration_limit
        ):
            self.is_iteration_limit_reached = True
            self.scip.interruptSolve()


class _Plugin:
    def __init__(self, adapter: _CallbackAdapter) -> None:
        self.adapter = adapter
        self.scip = adapter.scip
        self.callbacks = adapter.callbacks


class _EventHandler(_Plugin, pyscipopt.Eventhdlr):  # type: ignore[misc]
    def eventinit(self) -> None:
        for event_type in (SCIP_EVENTTYPE.BESTSOLFOUND, SCIP_EVENTTYPE.NODEFOCUSED):
            self.scip.catchEvent(event_type, self)

    def eventexec(self, event: Any) -> None:
        self.adapter.run_guarded(lambda: self.adapter.handle_event(event))


class _Separator(_Plugin, pyscipopt.Sepa):  # type: ignore[misc]
    def sepaexeclp(self) -> dict[str, Any]:
        return self.adapter.run_guarded(self._separate)

    def _separate(self) -> Any:
        assert self.callbacks.separate
        scip = self.scip
        result = SCIP_RESULT.DIDNOTFIND
        for cut in self.callbacks.separate(self.adapter.get_node()):
            if len(cut.columns) == 1:
                variable = self.adapter.variables[cut.columns[0]]
                slope = cut.coefficients[0]
                tighten = scip.tightenVarUb if slope > 0 else scip.tightenVarLb
                is_infeasible, is_changed = tighten(variable, cut.limit / slope)
                if is_infeasible:
                    return SCIP_RESULT.CUTOFF
                result = SCIP_RESULT.REDUCEDDOM if is_changed else result
                continue
            row = scip.createEmptyRowSepa(self, lhs=None, rhs=cut.limit, local=cut.is_local)
            scip.cacheRowExtensions(row)
            for column, value in zip(cut.columns.tolist(), cut.coefficients.tolist(), strict=True):
                scip.addVarToRow(row, self.adapter.variables[column], value)
            scip.flushRowExtensions(row)
            is_infeasible = scip.addCut(row, forcecut=len(cut.columns) <= 2)
            scip.releaseRow(row)
            if is_infeasible:
                return SCIP_RESULT.CUTOFF
            result = SCIP_RESULT.SEPARATED if result == SCIP_RESULT.DIDNOTFIND else result
        return result


class _Propagator(_Plugin, pyscipopt.Prop):  # type: ignore[misc]
    def propexec(self, _: Any) -> dict[str, Any]:
        return self.adapter.run_guarded(self._propagate)

    def propresprop(self, *_: Any) -> dict[str, Any]:
        return {"result": SCIP_RESULT.DIDNOTFIND}

    def _propagate(self) -> Any:
        assert self.callbacks.propagate
        fixed = self.adapter.get_fixed_binaries()
        if (implied := self.callbacks.propagate(fixed)) is None:
            return SCIP_RESULT.CUTOFF
        changed = np.flatnonzero(implied != fixed)
        for k in changed:
            tighten = self.scip.tightenVarLb if implied[k] > 0 else self.scip.tightenVarUb
            if tighten(self.adapter.binaries[k], 1.0 if implied[k] > 0 else 0.0)[0]:
                return SCIP_RESULT.CUTOFF
        return SCIP_RESULT.REDUCEDDOM if len(changed) else SCIP_RESULT.DIDNOTFIND


class _BranchingRule(_Plugin, pyscipopt.Branchrule):  # type: ignore[misc]
    def branchexeclp(self, _: bool) -> dict[str, Any]:
        return self.adapter.run_guarded(self._branch)

    def branchexecps(self, _: bool) -> dict[str, Any]:
        return {"result": SCIP_RESULT.DIDNOTRUN}

    branchexecext = branchexecps

    def _branch(self) -> Any:
        assert self.callbacks.shortlist
        shortlist = [
            self.adapter.binaries[k] for k in self.callbacks.shortlist(self.adapter.get_node())
        ]
        if not shortlist:
            return SCIP_RESULT.DIDNOTRUN
        self.scip.branchVar(
            self._select_by_strong_branching(shortlist) if len(shortlist) > 1 else shortlist[0]
        )
        self.callbacks.branched()
        return SCIP_RESULT.BRANCHED

    def _select_by_strong_branching(self, shortlist: list[Any]) -> Any:
        """Return the binary with the largest product of its children's LP bound increases."""
        objective = self.scip.getLPObjVal()
        scores = []
        self.scip.startStrongbranch()
        for variable in shortlist:
            down, up, *_ = self.scip.getVarStrongbranch(
                variable, _STRONG_BRANCHING_ITERATIONS, idempotent=True
            )
            scores.append(
                max(down - objective, _MIN_BOUND_INCREASE)
                * max(up - objective, _MIN_BOUND_INCREASE)
            )
        self.scip.endStrongbranch()
        return shortlist[int(np.argmax(scores))]
