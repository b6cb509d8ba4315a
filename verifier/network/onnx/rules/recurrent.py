"""RNN, GRU and LSTM, unrolled over their fixed length.

The kernels compute each gate as one sum of products, in some order, and use the same sigmoid and
tanh as the operators of those names, or the C library's exp. So the rows are ordinary sums.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.network.builder import Builder
from verifier.network.nonlinear_operators import RELU, SIGMOID, TANH
from verifier.network.onnx.rules.activations import clamp_variables
from verifier.network.onnx.rules.call import Call, Rule, SymbolicTensor, Value

_KINDS = {"sigmoid": SIGMOID, "tanh": TANH, "relu": RELU}
_PARAMETER_COUNTS = {"leakyrelu": 1, "hardsigmoid": 2, "affine": 2} | dict.fromkeys(_KINDS, 0)
_DEFAULT_ACTIVATIONS = {
    "RNN": [b"Tanh"],
    "GRU": [b"Sigmoid", b"Tanh"],
    "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"],
}

# The hidden state, and an LSTM's cell state, as batch x hidden. None stands for zeros.
type _State = list[Ints | None]


class _Activation(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def apply(self, builder: Builder, z: Ints) -> Ints:
        if self.name in _KINDS:
            return builder.combine([z], [1], kind=_KINDS[self.name])
        if self.name == "leakyrelu":
            rectified = builder.combine([z], [1], kind=RELU)
            return builder.combine([z, rectified], [self.alpha, 1 - self.alpha])
        line = builder.combine([z], [self.alpha], self.beta)
        if self.name == "affine":
            return line
        return clamp_variables(builder, line, np.zeros(()), np.ones(()))


@dataclass(frozen=True)
class _Cell:
    """One direction. The parameters' first axis is the gate, in ONNX's order."""

    call: Call
    input_weights: Floats
    hidden_weights: Floats
    input_bias: Floats
    hidden_bias: Floats
    peepholes: Floats | None
    activations: list[_Activation]

    def add_sum(self, products: list[tuple[Floats, Ints | None]], biases: list[Floats]) -> Ints:
        """Add the sum of matrix @ operand and of `biases`, as batch x gate x hidden."""
        builder = self.call.builder
        present = [(matrix, operand) for matrix, operand in products if operand is not None]
        matrix = np.concatenate([matrix for matrix, _ in present], axis=-1)
        operands = np.concatenate([operand for _, operand in present], axis=-1)
        shape = (len(operands), *matrix.shape[:2])
        flat_matrix = matrix.reshape(-1, matrix.shape[-1])
        result = builder.add_matrix_product(flat_matrix, operands[..., None], 1, sum(biases), shape)
        # The biases may cancel, and each is rounded in the sum.
        error = 2 * self.call.roundoff * sum(map(np.abs, biases))
        rounding = builder.get_rounding(builder.layer_count - 1)
        rounding["base"] += np.broadcast_to(error, shape).ravel()
        return result

    def add_gate_sums(self, gates: slice, x: Ints, hidden: Ints | None) -> Ints:
        products = [(self.input_weights[gates], x), (self.hidden_weights[gates], hidden)]
        return self.add_sum(products, [self.input_bias[gates], self.hidden_bias[gates]])

    def activate(self, activation_index: int, z: Ints) -> Ints:
        builder = self.call.builder
        if (limit := self.call.get_attribute("clip")) is not None:
            if not limit > 0:
                raise ValueError(f"clip must be positive, not {limit}")
            z = clamp_variables(builder, z, np.array(-limit), np.array(limit))
        return self.activations[activation_index].apply(builder, z)

    def multiply(self, first: Ints, second: Ints) -> Ints:
        return self.call.builder.add_rounding(self.call.builder.multiply(first, second))


def _step_rnn(cell: _Cell, x: Ints, state: _State) -> _State:
    return [cell.activate(0, cell.add_gate_sums(slice(1), x, state[0])[:, 0])]


def _step_gru(cell: _Cell, x: Ints, state: _State) -> _State:
    builder = cell.call.builder
    (hidden,) = state
    gates = cell.activate(0, cell.add_gate_sums(slice(2), x, hidden))
    update, reset = gates.swapaxes(0, 1)
    if cell.call.get_attribute("linear_before_reset"):
        if hidden is None:
            gated = builder.combine([reset], [cell.hidden_bias[2]])
        else:
            recurrent = cell.add_sum([(cell.hidden_weights[2:], hidden)], [cell.hidden_bias[2:]])
            gated = cell.multiply(reset, recurrent[:, 0])
        identity = np.eye(gated.shape[1])[None]
        z = cell.add_sum([(cell.input_weights[2:], x), (identity, gated)], [cell.input_bias[2:]])
    else:
        z = cell.add_gate_sums(
            slice(2, 3), x, None if hidden is None else cell.multiply(reset, hidden)
        )
    candidate = cell.activate(1, z[:, 0])
    if hidden is None:
        return [cell.multiply(builder.combine([update], [-1], 1), candidate)]
    # (1 - z) n + z h = n + z (h - n), with one product. The runtime's error is at most
    # 3 u (|1 - z| |n| + |z h|), which for 0 <= z <= 1 is within that of this sum.
    if cell.activations[0].name in ("sigmoid", "hardsigmoid"):
        with builder.use_exact_rows():
            difference = builder.combine([hidden, candidate], [1, -1])
        return [builder.combine([candidate, builder.multiply(update, difference)], [1, 1])]
    retained = builder.multiply(update, hidden)
    written = builder.multiply(builder.combine([update], [-1], 1), candidate)
    return [builder.combine([retained, written], [1, 1])]


def _step_lstm(cell: _Cell, x: Ints, state: _State) -> _State:
    builder = cell.call.builder
    hidden, memory = state
    sums = cell.add_gate_sums(slice(4), x, hidden).swapaxes(0, 1)

    def add_gates(indices: list[int], observed: Ints | None) -> Ints:
        z = sums[indices]
        if cell.peepholes is not None and observed is not None:
            z = builder.combine([z, observed], [1, cell.peepholes[indices, None]])
        return cell.activate(0, z)

    is_coupled = cell.call.get_attribute("input_forget")
    # The order of the gates is input, output, forget. Those that are known now share a layer.
    indices = [0] + [1] * (cell.peepholes is None) + [2] * (memory is not None and not is_coupled)
    gates = dict(zip(indices, add_gates(indices, memory), strict=True))
    candidate = cell.activate(1, sums[3])
    if memory is None:
        memory = cell.multiply(gates[0], candidate)
    else:
        forget = builder.combine([gates[0]], [-1], 1) if is_coupled else gates[2]
        products = builder.multiply(np.stack([gates[0], forget]), np.stack([candidate, memory]))
        memory = builder.combine(list(products), [1, 1])
    output = gates[1] if 1 in gates else add_gates([1], memory)[0]
    # The runtime does not clip the cell state.
    return [cell.multiply(output, cell.activations[2].apply(builder, memory)), memory]


def _list_activations(call: Call, direction_count: int) -> list[_Activation]:
    defaults = _DEFAULT_ACTIVATIONS[call.node.op_type] * direction_count
    alphas = list(call.get_attribute("activation_alpha", []))
    betas = list(call.get_attribute("activation_beta", []))
    activations = []
    for encoded_name in call.get_attribute("activations", defaults)[: len(defaults)]:
        name = encoded_name.decode().lower()
        if name not in _PARAMETER_COUNTS:
            raise ValueError(f"the activation {encoded_name.decode()} is not supported")
        parameters = [alphas, betas][: _PARAMETER_COUNTS[name]]
        if not all(parameters):
            raise ValueError(f"{encoded_name.decode()} needs explicit activation_alpha and _beta")
        activations.append(_Activation(name, *(values.pop(0) for values in parameters)))
    return activations


def _build_cells(call: Call) -> list[_Cell]:
    hidden_weights = call.get_floats(2)
    direction_count, row_count, hidden_size = hidden_weights.shape
    shape = direction_count, row_count // hidden_size, hidden_size
    input_weights = call.get_floats(1).reshape(*shape, -1)
    biases = call.get_floats(3, np.zeros((direction_count, 2 * row_count)))
    biases = biases.reshape(direction_count, 2, *shape[1:])
    peepholes = call.get_floats(7).reshape(-1, 3, hidden_size) if call.has_input(7) else None
    activations = _list_activations(call, direction_count)
    count = len(_DEFAULT_ACTIVATIONS[call.node.op_type])
    return [
        _Cell(
            call,
            input_weights[index],
            hidden_weights.reshape(*shape, -1)[index],
            biases[index, 0],
            biases[index, 1],
            peepholes[index] if peepholes is not None and peepholes.any() else None,
            activations[index * count : (index + 1) * count],
        )
        for index in range(direction_count)
    ]


def _get_initial_state(call: Call, index: int) -> Ints | None:
    """Return input `index` as direction x batch x hidden, or None if it is zero."""
    if not call.has_input(index) or not (call.is_symbolic(index) or call.get_floats(index).any()):
        return None
    state = call.read_operand(index)
    return state.swapaxes(0, 1) if call.get_attribute("layout") else state


def _lower_recurrent_layer(call: Call) -> list[Value]:
    step = _STEPS[call.node.op_type]
    is_batch_first = call.get_attribute("layout")
    x = call.get_variables(0).swapaxes(0, 1) if is_batch_first else call.get_variables(0)
    step_count, batch_size, _ = x.shape
    lengths = call.get_constant(4, np.full(batch_size, step_count))
    if lengths.shape != (batch_size,) or not ((lengths >= 0) & (lengths <= step_count)).all():
        raise ValueError(f"sequence_lens must hold {batch_size} lengths from 0 to {step_count}")
    cells = _build_cells(call)
    call.builder.reserve(int(lengths.sum()) * len(cells) * 2 * cells[0].input_bias.size, 0)
    initial = [_get_initial_state(call, index) for index in (5, 6)[: 1 + (step is _step_lstm)]]
    state_shape = len(cells), batch_size, cells[0].input_bias.shape[1]
    zero = call.builder.add_constants(0.0)
    outputs = np.full((step_count, *state_shape), zero)
    final_states = np.full((len(initial), *state_shape), zero)
    for direction, cell in enumerate(cells):
        is_reversed = direction == 1 or call.get_attribute("direction") == "reverse"
        for length in np.unique(lengths[lengths > 0]).tolist():
            samples = np.flatnonzero(lengths == length)
            state = [None if part is None else part[direction, samples] for part in initial]
            for time in range(length)[:: -1 if is_reversed else 1]:
                state = step(cell, x[time, samples], state)
                outputs[time, direction, samples] = np.asarray(state[0])
            final_states[:, direction, samples] = np.asarray(state)
    if is_batch_first:
        outputs = outputs.transpose(2, 0, 1, 3)
        final_states = final_states.swapaxes(1, 2)
    return [SymbolicTensor(variables) for variables in (outputs, *final_states)]


_STEPS: dict[str, Callable[[_Cell, Ints, _State], _State]] = {
    "RNN": _step_rnn,
    "GRU": _step_gru,
    "LSTM": _step_lstm,
}
RULES: dict[str, Rule] = dict.fromkeys(_STEPS, _lower_recurrent_layer)
