"""Validates YAML files against a type. Errors name the line, and suggest a key."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from pydantic import TypeAdapter, ValidationError

from verifier.errors import InputError, format_suggestion
from verifier.files import read_text
from verifier.yaml_values import construct_value

type Location = Sequence[str | int]
MAX_YAML_NESTING = 50
MAX_YAML_VALUES = 5_000_000
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@cache
def _get_adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)


def validate[Value](
    value_type: type[Value], data: Any, format_location: Callable[[Location], str] = lambda _: ""
) -> Value:
    """Convert `data` to `value_type`. `format_location` returns the prefix of an error message."""
    try:
        return cast(Value, _get_adapter(cast(Any, value_type)).validate_python(data))
    except ValidationError as error:
        unknown_key_types = ("extra_forbidden", "unexpected_keyword_argument")
        # Of a union's branches, the one with the deepest error is probably the intended one.
        main_error = max(
            error.errors(),
            key=lambda detail: (detail["type"] in unknown_key_types, len(detail["loc"])),
        )
        keys = _list_keys(value_type)
        known_keys = [part for part in main_error["loc"] if part in keys]
        if main_error["type"] in unknown_key_types:
            key = str(main_error["loc"][-1])
            cause = f"unknown key '{key}'{format_suggestion(key, keys)}"
        else:
            prefix = f"{known_keys[-1]}: " if known_keys else ""
            cause = prefix + main_error["msg"].removeprefix("Value error, ")
        raise InputError(format_location(main_error["loc"]) + cause) from error


def _list_keys(value_type: Any) -> list[str]:
    schema = _get_adapter(value_type).json_schema()
    return [
        key
        for definition in (schema, *schema.get("$defs", {}).values())
        for key in definition.get("properties", ())
    ]


def read_yaml[Value](value_type: type[Value], path: Path) -> Value:
    """Read the YAML mapping at `path` as a `value_type`."""
    text = read_text(path)
    try:
        root = _compose_document(text, path)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path}: expected a YAML mapping of keys to values")
        data = construct_value(root, value_type)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        cause = f"{getattr(error, 'problem', None) or error}{_describe_stray_character(text)}"
        raise InputError(f"{path}{line}: {cause}") from error
    return validate(value_type, data, lambda location: f"{path}:{_find_line(root, location)}: ")


def parse_yaml_value(text: str, annotation: Any, source: str) -> Any:
    """Parse `text` as a YAML value of type `annotation`. `source` names it in errors."""
    try:
        root = _compose_document(text, source)
        return None if root is None else construct_value(root, annotation)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: expected KEY=VALUE, with the value as in YAML") from error


def _compose_document(text: str, source: Path | str) -> yaml.Node | None:
    _check_size(text, source)
    root: yaml.Node | None = yaml.compose(text, _Loader)
    if root is not None:
        _check_unique_keys(root, source)
    return root


def _describe_stray_character(text: str) -> str:
    """Return a message suffix that names a tab, Markdown fence or no-break space in `text`."""
    if not (match := re.search(r"(?m)^ *[\t`]|\xa0", text)):
        return ""
    name = {"\t": "a tab", "`": "a Markdown fence", "\xa0": "a no-break space"}[match[0][-1]]
    line = text.count("\n", 0, match.end()) + 1
    return f"; line {line} has {name}"


def _check_size(text: str, path: Path | str) -> None:
    """Limit the nesting and value count of `text`, with aliases expanded, without recursion."""
    sizes: dict[str | None, int] = {}
    stack: list[tuple[str | None, int]] = []
    value_count = 0
    for event in yaml.parse(text, _Loader):
        value_count += 1
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, value_count))
            sizes[event.anchor] = MAX_YAML_VALUES  # a recursive alias has no finite size
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = stack.pop()
            sizes[anchor] = value_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            value_count += sizes.get(event.anchor, 0)
        if len(stack) > MAX_YAML_NESTING or value_count > MAX_YAML_VALUES:
            limit = f"{MAX_YAML_NESTING} levels of nesting or {MAX_YAML_VALUES:,} values"
            raise InputError(f"{path}: exceeds the limit of {limit}")


def _check_unique_keys(node: yaml.Node, path: Path | str) -> None:
    """Reject duplicate keys under `node`; PyYAML would silently drop one of them."""
    seen = set()
    for child in node.value if isinstance(node, yaml.CollectionNode) else ():
        if isinstance(child, tuple):
            key, child = child
            if str(key.value) in seen:
                raise InputError(
                    f"{path}:{key.start_mark.line + 1}: key '{key.value}' is given twice"
                )
            seen.add(str(key.value))
        _check_unique_keys(child, path)


def _find_line(node: yaml.Node, location: Location) -> int:
    """Return the 1-based line number of `location` under `node`."""
    line = node.start_mark.line
    for part in location:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            node = node.value[part]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == part:
                    node = value
                    line = key.start_mark.line
    return int(line) + 1
