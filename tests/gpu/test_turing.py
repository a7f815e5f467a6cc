import pytest
import torch

from workbench import turing
from workbench.turing.experiments import probe_steps

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("name", "universal"), [("bb4", False), ("bb2", True)])
def test_cuda_gives_the_queue_machine_s_tokens(name, universal):
    machine = turing.load(name)
    expected = turing.trace(machine, universal=universal, stage="queue")
    assert torch.equal(turing.trace(machine, universal=universal, device="cuda").tokens, expected.tokens)


def test_bytes_and_probes_work_on_cuda():
    machine = turing.load("bb4")
    model = turing.stored_in(turing.construct(machine, device="cuda"), torch.int8)
    assert model.W_E.is_cuda
    assert turing.run(machine, model=model).marks == 13
    found = probe_steps(runs=128, device="cuda")
    assert found["blocks.0.hook_resid_mid", "scanned symbol"].accuracy == 1
