"""Editing and describing single neurons, and the logit lens."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import probes
from probes.causal import neurons
from workbench.models.config import TransformerConfig

POST, Z = "blocks.0.mlp.hook_post", "blocks.0.attn.hook_z"


def by_hand(model, tokens, change, site=POST):
    def hook(x, hook):
        change(x)
        return x

    return model.run_with_hooks(tokens, fwd_hooks=[(site, hook)]).detach()


def logits_under(instrument, *arguments, **options):
    seen = []

    def keep(logits, targets):
        seen.append(logits)
        return logits.flatten(1).sum(1)

    instrument(*arguments, metric=keep, **options)
    return seen[1]


def test_editing_neurons_equals_a_hand_written_hook(transformer, tokens, others):
    model, chosen = transformer(), [5, 2]
    ours, theirs = (model.run_with_cache(x)[1][POST] for x in (tokens, others))

    def written(values, at=slice(None)):
        return by_hand(model, tokens, lambda x: x[:, at].__setitem__((..., chosen), values))

    edit = (model, tokens, POST)
    assert_close(logits_under(probes.ablate, *edit, method="zero", neurons=chosen), written(0))
    assert_close(
        logits_under(probes.ablate, *edit, neurons=chosen, positions=3), written(ours.mean(0)[3, chosen], 3)
    )
    assert_close(probes.patch(model, tokens, others, POST, neurons=chosen), written(theirs[..., chosen]))
    whole = torch.arange(64.0)
    for shift, added in (2.0, 2.0), (torch.tensor([1.0, -3.0]),) * 2, (whole, whole[chosen]):
        assert_close(
            logits_under(probes.steer, *edit, shift, neurons=chosen), written(ours[..., chosen] + added)
        )
    one_head = logits_under(probes.steer, model, tokens, Z, 1.0, heads=1)
    assert_close(one_head, by_hand(model, tokens, lambda z: z[:, :, 1].add_(1), Z))


def test_a_neuron_that_is_not_there_is_refused(transformer, tokens):
    model = transformer()
    for cause, site, chosen in [
        ("has no neuron 64: .* -64 to 63", POST, [1, 64]),
        ("whole numbers", POST, [0.5]),
        ("whole numbers", POST, []),
        ("has no neurons", "blocks.0.attn.hook_pattern", 0),
    ]:
        with pytest.raises(ValueError, match=cause):
            probes.ablate(model, tokens, site, neurons=chosen)


@pytest.fixture
def planted():
    """Unit 3 fires on token 2 and decides the answer. Unit 7 is ten times the position, and is never read."""
    size = {
        "n_layers": 1,
        "d_model": 16,
        "n_heads": 1,
        "d_mlp": 12,
        "d_vocab": 4,
        "d_vocab_out": 2,
        "n_ctx": 8,
    }
    model = TransformerConfig(**size, norm=False, act_fn="relu", device="cpu").build().requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    mlp = model.blocks[0].mlp
    model.W_E[:, :4], model.W_pos[:, 4] = torch.eye(4), torch.arange(8.0)
    mlp.W_in[2, 3], mlp.W_in[4, 7], mlp.W_out[3, 5], model.W_U[5, 1], model.b_U[0] = 1, 10, 1, 8, 4
    tokens = torch.randint(4, (300, 8), generator=torch.Generator().manual_seed(0))
    latents = {"is two": tokens == 2, "twos so far": (tokens == 2).cumsum(1)}
    return model, SimpleNamespace(tokens=tokens, mask=None, latents=latents)


def test_planted_units_are_found_and_ranked_by_effect_not_by_size(planted):
    model, batch = planted
    found = probes.describe_neurons(model, batch, POST, names="abcd")
    assert found.table.neuron[0] == 3 and (found.table.effect[1:] == 0).all()
    named = found.table.dropna(subset="variable").set_index("neuron")
    assert named.variable.to_dict() == {3: "is two", 7: "position"} and (named.explained > 0.999).all()
    assert found.tuning.query("neuron == 7")["mean"].tolist() == [10 * n for n in range(8)]
    top = found.top_inputs(3)
    assert all(text.split()[at] == "c" for text, at in zip(top.text, top.position, strict=True))
    mean = (batch.tokens == 2).float().mean()
    ablated = by_hand(model, batch.tokens, lambda x: x[..., 3].fill_(mean)).log_softmax(-1)
    divergence = (model(batch.tokens).softmax(-1) * (model(batch.tokens).log_softmax(-1) - ablated)).sum(-1)
    assert found.table.effect[0] == pytest.approx(float(divergence.mean()), rel=1e-4)
    assert found.table.changed[0] == pytest.approx(float(mean))


@pytest.mark.parametrize("seed", range(4))
def test_no_unit_is_explained_by_a_shuffled_variable(planted, transformer, seed):
    model, batch = planted
    order = torch.randperm(300, generator=torch.Generator().manual_seed(seed))
    # Shuffled between sequences, the last still rises with the position.
    labels = {name: x[order] for name, x in batch.latents.items()} | {"first": batch.tokens[order, 0]}
    labels["not twos so far"] = (batch.tokens != 2).cumsum(1)[order]
    for one in (model, transformer()):
        assert probes.describe_neurons(one, batch, POST, labels, seed=seed).table.variable.isna().all()


def test_a_variable_that_is_defined_at_few_tokens_does_not_outrank_one_that_explains_all(planted):
    model, batch = planted
    rare = (batch.tokens == 2).long().where(torch.arange(8) == 5, -100)
    for labels, best, coverage in (
        ({"rare": rare, "token": batch.tokens}, "token", 1),
        ({"rare": rare}, "rare", 1 / 8),
    ):
        top = probes.describe_neurons(model, batch, POST, labels).table.iloc[0]
        assert (top.variable, top.coverage) == (best, coverage)


def test_variables_and_names_line_up_behind_a_models_own_first_token(planted):
    class WithStart(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = planted[0]

        def forward(self, tokens):
            return self.inner(torch.nn.functional.pad(tokens, (1, 0)))[:, 1:]

    tokens = planted[1].tokens[:, 1:]
    batch, site = SimpleNamespace(tokens=tokens, mask=None, latents={"is two": tokens == 2}), f"inner.{POST}"
    assert probes.describe_neurons(WithStart(), batch, site, batch.latents).table.variable[0] == "is two"
    effect = probes.ablate(WithStart(), batch, site, positions="is two", neurons=3, method="zero")
    assert not effect.predictions["edited"].any() and effect.predictions["intact"].any()


def test_a_wide_layer_ablates_the_units_that_a_gradient_ranks_highest(planted, monkeypatch):
    monkeypatch.setattr(neurons, "_WORK", 0)
    monkeypatch.setattr(neurons, "_FEWEST_ABLATED", 1)
    with torch.inference_mode():
        effects = probes.describe_neurons(*planted, POST).table.set_index("neuron").effect
    assert effects[3] > 0.1 and effects.index[effects.isna()].tolist() == [7]
    assert all(weight.grad is None for weight in planted[0].parameters())


def test_the_lens_is_the_models_own_head_on_each_stream(subject, tokens):
    model, found = subject.model, probes.logit_lens(subject.model, tokens)
    assert found.table.stream.tolist() == ["embedding", "after L0", "after L1"]
    stream = probes.capture(model, tokens, subject.stream.format(0), store=False)[subject.stream.format(0)]
    if hasattr(model, "lm_head"):
        head, norm = (
            model.lm_head,
            model.base_model.ln_f if hasattr(model.base_model, "ln_f") else model.model.norm,
        )
    else:
        head, norm = model.unembed, model.ln_final
    assert_close(found.logits[1], head(norm(stream)).detach())
    assert_close(found.logits[2], subject.logits(tokens))


def test_the_lens_finds_the_layer_that_writes_a_planted_answer(copier, copy_task):
    tokens = copy_task[0]
    table = probes.logit_lens(copier, tokens, tokens[:, :1].expand_as(tokens)).table
    assert table.accuracy[0] < 0.35 and table.accuracy[1] == 1


def test_the_lens_refuses_a_recurrent_model(tokens):
    from workbench.models.gru import GRUConfig

    with pytest.raises(ValueError, match="needs a residual stream"):
        probes.logit_lens(GRUConfig(d_vocab=7, d_model=8, device="cpu").build(), tokens)
