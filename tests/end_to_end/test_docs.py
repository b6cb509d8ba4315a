"""The manual's examples, run in an empty directory after `vesper init`."""

import dataclasses
import re
import shlex

import numpy as np
import onnx
import pytest
import yaml
from support.models import ROOT, build_dense_model, run_vesper

import verifier
from verifier.adaptive.gate_file import Gates
from verifier.adaptive.job import CostJob
from verifier.audit.schema import Audit
from verifier.jobs.schema import Comparison, Job
from verifier.spec.parsers.yaml_property import WrittenProperty
from verifier.validation import validate

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# Examples that need the reader's files, machines or libraries.
UNAVAILABLE_EXAMPLE = re.compile(
    r"acasxu|configs/survey|HOST|QUERY|FLAG|import torch|dask_jobqueue"
)


def find_code_blocks(page, languages):
    return re.findall(rf"```({languages})\n(.*?)```", PAGES[page].read_text(), re.S)


def iterate_examples(page):
    """Yield (language, text) for the Python blocks and `vesper` commands of `page`, in order."""
    for language, text in find_code_blocks(page, "sh|python"):
        lines = text.replace("\\\n", " ").replace("scripts/with-env ", "").splitlines()
        parts = [text] if language == "python" else [x for x in lines if x.startswith("vesper ")]
        yield from ((language, part) for part in parts if not UNAVAILABLE_EXAMPLE.search(part))


def write_tutorial_files(directory):
    """Write the tutorial's control law in place of its trained network, to avoid PyTorch."""
    gain = np.array([2.6, 4.5, 43.0 * 0.2, 10.8]) / 10
    onnx.save(
        build_dense_model([([gain, gain], [1, -1]), ([[1, -1]], [-1])]), directory / "policy.onnx"
    )
    (directory / "cartpole.yaml").write_text(find_code_blocks("tutorial.md", "yaml")[0][1])
    (directory / "techniques.py").write_text(find_code_blocks("extending.md", "python")[0][1])


@pytest.mark.parametrize("page", [page for page in PAGES if any(iterate_examples(page))])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verifier.init()
    write_tutorial_files(tmp_path)
    for language, text in iterate_examples(page):
        if page == "README.md" and text.startswith("vesper audit"):
            assert text in PAGES["audits.md"].read_text()  # which runs it
            continue
        if language == "python":
            assert "assert" in text
            exec(text, {})
            continue
        options = ["--timeout", "0.1"] if text.startswith(("vesper compare", "vesper cost")) else []
        process = run_vesper(*shlex.split(text, comments=True)[1:], *options)
        has_violations = text.startswith("vesper audit")  # on purpose
        assert process.returncode == has_violations, (text, process.stdout, process.stderr)
        assert not process.stdout.startswith(("unknown", "timed-out")), (text, process.stderr)


@pytest.mark.parametrize(
    ("page", "kinds"),
    [
        ("audits.md", [Audit]),
        ("comparing.md", [Comparison]),
        ("cost.md", [CostJob, Gates]),
        ("formats.md", [WrittenProperty] * 3),
        ("jobs.md", [Job]),
    ],
)
def test_yaml_examples_are_valid(page, kinds):
    texts = [
        text for _, text in find_code_blocks(page, "yaml") if not text.startswith("requirements:")
    ]
    for kind, text in zip(kinds, texts, strict=True):
        assert isinstance(validate(kind, yaml.safe_load(text)), kind)


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (name or page)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_setting_and_statistic_is_documented():
    stats = verifier.Result(verifier.Verdict.UNKNOWN).stats
    usage = PAGES["usage.md"].read_text()
    fields = dataclasses.fields(verifier.Settings) + dataclasses.fields(stats)
    assert [field.name for field in fields if f"`{field.name}`" not in usage] == []
