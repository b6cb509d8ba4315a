"""The protocols that extensions implement, and the read-only views that they receive."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from verifier.arrays import Floats, Ints, Mask, Sparse


@dataclass(frozen=True, eq=False)
class NetworkView:
    """A network and its property, after stable ReLUs have been removed. No array is writeable.

    After the inputs, |z - (weights @ v + bias)| <= error. Everywhere, lower <= z <= upper, and v
    is max(z, 0) where `is_relu` and z elsewhere. The last layer has the property's comparisons:
    a counterexample has z <= 0 for all the comparisons of some row of `disjuncts`.

    Variables are shifted and renumbered, and the numbering can differ from one call to the next.
    The shape of each vector is (variable_count,), unless its comment states another.
    """

    layer_starts: Ints  # layer k is variables layer_starts[k] to layer_starts[k + 1]; 0 is inputs
    weights: Sparse  # a square scipy.sparse.csr_array; a row reads only earlier layers
    bias: Floats
    error: Floats  # covers the rounding of the model and of its reduction
    is_relu: Mask
    lower: Floats
    upper: Floats
    disjuncts: Sparse  # a Boolean csr_array of shape (disjunct_count, variable_count)

    @property
    def variable_count(self) -> int:
        return len(self.bias)

    @property
    def input_count(self) -> int:
        return int(self.layer_starts[1])


@dataclass(frozen=True, eq=False)
class LeafBatch:
    """Leaves of a search tree that are about to be split. No array is writeable.

    Tables have the shape (leaf_count, len(relus)). Each call of a `compute_` function can cost
    another pass over the network.
    """

    network: NetworkView
    relus: Ints  # the variable of each column of the tables
    phases: Ints  # table: 1 if split as active, -1 if split as inactive, otherwise 0
    is_splittable: Mask  # table: unstable and not yet split; every row has a True
    targets: Ints  # for each leaf, the comparison variable that must be proved positive
    compute_costs: Callable[[], Floats]  # table: what each ReLU's relaxation costs the bound
    compute_slacks: Callable[[], Floats]  # table: v - max(z, 0) at the relaxation's minimiser
    rng: np.random.Generator  # seeded by the setting `seed`


class Brancher(Protocol):
    """A value of the setting `branching`. It cannot affect the soundness of a verdict."""

    def select_relus(self, leaves: LeafBatch, /) -> ArrayLike:
        """Return, for each leaf, an index into `leaves.relus` at which it is splittable."""


class CutGenerator(Protocol):
    """A value of the setting `cuts`. An invalid cut can cause a false, uncertified `unsat`."""

    def generate_cuts(
        self, network: NetworkView, point: Floats, /
    ) -> tuple[ArrayLike | Sparse, ArrayLike] | None:
        """Return (matrix, limits) with matrix @ v <= limits on every counterexample, or None.

        `point` is the v that minimises the current relaxation, which a useful cut excludes.
        `matrix` is dense or sparse, with the shape (len(limits), network.variable_count).
        """


class BoundsProvider(Protocol):
    """A value of the setting `bounds`. An invalid bound can cause a false, uncertified `unsat`."""

    def compute_bounds(self, network: NetworkView, /) -> tuple[ArrayLike, ArrayLike]:
        """Return (lower, upper) with lower <= z <= upper on every counterexample.

        Both have the shape (network.variable_count,). An infinite bound adds nothing.
        """
