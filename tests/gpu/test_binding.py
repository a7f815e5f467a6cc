import pandas as pd
import pytest

import workbench as wb
from workbench import binding
from workbench.training.loop import plan, train_together

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_gru_trains_as_a_graph(seeds):
    task = binding.Binding(operation="reverse", length=3)
    settings = plan(task, None, {"steps": 300, "lr": 0.01, "warmup": 10})
    runs = train_together(task, *settings, dict.fromkeys(range(seeds)), "auto")
    assert min(run.record.accuracy for run in runs.values()) > 0.95


@pytest.mark.parametrize(
    "experiment",
    [
        lambda model, task: binding.decompose(model, task, ["left-to-right", "multiplied"]),
        lambda model, task: binding.decompose(model, task, "multiplied", every_state=True),
        lambda model, task: binding.rebuild_gate(model, task, ["multiplied"]),
        lambda model, task: wb.diagnose(model, task, effort=0.2).evidence,
        binding.redraw,
        binding.swap_filler,
        binding.try_update_rules,
    ],
)
def test_experiments_agree_with_the_cpu(experiment):
    runs = [wb.load("binding-reverse", device=device) for device in ("cpu", "auto")]
    on_cpu, on_gpu = (experiment(run.model, run.task).table for run in runs)
    pd.testing.assert_frame_equal(on_gpu, on_cpu, atol=0.05)
