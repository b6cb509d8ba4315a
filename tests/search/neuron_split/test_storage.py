"""The nodes of a search tree stay within the back end's byte limit."""

import numpy as np
import pytest
from support.models import build_dense_model, draw_layers
from support.oracle import build_reduced_network, compute_pre_activations

from verifier import Settings, box_property
from verifier.bounds.backends.cpu import backend
from verifier.bounds.dual import DualBound
from verifier.bounds.splits import NodeSplits
from verifier.search.context import CounterexampleFound, SearchContext
from verifier.search.neuron_split.engine import ReluSplitSearch

MAX_STORE_BYTES = 150_000


@pytest.fixture
def node_stores(monkeypatch):
    """A list that receives every store of nodes that is allocated."""
    stores = []
    allocate_nodes = DualBound.allocate_nodes

    def record_store(dual, count):
        stores.append(allocate_nodes(dual, count))
        return stores[-1]

    monkeypatch.setattr(DualBound, "allocate_nodes", record_store)
    monkeypatch.setattr(backend, "_BATCH_OPERATIONS", 1)  # a store holds at least four batches
    return stores


def count_max_bytes(stores):
    return max(
        sum(array.nbytes for array in (*splits.table, *multipliers.arrays))
        for splits, multipliers in stores
    )


def run_search(threshold):
    """Search for an output above `threshold`. Return the peak number of leaves."""
    model = build_dense_model(draw_layers(0, (20, 16, 16, 16, 1)))
    query = box_property([-1] * 20, [1] * 20, ensure=f"y[0] <= {threshold}")
    network = build_reduced_network(model, query)
    context = SearchContext(
        settings=Settings(attack=False),
        rng=np.random.default_rng(0),
        confirm=lambda point: compute_pre_activations(network, point[None])[0, -1] <= 0,
    )
    search = ReluSplitSearch(network, context)
    max_leaf_count = 0
    while search.leaf_count:
        search.run(0)
        max_leaf_count = max(max_leaf_count, search.leaf_count)
    return max_leaf_count


def test_proof_is_completed_within_the_byte_limit(node_stores, monkeypatch):
    unlimited_leaf_count = run_search(3)
    assert count_max_bytes(node_stores) > MAX_STORE_BYTES
    node_stores.clear()
    monkeypatch.setattr(backend, "_MAX_STORE_BYTES", MAX_STORE_BYTES)
    run_search(3)
    assert len(node_stores[-1].splits.table.counts) < unlimited_leaf_count
    assert count_max_bytes(node_stores) <= MAX_STORE_BYTES


def test_counterexample_is_found_within_the_byte_limit(node_stores, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_STORE_BYTES", MAX_STORE_BYTES)
    with pytest.raises(CounterexampleFound):
        run_search(1.3)
    assert count_max_bytes(node_stores) <= MAX_STORE_BYTES


def test_split_table_grows_with_depth_and_not_with_slot_count():
    slot_count = 100_000
    depth = 40
    splits = NodeSplits(10)
    slots = np.linspace(0, slot_count - 1, depth, dtype=int)
    for slot in slots:
        splits.add_phases(np.array([3]), np.array([slot]), np.array([-1]))
    phases = splits.get_phases(np.array([3]), slot_count)[0]
    assert np.flatnonzero(phases == -1).tolist() == slots.tolist()
    assert splits.table.slots.shape[1] <= 1.5 * depth
