"""Trained models that ship with the package, and the chapter on them."""

import json
import re

import pytest

import workbench as wb
from workbench.decompiler.chapter import RECORDED, chapter
from workbench.pages import render


def test_the_recorded_table_has_every_shipped_transformer():
    rows = {row["model"] for row in json.loads(RECORDED.read_bytes())["rows"]}
    assert rows >= set(wb.zoo().query("model in ['transformer', 'encoder-decoder']")["name"])


@pytest.mark.slow
def test_the_counting_program_shows_the_bias_tokens_that_ablation_confirms():
    run = wb.load("counting-64-brackets", device="cpu")
    program = wb.decompile(run.model, run.task, effort=0.2)
    bias = wb.diagnose(run.model, run.task).bias.table.query("is_bias")["token"].tolist()
    assert program.terms <= 20 and re.findall(r"prompt \d attends to '(.)'", str(program)) == bias
    batch = run.task.sample(1000, seed=7, device="cpu")
    assert (program.predict(batch.tokens) == run.model(batch.tokens).argmax(-1)).all(
        1
    ).double().mean() >= 0.99


@pytest.mark.slow
def test_the_chapter_tells_a_trained_model_from_its_control():
    written = chapter(wb.load)
    assert written.findings[0].verdict == "reproduced"
    assert "previous = select(indices, indices, k == q - 1)" in render(written, "decompiler").body
