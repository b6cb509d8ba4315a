"""Compiles the kernels, or loads them from the cache, before a timeout starts to count."""

from verifier.search.devices import has_started_gpu, load_gpu_backend, require_gpu
from verifier.search.milp.solving import load_solver
from verifier.search.warm_up import warm_up_checker, warm_up_reuse, warm_up_search
from verifier.settings import Settings


def prepare_kernels(
    settings: Settings | None = None, certificates: bool = False, reuse: bool = False
) -> None:
    """Load the search's kernels, and those for `certificates` and for `reuse` if they are needed.

    A solver or a GPU that `settings` names, and that is missing, is reported at once.
    """
    warm_up_search()
    if certificates:
        warm_up_checker()
    if reuse:
        warm_up_reuse()
    if settings:
        load_solver(settings.solver)
        if settings.device == "cuda":
            require_gpu()


def prepare_device(settings: Settings) -> None:
    """Load the GPU's kernels if `settings` demand them. A later fork then has no GPU."""
    if settings.device == "cuda":
        load_gpu_backend()


def can_fork_for(settings: Settings) -> bool:
    """Whether a process forked from this one could run a query with `settings`."""
    return settings.device != "cuda" or not has_started_gpu()
