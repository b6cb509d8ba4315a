"""RNN, GRU and LSTM layers over a few steps."""

import numpy as np
from scipy.special import expit

from fuzzing.blocks import add_dense
from fuzzing.graphs import round_to_type
from fuzzing.sampling import choose_item

_GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _run_direction(operator, inputs, weights, recurrence, bias, is_linear_before_reset):
    """Return the hidden state after each step. `inputs` is steps x batch x features."""
    input_bias, hidden_bias = np.split(bias, 2)
    hidden = cell = np.zeros((inputs.shape[1], recurrence.shape[1]))
    states = []
    for step_input in inputs:
        from_input = step_input @ weights.T + input_bias
        from_hidden = hidden @ recurrence.T + hidden_bias
        gates = np.split(from_input + from_hidden, _GATE_COUNTS[operator], axis=1)
        if operator == "RNN":
            hidden = np.tanh(gates[0])
        elif operator == "LSTM":
            cell = expit(gates[2]) * cell + expit(gates[0]) * np.tanh(gates[3])
            hidden = expit(gates[1]) * np.tanh(cell)
        else:
            update, reset = expit(gates[:2])
            last = slice(2 * hidden.shape[1], None)
            if is_linear_before_reset:
                memory = reset * from_hidden[:, last]
            else:
                memory = (reset * hidden) @ recurrence[last].T + hidden_bias[last]
            hidden = (1 - update) * np.tanh(from_input[:, last] + memory) + update * hidden
        states.append(hidden)
    return np.array(states)


def add_recurrent_block(graph, rng, x):
    operator = choose_item(rng, list(_GATE_COUNTS))
    step_count = choose_item(rng, (1, 2, 2, 3))
    hidden_size = choose_item(rng, (1, 1, 2))
    direction = choose_item(rng, ("forward", "forward", "reverse", "bidirectional"))
    strides = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    attributes = {"hidden_size": hidden_size, "direction": direction}
    is_linear_before_reset = operator == "GRU" and rng.random() < 0.5
    if is_linear_before_reset:
        attributes["linear_before_reset"] = 1
    z = add_dense(graph, rng, x, step_count, choose_item(rng, (0.01, 1, 1, 1, 5, 40)))
    # The batch is axis 1 in ONNX, but remains axis 0 in NumPy.
    sequence = graph.add_node("Reshape", (z,), lambda v: v, constants=[(step_count, 1, 1)])
    row_count = _GATE_COUNTS[operator] * hidden_size
    shapes = (row_count, 1), (row_count, hidden_size), (2 * row_count,)
    constants = [
        round_to_type(rng.normal(size=(len(strides), *s)), graph.dtypes[z]) for s in shapes
    ]

    def compute(values):
        inputs = values.T[..., None]
        states = [
            _run_direction(operator, inputs[::stride], *arrays, is_linear_before_reset)[::stride]
            for stride, *arrays in zip(strides, *constants, strict=True)
        ]
        return np.transpose(states, (2, 1, 0, 3))  # batch x steps x directions x hidden

    return graph.add_node(operator, (sequence,), compute, constants=constants, **attributes)
