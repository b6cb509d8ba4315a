"""Writes the report of a comparison: an HTML page, SVG plots and CSV tables."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from verifier.report.statistics import (
    NODE_SHIFT,
    TIME_SHIFT,
    ComparisonStatistics,
    Score,
    VariantRun,
)
from verifier.report.tables import write_table

# For each file, a regular expression that its contents match in every version.
SIGNATURES = {
    "report.html": rb'<table id="summary">\s*<thead><tr>\s*<th class="text">Variant</th>',
    "summary.csv": rb"\A\xef\xbb\xbfvariant,runs,solved,[a-z0-9_,]*,root_gap(,arithmetic)?\r?\n",
    "runs.csv": rb"\A\xef\xbb\xbfvariant,instance,[a-z_,]*,reason(,arithmetic,vacuous)?"
    rb"(,unchecked_extensions)?\r?\n",
    "contradictions.csv": rb"\A\xef\xbb\xbfinstance,expected,sat,unsat\r?\n",
} | dict.fromkeys(
    # Matplotlib's metadata, without a date or a creator.
    ("cactus.svg", "profile.svg", "scatter.svg"),
    rb"StillImage\"/>\s*<dc:format>image/svg\+xml</dc:format>\s*</cc:Work>",
)
_MAX_PAGE_ROWS = 2000  # runs.csv has every row


def write_comparison(
    directory: Path, title: str, statistics: ComparisonStatistics, setup: Mapping[str, str]
) -> None:
    """Write the files in `SIGNATURES` to `directory`. `setup` fills the page's last section."""
    # Imported late, so that workers are forked without Jinja and Matplotlib.
    from verifier.report import page, plots

    scores = statistics.compute_scores()
    _write_records(directory / "summary.csv", Score, scores)
    _write_records(directory / "runs.csv", VariantRun, statistics.runs)
    write_table(
        directory / "contradictions.csv",
        ["instance", "expected", "sat", "unsat"],
        (
            [
                contradiction.instance,
                contradiction.expected,
                "; ".join(contradiction.sat),
                "; ".join(contradiction.unsat),
            ]
            for contradiction in statistics.contradictions
        ),
    )
    *series, best_series = [
        (name, statistics.list_solved_seconds(runs)) for name, runs in statistics.list_columns()
    ]
    images = {
        "cactus": plots.draw_cactus_plot([*series, best_series] if len(series) > 1 else series)
    }
    if len(series) > 1:
        images |= {
            "profile": plots.draw_performance_profile(series),
            "scatter": plots.draw_scatter_plots(series),
        }
    for name, svg in images.items():
        (directory / f"{name}.svg").write_text(svg, encoding="utf-8")
    page.write_page(
        directory / "report.html",
        "comparison.html",
        title=title,
        statistics=statistics,
        scores=scores,
        images=images,
        setup=setup,
        errors=[run for run in statistics.runs if run.verdict == "error"],
        instance_count=len({run.instance for run in statistics.runs}),
        repeats=1 + max(run.repeat for run in statistics.runs),
        limits=sorted({run.limit for run in statistics.runs}),
        shifts={"time": TIME_SHIFT, "nodes": NODE_SHIFT},
        max_rows=_MAX_PAGE_ROWS,
    )


def _write_records(path: Path, record_type: Any, records: Sequence[Any]) -> None:
    write_table(path, [field.name for field in fields(record_type)], map(astuple, records))
