"""Training on prompts, generating, looking and comparing, on the accelerator."""

import pytest

import workbench as wb

pytestmark = pytest.mark.gpu


class Reverse(wb.Completion):
    length: int = 3
    symbols = "abc"

    def prompt(self, rng):
        return rng.choices(self.symbols, k=rng.randint(1, self.length))

    def solve(self, prompt):
        return prompt[::-1]


def test_failures_are_real_and_predictions_come_back_on_the_device():
    task = Reverse()
    model = wb.train(task, {"d_model": 16, "n_layers": 1}, {"steps": 10}, progress=False).model
    found, batch = wb.find_failures(model, task, effort=0.02), task.sample(8)
    examples = found.examples.to(batch.tokens.device)
    assert ((task.answer(model, examples) != examples.targets) & (examples.targets >= 0)).any(1).all()
    assert ((found.predict(batch.tokens, batch.mask) >= 0) == (batch.targets >= 0)).all()


def test_the_everyday_jobs_give_what_they_give_on_the_cpu():
    task, recipe = Reverse(), {"steps": 30, "checkpoints": [7], "curriculum": "fixed", "start_length": 2}
    run = wb.train(task, {"d_model": 16, "n_layers": 1}, recipe, progress=False)
    assert wb.compare(run, checkpoints=True).table.step.tolist() == [0, 7, 30]
    twin = run.model.cfg.replace(device="cpu").build(weights=run.model.state_dict())
    batch = task.encode(["a b c", "b"])
    there, here = (task.decode(wb.generate(model, batch, stop=task.stop)) for model in (run.model, twin))
    assert there == here
    there, here = (wb.look(model, task, "a b", ["L0H1", "L0N3"]) for model in (run.model, twin))
    assert there.answers.probability.tolist() == pytest.approx(here.answers.probability.tolist(), abs=1e-3)
