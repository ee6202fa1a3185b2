"""A report as a summary, a table, HTML, JSON and a plot."""

import json
import math
from xml.etree import ElementTree

import pytest

from twinpass.parity import Report, Row

MARKUP_NAME = "<script>$x^{$|</script>"  # markup to HTML, to matplotlib and to a Markdown table
ROWS = [
    Row("first", "forward", "ok", 0, 1e-6, accumulated=0, accumulated_budget=2e-6),
    Row("router", "forward", "flip", 2e-7, 1e-6, "a near-tie"),
    Row(MARKUP_NAME, "forward", "fail", 3e-3, 1e-6, "off in row 3", 3e-3, 2e-6, call=1),
    Row("last.weight", "backward", "fail", math.nan, math.nan, "no gradient arrives"),
]
REPORT = Report("align", ROWS, [MARKUP_NAME])


def test_the_summary():
    assert (REPORT.passed, bool(REPORT), REPORT.first_failure) == (False, False, MARKUP_NAME)
    with pytest.raises(AssertionError, match=r"\(call 2\), forward: off in row 3; error 3.0e-03, budget 1.0e-06"):
        REPORT.raise_if_failed()
    clean = Report("align", ROWS[:2])
    assert (clean.passed, clean.first_failure, clean.raise_if_failed()) == (True, None, None)
    assert not Report("align", []).passed


def test_a_short_table_keeps_the_failures():
    lines = REPORT.table(most=2).splitlines()
    assert ["FAIL" in line for line in lines[2:4]] == [True, True]
    assert (lines[-3], lines[-1]) == ("2 more rows are not shown.", REPORT.verdict)
    assert all(line.replace(r"\|", "").count("|") == 7 for line in str(REPORT).splitlines()[:6])


def test_names_stay_text_in_a_notebook():
    page = ElementTree.fromstring(f"<body>{REPORT._repr_html_()}</body>")
    assert page.find(".//script") is None
    assert [row[0].text for row in page.iter("tr")] == [
        "name",
        "first",
        "router",
        f"{MARKUP_NAME} (call 2)",
        "last.weight",
    ]


def test_json_is_strict(tmp_path):
    REPORT.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["format_version"], saved["passed"], saved["first_failure"]) == (1, False, MARKUP_NAME)
    assert [row["error"] for row in saved["rows"]] == [0, 2e-7, 3e-3, None]


def test_plots(tmp_path):
    REPORT.save(tmp_path / "plot.PNG")
    Report("align", ROWS[3:]).save(tmp_path / "plot.svg")
    assert (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    with pytest.raises(ValueError, match=r"\.png or \.svg"):
        REPORT.save(tmp_path / "plot.gif")
