"""Bundling the files of an instance, and caching them on a worker."""

from pathlib import Path

import onnx
import pytest
from support.batches import HOLDS, build_scaled_relu, save_with_side_file, write_example_files
from support.models import build_dense_model, draw_layers

from verifier.jobs.cluster import file_transfer
from verifier.jobs.cluster.file_transfer import FileBundle, FileCache, pack_files
from verifier.jobs.fingerprints import Fingerprints
from verifier.jobs.instances import Instance


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Use paths relative to a directory that is not the workers', so they cannot read them."""
    monkeypatch.chdir(write_example_files(tmp_path))
    return Path()


def test_large_file_is_sent_only_on_request(directory):
    onnx.save(build_dense_model(draw_layers(0, [1, 300, 300, 1])), directory / "net.onnx")
    instance = Instance(**HOLDS, job_directory=directory)
    file_cache = FileCache(directory / "cache")
    digests_only, with_contents = (
        pack_files(instance, Fingerprints(), include_all) for include_all in (False, True)
    )
    assert file_cache.unpack_files(instance, digests_only) is None
    file_cache.unpack_files(instance, with_contents)
    copy = file_cache.unpack_files(instance, digests_only).get_path("net.onnx")
    assert copy.is_relative_to("cache")
    assert copy.read_bytes() == (directory / "net.onnx").read_bytes()


def test_side_file_outside_model_directory_is_not_sent(directory):
    (directory / "inner").mkdir()
    save_with_side_file(build_scaled_relu(1.0), directory / "side.onnx")
    model = onnx.load(directory / "side.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (directory / "inner/net.onnx").write_bytes(model.SerializeToString())
    instance = Instance("inner/net.onnx", "holds.vnnlib", directory)
    assert list(pack_files(instance, Fingerprints(), True)["inner/net.onnx"].files) == ["net.onnx"]


def test_least_recently_used_bundle_is_deleted(directory, monkeypatch):
    monkeypatch.setattr(file_transfer, "_MAX_CACHED_BUNDLES", 2)
    instance = Instance(**HOLDS, job_directory=directory)
    file_cache = FileCache(directory / "cache")
    for digest in "abac":
        file_cache.unpack_files(instance, {"file": FileBundle(digest, {"file": b"data"})})
    assert {path.name for path in (directory / "cache").iterdir()} == {"a", "c"}
    assert file_cache.unpack_files(instance, {"file": FileBundle("b", None)}) is None


def test_instance_keeps_more_bundles_than_cache_limit(directory, monkeypatch):
    monkeypatch.setattr(file_transfer, "_MAX_CACHED_BUNDLES", 1)
    bundles = {name: FileBundle(name, {name: name.encode()}) for name in "abc"}
    instance = Instance(**HOLDS, job_directory=directory)
    local_instance = FileCache(directory / "cache").unpack_files(instance, bundles)
    assert [local_instance.get_path(name).read_text() for name in bundles] == ["a", "b", "c"]
