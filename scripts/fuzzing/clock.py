"""Makes a query's timeout count CPU time, so that a loaded machine explores as much."""

import time
from concurrent.futures import wait
from types import SimpleNamespace
from unittest.mock import patch

from verifier import budget
from verifier.api import verification

_MAX_SLOWDOWN = 30  # elapsed time over CPU time, after which a query is abandoned


def _wait_longer(futures, timeout):
    return wait(futures, timeout and _MAX_SLOWDOWN * timeout)


def use_cpu_clock(stack):
    """Measure timeouts in this process's CPU time, until the ExitStack `stack` closes."""
    clock = SimpleNamespace(monotonic=time.process_time)
    stack.enter_context(patch.object(budget, "time", clock))
    stack.enter_context(patch.object(verification, "time", clock))
    stack.enter_context(patch.object(verification, "wait", _wait_longer))
