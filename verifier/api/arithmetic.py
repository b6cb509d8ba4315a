"""The arithmetic that a bound covers, for results that do not come from one query."""

from verifier.network.float_types import FLOAT_TYPES
from verifier.network.graph import Network
from verifier.settings import Settings


def get_arithmetic(network: Network, settings: Settings) -> str:
    """`real`, or the floating-point type of `network`, as in `Result.arithmetic`."""
    return "real" if settings.arithmetic == "real" else FLOAT_TYPES[network.roundoff].name


def describe_arithmetic(arithmetic: str) -> str:
    return "over the real numbers only" if arithmetic == "real" else f"in {arithmetic} arithmetic"
