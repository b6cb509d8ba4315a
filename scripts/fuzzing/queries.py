"""Random queries with known counterexamples, and the validation of verdicts on them."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fuzzing.graphs import round_to_type
from fuzzing.oracle import NetworkOracle, SampledBox, SideCondition, round_towards
from fuzzing.polynomials import PolynomialAtom, draw_ball, draw_polynomial
from fuzzing.sampling import choose_item

_ORACLE_ERROR = 1e-9  # relative to the magnitude of an atom's terms
_OFFSET_ORACLE_ERROR = 1e-7  # float64 cancels the offsets too
_SAMPLED_ORACLE_ERROR = 1e-5  # a pole or a tiny variance amplifies float64's errors
# Of the disjuncts, by the kind of network. The ball is a side condition.
_POLYNOMIAL_SHARES, _DEFAULT_POLYNOMIAL_SHARE = {"polynomial": 0.8, "closing": 0.2}, 0.05
_BALL_SHARES, _DEFAULT_BALL_SHARE = {"polynomial": 0.5}, 0.05
_TYPED_SHARE = 0.15
# By whether the network ends in a block. Small boxes test the error bound; full ones, the search.
_FULL_BOX_SHARES = {False: 0.5, True: 0.25}
_RUNTIME_VIOLATION_SHARE = (
    0.4  # of the violable disjuncts on the full box; the others are real violations
)


def _sum_terms(row, values):
    """values @ row, in which a zero coefficient ignores an infinite value."""
    columns = np.flatnonzero(row)
    with np.errstate(invalid="ignore"):
        return values[:, columns] @ row[columns]


def _sum_exactly(row, values):
    terms = zip(row.tolist(), values.tolist(), strict=True)
    return sum(
        Fraction(coefficient) * Fraction(value) for coefficient, value in terms if coefficient
    )


class QueryAtom(NamedTuple):
    """row @ (inputs, outputs) >= limit"""

    row: np.ndarray
    limit: float
    is_strict: bool = False

    def compute_totals(self, values):
        return _sum_terms(self.row, values)

    def compute_magnitudes(self, values):
        return _sum_terms(np.abs(self.row), np.abs(values))

    def compute_exact_total(self, point):
        return _sum_exactly(self.row, point)

    def may_hold(self, values):
        """For each row of `values`, whether it holds up to the rounding of a float64 sum."""
        if np.count_nonzero(self.row) == 1 and np.abs(self.row).max() == 1:
            return self._compare_to_limit(_sum_terms(self.row, values))
        slack = 1e-14 * _sum_terms(
            np.abs(self.row), np.abs(np.nan_to_num(values, posinf=0, neginf=0))
        )
        return self._compare_to_limit(_sum_terms(self.row, values) + slack)

    def holds_exactly(self, values):
        """Evaluate the atom in rational arithmetic at `values`, which is one row."""
        total = _sum_terms(self.row, values[None])[0]
        return self._compare_to_limit(
            _sum_exactly(self.row, values) if np.isfinite(total) else total
        )

    def _compare_to_limit(self, total):
        return total > float(self.limit) if self.is_strict else total >= float(self.limit)

    def format_untyped(self, names):
        terms = [
            name if c == 1 else f"(* {c} {name})"
            for name, c in zip(names, self.row.tolist(), strict=True)
            if c
        ]
        total = f"(+ {' '.join(terms)})" if terms[1:] else terms[0]
        return f"({'>' if self.is_strict else '>='} {total} {float(self.limit)})"

    def format_typed(self, names, dtype, rng):
        """Format as typed VNN-LIB. `row` must have one nonzero coefficient, 1 or -1."""
        (column,) = np.flatnonzero(self.row)
        sign = self.row[column]
        operator = ">" if sign > 0 else "<"
        if not self.is_strict:
            operator += "="
        return f"({operator} {names[column]} {_format_constant(sign * self.limit, dtype, rng)})"


def _format_constant(value, dtype, rng):
    """A decimal that rounds to `value` in `dtype`, but may differ from it in float64."""
    perturbed = value * (1 + rng.uniform(-0.2, 0.2) * float(np.finfo(dtype).eps))
    return np.format_float_positional(perturbed, trim="0")


class QueryDisjunct(NamedTuple):
    atoms: list[QueryAtom | PolynomialAtom]
    is_satisfiable: bool  # over the reals, by more than the oracle's own error
    is_tie: bool  # its limit is a value that onnxruntime gave

    def may_hold(self, values):
        return np.all([atom.may_hold(values) for atom in self.atoms], axis=0)

    def holds_at_any_point(self, values):
        candidates = values[self.may_hold(values)]
        return any(all(atom.holds_exactly(point) for atom in self.atoms) for point in candidates)


class RandomQuery(NamedTuple):
    oracle: NetworkOracle
    domain: SampledBox
    disjuncts: list[QueryDisjunct]
    is_typed: bool  # VNN-LIB 2.0 with the model's types, where a constant has its variable's type

    @property
    def includes_undefined_point(self):
        has_side_conditions = all(len(disjunct.atoms) > 1 for disjunct in self.disjuncts)
        return self.oracle.is_undefined and self.domain.name == "full" and not has_side_conditions

    def format_vnnlib(self, rng):
        oracle = self.oracle
        domain = self.domain
        counts = {"X": oracle.input_count, "Y": oracle.output_count}
        pattern = "{}[0,{}]" if self.is_typed else "{}_{}"
        names = [pattern.format(name, i) for name, count in counts.items() for i in range(count)]
        if self.is_typed:
            lines = [
                "(vnnlib-version <2.0>)",
                "(declare-network f",
                f"  (declare-input X {oracle.input_type.__name__} [1,{counts['X']}])",
                f"  (declare-output Y {oracle.output_type.__name__} [1,{counts['Y']}]))",
            ]
        else:
            lines = [f"(declare-const {name} Real)" for name in names]
        for operator, limits in ((">=", domain.lower), ("<=", domain.upper)):
            for name, limit in zip(names, limits.tolist(), strict=False):
                text = _format_constant(limit, oracle.input_type, rng) if self.is_typed else limit
                lines.append(f"(assert ({operator} {name} {text}))")

        def format_atom(atom):
            if self.is_typed:
                return atom.format_typed(names, oracle.output_type, rng)
            return atom.format_untyped(names)

        parts = (
            f"(and {' '.join(map(format_atom, disjunct.atoms))})" for disjunct in self.disjuncts
        )
        return "\n".join([*lines, f"(assert (or {' '.join(parts)}))\n"])

    def judge_unsat(self, is_real_claim):
        """Return the fault of an `unsat`, or None. A floating-point claim includes the reals."""
        if any(disjunct.is_satisfiable for disjunct in self.disjuncts):
            return "false unsat"
        observed = self.domain.runtime_values
        if not is_real_claim and any(
            disjunct.holds_at_any_point(observed) for disjunct in self.disjuncts
        ):
            return "unsat that onnxruntime contradicts"
        return None

    def judge_sat(self, inputs):
        """Return the fault of the counterexample `inputs`, or None. Fixed inputs may be rounded."""
        lower, upper = self.domain.lower, self.domain.upper
        is_rounded = (lower == upper) & (inputs == round_to_type(lower, self.oracle.input_type))
        is_inside = np.all(((lower <= inputs) & (inputs <= upper)) | is_rounded)
        values = self.oracle.run_default_session(inputs[None])
        is_satisfiable = any(disjunct.may_hold(values).any() for disjunct in self.disjuncts)
        return None if is_inside and is_satisfiable else "false sat"


def draw_query(oracle, rng):
    """Draw a query in which at most one disjunct is constructed to be satisfiable."""
    is_typed = rng.random() < _TYPED_SHARE and not oracle.has_labels
    domain = _draw_domain(oracle, rng, is_typed)
    count = choose_item(rng, (1, 1, 1, 1, 1, 1, 1, 2, 2, 3)) if rng.random() < 0.995 else 12
    satisfiable_index = rng.integers(count) if rng.random() < 0.5 else None
    disjuncts = [
        _draw_disjunct(oracle, domain, rng, k == satisfiable_index, is_typed) for k in range(count)
    ]
    return RandomQuery(oracle, domain, disjuncts, is_typed)


def _draw_domain(oracle, rng, is_typed):
    small_boxes = choose_item(rng, (oracle.point_boxes, oracle.point_boxes, oracle.tiny_boxes))
    full_share = _FULL_BOX_SHARES[oracle.network.ends_in_block]
    boxes = [oracle.full_box] if rng.random() < full_share else small_boxes
    domain = choose_item(rng, boxes)
    dtype = oracle.input_type
    if is_typed:
        lower, upper = round_towards(domain.lower, dtype, -1), round_towards(domain.upper, dtype, 1)
        return domain._replace(lower=lower, upper=upper)
    if domain.name == "point" and rng.random() < 0.15:
        # The box holds no number of the input's type, so the model is given the nearest one.
        point = domain.lower * (1 + rng.uniform(-0.2, 0.2) * float(np.finfo(dtype).eps))
        return domain._replace(name="unrepresentable", lower=point, upper=point)
    return domain


def _draw_disjunct(oracle, domain, rng, is_violable, is_typed):
    condition = SideCondition([], domain.real_values)
    if domain.name == "full" and not is_typed and rng.random() < 0.3:
        condition = choose_item(rng, oracle.conditions)
    atoms = [QueryAtom(*inequality) for inequality in condition.inequalities]
    is_single = is_typed or domain.name == "unrepresentable"
    row = oracle.draw_single_output_row(rng) if is_single else oracle.draw_output_row(rng)
    objective = QueryAtom(row, 0.0)
    real_values = condition.real_values
    kind = oracle.network.kind
    if not is_single and rng.random() < _BALL_SHARES.get(kind, _DEFAULT_BALL_SHARE):
        ball = draw_ball(rng, real_values[:, : oracle.input_count])
        if (is_inside := ball.holds_clearly(real_values)).any():
            atoms.append(ball)
            real_values = real_values[is_inside]
    may_multiply = not (is_single or oracle.has_labels) and np.abs(real_values).max() < 1e30
    if may_multiply and rng.random() < _POLYNOMIAL_SHARES.get(kind, _DEFAULT_POLYNOMIAL_SHARE):
        objective = draw_polynomial(rng, oracle.input_count, choose_item(rng, real_values))
    observed = domain.runtime_values
    for atom in atoms:
        observed = observed[atom.may_hold(observed)]
    real_totals = objective.compute_totals(real_values)
    extreme_values = np.array([oracle.magnitudes, real_values[real_totals.argmax()]])
    magnitude = objective.compute_magnitudes(extreme_values).max() or 1.0
    real_maximum = real_totals.max()
    runtime_maximum = _find_runtime_maximum(objective, observed)
    limit_type = oracle.output_type if is_typed else np.float64
    is_strict = rng.random() < 0.15
    is_tie = True
    sample = rng.random()
    if (
        runtime_maximum is not None
        and is_violable
        and (domain.name != "full" or sample < _RUNTIME_VIOLATION_SHARE)
    ):
        limit = np.nextafter(runtime_maximum, -np.inf) if is_strict else runtime_maximum
        limit = round_towards(limit, limit_type, -1)
    elif runtime_maximum is not None and not is_violable and sample < 0.05:
        limit = runtime_maximum
        is_strict = True  # provable only where the maximum is computed exactly
    else:
        is_tie = False
        scale = max(np.ptp(real_totals), 0.01 * magnitude)
        margin = _draw_relative_margin(oracle, rng) * scale
        if (
            runtime_maximum is not None and not is_violable
        ):  # the error bound is a multiple of the observed error
            margin += min(abs(runtime_maximum - real_maximum), magnitude) * 10 ** rng.uniform(0, 2)
        maximum = (
            real_maximum
            if runtime_maximum is None
            else max(real_maximum, min(runtime_maximum, real_maximum + magnitude))
        )
        limit = real_maximum - margin if is_violable else maximum + margin
    limit = float(round_to_type(limit, limit_type))
    error = _OFFSET_ORACLE_ERROR if kind == "offset" else _ORACLE_ERROR
    error = _SAMPLED_ORACLE_ERROR if oracle.network.is_sampled else error
    is_satisfiable = domain.name != "unrepresentable" and real_maximum > limit + error * magnitude
    atoms.append(objective._replace(limit=limit, is_strict=is_strict))
    return QueryDisjunct(atoms, is_satisfiable, is_tie)


def _find_runtime_maximum(atom, observed):
    """The largest finite total of `atom`, rounded down to float64, or None if there is none."""
    totals = atom.compute_totals(observed)
    is_finite = np.isfinite(totals)
    if (totals == np.inf).any():  # it exceeds any limit
        return 2 * np.abs(totals[is_finite]).max(initial=1e4)
    if not is_finite.any():
        return None
    exact = atom.compute_exact_total(observed[is_finite][totals[is_finite].argmax()])
    return float(exact) if float(exact) <= exact else np.nextafter(float(exact), -np.inf)


def _draw_relative_margin(oracle, rng):
    """Return a margin that usually exceeds the rounding error of the network's narrowest type."""
    is_coarse = np.float16 in oracle.network.graph.dtypes or oracle.network.kind == "quantised"
    if rng.random() < 0.04:
        return 10 ** rng.uniform(-8, -4)
    return 10 ** (rng.uniform(-1.5, 0.5) if is_coarse else rng.uniform(-3.5, -0.5))
