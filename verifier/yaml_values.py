"""YAML nodes as Python values. The expected type decides how a scalar is read.

YAML 1.1 decides by the spelling alone, so that `3.10` loses its zero, `010` is 8, `1:30` is 90,
`off` is False and `1e6` is a string. Here numbers are decimal, and keys are always strings.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from functools import cache
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import yaml
from pydantic import BaseModel
from yaml.constructor import ConstructorError, SafeConstructor

_TAG_PREFIX = "tag:yaml.org,2002:"
_TAG_NAMES = "null", "bool", "int", "float", "str", "timestamp", "value", "seq", "map"
_SUPPORTED_TAGS = {_TAG_PREFIX + name for name in _TAG_NAMES}
_SCALAR_TYPES = bool, int, float, str
_BOOLEANS = {"true": True, "false": False}
_BOOLEAN_WORDS = _BOOLEANS | {"yes": True, "no": False, "on": True, "off": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_DECIMAL_PATTERN = rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_DECIMAL = re.compile(_DECIMAL_PATTERN)
_FRACTION = re.compile(rf"({_DECIMAL_PATTERN}) */ *({_DECIMAL_PATTERN})")
_NON_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)


def construct_value(node: yaml.Node, annotation: Any) -> Any:
    """Return the value of `node`. A scalar that does not fit `annotation` stays a string."""
    return _construct_node(node, list(_expand_unions([annotation])))


def _construct_node(node: yaml.Node, types: list[Any]) -> Any:
    if node.tag not in _SUPPORTED_TAGS:
        raise ConstructorError(
            None, None, f"the tag '{node.tag}' is not supported", node.start_mark
        )
    if isinstance(node, yaml.MappingNode):
        return _construct_mapping(node, types)
    if isinstance(node, yaml.SequenceNode):
        item_types = list(_expand_unions(_get_item_types(types)))
        return [_construct_node(item, item_types) for item in node.value]
    if node.tag == _TAG_PREFIX + "null":
        return None
    if isinstance(node, yaml.ScalarNode) and node.style and str in types:  # quoted
        return node.value
    return _parse_scalar(node.value, types)


def _construct_mapping(node: yaml.MappingNode, types: list[Any]) -> dict[str, Any]:
    SafeConstructor().flatten_mapping(node)  # applies merge keys
    mapping = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise ConstructorError(None, None, "a key must be a string", key.start_mark)
        value_types = list(_expand_unions(_get_value_types(types, key.value)))
        mapping[key.value] = _construct_node(value, value_types)
    return mapping


def _parse_scalar(text: str, types: list[Any]) -> bool | int | float | str:
    booleans = _BOOLEANS if str in types else _BOOLEAN_WORDS
    if bool in types and text.lower() in booleans:
        return booleans[text.lower()]
    if int not in types and float not in types:
        return text
    if int in types and _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        number = float(text)
        is_exact_integer = number.is_integer() and abs(number) < 2**53
        return int(number) if int in types and is_exact_integer else number
    if _NON_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    if str not in types and (fraction := _FRACTION.fullmatch(text)) and float(fraction[2]):
        return float(fraction[1]) / float(fraction[2])
    return text


def _expand_unions(annotations: Iterable[Any]) -> Iterator[Any]:
    """Yield each type that one of `annotations` admits."""
    for annotation in annotations:
        origin = get_origin(annotation)
        arguments = get_args(annotation)
        if annotation is Any:
            yield from (Any, *_SCALAR_TYPES)
        elif isinstance(annotation, TypeAliasType):
            yield from _expand_unions([annotation.__value__])
        elif origin is Annotated:
            yield from _expand_unions(arguments[:1])
        elif origin is Union:
            yield from _expand_unions(arguments)
        elif origin is Literal:
            yield from map(type, arguments)
        elif annotation is not NoneType:
            yield annotation


def _get_item_types(types: list[Any]) -> list[Any]:
    """A list in the position of a single value, as in `--vary`, has items of that value's type."""
    sequences = [annotation for annotation in types if get_origin(annotation) in (list, tuple)]
    return [item for annotation in sequences for item in get_args(annotation)] or types


def _get_value_types(types: list[Any], key: str) -> list[Any]:
    """Return the annotations that the mappings and models among `types` have for `key`."""
    annotations: list[Any] = []
    for annotation in types:
        if get_origin(annotation):
            annotations += get_args(annotation)[1:]
        elif key in (fields := _get_field_types(annotation)):
            annotations.append(fields[key])
    return annotations or [Any]


@cache
def _get_field_types(model: Any) -> dict[str, Any]:
    if isinstance(model, type) and issubclass(model, BaseModel):
        return {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    return get_type_hints(model) if is_dataclass(model) else {}
