"""Other ways to write a mask, a position or a batch: each gives the plain way's result, or is refused."""

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import probes

LENGTHS = torch.tensor([6, 2, 4, 5, 3, 6, 2, 5, 4, 3])
MASK = torch.arange(6) < LENGTHS[:, None]
STREAM, PATTERN = "transformer.h.0", "transformer.h.1.attn:pattern"


class Tagger(nn.Module):
    """Its head is named as in torch's language-model tutorial."""

    def __init__(self):
        super().__init__()
        self.embed, self.decoder = nn.Embedding(7, 8), nn.Sequential(nn.Linear(8, 9), nn.Linear(9, 7))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, src, src_key_padding_mask=None):
        return self.decoder(self.encoder(self.embed(src), src_key_padding_mask=src_key_padding_mask))


class Convolution(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7)
        self.mix, self.squash = nn.Conv1d(width, width, 3, padding=1), nn.Tanh()

    def states(self, tokens):
        return self.squash(self.mix(self.embed(tokens).mT))

    def forward(self, tokens):
        return self.head(self.states(tokens).mT)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpt2(subjects):
    return subjects("gpt2-eager").model


@pytest.fixture
def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=7, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def captured(model, inputs, site, **options):
    return probes.capture(model, inputs, site, store=False, **options)[site]


def test_an_additive_mask_is_refused_and_a_float_one_is_read(gpt2, tokens):
    acts, additive = captured(gpt2, tokens, STREAM, mask=MASK), ~MASK * -1e4
    assert_close(captured(gpt2, tokens, STREAM, mask=MASK.float()), acts)
    for attempt in (
        lambda: captured(gpt2, {"input_ids": tokens, "attention_mask": additive}, STREAM),
        lambda: probes.linear_probe(acts, tokens, mask=additive),
        lambda: probes.fit_eraser(acts, tokens, mask=additive),
        lambda: probes.fit_tensor_product(acts[:, 0], tokens, tokens, mask=additive),
    ):
        with pytest.raises(ValueError, match="additive"):
            attempt()


def test_a_key_padding_mask_among_the_keywords_keeps_padding_out_of_the_score(tokens, others):
    model, inputs = Tagger().eval(), {"src": tokens, "src_key_padding_mask": ~MASK}
    expected = nn.functional.cross_entropy(model(**inputs)[MASK], others[MASK]).item()
    assert probes.ablate(model, inputs, "encoder", others, metric="loss")["intact"] == pytest.approx(expected)


def test_a_keyword_that_all_sequences_share_reaches_every_batch(gpt2, tokens):
    inputs = {"input_ids": tokens, "position_ids": torch.arange(2, 8)[None]}
    assert_close(captured(gpt2, inputs, "lm_head", batch_size=3), gpt2(**inputs).logits)


def test_a_head_named_decoder_has_the_inputs_positions(tokens):
    model = Tagger().eval()
    alone = torch.stack([model(row[None, :n])[0, -1] for row, n in zip(tokens, LENGTHS, strict=True)])
    assert_close(captured(model, tokens, "decoder.1", mask=MASK, positions=-1), alone)


@pytest.mark.parametrize("width", [6, 9])
def test_a_convolutions_positions_are_not_its_channels(width, tokens, others):
    model = Convolution(width)
    rows = [model.states(row[None, :n])[0, :, -1] for row, n in zip(tokens, LENGTHS, strict=True)]
    assert_close(captured(model, tokens, "squash", mask=MASK, positions=-1), torch.stack(rows))
    expected = torch.cat([model(tokens)[:, :-1], model(others)[:, -1:]], 1)
    assert_close(probes.patch(model, tokens, others, "squash", positions=-1), expected)


def test_an_encoder_decoders_labels_give_its_decoders_padding(t5, tokens, others):
    labels = others.where(MASK.roll(1, 0), -100)
    inputs = {"input_ids": tokens, "attention_mask": MASK.long(), "labels": labels}
    output, effect = t5(**inputs), probes.ablate(t5, inputs, "decoder.block.0", labels, metric="loss")
    assert effect["intact"] == pytest.approx(output.loss.item(), rel=1e-5)
    last = captured(t5, inputs, "decoder.final_layer_norm", positions=-1)
    assert_close(t5.lm_head(last * 8**-0.5), output.logits[range(10), LENGTHS.roll(1) - 1])


def test_decoders_of_different_padding_are_not_lined_up(t5, tokens, others):
    base = {"input_ids": tokens, "decoder_input_ids": others, "decoder_attention_mask": MASK}
    source = base | {"input_ids": others, "decoder_attention_mask": MASK.roll(1, 0)}
    for instrument in (probes.patch, probes.patch_sweep):
        with pytest.raises(ValueError, match="same length and padding"):
            instrument(t5, base, source, "decoder.block.0")
    patched = probes.patch(t5, base, source, "encoder.final_layer_norm")
    assert_close(patched[MASK], t5(**base | {"input_ids": others}).logits[MASK])


@pytest.mark.parametrize("metric", [None, "loss"])
def test_a_sweep_leaves_out_pairs_whose_output_is_padding(gpt2, tokens, others, metric):
    base, source, long = tokens * MASK, others * MASK, LENGTHS > 4
    options = {"by": "layer", "output": 4, "metric": metric, "targets": metric and others[:, 0]}
    found = probes.patch_sweep(gpt2, base, source, STREAM, mask=MASK, **options)
    options["targets"] = metric and others[long, 0]
    assert found.pairs.tolist() == long.nonzero()[:, 0].tolist()
    assert_close(found.base, probes.patch_sweep(gpt2, base[long], source[long], STREAM, **options).base)


def test_indices_that_could_mean_something_else_are_refused(gpt2, tokens):
    ends, last_head, few = torch.tensor([1, 2, 4]), torch.tensor([False, True]), tokens[:3]
    for cause, attempt in {
        "positions is ambiguous": lambda: probes.ablate_roles(gpt2, few, PATTERN, positions=ends),
        "queries is ambiguous": lambda: probes.value_decomposition(gpt2, few, PATTERN, queries=ends),
        "output is ambiguous": lambda: probes.ablate(gpt2, few, STREAM, output=ends),
        "mark by booleans": lambda: probes.ablate(gpt2, tokens, STREAM, positions=MASK.long()),
        "heads must be": lambda: probes.ablate(gpt2, tokens, PATTERN, heads=last_head),
        "classes must be": lambda: probes.ov_table(gpt2, tokens, PATTERN, classes=torch.arange(7) > 4),
    }.items():
        with pytest.raises(ValueError, match=cause):
            attempt()


def test_one_column_of_a_padded_capture_is_probed_only_if_it_has_no_padding(gpt2, tokens):
    acts, labels = captured(gpt2, tokens, STREAM, mask=MASK), torch.arange(10) % 2
    for instrument in (probes.linear_probe, probes.fit_eraser):
        with pytest.raises(ValueError, match="as padding is"):
            instrument(acts[:, -1], labels)
    assert probes.linear_probe(acts[:, 0], labels).n_train == 8


def test_a_decomposition_plots_the_last_real_token(gpt2, tokens):
    drawn = probes.value_decomposition(gpt2, tokens, PATTERN, mask=MASK).plot(sequence=1).data[-1].y
    logits = gpt2(tokens[1:2, :2]).logits[0, -1].detach()
    assert_close(torch.tensor(drawn), logits - logits.mean())


def test_probabilities_are_not_taken_for_logits_in_a_loss():
    torch.manual_seed(0)
    model, tokens = nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 5), nn.Softmax(-1)), MASK.long()
    assert probes.ablate(model, tokens, "0", targets=tokens).table["score"].notna().all()
    with pytest.raises(ValueError, match="gives probabilities"):
        probes.ablate(model, tokens, "0", targets=tokens, metric="loss")


def test_a_hook_that_adds_noise_does_not_pass_for_another_layout():
    model = Tagger().eval()
    with probes.edit(model, "embed", lambda x: x + 5 * torch.randn_like(x)):
        found = probes.capture(model, MASK.long(), "encoder.self_attn:pattern", store=False)
    assert found["encoder.self_attn:pattern"].shape == (10, 2, 6, 6)
