"""The settings of a search. The defaults suit every network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from verifier.errors import InputError
from verifier.presets import PRESETS

if TYPE_CHECKING:
    from verifier.extensions.protocols import BoundsProvider, Brancher, CutGenerator
    from verifier.extensions.references import ExtensionReference

BoundsName = Literal[
    "auto", "interval", "symbolic", "optimised", "trees", "lp", "milp", "error-intervals",
    "star-sets",
]  # fmt: skip
BranchingName = Literal[
    "dependency", "solver", "random", "active-constraint", "impact", "split-score",
    "earliest-slack", "earliest-width",
]  # fmt: skip
_MAX_SEED = 2**31 - 2
# The settings that accept an extension, with their built-in values.
_BUILT_IN_VALUES = {
    "branching": get_args(BranchingName),
    "cuts": (None,),
    "bounds": get_args(BoundsName),
}


def _resolve_extension(setting: str, value: object) -> ExtensionReference | None:
    """Return a reference if `value` is an extension for `setting`. The extension is not loaded."""
    if isinstance(value, str | None) and value in _BUILT_IN_VALUES[setting]:
        return None
    from verifier.extensions.references import create_reference

    return create_reference(setting, value)


class _ExtensionValidator:
    """Makes pydantic accept an extension for `setting`, and validate other values as annotated."""

    def __init__(self, setting: str) -> None:
        self._setting = setting

    def __get_pydantic_core_schema__(self, annotation: Any, build_schema: Any) -> Any:
        from pydantic_core.core_schema import no_info_wrap_validator_function

        return no_info_wrap_validator_function(self._validate_value, build_schema(annotation))

    def __get_pydantic_json_schema__(self, schema: Any, build_json_schema: Any) -> Any:
        return {"anyOf": [build_json_schema(schema), {"type": "string"}]}

    def _validate_value(self, value: object, validate_built_in: Callable[[object], Any]) -> Any:
        return _resolve_extension(self._setting, value) or validate_built_in(value)


if TYPE_CHECKING:
    type BoundsSetting = str | BoundsProvider | type[BoundsProvider]
    type BranchingSetting = str | Brancher | type[Brancher]
    type CutsSetting = str | CutGenerator | type[CutGenerator] | None
else:
    BoundsSetting = Annotated[BoundsName, _ExtensionValidator("bounds")]
    BranchingSetting = Annotated[BranchingName, _ExtensionValidator("branching")]
    CutsSetting = Annotated[str | None, _ExtensionValidator("cuts")]


def _add_preset_defaults[Class: type[Any]](settings_type: Class) -> Class:
    """Make the values of the keyword `preset` the defaults of the constructor's other keywords.

    `__post_init__` cannot do this: an explicit value that equals the default must override them.
    """
    initialise_fields = settings_type.__init__

    @wraps(initialise_fields)
    def initialise_with_preset(self: object, *arguments: Any, **keywords: Any) -> None:
        preset_values = PRESETS.get(str(keywords.get("preset")), {})
        initialise_fields(self, *arguments, **{**preset_values, **keywords})

    settings_type.__init__ = initialise_with_preset
    return settings_type


@_add_preset_defaults
@dataclass(frozen=True)
class Settings:
    """The settings of docs/usage.md. An extension is stored as its name, which is a `str`."""

    strategy: Literal["auto", "milp", "phases", "lp"] = "auto"
    solver: str = "highs"  # scip, highs, or pyomo:NAME
    attack: bool = True
    arithmetic: Literal["auto", "float32", "real"] = "auto"  # auto: the model's element types
    bounds: BoundsSetting = "auto"
    dependency_cuts: bool = True
    local_dependencies: bool = True
    ideal_cuts: bool = True
    branching: BranchingSetting = "dependency"
    split_candidates: int = 1  # above 1, the number of splits that strong branching tries
    node_budget: int = 300  # HiGHS is interrupted after this many nodes, and the problem is split
    split_depth: int = 12  # up to this depth, a large problem is split before HiGHS starts
    seed: int = 0
    threads: int | None = None  # by default, all idle cores
    part: tuple[int, int] | None = None  # (index, count): decide only this part of the query
    solver_options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    preset: Literal[tuple(PRESETS)] | None = None  # type: ignore[valid-type]
    # The techniques that presets combine. docs/survey.md explains each.
    local_bounds: Literal[
        "auto", "interval", "error-intervals", "symbolic", "optimised", "trees", "star-sets"
    ] = "auto"
    fixed_point: bool = False
    single_loop: bool = False
    multi_neuron: int = 0  # the group size, 2 or 3; 0 disables it
    solver_cuts: bool = False
    cost_adjusted: bool = False
    learn_clauses: bool = False
    execution_guided: bool = False
    lp_attack: bool = False
    slack_objective: bool = False
    pattern_walk: bool = False
    repair: bool = False
    stable_share: float = 0.0
    abstraction: bool = False
    cuts: CutsSetting = None
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: the CPU

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        self._resolve_extensions()
        self._validate_choices()
        self._validate_numbers()

    def _validate_choices(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            choices = get_args(setting.type)
            is_choice = getattr(setting.type, "__origin__", None) is Literal
            if is_choice and value not in choices:
                names = ", ".join(choices)
                raise InputError(f"{setting.name} must be one of {names}, not {value!r}")
        if self.solver not in ("highs", "scip") and not self.solver.startswith("pyomo:"):
            raise InputError(f"solver must be scip, highs or pyomo:NAME, not {self.solver!r}")
        if self.preset not in (None, *PRESETS):
            raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {self.preset!r}")

    def _validate_numbers(self) -> None:
        if self.multi_neuron not in (0, 2, 3):
            raise InputError(f"multi_neuron must be 2 or 3, or 0 for none, not {self.multi_neuron}")
        if not 0 <= self.stable_share <= 1:
            raise InputError(f"stable_share must be from 0 to 1, not {self.stable_share}")
        if self.part and not 0 <= self.part[0] < self.part[1]:
            raise InputError(
                "part must be [index, count], with the index from 0 to count - 1, "
                f"not {list(self.part)}"
            )
        for name in ("split_candidates", "node_budget", "threads"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise InputError(f"{name} must be at least 1, not {count}")
        if not 0 <= self.seed <= _MAX_SEED:
            raise InputError(f"seed must be from 0 to {_MAX_SEED}, not {self.seed}")

    def _resolve_extensions(self) -> None:
        """Replace each extension by a reference, and reject other values that are not built in."""
        for name, built_in_values in _BUILT_IN_VALUES.items():
            value = getattr(self, name)
            if reference := _resolve_extension(name, value):
                object.__setattr__(self, name, reference)
            elif value not in built_in_values:
                extension = f"package.module:Name or an entry point of vesper.{name}"
                names = ", ".join(filter(None, built_in_values))
                choices = f"one of {names}, or {extension}" if names else extension
                raise InputError(f"{name} must be {choices}, not {value!r}")

    @property
    def extensions(self) -> dict[str, ExtensionReference]:
        """The settings whose value is an extension."""
        return {
            name: getattr(self, name)
            for name, built_in_values in _BUILT_IN_VALUES.items()
            if getattr(self, name) not in built_in_values
        }

    @property
    def uses_dependencies(self) -> bool:
        return self.dependency_cuts or self.branching == "dependency"

    def without_unchecked_extensions(self) -> Settings:
        """Return a copy without the extensions that can affect soundness: cuts and bounds."""
        return replace(
            self, cuts=None, bounds="auto" if "bounds" in self.extensions else self.bounds
        )

    def limit_cores(self, free_count: int) -> int:
        """Return the number of cores to use when `free_count` are available."""
        return min(self.threads or free_count, free_count)

    def with_changes(self, changes: Mapping[str, Any]) -> Settings:
        """Return a copy with `changes`, whose values are validated and converted as in YAML.

        A new preset replaces the old one. Settings that differed from the old preset are kept.
        """
        if not changes:
            return self
        from verifier.validation import validate  # pydantic is slow to import

        validated = vars(validate(Settings, vars(self) | dict(changes)))
        defaults = vars(Settings(preset=self.preset))
        overridden = [name for name, value in vars(self).items() if value != defaults[name]]
        return Settings(**{name: validated[name] for name in ("preset", *overridden, *changes)})
