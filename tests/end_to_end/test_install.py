"""The quickstart, from the checkout and from an installed wheel."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support.models import ROOT, run_vesper

import verifier
from verifier.api.warm_up import prepare_kernels

QUERY = "configs/cruise/actuator-limits.vnnlib"
NETWORK = "configs/cruise/controller.onnx"
QUICKSTART_VERDICTS = ["sat"] * 2 + ["unsat"] * 3


def read_quickstart_verdicts(directory):
    lines = (directory / "results/quickstart/results.jsonl").read_text().splitlines()
    return sorted(json.loads(line)["verdict"] for line in lines)


def test_quickstart_meets_its_expectations(tmp_path):
    process = run_vesper("run", ROOT / "configs/quickstart.yaml", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert read_quickstart_verdicts(tmp_path) == QUICKSTART_VERDICTS


def test_init_restores_what_is_missing_and_overwrites_nothing(tmp_path):
    job, *other_radius = reversed(verifier.init(tmp_path))
    assert tmp_path / "cruise/controller.onnx" in other_radius
    job.write_text("mine")
    other_radius[0].unlink()
    assert verifier.init(tmp_path) == other_radius[:1]
    assert job.read_text() == "mine"
    with pytest.raises(verifier.InputError, match="cannot be written"):
        verifier.init(job)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_wheel_from_a_git_url_runs_the_quickstart_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    build = ["wheel", "--no-deps", "--no-build-isolation", f"git+{ROOT.as_uri()}"]
    subprocess.run([*pip, *build], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("vesper_verifier-*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)
    assert not (tmp_path / "site/encodings").exists()
    assert (tmp_path / "site/verifier/encodings/bigm.py").is_file()

    def run_installed(*arguments):
        process = subprocess.run(
            [tmp_path / "site/bin/vesper", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process

    run_installed("init")
    # This copy lacks one compiled kernel. Compiling it is announced, and not charged to the query.
    prepare_kernels()
    for path in (ROOT / "verifier").rglob("*.nb[ci]"):
        if not path.name.startswith("elimination."):
            target = tmp_path / "site" / path.relative_to(ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    first_query = run_installed("verify", QUERY, "--network", NETWORK, "--timeout", "2")
    assert "Compiling" in first_query.stderr
    assert first_query.stdout == "unsat\n"
    run_installed("run", "configs/quickstart.yaml")
    assert read_quickstart_verdicts(tmp_path) == QUICKSTART_VERDICTS
