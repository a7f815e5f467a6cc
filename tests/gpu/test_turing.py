import pytest
import torch

from workbench import turing
from workbench.devices import VARIABLE, resolve_device
from workbench.turing.direct import Direct
from workbench.turing.experiments import probe_steps
from workbench.turing.running import model_for

pytestmark = pytest.mark.gpu
GPU = resolve_device()


@pytest.mark.parametrize(("name", "universal"), [("bb4", False), ("bb2", True)])
def test_the_gpu_gives_the_queue_machine_s_tokens(name, universal):
    machine = turing.load(name)
    expected = turing.trace(machine, universal=universal, stage="queue")
    assert torch.equal(turing.trace(machine, universal=universal, device=GPU).tokens, expected.tokens)


def test_a_machine_runs_on_the_cpu_unless_a_device_is_named(monkeypatch):
    queue = Direct(turing.load("bb2")).queue
    monkeypatch.delenv(VARIABLE, raising=False)
    assert model_for(queue, None, "auto").W_E.is_cpu
    monkeypatch.setenv(VARIABLE, str(GPU))
    assert model_for(queue, None, "auto").W_E.device.type == GPU.type


def test_bytes_and_probes_work_on_gpu():
    machine = turing.load("bb4")
    model = turing.stored_in(turing.construct(machine, device="auto"), torch.int8)
    assert model.W_E.device.type == GPU.type
    assert turing.run(machine, model=model).marks == 13
    found = probe_steps(runs=128, device="auto")
    assert found["blocks.0.hook_resid_mid", "scanned symbol"].accuracy == 1
