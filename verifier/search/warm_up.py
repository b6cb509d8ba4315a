"""Compiles the kernels, or loads them from Numba's cache, before any time limit starts."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from verifier.attack.search import Attack
from verifier.bounds.dual import DualBound
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.search_trees import SearchParameters, bound_by_branching
from verifier.budget import Budget
from verifier.checker.proof import ProofChecker
from verifier.network.nonlinear_operators import TANH, evaluate_operator
from verifier.network.self_check import check_against_runtime
from verifier.network.smooth_bounds import build_envelope, compute_interval
from verifier.numerics.jit import report_compilation
from verifier.proof.recorder import ProofRecorder, Purpose
from verifier.search.context import create_context
from verifier.search.input_split.engine import InputSplitSearch
from verifier.search.input_split.kernel import search_boxes
from verifier.search.input_split.nonlinear.kernel import search_boxes as search_nonlinear_boxes
from verifier.search.input_split.nonlinear.workspace import warm_up_nonlinear_kernel
from verifier.search.reuse.saved_trees import warm_up_saved_trees
from verifier.search.root_bounds import build_root, compute_root_bounds
from verifier.settings import Settings
from verifier.spec.problem import Problem, build_warm_up_problem


@cache
def warm_up_search() -> None:
    with report_compilation():
        _prove_example(build_warm_up_problem(), ProofRecorder())
        # Only smooth networks need these. If they are cached, such a query loads them itself.
        if _was_compiled(search_boxes) or not _has_cache_file(search_nonlinear_boxes):
            warm_up_smooth_kernels()


@cache
def warm_up_checker() -> None:
    problem = build_warm_up_problem()
    recorder = ProofRecorder(Purpose.CERTIFICATE)
    _prove_example(problem, recorder)
    with report_compilation(), np.errstate(all="ignore"):
        checker = ProofChecker(problem, lambda case: case.box, False, lambda: None)
        checker.check(recorder.root.serialise())
    recorder.clear()


@cache
def warm_up_reuse() -> None:
    with report_compilation():
        warm_up_saved_trees()


def warm_up_smooth_kernels() -> None:
    """The last kernel imports the others' modules, so its cache file shows that all are cached."""
    origin = np.zeros(1)
    evaluate_operator(TANH, origin)
    compute_interval(TANH, origin, origin)
    build_envelope(TANH, origin, origin, 1)
    warm_up_nonlinear_kernel()


def _was_compiled(kernel: Any) -> bool:
    """Whether this process found no cached code for `kernel`, as with a new Numba or processor."""
    return bool(kernel.stats.cache_misses)


def _has_cache_file(kernel: Any) -> bool:
    """Whether the cache has an index for `kernel`, whose name includes a hash of its source."""
    pattern = f"*.{kernel.py_func.__qualname__}-*.nbi"
    return bool(kernel.stats.cache_path) and any(Path(kernel.stats.cache_path).glob(pattern))


def _prove_example(problem: Problem, recorder: ProofRecorder) -> None:
    context = create_context(Settings(), Budget(), recorder)
    check_against_runtime(problem.network, np.array([0]), lambda point: point)
    root = build_root(problem, problem.box, context)
    Attack(root.network, context.rng).explore_box(1, context.budget)
    network = reduce_network(compute_root_bounds(root, context).network, context)
    atom, one = np.array([network.first_atom]), np.ones(1, int)
    dual = DualBound(network, context)
    bound_by_branching(dual, atom, one, 0 * one, SearchParameters(0, 0), context)
    InputSplitSearch(network, context).run(np.inf)
