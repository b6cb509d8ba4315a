"""After any outcome, a search's arrays are freed by reference counting alone."""

import gc
import math
import weakref
from functools import partial

import distributed  # noqa: F401 (importing it changes how exceptions are copied)
import pytest
from support.batches import wait_until
from support.models import build_dense_model, draw_layers, format_vnnlib
from support.oracle import enumerate_network

import verifier
from verifier import InputError, Settings
from verifier.api.verification import verify_query
from verifier.api.warm_up import prepare_kernels
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.network.graph import Network
from verifier.spec.query import bind_query

ENGINE_SETTINGS = {
    "boxes": {},
    "phases": {"strategy": "phases"},
    "highs": {"strategy": "milp"},
    "scip": {"strategy": "milp", "solver": "scip"},
}
parametrise_engines = pytest.mark.parametrize(
    "engine", ENGINE_SETTINGS.values(), ids=ENGINE_SETTINGS
)


@pytest.fixture
def networks(monkeypatch):
    """Weak references to every network that is constructed. Garbage collection is disabled."""
    prepare_kernels()
    references = []

    def track_instances(kind):
        def init_and_record(self, *arguments, **named):
            original(self, *arguments, **named)
            references.append(weakref.ref(self))

        original = kind.__init__
        monkeypatch.setattr(kind, "__init__", init_and_record)

    track_instances(Network)
    track_instances(BoundedNetwork)
    gc.disable()
    yield references
    gc.enable()


def run_verifier(model, query, timeout, engine):
    settings = Settings(attack=False, bounds="symbolic", **engine)
    load = partial(bind_query, query, model)
    return verify_query(load, timeout, settings, count_free_cores=lambda: 2, grace_seconds=math.inf)


def are_freed(networks):
    """Wait up to 5 s, since the search's threads may end after its result is returned."""
    return networks and wait_until(lambda: not any(reference() for reference in networks), 5)


@parametrise_engines
@pytest.mark.parametrize(
    ("offset", "verdict"), [(-0.01, "sat"), (0.01, "unsat"), (1e-9, "unknown")]
)
def test_networks_are_freed_after_a_verdict(networks, engine, offset, verdict):
    enumeration = enumerate_network(0)
    maximum, _ = enumeration.outputs.max(axis=0)
    either = f"(or (>= Y_0 {maximum + offset}) (>= (* 2 Y_0) {2 * (maximum + offset)}))"
    allowed = {verdict, "sat"} if verdict == "unknown" else {verdict}  # float32 may round up
    assert (
        run_verifier(enumeration.model, enumeration.build_query(either), 60, engine).verdict
        in allowed
    )
    assert are_freed(networks)


@parametrise_engines
def test_networks_are_freed_after_a_timeout(networks, engine):
    model = build_dense_model(draw_layers(0, (16, 50, 50, 50, 50, 1)))
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 16, 1, "(or (>= Y_0 9) (<= Y_0 -9))"))
    assert run_verifier(model, query, 0.3, engine).verdict == "timed-out"
    assert are_freed(networks)


def test_networks_are_freed_after_an_input_error(networks):
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)], 1, "(>= Y_0 0)"))
    with pytest.raises(InputError):
        run_verifier(enumerate_network(0).model, query, 60, {})
    assert are_freed(networks)
