import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import probes
from probes.hooks import recording
from probes.storage import fingerprint
from probes.storage import store as store_module
from probes.storage.mapped import is_mapped, map_tensor
from workbench.commands import cache

SITE = "blocks.1.hook_resid_post"
CPU, DIGEST, VALUES = torch.device("cpu"), "a" * 40, torch.arange(24.0).view(6, 4)


@pytest.fixture
def store(tmp_path):
    return probes.Store(tmp_path / "store")


def test_a_repeated_capture_runs_only_a_few_sequences(subject, tokens, store, monkeypatch):
    site, forward, sizes = subject.stream.format(1), recording.forward, []
    first = probes.capture(subject.model, tokens, site, store=store)
    subject.logits(tokens[:2, :3])
    monkeypatch.setattr(recording, "forward", lambda m, feed: sizes.append(len(feed)) or forward(m, feed))
    second = probes.capture(subject.model, tokens.clone(), site, store=store, batch_size=3)
    assert sum(sizes) == 4
    assert (first.from_store, second.from_store) == (False, True)
    assert_close(second[site], first[site], atol=0, rtol=0)


def test_nothing_stale_is_served(transformer, tokens, store, monkeypatch):
    def edited(change):
        model = transformer(positions="none").requires_grad_(False)
        change(model)
        return {"model": model}

    usual = {"model": transformer(positions="none"), "inputs": tokens, "sites": SITE}
    changes = [
        {},
        {"model": transformer(positions="rotary")},
        {"model": transformer(positions="none", window=2)},
        {"model": transformer(positions="none").double()},
        edited(lambda model: model.W_E.data[0, 0].add_(1)),
        edited(lambda model: model.register_buffer("extra", torch.ones(1))),
        edited(lambda model: setattr(model.blocks[0], "ln1", nn.Identity())),
        edited(lambda model: setattr(model.blocks[0].mlp, "act_fn", torch.tanh)),
        edited(lambda model: setattr(model.blocks[0].mlp, "act_fn", lambda x: x * 2)),
        edited(lambda model: setattr(model.blocks[0].mlp, "act_fn", lambda x: x * 3)),
        {"inputs": tokens.flip(0)},
        {"inputs": tokens.view(12, 5)},
        {"mask": tokens > 0},
        {"sites": "blocks.0.hook_resid_post"},
        {"positions": 1},
        {"positions": [1]},
        {"dtype": torch.bfloat16},
    ]
    for change in changes:
        first, second = (probes.capture(**usual | change, store=store) for _ in range(2))
        assert (first.from_store, second.from_store) == (False, True), change
        assert_close(dict(second), dict(probes.capture(**usual | change, store=False)))
    monkeypatch.setattr(fingerprint, "_versions", lambda: ["next"])
    assert not probes.capture(**usual, store=store).from_store


GAINS, SETTINGS = [1.0], types.ModuleType("settings")
SETTINGS.gain = 1.0


def boost(default=1.0):
    return default * GAINS[0] * SETTINGS.gain


class Rare(nn.Module):
    """Everything here acts on token 6 alone."""

    shared = 1.0

    def __init__(self):
        super().__init__()
        self.listed, self.named, self.array, self._private = [1.0], {"a": {"b": 1.0}}, np.ones(1), 1.0
        self.chosen, self.options, self.series = {1}, types.SimpleNamespace(gain=1.0), pd.Series([1.0])
        self.outside = [nn.Linear(1, 1).requires_grad_(False)]

    def gain(self):
        own = self.listed[0] * self.named["a"]["b"] * self.array[0] * self._private * max(self.chosen)
        return own * self.options.gain * self.series[0] * float(self.outside[0].bias) * self.shared * boost()

    def forward(self, tokens):
        return torch.where(tokens == 6, self.gain(), 1.0)[..., None]


CHANGES = {
    "list": lambda m, patch: m.listed.insert(0, 2.0),
    "dict": lambda m, patch: m.named["a"].update(b=2.0),
    "array": lambda m, patch: m.array.fill(2),
    "set": lambda m, patch: m.chosen.add(2),
    "private": lambda m, patch: setattr(m, "_private", 2.0),
    "object": lambda m, patch: setattr(m.options, "gain", 2.0),
    "library's object": lambda m, patch: m.series.update(pd.Series([2.0])),
    "unregistered module": lambda m, patch: m.outside[0].bias.add_(1),
    "class": lambda m, patch: patch.setattr(Rare, "shared", 2.0),
    "method": lambda m, patch: patch.setattr(Rare, "gain", lambda self: 2.0),
    "forward": lambda m, patch: patch.setattr(Rare, "forward", lambda self, x: 1.0 + (x == 6)[..., None]),
    "function": lambda m, patch: patch.setitem(globals(), "boost", lambda: 2.0),
    "default": lambda m, patch: patch.setattr(boost, "__defaults__", (2.0,)),
    "global": lambda m, patch: patch.setitem(globals(), "GAINS", [2.0]),
    "module's member": lambda m, patch: patch.setattr(SETTINGS, "gain", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_reaches_one_sequence_is_noticed(store, monkeypatch, change):
    model, tokens = nn.Sequential(Rare()), torch.zeros(100, 3, dtype=torch.long)
    tokens[41, 1] = 6
    before = [probes.capture(model, tokens, "0", store=store, key="rare") for _ in range(2)][1]
    CHANGES[change](model[0], monkeypatch)
    after = probes.capture(model, tokens, "0", store=store, key="rare")["0"]
    assert before.from_store and after.equal(model(tokens))
    assert (after != before["0"]).sum() == 1


def test_a_change_inside_a_library_is_noticed(tokens, store, monkeypatch):
    model = nn.Sequential(nn.Embedding(7, 3), nn.GELU())
    probes.capture(model, tokens, "1", store=store, key="gelu")
    monkeypatch.setattr(nn.functional, "gelu", lambda x, approximate: x)
    assert probes.capture(model, tokens, "1", store=store, key="gelu")["1"].equal(model[0](tokens))


def test_an_unknown_model_is_cached_only_under_a_key(tokens, store):
    model = nn.Sequential(nn.Embedding(7, 3))
    hits = [
        probes.capture(model, tokens, "0", store=store, key=key).from_store for key in (None, None, *"aab")
    ]
    assert hits == [False, False, False, True, False]
    nn.init.ones_(model[0].weight)
    assert probes.capture(model, tokens, "0", store=store, key="a")["0"].eq(1).all()


def test_every_keyword_input_is_part_of_the_key(subjects, tokens, store):
    model, site = subjects("gpt2-sdpa").model, "transformer.h.0"
    first, second = (
        probes.capture(model, {"input_ids": tokens, "position_ids": tokens + shift}, site, store=store)[site]
        for shift in (0, 1)
    )
    assert not torch.allclose(first, second)


def test_a_model_with_the_users_hooks_is_not_cached(subject, tokens, store):
    site = subject.stream.format(1)
    plain = probes.capture(subject.model, tokens, site, store=store, key="given")[site]
    with probes.edit(subject.model, subject.z.format(0), torch.zeros_like):
        hooked = probes.capture(subject.model, tokens, site, store=store, key="given")[site]
    assert not torch.allclose(hooked, plain)
    assert len(store.entries()) == 1


@pytest.mark.parametrize("budget", [0, 1e9])
def test_changing_a_result_does_not_change_the_store(transformer, tokens, tmp_path, budget):
    model, store = transformer(), probes.Store(tmp_path, budget=budget)
    for _ in range(3):
        found = probes.capture(model, tokens, SITE, store=store, batch_size=3)[SITE]
        assert is_mapped(found) == (budget == 0)
        assert_close(found, model(tokens, stop_at_layer=2))
        found.zero_()


@pytest.mark.parametrize("method", ["ridge", "logistic"])
def test_a_probe_streamed_from_disk_equals_one_in_memory(transformer, tmp_path, method, monkeypatch):
    monkeypatch.setattr("probes.linear.fits._RESIDENT_BYTES", 0)
    model, tokens = transformer(), torch.randint(7, (200, 12), generator=torch.Generator().manual_seed(0))
    mapped, held = (
        probes.capture(model, tokens, SITE, store=s)[SITE] for s in (probes.Store(tmp_path, budget=0), False)
    )
    for _ in range(2):
        assert_close(
            *(probes.linear_probe(x, tokens, method=method, shuffled=False).weight for x in (mapped, held))
        )
        # Reading hands pages back, which must not undo a change.
        mapped.mul_(2), held.mul_(2)


def test_what_cannot_be_cached_spills_to_a_file_that_vanishes(tokens, tmp_path):
    model, store = nn.Sequential(nn.Embedding(7, 3)), probes.Store(tmp_path, budget=0)
    found = probes.capture(model, tokens, "0", store=store)["0"]
    assert is_mapped(found)
    assert_close(found, model(tokens))
    assert not list(tmp_path.iterdir())


def test_the_cap_drops_what_was_used_longest_ago(transformer, tokens, tmp_path):
    model, store = transformer(), probes.Store(tmp_path, cap=2.5 * 10 * 16 * 4)
    hits = [
        probes.capture(model, tokens, SITE, positions=p, store=store).from_store for p in (0, 1, 0, 2, 0, 1)
    ]
    assert hits == [False, False, True, False, True, False]
    probes.capture(model, tokens, SITE, store=store)
    assert (
        store.entries()[["model", "sites", "bytes"]].to_numpy().tolist()
        == [["HookedTransformer", [SITE], 640]] * 2
    )


def test_clear_deletes_only_the_stores_own_files(transformer, tokens, tmp_path):
    (tmp_path / ("b" * 40)).mkdir()
    keep = [tmp_path / "notes.txt", tmp_path / ("b" * 40) / "thesis.tex"]
    for path in keep:
        path.write_text("mine")
    model, store = transformer(), probes.Store(tmp_path, budget=0)
    found = probes.capture(model, tokens, SITE, store=store)[SITE]
    store.clear()
    assert store.entries().empty
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted(keep)
    assert_close(found, model(tokens, stop_at_layer=2))


def test_the_default_folder_follows_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBES_CACHE", str(tmp_path))
    assert probes.Store().folder == tmp_path


DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "zeroed in part": lambda content: content[:70] + bytes(8) + content[78:],
}


def rewritten(**fields):
    return lambda content: json.dumps(json.loads(content) | fields).encode()


@pytest.mark.parametrize("budget", [0, 1e9])
def test_a_damaged_or_newer_entry_is_computed_again(
    transformer, tokens, tmp_path, monkeypatch, capsys, budget
):
    monkeypatch.setenv("PROBES_CACHE", str(tmp_path))
    model, store, sites = transformer(), probes.Store(budget=budget), ["hook_embed", SITE]
    expected = {"hook_embed": model.W_E[tokens], SITE: model(tokens, stop_at_layer=2)}
    probes.capture(model, tokens, sites, store=store)
    files = sorted(tmp_path.glob("*/*"))
    assert [path.name for path in files] == ["0.bin", "1.bin", "manifest.json"]
    swapped = dict.fromkeys(reversed(sites), ((10, 6, 16), "float32"))
    manifests = [
        lambda _: b"null",
        rewritten(format_version=99),
        rewritten(sites=5),
        rewritten(sites=swapped),
    ]
    for path in files:
        for damage in [*DAMAGE.values(), *manifests * (path.suffix == ".json")]:
            path.write_bytes(damage(path.read_bytes()))
            cache.main([])
            assert f"{len(store.entries())} captures" in capsys.readouterr().out
            for served in (False, True):
                found = probes.capture(model, tokens, sites, store=store)
                assert found.from_store == served
                assert_close(dict(found), expected)
            assert store.entries().sites.tolist() == [sites]
    files[2].write_bytes(b"")
    assert store.entries().empty
    store.clear()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", [None, *DAMAGE])
def test_a_version_1_entry_opens_once_all_its_values_are_confirmed(tmp_path, monkeypatch, damage):
    # The versions of the packages that wrote it are part of its key.
    monkeypatch.setattr(fingerprint, "_versions", lambda: ["0.1.0", "2.13.0+cpu", "4.5.0", "5.23.0"])
    store = probes.Store(shutil.copytree(Path(__file__).parent / "formats" / "store-1", tmp_path / "store"))
    assert store.entries()[["model", "sites", "bytes"]].to_numpy().tolist() == [["Sequential", ["0"], 288]]
    (path,) = store.folder.glob("*/0.bin")
    if damage:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.arange(21.0).view(7, 3)))
    tokens = torch.arange(24).view(12, 2) % 7
    for served in (not damage, True):
        found = probes.capture(model, tokens, "0", store=store, key="table", batch_size=5)
        assert found.from_store == served and found["0"].equal(model(tokens))
    assert json.loads(path.with_name("manifest.json").read_bytes())["format_version"] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_file_larger_than_memory_maps(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    with (tmp_path / "sparse").open("w+b") as file:
        file.truncate(size)
        tensor = map_tensor(file, [size], torch.uint8)
    (tmp_path / "sparse").unlink()
    tensor[-1] = 3
    assert tensor[-2:].tolist() == [0, 3]


def write(store, midway=lambda: None):
    def parts():
        yield {"x": VALUES[:3]}
        midway()
        yield {"x": VALUES[3:]}

    return store.collect(parts(), 6, CPU, DIGEST, "model")["x"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_writer_leaves_nothing_that_reads(tmp_path):
    store = probes.Store(tmp_path, budget=0)
    fork = multiprocessing.get_context("fork")
    writer = fork.Process(target=write, args=(store, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    writer.start()
    writer.join(60)
    assert writer.exitcode == -signal.SIGKILL
    assert list(tmp_path.glob("partial-*/0.bin"))
    assert store.read(DIGEST, CPU) is None
    write(store)
    assert [path.name for path in tmp_path.iterdir()] == [DIGEST]
    assert store.read(DIGEST, CPU)["x"].equal(VALUES)


def test_two_writers_at_once_both_succeed_even_through_a_clear(tmp_path):
    store = probes.Store(tmp_path, budget=0)
    both_midway = threading.Barrier(2, action=store.clear, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: write(store, both_midway.wait), range(2)))
    assert all(found.equal(VALUES) for found in (*results, store.read(DIGEST, CPU)["x"]))
    assert [path.name for path in tmp_path.iterdir()] == [DIGEST]


def test_a_full_disk_costs_the_caching_or_gives_an_error_and_leaves_nothing(tmp_path, monkeypatch):
    def write_half(parts, files):
        files["x"].write(bytes(48))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store_module, "_write", write_half)
    assert write(probes.Store(tmp_path)).equal(VALUES)
    with pytest.raises(OSError, match="No space left on device; capture fewer"):
        write(probes.Store(tmp_path, budget=0))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="pages are handed back with madvise")
def test_capturing_and_probing_far_beyond_the_budget_adds_little_memory(tmp_path):
    command = [sys.executable, "-m", "benchmarks.store", "--gigabytes", "1.5", "--budget", "1e8", "--json"]
    root = Path(__file__).parents[2]
    output = subprocess.run(
        [*command, "--folder", tmp_path], cwd=root, check=True, capture_output=True
    ).stdout
    (measured,) = json.loads(output)
    assert measured["accuracy"] == 1
    assert measured["added_gigabytes"] < 0.5
