"""Capture and patching beside TransformerLens, and ridge probes beside scikit-learn."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from threadpoolctl import ThreadpoolController
from torch import Tensor
from transformer_lens.patching import get_act_patch_resid_pre

import probes
from benchmarks.comparison import Comparison
from workbench.models.config import TransformerConfig
from workbench.models.conversion import to_upstream

VOCABULARY, LAYERS, WIDTH, HEADS = 16, 4, 64, 4


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for case in (capturing, patching, ridge_probes):
        yield case(device)


def _models(length: int, device: torch.device) -> tuple[Any, Any]:
    size = {"n_layers": LAYERS, "d_model": WIDTH, "n_heads": HEADS, "d_vocab": VOCABULARY, "n_ctx": length}
    model = TransformerConfig.model_validate(size | {"device": str(device)}).build(seed=0).eval()
    return model, to_upstream(model)


def _tokens(device: torch.device, *shape: int) -> Tensor:
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).to(device)


def capturing(device: torch.device, length: int = 512, batch_size: int = 32) -> Comparison:
    """The store is off, so that every call computes."""
    model, upstream = _models(length, device)
    tokens, site = _tokens(device, batch_size, length), "blocks.1.hook_resid_post"

    def ours() -> Tensor:
        return probes.capture(model, tokens, site, store=False)[site]

    @torch.inference_mode()
    def peer() -> Tensor:
        return upstream.run_with_cache(tokens, names_filter=site, stop_at_layer=2)[1][site]

    torch.testing.assert_close(ours(), peer(), atol=1e-4, rtol=0)
    flops = 2 * tokens.numel() * (24 * WIDTH**2 + 2 * length * WIDTH)
    work = f"Capturing layer 1's stream: width {WIDTH}, heads {HEADS}, length {length}, batch {batch_size}"
    return Comparison(work, "run_with_cache, filtered and stopped", ours, peer, 2, flops)


def patching(device: torch.device, length: int = 32, batch_size: int = 16) -> Comparison:
    """Both sides start from two batches of tokens, and score a logit difference at the last position."""
    model, upstream = _models(length, device)
    base, source = _tokens(device, 2, batch_size, length)

    def difference(logits: Tensor, _: object = None) -> Tensor:
        return logits[:, 0] - logits[:, 1]

    def ours() -> Tensor:
        return probes.patch_sweep(model, base, source, metric=difference).scores

    @torch.inference_mode()
    def peer() -> Tensor:
        sites = [f"blocks.{layer}.hook_resid_pre" for layer in range(LAYERS)]
        cache = upstream.run_with_cache(source, names_filter=sites)[1]
        with contextlib.redirect_stderr(io.StringIO()):
            return get_act_patch_resid_pre(upstream, base, cache, lambda x: difference(x[:, -1]).mean()).cpu()

    torch.testing.assert_close(ours(), peer(), atol=1e-4, rtol=0)
    work = (
        f"Patching each layer × position: {LAYERS} layers, width {WIDTH}, length {length}, batch {batch_size}"
    )
    return Comparison(work, "get_act_patch_resid_pre", ours, peer, 5)


def ridge_probes(device: torch.device, n_labels: int = 8, n_classes: int = 4, width: int = 128) -> Comparison:
    """Both fit on 750 sequences of 100 tokens and score on 250. Neither fits a shuffled control."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1000, 100, width, generator=generator)
    signal = x[..., : n_labels * n_classes].unflatten(-1, (n_labels, n_classes))
    y = (signal + torch.randn(signal.shape, generator=generator)).argmax(-1).movedim(-1, 0).contiguous()
    held_out = torch.arange(1000) >= 750
    sites, labels = {"x": x.to(device)}, {str(number): label.to(device) for number, label in enumerate(y)}
    train, test = np.split(x.flatten(0, 1).numpy(), [75_000])
    answers, pools = y.flatten(1).numpy(), ThreadpoolController()

    def ours() -> list[float]:
        return probes.probe_all(sites, labels, held_out=held_out, shuffled=False).table.score.tolist()

    def peer() -> list[float]:
        with pools.limit(limits=torch.get_num_threads()):
            return [RidgeClassifier().fit(train, own[:75_000]).score(test, own[75_000:]) for own in answers]

    np.testing.assert_allclose(ours(), peer(), atol=2e-4)
    flops = 2 * width * (75_000 * width + 100_000 * n_labels * n_classes)
    work = f"{n_labels} ridge probes of {n_classes} classes on 100,000 × {width}"
    return Comparison(work, "scikit-learn loop", ours, peer, 5, flops)
