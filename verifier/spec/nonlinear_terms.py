"""Products, powers and extrema in a comparison, as operations on linear terms.

Nothing is expanded: (a - b)^2 is one product with two equal operands.
"""

from verifier.errors import InputError
from verifier.spec import formula as f

MAX_DEGREE = 64  # an exact value has about 53 bits for each degree


class TermBuilder:
    """Collects the operations of one comparison. Their results are derived columns."""

    def __init__(self) -> None:
        self._columns: dict[f.Operation, int] = {}
        self._degrees: dict[int, int] = {}  # of the derived columns

    def multiply(self, left: f.Linear, right: f.Linear) -> f.Linear:
        if not (left.terms and right.terms):
            return f.multiply_terms(left, right)
        degree = self._get_degree(left) + self._get_degree(right)
        if degree > MAX_DEGREE:
            raise InputError(f"a term has degree {degree} or more; the limit is {MAX_DEGREE}")
        operands = f.convert_to_atom(left), f.convert_to_atom(right)
        return self._add_operation(f.Operation("product", operands), degree)

    def raise_to_power(self, base: f.Linear, exponent: f.Linear) -> f.Linear:
        """Return `base` ** `exponent`, by repeated squaring."""
        if exponent.terms or exponent.constant not in range(MAX_DEGREE + 1):
            actual = "a variable" if exponent.terms else f"{float(exponent.constant):g}"
            raise InputError(f"an exponent must be an integer from 0 to {MAX_DEGREE}, not {actual}")
        result = f.Linear({}, 1.0)
        for bit in f"{int(exponent.constant):b}":
            result = self.multiply(result, result)
            if bit == "1":
                result = self.multiply(result, base)
        return result

    def take_maximum(self, left: f.Linear, right: f.Linear) -> f.Linear:
        """Return right + relu(left - right)."""
        difference = f.add_terms([left, f.negate_term(right)])
        operand = f.convert_to_atom(difference)
        if not operand.columns:
            return left if operand.constant > 0 else right
        excess = self._add_operation(f.Operation("relu", (operand,)), self._get_degree(difference))
        return f.add_terms([right, excess])

    def take_minimum(self, left: f.Linear, right: f.Linear) -> f.Linear:
        return f.negate_term(self.take_maximum(f.negate_term(left), f.negate_term(right)))

    def attach_operations(self, formula: f.Formula) -> f.Formula:
        """Return `formula`, with a NonlinearAtom for each atom that reads a derived column."""
        if not self._columns:
            return formula
        operations = tuple(self._columns)

        def convert_atom(atom: f.Atom) -> f.Formula:
            is_linear = self._degrees.keys().isdisjoint(atom.columns)
            return atom if is_linear else _drop_unused_operations(atom, operations)

        return f.map_atoms(formula, convert_atom)

    def _get_degree(self, term: f.Linear) -> int:
        return max(self._degrees.get(column, 1) for column in term.terms)

    def _add_operation(self, operation: f.Operation, degree: int) -> f.Linear:
        column = self._columns.setdefault(operation, f.FIRST_DERIVED_COLUMN + len(self._columns))
        self._degrees[column] = degree
        return f.Linear({column: 1.0})


def _drop_unused_operations(atom: f.Atom, operations: tuple[f.Operation, ...]) -> f.NonlinearAtom:
    used: dict[int, f.Operation] = {}
    pending = list(atom.columns)
    while pending:
        if (column := pending.pop()) >= f.FIRST_DERIVED_COLUMN and column not in used:
            used[column] = operations[column - f.FIRST_DERIVED_COLUMN]
            pending += [c for operand in used[column].operands for c in operand.columns]
    new_columns = {old: new for new, old in enumerate(sorted(used), f.FIRST_DERIVED_COLUMN)}
    kept = tuple(used[column].rename_columns(new_columns) for column in new_columns)
    return f.NonlinearAtom(atom.rename_columns(new_columns), kept)
