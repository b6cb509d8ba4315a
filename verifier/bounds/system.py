"""The equations of a network in CSR form, which stay the same while its bounds tighten."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Array, Floats, Ints, Sparse
from verifier.bounds.blocked_matrix import BlockedSparseMatrix, pack_matrix


@dataclass(frozen=True, eq=False)
class LayeredSystem:
    """z = weights @ v + bias and v = activate(kind, z). Layer k is starts[k] to starts[k + 1].

    The first layer is the inputs, and the last is the atoms.
    """

    weights: Sparse
    starts: Ints
    bias: Floats
    kind: Array
    origin: Ints  # each variable's index in the original network; -2 - k for atom k; or -1
    centre: Floats  # the original input is centre, plus v at the inputs that remain

    @cached_property
    def forward(self) -> BlockedSparseMatrix:
        return pack_matrix(self.weights, self.starts)

    @cached_property
    def backward(self) -> BlockedSparseMatrix:
        return pack_matrix(self.weights.tocsc(), self.starts)

    @cached_property
    def arrays(self) -> tuple[Array, Array, Array]:
        """indptr, indices and data, in the types that the kernels are compiled for."""
        indptr = self.weights.indptr.astype(np.int32, copy=False)
        indices = self.weights.indices.astype(np.int32, copy=False)
        return indptr, indices, self.weights.data

    @cached_property
    def layers(self) -> list[slice]:
        """The layers after the inputs."""
        return [slice(*ends) for ends in pairwise(self.starts[1:].tolist())]


def append_rows(weights: Sparse, rows: Sparse) -> Sparse:
    """The square matrix `weights` with further `rows`, and as many empty columns."""
    size = weights.shape[0] + rows.shape[0]
    indptr = np.r_[weights.indptr, weights.indptr[-1] + rows.indptr[1:]].astype(np.int32)
    indices = np.r_[weights.indices, rows.indices].astype(np.int32, copy=False)
    return csr_array((np.r_[weights.data, rows.data], indices, indptr), shape=(size, size))
