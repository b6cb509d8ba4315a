"""The input-splitting engine."""

from support.models import build_dense_model, format_vnnlib

import verifier
from verifier import Settings
from verifier.search import scheduler
from verifier.search.input_split import engine as input_split


def test_tie_in_one_box_prevents_unsat(monkeypatch):
    """The peak is within rounding of the threshold. Every other box is refuted."""
    ties = []

    def raise_tie(*_):
        ties.append(1)
        raise input_split.NumericalTie

    monkeypatch.setattr(input_split, "refute_by_milp", raise_tie)
    model = build_dense_model([([[3], [-3]], [-1, 1]), ([[-1, -1]], [0])])
    query = verifier.parse_vnnlib(format_vnnlib([(0, 1)], 1, "(>= Y_0 0.00000001)"))
    monkeypatch.setattr(scheduler.Scheduler, "_finish_with_milp", raise_tie)
    result = verifier.verify(model, query, 20, Settings(attack=False))
    assert len(ties) > 1 and result.verdict == "unknown"
