"""Every bound of an audit includes the rounding, unless the settings ask for the real numbers."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.audits import collect_findings, write_audit
from support.gated import OnnxBackend
from support.models import build_dense_model

import verifier
from verifier.cli import vesper

OFFSET = 2.0**24
# relu(x + OFFSET) - OFFSET is x over the reals. In float32 it is 2 for every x from 1.1 to 1.2.
CANCELLING = build_dense_model([([[1]], [OFFSET]), ([[1]], [-OFFSET])])
INPUTS = {"x": {"range": [1.1, 1.2]}}
REAL = verifier.Settings(arithmetic="real")


def test_cancelling_model_rounds_to_two():
    assert verifier.load_model(CANCELLING).run(np.array([1.15])) == 2


@pytest.mark.parametrize("timeout", [1e-9, 5])
def test_range_encloses_the_rounded_value(timeout):
    (finding,) = verifier.output_range(CANCELLING, lower=1.1, upper=1.2, timeout=timeout).values()
    assert finding.range.high >= 2 and finding.arithmetic == "float32"


def test_radius_is_safe_in_floating_point():
    options = {"lower": 0, "upper": 1.2, "timeout": 5}
    finding = verifier.safe_radius(CANCELLING, 0.5, "y[0] <= 1.5", **options)
    assert (finding.radius.safe or 0) <= 0.5


@pytest.mark.parametrize("arithmetic", ["auto", "real"])
def test_tubes_and_maps_follow_the_arithmetic(tmp_path, arithmetic):
    requirements = [{"steps": 1, "always": "x <= 99"}, {"then": "y <= 1.15"}]
    options = {"inputs": INPUTS, "plant": {"x": "y"}, "picture_seconds": 0.5}
    loop, condition = collect_findings(
        tmp_path, CANCELLING, requirements, settings={"arithmetic": arithmetic}, **options
    )
    report = (tmp_path / "out/report.html").read_text()
    if arithmetic == "real":
        assert loop.tube.bounds["x"][1, 1] < 1.21 and condition.map.shares["safe"] > 0.4
        assert loop.arithmetic == condition.arithmetic == "real"
        assert "bounds over the real numbers only" in report
    else:
        assert loop.tube.bounds["x"][1, 1] >= 2 and condition.map.shares["safe"] == 0
        assert loop.arithmetic == condition.arithmetic == "float32"
        assert "bounds that include the network" in report


def test_cost_includes_the_rounding_of_a_score():
    ops = OnnxBackend(0)
    score = ops.add(
        ops.add_relu(ops.add(ops.add_node("Gather", "x", [0], axis=1), OFFSET)), -OFFSET
    )
    model = ops.build_model(ops.where(ops.is_above(score, 1.5), ops.add_dense("x", 2, 2), "x"))
    options = {"point": [0.5, 0.5], "box": (0.5, 1.2), "timeout": 10}
    rounded = verifier.cost(model, settings=verifier.Settings(attack=False), **options)
    assert (rounded.bound, rounded.arithmetic) == (4, "float32")
    assert verifier.cost(model, settings=REAL, **options).record()["arithmetic"] == "real"


def test_cost_in_an_audit_includes_the_rounding_of_a_state(tmp_path):
    """0.1 is below the threshold, float32(0.1), until it is cast to the model's type."""
    ops = OnnxBackend(0)
    runs = ops.add_node("GreaterOrEqual", ops.add_node("Gather", "x", [0], axis=1), 0.1)
    model = ops.build_model(ops.add_dense(ops.where(runs, ops.add_dense("x", 2, 2), "x"), 2, 1))
    inputs = {"a": {"range": [0, 1]}, "b": {"range": [0, 1]}}
    requirements = [{"cost": 2, "when": f"a <= {limit}"} for limit in (0.1, 0.09)]
    at_threshold, below = collect_findings(tmp_path, model, requirements, inputs=inputs)
    assert at_threshold.status != "holds" and (below.status, below.arithmetic) == (
        "holds",
        "float32",
    )


@pytest.mark.parametrize(("setting", "claim"), [("auto", "float32"), ("real", "real numbers only")])
def test_commands_print_their_arithmetic(tmp_path, setting, claim):
    ops = OnnxBackend(0)
    onnx.save(
        ops.build_model(ops.where(ops.is_above("x", 0), ops.add_dense("x", 2, 2), "x")),
        tmp_path / "g.onnx",
    )
    job = tmp_path / "cost.yaml"
    job.write_text(json.dumps({"analyses": [{"network": "g.onnx", "box": [[1, 2], [1, 2]]}]}))
    audit = write_audit(tmp_path, build_dense_model([([[2]], [0])]), [{"then": "y <= 5"}])
    for arguments in (
        ["audit", audit, "--out", tmp_path / "out"],
        ["range", audit],
        ["radius", audit, "--point", 0, "--ensure", "y <= 1"],
        ["cost", job],
    ):
        result = CliRunner().invoke(
            vesper, [*map(str, arguments), "--set", f"arithmetic={setting}"]
        )
        assert claim in result.output, arguments
