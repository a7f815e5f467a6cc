import json
import re
import shutil
from itertools import product
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import plotly.graph_objects as go
import pytest

import workbench as wb
from probes import theme
from workbench.arguments import exit_status
from workbench.commands import diagnose
from workbench.findings import Chapter, Check, Figure, Finding, Listing, Section, Table
from workbench.report import build, cache
from workbench.report.__main__ import main
from workbench.shipped import DATA
from workbench.studies import STUDIES, Study

HOSTILE = "</script><script>window.owned=1</script>"
PASS, FAIL = Check("high", 0.9, "≥", 0.9), Check("low", 0.5, "<", 0.5)


def planted_chapter():
    data = pd.DataFrame({"state": ["=1+1", HOSTILE], "value": [-1.5, 2]})
    plot = go.Figure(go.Bar(x=data["state"].map(theme.text), y=data["value"]))
    items = (
        f"`{HOSTILE}` {HOSTILE}",
        Listing(HOSTILE),
        Finding(HOSTILE, (PASS, FAIL)),
        Figure("bars", theme.style(plot, theme.text(HOSTILE)), data, HOSTILE, recorded_by="make it"),
        Table("cells", data, HOSTILE),
    )
    return Chapter("counting", HOSTILE, HOSTILE, (Section(HOSTILE, items),))


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """Counting has a small planted chapter and every other study fails. Lists the chapters computed."""
    names = []

    def part(study, module, name):
        names.append(study.name)
        return planted_chapter if study.name == "counting" else lambda: 1 / 0

    monkeypatch.setattr(Study, "part", part)
    monkeypatch.setenv("PROBES_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return names


def report(*arguments):
    return exit_status(main, [*map(str, arguments)])


def test_users_text_stays_text(computed, tmp_path):
    assert report("counting") == 0
    for page in (tmp_path / "report").glob("*.html"):
        assert "<script>window" not in page.read_text(encoding="utf-8")
    table = pd.read_csv(tmp_path / "report/counting-bars.csv")
    assert table.to_dict("list") == {"state": ["'=1+1", HOSTILE], "value": [-1.5, 2]}


def test_one_failing_chapter_does_not_lose_the_others(computed, tmp_path):
    assert report("rasp", "Counting") == 1
    (result,) = json.loads((tmp_path / "report/results.json").read_bytes())
    assert (result["study"], result["measured"], result["verdict"]) == (
        "counting",
        "high: 90.0%; low: 50.0%",
        "partly",
    )
    assert "ZeroDivisionError" in (tmp_path / "report/index.html").read_text(encoding="utf-8")


def test_a_page_is_cached_until_the_data_changes(computed, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.setattr(cache, "DATA", tmp_path / "data")
    report("counting"), report("counting", "--out", "again")
    assert computed == ["counting"]
    assert (tmp_path / "again/counting.html").read_bytes() == (tmp_path / "report/counting.html").read_bytes()
    (tmp_path / "data/new").write_text("1")
    report("counting"), report("counting", "--fresh")
    assert computed == ["counting"] * 3


def test_a_user_s_files_are_left_alone(computed, tmp_path, capsys):
    report("counting")
    (tmp_path / "report/notes.txt").write_text("mine")
    report("rasp")
    assert (tmp_path / "report/notes.txt").read_text() == "mine"

    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("mine")
    capsys.readouterr()
    assert report("counting", "--out", "site") == 2
    assert (
        capsys.readouterr().err
        == "error: site holds something other than a report; choose a new or empty folder\n"
    )
    assert (tmp_path / "site/index.html").read_text() == "mine"


def test_the_page_on_a_run_says_how_it_was_made_and_also_stands_alone(computed, tmp_path, monkeypatch):
    run = wb.load("parity-gru", task=wb.automata.Simulation)
    monkeypatch.setattr(build, "load", lambda *_: run)
    monkeypatch.setattr(build, "_study_chapter", lambda _: planted_chapter())
    assert report("--run", "parity-gru") == 0
    alone = (tmp_path / "report/run-standalone.html").read_text(encoding="utf-8")
    page = alone[alone.index("<main>") : alone.index("</main>")]
    assert run.record.command in page and "kind = gru" in page and "automaton = parity" in page
    links = [unquote(link) for link in re.findall(r'<a href="([^#"][^"]*)"', page)]
    tables = {path.read_text(encoding="utf-8") for path in tmp_path.glob("report/*.csv")}
    assert {link.removeprefix("data:text/csv;charset=utf-8,") for link in links} == tables
    assert "<script>window" not in alone and "<script src" not in page


LEGIBILITY = Path(__file__).with_name("legibility.js").read_text("utf-8")
ILLEGIBLE = """<div class="plot" style="width: 900px; height: 100px"><svg width="900" height="100">
<text y="20" font-size="7">small</text><text x="880" y="20">over the edge</text>
<text y="60">one label</text><text x="20" y="62">another</text></svg></div>"""


@pytest.mark.slow
def test_a_browser_draws_every_figure_offline(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    assert report("--run", "counting-64-linear", *STUDIES, "--out", tmp_path) == 0
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 30e6
    assert {result["study"] for result in json.loads((tmp_path / "results.json").read_bytes())} == set(
        STUDIES
    )
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_context(offline=True).new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        (tmp_path / "sent").mkdir()
        sent = (tmp_path / "run-standalone.html").rename(tmp_path / "sent/run.html")
        files = [*sorted(tmp_path.glob("*.html")), sent, tmp_path / "sent/diagnosis.html"]
        task = f"{DATA / 'example/palindromes.py'}:Palindromes"
        weights = str(DATA / "example/palindromes.safetensors")
        diagnose.main([weights, "--task", task, "--html", str(files[-1])])
        for width, file in product((1280, 390), files):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(file.as_uri())
            page.wait_for_function(
                "[...document.querySelectorAll('.plot')].every(p => p.querySelector('.trace, .hm image'))"
            )
            assert (page.locator(".plot").count() > 0) == (file.name != "index.html")
            assert page.locator('[data-title^="Share chart"]').count() == 0
            problems += [f"{file.name} at {width}: {fault}" for fault in page.evaluate(LEGIBILITY)]
            for link in page.locator('a[href$=".csv"]').all():
                assert len(pd.read_csv(tmp_path / link.get_attribute("href"))) > 0
        page.goto((tmp_path / "index.html").as_uri())
        every = page.locator(".claims .verdict:visible").all_inner_texts()
        page.uncheck("#show-reproduced")
        shown = page.locator(".claims .verdict:visible").all_inner_texts()
        assert shown == [verdict for verdict in every if verdict != "reproduced"] != every
        page.set_content(ILLEGIBLE)
        found = " ".join(page.evaluate(LEGIBILITY))
        assert all(fault in found for fault in ("7.0 px", "cut off", "lies on", "scrolls sideways"))
    assert problems == []
