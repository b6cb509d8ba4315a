"""Stored keys stay valid when a setting is added."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from support.batches import HOLDS, VIOLATED, write_example_files, write_job
from support.models import ROOT

from verifier import Settings, run_job
from verifier.jobs import instances
from verifier.jobs.schema import Job


@dataclass(frozen=True)
class ExtendedSettings(Settings):
    new_choice: str = "auto"
    new_list: tuple[str, ...] = ()


def extend_settings(monkeypatch):
    monkeypatch.setattr("verifier.settings.Settings", ExtendedSettings)
    monkeypatch.setattr(instances, "Settings", ExtendedSettings)


def test_keys_equal_those_stored_by_0_2_0(tmp_path, monkeypatch):
    monkeypatch.setattr(instances, "__version__", "0.2.0")
    (tmp_path / "points.csv").write_text("1.0,0.0\n")
    path = write_job(
        tmp_path,
        HOLDS,
        HOLDS | {"timeout": 9, "settings": {"solver": "scip", "seed": 3}},
        HOLDS | {"property": {"box": [[0, 1]], "ensure": "y[0] <= 2"}},
        HOLDS | {"property": {"robustness": {"points": "points.csv", "radius": 0.5}}},
    )
    job_instances = instances.list_instances(instances.read_job(Job, path), path, None, {})
    assert [instance.compute_key() for instance in job_instances] == [
        "936a9de2d73ecef9bdfebdb77c0f073c",
        "997833a5ff308adaa77646ed509ea1e6",
        "5b816b13eef6702c5526fce13d8e50a1",
        "cf0b2253b28e313127c7608a3c23870d",
    ]


def test_new_setting_changes_key_only_if_not_default():
    instance = instances.Instance(**HOLDS, job_directory=Path())
    default_key, choice_key, list_key = (
        replace(instance, settings=ExtendedSettings(**changes)).compute_key()
        for changes in ({}, {"new_choice": "other"}, {"new_list": ("a",)})
    )
    assert default_key == instance.compute_key()
    assert len({default_key, choice_key, list_key}) == 3


def test_run_resumes_after_setting_is_added(tmp_path, monkeypatch):
    job = write_job(write_example_files(tmp_path), HOLDS, VIOLATED)
    run_job(job, tmp_path / "out")
    extend_settings(monkeypatch)
    assert run_job(job, tmp_path / "out").resumed == 2


def test_run_of_0_1_0_resumes_after_setting_is_added(tmp_path, monkeypatch):
    directory = shutil.copytree(ROOT / "tests/fixtures/released/0.1.0/runs", tmp_path / "runs")
    extend_settings(monkeypatch)
    result = run_job(directory / "job.yaml", directory / "certified")
    assert (result.resumed, result.failures) == (3, [])
