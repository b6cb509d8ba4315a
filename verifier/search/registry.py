"""Maps settings to techniques. Survey techniques and extensions are imported only if selected."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.symbolic import BoundingMethod, Symbolic, bound_layers
from verifier.bounds.tightening import tighten_by_trees
from verifier.dependency.graph import Dependencies
from verifier.encodings.cuts import CutSource, separate_root_ideal_cuts
from verifier.encodings.rows import RowSource, build_dependency_rows, build_single_neuron_rows
from verifier.search.branching.rule import BranchingRule
from verifier.search.context import SearchContext
from verifier.search.engine import Strategy
from verifier.settings import Settings

if TYPE_CHECKING:
    from verifier.search.milp.splitting import SplittingTree
    from verifier.search.neuron_split.engine import ReluSplitSearch

type Tightening = Callable[[BoundedNetwork, BoundContext], BoundedNetwork]
type ReluSearchFactory = Callable[
    [BoundedNetwork, SearchContext, Dependencies | None], ReluSplitSearch
]

_BRANCHING_RULES = {
    "random": "branching.baselines:score_randomly",
    "active-constraint": "branching.active_constraint:score_active_constraints",
    "impact": "branching.impact:compute_impact_scores",
    "split-score": "branching.impact:compute_split_scores",
    "earliest-slack": "branching.earliest:score_earliest_by_slack",
    "earliest-width": "branching.earliest:score_earliest_by_width",
}
_ROOT_TREE_SPLITS = 50  # for each bound of each ReLU
_LOCAL_TREE_SPLITS = 10
_MILP_NODES = 33
_SLOPE_STEPS = 10


def _load_from_survey(name: str) -> Any:
    return resolve_name(f"verifier.search.survey.{name}")


def _load_adapter(class_name: str, setting: str, context: SearchContext) -> Any:
    """Wrap the extension that is the value of `setting` in the adapter `class_name`."""
    adapter_type = resolve_name(f"verifier.search.extension_adapters:{class_name}")
    return adapter_type(context.extensions[setting], context)


def load_root_method(settings: Settings) -> BoundingMethod | None:
    """Return the method for the root bounds, or None for interval arithmetic."""
    name = str(settings.bounds)
    return _load_method("error-intervals" if name == "star-sets" else name)


def _load_method(name: str) -> BoundingMethod | None:
    if name == "error-intervals":
        return cast(BoundingMethod, _load_from_survey("error_intervals:bound_by_error_intervals"))
    return None if name == "interval" else Symbolic()


def load_root_tightening(context: SearchContext) -> Tightening | None:
    """Return the tightening for `bounds` other than `auto`, or None if the root bounds equal it."""
    if "bounds" in context.extensions:
        return cast(Tightening, _load_adapter("BoundsAdapter", "bounds", context))
    name = str(context.settings.bounds)
    if name in ("interval", "error-intervals", "symbolic"):
        return None
    return _load_tightening(name, _ROOT_TREE_SPLITS)


def load_local_tightening(settings: Settings) -> Tightening | None:
    """Return the tightening for the nodes of a MILP's tree, or None if there is none."""
    tightening = None
    if settings.local_bounds != "auto":
        tightening = _load_tightening(settings.local_bounds, _LOCAL_TREE_SPLITS)
    elif settings.local_dependencies and settings.uses_dependencies:
        tightening = _load_tightening("trees", _LOCAL_TREE_SPLITS)
    if settings.fixed_point:
        tightening = partial(_load_from_survey("fixed_point:tighten_to_fixed_point"), tightening)
    if settings.single_loop:
        tightening = partial(_load_from_survey("single_loop:tighten_inputs_first"), tightening)
    return tightening


def _load_tightening(name: str, tree_splits: int) -> Tightening:
    method: BoundingMethod | None
    match name:
        case "trees":
            return partial(tighten_by_trees, splits=tree_splits, steps=0)
        case "star-sets":
            return cast(Tightening, _load_from_survey("star_sets:tighten_by_stars"))
        case "optimised":
            method = Symbolic(_SLOPE_STEPS)
        case "lp" | "milp":
            programs = _load_from_survey("neuron_programs:NeuronPrograms")
            method = programs(_MILP_NODES if name == "milp" else 1)
        case _:
            method = _load_method(name)
    return lambda network, context: bound_layers(network, method, context)


def list_cut_sources(context: SearchContext) -> dict[str, CutSource]:
    """Return the cut sources for one disjunct's MILP, keyed by the statistic that counts them."""
    settings = context.settings
    sources: dict[str, CutSource] = {}
    if "cuts" in context.extensions:
        sources["extension_cuts"] = _load_adapter("CutAdapter", "cuts", context).separate_cuts
    if settings.ideal_cuts:
        sources["ideal_cuts"] = separate_root_ideal_cuts
    if settings.multi_neuron:
        hull_cuts = resolve_name("verifier.encodings.hull_cuts:HullCuts")
        sources["hull_cuts"] = hull_cuts(settings.multi_neuron)
    return sources


def list_row_sources(
    context: SearchContext, dependencies: Dependencies | None
) -> dict[str, RowSource]:
    """Return the cut sources for the dual bound, keyed by the statistic that counts them."""
    settings = context.settings
    sources: dict[str, RowSource] = {}
    if "cuts" in context.extensions:
        sources["extension_cuts"] = _load_adapter("CutAdapter", "cuts", context).build_rows
    if settings.ideal_cuts:
        sources["ideal_cuts"] = build_single_neuron_rows
    if settings.dependency_cuts and dependencies:
        sources["dependency_cuts"] = partial(build_dependency_rows, dependencies)
    if settings.multi_neuron:
        hull_rows = resolve_name("verifier.encodings.hulls:build_hull_rows")
        sources["hull_cuts"] = partial(hull_rows, settings.multi_neuron)
    return sources


def load_branching_rule(context: SearchContext) -> BranchingRule | None:
    """Return the selected rule, or None if each kind of tree uses its default rule."""
    if "branching" in context.extensions:
        return cast(BranchingRule, _load_adapter("BranchingAdapter", "branching", context))
    settings = context.settings
    name = _BRANCHING_RULES.get(str(settings.branching))
    if not settings.cost_adjusted:
        return _load_from_survey(name) if name else None
    rule = _load_from_survey(name or "branching.baselines:score_by_cost")
    return cast(BranchingRule, _load_from_survey("branching.active_constraint:CostAdjusted")(rule))


def load_relu_search(settings: Settings) -> ReluSearchFactory:
    """Return the factory of the ReLU-splitting search on one disjunct."""
    factory = resolve_name("verifier.search.neuron_split.engine:ReluSplitSearch")
    if settings.learn_clauses:
        factory = _load_from_survey("leaf_learning:LearningSearch")
    if settings.solver_cuts:
        factory = partial(_load_from_survey("concurrent_cuts:search_with_solver_cuts"), factory)
    return cast(ReluSearchFactory, factory)


def load_splitting_tree(settings: Settings) -> type[SplittingTree]:
    """Return the class of the MILP's tree."""
    point_searches = (
        settings.lp_attack,
        settings.slack_objective,
        settings.pattern_walk,
        settings.repair,
    )
    if settings.learn_clauses or settings.execution_guided or any(point_searches):
        return cast("type[SplittingTree]", _load_from_survey("splitting_tree:SurveySplittingTree"))
    return cast("type[SplittingTree]", resolve_name("verifier.search.milp.splitting:SplittingTree"))


def wrap_strategy(settings: Settings, strategy: Strategy) -> Strategy:
    """Wrap `strategy` in the selected techniques that bisect or abstract a network."""
    if settings.stable_share:
        strategy = partial(_load_from_survey("stable_bisection:refute_by_bisection"), strategy)
    if settings.abstraction:
        strategy = partial(_load_from_survey("abstraction:refute_by_abstraction"), strategy)
    return strategy
