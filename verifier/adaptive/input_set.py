"""The input set of a cost analysis, its queries, and the validation of points in it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from verifier.adaptive.cost_model import CostModel
from verifier.arrays import Floats
from verifier.errors import InputError
from verifier.network.builder import Builder
from verifier.network.graph import Network
from verifier.result import Counterexample
from verifier.spec import formula as f
from verifier.spec.counterexample import CounterexampleValidator
from verifier.spec.problem_builder import build_problem
from verifier.spec.property import declare_flat_network
from verifier.spec.query import Query


@dataclass(frozen=True, eq=False)
class _CustomReplayQuery(Query):
    """A query on a derived network, whose points are replayed by `replay_point`."""

    replay_point: Callable[[Floats], Counterexample | None]

    def replay(self, point: Floats) -> Counterexample | None:
        return self.replay_point(point)


class InputSet:
    def __init__(self, cost_model: CostModel, condition: f.Formula) -> None:
        """`condition` may read only the inputs."""
        self.cost_model = cost_model
        self._condition = condition
        self._input_count = cost_model.network.input_count
        query = self.build_query(Builder(self._input_count).build(), [], Fraction(-1))
        if not len(problem := build_problem(query)):
            raise InputError("no input meets the conditions")
        self._validator = CounterexampleValidator(query, problem)
        self.box = problem.box
        self.proof_box = self._validator.compute_proof_box()

    def build_query(
        self, network: Network, atoms: Sequence[f.Atom], cost_threshold: Fraction
    ) -> Query:
        """Build the query whether `atoms`, over the variables of `network`, are satisfiable.

        A counterexample is any input that costs more than `cost_threshold`. The inputs of `network`
        after the model's range from 0 to 1.
        """

        def replay_point(point: Floats) -> Counterexample | None:
            inputs = point[: self._input_count].tolist()
            is_costlier = (
                f.is_satisfied(self._condition, inputs)
                and self.cost_model.measure_cost(point) > cost_threshold
            )
            return Counterexample(tuple(inputs), ()) if is_costlier else None

        limits = [
            f.Atom((column,), (sign,), limit)
            for column in range(self._input_count, network.input_count)
            for sign, limit in ((-1.0, 0.0), (1.0, -1.0))
        ]
        unsafe = f.All((self._condition, *limits, *atoms))
        model = self.cost_model.model
        # Columns are variable indices, so that the atoms need no renumbering.
        columns = np.arange(network.size)
        declared = declare_flat_network(self._input_count, None)
        return _CustomReplayQuery(
            "the input set",
            unsafe,
            declared,
            (model,),
            network,
            columns,
            columns[:0],
            (columns,),
            replay_point,
        )

    def select_costliest(self, points: Iterable[Floats]) -> Floats | None:
        """Return the costliest of `points` that is in the set once cast to the model's type."""
        confirmed = filter(None, map(self._validator.confirm, points))
        return max(
            (np.array(c.inputs) for c in confirmed), key=self.cost_model.measure_cost, default=None
        )
