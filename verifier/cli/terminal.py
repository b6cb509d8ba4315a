"""Prints untrusted text to the terminal."""

from rich.console import Console
from rich.text import Text


def print_line(line: str, style: str = "") -> None:
    console = Console()
    console.print(build_printable_text(line, console, style), soft_wrap=True)


def build_printable_text(line: str, console: Console, style: str = "") -> Text:
    """Replace control characters in `line`, and those that `console` cannot encode, with '?'."""
    printable = "".join(character if character.isprintable() else "?" for character in line)
    return Text(printable.encode(console.encoding, "replace").decode(console.encoding), style)
