"""Time limits. A stage that never returns simulates a slow one, so nothing is timed."""

import math
from threading import Event

import pytest
from support.audits import ABSOLUTE, HALVE, collect_findings
from support.gated import apply_skipping, enumerate_gated_network

import verifier
from verifier.adaptive import analysis, proof
from verifier.audit import extrema, plot_data, prover, term_bounds


@pytest.fixture
def block_stage(monkeypatch):
    """Blocks a function until the test ends. The test fails if it was not called, or waited for."""
    started = Event()
    released = Event()
    returned = Event()

    def wait_for_release(*arguments, **keywords):
        started.set()
        released.wait(60)
        returned.set()

    yield lambda owner, name: monkeypatch.setattr(owner, name, wait_for_release)
    was_abandoned = started.is_set() and not returned.is_set()
    released.set()
    assert was_abandoned


def test_audit_does_not_wait_for_composition(tmp_path, block_stage):
    block_stage(prover, "compose_model")
    loop = {"steps": 500, "always": "x <= 3", "timeout": 1}
    (finding,) = collect_findings(tmp_path, HALVE, [loop], plant={"x": "x + y"})
    assert finding.status == "undecided" and "time limit" in finding.summary


def test_slow_tube_leaves_time_for_the_verdict(tmp_path, block_stage):
    block_stage(term_bounds, "compose_model")
    loop = {"steps": 2, "always": "x <= 3", "timeout": 6}
    (finding,) = collect_findings(tmp_path, HALVE, [loop], plant={"x": "x + y"})
    assert (finding.status, finding.tube) == ("holds", None) and "no tube" in finding.notes[0]


def test_audit_does_not_wait_for_a_map(tmp_path, block_stage):
    block_stage(plot_data, "map_regions")
    (finding,) = collect_findings(
        tmp_path, ABSOLUTE, [{"then": "y <= 1", "timeout": 3}], picture_seconds=99
    )
    assert (finding.status, finding.map) == ("violated", None) and "no map" in finding.notes[0]


@pytest.mark.parametrize(
    ("owner", "name", "is_finite"),
    [(extrema.LocalSearch, "refine_point", True), (term_bounds, "compose_model", False)],
)
def test_range_does_not_wait(block_stage, owner, name, is_finite):
    block_stage(owner, name)
    (finding,) = verifier.output_range(ABSOLUTE, lower=-1, upper=2, timeout=2).values()
    assert finding.status == "undecided" and finding.range.low <= 0 and finding.range.high >= 2
    assert math.isfinite(finding.range.high) == is_finite


def test_radius_does_not_wait_for_loading(block_stage):
    block_stage(prover, "load_model")
    finding = verifier.safe_radius(ABSOLUTE, 0, "y[0] < 0.5", timeout=1)
    assert (finding.status, finding.radius.safe) == ("undecided", None)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (analysis, "InputSet"),
        (analysis.IlfoAttack, "select_costliest"),
        (proof.GateAnalysis, "tighten_state"),
    ],
)
def test_cost_analysis_does_not_wait(block_stage, owner, name):
    case = enumerate_gated_network(apply_skipping, 2)
    block_stage(owner, name)
    settings = verifier.Settings(attack=name != "tighten_state")
    result = verifier.cost(case.model, box=(-1, 1), timeout=1, settings=settings)
    assert result.bound >= max(case.costs) and "time limit" in result.reason
