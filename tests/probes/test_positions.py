"""Every instrument takes positions in the same forms."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import probes

SITE, PATTERN = "blocks.0.hook_resid_post", "blocks.0.attn.hook_pattern"
INDEX = torch.tensor([3, 1, 4, 1, 5, 2, 0, 5, 3, 2])
MARKS = torch.arange(6) == INDEX[:, None]
AFTER = torch.arange(6) > INDEX[:, None]


def batch(tokens, **latents):
    return SimpleNamespace(tokens=tokens, mask=None, latents={"separator": MARKS, "answer": AFTER} | latents)


def scores(effect):
    return torch.tensor(effect.table.score.to_numpy())


LOSS = {"metric": "loss"}
INSTRUMENTS = {
    "capture": lambda m, x, y, p: probes.capture(m, x, SITE, positions=p)[SITE].flatten(),
    "ablate": lambda m, x, y, p: scores(probes.ablate(m, x, SITE, positions=p, **LOSS)),
    "output": lambda m, x, y, p: scores(probes.ablate(m, x, SITE, output=p, **LOSS)),
    "ablate_heads": lambda m, x, y, p: scores(probes.ablate_heads(m, x, positions=p, **LOSS)),
    "ablate_roles": lambda m, x, y, p: scores(probes.ablate_roles(m, x, positions=p, **LOSS)),
    "patch": lambda m, x, y, p: probes.patch(m, x, y, SITE, positions=p),
    "sweep": lambda m, x, y, p: probes.patch_sweep(m, x, y, SITE, positions=p).patched,
    "sweep of layers": lambda m, x, y, p: probes.patch_sweep(m, x, y, by="layer", positions=p).patched,
    "sweep's output": lambda m, x, y, p: probes.patch_sweep(m, x, y, SITE, output=p, **LOSS).patched,
    "steer": lambda m, x, y, p: scores(probes.steer(m, x, SITE, torch.arange(16.0), positions=p, **LOSS)),
    "swap": lambda m, x, y, p: scores(
        probes.swap_subspace(m, x, y, SITE, torch.eye(16)[:3], positions=p, **LOSS)
    ),
    "erase": lambda m, x, y, p: scores(probes.erase(m, x, SITE, x.tokens % 2, positions=p, **LOSS)),
    "values": lambda m, x, y, p: probes.value_decomposition(m, x, PATTERN, queries=p).contributions,
    "lens": lambda m, x, y, p: probes.logit_lens(m, x, positions=p).logits,
    "neurons": lambda m, x, y, p: torch.tensor(
        probes.describe_neurons(m, x, SITE, positions=p).table.effect.values
    ),
}


@pytest.mark.parametrize("name", INSTRUMENTS)
def test_all_forms_of_one_choice_agree(transformer, tokens, others, name):
    def run(positions, **latents):
        return INSTRUMENTS[name](model, batch(tokens, **latents), batch(others, **latents), positions)

    model = transformer()
    expected = run(INDEX[:, None])
    for form in (INDEX, INDEX.numpy(), INDEX.tolist(), INDEX - 6, MARKS, "separator"):
        assert_close(run(form), expected)
    third = (torch.arange(6) == 2).expand(10, -1)
    for form in (2, -4, slice(2, 3), third, third[0], "third"):
        assert_close(run(form, third=third.long()), run([2]))
    assert not torch.allclose(run([2]), expected)


@pytest.mark.parametrize("name", INSTRUMENTS)
def test_a_bad_choice_gets_one_line(transformer, tokens, others, name):
    model, base, source = transformer(), batch(tokens, count=tokens), batch(others)
    for positions, cause in {
        "seperator": "did you mean 'separator'",
        "count": "not true or false",
        6: "outside the",
    }.items():
        with pytest.raises(ValueError, match=cause) as refusal:
            INSTRUMENTS[name](model, base, source, positions)
        assert "\n" not in str(refusal.value)


def test_a_name_needs_a_batch_and_the_same_places_in_a_pair(transformer, tokens, others):
    with pytest.raises(ValueError, match="not only the tokens"):
        probes.ablate(transformer(), tokens, SITE, positions="separator")
    with pytest.raises(ValueError, match="other positions in the source"):
        probes.patch(transformer(), batch(tokens), batch(others, answer=MARKS), SITE, positions="answer")


def test_a_capture_of_unequally_many_marks_brings_its_mask(transformer, tokens):
    model = transformer()
    found = probes.capture(model, batch(tokens), SITE, positions="answer")
    assert found.mask.sum(1).equal(AFTER.sum(1)) and not found[SITE][~found.mask].any()
    assert_close(found[SITE][found.mask], model(tokens, stop_at_layer=1)[AFTER])
    assert found.tokens[found.mask].equal(tokens[AFTER])


def test_a_sweep_steps_through_names_and_through_one_names_marks(transformer, tokens, others):
    model, base, source = transformer(), batch(tokens), batch(others)

    def loss(marks):
        logits = probes.patch(model, tokens, others, SITE, positions=marks)[:, -1]
        return torch.nn.functional.cross_entropy(logits, others[:, -1], reduction="none")

    def sweep(positions):
        return probes.patch_sweep(model, base, source, SITE, positions=positions, targets=others, **LOSS)

    by_name = sweep(["separator", "answer"])
    assert by_name.table.position.tolist() == ["separator", "answer"]
    assert_close(by_name.patched[0], torch.stack([loss(MARKS), loss(AFTER)]))
    by_mark = sweep("answer")
    assert by_mark.table.position.tolist() == [f"answer[{n}]" for n in range(5)]
    for n in range(5):
        marks = torch.arange(6) == INDEX[:, None] + 1 + n
        # A sequence with a shorter answer must not dilute the mean.
        assert_close(by_mark.scores[0, n], loss(marks)[marks.any(1)].mean())
    assert_close(
        torch.tensor(by_mark.table.recovery.values).float(), by_mark.recovery[0], atol=1e-4, rtol=1e-3
    )
    assert by_mark.plot().data[0].x[0] == "answer[0]"
