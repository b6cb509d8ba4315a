"""A comparison's statistics, against analytic values, and its page in a real browser."""

from xml.etree import ElementTree

import pytest
from support.browser import MARKUP, needs_browser, open_in_browser

from verifier.report.comparison import write_comparison
from verifier.report.statistics import ComparisonStatistics, VariantRun


def build_statistics(**columns):
    """Each variant's (verdict, seconds, nodes, root gap) for each instance. The limit is 15 s."""
    runs = [
        VariantRun(name, f"i{k}", 0, 0, verdict, seconds, 15, None, nodes, gap)
        for name, cells in columns.items()
        for k, (verdict, seconds, nodes, gap) in enumerate(cells)
    ]
    return ComparisonStatistics(list(columns), runs)


def test_scores_match_analytic_values():
    a, b, best = build_statistics(
        a=[("unsat", 3, 300, 0.5), ("timed-out", 15.2, 9999, 1.5), ("sat", 0, 0, 7)],
        b=[("unsat", 1, 0, 1), ("unsat", 3, 50, 2), ("sat", 16, 0, None)],
    ).compute_scores()
    assert (a.solved, b.solved, best.solved) == (2, 2, 3)  # an answer after the limit is none
    assert (a.fastest, b.fastest) == (1, 2)
    assert (a.mean_seconds, best.mean_seconds) == pytest.approx(
        (64 ** (1 / 3) - 1, 8 ** (1 / 3) - 1)
    )
    assert (a.par2, b.par2) == pytest.approx((33 / 3, 34 / 3))
    assert (a.nodes, b.nodes) == pytest.approx((300, 0))
    assert (a.root_gap, b.root_gap) == (1.0, 1.5)


@pytest.mark.parametrize(("expected", "solved"), [(None, [0, 0, 0]), ("sat", [1, 0, 1])])
def test_disputed_verdict_counts_only_if_it_is_expected(expected, solved):
    runs = [VariantRun(verdict, "i", 0, 0, verdict, 1, 9, expected) for verdict in ("sat", "unsat")]
    statistics = ComparisonStatistics(["sat", "unsat"], runs)
    assert [contradiction.instance for contradiction in statistics.contradictions] == ["i"]
    assert [score.solved for score in statistics.compute_scores()] == solved


def test_seeds_that_disagree_and_a_verdict_against_expectation_are_contradictions():
    runs = [VariantRun("a", "i", k, k, verdict, 1, 9) for k, verdict in enumerate(["sat", "unsat"])]
    runs += [
        VariantRun("a", "j", 0, 0, "sat", 1, 9, "unsat"),
        VariantRun("a", "k", 0, 0, "unknown", 1, 9, "sat"),
    ]
    assert [
        contradiction.instance for contradiction in ComparisonStatistics(["a"], runs).contradictions
    ] == ["i", "j"]


@needs_browser
def test_page_is_self_contained_and_escapes_markup(tmp_path):
    cells = [("unsat", 1, 5, 0.1), ("sat", 2, 0, None)]
    statistics = build_statistics(**{MARKUP: cells, "b": [cells[0]] * 2})
    write_comparison(tmp_path, MARKUP, statistics, {"Command": MARKUP})
    assert "<script>" in "".join(ElementTree.parse(tmp_path / "cactus.svg").getroot().itertext())
    (tmp_path / "elsewhere").mkdir()
    page = (tmp_path / "report.html").rename(tmp_path / "elsewhere/report.html")
    with open_in_browser(page) as browser:
        assert browser.title == MARKUP
        assert browser.find_element("css selector", "#summary tbody th").text == MARKUP
        assert browser.find_element("css selector", "h2").text.startswith("Contradictory")
        images = browser.find_elements("css selector", "img")
        assert [image.get_property("naturalWidth") > 0 for image in images] == [True] * 3
        assert browser.get_log("browser") == []
