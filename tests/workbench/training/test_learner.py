import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.training.learner import Learner
from workbench.training.loop import train_together
from workbench.training.optimizer import Optimizer
from workbench.training.planning import plan

TASK = wb.counting.Counting(length=12, regions=2)
SMALL = {"d_model": 8, "n_heads": 2, "d_mlp": 8, "decoder_d_mlp": 8, "dtype": "float64"}
CPU = torch.device("cpu")


def test_steps_equal_a_plain_torch_loop():
    settings = {"optimizer": "adamw", "readout": "plain", "weight_decay": 0.1, "clip": 0.5, "lr": 2**-8}
    config, recipe = plan(TASK, SMALL, settings)
    learner = Learner(TASK.vary(regions=1), config, recipe, [3], CPU)
    data = learner.draw(0, 10, 12)
    learner.learn(data, [1.0] * 10)

    model = config.replace(device="cpu").build(seed=3)
    optimizer = torch.optim.AdamW(model.parameters(), 2**-8, betas=(0.9, 0.98), weight_decay=0.1)
    for tokens, targets in zip(data["tokens"][:, 0], data["targets"][:, 0], strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(learner.weights()[0], dict(model.state_dict()), atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    ("name", "shape", "as_linear"),
    [
        ("W_in", (8, 24), lambda w: w.T),
        ("weight", (24, 8), lambda w: w),
        ("W_out", (24, 8), lambda w: w.T),
        ("W_Q", (3, 8, 4), lambda w: w.mT.flatten(0, 1)),
        ("W_O", (3, 4, 8), lambda w: w.flatten(0, 1).T),
    ],
)
def test_muon_equals_torchs_on_the_same_matrix(name, shape, as_linear):
    generator = torch.Generator().manual_seed(0)
    recipe = wb.Recipe(optimizer="muon", muon_lr=1, clip=1e9)
    ours = Optimizer(
        [{"b": torch.zeros(1), name: torch.zeros(shape)}], recipe, CPU, {"weight": "outputs_first"}
    )
    matrix = as_linear(torch.zeros(shape)).clone().requires_grad_()
    theirs = torch.optim.Muon([matrix], lr=1, weight_decay=0)
    for gradient in torch.randn(3, *shape, generator=generator):
        ours.update([torch.zeros(1, 1), gradient.reshape(1, -1)], torch.tensor(1.0))
        matrix.grad = as_linear(gradient).clone()
        theirs.step()
    # Torch's works in bfloat16.
    assert (as_linear(ours.weights()[name][0]) - matrix).norm() < 0.04 * matrix.norm()


@pytest.mark.parametrize(
    "model", [{}, {"positions": "rotary"}, {"positions": "alibi", "causal": False}], ids=str
)
def test_each_batched_seed_equals_its_solo_run(model):
    settings = {
        "steps": 20,
        "block_steps": 4,
        "batch_size": 8,
        "warmup": 0,
        "curriculum": "fixed",
        "clip": 0.3,
    }
    config, recipe = plan(TASK, SMALL | model, settings)
    together = train_together(TASK, config, recipe, dict.fromkeys([0, 5]), "cpu")
    for seed, run in together.items():
        solo = wb.train(TASK, config, recipe, seed=seed, device="cpu", progress=False)
        torch.testing.assert_close(run.model.state_dict(), solo.model.state_dict(), atol=1e-8, rtol=0)
    assert not torch.allclose(together[0].model.encoder.W_E, together[5].model.encoder.W_E)


def test_a_diverging_seed_leaves_the_others_alone():
    config, recipe = plan(TASK, SMALL, {"batch_size": 4})
    both, alone = (Learner(TASK, config, recipe, seeds, CPU) for seeds in ([0, 1], [1]))
    both.optimizer.state["weights/flat"][0] = torch.nan
    for learner in (both, alone):
        learner.learn(learner.draw(0, 3, 12), [1.0] * 3)
    torch.testing.assert_close(both.weights()[1], alone.weights()[0])


@pytest.mark.parametrize("positions", ["none", "learned", "sinusoidal", "rotary", "alibi"])
def test_a_step_makes_no_tensor_off_the_device_and_reads_no_value(positions, monkeypatch):
    # Torch's fused AdamW has no meta kernel.
    monkeypatch.setattr(Optimizer, "_adamw", lambda self, weights, *inputs: weights.add_(sum(inputs)))
    config, recipe = plan(TASK, SMALL | {"positions": positions}, {})
    learner = Learner(TASK, config, recipe, [0], torch.device("meta"))
    batch = TASK.sample(4, device="cpu").to("meta")
    inputs = {
        "tokens": batch.tokens[None],
        "targets": batch.targets[None],
        "rate": torch.ones((), device="meta"),
    }
    assert learner.step(inputs).device.type == "meta"


def test_mixed_precision_learns_and_keeps_float32_weights():
    run = wb.train(
        TASK,
        recipe={"steps": 100, "warmup": 0, "batch_size": 16, "curriculum": "none", "precision": "bfloat16"},
        progress=False,
    )
    assert run.metrics["loss"].iloc[-1] < 0.9 * run.metrics["loss"].iloc[0]
    assert {weight.dtype for weight in run.model.parameters()} == {torch.float32}
