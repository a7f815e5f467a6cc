"""The circuit in a diagnosis, and its recorded calibration."""

import json

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.findings import Finding
from workbench.rasp.wiring import wiring_section


@pytest.fixture(scope="module")
def compiled():
    return wb.rasp.compile(wb.rasp.library.reverse, "abcd", 6, device="cpu")


def test_a_task_of_many_lengths_gives_the_circuit_and_opens_the_page_with_it(compiled):
    diagnosis = wb.diagnose(compiled.model, compiled.task, effort=0.1)
    circuit = diagnosis.results["circuit"]
    assert sorted(circuit.kept["sender"] + ">" + circuit.kept["receiver"]) == [
        "L1H0>L1MLP",
        "L1MLP>logits",
        "embed>L1H0",
    ]
    assert circuit.nodes.set_index("node").loc["L1H0", "role"] == "mirror"
    assert circuit.summary() in diagnosis.chapter().summary
    assert len(json.loads(json.dumps(circuit.to_json(), allow_nan=False))["edges"]) == 3


def test_an_untrained_model_has_none(compiled):
    circuit = wb.diagnose(compiled.model.cfg.build(0), compiled.task, effort=0.1).results["circuit"]
    assert circuit.kept.empty and "no circuit" in circuit.summary()


def test_it_is_left_out_with_the_reason(compiled):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    post_norm = nn.Sequential(nn.Embedding(2, 8), layer, nn.Linear(8, 2))
    with pytest.raises(KeyError, match="additive residual stream"):
        wb.diagnose(post_norm, wb.automata.Simulation("parity", 8), effort=0.1).results["circuit"]
    with pytest.raises(KeyError, match="raise effort"):
        wb.diagnose(compiled.model, compiled.task, effort=1e-3).results["circuit"]


def test_the_recorded_calibration_clears_its_bars():
    assert [item.verdict for item in wiring_section().items if isinstance(item, Finding)] == ["reproduced"]
