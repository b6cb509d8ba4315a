"""Combinations of settings that approximate the methods of other verifiers."""

from collections.abc import Mapping
from typing import Any

_WITHOUT_CUTS = {"dependency_cuts": False, "local_dependencies": False, "ideal_cuts": False}
_RELU_SPLITTING = _WITHOUT_CUTS | {"strategy": "phases", "bounds": "optimised"}
_LP_TREE = _WITHOUT_CUTS | {"strategy": "lp", "bounds": "symbolic", "local_bounds": "symbolic"}
_MARABOU = _LP_TREE | {
    "branching": "earliest-slack",
    "pattern_walk": True,
    "repair": True,
    "fixed_point": True,
}

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "cutting-planes": _RELU_SPLITTING | {"solver_cuts": True},
    "multi-neuron": _RELU_SPLITTING
    | {"multi_neuron": 3, "branching": "active-constraint", "cost_adjusted": True},
    "error-intervals": _LP_TREE
    | {
        "bounds": "error-intervals",
        "local_bounds": "error-intervals",
        "branching": "split-score",
        "lp_attack": True,
    },
    "star-sets": _LP_TREE
    | {
        "bounds": "star-sets",
        "local_bounds": "star-sets",
        "branching": "earliest-slack",
        "single_loop": True,
        "execution_guided": True,
    },
    "clause-learning": _LP_TREE
    | {"bounds": "lp", "local_bounds": "interval", "dependency_cuts": True, "learn_clauses": True},
    "earliest-layer": _LP_TREE | {"branching": "earliest-slack", "slack_objective": True},
    "sum-of-infeasibilities": _MARABOU,
    "abstraction": _MARABOU | {"abstraction": True},
    "venus": {
        "strategy": "milp",
        "bounds": "symbolic",
        "local_bounds": "symbolic",
        "split_depth": 0,
        "stable_share": 0.8,
    },
}
