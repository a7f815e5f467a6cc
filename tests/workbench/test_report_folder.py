"""A report's folder keeps the work that is in it."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from workbench.arguments import exit_status
from workbench.findings import Chapter, Check, Finding, Section, Table
from workbench.pages import Page, render, single_file
from workbench.report import build, bundle, cache
from workbench.report.__main__ import main
from workbench.studies import STUDIES, Study

VERSION_1 = Path(__file__).parent / "report_formats" / "1"
"""Written by the first release, less its scripts, style and standalone page."""
DAMAGES = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2].rstrip(),
    "zeroed": lambda content: bytes(len(content)),
    "half zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "null": lambda content: b"null",
    "edited": lambda content: content.replace(b"95.0%", b"59.0%"),
}


def chapter_of(study, title=None, table="cells"):
    items = (
        Finding(f"{title or study} holds.", (Check("Accuracy", 0.95, "≥", 0.9),)),
        Table(table, pd.DataFrame({"state": ["é", "<b>"], "value": [1, 2]}), "Two cells."),
    )
    return Chapter(study, title or study, f"`a < b` in {study}.", (Section("Evidence", items),))


@pytest.fixture(autouse=True)
def computed(monkeypatch, tmp_path):
    """Every study and run has a small planted chapter. Lists the studies computed."""
    names = []
    monkeypatch.setattr(
        Study, "part", lambda study, *_: lambda: names.append(study.name) or chapter_of(study.name)
    )
    monkeypatch.setattr(build, "load", lambda name, *_, **__: name)
    monkeypatch.setattr(build, "_run_chapter", lambda name: chapter_of("counting", name))
    monkeypatch.setattr(cache, "current_key", lambda: "key")
    monkeypatch.setattr(single_file, "get_plotlyjs", lambda: "// plotly")
    monkeypatch.setenv("PROBES_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return names


def report(*arguments):
    return exit_status(main, list(arguments))


def files(folder="report"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".report.lock"}


def assert_covers(names, claims):
    held = files()
    assert set(json.loads(held["bundle.json"])["files"]) == set(held) - {"bundle.json"}
    assert [row["claim"] for row in json.loads(held["results.json"])] == [
        f"{claim} holds." for claim in claims
    ]
    for page in ("index", *names):
        navigation = held[f"{page}.html"].decode().partition("</nav>")[0]
        assert re.findall(r'<a href="(\w+)\.html"', navigation) == ["index", *names]
    assert held["index.html"].count(b" holds.</a>") == len(claims)


@pytest.mark.parametrize("order", [1, -1])
def test_reports_one_after_another_equal_one_report_on_all(order):
    for arguments in [["counting"], ["--run", "mine"], ["rasp"]][::order]:
        assert report(*arguments) == 0
    assert_covers(["run", "counting", "rasp"], ["mine", "counting", "rasp"])
    report("--run", "mine", "counting", "rasp", "--out", "once")
    assert files() == files("once")


def test_a_new_page_takes_the_place_of_the_old_one_and_of_its_tables(monkeypatch):
    report("--run", "mine", "rasp")
    monkeypatch.setattr(build, "_run_chapter", lambda name: chapter_of("counting", name, "other"))
    report("--run", "yours")
    assert_covers(["run", "rasp"], ["yours", "rasp"])
    assert {name for name in files() if name.endswith(".csv")} == {"run-other.csv", "rasp-cells.csv"}


def test_a_chapter_that_fails_leaves_its_earlier_page(monkeypatch):
    report("counting")
    before = files()
    monkeypatch.setattr(Study, "part", lambda *_: lambda: 1 / 0)
    assert report("counting", "--fresh") == 1
    assert files() == before


def test_a_write_that_fails_at_any_file_leaves_the_report_as_it_was(monkeypatch, capsys):
    report("counting"), report("counting", "rasp", "--out", "whole")
    before, write = files(), bundle.write_file
    for name in files("whole"):

        def fail(path, text, name=name):
            if path.name == name:
                raise OSError(28, "No space left on device")
            write(path, text)

        monkeypatch.setattr(bundle, "write_file", fail)
        assert report("rasp") == 2
        assert "No space left" in capsys.readouterr().err and files() == before


def test_writers_at_once_all_get_their_pages_in():
    together = threading.Barrier(len(STUDIES))

    def write(name):
        page = render(chapter_of(name), name)
        together.wait()
        bundle.add_pages([page], Path("report"))

    with ThreadPoolExecutor(len(STUDIES)) as pool:
        list(pool.map(write, STUDIES))
    assert_covers(list(STUDIES), STUDIES)


def test_a_folder_that_cannot_be_written_is_refused_before_computing(computed, capsys):
    Path("file").touch()
    assert report("counting", "--out", "file/report") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot write a report in file" in line and computed == []


@pytest.mark.parametrize("damage", DAMAGES)
def test_any_one_damaged_file_is_rebuilt(damage, computed):
    report("--run", "mine", "counting", "rasp")
    before = files()
    for name, content in before.items():
        Path("report", name).write_bytes(DAMAGES[damage](content))
        assert report("rasp") == 0
        assert files() == before, name
    assert computed == ["counting", "rasp"]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cached_page_is_computed_again(damage, computed):
    report("counting")
    (cached,) = Path("cache").rglob("*.json")
    cached.write_bytes(DAMAGES[damage](cached.read_bytes()))
    assert report("counting", "--out", "again") == report("counting") == 0
    assert files("again") == files() and computed == ["counting"] * 2


def test_a_version_1_report_keeps_its_pages():
    shutil.copytree(VERSION_1, "report")
    old = files()
    assert report("turing") == 0
    assert_covers(["run", "counting", "rasp", "turing"], ["A run & <its> page", "Counting", "turing"])
    new = files()
    for name in ("run.html", "counting.html", "rasp.html", "run-cells.csv", "counting-cells.csv"):
        assert re.sub(rb'  <a href="turing.html">.*\n', b"", new[name]) == old[name]
    assert b"<p><code>a &lt; b</code> in A run &amp; &lt;its&gt; page.</p>" in new["index.html"]
    assert b"data:text/csv" in new["run-standalone.html"]
    added = {"tested": True, "premises": []}
    assert json.loads(new["results.json"])[:2] == [row | added for row in json.loads(old["results.json"])]


@pytest.mark.parametrize("damage", ["emptied", "truncated", "zeroed"])
@pytest.mark.parametrize("name", sorted(path.name for path in VERSION_1.iterdir()))
def test_a_damaged_file_of_version_1_is_rebuilt_or_named_with_a_remedy_that_works(name, damage, capsys):
    shutil.copytree(VERSION_1, "report")
    Path("report", name).write_bytes(DAMAGES[damage](files()[name]))
    before = files()
    if name in ("bundle.json", "index.html"):
        assert report("turing") == 0
    else:
        assert report("turing") == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert f"{name} is damaged" in line and files() == before
        assert report("turing", *line.split("`")[1].split()) == 0
    pages = json.loads(files()["bundle.json"])["pages"]
    assert [page["name"] for page in pages] == ["run", "counting", "rasp", "turing"]


@pytest.mark.parametrize(
    ("manifest", "said"),
    [('{"name": "a web site"}', "choose a new or empty folder"), ('{"format_version": 3}', "upgrade")],
)
def test_somebody_else_s_manifest_is_refused(manifest, said, capsys):
    Path("report").mkdir()
    Path("report/bundle.json").write_text(manifest)
    Path("report/index.html").write_text("mine")
    before = files()
    assert report("counting") == 2
    assert said in capsys.readouterr().err and files() == before
    assert len(list(Path("report").iterdir())) == 2


@pytest.mark.parametrize("page", [Page("../page", "Title"), Page("page", "Title", tables={"../a.csv": ""})])
def test_a_stored_page_cannot_name_a_file_outside_the_report(page):
    with pytest.raises(ValueError, match="damaged"):
        Page.from_json(page.to_json())
