"""Writes an audit's report as one self-contained page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verifier.audit.figures import draw_map, draw_tube, format_percentage, list_cropped_states
from verifier.audit.findings import format_quantity
from verifier.audit.results import AuditResult
from verifier.audit.signals import SystemDescription
from verifier.report.page import write_page


def write_report(
    path: Path, result: AuditResult, system: SystemDescription, metadata: Mapping[str, Any]
) -> None:
    functions = draw_map, draw_tube, list_cropped_states, format_percentage, format_quantity
    helpers = {function.__name__: function for function in functions}
    write_page(path, "audit.html", result=result, system=system, **metadata, **helpers)
