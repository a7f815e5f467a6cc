import pytest
import torch
from torch import nn
from torch.testing import assert_close

import probes
from workbench.models.gru import GRUConfig, GRUEncoderDecoderConfig

SITE = "blocks.0.hook_resid_post"


def capture(*arguments, **options):
    return probes.capture(*arguments, store=False, **options)


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head, self.unused = (
            nn.Embedding(7, 5),
            nn.GRU(5, 4),
            nn.Linear(4, 3),
            nn.ReLU(),
        )

    def forward(self, tokens):
        return self.head(self.gru(self.embed(tokens).transpose(0, 1))[0]).transpose(0, 1)


def test_matches_the_models_own_record(subject, tokens):
    sites = [subject.stream.format(0), subject.pattern.format(1)]
    found = capture(subject.model, tokens, sites, batch_size=4)
    if hasattr(subject.model, "run_with_cache"):
        cache = subject.model.run_with_cache(tokens)[1]
        expected = [cache[site] for site in sites]
    else:
        implementation = subject.model.config._attn_implementation
        subject.model.set_attn_implementation("eager")
        output = subject.model(tokens, output_hidden_states=True, output_attentions=True)
        subject.model.set_attn_implementation(implementation)
        expected = [output.hidden_states[1], output.attentions[1]]
    assert_close(list(found.values()), expected)


def test_a_pattern_names_one_site_per_layer(subject, tokens):
    assert list(capture(subject.model, tokens, subject.stream.format("*"))) == [
        subject.stream.format(layer) for layer in range(2)
    ]


def test_padding_is_hidden_from_the_model_and_zeroed(transformer, tokens):
    model, lengths = transformer(causal=False), torch.arange(10) % 4 + 3
    mask = torch.arange(6) < lengths[:, None]
    found = capture(model, tokens, SITE, mask=mask, batch_size=3)[SITE]
    last = capture(model, tokens, SITE, mask=mask, positions=-1, batch_size=3)
    for row, length in enumerate(lengths):
        alone = model(tokens[row : row + 1, :length], stop_at_layer=1)[0]
        assert_close(found[row, :length], alone)
        assert_close(last[SITE][row], alone[-1])
        assert last.tokens[row] == tokens[row, length - 1]
    assert not found[~mask].any()


def test_a_tokenizers_output_is_an_input(subject, tokens, others):
    mask = (torch.arange(6) > 1).expand(10, -1)
    site = subject.stream.format(1)
    first, second = (
        capture(subject.model, {"input_ids": x, "attention_mask": mask.long()}, site)[site]
        for x in (tokens, tokens.where(mask, others))
    )
    assert_close(first, second)
    assert first[mask].all()


@pytest.mark.parametrize("positions", [2, -1, slice(1, None, 2), [4, 0]], ids=str)
def test_keeps_only_the_wanted_positions(transformer, tokens, positions):
    model, pattern = transformer(), "blocks.1.attn.hook_pattern"
    whole, part = (capture(model, tokens, [SITE, pattern], positions=p) for p in (None, positions))
    assert_close(part[SITE], whole[SITE][:, positions])
    assert_close(part[pattern], whole[pattern][:, :, positions])
    assert part[SITE].untyped_storage().nbytes() == part[SITE].nbytes


def test_each_sequence_can_have_its_own_positions(transformer, tokens):
    model, index = transformer(), tokens[:, :2] % 6
    found = capture(model, tokens, SITE, positions=index, batch_size=4)[SITE]
    assert_close(found, model(tokens, stop_at_layer=1)[torch.arange(10)[:, None], index])


def test_a_flat_tensor_is_one_index_a_sequence_unless_it_is_in_order(transformer, tokens):
    model, index = transformer(), tokens[:, 0] % 6
    for positions in (index, index.numpy(), index.tolist()):
        found = capture(model, tokens, SITE, positions=positions)[SITE]
        assert_close(found, model(tokens, stop_at_layer=1)[torch.arange(10), index])
    for call in (capture, probes.ablate):
        for ordered in ([0, 2, 5], [-1, -2, -3]):
            with pytest.raises(ValueError, match=r"ambiguous.*positions\[:, None\]"):
                call(model, tokens[:3], SITE, positions=torch.tensor(ordered))
    assert_close(
        capture(model, tokens[:2], SITE, positions=[0, 3])[SITE],
        model(tokens[:2], stop_at_layer=1)[:, [0, 3]],
    )


@pytest.mark.parametrize("n_sequences", [1, 6, 10])
def test_time_major_modules_come_out_batch_first(tokens, n_sequences):
    model, tokens = TimeMajor(), tokens[:n_sequences]
    found = capture(model, tokens, ["embed", "gru", "head", "head:input"])
    assert_close(found["embed"], model.embed(tokens))
    assert_close(found["head"], model(tokens))
    assert_close(model.head(found["gru"]), model(tokens))
    assert_close(found["head:input"], found["gru"])


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_attention_shows_its_pattern_and_takes_edits(batch_first):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=batch_first)

        def forward(self, x):
            x = x if batch_first else x.transpose(0, 1)
            return self.attention(x, x, x, average_attn_weights=False)

    model, x = Attend().eval(), torch.randn(3, 5, 8)
    output, weights = model(x)
    found = capture(model, x, ["attention:pattern", "attention"])
    assert_close(found["attention:pattern"], weights)
    assert_close(found["attention"], output if batch_first else output.transpose(0, 1))
    with probes.edit(model, "attention:z", torch.zeros_like):
        assert not model(x)[0].any()


def test_torchs_own_encoder_gets_the_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, mask = torch.randn(3, 5, 8), (torch.arange(5) < 3).expand(3, -1)
    assert_close(capture(model, x, "layers.1", mask=mask)["layers.1"][:, :3], model(x[:, :3]))
    table = probes.role_attention(model, x, roles=torch.arange(5), mask=mask).table
    assert table.groupby(["site", "head"]).attention.sum().tolist() == pytest.approx([1] * 4)


def test_the_steps_of_a_recurrence_become_positions(tokens):
    model = GRUConfig(d_vocab=7, d_model=5, device="cpu").build(0)
    states = capture(model, tokens, "layers.0.hook_state", batch_size=4)["layers.0.hook_state"]
    assert_close(model.unembed(states), model(tokens))


def test_a_site_without_positions_is_one_vector_per_sequence(tokens):
    model = GRUEncoderDecoderConfig(d_vocab=7, d_model=5, device="cpu").build(0)
    assert_close(capture(model, tokens, "hook_encoding")["hook_encoding"], model.states(tokens)[:, -1])
    with pytest.raises(ValueError, match="no positions"):
        capture(model, tokens, "hook_encoding", positions=0)


def test_a_later_in_place_layer_does_not_change_the_record():
    model, x = nn.Sequential(nn.Linear(3, 8), nn.ReLU(inplace=True), nn.Linear(8, 2)), torch.randn(5, 3)
    assert_close(capture(model, x, ["0", "2"])["0"], model[0](x))


def test_stops_after_the_last_site(transformer, tokens):
    for model, site, later in [(transformer(), SITE, "blocks.1"), (TimeMajor(), "gru", "head")]:
        calls = []
        model.get_submodule(later).register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        capture(model, tokens, site)
        assert not calls


def test_runs_in_eval_mode_and_restores_each_modules_mode():
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.BatchNorm1d(8).eval())
    found = capture(model, torch.randn(5, 3), ["0", "1"])
    assert_close(found["1"], found["0"])
    assert not found["0"].requires_grad
    assert [module.training for module in model] == [True, True, False]


@pytest.mark.parametrize("fails", [False, True])
def test_leaves_exactly_the_users_hooks(subject, tokens, fails):
    def users(activation):
        if fails:
            raise KeyboardInterrupt
        return activation * 0

    def hooks():
        return [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in subject.model.modules()]

    z, untouched = subject.z.format(0), subject.logits(tokens)
    with probes.edit(subject.model, z, users):
        before = hooks()
        if fails:
            with pytest.raises(KeyboardInterrupt):
                capture(subject.model, tokens, [z, subject.pattern.format(0)])
        else:
            assert not capture(subject.model, tokens, z)[z].any()
        assert hooks() == before
    assert not torch.overrides._get_current_function_mode_stack()
    assert_close(subject.logits(tokens), untouched, atol=0, rtol=0)


def test_storage_settings_do_not_touch_the_model(transformer, tokens):
    model = transformer()
    found = capture(model, tokens, SITE, device="meta", dtype=torch.float16)[SITE]
    assert (found.device.type, found.dtype) == ("meta", torch.float16)
    assert (model.W_E.device.type, model.W_E.dtype) == ("cpu", torch.float32)


def test_inputs_go_to_the_models_device(transformer, tokens):
    found = probes.capture(transformer().to("meta"), tokens, SITE, mask=tokens > 0, positions=[1, -1])[SITE]
    assert (found.device.type, found.shape) == ("meta", (10, 2, 16))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sites": "haed"}, "did you mean 'head'"),
        ({"sites": "unused"}, "'unused' never fired"),
        ({"sites": ["gru", "unused"]}, "'unused' never fired"),
        ({"sites": []}, "no sites"),
        ({"inputs": torch.zeros(0, 6, dtype=torch.long)}, "empty"),
        ({"inputs": []}, "empty"),
        ({"inputs": torch.arange(6)}, "batch axis"),
        ({"inputs": ["some text"]}, "must be a tensor"),
        ({"inputs": [[1, 2], [3]]}, "rectangular"),
        ({"mask": torch.ones(10, 5)}, "mask has shape"),
        ({"positions": 6}, "position 6 is outside"),
        ({"positions": slice(9, None)}, "selects none"),
        ({"positions": -3, "mask": torch.ones(10, 6).tril(1)}, "sequence 0 is too short"),
        ({"positions": [0.5]}, "positions must be"),
        ({"batch_size": 0}, "batch_size"),
    ],
    ids=str,
)
def test_bad_input_names_its_cause(tokens, change, cause):
    with pytest.raises(ValueError, match=cause):
        capture(TimeMajor(), **{"inputs": tokens, "sites": "gru"} | change)


def test_nan_activations_name_their_site(tokens):
    model = TimeMajor().requires_grad_(False)
    model.head.bias[1] = torch.nan
    with pytest.raises(ValueError, match="'head' hold NaN"):
        capture(model, tokens, ["gru", "head"])


def test_an_edit_does_not_reach_a_tensor_that_shares_its_storage(tokens):
    model, x = nn.Sequential(nn.Identity(), nn.Linear(3, 2)), torch.ones(4, 3)
    with probes.edit(model, "0", lambda activation: activation.zero_()):
        assert_close(model(x), model[1].bias.expand(4, -1))
    assert x.all()


def test_an_edit_that_does_nothing_or_changes_the_shape_is_an_error(tokens):
    model = TimeMajor()
    with pytest.raises(ValueError, match="never fired"), probes.edit(model, "unused", torch.zeros_like):
        model(tokens)
    with pytest.raises(ValueError, match="shape"), probes.edit(model, "embed", lambda x: x[:1]):
        model(tokens)


@pytest.mark.parametrize(
    ("kind", "site", "instead"),
    [
        ("bridge", "blocks.0.hook_resid_mid", "blocks.0.hook_attn_out"),
        ("bridge", "blocks.0.attn.hook_attn_scores", "blocks.0.attn:scores"),
        ("gpt2-eager", "transformer.h.0.attn[1]", "transformer.h.0.attn:pattern"),
    ],
)
def test_an_unfaithful_site_is_refused_with_one_that_works(subjects, tokens, kind, site, instead):
    subject = subjects(kind)
    with pytest.raises(ValueError, match=f"edit '{instead}' instead"):
        probes.ablate(subject.model, tokens, site)
    with pytest.raises(ValueError, match="unfaithful"), probes.edit(subject.model, site, torch.zeros_like):
        pass
    effect = probes.ablate(subject.model, tokens, instead, method="zero", metric="loss")
    assert abs(effect["edited"] - effect["intact"]) > 1e-3


def test_every_site_that_is_not_refused_passes_its_edit_on(subject, tokens):
    untouched, generator = subject.logits(tokens), torch.Generator().manual_seed(0)
    layer = subject.stream.format(0).partition("0")[0] + "0"
    for site in capture(
        subject.model,
        tokens,
        [f"{layer}.*hook_*"]
        if "hook" in subject.z
        else [subject.z.format(0)[:-1] + tap for tap in ("scores", "pattern", "v", "z")],
    ):
        try:
            with probes.edit(subject.model, site, lambda x: x * torch.rand(x.shape, generator=generator)):
                assert not torch.allclose(subject.logits(tokens), untouched), site
        except ValueError as error:
            assert "unfaithful" in str(error)
