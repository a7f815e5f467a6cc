"""Bad tokens are refused before a kernel meets them, and rounding does not depend on hooks."""

import pytest
import torch
from torch import nn

import probes
import workbench as wb
from workbench.devices import resolve_device
from workbench.errors import InputError
from workbench.models.config import TransformerConfig
from workbench.models.generate import generate
from workbench.models.gru import GRUConfig

pytestmark = pytest.mark.gpu
GPU = resolve_device()
CONFIGS = [
    TransformerConfig(d_vocab=3, n_layers=1, d_model=8, n_heads=1, n_ctx=8),
    GRUConfig(d_vocab=3, d_model=8),
]


class Indexing(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.eye(3)), nn.Linear(3, 3)

    def forward(self, tokens):
        return self.head(self.table[tokens])


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places, self.head = nn.Embedding(3, 4), nn.Embedding(6, 4), nn.Linear(4, 3)

    def forward(self, tokens):
        return self.head(self.embed(tokens) + self.places(torch.arange(tokens.shape[1]).to(tokens.device)))


class Constant(wb.Task):
    token: int = 5
    vocab, n_classes = tuple("abcdef"), 3

    def draw(self, n, generator):
        tokens = torch.full((n, self.length), self.token, device=generator.device)
        return wb.Batch(tokens, torch.zeros_like(tokens))


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.kind)
@pytest.mark.parametrize("device", ["cpu", "auto"])
@pytest.mark.parametrize("token", [3, -1])
def test_a_direct_call_refuses_a_token_outside_the_vocabulary(config, device, token):
    model = config.build(seed=0)
    with pytest.raises(InputError, match="outside the model's vocabulary, 0 to 2"):
        model(torch.tensor([[0, token]], device=resolve_device(device)))
    assert model(torch.tensor([[0, 2]])).isfinite().all()


@pytest.mark.parametrize(
    "make",
    [Indexing, Positional, lambda: wb.adapt(Positional(), tokens=[2, 1, 0]), CONFIGS[0].build],
    ids=["indexing", "embedding", "adapted", "ours"],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda model: wb.accuracy(model, Constant(length=4), n=8),
        lambda model: wb.diagnose(model, Constant(length=4)),
        lambda model: generate(model, [[0, 5]], 2),
        lambda model: probes.capture(model, torch.tensor([[0, 5]]), "*", store=False),
    ],
    ids=["accuracy", "diagnose", "generate", "capture"],
)
def test_every_way_in_refuses_a_token_outside_the_vocabulary(make, use):
    model = make().to(GPU)
    with pytest.raises(ValueError, match=r"vocabulary|`tokens` lists"):
        use(model)
    assert model(torch.tensor([[0, 2]], device=GPU)).isfinite().all()


def test_a_batch_comes_back_from_the_gpu_as_it_went():
    numbers = torch.arange(6).view(2, 3)
    latents = {
        "odd": numbers[:, 1] % 2 == 1,
        "half": numbers.double() / 2,
        "turned": numbers.T,
        "one": numbers[0, 1],
    }
    batch = wb.Batch(numbers, numbers[:, :1].expand(2, 3), latents, numbers > 0)
    torch.testing.assert_close(vars(batch.to(GPU).to("cpu")), vars(batch), check_dtype=GPU.type != "mps")


def test_an_input_past_a_modules_context_is_refused():
    with pytest.raises(ValueError, match="at most 6"):
        wb.accuracy(Positional().to(GPU), Constant(length=9, token=1), n=8)


def test_a_hook_that_changes_nothing_leaves_a_grus_logits():
    run = wb.load("parity-gru", device="auto")
    tokens = run.task.sample(64).tokens
    hooked = run.model.run_with_hooks(tokens, fwd_hooks=[("layers.0.hook_state", lambda x, hook: x)])
    torch.testing.assert_close(run.model(tokens), hooked, atol=2e-4, rtol=0)
