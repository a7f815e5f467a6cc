import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import workbench as wb
from workbench import binding
from workbench.binding.chapter import chapter, run_chapter
from workbench.binding.diagnosis import measure
from workbench.binding.rules import BIND_NEXT, NO_UPDATE, SHIFT
from workbench.binding.splits import fit_and_test
from workbench.binding.states import random_rotation
from workbench.binding.surgery import AT_ONCE
from workbench.findings import Figure
from workbench.subject import Subject

# Four digits keep the constructions quick, and leave hundreds of test sequences.
COPY, REVERSE = (binding.Binding(operation=operation, length=4) for operation in ("copy", "reverse"))
PLANTED = [(COPY, "left-to-right", "right-to-left"), (REVERSE, "right-to-left", "left-to-right")]


class Plain(nn.Module):
    """A construction's weights in torch's own GRUs. `how` is the way to each sequence's last state."""

    def __init__(self, built, how):
        super().__init__()
        self.decoder, self.encoder = nn.GRU(1, 40), nn.GRU(10, 40, batch_first=True)
        for own, layer in ((self.encoder, built.encoder), (self.decoder, built.decoder)):
            theirs = layer.W_ih, layer.W_hh, layer.b_ih, layer.b_hh
            own.load_state_dict(dict(zip(own.state_dict(), theirs, strict=True)))
        self.embed, self.dropout = nn.Embedding.from_pretrained(torch.eye(10)), nn.Dropout(0.5)
        self.W_U, self.how = nn.Parameter(built.unembed.W_U.detach().cpu().clone()), how

    def encode(self, x, mask):
        if self.how == "gathered":
            return self.encoder(x)[0][range(len(x)), mask.sum(1) - 1]
        packed = nn.utils.rnn.pack_padded_sequence(x, mask.sum(1).cpu(), True, enforce_sorted=False)
        return self.encoder(packed)[1][0]

    def forward(self, tokens, mask):
        state = self.encode(self.dropout(self.embed(tokens)), mask)
        return self.decoder(state.new_zeros(*tokens.T.shape, 1), state[None])[0].transpose(0, 1) @ self.W_U


class Turned(Plain):
    """A loop over the digits, whose state is held in another basis."""

    def __init__(self, built, turn):
        super().__init__(built, "looped")
        cell = nn.GRUCell(10, 40)
        cell.load_state_dict({name.removesuffix("_l0"): x for name, x in self.encoder.state_dict().items()})
        self.encoder, self.turn, self.held = cell, turn, nn.Identity()

    def encode(self, x, mask):
        state = x.new_zeros(len(x), 40)
        for digit, real in zip(x.unbind(1), mask.unbind(1), strict=True):
            state = self.held(self.encoder(digit, state @ self.turn.T) @ self.turn).where(
                real[:, None], state
            )
        return state @ self.turn.T


@pytest.mark.parametrize(("task", "planted", "wrong"), PLANTED)
@pytest.mark.parametrize("every_state", [False, True])
def test_substitution_works_with_the_planted_roles_alone(task, planted, wrong, every_state):
    schemes = [planted, wrong, "bidirectional"]
    result = binding.decompose(binding.construct(task), task, schemes, every_state=every_state)
    assert result.best.scheme == planted
    assert result[planted].substitution_accuracy == 1
    # Nine sequences in ten have the full length, and there the two schemes agree.
    assert result[wrong].substitution_accuracy < 0.91


@pytest.mark.parametrize(("task", "own", "other"), [(COPY, BIND_NEXT, SHIFT), (REVERSE, SHIFT, BIND_NEXT)])
def test_each_construction_follows_its_own_rule(task, own, other):
    rules = binding.try_update_rules(binding.construct(task), task)
    accuracy = rules.overall.set_index("rule")["accuracy"]
    assert accuracy[own] == 1
    assert max(accuracy[other], accuracy[NO_UPDATE]) < 0.3
    assert (rules.bind_next, rules.shift) == (accuracy[BIND_NEXT], accuracy[SHIFT])
    errors = rules.overall.set_index("rule")["error"]
    assert (errors[own], errors[NO_UPDATE]) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize(("task", "planted", "wrong"), PLANTED)
def test_surgery_needs_the_planted_roles(task, planted, wrong):
    model = binding.construct(task)
    surgery = binding.swap_filler(model, task, planted)
    assert surgery.success == surgery.overall.set_index("edit")["accuracy"][AT_ONCE] == 1
    assert surgery.control < 0.1
    assert binding.swap_filler(model, task, "bag-of-words").success < 0.3


def test_the_random_edit_is_the_swap_turned(monkeypatch):
    turn = random_rotation(torch.empty(40), seed=0)
    torch.testing.assert_close(turn @ turn.T, torch.eye(40))
    monkeypatch.setattr(
        "workbench.binding.surgery.random_rotation", lambda like, seed: torch.eye(40).to(like)
    )
    assert binding.swap_filler(binding.construct(COPY), COPY, "left-to-right").control == 1


def test_experiments_fit_on_training_sequences_and_score_on_unseen_ones():
    batch, held_out = fit_and_test(Subject(binding.construct(COPY), COPY))
    assert torch.equal(batch.tokens[~held_out], COPY.sequences("train", 10_000).tokens)
    assert torch.equal(batch.tokens[held_out], COPY.sequences("test", 2_000).tokens)


def test_a_seed_picks_other_sequences_of_the_same_lengths_and_effort_their_number():
    task = binding.Binding(operation="copy")
    (first, held_out), (other, _) = (fit_and_test(Subject(None, task, seed, 0.5)) for seed in (0, 1))
    assert (len(first), held_out.sum()) == (6000, 1000)
    assert first.mask.equal(other.mask) and (first.tokens != other.tokens).any(1).float().mean() > 0.9
    assert len(other.tokens.where(other.mask, -1).unique(dim=0)) == 6000


@pytest.mark.parametrize(("task", "planted", "wrong"), PLANTED)
def test_redrawing_undoes_a_change_of_basis(task, planted, wrong):
    model = binding.construct(task)
    turn = random_rotation(torch.empty(40), seed=0)
    drawn = binding.redraw(wb.adapt(Turned(model, turn), streams="held"), task, "3 1 4")
    expected = torch.zeros(4, 10)
    expected[range(3), [3, 1, 4] if task is COPY else [4, 1, 3]] = 1
    assert (drawn.scheme, drawn.accuracy) == (planted, 1)
    torch.testing.assert_close(drawn.unbound[-1], expected, atol=0.02, rtol=0)


def test_the_constructed_gate_is_rebuilt_from_places_and_not_from_a_bag():
    model = binding.construct(COPY)
    before = model.encoder.W_hh.clone()
    result = binding.rebuild_gate(model, COPY, ["left-to-right", "bag-of-words"])
    places, bag = result.table.to_dict("records")
    assert (places["rank"], places["accuracy"], result.intact) == (4, 1, 1)
    assert max(places["control"], bag["accuracy"], result.removed) < 0.2
    assert torch.equal(model.encoder.W_hh, before)


def test_the_diagnosis_names_the_roles_and_forecasts_the_answers():
    diagnosis = wb.diagnose(binding.construct(REVERSE), REVERSE)
    printed = json.loads(json.dumps(diagnosis.to_json(), allow_nan=False))
    assert (printed["format_version"], printed["mechanism"]) == (1, "right-to-left")
    assert (printed["study"], printed["site"], printed["accuracy"]) == ("binding", "hook_encoding", 1)
    assert list(printed["schemes"][0]) == [
        "scheme",
        "d_role",
        "n_parameters",
        "error",
        "substitution_accuracy",
    ]
    left_padded = torch.tensor([[0, 0, 0, 0, 7, 1]])
    assert diagnosis.predict(left_padded, left_padded > 0).tolist() == [[-100] * 4 + [1, 7]]
    typed = REVERSE.encode(["1 2 3", "7 0"])
    assert diagnosis.predict(typed.tokens, typed.mask).tolist() == [[3, 2, 1], [0, 7, -100]]
    assert diagnosis.predict(torch.tensor([5, 6])).tolist() == [[6, 5]]
    with pytest.raises(wb.InputError, match="up to 4 digits"):
        diagnosis.predict(torch.tensor([[9, 8, 7, 6, 5]]))


@pytest.mark.parametrize("how", ["gathered", "packed", "looped"])
def test_a_users_encoder_is_read_at_its_last_state(how):
    built = binding.construct(REVERSE, "cpu")
    model = Turned(built, random_rotation(torch.empty(40), 0)) if how == "looped" else Plain(built, how)
    found = wb.diagnose(model.train(), REVERSE, effort=0.2)
    assert (found.mechanism, found.evidence["right-to-left"].bias.shape) == ("right-to-left", (40,))
    assert found.evidence["bag-of-words"].substitution_accuracy < 0.3
    assert found.predict(torch.tensor([[5, 6, 7]])).tolist() == [[7, 6, 5]]
    assert model.training and not any(part._forward_hooks for part in model.modules())
    if how == "packed":
        with pytest.raises(wb.InputError, match="read at each digit"):
            binding.swap_filler(model, REVERSE)
    else:
        assert binding.swap_filler(model, REVERSE, "right-to-left").success == 1


class Copier(nn.Module):
    """A time-major residual stream whose one layer adds nothing, so that each digit stays where it was."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.eye(12))
        self.layer = nn.TransformerEncoderLayer(12, 2, 4, norm_first=True)
        for weight in (*self.layer.linear2.parameters(), *self.layer.self_attn.out_proj.parameters()):
            nn.init.zeros_(weight)

    def forward(self, tokens, mask):
        return 2 * self.layer(self.embed(tokens.T), src_key_padding_mask=~mask).transpose(0, 1)[..., :10]


@pytest.mark.parametrize("prefix", [[], [11]])
def test_a_users_residual_stream_is_read_with_its_positions_end_to_end(prefix):
    model = wb.adapt(Copier(), prefix=prefix)
    assert wb.diagnose(model, COPY, effort=0.2).mechanism == "left-to-right"
    named = binding.decompose(model, COPY, ["left-to-right", "bag-of-words"], site="embed")
    assert named.table.substitution_accuracy.round().tolist() == [1, 0]


def test_a_model_with_no_state_or_stream_gets_the_general_diagnosis():
    found = wb.diagnose(nn.Embedding.from_pretrained(torch.eye(10)), COPY)
    assert (found.accuracy, found.mechanism) == (1, "undetermined")
    assert "because the model shows no recurrent state" in found.reason


def test_a_subclass_is_scored_by_its_own_methods():
    class Relabelled(binding.Binding):
        def label(self, tokens, mask=None):
            return REVERSE.label(tokens, mask)

    class Redrawn(binding.Binding):
        def draw(self, n, generator):
            batch = super().draw(n, generator)
            return replace(batch, targets=batch.targets.where(batch.targets < 0, 9 - batch.targets))

    model = binding.construct(REVERSE)
    assert wb.diagnose(model, Relabelled(operation="copy", length=4), effort=0.2).mechanism == "right-to-left"
    found = wb.diagnose(model, Redrawn(operation="reverse", length=4), effort=0.2)
    assert (found.accuracy, found.mechanism) == (0, "undetermined")
    assert "Redrawn draws other sequences or answers" in found.refusal


def test_an_untrained_model_has_no_mechanism():
    diagnosis = wb.diagnose(binding.construct(COPY).cfg.build(seed=0), COPY)
    assert diagnosis.mechanism == "undetermined"
    with pytest.raises(wb.InputError, match="no forecast"):
        diagnosis.predict(COPY.sample(2).tokens)


def test_a_transformers_embedding_is_left_to_right_and_its_output_right_to_left():
    run, schemes = wb.load("binding-reverse-transformer"), ["left-to-right", "right-to-left"]
    for site, scheme in zip(["blocks.0.hook_resid_pre", None], schemes, strict=True):
        best = binding.decompose(run.model, run.task, schemes, site=site).best
        assert best.scheme == scheme
        assert best.substitution_accuracy > 0.99


def test_each_token_of_an_embedding_is_bound_to_its_position():
    run = wb.load("binding-reverse-transformer")
    batch = run.task.sample(1000)
    roles = {name: batch.latents[name] for name in ("from_end", "from_start")}
    result = binding.decompose_tokens(run.model, run.task, batch, "blocks.0.hook_resid_pre", roles)
    assert result["from_start"].error < 1e-6
    assert result["from_start"].substitution_accuracy == 1
    assert result["from_end"].substitution_accuracy < 0.9


def test_the_wrong_model_task_or_site_is_refused():
    run, gru = wb.load("binding-reverse-transformer"), binding.construct(COPY)
    with pytest.raises(wb.InputError, match="needs a GRU encoder-decoder"):
        binding.swap_filler(run.model, run.task)
    with pytest.raises(wb.InputError, match="needs a Binding task"):
        binding.decompose(gru, wb.counting.Counting(length=16))
    with pytest.raises(wb.InputError, match="fires once per step"):
        binding.decompose(gru, COPY, "bag-of-words", site="encoder.hook_state")
    with pytest.raises(wb.InputError, match="no vector for each position"):
        binding.decompose(run.model, run.task, "bag-of-words", site="blocks.0.attn.hook_pattern")


@pytest.mark.parametrize("name", ["binding-copy", "binding-reverse"])
def test_the_shipped_grus_bind_multiplied_roles(name):
    run = wb.load(name)
    result = binding.decompose(run.model, run.task, ["multiplied", "bag-of-words"])
    assert result["multiplied"].substitution_accuracy >= 0.98
    assert result["bag-of-words"].substitution_accuracy < 0.1
    assert binding.swap_filler(run.model, run.task).success >= 0.9


@pytest.mark.slow
def test_a_run_gets_a_page_and_a_row_of_a_sweep(tmp_path):
    run = wb.save_run(binding.construct(COPY), COPY, tmp_path / "run")
    page = run_chapter(run)
    assert "left-to-right" in page.summary
    assert sum(isinstance(item, Figure) for item in page.sections[0].items) == 4
    columns = measure(run.model, run.task)
    assert columns["left_to_right"] == columns["bind_next"] == columns["gate"] == 1


@pytest.mark.slow
def test_the_chapter_finds_the_published_roles():
    verdicts = {finding.claim: finding.verdict for finding in chapter(wb.load).findings}
    for start in (
        "The instrument finds",
        "Copying favours",
        "A bag of words",
        "Multiplied roles reproduce",
        "Swapping",
    ):
        assert [verdict for claim, verdict in verdicts.items() if claim.startswith(start)] == ["reproduced"]
