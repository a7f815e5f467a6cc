from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from workbench.devices import resolve_device
from workbench.training.graphs import NO_GRAPH, own_stream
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
GPU = resolve_device()
needs_cuda = pytest.mark.skipif(GPU.type != "cuda", reason="needs CUDA's graphs or its debug mode")


def weights(run):
    return dict(run.model.state_dict())


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_logits_equal_the_cpus_from_cpu_tokens(model):
    config, tokens = plan(TASK, model, {})[0], TASK.sample(16, device="cpu").tokens
    on_gpu = config.build(seed=0)(tokens)
    assert on_gpu.device.type == GPU.type
    torch.testing.assert_close(
        on_gpu.cpu(), config.replace(device="cpu").build(seed=0)(tokens), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-3)])
def test_each_batched_seed_equals_its_solo_run(model, dtype, tolerance):
    config, recipe = plan(TASK, model | {"dtype": dtype}, SHORT)
    together = train_together(TASK, config, recipe, dict.fromkeys([0, 5, 7]))
    solo, tokens = wb.train(TASK, config, recipe, seed=5, progress=False), TASK.sample(16).tokens
    # Nothing holds the cumulative read-out's logits from drifting all together.
    batched, alone = (run.model(tokens).log_softmax(-1) for run in (together[5], solo))
    torch.testing.assert_close(batched, alone, atol=10 * tolerance, rtol=0)


@needs_cuda
def test_replayed_steps_equal_eager_steps_on_the_cpu():
    config, recipe = plan(TASK, {"dtype": "float64"}, SHORT)
    on_cpu = Learner(TASK, config, recipe, [0, 1], torch.device("cpu"))
    with own_stream(GPU):
        on_gpu = Learner(TASK, config, recipe, [0, 1], GPU)
        for block, length in enumerate([16, 24, 24]):
            data, rates = on_gpu.draw(block, 6, length), [0.5, 1, 0.25] * 2
            on_gpu.learn(data, rates)
            on_cpu.learn({name: x.cpu() for name, x in data.items()}, rates)
        torch.testing.assert_close(on_gpu.weights(), on_cpu.weights(), atol=1e-6, rtol=0)
        on_gpu.release()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@needs_cuda
def test_sampling_and_a_step_never_wait_for_the_device():
    learner = Learner(TASK, *plan(TASK, {}, SHORT), [0, 1], GPU)
    inputs = {name: x[0] for name, x in learner.draw(0, 1, 24).items()} | {"rate": torch.ones((), device=GPU)}
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch, metrics = TASK.sample(8), learner.step(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.tokens.device.type == GPU.type and metrics.isfinite().all()


def test_runs_that_share_the_gpu_equal_runs_alone():
    def train(model):
        return weights(wb.train(TASK, model | {"dtype": "float64"}, SHORT | {"steps": 60}, progress=False))

    with ThreadPoolExecutor(len(MODELS)) as threads:
        shared = list(threads.map(train, MODELS))
    torch.testing.assert_close(shared, [train(model) for model in MODELS], atol=1e-7, rtol=0)


class Reading(wb.automata.Simulation):
    def forward(self, model, batch):
        logits, _ = super().forward(model, batch)
        return logits, 0 * float(logits.detach().sum())


@needs_cuda
def test_a_step_that_cannot_be_captured_trains_as_it_does_without_a_graph():
    task, model = Reading(automaton="parity", length=8), {"dtype": "float64", "n_layers": 1}
    with pytest.warns(UserWarning, match=NO_GRAPH) as said:
        tried = wb.train(task, model, SHORT | {"stages": 2}, progress=False)
    plain = wb.train(task, model, SHORT | {"stages": 2, "cuda_graph": False}, progress=False)
    assert sum(NO_GRAPH in str(warning.message) for warning in said) == 1
    torch.testing.assert_close(weights(tried), weights(plain), atol=1e-7, rtol=0)
    assert torch.rand(4, device=GPU).isfinite().all()
    test_replayed_steps_equal_eager_steps_on_the_cpu()


@needs_cuda
def test_freeing_one_graph_leaves_another_whole():
    config, recipe = plan(TASK, {"dtype": "float64"}, SHORT)
    kept, freed, eager = (
        Learner(TASK, config, recipe.replace(cuda_graph=graph), [0], GPU) for graph in (True, True, False)
    )
    data = kept.draw(0, 5, 24)
    for learners in ([kept, freed, eager], [kept, eager]):
        for learner in learners:
            learner.learn(data, [1.0] * 5)
        freed.release()
    torch.testing.assert_close(kept.weights(), eager.weights(), atol=1e-7, rtol=0)
    kept.release()


def test_a_task_that_draws_on_the_cpu_alone_trains_on_the_gpu():
    class Echo(wb.Task):
        vocab, n_classes = ("a", "b", "c"), 3

        def draw(self, n, generator):
            tokens = torch.randint(3, (n, self.length), generator=generator)
            return wb.Batch(tokens, tokens)

    run = wb.train(Echo(length=4), {"n_layers": 1}, SHORT | {"steps": 40}, progress=False)
    assert run.model.W_E.device.type == GPU.type and run.record.accuracy == 1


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
    draw = torch.rand(4, device=GPU)
    torch.manual_seed(1)
    run = wb.train(task, model, {"steps": 150, "warmup": 0, "lr": 0.02}, progress=False)
    assert (
        run.record.accuracy > 0.95
        and run.model.head.weight.device.type == GPU.type
        and model.head.weight.is_cpu
    )
    assert torch.equal(torch.rand(4, device=GPU), draw)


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
