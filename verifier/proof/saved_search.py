"""The file of a saved search, and what a later search reads from it or from a certificate."""

from pathlib import Path
from typing import NamedTuple

from verifier.checker.certificate import KIND as CERTIFICATE_KIND
from verifier.errors import InputError, check_format_version
from verifier.files import read_bytes
from verifier.packing import MAX_BYTES, pack, unpack
from verifier.proof.recorder import ProofRecorder
from verifier.proof.steps import StoredStep, TreeStep

KIND, FORMAT = "vesper-search", 1
_MAX_SAVED_BYTES = 64 * 2**20


class EarlierSearch(NamedTuple):
    steps: tuple[StoredStep, ...] = ()
    counterexample: tuple[float, ...] | None = None


def pack_search(recorder: ProofRecorder) -> bytes | None:
    """The steps to each refutation or last checkpoint. None if they are not worth a file."""
    goal = recorder.root
    for label, network in list(goal.checkpoints.items()):
        if node := recorder.get_node(network):
            goal.refutations.setdefault(label, node)
    steps = goal.serialise()[0]
    if not any(step["do"] == TreeStep.action for step in steps):
        return None
    data = pack({"kind": KIND, "format": FORMAT, "goals": [steps]})
    return data if len(data) <= _MAX_SAVED_BYTES else None


def read_earlier_search(path: Path) -> EarlierSearch:
    try:
        fields = unpack(read_bytes(path, MAX_BYTES))
        if fields["kind"] not in (KIND, CERTIFICATE_KIND):
            raise ValueError(fields["kind"])
        check_format_version(fields["format"], FORMAT, str(path))
        point = tuple(map(float, fields["inputs"])) if "inputs" in fields else None
        return EarlierSearch(tuple(fields.get("goals", [[]])[0]), point)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"{path}: is neither a certificate nor a saved search") from error
