"""The kinds of requirement. To add one, subclass `Requirement` and list it here."""

from verifier.audit.kinds.base import Requirement
from verifier.audit.kinds.conditions import WhenThen
from verifier.audit.kinds.cost import CostBudget
from verifier.audit.kinds.loops import Always, Invariant, Reach
from verifier.audit.kinds.pairs import Decreasing, Equivalence, Increasing, Sensitivity
from verifier.audit.kinds.radius import SafeRadius
from verifier.audit.kinds.ranges import OutputRange

# A requirement is of the first kind whose `key` it has.
KINDS: tuple[type[Requirement], ...] = (
    OutputRange,
    SafeRadius,
    CostBudget,
    Increasing,
    Decreasing,
    Sensitivity,
    Equivalence,
    Invariant,
    Always,
    Reach,
    WhenThen,
)
