"""Other people's modules: their anatomy, their diagnoses, and what is said when they do not fit."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, GPTJConfig, LlamaConfig

import probes
import workbench as wb
from workbench.automata import Simulation
from workbench.subject import Subject

WIDTH, QUICK = 16, {"effort": 0.1}
C3, FLIPFLOP = Simulation("C3", 16), Simulation("flipflop", 16)


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, layers=1, batch_first=True, vocab=3, classes=3):
        super().__init__()
        self.embed, self.drop, self.out = (
            nn.Embedding(vocab, WIDTH),
            nn.Dropout(0.1),
            nn.Linear(WIDTH, classes),
        )
        self.rnn = kind(WIDTH, WIDTH, layers, batch_first=batch_first)

    def forward(self, tokens):
        x = self.drop(self.embed(tokens))
        if self.rnn.batch_first:
            return self.out(self.rnn(x)[0])
        return {"logits": self.out(self.rnn(x.transpose(0, 1))[0]).transpose(0, 1)}


class TimeMajor(Recurrent):
    def __init__(self):
        super().__init__(nn.GRU, batch_first=False)

    def forward(self, tokens):
        return self.out(self.rnn(self.embed(tokens))[0])


class WrittenOut(nn.Module):
    """An LSTM whose states are local variables."""

    def __init__(self):
        super().__init__()
        self.embed, self.gates, self.out = (
            nn.Embedding(3, WIDTH),
            nn.Linear(2 * WIDTH, 4 * WIDTH),
            nn.Linear(WIDTH, 3),
        )

    def forward(self, tokens):
        x, outputs = self.embed(tokens), []
        h = c = x.new_zeros(len(x), WIDTH)
        for step in range(x.shape[1]):
            i, f, g, o = self.gates(torch.cat([x[:, step], h], -1)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return self.out(torch.stack(outputs, 1))


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(3, WIDTH), nn.Linear(WIDTH, 3)
        self.cells = nn.ModuleList(nn.LSTMCell(WIDTH, WIDTH) for _ in range(2))

    def forward(self, tokens):
        states, outputs = [None, None], []
        for x in self.embed(tokens).unbind(1):
            for layer, cell in enumerate(self.cells):
                states[layer] = cell(x, states[layer])
                x = states[layer][0]
            outputs.append(self.out(x))
        return torch.stack(outputs, 1)


class Encoder(nn.Module):
    def __init__(self, layers=2, context=16, **settings):
        super().__init__()
        self.embed, self.places, self.out = (
            nn.Embedding(3, WIDTH),
            nn.Embedding(context, WIDTH),
            nn.Linear(WIDTH, 3),
        )
        self.axis = 0 if settings.setdefault("batch_first", True) else 1
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0, **settings)
        self.stack = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places(torch.arange(tokens.shape[1]))
        future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        return self.out(self.stack(x.transpose(0, self.axis), mask=future).transpose(0, self.axis))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.project(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class Nano(nn.Module):
    """Its residual stream is a local variable, and without targets it answers only at the last position."""

    def __init__(self, mixer=Mixer):
        super().__init__()
        self.embed, self.places, self.out = (
            nn.Embedding(3, WIDTH),
            nn.Parameter(torch.randn(16, WIDTH)),
            nn.Linear(WIDTH, 3),
        )
        self.mixers = nn.ModuleList(mixer() for _ in range(2))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH)) for _ in range(2)
        )

    def forward(self, idx, targets=None):
        x = self.embed(idx) + self.places[: idx.shape[1]]
        for mixer, mlp in zip(self.mixers, self.mlps, strict=True):
            x = x + mixer(F.layer_norm(x, [WIDTH]))
            x = x + mlp(F.layer_norm(x, [WIDTH]))
        if targets is None:
            return self.out(x[:, -1:]), None
        return self.out(x), F.cross_entropy(self.out(x).flatten(0, 1), targets.flatten())


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH // 2)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return (q @ k.mT + torch.full((x.shape[1],) * 2, -math.inf).triu(1)).softmax(-1) @ v


class Heads(nn.ModuleList):
    def __init__(self):
        super().__init__([Head(), Head()])

    def forward(self, x):
        return torch.cat([head(x) for head in self], -1)


class Inline(Nano):
    """All its attention is computed in its own forward."""

    def forward(self, idx):
        x = self.embed(idx)
        x = x + self.places[: idx.shape[1]].expand_as(x).to(x)
        for mixer, mlp in zip(self.mixers, self.mlps, strict=True):
            x = x + mixer.forward(x)
            x += mlp(x)
        return self.out(x)


class RunningMean(nn.Module):
    def forward(self, x):
        return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


def hugging_face(config, **sizes):
    ids = {"vocab_size": 3, "bos_token_id": 0, "eos_token_id": 0}
    shape = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(config(**ids, **shape, **sizes))


TRANSFORMERS = {
    "post-norm": Encoder,
    "pre-norm, time-major": lambda: Encoder(norm_first=True, batch_first=False),
    "nano": Nano,
    "a module for each head": lambda: Nano(Heads),
    "inline": Inline,
    "gpt2": lambda: hugging_face(GPT2Config, n_positions=16),
    "llama": lambda: hugging_face(LlamaConfig, intermediate_size=32),
    "parallel blocks": lambda: hugging_face(GPTJConfig, rotary_dim=4),
    "half": lambda: Nano().half(),
    "bfloat16": lambda: Encoder().bfloat16(),
    "compiled": lambda: torch.compile(Nano(), backend="eager"),
}
RECURRENT = {
    "lstm": (Recurrent, 1),
    "stacked, time-major inside": (lambda: Recurrent(nn.GRU, 2, batch_first=False), 2),
    "time-major": (TimeMajor, 1),
    "written out": (WrittenOut, 1),
    "cells": (Cells, 2),
    "float64": (lambda: Recurrent().double(), 1),
}


def made(make):
    torch.manual_seed(0)
    return make()


def trained(make, task, steps, rate, tokens=lambda x: x):
    model = made(make)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for step in range(steps):
        batch = task.vary(length=min(task.length, 4 + step // 10)).sample(64, step, "cpu")
        logits = model(tokens(batch.tokens))[:, -batch.targets.shape[1] :]
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten()).backward()
        optimizer.step()
    return model


@pytest.fixture(scope="module")
def lstm():
    return trained(Recurrent, C3, 250, 0.02)


def patched_gives_the_source(subject, sites, positions):
    """Whether patching from an input that differs in its first token brings that input's last logits."""
    base = subject.sample(8, 1).tokens
    source = torch.cat([1 - base[:, :1].clamp(max=1), base[:, 1:]], 1)
    got = probes.patch(subject.anatomy.model, base, source, sites, positions=positions)[:, -1].float()
    unpatched, wanted = (subject.logits(subject.task.label(x))[:, -1].float() for x in (base, source))
    return (got - wanted).abs().max() <= 0.05 * (unpatched - wanted).abs().max()


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformers_layers_heads_and_streams_are_found(name):
    subject = Subject.of(made(TRANSFORMERS[name]), Simulation("C3", 8))
    anatomy = subject.anatomy
    assert [(layer.n_heads, sorted(layer.parts)) for layer in anatomy.layers] == [
        (2, ["MLP", "attention"])
    ] * 2
    assert [label for label, _ in anatomy.streams] == ["embedding", "after L0", "after L1"]
    assert not anatomy.recurrent
    for site in anatomy.state_sites:
        assert patched_gives_the_source(subject, [site], None)
    assert not patched_gives_the_source(subject, anatomy.layers[1].parts["MLP"], None)


@pytest.mark.parametrize("name", RECURRENT)
def test_all_that_a_recurrence_carries_is_found(name):
    make, layers = RECURRENT[name]
    subject = Subject.of(made(make), Simulation("C3", 4))
    assert subject.anatomy.recurrent
    assert len(subject.anatomy.layers) == layers
    assert patched_gives_the_source(subject, subject.anatomy.state_sites, [1])


def test_a_branch_that_mixes_positions_is_not_called_an_mlp():
    layers = Subject.of(made(lambda: Nano(RunningMean)), C3).anatomy.layers
    assert [(sorted(layer.parts), layer.pattern) for layer in layers] == [(["MLP", "mixing"], None)] * 2


@pytest.mark.parametrize("make", [*TRANSFORMERS.values(), *(make for make, _ in RECURRENT.values())])
def test_an_untrained_module_is_diagnosed_and_told_so_first(make):
    found = wb.diagnose(made(make), Simulation("C3", 8), **QUICK)
    assert found.mechanism == "undetermined"
    first = " ".join(str(found).split("\n\n")[0].split())
    assert all(words in first for words in ("better than guessing", "token order", "BoS", "causal"))
    saved = json.loads(json.dumps(found.to_json(), allow_nan=False))
    assert set(saved["left_out"]) - {"circuit", "program"} == (
        {"attention"} if found.subject.anatomy.recurrent else set()
    )


def test_an_lstm_that_learned_c3_is_sequential(lstm):
    found = wb.diagnose(lstm, C3, **QUICK)
    assert (found.mechanism, found.warning) == ("sequential", None)
    assert "attention" in found.left_out["attention"]
    assert found.shifts.set_index("shift").loc["length 32", ["measured", "forecast"]].min() > 0.95


def test_a_written_out_lstm_is_sequential():
    assert wb.diagnose(trained(WrittenOut, C3, 250, 0.02), C3, **QUICK).mechanism == "sequential"


def test_an_encoder_that_learned_the_flip_flop_is_flat():
    model = trained(lambda: Encoder(layers=1), FLIPFLOP, 600, 0.01)
    found = wb.diagnose(model, FLIPFLOP, effort=0.3)
    assert found.mechanism == "flat"
    assert math.isnan(found.shifts.set_index("shift").loc["length 32", "measured"])


def test_adapt_maps_tokens_classes_and_a_prefix():
    def own_numbers(tokens):
        return F.pad(2 - tokens, (1, 0), value=0)

    model = trained(Recurrent, C3, 250, 0.02, own_numbers)
    order = [2, 0, 1]
    with torch.no_grad():
        model.out.weight[order], model.out.bias[order] = model.out.weight.clone(), model.out.bias.clone()
    adapted, tokens = wb.adapt(model.eval(), tokens=[2, 1], prefix=[0], classes=order), C3.sample(4).tokens
    assert adapted(tokens).equal(model(own_numbers(tokens))[:, 1:, order])
    found = wb.diagnose(adapted, C3, **QUICK)
    assert (found.mechanism, found.left_out.keys()) == ("sequential", {"attention", "circuit", "program"})
    assert found.results["variables"].table.query("variable == 'state'")["score"].max() > 0.99
    assert "better than guessing" in wb.diagnose(model, C3, **QUICK).warning


class AfterBos(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(F.pad(tokens, (1, 0)))[:, 1:]


def test_a_prefix_does_not_move_what_the_study_patches():
    task = Simulation("flipflop", 16)
    model = trained(lambda: Encoder(layers=1, context=17), task, 600, 0.01, lambda x: F.pad(x, (1, 0)))
    found = wb.diagnose(wb.adapt(model, prefix=[0]), task, effort=0.3)
    assert found.mechanism == "flat"
    assert found.parts["spans"][0][0] == 1
    assert wb.diagnose(AfterBos(model), task, effort=0.3).to_json() == found.to_json()


class Padded(wb.Task):
    """Is the first token the last? Lengths vary, and the answer stands at the last token."""

    length: int = 7
    left: bool = False
    vocab, n_classes = ("a", "b"), 2

    def draw(self, n, generator):
        tokens = torch.randint(2, (n, self.length), generator=generator)
        last = torch.randint(2, self.length, (n, 1), generator=generator)
        mask, same = torch.arange(self.length) <= last, (tokens.gather(1, last) == tokens[:, :1]).long()
        parts = tokens, torch.full_like(tokens, -100).scatter(1, last, same), tokens[:, :1] * mask, mask
        order = (torch.arange(self.length) + self.left * (last + 1)) % self.length
        tokens, targets, first, mask = (x.gather(1, order) for x in parts)
        return wb.Batch(tokens, targets, {"first": first}, mask)


@pytest.mark.parametrize(
    "make", [Recurrent, WrittenOut, Encoder, TRANSFORMERS["gpt2"], lambda: wb.adapt(Nano(), prefix=[2])]
)
def test_the_side_of_the_padding_changes_no_evidence(make):
    right, left = (wb.diagnose(made(make), Padded(left=side), effort=0.05) for side in (False, True))
    assert left.left_out.keys() == right.left_out.keys() <= {"attention", "circuit", "program"}
    assert left.accuracy == right.accuracy
    for name, column in (("components", "accuracy"), ("variables", "score"), ("attention", "share")):
        if name in right.results:
            ours, theirs = (found.results[name].table[column].tolist() for found in (left, right))
            assert ours == pytest.approx(theirs, abs=0.01, nan_ok=True)


def test_streams_can_be_named(lstm):
    subject = Subject.of(wb.adapt(lstm, streams=["rnn:state0"]), C3)
    assert subject.anatomy.recurrent
    assert patched_gives_the_source(subject, subject.anatomy.state_sites, [1])
    with pytest.raises(wb.InputError, match="did you mean 'rnn'"):
        wb.adapt(lstm, streams=["rn"])


@pytest.mark.parametrize("make", [Recurrent, Encoder, TRANSFORMERS["gpt2"], TRANSFORMERS["half"]])
def test_the_model_comes_back_as_it_was(make, tmp_path):
    model = made(make).train()
    first, *_, last = model.parameters()
    first.grad, last.requires_grad = torch.ones_like(first), False
    next(model.children()).eval().register_forward_hook(lambda *_: None)

    def state():
        return (
            [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
            [
                (w.dtype, w.requires_grad, w.tolist(), w.grad is None or w.grad.tolist())
                for w in model.parameters()
            ],
            torch.get_rng_state().tolist(),
        )

    before = state()
    wb.diagnose(model, Simulation("C3", 8), **QUICK).write_html(tmp_path / "page.html")
    assert state() == before


def test_evidence_gathered_later_is_of_the_model_as_it_was(lstm):
    model = copy.deepcopy(lstm)
    found = wb.diagnose(model, C3, **QUICK)
    nn.init.zeros_(model.out.weight)
    assert found.results["accuracy"].accuracy > 0.99
    assert not model.out.weight.any()


def test_a_subclass_of_a_built_in_task_is_scored_by_its_own_methods(lstm):
    class Shifted(Simulation):
        def draw(self, n, generator):
            batch = super().draw(n, generator)
            return wb.Batch(batch.tokens, (batch.targets + 1) % 3)

    found = wb.diagnose(lstm, Shifted("C3", 16), **QUICK)
    assert (found.mechanism, found.accuracy < 0.01) == ("undetermined", True)
    assert "not its automaton's labels" in found.refusal


@pytest.mark.parametrize("make", [Nano, TimeMajor])
def test_a_module_that_is_called_another_way_trains_and_reloads(make, tmp_path):
    run = wb.train(C3, made(make), {"steps": 2, "curriculum": "none"}, out=tmp_path, progress=False)
    assert wb.accuracy(wb.load(tmp_path, model=make()).model, C3) == run.record.accuracy


def test_dropout_is_off_when_accuracy_is_measured(lstm):
    noisy = copy.deepcopy(lstm).train()
    noisy.drop.p = 0.9
    assert wb.accuracy(noisy, C3) == wb.accuracy(lstm, C3) > 0.99


class Wrong(Recurrent):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, tokens):
        return self.change(super().forward(tokens))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Recurrent(vocab=1), "2 tokens, and the model's vocabulary only 1: .*wb.adapt"),
        (lambda: wb.adapt(Recurrent(), tokens=[0, 7]), "token 7"),
        (lambda: wb.adapt(Recurrent(), tokens=[0]), "`tokens` lists 1"),
        (lambda: wb.adapt(Recurrent(), classes=[0, 1, 5]), "class 5, and the module has 3"),
        (lambda: wb.adapt(Recurrent(), max_length=9), "holds only 9"),
        (lambda: Recurrent(classes=2), "3 classes, and the model gives 2"),
        (lambda: Encoder(context=12), "16 tokens, and the model's context holds only 12"),
        (lambda: hugging_face(GPT2Config, n_positions=10), "holds only 10"),
        (lambda: Wrong(lambda logits: logits[:, -1]), "do not line up"),
        (lambda: Wrong(lambda logits: logits[:, 1:]), "do not line up"),
        (lambda: Wrong(lambda logits: logits.mT), "do not line up"),
        (lambda: Wrong(lambda logits: logits * math.nan), "NaN"),
        (lambda: Wrong(lambda logits: F.dropout(logits, 0.5)), "random"),
        (lambda: Wrong(lambda logits: "logits"), "no logits"),
        (lambda: Recurrent().state_dict(), "import_model"),
    ],
)
def test_a_model_that_does_not_fit_gets_one_line(make, cause):
    with pytest.raises(wb.InputError, match=cause) as refusal:
        wb.diagnose(made(make), C3)
    assert "\n" not in str(refusal.value)
