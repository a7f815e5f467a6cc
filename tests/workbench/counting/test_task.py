import re

import pytest
import torch
from scipy.stats import chisquare

from workbench import InputError
from workbench.counting import Counting


def oracle(names, outputs):
    """Targets and latents, token by token."""
    counts, latents, inside, segment = [], {"region": [], "segment": [], "count": []}, False, 0
    for name in names:
        if name in "[]":
            inside, segment = name == "[", segment + 1
            counts += [0] * inside
        elif inside and name == "1":
            counts[-1] += 1
        counted = inside and name in "01"
        latents["region"].append(len(counts) if counted else 0)
        latents["count"].append(counts[-1] if counted else 0)
        latents["segment"].append(segment)
    return counts + [-100] * (outputs - len(counts)), latents


@pytest.mark.parametrize(
    "task",
    [
        Counting(length=30),
        Counting(length=8, bos=False),
        Counting(length=2, regions=1),
        Counting(length=50, regions=7, density=0.9),
        Counting(length=30).vary(regions=2, length=45),
    ],
    ids=str,
)
def test_samples_agree_with_a_plain_loop(task):
    batch = task.sample(50, seed=3)
    assert batch.tokens.shape == (50, task.length + task.bos)
    for row, tokens in enumerate(batch.tokens.tolist()):
        names = [task.vocab[token] for token in tokens]
        assert re.fullmatch("(BoS)" * task.bos + rf"([01]*\[[01]*\]){{{task.regions}}}[01]*", "".join(names))
        targets, latents = oracle(names, task.max_regions)
        assert batch.targets[row].tolist() == targets
        assert {name: latent[row].tolist() for name, latent in batch.latents.items()} == latents
    assert torch.equal(task.label(batch.tokens).targets, batch.targets)


def test_delimiters_take_uniform_places_and_bits_have_the_density():
    tokens = Counting(length=7, regions=2, bos=False, density=0.3).sample(7000).tokens.cpu()
    layouts = (tokens > 1).unique(dim=0, return_counts=True)[1]
    assert len(layouts) == 35
    assert chisquare(layouts).pvalue > 1e-3
    assert tokens[tokens <= 1].double().mean() == pytest.approx(0.3, abs=0.01)


def test_a_seed_fixes_the_batch(task):
    assert torch.equal(task.sample(8, seed=1).tokens, task.sample(8, seed=1).tokens)
    assert not torch.equal(task.sample(8, seed=1).tokens, task.sample(8, seed=2).tokens)


def test_typed_sequences_are_labelled_whatever_their_spacing_and_length(task):
    batch = task.encode(["[ 0 ] [ 1 0 1 ] 0 [ 1 ] 1 [ ] 0", "BoS [111]0[]", "\t[1]\n"])
    assert batch.targets.tolist() == [[0, 2, 1, 0], [3, 0, -100, -100], [1, -100, -100, -100]]
    assert batch.mask.sum(1).tolist() == [17, 9, 4]
    assert (batch.tokens[:, 0] == task.vocab.index("BoS")).all()


def test_a_varied_task_keeps_the_output_shape(task):
    shifted = task.vary(regions=3, length=100)
    assert (shifted.n_classes, shifted.max_regions) == (task.n_classes, 4)
    assert Counting(**shifted.model_dump(mode="json")) == shifted


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[ 1 [ 0 ] ]", "nested brackets: token 3"),
        ("[ 1 ] ]", "token 4 closes nothing"),
        ("0 [ 1", "token 2 is never closed"),
        ("[ 2 ]", "unknown token '2'"),
        ("[ 1 ] BoS", "BoS can only come first"),
        ("[][][][][]", "has 5 regions"),
        (" ", "empty sequence"),
    ],
)
def test_a_bad_sequence_gets_one_line(task, text, cause):
    with pytest.raises(InputError, match=cause) as error:
        task.encode([text])
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"length": 7}, "4 regions need a length of 8"),
        ({"regions": 5}, "more than the 4"),
        ({"bos": False}, "cannot vary"),
        ({"density": 1.5}, "density"),
        ({"lenght": 9}, "did you mean 'length'"),
    ],
)
def test_an_impossible_shift_gets_one_line(task, changes, cause):
    with pytest.raises(InputError, match=cause):
        task.vary(**changes)
