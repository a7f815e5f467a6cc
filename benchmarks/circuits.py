"""Patching every edge in turn, beside a loop of hooks on TransformerLens 3.9's `HookedTransformer`."""

import importlib.util
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.comparison import Comparison
from probes.circuits.experiment import Experiment
from probes.circuits.graph import INPUTS
from probes.circuits.pairs import replaying
from probes.circuits.search import cut_alone
from probes.hooks.running import IGNORE, Feed
from workbench.models.config import TransformerConfig
from workbench.models.conversion import to_upstream

LAYERS, HEADS, WIDTH, VOCABULARY = 2, 4, 64, 16


def comparisons(device: torch.device) -> Iterator[Comparison]:
    if importlib.util.find_spec("transformer_lens.HookedTransformer") is None:
        print("notice: circuits needs TransformerLens 3.9: set PYTHONPATH=.venv/lens39", file=sys.stderr)
    else:
        yield from (all_edges(device, last_only) for last_only in (True, False))


def written(cache: Any, sender: str) -> Tensor:
    if not sender.startswith("L"):
        return cache["hook_embed" if sender == "embed" else "hook_pos_embed"]
    layer, _, head = sender.removeprefix("L").removesuffix("MLP").partition("H")
    return (
        cache[f"blocks.{layer}.attn.hook_result"][:, :, int(head)]
        if head
        else cache[f"blocks.{layer}.hook_mlp_out"]
    )


def by_hooks(model: Any, base: Tensor, change: Tensor, receiver: str, letter: str) -> Tensor:
    """The logits with `change` added to one receiver's input."""
    layer, _, head = receiver.removeprefix("L").removesuffix("MLP").partition("H")
    site = f"blocks.{layer}.hook_{letter}_input" if head else f"blocks.{layer}.hook_mlp_in"

    def add(x: Tensor, hook: Any) -> Tensor:
        x = x.clone()
        (x[:, :, int(head)] if head else x).add_(change)
        return x

    last = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post"
    return model.run_with_hooks(base, fwd_hooks=[(last if receiver == "logits" else site, add)])


def all_edges(device: torch.device, last_only: bool, length: int = 32, batch_size: int = 64) -> Comparison:
    """Both sides start from the same TransformerLens model and two batches of tokens."""
    size = {"n_layers": LAYERS, "d_model": WIDTH, "n_heads": HEADS, "d_vocab": VOCABULARY, "n_ctx": length}
    model = to_upstream(TransformerConfig.model_validate(size | {"device": str(device)}).build(seed=0).eval())
    tokens = torch.randint(VOCABULARY, (2, batch_size, length), generator=torch.Generator().manual_seed(0))
    (base, source), scored = tokens.to(device), slice(-1 if last_only else 0, None)
    targets = torch.full_like(base, IGNORE)
    targets[:, scored] = 0
    feeds = Feed.of(base), Feed.of(source)
    experiment = partial(Experiment, model, feeds, targets, targets, (length, VOCABULARY))
    with replaying():
        graph = experiment().graph
    edges = [
        (graph.names[s], graph.names[r], INPUTS[i]) for i, r, s in zip(*graph.edges.nonzero(), strict=True)
    ]
    hooked = to_upstream(
        TransformerConfig.model_validate(size | {"device": str(device)}).build(seed=0).eval()
    )
    hooked.cfg.use_split_qkv_input = hooked.cfg.use_hook_mlp_in = True

    @replaying()
    def ours() -> Tensor:
        pairs = experiment()
        return torch.from_numpy(cut_alone(pairs, pairs.varying(), "kl")[graph.edges]).float()

    @torch.inference_mode()
    def peer() -> Tensor:
        hooked.cfg.use_attn_result = True
        (intact, before), (_, after) = hooked.run_with_cache(base), hooked.run_with_cache(source)
        hooked.cfg.use_attn_result, wanted, divergences = False, intact[:, scored].log_softmax(-1), []
        for sender, receiver, letter in edges:
            logits = by_hooks(
                hooked, base, written(after, sender) - written(before, sender), receiver, letter
            )
            divergences.append((wanted.exp() * (wanted - logits[:, scored].log_softmax(-1))).sum())
        return torch.stack(divergences).cpu()

    torch.testing.assert_close(ours(), peer(), atol=1e-3, rtol=1e-3)
    work = (
        f"Patching all {len(edges)} edges: {LAYERS} layers, {HEADS} heads, length {length}, "
        f"batch {batch_size}, scored at {'the last' if last_only else 'every'} position"
    )
    return Comparison(work, "a run_with_hooks loop", ours, peer, 5 if last_only else 0)
