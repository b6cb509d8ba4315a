"""The commands that help to write input files: `init` and `schema`."""

import json
import shlex
from importlib import import_module
from pathlib import Path

import click

from verifier.cli.options import FILE

_SCHEMAS = {
    "job": ("jobs.schema", "Job"),
    "comparison": ("jobs.schema", "Comparison"),
    "property": ("spec.parsers.yaml_property", "WrittenProperty"),
    "audit": ("audit.schema", "Audit"),
    "cost": ("adaptive.job", "CostJob"),
    "gates": ("adaptive.gate_file", "Gates"),
}
_EXAMPLE_COMMANDS = {
    "run": "quickstart.yaml",
    "audit": "audit-cruise-control.yaml",
    "compare": "compare-solvers.yaml",
    "cost": "adaptive-cost.yaml",
}


@click.command()
@click.argument("directory", type=FILE, default="configs", metavar="[DIR]")
def init(directory: Path) -> int:
    """Write working examples to DIR, by default configs. No file is overwritten."""
    from verifier.api import examples
    from verifier.cli.terminal import print_line

    written_paths = examples.init(directory)
    print_line(
        f"Wrote {len(written_paths)} files to {directory}. Try:"
        if written_paths
        else "Nothing is missing. Try:"
    )
    for command, name in _EXAMPLE_COMMANDS.items():
        print_line(f"  vesper {command} {shlex.quote(str(directory / name))}")
    return 0


@click.command()
@click.argument("kind", type=click.Choice(list(_SCHEMAS)), default="job")
def schema(kind: str) -> int:
    """Print the JSON Schema of a kind of YAML file, for editors."""
    module, name = _SCHEMAS[kind]
    model = getattr(import_module(f"verifier.{module}"), name)
    click.echo(json.dumps(model.model_json_schema(), indent=2))
    return 0
