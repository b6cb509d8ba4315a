"""A network with a known maximum, and certificates for it."""

import copy

import numpy as np

import verifier
from support.oracle import enumerate_network
from verifier import Settings
from verifier.packing import pack, unpack

DEEP_NETWORK = enumerate_network(4, (3, 12, 12, 12, 1))


MAX_OUTPUT = DEEP_NETWORK.outputs.max()


CERTIFIED_SETTINGS = {
    "boxes": (Settings(), "boxes"),
    "phases": (Settings(strategy="phases", bounds="symbolic"), "trees"),
    "trees": (Settings(strategy="phases", bounds="trees"), "trees"),
    "highs": (Settings(strategy="milp", bounds="symbolic"), "reduce"),
    "scip": (Settings(strategy="milp", solver="scip", bounds="interval"), "reduce"),
    "lp bounds": (Settings(strategy="lp", bounds="lp"), "reduce"),
    "abstraction": (Settings(preset="abstraction"), "reduce"),
    "real": (Settings(arithmetic="real"), "boxes"),
}


def create_certificate(directory, model, query, settings=None):
    result = verifier.verify(model, query, 60, settings, certificate=directory / "proof.vcert")
    assert (result.verdict, result.warnings) == ("unsat", ())
    return unpack((directory / "proof.vcert").read_bytes())


def build_threshold_query(offset):
    return DEEP_NETWORK.build_query(f"(>= Y_0 {MAX_OUTPUT + offset})")


def mutate_value(value, rng):
    """Return a copy of `value` with one random nested entry changed."""
    if isinstance(value, bytes):
        return pack(mutate_value(unpack(value), rng))
    if isinstance(value, dict | list) and value:
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.integers(len(value))
        changed = copy.copy(value)
        changed[key] = mutate_value(value[key], rng)
        return changed
    if not (isinstance(value, np.ndarray) and value.size):
        return [None, -1, 0, "split", [], {}][rng.integers(6)]
    extreme_values = [0, -1, 1, 2, 1e9, -1e9, 1e308, np.nan, np.inf, value.flat[0]]
    changed = value.copy()
    mask = rng.random(value.shape) < rng.choice([0.05, 0.5, 1])
    with np.errstate(all="ignore"):
        changed[mask] = np.array(rng.choice(extreme_values)).astype(value.dtype)
    return changed
