"""The circuit search, head roles and attribution, on models whose wiring was put there."""

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

import probes
import workbench as wb
from benchmarks import wiring
from workbench.automata.experiments.planted import rotated
from workbench.models.builder import Builder

VALUES, LENGTH, SHARP = 12, 8, 30
PLACES = np.eye(LENGTH)
INDUCTION = {
    ("embed", "L0H0", "v"),
    ("L0H0", "L1H0", "k"),
    ("embed", "L1H0", "q"),
    ("embed", "L1H0", "v"),
    ("L1H0", "logits", ""),
}


def start():
    b = Builder(VALUES, LENGTH)
    return b, b.store("token", b.token()), b.store("place", b.position())


def built(b, logits, **settings):
    return rotated(wiring.with_unread_heads(b.build(logits, device="cpu", **settings), 0), 0).float()


def induction(twins=1, second=1.0):
    """The token before, then the token that followed this one."""
    b, token, place = start()
    before = b.store("before", b.attend(0, SHARP * place @ np.eye(LENGTH, k=-1), place, token))
    out = b.subspace("out", VALUES)
    for size in (1, second)[:twins]:
        b.write(out, size * b.attend(1, SHARP * token, before - place[0] @ np.ones((1, VALUES)), token))
    return built(b, 20 * out)


def repeats(seed, n=200):
    """Four distinct tokens, twice. Every sequence has the same induction pattern."""
    first = torch.rand(n, VALUES, generator=torch.Generator().manual_seed(seed)).argsort(1)[:, :4]
    return wb.Batch(first.repeat(1, 2), pad(first[:, 1:], (4, 1), value=-100))


def draws(n=200, values=VALUES):
    return torch.randint(values, (2, n, LENGTH), generator=torch.Generator().manual_seed(0))


def roles(circuit):
    return {row.node: row.role for row in circuit.nodes.itertuples() if row.role}


@pytest.fixture(scope="module")
def circuit():
    return probes.find_circuit(induction(), repeats(0), repeats(1))


def test_induction_is_found_with_its_roles_and_controls(circuit):
    assert wiring.kept_edges(circuit) == INDUCTION
    assert roles(circuit) == {"L0H0": "previous token", "L1H0": "induction"}
    assert circuit.nodes.set_index("node").loc["L1H0", "writes"] == "copies"
    assert circuit.edges["constant"].equals(circuit.edges["sender"] == "pos")
    assert circuit.faithfulness == pytest.approx(1, abs=1e-3)
    controls = circuit.table[1:].groupby("condition")["faithfulness"].median()
    assert controls.to_dict() == pytest.approx({"random circuit": 0, "without the circuit": 0}, abs=0.01)
    assert circuit.alternatives == ()
    assert "5 of the 42 edges" in str(circuit)


def test_a_score_is_what_patching_that_path_loses(circuit):
    model, base, source = induction(), repeats(0), repeats(1)

    def divergence(logits):
        wanted = model(base.tokens)[:, 4:7].log_softmax(-1).detach()
        return float((wanted.exp() * (wanted - logits[:, 4:7].log_softmax(-1))).sum().detach())

    for edge in circuit.kept.itertuples():
        patched = probes.patch_path(model, base, source, edge.sender, edge.receiver, edge.input)
        assert edge.score == pytest.approx(divergence(patched) / divergence(model(source.tokens)), abs=0.05)


@pytest.mark.parametrize(
    "metric",
    ["agreement", "accuracy", "loss", lambda logits, targets: logits[:, 5].gather(1, targets[:, 5:6])[:, 0]],
)
def test_every_metric_finds_it(metric):
    assert (
        wiring.kept_edges(probes.find_circuit(induction(), repeats(0), repeats(1), metric=metric))
        == INDUCTION
    )


def test_integrated_gradients_rank_it_first():
    found = probes.find_circuit(induction(), repeats(0), repeats(1), trials=20)
    assert (found.method, wiring.kept_edges(found)) == ("EAP-IG", INDUCTION)


def test_one_target_a_sequence_is_for_its_last_token():
    base, source = (repeats(seed).tokens[:, :6] for seed in (0, 1))
    assert (
        wiring.kept_edges(probes.find_circuit(induction(), base, source, repeats(0).targets[:, 5]))
        == INDUCTION
    )


@pytest.mark.parametrize("second", [1, 0.2])
def test_redundant_heads_are_alternatives(second):
    found = probes.find_circuit(induction(2, second), repeats(0), repeats(1))
    assert found.alternatives == (("L1H0", "L1H1"),)
    assert roles(found) == {"L0H0": "previous token", "L1H0": "induction", "L1H1": "induction"}
    assert {"<b>L1H0</b> <i>or L1H1</i><br>induction"} < {
        note.text for note in found.plot().layout.annotations
    }


def test_the_direct_effects_add_up_to_the_change_in_the_logit_difference():
    found = probes.find_circuit(induction(2, 0.25), repeats(0), repeats(1))
    effects = found.nodes.set_index("node")["logit"]
    # The answer gains 20, and the source's answer loses 20.
    assert effects[["L1H0", "L1H1"]].tolist() == pytest.approx([40, 10], abs=0.01)
    assert effects.drop(["L1H0", "L1H1"]).abs().max() < 0.01
    assert "L1H0 writes 80%" in found.plot("attribution").layout.title.text


def one_head(role):
    b, token, place = start()
    odd = np.random.default_rng(0).permutation(LENGTH)
    query, key = {
        "fixed offset": (place @ np.eye(LENGTH, k=-3), place),
        "mirror": (place @ PLACES[::-1].copy(), place),
        "uniform mean": (0, 0),
        "attends to one token": (1, token[3]),
        "duplicate token": (token, token),
        "": (place @ PLACES[odd], place),
    }[role]
    value = place if role in ("attends to one token", "duplicate token") else token
    mixed = b.store("mixed", b.attend(0, SHARP * query, key, value))
    return built(b, mixed @ np.random.default_rng(1).normal(0, 10, (value.width, 2)), causal=False)


@pytest.mark.parametrize(
    "role", ["fixed offset", "mirror", "uniform mean", "attends to one token", "duplicate token", ""]
)
def test_a_planted_pattern_gets_its_role_and_any_other_gets_none(role):
    found = probes.find_circuit(one_head(role), *draws(values=6))
    assert found.nodes.set_index("node").loc["L0H0", ["kept", "role"]].tolist() == [True, role]


def test_a_head_that_only_resembles_a_role_has_none():
    """Nine tenths of its attention is on the previous token, and the answer is in the rest."""
    b, token, place = start()
    scores = (
        SHARP * np.eye(LENGTH, k=-1) + (SHARP - 2.2) * PLACES[np.random.default_rng(0).permutation(LENGTH)]
    )
    both = b.store("both", b.attend(0, place @ scores, place, token))
    before = b.store("before", b.attend(0, SHARP * place @ np.eye(LENGTH, k=-1), place, token))
    found = probes.find_circuit(
        built(b, 200 * (both - 0.9 * before), causal=False), *draws(), output=[2, 3, 4, 5]
    )
    assert found.nodes.set_index("node").loc["L0H0", "kept"]
    assert roles(found).get("L0H0") != "previous token"


@pytest.mark.parametrize(("sign", "role"), [(1, "copies"), (-1, "suppresses")])
def test_a_head_with_no_simple_pattern_is_named_by_what_it_writes(sign, role):
    b, token, place = start()
    mixed = b.store("mixed", b.attend(0, SHARP * place @ PLACES[[5, 3, 7, 2, 6, 1, 4, 0]], place, token))
    model = built(b, sign * 10 * mixed + np.linspace(0, 5, VALUES), causal=False)
    assert roles(probes.find_circuit(model, *draws())) == {"L0H0": role}


def test_an_mlp_opens_into_the_neurons_that_are_read():
    b, token, _ = start()
    units = b.store("units", b.relu(0, token))
    found = probes.find_circuit(built(b, 10 * units[[2, 4]] - np.array([0, 5])), *draws(values=6))
    neurons = found.neurons("L0MLP")
    assert sorted(neurons["neuron"][neurons["kept"]]) == [2, 4]
    assert neurons["score"][:2].sum() == pytest.approx(1, abs=1e-3)
    with pytest.raises(ValueError, match="which has L0MLP"):
        found.neurons("L0H0")


@pytest.mark.parametrize("made", ["RASP", "scan"])
def test_compiled_and_constructed_models_give_their_wiring(made):
    if made == "RASP":
        compiled = wb.rasp.compile(wb.rasp.library.sort, "abcd", 5, device="cpu")
        model, task = compiled.model, compiled.task
    else:
        task = wb.automata.Simulation("C3", 4)
        model = wb.automata.construct(task.automaton, made, 4, "cpu")
    model, pairs = wiring.with_unread_heads(model, 0), wiring.pairs_of(task, 100, 0)
    assert wiring.kept_edges(probes.find_circuit(rotated(model, 0), *pairs)) == wiring.true_edges(
        model, *pairs
    )


@pytest.mark.parametrize("seed", range(3))
def test_an_untrained_model_has_no_circuit(seed):
    found = probes.find_circuit(induction().cfg.build(seed), repeats(0), repeats(1))
    assert not found.edges["kept"].any() and not found.nodes["kept"].any()
    assert found.summary().startswith("There is no circuit")
    assert not found.plot().data


def test_bases_may_all_have_one_answer():
    base, source = (repeats(seed, 2000).tokens[:, :5] for seed in (0, 1))
    base, source = base[base[:, 1] == 3][:100], source[source[:, 1] != 3][:100]
    targets = base[:, 1].index_fill(0, torch.tensor(0), 4)
    assert wiring.kept_edges(probes.find_circuit(induction(), base, source, targets)) == INDUCTION


def test_padding_changes_no_circuit(circuit):
    def padded(batch):
        shift = torch.arange(len(batch))[:, None] % 3
        order = (torch.arange(LENGTH + 2) - shift) % (LENGTH + 2)
        parts = (
            (batch.tokens, 5),
            (batch.targets, 1),
            (torch.ones_like(batch.tokens, dtype=torch.bool), False),
        )
        tokens, targets, mask = (pad(x, (0, 2), value=value).gather(1, order) for x, value in parts)
        return wb.Batch(tokens, targets, mask=mask)

    found = probes.find_circuit(induction(), padded(repeats(0)), padded(repeats(1)))
    assert (wiring.kept_edges(found), roles(found)) == (INDUCTION, roles(circuit))
    assert found.kept["score"].tolist() == pytest.approx(circuit.kept["score"].tolist(), abs=1e-4)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_the_model_comes_back_as_it_was(subject, mode):
    model, (base, source) = subject.model.train(), draws(24, 7)

    def state():
        hooks = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return hooks, [(w.requires_grad, w.grad, w.tolist()) for w in model.parameters()]

    def first_logit(logits, _):
        return logits[:, -1, 0]

    before = state()
    with mode():
        found = probes.find_circuit(model, base.clone(), source.clone(), metric=first_logit, trials=4)
    assert state() == before and found.edges["kept"].any()
    model.eval()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"source": repeats(1)[:50]}, "same shape"),
        (
            {"source": wb.Batch(repeats(1).tokens, repeats(1).targets, mask=repeats(1).tokens > 0)},
            "same position",
        ),
        ({"source": repeats(0)}, "same answers on base and source"),
        ({"source": repeats(0).tokens.index_fill(1, torch.tensor(7), 0)}, "same answers on base and source"),
        ({"base": repeats(0)[:1], "source": repeats(1)[:1]}, "at least two"),
        ({"keep": 99}, "at most 1"),
        ({"metric": "kld"}, "one of kl, agreement"),
        ({"base": repeats(0).tokens, "metric": "accuracy"}, "needs targets"),
    ],
)
def test_bad_input_is_refused_with_the_cause(changes, cause):
    with pytest.raises(ValueError, match=cause):
        probes.find_circuit(induction(), **{"base": repeats(0), "source": repeats(1)} | changes)
