"""Cases and assertions that the tests of bounds share."""

import pytest

import verifier
from verifier.bounds.bounded_network import build_bounded_network
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

NETWORKS = [pytest.param(seed, seed % 2 == 1, id=f"seed{seed}") for seed in range(8)]


def assert_encloses(network, z):
    assert (network.lower <= z.min(axis=0) + 1e-9).all()
    assert (network.upper >= z.max(axis=0) - 1e-9).all()


def build_problem_and_network(model, text):
    query = bind_query(verifier.parse_vnnlib(text), model)
    problem = build_problem(query)
    return problem, build_bounded_network(problem, *problem.box)
