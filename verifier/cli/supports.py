"""The capability queries of the VNN-LIB 2.0 standard."""

from collections.abc import Callable, Iterable

import click


def _get_opset_range() -> list[object]:
    from verifier.network.onnx.loading import MIN_OPSET
    from verifier.network.runtime import find_newest_opset

    return [MIN_OPSET, find_newest_opset()]


def _list_operators() -> list[str]:
    from verifier.network.onnx.rules import RULES

    return sorted([*RULES, "Constant", "ConstantOfShape"])


_CAPABILITIES: dict[str, Callable[[], Iterable[object]]] = {
    "--onnx-opset-versions": _get_opset_range,
    "--onnx-element-types": lambda: ["real", "float16", "float32", "float64"],
    "--onnx-operators": _list_operators,
    "--vnnlib-versions": lambda: ["1.0", "2.0"],
    "--hidden-node-theories": lambda: ["NH", "H"],
    "--multiple-input-output-theories": lambda: ["SIO", "MIO"],
    "--multiple-network-theories": lambda: ["SNET", "MENET", "MINET", "MNET"],
    "--multiple-node-comparison-theories": lambda: ["SNC", "MNC"],
    "--arithmetic-complexity-theories": lambda: ["BND", "OUTC", "LIN", "POLY"],
    "--optimised-disjunctive-reasoning": lambda: ["true"],
    "--serialise-assignments": lambda: ["true"],
}


@click.command(
    context_settings={"ignore_unknown_options": True}, epilog="\b\n" + "\n".join(_CAPABILITIES)
)
@click.argument("flag")
def supports(flag: str) -> int:
    """Print what Vesper supports, for one of the FLAGs below."""
    flag = flag.replace("-inputs-output-", "-input-output-")  # the standard has both spellings
    if flag not in _CAPABILITIES:
        raise click.UsageError(f"{flag} is not a capability; see 'vesper supports --help'")
    click.echo("\n".join(map(str, _CAPABILITIES[flag]())))
    return 0
