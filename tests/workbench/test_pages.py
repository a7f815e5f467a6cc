import re
from urllib.parse import unquote

import pandas as pd
import pytest

from workbench.findings import Chapter, Check, Finding, Section, Table, all_of
from workbench.pages import render, standalone

PASS, FAIL = Check("high", 0.9, "≥", 0.9), Check("low", 0.5, "<", 0.5)
MISSING = Check("missing", float("nan"), "≤", 1)


def chapter_of(*items):
    return Chapter("my study", "Title", "Summary.", (Section("Section", items),))


@pytest.mark.parametrize(
    ("checks", "premises", "verdict"),
    [
        ((PASS, PASS), (), "reproduced"),
        ((PASS, FAIL), (), "partly"),
        ((FAIL,), (), "not reproduced"),
        ((MISSING,), (), "not reproduced"),
        ((all_of("good", [True, True]),), (), "reproduced"),
        ((all_of("good", [True, False]),), (), "not reproduced"),
        ((all_of("good", []),), (), "not reproduced"),
        ((PASS,), (PASS,), "reproduced"),
        ((PASS, FAIL), (PASS,), "partly"),
        ((FAIL,), (PASS,), "not reproduced"),
        ((PASS,), (PASS, FAIL), "not reproduced"),
        ((PASS, FAIL), (MISSING,), "not reproduced"),
    ],
)
def test_a_verdict_follows_from_the_checks_and_premises_earn_no_credit(checks, premises, verdict):
    assert Finding("claim", checks, premises=premises).verdict == verdict


@pytest.mark.parametrize("models", [3, 30])
def test_the_page_shows_premises_and_says_why_a_claim_could_not_be_tested(models):
    finding = Finding("claim", (PASS,), premises=(Check("Models", models, "≥", 10, "d"),))
    page = render(chapter_of(finding), "page")
    assert f"<td>Models</td><td>{models}</td><td>≥ 10</td>" in page.body
    assert ("could not be tested. Models: 3, where the test needs ≥ 10." in page.body) == (models == 3)
    (result,) = page.results
    assert result["tested"] == (models == 30) and result["measured"] == "high: 90.0%"
    assert result["premises"] == [
        {"quantity": "Models", "value": models, "rule": "≥ 10", "passed": models == 30}
    ]


def test_a_standalone_page_holds_its_scripts_style_and_numbers():
    html = standalone(chapter_of(Table("cells", pd.DataFrame({"state": ["é"], "value": [2]}), "Caption.")))
    body = html[html.index("<main>") : html.index("</main>")]
    (link,) = re.findall(r'<a href="([^#"][^"]*)" download="my-study-cells.csv"', body)
    assert unquote(link).splitlines() == ["data:text/csv;charset=utf-8,state,value", "é,2"]
    assert "Plotly.newPlot(plot" in html and ".finding {" in html and '<script src="plotly' not in html
