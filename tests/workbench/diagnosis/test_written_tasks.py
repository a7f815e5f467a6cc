"""Tasks and modules as people first write them: each works, or is refused with the way out."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from transformers import BertConfig, BertModel

import probes
import workbench as wb
from workbench.subject import Subject
from workbench.user_code import load_task


class Copy(wb.Task):
    length = 6
    size = 4
    vocab, n_classes = tuple("abcd"), 4

    def draw(self, n, generator):
        tokens = torch.randint(self.size, (n, self.length), generator=generator)
        return self.batch(tokens)

    def batch(self, tokens):
        return wb.Batch(tokens, tokens)


class Copier(nn.Module):
    def forward(self, tokens):
        return nn.functional.one_hot(tokens, 4).float()


def copy_with(**members):
    return type("Mine", (Copy,), {"__module__": __name__, **members})()


def test_a_plain_length_is_the_default_and_another_plain_number_is_a_constant():
    assert Copy().sample(2).tokens.shape == (2, 6) and Copy().vary(length=9).length == 9
    assert Copy().model_dump() == {"length": 6} and Copy().size == 4


def test_numpy_arrays_are_read_as_tensors():
    task = copy_with(
        batch=lambda self, tokens: wb.Batch(tokens.numpy()[:, ::-1], tokens.numpy()[:, ::-1]),
        annotate=lambda self, batch: {"odd": batch.tokens.numpy() % 2},
    )
    batch = task.sample(8, device="cpu")
    assert batch.latents["odd"].equal(Copy().sample(8, device="cpu").tokens.flip(1) % 2)
    assert wb.diagnose(Copier(), task, effort=0.01).accuracy == 1


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"vocab": 4}, "must name the tokens"),
        ({"vocab": lambda self: "abcd"}, "put @property"),
        ({"n_classes": lambda self: 4}, "put @property"),
        ({"n_classes": 3}, "drew the target 3: correct"),
        ({"batch": lambda self, tokens: wb.Batch(tokens, tokens, tokens > 0)}, "pass a mask as mask="),
        ({"__init__": lambda self: setattr(self, "modulus", 7)}, "declare settings in the class"),
    ],
)
def test_a_slip_in_a_task_is_named(members, message):
    with pytest.raises(wb.InputError, match=message):
        wb.diagnose(Copier(), copy_with(**members))


def test_the_seed_fixes_a_draw_from_the_global_generators_and_leaves_them_alone():
    def draw(self, n, generator):
        own, other = torch.randint(4, (n, 1), generator=generator), torch.randint(4, (n, 1))
        rest = torch.tensor([[random.randrange(4), np.random.randint(4)] for _ in range(n)])
        return self.batch(torch.cat([own, other, rest], 1))

    task, before = copy_with(draw=draw), torch.get_rng_state()
    first, again, other = (Subject.of(Copier(), task, seed).sample(50, 1).tokens for seed in (0, 0, 1))
    assert first.equal(again) and (first != other).any(0).all()
    assert not first[:, 0].equal(first[:, 1]) and torch.get_rng_state().equal(before)


def test_accuracy_does_not_score_padding():
    def batch(self, tokens):
        mask = (torch.arange(6) < 2).expand_as(tokens)
        return wb.Batch(tokens, ((tokens + 1) % 4).where(mask, tokens), mask=mask)

    assert wb.accuracy(Copier(), copy_with(batch=batch)) == 0


def test_accuracy_refuses_a_time_major_module_that_a_diagnosis_reads():
    class RunningSum(Copier):
        def forward(self, tokens):
            return super().forward(tokens.cumsum(0) % 4)

    task = copy_with(batch=lambda self, tokens: wb.Batch(tokens, tokens.cumsum(1) % 4))
    with pytest.raises(wb.InputError, match=r"as if it read \[pos, batch\]"):
        wb.accuracy(RunningSum(), task)
    assert wb.diagnose(RunningSum(), task, effort=0.01).accuracy == 1


def test_a_hidden_state_is_not_scored_as_logits():
    class Pair(Copier):
        def __init__(self, order):
            super().__init__()
            self.order = order

        def forward(self, tokens):
            logits = super().forward(tokens)
            return (logits, (1 - logits).repeat(1, 1, 2))[:: self.order]

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    for model in (Pair(-1), BertModel(BertConfig(vocab_size=4, pad_token_id=None, **sizes))):
        with pytest.raises(wb.InputError, match=r"width 8, for 4 classes.*hidden state"):
            wb.diagnose(model, Copy())
    assert wb.diagnose(Pair(1), Copy(), effort=0.01).accuracy == 1


def test_a_module_may_have_a_cfg_of_its_own():
    model = Copier()
    model.cfg = types.SimpleNamespace(n_layers=1, n_heads=2, d_head=None, positions="learned")
    assert wb.diagnose(model, Copy(), effort=0.01).accuracy == 1
    assert Subject.of(model, Copy()).longest == float("inf")


def test_a_module_that_needs_more_than_tokens_is_told_the_way_out():
    class Packed(nn.Module):
        def forward(self, tokens, lengths):
            return tokens[:, :lengths]

    with pytest.raises(wb.InputError, match=r"'lengths'.*wrap it in a module"):
        wb.diagnose(Packed(), Copy())


def test_a_task_file_imports_its_neighbour_relatively(tmp_path):
    (tmp_path / "sizes.py").write_text("LENGTH = 11")
    (tmp_path / "mine.py").write_text(
        "import workbench as wb\nfrom .sizes import LENGTH\ntask = wb.automata.Simulation('C3', LENGTH)"
    )
    assert load_task(f"{tmp_path / 'mine.py'}:task").length == 11


class Merged(nn.Module):
    """Head 1 copies the previous token, and head 0 is unused. Heads and sequences share one axis."""

    def __init__(self, order):
        super().__init__()
        self.order, self.embed = order, nn.Embedding.from_pretrained(torch.eye(4, 8))

    def forward(self, tokens):
        x, places = self.embed(tokens), torch.arange(tokens.shape[1])
        bias = torch.stack([20.0 * (places[:, None] - back == places) for back in (0, 1)])
        values = x[:, None, :, :4].repeat(1, 2, 1, 1)
        scores, values = (y.transpose(0, self.order) for y in (bias + 0 * values @ values.mT, values))
        z = torch.bmm(scores.flatten(0, 1).softmax(-1), values.flatten(0, 1))
        z = z.view(values.shape).transpose(0, self.order)
        return (x + nn.functional.pad(z[:, 1], (4, 0)))[..., 4:]


@pytest.mark.parametrize(("order", "needed"), [(0, {"L0", "L0H1"}), (1, {"L0"})])
def test_heads_that_are_stacked_before_the_batch_are_not_misread(order, needed):
    def batch(self, tokens):
        return wb.Batch(tokens, tokens.roll(1, 1).index_fill(1, torch.tensor(0), -100))

    diagnosis = wb.diagnose(Merged(order), copy_with(batch=batch), effort=0.02)
    table = diagnosis.results["components"].table
    assert set(table["component"][table["matters"]]) - {"L0 attention"} == needed
    assert ("attention" in diagnosis.left_out) == bool(order)


@pytest.mark.parametrize("instrument", [probes.capture, probes.ablate])
def test_an_instrument_refuses_heads_that_are_stacked_before_the_batch(instrument):
    tokens = Copy().sample(8, device="cpu").tokens
    instrument(nn.Sequential(Merged(0)), tokens, "0:z")
    with pytest.raises(ValueError, match="stacks its heads before its sequences"):
        instrument(nn.Sequential(Merged(1)), tokens, "0:z")


def test_one_logit_is_not_scored_as_the_first_class():
    with pytest.raises(wb.InputError, match="one logit"):
        wb.accuracy(nn.Embedding(4, 1), Copy())


def test_targets_on_padding_are_not_learned():
    def padded(self, tokens):
        real = (torch.arange(self.length) < 2).expand_as(tokens)
        return wb.Batch(tokens, tokens.where(real, 0), mask=real)

    task, recipe = copy_with(batch=padded), {"steps": 60, "lr": 0.1, "warmup": 1, "curriculum": "none"}
    assert wb.accuracy(wb.train(task, nn.Embedding(4, 4), recipe, progress=False).model, Copy()) == 1


def test_annotations_and_columns_in_another_form_are_named():
    with pytest.raises(wb.InputError, match="annotate must return a dict"):
        copy_with(annotate=lambda self, batch: None).sample(2)
    with pytest.raises(wb.InputError, match="DataFrame"):
        wb.Examples({"input": ["a"], "output": [0]})
