"""Each claim of the binding and RASP chapters, on data in which it is true and then on data where not."""

import inspect
from pathlib import Path

import pandas as pd
import pytest
import torch

import probes
from workbench.binding import Binding
from workbench.binding.chapter import claims as binding
from workbench.binding.chapter import seeds
from workbench.binding.chapter.schemes import variance_lost
from workbench.findings import Finding, Section
from workbench.rasp import claims as rasp

SCHEMES = ["left-to-right", "right-to-left", "bidirectional", "bag-of-words", "multiplied"]
LEFT, RIGHT, BAG = [1, 0, 1, 0, 1], [0, 1, 1, 0, 1], [1, 1, 1, 1, 1]
NONE, EITHER = [0] * 5, [1, 1, 1, 0, 1]


def scores(copy=LEFT, reverse=RIGHT, sort=BAG):
    return pd.DataFrame({"copy": copy, "reverse": reverse, "sort": sort}, index=SCHEMES).T.stack()


def streams(before, after):
    return pd.DataFrame({binding.EMBEDDING: before, binding.FIRST_BLOCK: after}, index=SCHEMES).T.stack()


def narrowed(lost, accuracy=1):
    return pd.DataFrame({"lost": lost, "control": 0.08, "accuracy": accuracy}, index=["copy", "reverse"])


def gate(accuracy, control=0.2):
    return pd.DataFrame({"accuracy": accuracy, "control": control}, index=SCHEMES)


def roles(*values):
    return pd.Series(values, index=["region or gap", "position", "no role"])


def both(value):
    return {"copy": value, "reverse": value}


def compiled(library=0, random=0, hard="x", refusal=""):
    return (
        pd.DataFrame({"inputs": [9], "wrong": library}),
        pd.DataFrame({"inputs": [9], "disagreements": random, "refusal": refusal}),
        pd.DataFrame({"model": [hard], "interpreter": "x"}),
    )


def pairs(*accepted):
    return pd.DataFrame({"model": list("aabb"), "program": list("abab"), "accepted": map(bool, accepted)})


def cells(accuracy=1, overlap=1, uniform=0.3, untrained=0.3):
    columns = {"accuracy": accuracy, "overlap": overlap, "overlap_uniform": uniform}
    return pd.DataFrame(columns | {"overlap_untrained": untrained}, index=["reverse", "sort"])


ATTENTION = [cells(), cells(overlap=0.5), cells(accuracy=0.2), cells(uniform=1), cells(untrained=1)]
PLANTED = {
    binding.instrument_finds_planted_roles: [
        (binding.ORDERED, scores(), 0),
        (both("none"), scores(NONE, NONE), 0),
        (both("left-to-right"), scores(), 0),
        (binding.ORDERED, scores(NONE, NONE), 0),
        (binding.ORDERED, scores(), 0.5),
    ],
    binding.tasks_favour_an_end: [scores(), scores(RIGHT, LEFT), scores(EITHER, EITHER), scores(NONE, NONE)],
    binding.only_sorting_is_a_bag: [scores(), scores(sort=LEFT), scores(NONE, NONE, NONE), scores(BAG)],
    binding.multiplied_roles_fit_every_state: [scores(), scores(NONE, NONE)],
    binding.roles_are_recursive: [narrowed(0), narrowed(0.08), narrowed(0, accuracy=0)],
    binding.fillers_have_subspaces: [(both(1), 0.5), (both(0.5), 0.5), (both(1), 1)],
    binding.rule_takes_a_step: [("copy", 1, 0), ("reverse", 0.4, 0), ("copy", 1, 1)],
    binding.gate_reads_roles: [gate(LEFT), gate(BAG), gate(LEFT, control=1), gate(NONE)],
    binding.multiplied_roles_rebuild_best: [gate([0, 0, 0, 0, 1]), gate(LEFT), gate([0, 0, 0, 1, 1])],
    binding.swap_changes_one_symbol: [(both(1), 0), (both(0.1), 0), (both(1), 1)],
    binding.first_block_rebinds: [
        streams(LEFT, RIGHT),
        streams(LEFT, EITHER),
        streams(LEFT, LEFT),
        streams(RIGHT, RIGHT),
        streams(NONE, NONE),
    ],
    binding.counting_binds_regions: [
        (roles(1, 0.4, 0), roles(1, 0, 0)),
        (roles(0.1, 0.1, 0), roles(0.5, 0, 0)),
        (roles(1, 1, 0), roles(1, 1, 0)),
        (roles(1, 0, 0), roles(1, 0, 1)),
    ],
    binding.model_is_a_tensor_product: [pd.Series(LEFT), pd.Series([0.5, 0.8])],
    rasp.compiler_is_exact: [
        compiled(),
        compiled(library=1),
        compiled(random=1),
        compiled(hard="y"),
        compiled(refusal="too large"),
    ],
    rasp.own_program_alone_is_accepted: [
        pairs(1, 0, 0, 1),
        pairs(0, 0, 0, 0),
        pairs(1, 1, 1, 1),
        pairs(1, 0, 1, 1),
    ],
    rasp.wiring_is_recovered: [
        pd.DataFrame([{"true": 10, "kept": 10, "right": right, "kept_untrained": untrained}] * n)
        for right, untrained, n in [(10, 0, 30), (5, 3, 30), (10, 0, 29)]
    ],
    rasp.size_is_enough: [(cells(), 0.5), (cells(0.6), 0.5), (cells(), 0.99)],
    rasp.size_is_needed: [(cells(), cells(0.5), "a layer fewer"), (cells(), cells(0.995), "a head fewer")],
    rasp.supervised_attention_matches: ATTENTION,
    rasp.free_attention_matches: ATTENTION,
}


@pytest.mark.parametrize("claim", PLANTED, ids=lambda claim: claim.__name__)
def test_the_verdict_follows_the_data(claim):
    findings = [claim(*data) if isinstance(data, tuple) else claim(data) for data in PLANTED[claim]]
    assert [each.verdict for each in findings[:2]] == ["reproduced", "not reproduced"]
    assert {each.verdict for each in findings[2:]} <= {"not reproduced", "not tested at this scale"}
    assert findings[1].tested


def test_a_fall_counts_only_where_the_full_size_learned():
    half = rasp.size_is_needed(cells([1, 0.6]), cells([1, 0.3]), "a layer fewer")
    assert half.verdict == "not reproduced" and len(half.checks) == 1
    assert rasp.size_is_needed(cells(0.6), cells(0.3), "a layer fewer").verdict == "not tested at this scale"


def test_a_binding_verdict_follows_the_median_seed():
    one, *others = (Section("", (binding.rule_takes_a_step("copy", x, 0),)) for x in (1, 0.5, 0.6))
    recorded = pd.concat(seeds.values([section], seed) for seed, section in enumerate(others, 1))
    (finding,) = seeds.with_other_seeds(one, recorded).items
    assert (finding.verdict, finding.checks[0].value) == ("not reproduced", 0.6)
    assert finding.checks[0].seeds == (1, 0.5, 0.6)


@pytest.mark.parametrize("study", ["binding", "rasp"])
def test_no_finding_lacks_planted_data(study):
    folder = Path(rasp.__file__).parents[1] / study
    made = sum(path.read_text(encoding="utf-8").count("Finding(") for path in folder.rglob("*.py"))
    planted = [claim for claim in PLANTED if f".{study}." in claim.__module__]
    assert {inspect.signature(claim).return_annotation for claim in planted} == {Finding}
    assert made == len(planted) == sum(inspect.getsource(claim).count("Finding(") for claim in planted)


@pytest.mark.slow
def test_narrowing_costs_recursive_roles_nothing_and_orthogonal_ones_much():
    batch, generator = Binding(operation="copy").sequences("train", 4000), torch.Generator().manual_seed(0)
    step = torch.nn.init.orthogonal_(torch.empty(3, 3), generator=generator)
    lost = []
    for places in (torch.stack([step.matrix_power(n)[0] for n in range(6)]), torch.eye(6)):
        fillers = torch.eye(10)[batch.tokens] * batch.mask[..., None]
        vectors = torch.einsum("bpf,pr->bfr", fillers, places).flatten(1)
        found = probes.compare_role_schemes(
            vectors, batch.tokens, "multiplied", mask=batch.mask, d_role=[3, 6]
        )
        lost.append(variance_lost(*found.fits))
    assert lost[0] < 0.005 and lost[1] > 0.05
