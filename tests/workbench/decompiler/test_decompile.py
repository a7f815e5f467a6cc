"""Planted programs come back, an untrained model gives none, and bad input is refused."""

import itertools
import json
import runpy
import subprocess
import sys

import pytest
import torch
from torch import nn

import workbench as wb
from workbench import rasp
from workbench.__main__ import main
from workbench.decompiler.algebra import expanded
from workbench.decompiler.code import Line
from workbench.decompiler.naming import flow_of
from workbench.decompiler.opening import rewritten
from workbench.decompiler.running import Execution
from workbench.decompiler.sampling import inputs_for
from workbench.models.affine import concat
from workbench.models.builder import Builder
from workbench.subject import Subject

NAMES = ("'''\nraise SystemExit  # {0}", "<b>&</b>", '"""\\')
QUICK = {"effort": 0.05}


def rotated(model):
    """The same function, with no variable along an axis of the stream."""
    size = model.cfg.d_model
    turn = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0)).double()).Q
    weights = {}
    for name, weight in model.state_dict().items():
        leaf, turn = name.rpartition(".")[2], turn.to(weight)
        writes, reads = ("W_E", "W_pos", "W_O", "b_O", "W_out", "b_out"), ("W_Q", "W_K", "W_V", "W_in", "W_U")
        weights[name] = weight @ turn if leaf in writes else turn.T @ weight if leaf in reads else weight
    return model.cfg.build(weights=weights)


class Labelled(wb.Task):
    def draw(self, n, generator):
        return self.label(torch.randint(len(self.vocab), (n, self.length), generator=generator))


class Previous(Labelled):
    length: int = 6
    vocab, n_classes = NAMES, 3

    def label(self, tokens, mask=None):
        return wb.Batch(tokens, nn.functional.pad(tokens[:, :-1], (1, 0), value=-100), mask=mask)

    def name_class(self, number):
        return NAMES[number]


def previous_token_model(wrong_at=None):
    """One head reads the previous token, or at `wrong_at` the first. Another does next to nothing."""
    builder, looks_at = Builder(3, 6), torch.eye(6).roll(-1, 1)
    if wrong_at:
        looks_at[wrong_at] = torch.eye(6)[0]
    token, place = builder.store("token", builder.token()), builder.store("place", builder.position())
    before = builder.store("before", builder.attend(0, place @ (20 * looks_at), place, token))
    idle = builder.store("idle", builder.attend(0, token, token, token))
    return rotated(builder.build(10 * before + 0.1 * idle, causal=True, device="cpu"))


class Balance(Labelled):
    length: int = 9
    vocab, n_classes = ("down", "stay", "leap"), 3

    def label(self, tokens, mask=None):
        return wb.Batch(tokens, torch.tensor([-1, 0, 2])[tokens].cumsum(1).sign() + 1, mask=mask)


class Parity(Labelled):
    length: int = 8
    vocab, n_classes = ("0", "1"), 2

    def label(self, tokens, mask=None):
        return wb.Batch(tokens, tokens.cumsum(1) % 2, mask=mask)


def balance_model():
    builder = Builder(3, 9)
    token = builder.store("token", builder.token())
    mean = builder.store("mean", builder.attend(0, 0 * token, token, token @ [-1.0, 0, 2]))
    model = builder.build(mean @ [-100.0, 0, 100] + [0, 5.0, 0], causal=True, device="cpu")
    weights = {name: weight for name, weight in model.state_dict().items() if "W_pos" not in name}
    return rotated(model.cfg.replace(positions="none").build(weights=weights))


@pytest.fixture(scope="module")
def previous():
    return wb.decompile(previous_token_model(), Previous(), **QUICK)


def test_a_planted_head_is_named_and_an_idle_one_is_cut(previous):
    assert (previous.terms, previous.named, previous.agreement, previous.selects) == (3, True, 1, 1)
    assert "previous = select(indices, indices, k == q - 1)" in str(previous) and "# L0H0" in str(previous)
    assert previous.ladder["terms"].is_monotonic_increasing and previous.rung(-1).selects == 2


def test_a_planted_mistake_survives_and_is_spelt_out():
    model = previous_token_model(wrong_at=4)
    program = wb.decompile(model, Previous(), **QUICK)
    assert "k == 0 if q == 4 else k == q - 1" in str(program)
    checked = program.verify(model, Previous())
    # The first and the fourth token differ in two inputs of three.
    assert (checked.method, checked.inputs, checked.disagreements) == ("exhaustive", 3**6, 0)
    assert checked.mistakes == checked.mistakes_matched == 2 * 3**5


def test_verify_finds_where_another_model_differs(previous):
    checked = previous.verify(previous_token_model(wrong_at=4), Previous())
    assert (checked.disagreements, checked.mistakes_matched, checked.lengths) == (2 * 3**5, 0, (6, 6))
    assert (checked.examples.tokens[:, 0] != checked.examples.tokens[:, 3]).all()


def test_a_weighted_mean_is_named_and_checked_by_symmetry():
    model, task = balance_model(), Balance(length=30)
    program = wb.decompile(model, Balance(), **QUICK)
    assert program.named and "{'down': -1, 'leap': 2}" in str(program)
    texts = list(itertools.product(Balance.vocab, repeat=4))
    wanted = Balance().encode([" ".join(text) for text in texts], "cpu").targets
    assert [list(map(int, rasp.from_program(program)(text))) for text in texts] == wanted.tolist()
    # Past the length that it was fitted at, its steps are not quite the model's.
    checked, batch = program.verify(model, task), task.sample(500, device="cpu")
    assert checked.method == "symmetry" and checked.disagreements > 0
    assert (program.predict(batch.tokens) != model(batch.tokens).argmax(-1)).any()
    assert program.verify(model, Balance(length=14)).disagreements == 0


def test_a_search_finds_a_disagreement_that_sampling_misses():
    class Rising(Balance):
        def label(self, tokens, mask=None):
            is_asked = (torch.arange(self.length) == self.length - 1) & ((tokens == 2).sum(1, True) > 20)
            return wb.Batch(tokens, super().label(tokens).targets.where(is_asked, -100))

    program, other = wb.decompile(balance_model(), Balance(), **QUICK), balance_model()
    # Only a mean over 1.3, from almost nothing but `leap`, reaches this class.
    other.unembed.W_U.data[:, 1], other.unembed.b_U.data[1] = 2 * other.W_U.data[:, 2], -130
    checked = program.verify(other, Rising(length=50))
    assert (checked.method, checked.disagreements) == ("sampling", 0) and checked.found > 0
    assert ((checked.examples.tokens == 2).sum(1) > 32).all()


def test_rasp_from_a_named_program_compiles(previous):
    compiled = rasp.compile(rasp.from_program(previous), NAMES, 4, device="cpu")
    texts = list(itertools.product(NAMES, repeat=4))
    assert [tuple(answers[1:]) for answers in compiled.run(texts)] == [text[:-1] for text in texts]
    with pytest.raises(rasp.Refused, match="T1"):
        rasp.from_program(previous.rung(-1))


def test_the_saved_program_needs_only_numpy_and_keeps_names_as_text(previous, tmp_path):
    previous.save(tmp_path / "saved")
    script = (
        "import sys, json, program; assert not {'torch', 'workbench'} & set(sys.modules);"
        "print(json.dumps([program.VOCAB, program.run([2, 0, program.VOCAB[1], 1]).tolist()[1:]]))"
    )
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "saved", capture_output=True)
    assert json.loads(printed.stdout) == [list(NAMES), [2, 0, 1]]
    with pytest.raises(ValueError, match="from 1 to 6 tokens"):
        runpy.run_path(str(tmp_path / "saved/program.py"))["run"]([0] * 7)
    (tmp_path / "program.py").write_text("mine")
    with pytest.raises(wb.InputError, match="something other"):
        previous.save(tmp_path)


def test_names_stay_text_in_figures_and_notebooks(previous, tmp_path):
    whole = previous.rung(-1)
    ticks = [text for axis in whole.plot().select_yaxes() for text in axis.ticktext]
    assert "&lt;b&gt;&amp;&lt;/b&gt;" in ticks and "<b>" not in whole._repr_html_()
    whole.export(tmp_path / "table.html", what="T1")
    assert "<b>&</b>" in (tmp_path / "table.csv").read_text("utf-8")


def test_predict_skips_padding_on_either_side(previous):
    tokens, mask = torch.tensor([[9, 2, 0, 1], [2, 0, 1, 9]]), torch.tensor([[0, 1, 1, 1], [1, 1, 1, 0]])
    answers = previous.predict(tokens, mask)
    assert (
        answers[0, 2:].tolist() == answers[1, 1:3].tolist() == [2, 0] and (answers[mask == 0] == -100).all()
    )


@pytest.mark.parametrize(
    ("tokens", "mask", "cause"),
    [([[0] * 7], None, "cover 6"), ([[0, 3]], None, "3"), ("abc", None, "integers"), ([[0]], [[0]], "mask")],
)
def test_predict_refuses_what_the_program_cannot_read(previous, tokens, mask, cause):
    with pytest.raises(wb.InputError, match=cause):
        previous.predict(tokens, mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_an_adapted_model_is_read_and_comes_back_as_it_was(dtype):
    class Shorter(Previous):
        length: int = 5

    inner = previous_token_model().to(dtype).train()
    before = {name: weight.clone() for name, weight in inner.state_dict().items()}
    model, batch = (
        wb.adapt(inner, [2, 0, 1], prefix=[1], classes=[2, 0, 1]),
        Shorter().sample(50, device="cpu"),
    )
    assert wb.decompile(model, Shorter(), **QUICK).predict(batch.tokens)[:, 1:].equal(batch.targets[:, 1:])
    assert inner.training and all(x.equal(before[name]) for name, x in inner.state_dict().items())
    assert all(weight.grad is None and weight.dtype == dtype for weight in inner.parameters())


def test_a_count_that_is_decoded_becomes_one_table(tmp_path):
    builder = Builder(2, 8)
    token, place = builder.store("token", builder.token()), builder.store("place", builder.position())
    mean = builder.store("mean", builder.attend(0, 0 * token, token, token[1]))
    odd = [(n, ones) for n in range(1, 9) for ones in range(1, n + 1, 2)]
    # Three units make a peak at one odd count, at one position.
    units = [n * mean - ones - side - 20 * (1 - place[n - 1]) for n, ones in odd for side in (-1, 0, 1)]
    peaks = builder.store("odd", builder.relu(0, concat(*units), [[1.0], [-2.0], [1.0]] * len(odd)))
    model = builder.build(peaks @ [-9.0, 9.0] + [9.0, 0], causal=True, device="cpu")
    program, batch = wb.decompile(rotated(model), Parity(), **QUICK), Parity().sample(200, device="cpu")
    assert "lookup(indices, count(mean_tokens, '1'), T1)" in str(program)
    program.save(tmp_path)
    saved = runpy.run_path(str(tmp_path / "program.py"))["run"](batch.tokens.numpy())
    assert saved.tolist() == program.predict(batch.tokens).tolist() == batch.targets.tolist()


@pytest.mark.parametrize(
    "name",
    [
        name if name == "histogram" else pytest.param(name, marks=pytest.mark.slow)
        for name in rasp.library.PROGRAMS
    ],
)
def test_a_compiled_program_comes_back(name):
    source, symbols = rasp.library.PROGRAMS[name], rasp.library.BRACKETS.get(name, "abc")
    compiled = rasp.compile(source, symbols, 4, device="cpu")
    program = wb.decompile(rotated(compiled.model), compiled.task, agreement=1, effort=0.25)
    assert program.selects <= len(source.layout.heads) and program.terms < program.ladder["terms"].iloc[-1]
    texts = [text for n in range(1, 5) for text in itertools.product(symbols, repeat=n)]
    for text, answers in zip(texts, program.predict(*compiled.encode(texts)).tolist(), strict=True):
        assert [compiled.classes[number] for number in answers[1 : len(text) + 1]] == source(text)


def test_a_mean_over_the_whole_sequence_can_be_a_key():
    builder = Builder(3, 6)
    token = builder.store("token", builder.token())
    mean = builder.store("mean", builder.attend(0, 0 * token, token, token))
    again = builder.store("again", builder.attend(1, token, mean + token, token))
    model = builder.build(again, causal=False, device="cpu")
    code, frame = rewritten(Subject.of(model, Previous()))
    cases = frame.cases(Subject.of(model, Previous()), Previous().sample(20, device="cpu"))
    flat = expanded(code.changed({"L0H0.S": Line("select", "L0H0")}))
    flow = flow_of(Execution(flat, cases.inputs), "L1H0.S", "L0H0(tokens)", "one")
    torch.testing.assert_close(flow[:, 0], 5 * cases.inputs.tokens.flatten().bincount().to(flow) / 6)


def small(**changes):
    sizes = {"d_vocab": 3, "n_ctx": 6, "n_layers": 1, "n_heads": 2, "d_model": 16, "device": "cpu"}
    return wb.TransformerConfig(**sizes | changes).build(0)


def test_an_untrained_model_has_no_short_program():
    program = wb.decompile(small(), Previous(), **QUICK)
    assert "no short program found" in str(program).lower() and "agreement" in str(program)
    assert len(program.ladder) > 2 and program.ladder["agreement"][0] < 0.5 < program.agreement


def test_a_model_that_only_echoes_its_token_has_learned_nothing():
    builder, task = Builder(2, 3), Parity(length=3)
    echo = builder.build(builder.store("token", builder.token()), causal=True, device="cpu")
    program = wb.decompile(echo, task, effort=0.01)
    assert wb.accuracy(echo, task) > 0.6 and program.agreement == 1 and "a guess" in program.doubt


def test_a_fixed_data_set_is_scored_on_rows_that_the_search_does_not_see(tmp_path):
    rows = (f"{' '.join(text)},{text[0]}" for text in itertools.product("abc", repeat=4))
    (tmp_path / "first.csv").write_text("\n".join(["input,output", *rows]))
    task = wb.Examples(tmp_path / "first.csv", test_share=0.5)
    subject = Subject.of(small(d_vocab=len(task.vocab), d_vocab_out=task.n_classes), task)
    floor, fresh, hard = inputs_for(*rewritten(subject), subject, 0.99, budget=1)
    seen, scored = (
        {tuple(row) for part in parts for row in part.inputs.tokens.tolist()}
        for parts in ((floor.drawn, floor.hard), (fresh, hard))
    )
    assert len(scored) > 10 and len(seen) > 10 and not seen & scored


def test_a_seed_fixes_the_program():
    first, second = (wb.decompile(small(), Previous(), 0.5, seed=3, effort=0.01) for _ in range(2))
    assert first.ladder.equals(second.ladder) and first.listing() == second.listing()


def hooked():
    model = small()
    model.add_hook("blocks.0.hook_attn_out", lambda x, hook: 0 * x)
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: wb.GRUConfig(d_vocab=3, d_model=4).build(0), "recurrent.*wb.diagnose"),
        (lambda: nn.Embedding(3, 3), "cannot be converted.*wb.import_model"),
        (lambda: small(n_heads=40, d_head=1), "40 heads.*at most 32.*find_circuit"),
        (lambda: small(d_model=512), "weights.*at most 3,000,000"),
        (hooked, "hook"),
    ],
)
def test_other_models_are_refused(model, cause):
    with pytest.raises(wb.InputError, match=cause):
        wb.decompile(model(), Previous())


@pytest.mark.parametrize("agreement", [0, 99, "all", float("nan")])
def test_an_agreement_must_be_a_share(agreement):
    with pytest.raises(wb.InputError, match="share"):
        wb.decompile(small(), Previous(), agreement)


def test_a_diagnosis_holds_the_program_or_says_what_to_call(tmp_path):
    found = wb.diagnose(previous_token_model(), Previous())
    assert found.results["program"].named and "k == q - 1" in found.results["program"].to_json()["listing"]
    run = wb.load("parity-100")
    with pytest.raises(KeyError, match=r"call wb\.decompile"):
        wb.Diagnosis(subject=type(found.subject).of(run.model, run.task)).results["program"]


def test_the_command_prints_saves_and_shows_progress(tmp_path, capsys):
    torch.save(previous_token_model().state_dict(), tmp_path / "model.pt")
    given = [str(tmp_path / "model.pt"), "--task", f"{__file__}:Previous", "--no-norm", "--attn-scale", "1"]
    main(["decompile", *given, "--effort", "0.05", "--out", str(tmp_path / "out")])
    printed = capsys.readouterr()
    assert "k == q - 1" in printed.out and "differ on 0 of all 729" in printed.out
    assert "cutting" in printed.err and "cutting" not in printed.out
    assert runpy.run_path(str(tmp_path / "out/program.py"))["run"]([1, 2, 0])[1:].tolist() == [1, 2]
