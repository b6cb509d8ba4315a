"""Audit files on small systems whose behaviour is known analytically."""

import onnx
import yaml

import verifier
from support.models import build_dense_model

ABSOLUTE = build_dense_model([([[1], [-1]], [0, 0]), ([[1, 1]], [0])])  # |x|
HALVE = build_dense_model([([[1], [-1]], [0, 0]), ([[-0.5, 0.5]], [0])])  # -x / 2


def write_audit(directory, model, requirements, others=None, **system):
    """By default, one input x in [-1, 2] and one output y. `others` are further models, by name."""
    for name, proto in {"net.onnx": model, **(others or {})}.items():
        onnx.save(proto, directory / name)
    named_requirements = [{"name": f"r{k}", **fields} for k, fields in enumerate(requirements)]
    signals = {"inputs": {"x": {"range": [-1, 2]}}, "outputs": {"y": {}}}
    file = {
        "network": "net.onnx",
        "picture_seconds": 0,
        **signals,
        **system,
        "requirements": named_requirements,
    }
    (directory / "audit.yaml").write_text(yaml.safe_dump(file, sort_keys=False), encoding="utf-8")
    return directory / "audit.yaml"


def collect_findings(directory, *arguments, **system):
    result = verifier.run_audit(write_audit(directory, *arguments, **system), directory / "out")
    return [entry.finding for entry in result.requirements]


def format_verdicts(findings):
    return " ".join(finding.verdict for finding in findings)
