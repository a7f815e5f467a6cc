"""Figures as files."""

import re
import shutil
import sys

import pandas as pd
import pytest
from PIL import Image

import probes


@pytest.fixture
def effect(copier, copy_task):
    return probes.ablate_roles(copier, copy_task[0], names=["=1+1", "b", "c", "d"])


def test_a_page_opens_offline_and_has_its_numbers_beside_it(effect, tmp_path):
    effect.export(tmp_path / "new/figure.HTML")
    assert not re.search("<script[^>]* src=", (tmp_path / "new/figure.HTML").read_text("utf-8"))
    table = pd.read_csv(tmp_path / "new/figure.csv")
    assert table.score.tolist() == pytest.approx(effect.table.score.tolist(), rel=1e-5)
    assert table.condition[1] == "'=1+1"


def test_a_result_without_a_table_exports_what_it_draws(copier, copy_task, tmp_path):
    found = probes.attention_pattern(copier, copy_task[0][0, :3], "blocks.0.attn.hook_pattern")
    found.export(tmp_path / "pattern.html", heads=[1])
    assert pd.read_csv(tmp_path / "pattern.csv").z.tolist() == pytest.approx(
        found.pattern[1].flatten().tolist(), 1e-5
    )


def test_mistakes_get_one_line_and_lose_nothing(effect, tmp_path, monkeypatch):
    (tmp_path / "data.csv").write_text("input,output\n")
    (tmp_path / "data.png").write_text("input,output\n")
    monkeypatch.setitem(sys.modules, "kaleido", None)
    for name, cause in {
        "data.html": "would replace",
        "a.jpg": "end its name",
        "a.pdf": "pip install",
    }.items():
        with pytest.raises(ValueError, match=cause):
            effect.export(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["input,output\n"] * 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_figure_is_one_column_wide(effect, tmp_path):
    for suffix in ("pdf", "svg", "png"):
        effect.export(tmp_path / f"figure.{suffix}")
    points = re.search(rb"MediaBox \[0 0 ([\d.]+)", (tmp_path / "figure.pdf").read_bytes())[1]
    assert float(points) / 72 == pytest.approx(3.4, abs=0.02)
    with Image.open(tmp_path / "figure.png") as image:
        assert image.width / 300 == pytest.approx(3.4, abs=0.02)
    assert "=1+1" in (tmp_path / "figure.svg").read_text("utf-8")
