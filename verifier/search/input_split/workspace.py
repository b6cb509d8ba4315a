"""The arrays that the input-splitting kernel works on, for one thread and one network."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.row_errors import BOUND, FACTOR, OFFSET
from verifier.network.graph import RELU
from verifier.search.input_split import box_bounds as fields
from verifier.search.input_split.box_bounds import allocate_scratch
from verifier.search.input_split.box_log import allocate_log
from verifier.search.input_split.box_refutation import allocate_disjunct_workspace
from verifier.search.input_split.kernel import MAX_DEPTH, BoxStack, search_boxes

_ARENA_MATRICES = 48


class Visit(NamedTuple):
    status: int  # why the kernel stopped
    box_count: int
    open_count: int  # the boxes that are left on the stack
    work: float


class InputSplitWorkspace:
    def __init__(self, network: BoundedNetwork, is_recording: bool = False) -> None:
        input_count = network.input_count
        row_count = network.size - input_count
        column_count = 1 + network.first_atom
        level_count = MAX_DEPTH + 2
        self.network = network
        self.candidate_threshold = 0.0  # a point whose margin is below this is a candidate
        self.stack = BoxStack(
            arena=np.empty(_ARENA_MATRICES * row_count * column_count + 100_000),
            neurons=np.empty((level_count, fields.NEURON_FIELDS, row_count)),
            is_open=np.ones((level_count, len(network.labels)), bool),
            boxes=np.empty((level_count, 2, input_count)),
            depths=np.empty(level_count, np.int64),
            bounds=np.empty(level_count),
        )
        root = self.stack.arena[: row_count * column_count].reshape(row_count, column_count)
        root[:, 0] = network.bias[input_count:]
        root[:, 1:] = network.weights.toarray()[input_count:, : network.first_atom]
        _fill_neuron_fields(network, self.stack.neurons[0])
        self.scratch = allocate_scratch(input_count, row_count, column_count)
        log = allocate_log(network, is_recording)
        self.disjuncts = allocate_disjunct_workspace(
            network.disjuncts, input_count, column_count, log
        )

    def visit(self, box: Floats, bound: float, max_boxes: int) -> Visit:
        """Search up to `max_boxes` parts of `box`, whose margin is at least `bound`."""
        self.stack.boxes[0] = box
        self.stack.bounds[0] = bound
        self.disjuncts.log.used[:] = 0
        neuron_count = self.network.first_atom - self.network.input_count
        arrays = self.stack, self.scratch, self.disjuncts
        return Visit(*search_boxes(*arrays, neuron_count, max_boxes, self.candidate_threshold))


def _fill_neuron_fields(network: BoundedNetwork, neurons: Floats) -> None:
    input_count = network.input_count
    indptr, indices, _ = network.system.arrays
    rounding = network.errors.rounding[:, input_count:]
    neurons[fields.LOWER] = network.lower[input_count:]
    neurons[fields.UPPER] = network.upper[input_count:]
    neurons[fields.FIXED_ERROR] = network.errors.fixed[input_count:]
    neurons[[fields.ERROR_OFFSET, fields.ERROR_FACTOR]] = np.where(
        rounding[BOUND] > 0, rounding[[OFFSET, FACTOR]], 0
    )
    neurons[fields.FLOOR] = np.where(network.kind[input_count:] == RELU, 0, -np.inf)
    neurons[fields.VARIABLE] = np.arange(input_count, network.size)
    for layer in network.layers:
        first_column = indices[indptr[layer.start] : indptr[layer.stop]].min(initial=layer.start)
        layer_fields = neurons[:, layer.start - input_count : layer.stop - input_count]
        layer_fields[fields.LAYER] = layer.start
        layer_fields[fields.FIRST_COLUMN] = 1 + first_column
        layer_fields[fields.STOP_COLUMN] = 1 + layer.start
