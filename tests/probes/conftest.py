"""One tiny model of every kind that `probes` serves, and one whose mechanism is planted."""

import importlib.util
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from workbench.models.config import TransformerConfig

SIZE = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 8, "d_vocab": 7, "n_ctx": 12}


@dataclass
class Subject:
    """A transformer, with its own names for some sites; `{}` is the layer."""

    model: nn.Module
    stream: str = "blocks.{}.hook_resid_post"
    pattern: str = "blocks.{}.attn.hook_pattern"
    z: str = "blocks.{}.attn.hook_z"

    def logits(self, tokens):
        with torch.no_grad():
            output = self.model(tokens)
        return getattr(output, "logits", output)


def _randomised(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(0.3 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def _subject(kind):
    import transformer_lens
    import transformers
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    upstream = SIZE | {"act_fn": "gelu", "d_mlp": 24, "device": "cpu"}
    if kind == "ours":
        return Subject(TransformerConfig(**SIZE, device="cpu").build())
    if kind == "classic":
        if not importlib.util.find_spec("transformer_lens.HookedTransformer"):
            pytest.skip("needs TransformerLens 3.9")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return Subject(transformer_lens.HookedTransformer(upstream))
    if kind == "bridge":
        config = TransformerBridgeConfig(**upstream)
        return Subject(TransformerBridge.boot_native(config))
    common = {
        "vocab_size": 7,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "num_hidden_layers": 2,
        "hidden_size": 16,
    }
    if kind == "llama":
        config = transformers.LlamaConfig(
            **common, num_attention_heads=4, num_key_value_heads=2, intermediate_size=24
        )
        attention = "model.layers.{}.self_attn"
        return Subject(
            transformers.LlamaForCausalLM(config), "model.layers.{}", f"{attention}:pattern", f"{attention}:z"
        )
    config = transformers.GPT2Config(**common, n_head=2, attn_implementation=kind.removeprefix("gpt2-"))
    attention = "transformer.h.{}.attn"
    return Subject(
        transformers.GPT2LMHeadModel(config), "transformer.h.{}", f"{attention}:pattern", f"{attention}:z"
    )


@pytest.fixture(scope="session")
def subjects():
    made = {}

    def get(kind):
        if kind not in made:
            made[kind] = _subject(kind)
            _randomised(made[kind].model)
        return made[kind]

    return get


@pytest.fixture(params=["ours", "classic", "bridge", "gpt2-sdpa", "gpt2-eager", "llama"])
def subject(request, subjects):
    return subjects(request.param)


@pytest.fixture
def transformer():
    return lambda **settings: _randomised(TransformerConfig(**SIZE | {"device": "cpu"} | settings).build())


@pytest.fixture
def tokens():
    return torch.randint(7, (10, 6), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def others():
    return torch.randint(7, (10, 6), generator=torch.Generator().manual_seed(2))


@pytest.fixture
def copier():
    """One layer that outputs the first token, of four. Head 0 attends to position 0 and copies its token
    from dimensions 0-3 to 4-7; head 1 attends evenly and writes nothing. Dimension 8 marks position 0."""
    size = {"n_layers": 1, "d_model": 48, "n_heads": 2, "d_head": 4, "d_vocab": 4, "n_ctx": 16}
    model = TransformerConfig(**size, d_mlp=0, norm=False, device="cpu").build().requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    attention, identity = model.blocks[0].attn, torch.eye(4)
    model.W_E[:, :4], model.pos_embed.W_pos[0, 8], model.W_U[4:8] = identity, 1, 5 * identity
    attention.b_Q[0, 0], attention.W_K[0, 8, 0] = 8, 8
    attention.W_V[0, :4], attention.W_O[0, :, 4:8] = identity, identity
    return model


@pytest.fixture
def copy_task():
    """Two sets of inputs for `copier`, whose first tokens always differ."""
    base, source = torch.randint(4, (2, 200, 16), generator=torch.Generator().manual_seed(0))
    source[:, 0] = (base[:, 0] + 1 + source[:, 0] % 3) % 4
    return base, source
