import pytest
import torch

from workbench.automata import Simulation, construct, load
from workbench.automata.diagnosis.extraction import extract
from workbench.devices import resolve_device

pytestmark = pytest.mark.gpu
GPU = resolve_device()


@pytest.mark.parametrize("tied", [False, True])
def test_extraction_reads_a_module_whether_or_not_it_can_leave_the_gpu(tied):
    class Parity(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(2))
            # `.cpu()` does not move a plain attribute.
            self.offset = torch.zeros(2, device=GPU) if tied else 0

        def forward(self, tokens):
            return torch.nn.functional.one_hot(tokens.cumsum(1) % 2, 2) * self.scale + self.offset

    assert extract(Parity().to(GPU), Simulation(automaton="parity", length=6), effort=0.1).equivalent


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("S5", "scan"),
        ("dyck", "scan"),
        ("S4", "krohn-rhodes"),
        ("S3xflipflop", "krohn-rhodes"),
        ("grid9", "gridworld"),
    ],
)
@torch.no_grad()
def test_constructions_are_exact_on_gpu(name, method):
    automaton = load(name)
    tokens = torch.randint(automaton.n_symbols, (32, 256), generator=torch.Generator().manual_seed(0))
    logits = construct(automaton, method, 256, device="auto")(tokens)
    assert logits.device.type == GPU.type
    assert (logits.argmax(-1).cpu().numpy() == automaton.run(tokens)).all()
