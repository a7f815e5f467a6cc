import pytest
import torch

from workbench.automata import construct, load
from workbench.devices import resolve_device

pytestmark = pytest.mark.gpu
GPU = resolve_device()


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
