"""One seed on one thread gives one search, at any clock speed and with or without recording."""

import time
from dataclasses import replace

import pytest
from support.certificates import DEEP_NETWORK, build_threshold_query
from support.models import build_dense_model, draw_layers

import verifier
from verifier import Settings
from verifier.api.warm_up import prepare_kernels

FEW_INPUTS = DEEP_NETWORK.model, build_threshold_query(0.002)
MANY_INPUTS = (
    build_dense_model(draw_layers(0, (20, 16, 16, 16, 1))),
    verifier.box_property([-1] * 20, [1] * 20, ensure="y[0] <= 3"),
)
EASY = DEEP_NETWORK.model, build_threshold_query(0.3)
MILP = {"strategy": "milp", "bounds": "symbolic"}
# The model and the query, the settings, and the statistic that the engine must increase.
CASES = {
    "input splitting": (FEW_INPUTS, {}, "boxes"),
    "ReLU splitting": (FEW_INPUTS, {"strategy": "phases"}, "phase_splits"),
    "scheduled engines": (MANY_INPUTS, {}, "phase_splits"),
    "HiGHS": (EASY, MILP, "milp_nodes"),
    "SCIP": (EASY, MILP | {"solver": "scip"}, "milp_nodes"),
}


def run_search(case, certificate=None):
    """Return the statistics of the search, without its timings."""
    (model, query), changes, counter_name = CASES[case]
    settings = Settings(seed=7, threads=1, **changes)
    result = verifier.verify(model, query, None, settings, certificate=certificate)
    assert (result.verdict, result.warnings) == ("unsat", ())
    assert getattr(result.stats, counter_name) > 0
    return replace(result.stats, seconds={})


def scale_clocks(monkeypatch, speed):
    for name in ("monotonic", "perf_counter", "process_time"):
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda clock=clock: speed * clock())


@pytest.mark.parametrize("case", CASES)
def test_search_and_certificate_are_independent_of_clock_speed(case, tmp_path, monkeypatch):
    prepare_kernels()
    expected_stats = run_search(case, tmp_path / "expected")
    for speed in (1e-3, 10):
        with monkeypatch.context() as patch:
            scale_clocks(patch, speed)
            assert run_search(case, tmp_path / "actual") == expected_stats
        assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


@pytest.mark.parametrize("case", CASES)
def test_recording_does_not_change_the_search(case, tmp_path):
    assert run_search(case, tmp_path / "proof.vcert") == run_search(case)
