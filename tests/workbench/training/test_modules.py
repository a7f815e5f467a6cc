import random

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from workbench.training import loop
from workbench.training.learner import Learner
from workbench.training.modules import hidden_matrices
from workbench.training.planning import plan_copy

CPU = torch.device("cpu")
QUICK = {"steps": 12, "block_steps": 3, "batch_size": 8, "warmup": 0}


class Successor(wb.Task):
    @property
    def vocab(self):
        return tuple("01234")

    @property
    def n_classes(self):
        return 5

    def draw(self, n, generator):
        tokens = torch.randint(5, (n, self.length), generator=generator, device=generator.device)
        return wb.Batch(tokens, (tokens + 1) % 5)

    def default_recipe(self):
        return {"optimizer": "muon", "readout": "cumulative", "weight_decay": 0.1}


TASK = Successor(length=6)


class Awkward(nn.Module):
    """Tied, frozen, unused and scalar parameters, buffers, and three sources of randomness."""

    def __init__(self, dropout=0.1):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 16), nn.Linear(16, 5)
        self.head.weight = self.embed.weight
        self.lstm, self.norm, self.drop = (
            nn.LSTM(16, 16, batch_first=True),
            nn.BatchNorm1d(16),
            nn.Dropout(dropout),
        )
        self.frozen, self.unused = nn.Linear(16, 16).requires_grad_(False), nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("causal", torch.full((2,), -torch.inf))

    def forward(self, tokens):
        x = self.frozen(self.lstm(self.drop(self.embed(tokens)))[0])
        if self.training and self.drop.p:
            x = x + 0.01 * (random.random() + np.random.rand())
        self.kept = self.norm(x.mT).mT
        return self.head(self.kept) * self.scale


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 16, sparse=True), nn.Linear(16, 5)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)

    def forward(self, tokens):
        return {"logits": self.head(self.body(self.embed(tokens)))}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 5, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def ours():
    return wb.TransformerConfig(d_vocab=5, n_ctx=6, n_layers=1, d_model=16, n_heads=2, device="cpu").build()


def upstream():
    return wb.to_upstream(ours())


def flat():
    """It takes one length only."""
    return nn.Sequential(nn.Embedding(5, 8), nn.Flatten(), nn.Linear(48, 30), nn.Unflatten(1, (6, 5)))


def made(build, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return build()


def train(model, out=None, task=TASK, **recipe):
    return wb.train(task, model, QUICK | recipe, out=out, device="cpu", progress=False)


def same(first, second):
    theirs = second.state_dict()
    return all(torch.equal(weight, theirs[name]) for name, weight in first.state_dict().items())


@pytest.mark.parametrize(
    "build",
    [Awkward, Encoder, gpt2, ours, upstream, flat, lambda: Encoder().bfloat16(), lambda: Awkward().double()],
)
def test_a_copy_learns_and_reloads_and_the_users_own_is_untouched(build, tmp_path):
    model = made(build).eval()
    before, states = made(build), (torch.get_rng_state(), random.getstate(), np.random.get_state()[1])
    run = train(model, tmp_path, steps=80, block_steps=20, batch_size=32, lr=0.03)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate() and (states[2] == np.random.get_state()[1]).all()
    assert wb.accuracy(model, TASK) < 0.7 < 0.99 < run.record.accuracy
    assert type(run.model) is type(model) and not run.model.training
    assert same(model, before) and not model.training and all(w.grad is None for w in model.parameters())
    assert same(wb.load(tmp_path, Successor, "cpu", model=made(build, seed=1)).model, run.model)


def test_steps_on_a_module_equal_a_plain_torch_loop():
    model = made(lambda: Awkward(dropout=0).double())
    twin, recipe = plan_copy(TASK, model, {"optimizer": "adamw", "weight_decay": 0, "lr": 2**-8, "clip": 0.5})
    learner = Learner(TASK, twin, recipe, [0], CPU)
    data = learner.draw(0, 5, 6)
    learner.learn(data, [1.0] * 5)
    optimizer = torch.optim.AdamW(model.parameters(), 2**-8, betas=(0.9, 0.98), weight_decay=0)
    for tokens, targets in zip(data["tokens"][:, 0], data["targets"][:, 0], strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=1e-8, rtol=0)
    assert twin.head.weight is twin.embed.weight


def test_muon_takes_the_hidden_matrices_alone():
    assert {name.split(".", 3)[-1] for name in hidden_matrices(Encoder(), 5)} == {
        "self_attn.in_proj_weight", "self_attn.out_proj.weight", "linear1.weight", "linear2.weight",
    }  # fmt: skip


def test_an_interrupted_module_resumes_to_the_same_weights_and_buffers(tmp_path, monkeypatch):
    model = made(Awkward)
    unbroken, calls, learn = train(model, checkpoints=2), [], Learner.learn

    def interrupted(*given):
        calls.append(learn(*given))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(Learner, "learn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(model, tmp_path, checkpoints=2)
    resumed = train(model, tmp_path, checkpoints=2)
    assert len(calls) == 5 and same(resumed.model, unbroken.model)
    assert same(resumed.model.frozen, model.frozen) and not same(resumed.model.norm, model.norm)
    assert same(resumed.checkpoints()[12], resumed.model)
    assert same(train(model, tmp_path, checkpoints=2).model, resumed.model) and len(calls) == 5


@pytest.mark.parametrize(
    "other",
    [lambda: made(Awkward, 1), lambda: made(lambda: Awkward(0.5)), lambda: made(Awkward).requires_grad_()],
)
def test_a_folder_started_from_another_model_is_another_run(other, tmp_path):
    train(made(Awkward), tmp_path)
    with pytest.raises(wb.InputError, match=r"another run .*initial weights"):
        train(other(), tmp_path)


def test_fine_tuning_starts_from_the_runs_weights_and_reloads_by_itself(tmp_path):
    first = train({"n_layers": 1, "d_model": 16}, tmp_path / "first")
    still = train(first.model, tmp_path / "still", lr=1e-12, muon_lr=1e-12)
    assert still.record.recipe["readout"] == "cumulative"
    torch.testing.assert_close(still.model.state_dict(), first.model.state_dict(), atol=1e-6, rtol=0)
    assert same(wb.load(tmp_path / "still", Successor, "cpu").model, still.model)
    with pytest.raises(wb.InputError, match="another run"):
        train(first.model, tmp_path / "first")


def test_a_saved_module_needs_one_like_it(tmp_path):
    model = made(Awkward)
    model(TASK.sample(2, device="cpu").tokens)
    assert "Awkward" in repr(wb.save_run(model, TASK, tmp_path)) and model.training
    fresh = made(Awkward, 1)
    assert same(wb.load(tmp_path, TASK, "cpu", model=fresh).model, model) and not same(fresh, model)
    assert train(model).record.accuracy is not None
    with pytest.raises(wb.InputError, match=r"load\(run, model=Awkward"):
        wb.load(tmp_path, TASK)
    with pytest.raises(wb.InputError, match="do not fit"):
        wb.load(tmp_path, TASK, model=Encoder())


def test_a_module_that_takes_the_weights_but_computes_otherwise_is_refused(tmp_path):
    def table(activation):
        weight = torch.eye(5).roll(1, 1) - 2
        return nn.Sequential(nn.Embedding.from_pretrained(weight), activation)

    assert wb.save_run(table(nn.Tanh()), TASK, tmp_path).record.accuracy == 1
    assert wb.accuracy(wb.load(tmp_path, TASK, model=table(nn.Tanh())).model, TASK) == 1
    with pytest.raises(wb.InputError, match=r"the one saved scored 100\.0%"):
        wb.load(tmp_path, TASK, model=table(nn.ReLU()))


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = nn.Embedding(6, 16), nn.GRU(16, 16), nn.Linear(16, 5)

    def forward(self, tokens):
        return self.head(self.gru(self.embed(tokens))[0])


class Previous(Successor):
    def draw(self, n, generator):
        tokens = super().draw(n, generator).tokens
        return wb.Batch(tokens, F.pad(tokens[:, :-1], (1, 0), value=-100))


@pytest.mark.parametrize("tokens", [None, [5, 4, 3, 2, 1]])
def test_a_time_major_or_adapted_module_reloads_as_it_was_trained(tokens, tmp_path):
    model, task = made(TimeMajor), Previous(length=4)
    model = wb.adapt(model, tokens=tokens) if tokens else model
    assert train(model, tmp_path, task, steps=90, batch_size=64, lr=0.03, muon_lr=0.05).record.accuracy > 0.99
    assert wb.accuracy(wb.load(tmp_path, task, model=made(TimeMajor, 1)).model, task, seed=1) > 0.99


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 5)
        self.call = lambda tokens: self.embed(tokens)

    def forward(self, tokens):
        return self.call(tokens)


@pytest.mark.parametrize(
    ("build", "recipe", "message"),
    [
        (lambda: nn.Embedding(4, 5), {}, "vocabulary only 4"),
        (lambda: nn.Embedding(5, 4), {}, "gives 4 logits"),
        (lambda: nn.Sequential(nn.Embedding(5, 5), nn.Flatten()), {}, "line up"),
        (lambda: nn.Embedding(5, 5).requires_grad_(False), {}, "no trainable"),
        (Closure, {}, "original's weights"),
        (Encoder, {"readout": "cumulative"}, "W_U"),
        (flat, {"curriculum": "fixed"}, "fails at length 4"),
        (lambda: "gru", {}, "dict of settings, a config or a module"),
    ],
)
def test_a_module_that_cannot_be_trained_gets_one_line_and_no_folder(build, recipe, message, tmp_path):
    with pytest.raises(wb.InputError, match=message) as caught:
        train(build(), tmp_path / "run", **recipe)
    assert "\n" not in str(caught.value) and not (tmp_path / "run").exists()


def test_a_target_of_minus_one_is_not_taken_for_a_class():
    class Padded(Successor):
        def draw(self, n, generator):
            tokens = super().draw(n, generator).tokens
            # Too rare to show in the first few rows.
            return wb.Batch(tokens, tokens - (torch.arange(n)[:, None] == 20) * (tokens + 1))

    with pytest.raises(wb.InputError, match=r"target -1.*-100"):
        train(None, task=Padded(length=4))


@pytest.mark.parametrize("model", [{"n_layers": 1}, "module"])
def test_metrics_tell_memorising_from_generalising(model, tmp_path):
    rows = [(f"{a} {b}", (a * 7 + b * b * 3 + a * b) % 4) for a in range(8) for b in range(8)]
    task = wb.Examples(pd.DataFrame(rows, columns=["input", "output"]), test_share=0.5)
    if model == "module":
        model = train({"n_layers": 1}, task=task, steps=1).model
    run = train(model, tmp_path, task, steps=150, block_steps=50, batch_size=32)
    last = run.metrics.iloc[-1]
    for split in ("train", "test"):
        batch = task.sequences(split)
        logits, targets = run.model(batch.tokens)[:, -1], batch.targets[:, -1]
        assert last[f"{split}_accuracy"] == pytest.approx(
            (logits.argmax(1) == targets).double().mean().item(), abs=0.02
        )
        assert last[f"{split}_loss"] == pytest.approx(F.cross_entropy(logits, targets).item(), rel=0.05)
    assert last["train_accuracy"] > 0.95 > 0.8 > last["test_accuracy"]
    assert [line.name for line in wb.load(tmp_path).plot().data] == ["train accuracy", "test accuracy"]
    assert list(train(None).metrics) == ["step", "length", "loss", "accuracy", "seconds", "accuracy_full"]
