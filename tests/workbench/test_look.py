"""One typed input, as a result and as a widget."""

import os
import shutil
import socket
import subprocess
import sys

import nbformat
import pytest
import torch
import transformers
from torch import nn

import probes
import workbench as wb

TEXT = "[ 1 0 1 ] 0 [ 1 ] 1 [ 1 1 1 ] 0 0 [ 0 1 ]"
Z = "encoder.blocks.0.attn.hook_z"


class Reverse(wb.Completion):
    length: int = 4
    symbols = ("a", "b", "<i>")

    def prompt(self, rng):
        return rng.choices(self.symbols, k=rng.randint(1, self.length))

    def solve(self, prompt):
        return prompt[::-1]


class Echo(wb.Task):
    """`^ x y | x y`, written by hand, with no `label`."""

    length: int = 2
    vocab, n_classes = ("0", "1", "2", "^", "|"), 5

    def draw(self, n, generator):
        items, mark = torch.randint(3, (n, 2), generator=generator), torch.ones(n, 1).long()
        tokens = torch.cat([3 * mark, items, 4 * mark, items], 1)
        return wb.Batch(tokens, torch.cat([-100 * mark.expand(n, 3), items, -100 * mark], 1))


class Labelled(Echo):
    def label(self, tokens, mask=None):
        targets = torch.full_like(tokens, -100)
        targets[:, 3:5] = tokens[:, 1:3]
        return wb.Batch(torch.cat([tokens[:, :4], tokens[:, 1:3]], 1), targets)


class Shifted(Echo):
    """Its targets are whatever tokens follow the `|`."""

    def label(self, tokens, mask=None):
        return wb.Batch(tokens, torch.nn.functional.pad(tokens[:, 4:], (3, 1), value=-100))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(2, 8), nn.Linear(8, 2)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=True)

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens)))


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_positions": 12, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 1.0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=5, bos_token_id=0, eos_token_id=0, **sizes)
    )


@pytest.fixture(scope="module")
def counting():
    return wb.load("counting-64-robust", device="cpu")


def test_a_look_has_the_models_own_numbers(counting):
    seen, batch = wb.look(counting.model, counting.task, TEXT), counting.task.encode(TEXT, "cpu")
    logits, cache = counting.model.run_with_cache(batch.tokens)
    assert seen.answers.target.tolist() == [2, 1, 3, 1] and seen.tokens[:2] == ("BoS", "[")
    assert seen.answers.predicted.tolist() == logits[0].argmax(-1).tolist()
    assert seen.answers.probability.tolist() == pytest.approx(
        logits[0].softmax(-1).amax(-1).tolist(), abs=1e-5
    )
    assert seen.attention["decoder L0H0"].allclose(
        cache["decoder.blocks.0.attn.hook_pattern"][0, 0], atol=1e-5
    )
    units, top = cache["encoder.blocks.0.mlp.hook_post"][0], seen.neurons.iloc[0]
    assert float(units[top.position, int(top.neuron.rpartition("N")[2])]) == pytest.approx(float(units.max()))
    assert seen.lens.predicted_name[-4:].tolist() == seen.answers.predicted_name.tolist()


@pytest.mark.parametrize(
    ("make", "name", "site", "choice"),
    [
        (gpt2, "L0H1", "transformer.h.0.attn:z", {"heads": 1}),
        (gpt2, "L1N{}", "transformer.h.1.mlp.act", {"neurons": None}),
        (Encoder, "L0N{}", "layer.linear2:input", {"neurons": None}),
        (
            lambda: wb.adapt(gpt2(), [3, 1], [4], [0, 2]),
            "L1H0",
            "module.transformer.h.1.attn:z",
            {"heads": 0},
        ),
    ],
)
def test_an_ablation_equals_that_of_probes_in_any_module(make, name, site, choice):
    torch.manual_seed(0)
    model, task, text = make().train(), wb.automata.Simulation(automaton="parity", length=8), "10110100"
    intact = wb.look(model, task, text)
    if "neurons" in choice:
        name = next(x for x in intact.neurons.neuron if x.startswith(name[:3]))
        choice = {"neurons": int(name[3:])}
    seen, kept = wb.look(model, task, text, name), []

    def keep(logits, _):
        kept.append(logits.softmax(-1).amax(-1)[0].tolist())
        return logits[:, 0, 0]

    effect = probes.ablate(model, task.encode(text, "cpu"), site, method="zero", metric=keep, **choice)
    assert seen.answers.predicted.tolist() == effect.predictions["edited"][0].tolist()
    assert seen.answers.probability.tolist() == pytest.approx(kept[1], abs=1e-5) != kept[0]
    assert model.training and not any(part._forward_hooks for part in model.modules())


@pytest.mark.parametrize(
    ("task", "typed", "prompt", "read"),
    [
        (Reverse(), "a <i>", "a <i> |", "a <i> | <i> a"),
        (Labelled(), "^ 1 2 |", "^ 1 2 |", "^ 1 2 | 1 2"),
        (Echo(), "^ 1 2 |", "^ 1 2 |", None),
        (Shifted(), "^ 1 2 |", "^ 1 2 |", None),
    ],
)
def test_a_prompt_without_its_answer_is_completed(task, typed, prompt, read):
    model, stop = gpt2(), getattr(task, "stop", None)
    seen = wb.look(model, task, typed)
    assert (
        seen.completion
        == task.decode(wb.generate(model, [task.tokenize(prompt)], 10 if stop else 2, stop=stop))[0]
    )
    assert seen.text == (read or f"{prompt} {seen.completion}")
    assert seen.answers.target.notna().all() == bool(read)
    assert "<i>" not in seen._repr_html_() + seen.plot().to_json()


@pytest.mark.parametrize("task", [Echo(), Shifted()])
def test_a_sampled_input_is_scored_by_the_answer_that_was_drawn(task):
    seen = wb.explore(model := gpt2(), task).look
    assert seen.answers.target_name.tolist() == list(seen.tokens[1:3])
    assert probes.capture(model, task.sample(1).tokens, seen.neurons.site[0])


def test_a_scratchpads_answers_are_those_of_the_text_that_is_shown():
    run = wb.load("parity-scratchpad", device="cpu")
    seen, batch = (
        wb.look(run.model, run.task, "1011010011010111", "L0H1"),
        run.task.encode("1011010011010111", "cpu"),
    )
    effect = probes.ablate(run.model, batch, "blocks.0.attn.hook_z", heads=1, method="zero")
    assert seen.answers.predicted.tolist() == effect.predictions["edited"][0, ::2].tolist()


def test_bad_input_gets_one_line(counting):
    parity = wb.load("parity-100", device="cpu")
    for run, text, ablate, cause in [
        (counting, "[ 2 ]", (), "unknown token '2'"),
        (counting, " ", (), "the input is empty"),
        (parity, "1" * 101, (), "reads at most 100"),
        (parity, "1", "L0H9", "unknown head or neuron 'L0H9'"),
        (parity, "1", "L0N128", "has no neuron 128"),
        (parity, torch.ones(3), (), "must be text"),
    ]:
        with pytest.raises(wb.InputError, match=cause) as refusal:
            wb.look(run.model, run.task, text, ablate)
        assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("name", wb.zoo().drop_duplicates(["study", "model"]).name)
def test_the_explorer_samples_inputs_that_a_shipped_model_gets_right(name):
    run = wb.load(name, device="cpu")
    explorer = wb.explore(run.model, run.task)
    first = explorer.look.text
    explorer.sample.click()
    assert explorer.look.text != first
    assert (explorer.look.answers.target == explorer.look.answers.predicted).mean() >= 0.75
    explorer.text.value = "<b>"
    assert "&lt;b&gt;" in explorer._error.value


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_types_an_input_and_ablates_a_head_in_jupyterlab(counting, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    code = 'import workbench as wb\nrun = wb.load("counting-64-robust")\nwb.explore(run.model, run.task)'
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel),
        tmp_path / "a.ipynb",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--IdentityProvider.token=test",
    ]
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "jupyterlab", *flags, *offline, "--LabApp.expose_app_in_browser=True"]
    effect = probes.ablate(counting.model, counting.task.encode(TEXT, "cpu"), Z, method="zero", heads=0)
    intact, ablated = ([*map(str, x[0].tolist())] for x in effect.predictions.values())
    assert intact != ablated
    with (
        subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | own, stderr=subprocess.PIPE, text=True
        ) as server,
        sync_playwright() as playwright,
    ):
        try:
            assert any("is running at" in line for line in server.stderr)
            page, outside = (
                playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
                [],
            )
            page.set_default_timeout(120_000)
            page.route(
                lambda url: "127.0.0.1" not in url,
                lambda route: (outside.append(route.request.url), route.abort()),
            )
            page.goto(f"http://127.0.0.1:{port}/lab/tree/a.ipynb?token=test")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
            )
            page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
            box, answers = page.get_by_placeholder("Type tokens"), page.locator("td.predicted")
            box.fill(TEXT)
            box.press("Enter")
            expect(page.locator(".widget-html code")).to_have_text(f"BoS {TEXT}", timeout=30_000)
            expect(answers).to_have_text(intact)
            page.get_by_role("button", name="encoder L0H0").click()
            expect(answers).to_have_text(ablated, timeout=30_000)
            page.screenshot(path=tmp_path / "explorer.png")
            assert outside == []
        finally:
            server.terminate()
            server.communicate(timeout=60)
