"""Numba's disk cache, on a temporary package whose kernels compile quickly."""

import json
import os
import subprocess
import sys

from support.models import ROOT

KERNEL = "from verifier.numerics.jit import kernel\n{}\n@kernel\ndef compute():\n    return {}\n"
INNER = "from verifier.numerics.jit import inner\n{}\n@inner\ndef get_value():\n    return {}\n"
# Each kernel has its own module and its own dependency, so that no change can mask another.
KERNELS = {
    "imported_constant": ("from tiny.constant import VALUE", "VALUE"),
    "module_attribute": ("from tiny import attribute", "attribute.VALUE"),
    "inner_function": ("from tiny.function import get_value", "get_value()"),
    "indirect_constant": ("from tiny.indirect import get_value", "get_value()"),
}
SCRIPT = """
import importlib, json, sys
from verifier.numerics.jit import report_compilation
with report_compilation():
    print(json.dumps([importlib.import_module(f"tiny.{name}").compute() for name in sys.argv[1:]]))
"""


def write_package(directory):
    package = directory / "tiny"
    package.mkdir()
    (package / "__init__.py").touch()
    for name, parts in KERNELS.items():
        (package / f"{name}.py").write_text(KERNEL.format(*parts))
    (package / "indirect.py").write_text(INNER.format("from tiny.leaf import VALUE", "VALUE"))
    write_dependencies(package, 1)
    return package


def write_dependencies(package, value):
    for name in ("constant", "attribute", "leaf"):
        (package / f"{name}.py").write_text(f"VALUE = {value}\n")
    (package / "function.py").write_text(INNER.format("", value))


def run_kernels(directory, names, **variables):
    """Return the kernels' results, and whether any of them was compiled."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    process = subprocess.run(
        [sys.executable, "-B", "-c", SCRIPT, *names],
        cwd=directory,
        env=environment | {"PYTHONPATH": str(ROOT)} | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), "Compiling" in process.stderr


def test_a_change_in_another_module_invalidates_the_cache(tmp_path):
    package = write_package(tmp_path)
    assert run_kernels(tmp_path, KERNELS) == ([1] * len(KERNELS), True)
    assert run_kernels(tmp_path, KERNELS) == ([1] * len(KERNELS), False)
    write_dependencies(package, 2)
    assert run_kernels(tmp_path, KERNELS) == ([2] * len(KERNELS), True)


def test_a_kernel_runs_with_no_writable_cache_directory(tmp_path):
    # Permissions do not restrict root, so regular files occupy the directories' paths.
    (write_package(tmp_path) / "__pycache__").touch()
    home = tmp_path / "home"
    home.touch()
    variables = {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    assert run_kernels(tmp_path, ["inner_function"], **variables) == ([1], True)
    assert not list(tmp_path.rglob("*.nbi"))
