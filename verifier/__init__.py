"""Vesper, a complete neural-network verifier. Names load on first use, to keep start-up short."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from verifier.version import __version__ as __version__

if TYPE_CHECKING:
    from verifier.adaptive.analysis import CostResult, cost
    from verifier.adaptive.job import run_costs
    from verifier.api.checking import check
    from verifier.api.examples import init
    from verifier.api.export import export, pyomo_block
    from verifier.api.output_bounds import (
        AffineBounds,
        OutputBounds,
        compute_affine_bounds,
        compute_bounds,
    )
    from verifier.api.verification import verify
    from verifier.audit.numeric import output_range, safe_radius
    from verifier.audit.runner import run_audit
    from verifier.checking import check_folder
    from verifier.errors import InputError
    from verifier.jobs.comparing import compare
    from verifier.jobs.runner import run_job
    from verifier.network.model import load_model
    from verifier.result import Counterexample, Result, Verdict
    from verifier.settings import Settings
    from verifier.spec.builders import box_property, robustness
    from verifier.spec.loading import load_property
    from verifier.spec.parsers.vnnlib import parse_vnnlib
    from verifier.spec.property import Property

__all__ = [
    "AffineBounds",
    "CostResult",
    "Counterexample",
    "InputError",
    "OutputBounds",
    "Property",
    "Result",
    "Settings",
    "Verdict",
    "box_property",
    "check",
    "check_folder",
    "compare",
    "compute_affine_bounds",
    "compute_bounds",
    "cost",
    "export",
    "init",
    "load_model",
    "load_property",
    "output_range",
    "parse_vnnlib",
    "pyomo_block",
    "robustness",
    "run_audit",
    "run_costs",
    "run_job",
    "safe_radius",
    "verify",
]

_EXPORTS_BY_MODULE = {
    "adaptive.analysis": ("CostResult", "cost"),
    "adaptive.job": ("run_costs",),
    "api.checking": ("check",),
    "api.examples": ("init",),
    "api.export": ("export", "pyomo_block"),
    "api.output_bounds": (
        "AffineBounds",
        "OutputBounds",
        "compute_affine_bounds",
        "compute_bounds",
    ),
    "api.verification": ("verify",),
    "audit.numeric": ("output_range", "safe_radius"),
    "audit.runner": ("run_audit",),
    "errors": ("InputError",),
    "checking": ("check_folder",),
    "jobs.comparing": ("compare",),
    "jobs.runner": ("run_job",),
    "network.model": ("load_model",),
    "result": ("Counterexample", "Result", "Verdict"),
    "settings": ("Settings",),
    "spec.builders": ("box_property", "robustness"),
    "spec.loading": ("load_property",),
    "spec.property": ("Property",),
    "spec.parsers.vnnlib": ("parse_vnnlib",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"verifier.{module}"), name)
    raise AttributeError(f"module 'verifier' has no attribute '{name}'")
