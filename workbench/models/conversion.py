"""Convert our transformers to TransformerLens's and back. Every conversion is checked on its logits."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
import transformer_lens
from torch import Tensor, nn

from workbench.errors import InputError, unknown
from workbench.models.base import HookedModel
from workbench.models.config import TransformerConfig
from workbench.models.layers import ACTIVATIONS, EPSILON
from workbench.models.positions import sinusoidal
from workbench.models.transformer import HookedTransformer

_SHARED = ("n_layers", "d_model", "n_heads", "d_head", "d_vocab", "n_ctx")
# Upstream's options for which our model has no part, each with the values that mean "off".
_LACKING: dict[str, tuple[Any, ...]] = {
    "normalization_type": (None, "LN", "LNPre"),
    "positional_embedding_type": (None, "standard", "rotary", "alibi"),
    "gated_mlp": (None, False),
    "final_rms": (None, False),
    "parallel_attn_mlp": (None, False),
    "num_experts": (None,),
    "use_qk_norm": (None, False),
    "post_embedding_ln": (None, False),
    "scale_attn_by_inverse_layer_idx": (None, False),
    "use_normalization_before_and_after": (None, False),
    "attn_scores_soft_cap": (None, -1, 0),
    "output_logits_soft_cap": (None, -1, 0),
}


def as_workbench(model: nn.Module) -> Any:
    """A TransformerLens transformer converted to ours; any other model unchanged."""
    return from_upstream(model) if _kind(model) else model


def to_upstream(
    model: nn.Module, target: Literal["auto", "classic", "bridge"] = "auto", *, n_ctx: int | None = None
) -> Any:
    """A copy of our `HookedTransformer` as TransformerLens's own model.

    Args:
        target: "classic" is 3.9's `HookedTransformer`, and "bridge" is version 4's `TransformerBridge`.
            "auto" takes the one that is installed.
        n_ctx: the longest input. Upstream limits every model; by default, to the config's `n_ctx`.
    """
    if not isinstance(model, HookedTransformer):
        raise InputError(
            f"TransformerLens cannot hold a {type(model).__name__}: no cross-attention or recurrence"
        )
    if target not in ("auto", "classic", "bridge"):
        raise unknown("target", target, ["auto", "classic", "bridge"])
    has_classic = importlib.util.find_spec("transformer_lens.HookedTransformer") is not None
    classic = has_classic if target == "auto" else target == "classic"
    if classic and not has_classic:
        raise InputError("TransformerLens 4 has no HookedTransformer; use target='bridge', or install 3.9")
    if has_classic and not classic:
        raise InputError("converting to a bridge needs TransformerLens 4; with 3.9, use target='classic'")
    cfg = model.cfg
    n_ctx = cfg.n_ctx if n_ctx is None else n_ctx
    if n_ctx < 1 or (cfg.positions == "learned" and n_ctx > cfg.n_ctx):
        raise InputError(
            f"n_ctx must be positive, and at most {cfg.n_ctx} with learned positions; got {n_ctx}"
        )
    if feature := _beyond_upstream(cfg, classic):
        raise InputError(
            f"TransformerLens's {'HookedTransformer' if classic else 'bridge'} cannot hold {feature}"
        )

    weights = {name: weight.detach().clone() for name, weight in model.state_dict().items()}
    if cfg.positions != "rotary":
        table = _position_table(cfg.positions, n_ctx, model.W_E)
        weights["pos_embed.W_pos"] = weights.get("pos_embed.W_pos", table)[:n_ctx]
    settings = {
        name: getattr(cfg, name) for name in (*_SHARED, "d_vocab_out", "act_fn", "attn_only", "attn_scale")
    }
    settings |= {
        "n_ctx": n_ctx,
        "d_mlp": cfg.d_mlp or None,
        "normalization_type": cfg.normalization_type,
        "attention_dir": "causal" if cfg.causal else "bidirectional",
        "positional_embedding_type": cfg.positions if cfg.positions in ("rotary", "alibi") else "standard",
        "rotary_adjacent_pairs": True,
        "init_weights": False,
        "dtype": model.W_E.dtype,
        "device": str(model.W_E.device),
    }
    # Building a model draws random weights, which must not move the caller's generator.
    with torch.random.fork_rng(devices=[]):
        upstream = _classic(cfg, settings, weights) if classic else _bridge(settings, weights)
    if cfg.positions in ("none", "sinusoidal", "alibi"):
        upstream.pos_embed.requires_grad_(False)
    _check_logits(model, upstream, n_ctx)
    return upstream.train(model.training)


def _beyond_upstream(cfg: TransformerConfig, classic: bool) -> str | None:
    if cfg.positions == "window":
        return "window positions"
    for used, feature in ((cfg.window is not None, "a window"), (cfg.positions == "alibi", "ALiBi")):
        if used and not (classic and cfg.causal):
            return f"{feature} with bidirectional attention" if classic else feature
    return "one ALiBi slope for all heads" if cfg.positions == "alibi" and cfg.alibi_slope else None


def _position_table(positions: str, n_ctx: int, like: Tensor) -> Tensor:
    """The learned table that does the work of a computed code, or of none."""
    table = sinusoidal(torch.arange(n_ctx, device=like.device), like.shape[1], like.dtype)
    return table if positions == "sinusoidal" else torch.zeros_like(table)


def _classic(cfg: TransformerConfig, settings: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    if cfg.window is not None:
        settings |= {
            "use_local_attn": True,
            "window_size": cfg.window,
            "attn_types": ["local"] * cfg.n_layers,
        }
    with warnings.catch_warnings():
        # The caller asked for the class that 3.9 deprecates.
        warnings.filterwarnings("ignore", "HookedTransformer", DeprecationWarning)
        upstream = transformer_lens.HookedTransformer(transformer_lens.HookedTransformerConfig(**settings))
    upstream.load_state_dict(dict(upstream.named_buffers()) | weights)
    return upstream


def _bridge(settings: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

    if settings["attn_scale"] == 1:
        # The bridge refuses a scale of one, so the queries grow to cancel the usual scale.
        settings["attn_scale"] = settings["d_head"] ** 0.5
        for name in weights:
            if name.endswith("_Q"):
                weights[name] *= settings["attn_scale"]
    cfg = TransformerBridgeConfig(**settings)
    bridge = TransformerBridge.boot_native(cfg, device=settings["device"], dtype=settings["dtype"])
    bridge.load_state_dict(convert_tl_checkpoint(weights, cfg))
    return bridge


def _kind(model: nn.Module) -> str | None:
    if isinstance(model, HookedModel):
        return None
    names = {kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformer_lens.")}
    return next((name for name in ("HookedTransformer", "TransformerBridge") if name in names), None)


def from_upstream(upstream: Any) -> HookedTransformer:
    """A copy of TransformerLens's `HookedTransformer` or `TransformerBridge` as our model.

    Layer norms' gains and biases are folded into the weights that read them, so the residual stream
    and the logits stay the same. A position table of zeros becomes no position code.
    """
    if not _kind(upstream):
        raise InputError(
            f"expected TransformerLens's HookedTransformer or bridge, not {type(upstream).__name__}"
        )
    if feature := lacking(lambda name: getattr(upstream.cfg, name, None)):
        raise InputError(f"the workbench's transformer cannot hold {feature}")
    with torch.no_grad():
        weights = _read_weights(upstream)
    cfg, embedding = upstream.cfg, weights["embed.W_E"]
    positions = cfg.positional_embedding_type
    if positions not in ("rotary", "alibi"):
        table = upstream.pos_embed.W_pos.detach()
        positions = name_positions(table)
        if positions == "learned":
            weights["pos_embed.W_pos"] = table
    classic = _kind(upstream) == "HookedTransformer"
    # A native bridge accepts a window and an unscaled attention, and ignores both.
    window = cfg.window_size if classic and cfg.use_local_attn and "local" in cfg.attn_types else None
    unscaled = classic and not cfg.use_attn_scale
    if positions == "rotary" and classic and not cfg.rotary_adjacent_pairs:
        pair_adjacent(weights)
    stated = cfg.attn_scale if cfg.use_attn_scale and cfg.attn_scale > 0 else cfg.d_head**0.5
    config = TransformerConfig(
        **{name: getattr(cfg, name) for name in _SHARED},
        d_vocab_out=len(weights["unembed.b_U"]),
        d_mlp=0 if cfg.attn_only else cfg.d_mlp,
        act_fn=cfg.act_fn if cfg.act_fn in ACTIVATIONS else "relu",
        positions=positions,
        causal=cfg.attention_dir == "causal",
        window=window,
        norm=cfg.normalization_type is not None,
        attn_scale=1.0 if unscaled else float(stated),
        dtype="float64" if embedding.dtype == torch.float64 else "float32",
        device=str(embedding.device),
    )
    copies = {name: w.detach().clone(memory_format=torch.contiguous_format) for name, w in weights.items()}
    model = HookedTransformer(config, weights=copies)
    _check_logits(model, upstream, cfg.n_ctx)
    return model.train(upstream.training)


def name_positions(table: Tensor) -> str:
    """The position code that a table holds."""
    same = (p for p in ("none", "sinusoidal") if table.equal(_position_table(p, len(table), table)))
    return next(same, "learned")


def pair_adjacent(weights: dict[str, Tensor]) -> None:
    """Reorder queries and keys from a rotary code that pairs a head's two halves, to ours."""
    for name in [name for name in weights if name.endswith(("_Q", "_K"))]:
        weights[name] = weights[name].unflatten(-1, (2, -1)).mT.flatten(-2)


def lacking(setting: Callable[[str], Any]) -> str | None:
    """The first of upstream's settings for which our model has no part. One that is not set gives None."""
    allowed = dict(_LACKING)
    if not setting("attn_only"):
        allowed["act_fn"] = (None, *ACTIVATIONS)
    if setting("normalization_type") is not None:
        allowed["eps"] = (None, EPSILON)
    if setting("positional_embedding_type") == "rotary":
        allowed |= {"rotary_base": (None, 10_000), "rope_scaling": (None,)}
        allowed["rotary_dim"] = (None, setting("d_head"))
    for name, values in allowed.items():
        if setting(name) not in values:
            return f"{name}={setting(name)!r}"
    mixed = setting("use_local_attn") and len(set(setting("attn_types") or ())) > 1
    return "a window in only some layers" if mixed else None


def _read_weights(upstream: Any) -> dict[str, Tensor]:
    """The classic weights, which both upstream classes offer under the same attribute names."""
    cfg = upstream.cfg
    weights = {"embed.W_E": upstream.embed.W_E}

    def read(path: str, layer: Any, suffix: str, norm: Any = None) -> None:
        W, b = getattr(layer, f"W_{suffix}"), getattr(layer, f"b_{suffix}")
        b = W.new_zeros(W.shape[-1:] if suffix == "O" else W.shape[:-2] + W.shape[-1:]) if b is None else b
        if suffix in ("K", "V"):
            W, b = (x.repeat_interleave(cfg.n_heads // len(x), 0) for x in (W, b))
        if norm is not None and cfg.normalization_type == "LN":
            W, b = norm.w[:, None] * W, b + norm.b @ W
        weights[f"{path}.W_{suffix}"], weights[f"{path}.b_{suffix}"] = W, b

    for number, block in enumerate(upstream.blocks):
        for suffix in "QKV":
            read(f"blocks.{number}.attn", block.attn, suffix, block.ln1)
        read(f"blocks.{number}.attn", block.attn, "O")
        if not cfg.attn_only:
            read(f"blocks.{number}.mlp", block.mlp, "in", block.ln2)
            read(f"blocks.{number}.mlp", block.mlp, "out")
    read("unembed", upstream.unembed, "U", getattr(upstream, "ln_final", None))
    return weights


def _check_logits(ours: HookedTransformer, upstream: nn.Module, n_ctx: int) -> None:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(ours.cfg.d_vocab, (4, min(n_ctx, 128)), generator=generator).to(ours.W_E.device)
    training = upstream.training
    try:
        with torch.no_grad():
            expected, found = upstream.eval()(tokens), ours(tokens)
    finally:
        upstream.train(training)
    precision = max(1e-4, 10 * torch.finfo(expected.dtype).eps)
    gap = float((found - expected).abs().max())
    if not gap <= precision * max(1.0, float(expected.abs().max())):
        raise InputError(
            f"the converted model's logits differ by {gap:.2g}: the original has hooks attached, "
            "NaN weights, or a feature that the target cannot hold"
        )
