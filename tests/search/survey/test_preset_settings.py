"""The precedence of presets and explicit settings."""

import json

import pytest
from support.models import ROOT, run_vesper

import verifier
from verifier import Settings
from verifier.jobs.instances import read_job
from verifier.jobs.schema import Comparison
from verifier.jobs.variants import list_variants
from verifier.presets import PRESETS

CRUISE = ROOT / "configs/cruise"


def test_explicit_settings_override_a_preset():
    assert Settings(preset="venus").split_depth == 0
    assert Settings(preset="venus", split_depth=12).split_depth == 12  # which is the default
    changed = Settings(bounds="lp").with_changes({"preset": "venus", "strategy": "auto"})
    assert (changed.bounds, changed.strategy, changed.stable_share) == ("lp", "auto", 0.8)
    assert changed.with_changes({"seed": 1}).strategy == "auto"
    other = Settings(preset="venus", seed=3).with_changes({"preset": "star-sets"})
    assert other == Settings(preset="star-sets", seed=3)


@pytest.mark.parametrize(
    "changes", [{"preset": "venice"}, {"preset": []}, {"multi_neuron": 4}, {"stable_share": 80}]
)
def test_invalid_setting_is_named(changes):
    for create_settings in (lambda: Settings(**changes), lambda: Settings().with_changes(changes)):
        with pytest.raises(verifier.InputError, match=next(iter(changes))):
            create_settings()


def test_comparison_merges_presets_in_order_of_precedence(tmp_path):
    job = {
        "settings": {"preset": "star-sets", "split_depth": 12},
        "variants": {"common": {}, "custom": {"preset": "venus", "bounds": "auto"}},
        "instances": [
            {
                "network": str(CRUISE / "controller.onnx"),
                "property": str(CRUISE / "brakes-when-close.vnnlib"),
            }
        ],
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    process = run_vesper(
        "compare", tmp_path / "job.yaml", "--out", tmp_path / "out", "--preset", "abstraction"
    )
    assert process.returncode == 0, process.stderr
    records = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    assert {record["variant"]: record["settings"] for record in records} == {
        "common": vars(Settings(preset="abstraction", threads=1)),
        "custom": vars(Settings(preset="venus", bounds="auto", split_depth=12, threads=1)),
    }


def test_survey_comparison_includes_every_preset():
    path = ROOT / "configs/survey-presets.yaml"
    variants = list_variants(read_job(Comparison, path), path)
    assert {variant.changes.get("preset") for variant in variants} >= set(PRESETS)
