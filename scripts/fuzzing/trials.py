"""Draws the query of one seed, runs the verifier on it, and validates the verdict."""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np

import verifier
from fuzzing.clock import use_cpu_clock
from fuzzing.failures import FAILURES, inject_failure
from fuzzing.networks import NONLINEAR, NONLINEAR_KINDS
from fuzzing.oracle import NetworkOracle, draw_oracle
from fuzzing.queries import RandomQuery, draw_query
from fuzzing.sampling import choose_item
from fuzzing.thresholds import lower_thresholds
from verifier import InputError, Result, Settings, Verdict

QUERIES_PER_NETWORK = 50
_QUERIES_PER_NONLINEAR_NETWORK = 10  # if only those are drawn, as they vary more and cost less
_FAILING_SHARE = 0.15
_PYOMO_SHARE = 0.01
_PARTITIONED_SHARE = 0.02
_LOWERED_SHARE = 0.3
_TIE_TIMEOUT_SHARE = 0.3  # a search for a value within rounding is long, and rarely decides
_CHANGED_SHARES = 0.2, 0.6, 1.0  # of the settings; the others keep their default or their preset
_EXPLICIT_CHOICES = {
    "solver": ("highs", "scip"),
    "device": ("auto", "cpu"),  # --set device=cuda selects a GPU
    "split_candidates": (1, 3),
    "node_budget": (1, 5),
    "split_depth": (0, 2),
    "threads": (1, 1, 2),
    "multi_neuron": (0, 2, 2, 3),
    "stable_share": (0, 0, 0, 0.8),
}
_PRESET_SHARE = 0.25
_CERTIFIED_SHARE = 0.1
_NONLINEAR_CERTIFIED_SHARE = 0.3
# A search on a smooth network may refine without end. Its root bounds take about 6 ms.
_NONLINEAR_TIMEOUT_SHARE, _NONLINEAR_TIE_TIMEOUT_SHARE = 0.2, 0.08
_DEEP_KIND_FACTORS = {"attention": 2.5, "recurrent": 2.5, "normalised": 1.5, "softmax": 1.5}
_SETTINGS_WITH_PRESET = (
    "preset",
    "attack",
    "solver",
    "threads",
    "seed",
)  # the rest would override it


@dataclass(frozen=True)
class Trial:
    seed: int
    oracle: NetworkOracle
    query: RandomQuery
    vnnlib: str
    settings: Settings
    lowered_thresholds: tuple[str, ...]
    failure: str | None  # the injected one, if it occurred
    result: Result
    fault: str | None


@cache
def list_setting_choices():
    """Map each enumerable setting to its values. New settings are included automatically."""
    choices = {name: _list_type_values(hint) for name, hint in get_type_hints(Settings).items()}
    return {name: values for name, values in choices.items() if values} | _EXPLICIT_CHOICES


def _list_type_values(hint):
    if get_origin(hint) is Literal:
        return get_args(hint)
    if type(None) in get_args(hint) and (values := _list_type_values(get_args(hint)[0])):
        return (*values, None)
    return (False, True) if hint is bool else ()


@cache
def _list_pyomo_solvers():
    programs = {"cbc": "cbc", "glpk": "glpsol"}
    return ["highs", *(name for name, program in programs.items() if shutil.which(program))]


def draw_settings(rng, fixed_settings):
    """Draw settings and apply `fixed_settings`. Raise InputError if no draw is compatible."""

    def draw_candidate():
        drawn = {"threads": 1, "seed": int(rng.integers(1000))}
        share = choose_item(rng, _CHANGED_SHARES)
        for name, values in list_setting_choices().items():
            if rng.random() < share:
                drawn[name] = choose_item(rng, values)
        drawn["attack"] = False  # it would find most counterexamples before any proof was tried
        if rng.random() < _PYOMO_SHARE:
            drawn["solver"] = f"pyomo:{choose_item(rng, _list_pyomo_solvers())}"
        if fixed_settings.get("preset") or rng.random() < _PRESET_SHARE:
            drawn = {name: value for name, value in drawn.items() if name in _SETTINGS_WITH_PRESET}
        else:
            drawn["preset"] = None
        return Settings(**drawn).with_changes(fixed_settings)

    for _ in range(100):
        with suppress(InputError):  # some settings exclude each other
            return draw_candidate()
    return draw_candidate()


@lru_cache(1)
def _build_oracle(network_seed, kind):
    rng = np.random.default_rng([0, network_seed])
    return draw_oracle(rng, kind)


@lru_cache(1)
def _load_model(oracle):
    return verifier.load_model(oracle.model)


def get_network_seed(seed, kind):
    is_nonlinear = kind in (NONLINEAR, *NONLINEAR_KINDS)
    return seed // (_QUERIES_PER_NONLINEAR_NETWORK if is_nonlinear else QUERIES_PER_NETWORK)


def _scale_timeout(timeout, query):
    is_tie = any(disjunct.is_tie for disjunct in query.disjuncts)
    kind = query.oracle.network.kind
    if kind not in NONLINEAR_KINDS:
        return timeout * (_TIE_TIMEOUT_SHARE if is_tie else 1)
    share = _NONLINEAR_TIE_TIMEOUT_SHARE if is_tie else _NONLINEAR_TIMEOUT_SHARE
    return timeout * share * _DEEP_KIND_FACTORS.get(kind, 1)


def run_trial(seed, fixed_settings, timeout, kind=None):
    oracle = _build_oracle(get_network_seed(seed, kind), kind)
    rng = np.random.default_rng([1, seed])
    query = draw_query(oracle, rng)
    is_nonlinear = oracle.network.kind in NONLINEAR_KINDS
    timeout = _scale_timeout(timeout, query)
    certified_share = _NONLINEAR_CERTIFIED_SHARE if is_nonlinear else _CERTIFIED_SHARE
    failure = choose_item(rng, FAILURES) if rng.random() < _FAILING_SHARE else None
    part_count = int(rng.integers(2, 5)) if rng.random() < _PARTITIONED_SHARE else 1
    text = query.format_vnnlib(rng)
    certificate = None
    with ExitStack() as stack:
        use_cpu_clock(stack)
        lowered_thresholds = lower_thresholds(stack, rng) if rng.random() < _LOWERED_SHARE else ()
        settings = draw_settings(rng, fixed_settings)
        occurrences = inject_failure(stack, failure, rng) if failure else []
        if part_count == 1 and rng.random() < certified_share:
            certificate = Path(stack.enter_context(TemporaryDirectory()), "proof.vcert")
        try:
            parsed_query = verifier.parse_vnnlib(text)
            result = _verify_parts(
                _load_model(oracle), parsed_query, timeout, settings, part_count, certificate
            )
        except InputError as refusal:  # a finding, unless the model is outside the reals
            result = Result(Verdict.ERROR, reason=f"InputError: {refusal}")
            if oracle.network.graph.has_infinite_constant() and "infinite" in str(refusal):
                result = Result(Verdict.UNKNOWN, reason="refused for an infinite constant")
    fault = None
    if result.verdict == "unsat":
        is_real_claim = settings.arithmetic == result.arithmetic == "real"
        fault = query.judge_unsat(is_real_claim)
        has_bounds = "bounds" in result.stats.seconds  # else the conditions alone are contradictory
        if not fault and has_bounds and query.includes_undefined_point:
            fault = "unsat where the model is undefined"
    elif result.verdict == "sat":
        fault = query.judge_sat(np.array(result.counterexample.inputs))
    elif result.verdict == "error" and not occurrences:
        fault = "error"
    if not (fault or occurrences) and any(
        "did not accept" in warning for warning in result.warnings
    ):
        fault = "a proof that the checker rejects"
    return Trial(
        seed,
        oracle,
        query,
        text,
        settings,
        lowered_thresholds,
        failure if occurrences else None,
        result,
        fault,
    )


def _verify_parts(model, parsed_query, timeout, settings, part_count, certificate):
    """Verify in `part_count` parts, as a cluster does. The result is `unsat` if all are."""
    for index in range(part_count):
        part_settings = replace(settings, part=(index, part_count)) if part_count > 1 else settings
        result = verifier.verify(
            model, parsed_query, timeout, part_settings, certificate=certificate
        )
        if result.verdict != "unsat":
            break
    return result
