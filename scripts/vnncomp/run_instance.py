"""Runs `vesper verify` on one VNN-COMP instance, and writes the competition's result file."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from verifier.errors import InputError
from verifier.files import read_text
from verifier.jobs.paths import normalise_path, parse_networks

VERDICTS = {"sat": "sat", "unsat": "unsat", "unknown": "unknown", "timed-out": "timeout"}


def build_network_options(argument: str) -> list[str]:
    """Convert `argument`, a path or a list of (name, path) pairs, to --network options."""
    networks = parse_networks(argument, Path())
    if isinstance(networks, str):
        return [f"--network={networks}"]
    return [f"--network={name}={path}" for name, path in networks.items()]


def format_witness(assignment: list[str]) -> list[str]:
    """Convert the lines of an `assignment` of X and Y to a VNN-LIB 1.0 witness."""
    pairs = []
    name = ""
    first_index = 0
    for index, line in enumerate(assignment):
        if line.endswith("]"):
            name = line.split()[0]
            first_index = index + 1
        else:
            pairs.append(f"({name}_{index - first_index} {line})")
    return ["(" + "\n ".join(pairs) + ")"]


def solve_instance(networks: str, query: Path, timeout: str) -> list[str]:
    command = [str(Path(sys.executable).with_name("vesper")), "verify", str(query)]
    command += [f"--timeout={timeout}", "--set=arithmetic=real"]  # the competition's semantics
    try:
        command += build_network_options(networks)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return ["error"]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        return ["error"]
    verdict, *assignment = process.stdout.splitlines()
    if assignment and not re.search(r"(?m)^[^;\n]*declare-network", read_text(query)):
        assignment = format_witness(assignment)
    return [VERDICTS[verdict], *assignment]


def main() -> None:
    parser = argparse.ArgumentParser(prog="run_instance.sh", description=__doc__)
    parser.add_argument("version", choices=["v1"])
    for name in ("category", "onnx", "vnnlib", "result", "timeout"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    lines = solve_instance(
        arguments.onnx, Path(normalise_path(arguments.vnnlib, Path())), arguments.timeout
    )
    Path(arguments.result).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
