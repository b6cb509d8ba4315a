"""Bounds on the difference between two networks."""

import numpy as np
from support.models import build_dense_model, draw_layers

import verifier


def test_network_is_compared_with_its_rounded_copy():
    layers = draw_layers(0, (30, 40, 40, 1))
    declared = "(declare-network {} (declare-input {} real [30]) (declare-output {} real [1]))"
    text = (
        "(vnnlib-version <2.0>)" + declared.format("f", "X", "Y") + declared.format("g", "U", "V")
    )
    text += "".join(f"(assert (<= -1 X[{i}] 1)) (assert (== X[{i}] U[{i}]))" for i in range(30))
    rounded = [tuple(array.astype(np.float16).astype(float) for array in layer) for layer in layers]
    networks = {"f": build_dense_model(layers), "g": build_dense_model(rounded)}
    for limit, expected in ((0.2, "unsat"), (1e-3, "sat")):
        query = verifier.parse_vnnlib(f"{text} (assert (>= (- Y[0] V[0]) {limit}))")
        assert verifier.verify(networks, query, 60).verdict == expected
