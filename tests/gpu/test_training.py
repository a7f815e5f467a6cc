from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from workbench.training.graphs import own_stream
from workbench.training.learner import Learner
from workbench.training.loop import train_together
from workbench.training.planning import plan

pytestmark = pytest.mark.gpu
TASK = wb.counting.Counting(length=24)
SHORT = {"steps": 20, "block_steps": 5, "batch_size": 16, "warmup": 0, "curriculum": "fixed", "stages": 1}
MODELS = [
    {},
    {"positions": "rotary", "n_heads": 2},
    {"positions": "alibi"},
    {"positions": "learned", "causal": False},
]
CUDA = torch.device("cuda")


def weights(run):
    return dict(run.model.state_dict())


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_logits_equal_the_cpus_from_cpu_tokens(model):
    config, tokens = plan(TASK, model, {})[0], TASK.sample(16, device="cpu").tokens
    on_gpu = config.build(seed=0)(tokens)
    assert on_gpu.is_cuda
    torch.testing.assert_close(
        on_gpu.cpu(), config.replace(device="cpu").build(seed=0)(tokens), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-3)])
def test_each_batched_seed_equals_its_solo_run(model, dtype, tolerance):
    config, recipe = plan(TASK, model | {"dtype": dtype}, SHORT)
    together = train_together(TASK, config, recipe, dict.fromkeys([0, 5, 7]))
    solo, tokens = wb.train(TASK, config, recipe, seed=5, progress=False), TASK.sample(16).tokens
    torch.testing.assert_close(together[5].model(tokens), solo.model(tokens), atol=10 * tolerance, rtol=0)


def test_replayed_steps_equal_eager_steps_on_the_cpu():
    config, recipe = plan(TASK, {"dtype": "float64"}, SHORT)
    on_cpu = Learner(TASK, config, recipe, [0, 1], torch.device("cpu"))
    with own_stream(CUDA):
        on_gpu = Learner(TASK, config, recipe, [0, 1], CUDA)
        for block, length in enumerate([16, 24, 24]):
            data, rates = on_gpu.draw(block, 6, length), [0.5, 1, 0.25] * 2
            on_gpu.learn(data, rates)
            on_cpu.learn({name: x.cpu() for name, x in data.items()}, rates)
        torch.testing.assert_close(on_gpu.weights(), on_cpu.weights(), atol=1e-6, rtol=0)
        on_gpu.release()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sampling_and_a_step_never_wait_for_the_device():
    learner = Learner(TASK, *plan(TASK, {}, SHORT), [0, 1], CUDA)
    inputs = {name: x[0] for name, x in learner.draw(0, 1, 24).items()} | {
        "rate": torch.ones((), device=CUDA)
    }
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch, metrics = TASK.sample(8), learner.step(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.tokens.is_cuda and metrics.isfinite().all()


def test_runs_that_share_the_gpu_equal_runs_alone():
    def train(model):
        return weights(wb.train(TASK, model | {"dtype": "float64"}, SHORT | {"steps": 60}, progress=False))

    with ThreadPoolExecutor(len(MODELS)) as threads:
        shared = list(threads.map(train, MODELS))
    torch.testing.assert_close(shared, [train(model) for model in MODELS], atol=1e-7, rtol=0)


def test_mixed_precision_learns():
    run = wb.train(TASK, recipe={"steps": 600, "precision": "bfloat16"}, progress=False)
    assert run.record.accuracy > 0.8


class Recurrent(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(len(task.vocab), 32), torch.nn.Linear(32, task.n_classes)
        self.lstm, self.drop = torch.nn.LSTM(32, 32, batch_first=True), torch.nn.Dropout(0.1)

    def forward(self, tokens):
        return self.head(self.drop(self.lstm(self.embed(tokens))[0]))


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
def test_a_users_module_trains_on_the_gpu_and_stays_on_the_cpu():
    task = wb.automata.Simulation(automaton="flipflop", length=8)
    torch.manual_seed(0)
    model = Recurrent(task)
    torch.manual_seed(1)
    draw = torch.rand(4, device=CUDA)
    torch.manual_seed(1)
    run = wb.train(task, model, {"steps": 150, "warmup": 0, "lr": 0.02}, progress=False)
    assert run.record.accuracy > 0.95 and run.model.head.weight.is_cuda and not model.head.weight.is_cuda
    assert torch.equal(torch.rand(4, device=CUDA), draw)


def test_fine_tuning_with_a_graph_equals_fine_tuning_without():
    model = plan(TASK, {"dtype": "float64"}, {})[0].build(seed=0)
    runs = [wb.train(TASK, model, SHORT | {"cuda_graph": graph}, progress=False) for graph in (True, False)]
    torch.testing.assert_close(*map(weights, runs), atol=1e-7, rtol=0)


def test_each_batched_seed_has_its_own_held_out_metrics():
    task = wb.binding.Binding(operation="copy")
    config, recipe = plan(task, {"dtype": "float64"}, SHORT | {"curriculum": "none"})
    together = train_together(task, config, recipe, dict.fromkeys([0, 5]))
    solo = wb.train(task, config, recipe, seed=5, progress=False)
    assert list(together[5].metrics["test_loss"]) == pytest.approx(list(solo.metrics["test_loss"]), abs=1e-6)
