"""scripts/with-env in a temporary copy, with mock interpreters and a mock uv on PATH."""

import shutil
import subprocess

import pytest
from support.models import ROOT

VERSION = "3.14"
# `-m venv` copies the mock, `-m pip` is logged, and any other call prints the mock's origin.
PYTHON = """#!/bin/sh
case "$1 $2" in
"-c "*) case "$2" in *"'{version}'"*) exit 0 ;; *) exit 1 ;; esac ;;
"-m venv") mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && cp "$0" "$4/bin/pip" ;;
"-m pip") echo pip >>"{log}" ;;
*) echo "{origin}" ;;
esac
"""
UV = """#!/bin/sh
for version; do :; done
case "$2" in
find) [ -x "{directory}/python$version" ] && echo "{directory}/python$version" ;;
install) echo uv >>"{log}" && cp "{download}" "{directory}/python$version" ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy whose only interpreter is a `python3` of another version."""
    root = tmp_path / "a checkout"
    for name in ("scripts", "bin", "managed"):
        (root / name).mkdir(parents=True)
    shutil.copy(ROOT / "scripts/with-env", root / "scripts")
    (root / ".python-version").write_text(f"{VERSION}\n")
    for name in ("requirements.lock", "pyproject.toml", "log"):
        (root / name).touch()
    for name in ("cat", "cksum", "cp", "dirname", "mkdir"):
        (root / "bin" / name).symlink_to(shutil.which(name))
    write_python(root, "bin/python3", "3.15")
    return root


def write_executable(path, text):
    path.write_text(text)
    path.chmod(0o755)


def write_python(root, name, version=VERSION):
    write_executable(root / name, PYTHON.format(version=version, origin=name, log=root / "log"))


def write_uv(root):
    paths = {"directory": root / "managed", "download": root / "download", "log": root / "log"}
    write_executable(root / "bin/uv", UV.format(**paths))


def run_with_env(root, **variables):
    return subprocess.run(
        [root / "scripts/with-env", "python", "print", "origin"],
        env={"PATH": str(root / "bin"), **variables},
        capture_output=True,
        text=True,
    )


def read_log(root):
    return (root / "log").read_text().split()


def test_named_version_is_selected_and_installed_once(checkout):
    write_python(checkout, f"bin/python{VERSION}")
    write_uv(checkout)
    assert [run_with_env(checkout).stdout for _ in range(2)] == [f"bin/python{VERSION}\n"] * 2
    assert read_log(checkout) == ["pip"]


def test_changed_version_replaces_the_environment(checkout):
    write_python(checkout, f"bin/python{VERSION}")
    assert run_with_env(checkout).stdout == f"bin/python{VERSION}\n"
    (checkout / ".python-version").write_text("3.15\n")
    assert run_with_env(checkout).stdout == "bin/python3\n"


def test_python_variable_has_priority(checkout):
    write_python(checkout, f"bin/python{VERSION}")
    write_python(checkout, "custom")
    assert run_with_env(checkout, PYTHON=str(checkout / "custom")).stdout == "custom\n"


@pytest.mark.parametrize(
    ("origin", "expected_log"), [(f"managed/python{VERSION}", ["pip"]), ("download", ["uv", "pip"])]
)
def test_uv_provides_a_missing_interpreter(checkout, origin, expected_log):
    write_python(checkout, origin)
    write_uv(checkout)
    assert run_with_env(checkout).stdout == f"{origin}\n"
    assert read_log(checkout) == expected_log


def test_without_an_interpreter_or_uv_one_line_says_what_to_install(checkout):
    process = run_with_env(checkout)
    (message,) = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (1, "")
    assert f"install python{VERSION}" in message
    assert "install uv" in message
    assert not (checkout / ".venv").exists()
