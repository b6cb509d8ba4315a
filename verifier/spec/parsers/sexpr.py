"""S-expressions as nested lists. Line numbers are computed only to report an error."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from verifier.errors import InputError

type Expression = Any  # a token, or a list of expressions
MAX_OPEN_PARENTHESES = 20_000
_COMMENT_OR_STRING = re.compile(r';[^\n]*|"[^"\n]*"')
_SPACED_INDEX = re.compile(r"\[[^\[\]()\s]*+\s[^\[\]()]*+\]")
_ASSOCIATIVE = ("and", "or", "+")


class TokenError(InputError):
    def __init__(self, message: str, token: str) -> None:
        super().__init__(message)
        self.token = token


def parse_commands(text: str, source: str) -> Iterator[tuple[int, list[Expression]]]:
    """Yield each top-level command, with the index of its first token."""
    stack: list[list[Expression]] = []
    current: list[Expression] = []
    command_start = 0
    for position, token in enumerate(_separate_tokens(text).split()):
        if token == "(":
            if not stack:
                command_start = position
            elif len(stack) >= MAX_OPEN_PARENTHESES:
                cause = f"nested more than {MAX_OPEN_PARENTHESES:,} deep"
                raise InputError(f"{source}:{find_line_number(text, position)}: {cause}")
            stack.append(current)
            current = []
        elif not stack:
            cause = f"expected '(' but found {token[:20]!r}"
            raise InputError(f"{source}:{find_line_number(text, position)}: {cause}")
        elif token == ")":
            closed = current
            current = stack.pop()
            if not stack:
                yield command_start, closed
            elif closed and current and current[0] in _ASSOCIATIVE and closed[0] == current[0]:
                current += closed[1:]  # generators write long sums as deep chains
            else:
                current.append(closed)
        elif token[0] == "[" and current and isinstance(current[-1], str):
            current[-1] += token
        else:
            current.append(token)
    if stack:
        raise InputError(
            f"{source}:{find_line_number(text, command_start)}: this '(' is never closed"
        )


def decode_string(token: str) -> str:
    return unquote(token.strip('"'))


def find_line_number(text: str, position: int, token: str | None = None) -> int:
    """Return the line of the token at `position`, or of the first `token` from there on."""
    fallback = 0
    for line_number, line in enumerate(_separate_tokens(text).split("\n"), 1):
        tokens = line.split()
        if position < len(tokens):
            if token is None or token in tokens[position:]:
                return line_number
            fallback = fallback or line_number
        position = max(position - len(tokens), 0)
    return fallback


def _separate_tokens(text: str) -> str:
    """Remove comments, and leave white space exactly between tokens. Line numbers are kept."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = _COMMENT_OR_STRING.sub(_encode_string_or_comment, text)
    return _SPACED_INDEX.sub(_compact_index, text).replace("(", " ( ").replace(")", " ) ")


def _encode_string_or_comment(match: re.Match[str]) -> str:
    return "" if match[0][0] == ";" else f' "{quote(match[0][1:-1])}" '


def _compact_index(match: re.Match[str]) -> str:
    # A space between two digits must not join them.
    cells = ("_".join(cell.split()) for cell in match[0][1:-1].split(","))
    return f"[{','.join(cells)}]" + "\n" * match[0].count("\n")
