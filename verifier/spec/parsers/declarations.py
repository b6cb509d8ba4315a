"""The names that a VNN-LIB query declares, and their columns."""

import re
import reprlib

from verifier.errors import InputError
from verifier.spec.formula import FIRST_DERIVED_COLUMN
from verifier.spec.parsers.sexpr import Expression, TokenError, decode_string
from verifier.spec.property import Declaration, Tensor, declare_flat_network

ELEMENT_TYPES = ("real", "float16", "float32", "float64")
_NARROW_TYPES = ("float16", "float32")
_LABEL_TYPES = ("int32", "int64")
_SCALAR = re.compile(r"([XY])_(\d{1,9})")
_INDEXED = re.compile(r"([^\[]+)(?:\[((?:\d{1,9},)*\d{1,9})?\])?")


class SymbolTable:
    def __init__(self) -> None:
        self._columns: dict[str, int] = {}
        self._tensors: dict[str, tuple[Tensor, bool, int]] = {}  # (tensor, is_input, offset)
        self._networks: list[Declaration] = []
        self._element_counts = {True: 0, False: 0}  # by is_input
        self._has_narrow_types = False

    def declare(self, command: Expression) -> None:
        match command:
            case ["declare-const", str(name), str(sort)]:
                self._declare_scalar(name, sort)
            case ["declare-fun", str(name), [], str(sort)]:
                self._declare_scalar(name, sort)
            case ["declare-network", str(name), *entries] if self._tensors or not self._columns:
                self._declare_network(name, entries)
            case ["vnnlib-version", str(version)]:
                if not re.fullmatch(r"<?[12]\.\d+(\.\d+)?>?", version):
                    raise InputError(f"VNN-LIB version {version[:20]} is not supported")
            case ["assert", *_]:
                raise InputError("'assert' takes exactly one condition")
            case [str(head), *_]:
                raise InputError(f"'{head[:60]}' is not a VNN-LIB command, or is malformed here")
            case _:
                raise InputError("a '(' must be followed by a command")

    def get_column(self, token: str) -> int:
        if (column := self._columns.get(token)) is None:
            column = self._columns[token] = self._resolve_element(token)
        return column

    def get_constant_type(self, terms: Expression) -> str:
        """Return the type of the constants in `terms`: the widest type of its variables."""
        if not self._has_narrow_types:
            return "float64"
        types = set()
        pending = [terms]
        while pending:
            term = pending.pop()
            if not isinstance(term, str):
                pending += term
            elif entry := self._tensors.get(term.partition("[")[0]):
                types.add(entry[0].element_type.lower())
        return max(types) if types and types.issubset(_NARROW_TYPES) else "float64"

    def get_networks(self) -> tuple[Declaration, ...]:
        if self._networks:
            return tuple(self._networks)
        columns = set(self._columns.values())
        input_count = max(columns, default=-1) + 1
        output_count = -min({0, *columns})
        if input_count <= 0:
            raise InputError("declares no input variable")
        if len(columns) < input_count + output_count:
            missing = next(c for c in range(-output_count, input_count) if c not in columns)
            name = f"X_{missing}" if missing >= 0 else f"Y_{~missing}"
            raise InputError(f"{name} is not declared")
        return declare_flat_network(input_count, output_count or None)

    def _declare_scalar(self, name: str, sort: str) -> None:
        if self._networks:
            raise InputError("'declare-const' cannot be mixed with 'declare-network'")
        if not (match := _SCALAR.fullmatch(name)) or sort.lower() != "real":
            raise InputError(f"'{name} {sort}': variables are X_0, X_1, ... Y_0, ... of type Real")
        self._columns[name] = int(match[2]) if match[1] == "X" else ~int(match[2])

    def _declare_network(self, name: str, entries: list[Expression]) -> None:
        if name in (network.name for network in self._networks):
            raise InputError(f"network '{name}' is declared twice")
        tensors: dict[str, list[Tensor]] = {
            f"declare-{role}": [] for role in ("input", "hidden", "output")
        }
        relations = {}
        for entry in entries:
            match entry:
                case ["equal-to" | "isomorphic-to" as relation, str(other)]:
                    relations[relation] = self._check_related_network(other)
                case [str(role), str(tensor), str(type_token), *arguments] if role in tensors:
                    tensors[role].append(_parse_tensor(tensor, type_token, arguments, role))
                case _:
                    raise InputError(
                        f"network '{name}' has a malformed entry: {reprlib.repr(entry)}"
                    )
        inputs, hidden, outputs = map(tuple, tensors.values())
        if not inputs or not outputs:
            raise InputError(f"network '{name}' needs an input and an output")
        for declared_tensor in inputs + hidden + outputs:
            if declared_tensor.name in self._tensors:
                raise InputError(f"'{declared_tensor.name}' is declared twice")
            self._has_narrow_types |= declared_tensor.element_type.lower() in _NARROW_TYPES
            is_input = declared_tensor in inputs
            self._tensors[declared_tensor.name] = (
                declared_tensor,
                is_input,
                self._element_counts[is_input],
            )
            self._element_counts[is_input] += declared_tensor.size
            if self._element_counts[True] > FIRST_DERIVED_COLUMN:
                raise InputError(
                    f"declares {self._element_counts[True]:,} inputs, which no model has"
                )
        related = relations.get("equal-to"), relations.get("isomorphic-to")
        self._networks.append(Declaration(name, inputs, outputs, hidden, *related))

    def _check_related_network(self, name: str) -> str:
        if not any(n.name == name and not (n.equal_to or n.isomorphic_to) for n in self._networks):
            raise TokenError(
                f"'{name}' is not an earlier network without 'equal-to' or 'isomorphic-to'", name
            )
        return name

    def _resolve_element(self, token: str) -> int:
        name, index = _split_indexed_name(token)
        if name not in self._tensors:
            raise TokenError(f"'{token[:60]}' is neither a number nor a declared variable", token)
        tensor, is_input, first_column = self._tensors[name]
        shape = tensor.shape or ()
        offset = 0
        if len(index) != len(shape) or any(i >= size for i, size in zip(index, shape, strict=True)):
            raise TokenError(f"'{token}' is not an element of {name}{list(shape)}", token)
        for i, size in zip(index, shape, strict=True):
            offset = offset * size + i
        return first_column + offset if is_input else ~(first_column + offset)


def _split_indexed_name(token: str) -> tuple[str, tuple[int, ...]]:
    if not (match := _INDEXED.fullmatch(token)):
        raise TokenError(f"'{token[:60]}' is malformed; an element has the form X[0,1]", token)
    return match[1], tuple(map(int, match[2].split(","))) if match[2] else ()


def _parse_tensor(name: str, type_token: str, arguments: list[Expression], role: str) -> Tensor:
    element_type, shape = _split_indexed_name(type_token)
    is_hidden = role == "declare-hidden"
    allowed = ELEMENT_TYPES + (() if role == "declare-input" else _LABEL_TYPES)
    if element_type.lower() not in allowed:
        cause = f"'{name}' has type '{element_type}', which is not one of {', '.join(allowed)}"
        raise TokenError(cause, name)
    if len(arguments) != (1 if is_hidden else 0) or not all(
        isinstance(token, str) for token in arguments
    ):
        form = 'NAME TYPE [SHAPE] "ONNX tensor"' if is_hidden else "NAME TYPE [SHAPE]"
        raise TokenError(f"the declaration of '{name}' must have the form {form}", name)
    return Tensor(name, shape, element_type, decode_string(arguments[0]) if is_hidden else None)
