"""Random draws that the fuzzer's modules share."""

import numpy as np


def choose_item(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_weights(rng, row_count, column_count):
    """Return a `row_count` x `column_count` matrix that preserves the variance of its input."""
    return rng.normal(size=(row_count, column_count)) / np.sqrt(column_count)
