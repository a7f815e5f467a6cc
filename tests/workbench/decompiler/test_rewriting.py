"""The unpruned program gives the model's logits, in each of its forms and in the saved file."""

import random
import runpy

import pytest
import torch

import workbench as wb
from workbench.decompiler.algebra import absorbed, expanded
from workbench.decompiler.cases import logits_of
from workbench.decompiler.opening import rewritten
from workbench.decompiler.printing import ProgramText
from workbench.decompiler.saving import save
from workbench.subject import Subject

CODES = ["none", "learned", "sinusoidal", "rotary", "alibi", "window"]


class Padded(wb.Task):
    length: int = 7
    prompts: int = 0
    vocab, n_classes = tuple("abcde"), 4

    def draw(self, n, generator):
        tokens = torch.randint(5, (n, self.length), generator=generator)
        mask = torch.arange(self.length) < torch.randint(1, self.length + 1, (n, 1), generator=generator)
        mask[::2] = mask[::2].flip(1)
        targets = torch.randint(-1, 4, (n, self.prompts or self.length), generator=generator)
        return wb.Batch(tokens, targets.where(targets >= 0, -100), mask=mask)


def random_model(seed):
    draw, code = random.Random(seed), CODES[seed % 6]
    settings = {
        "d_vocab": 5,
        "d_vocab_out": 4,
        "n_ctx": 7,
        "n_layers": draw.choice([1, 2]),
        "n_heads": draw.choice([1, 2]),
        "d_model": draw.choice([8, 11]),
        "d_head": draw.choice([2, 6]),
        "d_mlp": draw.choice([0, 9]),
        "positions": code,
        "causal": code == "window" or draw.random() < 0.5,
        "window": 3 if code == "window" else draw.choice([None, None, 2]),
        "norm": draw.random() < 0.7,
        "act_fn": draw.choice(["relu", "gelu", "gelu_new"]),
        "dtype": draw.choice(["float32", "float64"]),
        "device": "cpu",
    }
    decoder = {"n_prompts": 3, "decoder_layers": draw.choice([1, 2]), "decoder_d_mlp": draw.choice([0, 5])}
    has_decoder = seed % 5 == 4
    cfg = wb.EncoderDecoderConfig(**settings | decoder | {"n_layers": 1}) if has_decoder else None
    model, generator = (
        (cfg or wb.TransformerConfig(**settings)).build(seed),
        torch.Generator().manual_seed(seed),
    )
    for name, weight in model.named_parameters():
        if ".b_" in name:
            weight.data += torch.randn(weight.shape, generator=generator) / 2
    return model, Padded(prompts=3 * has_decoder)


@pytest.mark.parametrize("seed", range(60))
@torch.no_grad()
def test_the_rewrite_gives_the_logits(seed, tmp_path):
    model, task = random_model(seed)
    code, frame = rewritten(Subject.of(model, task))
    batch = task.sample(12, seed=1, device="cpu")
    scored = (batch.targets >= 0) & (batch.mask if not task.prompts else True)
    inputs = frame.inputs(wb.Batch(batch.tokens, batch.targets.where(scored, -100), mask=batch.mask))[0]
    alone = model(batch.tokens[:1, batch.mask[0]])[0]
    for form in (code, absorbed(code), expanded(code), absorbed(expanded(code))):
        ours = logits_of(form, inputs)[inputs.scored]
        torch.testing.assert_close(ours, model(batch.tokens, batch.mask)[scored], atol=1e-4, rtol=0)
        save(ProgramText(form, frame, {}), "\n".join(ProgramText(form, frame, {}).lines()), 7, tmp_path)
        saved = runpy.run_path(str(tmp_path / "program.py"))["logits"](
            batch.tokens[0, batch.mask[0]].tolist()
        )
        torch.testing.assert_close(torch.tensor(saved), alone.double(), atol=1e-4, rtol=0)


def test_terms_are_counted_as_if_multiplied_out():
    sizes = {"d_vocab": 5, "d_vocab_out": 4, "n_ctx": 7, "n_layers": 1, "n_heads": 1, "d_model": 8}
    code = rewritten(Subject.of(wb.TransformerConfig(**sizes, norm=False).build(0), Padded()))[0]
    # Two keys by three queries with the bias, two aggregates, four inputs to the map and five projections.
    assert code.terms == expanded(code).terms == 2 * 3 + 2 + 4 + 5
