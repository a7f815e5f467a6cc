import pytest
import torch

from workbench.automata import construct, load

pytestmark = pytest.mark.gpu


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
def test_constructions_are_exact_on_cuda(name, method):
    automaton = load(name)
    tokens = torch.randint(automaton.n_symbols, (32, 256), generator=torch.Generator().manual_seed(0))
    logits = construct(automaton, method, 256, device="cuda")(tokens)
    assert logits.is_cuda
    assert (logits.argmax(-1).cpu().numpy() == automaton.run(tokens)).all()
