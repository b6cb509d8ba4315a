"""Options that several commands share."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from verifier.errors import InputError
from verifier.presets import PRESETS

FILE = click.Path(path_type=Path)
SECONDS = click.FloatRange(min=0, min_open=True)

add_network_option = click.option(
    "--network",
    "networks",
    multiple=True,
    required=True,
    metavar="[NAME=]MODEL",
    help="An ONNX model. Repeat it, with names, if the query declares several.",
)


def parse_network_options(arguments: Sequence[str]) -> dict[str, Path]:
    """Map names to paths, from `arguments` of the form [NAME=]MODEL. The default name is ''."""
    networks = {}
    for argument in arguments:
        if "=" in argument and not Path(argument).exists():
            name, path = argument.split("=", 1)
        else:
            name = ""
            path = argument
        if name in networks:
            raise InputError(f"--network {argument}: each needs a distinct name, as NAME=MODEL")
        networks[name] = Path(path)
    return networks


def add_solving_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options that change settings, and pass them to `command` as `changes`."""

    @click.option(
        "--strategy", type=click.Choice(["auto", "milp", "phases", "lp"]), help="[default: auto]"
    )
    @click.option("--solver", metavar="scip|highs|pyomo:NAME", help="[default: highs]")
    @click.option("--no-attack", is_flag=True, help="No sampling or gradient search.")
    @click.option(
        "--preset",
        type=click.Choice(list(PRESETS)),
        metavar="NAME",
        help=f"The techniques of another verifier: {', '.join(PRESETS)}.",
    )
    @click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Any other setting.")
    @wraps(command)
    def run_command(
        strategy: str | None,
        solver: str | None,
        no_attack: bool,
        preset: str | None,
        pairs: Sequence[str],
        **options: Any,
    ) -> int:
        flags = {
            "preset": preset,
            "strategy": strategy,
            "solver": solver,
            "attack": False if no_attack else None,
        }
        changes = {name: value for name, value in flags.items() if value is not None}
        return command(changes=changes | parse_pairs(pairs), **options)

    return run_command


def parse_pairs(pairs: Sequence[str], option: str = "--set") -> dict[str, Any]:
    """Parse KEY=VALUE `pairs` as setting changes. `option` names their source in errors."""
    changes: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"{option} {pair}: expected KEY=VALUE, with the value as in YAML")
        group, dot, name = key.strip().partition(".")
        value = _parse_setting(key.strip(), text, f"{option} {pair}")
        earlier = changes[group] if isinstance(changes.get(group), dict) else {}
        changes[group] = {**earlier, name: value} if dot else value
    return changes


def _parse_setting(key: str, text: str, source: str) -> Any:
    from verifier.settings import Settings
    from verifier.validation import parse_yaml_value  # pydantic is slow to import

    return parse_yaml_value(text, Settings.__annotations__.get(key, Any), source)
