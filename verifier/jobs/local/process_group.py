"""Creates a process group that is killed when the creating process exits."""

import subprocess
import sys

# The leader blocks on stdin, which closes when the parent exits, even by SIGKILL.
_WATCHDOG_SOURCE = "import os; print(flush=True); os.read(0, 1); os.killpg(0, 9)"


def start_process_group() -> subprocess.Popen[bytes]:
    """Return the group's leader. Leaving its `with` block, or exiting, kills the group."""
    leader = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHDOG_SOURCE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,
    )
    assert leader.stdout
    leader.stdout.readline()  # wait for its start-up, to exclude that from timings
    return leader
