import pytest
import torch

import workbench as wb
from workbench import counting
from workbench.counting import Counting, construct
from workbench.counting.encoder_output import encode
from workbench.counting.instruments.regions import move_region_code
from workbench.counting.task import regions_of_ones
from workbench.models.affine import concat
from workbench.models.builder import Builder
from workbench.subject import Subject


@pytest.mark.parametrize("planted", ["BoS", "[", "]", "0"])
def test_finds_the_planted_bias_token(task, planted):
    found = counting.bias_tokens(construct(task, planted), task)
    assert found.dominant == planted
    assert found.by_region == {region: {planted: pytest.approx(1)} for region in (1, 2, 3, 4)}


def test_finds_each_regions_own_mixture(task):
    planted = [{"BoS": 1}, {"]": 0.7, "BoS": 0.3}, {"[": 0.5, "]": 0.5}, {"[": 1}]
    found = counting.bias_tokens(construct(task, planted), task)
    assert list(found.by_region.values()) == [pytest.approx(shares) for shares in planted]
    assert (found.table.leverage - found.table.share).abs().max() < 0.15
    assert "region 2 leans on `]` (70%) and BoS (30%)" in found.in_words()


def test_a_count_that_the_encoder_writes_into_a_bracket_is_no_bias():
    """The encoder weighs the ones since the start against BoS, and the decoder compares `[` with `]`."""
    task = Counting(length=6, regions=1)
    encoder, decoder = Builder(5, 7), Builder(1, 1)
    token = encoder.store("token", encoder.token())
    seen = encoder.store("BoS share", encoder.attend(0, 1000, token[1] + token[4], token[4]))
    prompt = decoder.store("prompt", decoder.token())
    at_close = decoder.store("at ]", decoder.attend(0, 1000 * prompt, token[3], seen))
    at_open = decoder.store("at [", decoder.attend(0, 1000 * prompt, token[2], seen))
    some_ones = concat(1e-6, at_open - at_close, [-1] * 3)
    model = encoder.build_with_decoder(decoder, some_ones, positions="none", dtype="float64")
    found = counting.bias_tokens(model, task)
    assert found.dominant is None
    assert found.indirect.keys() == {1}
    assert "does not need the counted ones" in found.summary()
    assert found.in_words().startswith("region 1 bypasses the counted ones, and reads the count from `")


def test_counts_follow_a_planted_region_code(task):
    code = counting.region_code(construct(task), task, 256)
    assert (code.probe.accuracy, code.followed) == (1, 1)
    assert code.control < 0.02
    assert max(code.probe.controls[name] for name in ("position_only", "untrained")) < 0.9


def test_the_move_and_its_control_are_of_equal_size_and_made_on_unfitted_sequences(task):
    model, batch, seen = construct(task), task.vary(density=1).sample(64, device="cpu"), []
    subject = Subject.of(model, task)
    memory = encode(subject, batch)
    model.decoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu()))
    move_region_code(subject, memory, regions_of_ones(batch.tokens), seed=0)
    before, moved, random = seen
    assert torch.equal(before, memory[32:])
    sizes = [(edited - before).norm(dim=(1, 2)) for edited in (moved, random)]
    torch.testing.assert_close(*sizes)


def test_an_untrained_model_passes_the_probe_but_no_causal_test(task, untrained):
    code = counting.region_code(untrained, task, 256)
    assert code.probe.accuracy > code.probe.controls["position_only"]
    assert code.followed < 0.02
    bias = counting.bias_tokens(untrained, task)
    assert (bias.dominant, bias.indirect) == (None, {})
    attention = counting.attention_profile(untrained, task, 64)
    assert attention.focus < 2 * attention.uniform_focus


def test_attention_by_role_is_the_planted_pattern(task):
    attention = counting.attention_profile(construct(task), task, 64)
    on_open = attention.encoder[attention.encoder.role == "["]
    assert on_open.attention.tolist() == pytest.approx([1, 2 / 3, 3 / 5, 4 / 7])
    assert (attention.focus, attention.delimiter_imbalance) == pytest.approx((1, 1))
    assert attention.delimiter_preference > 1e6


def test_attention_on_a_typed_sequence(task):
    seen = counting.sequence_attention(construct(task), task, "[101] 1 [1]")
    assert seen.answers == seen.counts == (2, 1)
    first = seen.table[seen.table["query"].str.endswith("region 1")]
    assert first.attention.tolist() == pytest.approx([1 / 3, 0, 1 / 3, 0, 1 / 3, 0, 0, 0, 0, 0])
    encoder = seen.table[seen.table["query"] == "encoder, from the 1 at position 8"]
    assert encoder.attention.tolist() == pytest.approx([0, 1 / 3, 0, 0, 0, 1 / 3, 0, 1 / 3, 0, 0])
    assert seen.plot().data


def test_two_shapes_are_the_whole_of_a_construction(task):
    shapes = counting.two_shapes(construct(task), task, 256)
    assert shapes.error < 1e-12
    assert shapes.fit.rho.tolist() == pytest.approx([1] * 4)
    assert (shapes.fit.peak_at_count == 1).all()
    assert (shapes.outputs.model - shapes.outputs.formula).abs().max() < 1e-9
    assert shapes.widening > 2
    held_out = task.sample(256, device="cpu").targets[128:]
    for region, rows in shapes.widths.groupby("region"):
        assert rows.n.tolist() == (held_out[:, region - 1].bincount() >= 5).nonzero()[:, 0].tolist()


def test_two_shapes_measure_the_weight_of_a_one(task):
    """A bias that is planted for four brackets weighs 3/4 with three, so a 1 weighs 4/3 of it."""
    shapes = counting.two_shapes(construct(task, "]"), task.vary(regions=3), 256)
    assert shapes.fit.rho.tolist() == pytest.approx([4 / 3] * 3)
    assert (shapes.fit.agreement == 1).all()


def test_two_shapes_cannot_describe_a_bias_that_varies(task):
    assert counting.two_shapes(construct(task, "0"), task, 256).fit.agreement.max() < 0.95


def test_the_sum_over_roles_leaves_out_only_an_mlp(task, untrained, linear):
    assert counting.role_values(linear.model, linear.task, 16).error < 1e-5
    assert counting.role_values(untrained, task, 16).error > 0.1


def test_the_shipped_cross_attention_model_counts_by_region_code(linear):
    assert linear.model.cfg.decoder_d_mlp == 0
    assert wb.accuracy(linear.model, linear.task, seed=7) >= 0.98
    assert all(counting.bias_tokens(linear.model, linear.task).by_region.values())


def test_instruments_refuse_what_they_cannot_read(task, untrained):
    plain = construct(task.replace(answers_at="brackets"))
    broken = construct(task)
    broken.decoder.W_E.data[0, 0] = torch.nan
    single = Counting(length=10, regions=1)
    for call, cause in [
        (lambda: counting.region_code(plain, task), "needs an EncoderDecoder"),
        (lambda: counting.role_values(plain, task), "needs an EncoderDecoder"),
        (lambda: counting.two_shapes(plain, task), "needs an EncoderDecoder"),
        (lambda: counting.bias_tokens(untrained, Counting(length=40, bos=False)), "5 token types"),
        (lambda: counting.bias_tokens(untrained, Counting(length=40, regions=3)), "do not line up"),
        (lambda: counting.bias_tokens(untrained, task.vary(length=5000)), "up to 4096"),
        (lambda: counting.bias_tokens(broken, task), "NaN"),
        (lambda: counting.two_shapes(untrained, task), "no MLP"),
        (lambda: counting.region_code(construct(single), single), "two or more regions"),
        (lambda: counting.sequence_attention(untrained, task, "0 1"), "no region"),
    ]:
        with pytest.raises(wb.InputError, match=cause):
            call()
