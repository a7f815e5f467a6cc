from dataclasses import replace

import pytest
import torch

from workbench import rasp
from workbench.training.loop import plan, train_together

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["most_frequent", "dyck2"])
def test_labels_drawn_on_gpu_are_those_of_the_cpu(name):
    task = rasp.Rasp(program=name, length=10)
    batch = task.sample(256, device="auto").to("cpu")
    assert torch.equal(task.label(batch.tokens, batch.mask).targets, batch.targets)


def test_a_model_compiled_for_the_gpu_is_exact_and_accepted():
    compiled = rasp.compile(rasp.library.dyck2, "()[]", 8, device="auto")
    assert compiled("([])[)") == list("PPPTPF")
    assert rasp.check(compiled.model, compiled.task, n=400).accepted


def test_a_subclass_with_its_own_label_trains_in_a_graph():
    class Relabelled(rasp.Rasp):
        def label(self, tokens, mask=None):
            batch = super().label(tokens, mask)
            return replace(batch, targets=batch.targets.clamp(max=0))

    task = Relabelled(program="histogram", length=4)
    runs = train_together(task, *plan(task, None, {"steps": 100}), {0: None}, "auto")
    assert runs[0].record.accuracy == 1


def test_supervised_seeds_train_together_in_a_graph():
    task = rasp.Rasp(program="histogram", length=8, supervision=1.0)
    runs = train_together(task, *plan(task, None, {"steps": 300}), {0: None, 1: None}, "auto")
    assert all(rasp.check(run.model, task, n=400).heads.passed.all() for run in runs.values())
