"""A model on the accelerator is decompiled, and its program runs on the CPU."""

import pytest

import workbench as wb

pytestmark = pytest.mark.gpu


def test_the_program_gives_the_models_answers_on_its_device():
    run = wb.load("parity-scratchpad")
    program, batch = wb.decompile(run.model, run.task, effort=0.03), run.task.sample(16)
    scored = batch.targets >= 0
    assert program.predict(batch.tokens)[scored].equal(run.model(batch.tokens).argmax(-1)[scored])
    assert program.verify(run.model, run.task, effort=0.02).inputs >= 1000
