import pytest
import torch

import workbench as wb
from workbench import counting

pytestmark = pytest.mark.gpu


def test_the_instruments_and_the_diagnosis_agree_with_the_cpu():
    measured = {}
    for device in ("cpu", "auto"):
        run = wb.load("counting-64-linear", device=device)
        model, task = run.model, run.task
        diagnosis = wb.diagnose(model, task)
        measured[device] = [
            counting.region_code(model, task, 128).followed,
            counting.attention_profile(model, task, 128).focus,
            counting.two_shapes(model, task, 256).fit.agreement.mean(),
            *counting.sequence_attention(model, task).answers,
            *diagnosis.bias.table.share,
            *diagnosis.verify(model).forecast,
        ]
    assert measured["auto"] == pytest.approx(measured["cpu"], abs=0.04)


def test_a_decoder_only_model_is_diagnosed_on_its_device():
    task = counting.Counting(length=20)
    model = counting.construct(task.replace(answers_at="brackets"), "]", device="auto")
    diagnosis = wb.diagnose(model, task, effort=0.25)
    assert (diagnosis.followed, diagnosis.bias.dominant) == (1, "]")
    assert counting.attention_profile(model, task, 32).focus == pytest.approx(1)
    assert counting.sequence_attention(model, task, "[11]0[1]").answers == (2, 1)


def test_predict_gives_a_constructions_answers_on_its_device():
    task = counting.Counting(length=40)
    model = counting.construct(task, "]", device="auto")
    tokens = task.vary(regions=3).sample(64, device="auto").tokens
    assert torch.equal(wb.diagnose(model, task).predict(tokens).cpu(), model(tokens).argmax(-1).cpu())
