"""Other people's transformers as ours: classic TransformerLens state dicts, GPT-2 folders and live models."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.devices import Device
from workbench.errors import InputError
from workbench.models.checkpoint_files import find_state, read_checkpoint
from workbench.models.config import TransformerConfig
from workbench.models.conversion import from_upstream, lacking, name_positions, pair_adjacent
from workbench.models.gpt2 import from_gpt2
from workbench.models.transformer import HookedTransformer

State = dict[str, Tensor]
_OTHER_LAYOUT = (
    "for another layout, load it into your own module and pass that to wb.diagnose, or name a function that "
    "returns it, as FILE.py:FUNCTION"
)
_BUFFER = re.compile(r"blocks\.\d+\.attn\.(mask|IGNORE|rotary_sin|rotary_cos)")
_NORM = re.compile(r"(blocks\.\d+\.ln[12]|ln_final)\.[wb]")
_SIZES = {"embed.W_E": 2, "blocks.0.attn.W_Q": 3, "unembed.W_U": 2}


def import_model(
    source: str | Path | Mapping[str, Any] | nn.Module,
    *,
    causal: bool | None = None,
    norm: bool | None = None,
    act_fn: str | None = None,
    positions: str | None = None,
    attn_scale: float | None = None,
    key: str | None = None,
    device: Device = "auto",
) -> HookedTransformer:
    """Read a checkpoint, a state dict, a Hugging Face GPT-2 folder or model, or a TransformerLens model.

    Sizes are inferred, and layer norms are folded into the weights that read them. A state dict cannot hold
    the settings that are keywords here, which are those of `TransformerConfig`: any that is assumed is
    printed. `key` chooses among several state dicts in one file. No code in a file is run.
    """
    keywords = {
        "causal": causal,
        "norm": norm,
        "act_fn": act_fn,
        "positions": positions,
        "attn_scale": attn_scale,
    }
    given = {name: value for name, value in keywords.items() if value is not None}
    if isinstance(source, nn.Module) and (hasattr(source, "cfg") or not hasattr(source, "save_pretrained")):
        if not hasattr(source, "cfg"):
            raise InputError(f"a {type(source).__name__} needs no importing: pass it straight to wb.diagnose")
        ours = source if isinstance(source, HookedTransformer) else from_upstream(source)
        weights = {name: x.clone() for name, x in ours.state_dict().items()}
        return ours.cfg.replace(**given, device=str(device)).build(weights=weights).eval()
    try:
        state, stated = _read(source, key)
        model, assumed = _build(state, stated, given, str(device))
    except InputError as error:
        raise InputError(f"{source}: {error}" if isinstance(source, str | Path) else str(error)) from None
    if assumed:
        told = ", ".join(
            f"{name}={value!r}" if name != "attn_scale" else f"{name}=sqrt(d_head)"
            for name, value in assumed.items()
        )
        print(f"Assumed {told}, which the checkpoint does not say. Pass others if these are wrong.")
    return model.eval()


def _read(source: Any, key: str | None) -> tuple[State, Mapping[str, Any]]:
    """A classic state dict, and any classic config that came with it."""
    if isinstance(source, nn.Module):
        return from_gpt2(source.state_dict(), source.config.to_dict())  # type: ignore[operator, union-attr]
    if not isinstance(source, str | Path | Mapping):
        raise InputError(f"import_model takes a path, a state dict or a model, not a {type(source).__name__}")
    content = source
    if not isinstance(source, Mapping):
        path = Path(source).expanduser()
        if path.is_dir():
            files = [
                path / name for name in ("model.safetensors", "pytorch_model.bin") if (path / name).exists()
            ]
            if not files or not (path / "config.json").exists():
                raise InputError(
                    "a GPT-2 folder needs config.json, and model.safetensors or pytorch_model.bin"
                )
            return from_gpt2(find_state(read_checkpoint(files[0]), key), _gpt2_config(path))
        content = read_checkpoint(path)
    state = find_state(content, key)
    if any(name.endswith("h.0.attn.c_attn.weight") for name in state) and not isinstance(source, Mapping):
        if not (path.parent / "config.json").exists():
            raise InputError(f"GPT-2's tensors need their config.json beside them; {_OTHER_LAYOUT}")
        return from_gpt2(state, _gpt2_config(path.parent))
    # A wrapper such as DataParallel puts its own name before every tensor's.
    prefix = next((name.removesuffix("embed.W_E") for name in state if name.endswith("embed.W_E")), "")
    configs = [content.get(name) for name in ("config", "cfg")]  # type: ignore[union-attr]
    stated = next((config for config in configs if isinstance(config, Mapping)), {})
    # None leaves a setting open, except that it is the name for no normalisation.
    stated = {name: x for name, x in stated.items() if x is not None or name == "normalization_type"}
    return {name.removeprefix(prefix): x for name, x in state.items()}, stated


def _gpt2_config(folder: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"config.json is damaged ({error}); fetch it again") from None
    if "task_kind" in config:
        raise InputError("this is a run folder; open it with wb.load")
    return config


def _build(
    state: State, stated: Mapping[str, Any], given: dict[str, Any], device: str
) -> tuple[HookedTransformer, dict[str, Any]]:
    """The model, and the settings that were assumed."""
    for name, axes in _SIZES.items():
        if name not in state or state[name].ndim != axes:
            raise InputError(
                f"the tensor {name} is missing, or not of {axes} axes (the first is {next(iter(state))}), "
                f"so this is no whole TransformerLens state dict; {_OTHER_LAYOUT}"
            )
    if feature := lacking(stated.get):
        raise InputError(f"the workbench's transformer cannot hold {feature}; {_OTHER_LAYOUT}")
    double = state["embed.W_E"].dtype == torch.float64
    weights = {n: x.detach().cpu().double() for n, x in state.items() if not _BUFFER.fullmatch(n)}
    gains = {name: weights.pop(name) for name in list(weights) if _NORM.fullmatch(name)}
    sizes = _sizes(weights, stated)
    known = _stated(stated, sizes["d_head"]) | _shown(state, bool(gains))
    if gains and given.get("norm") is False:
        raise InputError("it holds the weights of layer norms, so norm=False cannot be right")
    usual = {"causal": True, "norm": _looks_folded(weights), "attn_scale": sizes["d_head"] ** 0.5}
    usual |= {"act_fn": "relu"} if sizes["d_mlp"] else {}
    settings = {**sizes, **usual, **known, **given}
    config = TransformerConfig(**settings, dtype="float64" if double else "float32", device="meta")
    table = None if config.positions == "learned" else weights.pop("pos_embed.W_pos", None)
    if table is not None and table.any() and name_positions(state["pos_embed.W_pos"]) != config.positions:
        raise InputError(f"it holds a learned position table, so positions={config.positions!r} is not right")
    _check_tensors(weights | gains, config, bool(gains))
    _fold(weights, gains)
    if config.positions == "rotary" and not _pairs_are_adjacent(state, stated, config):
        pair_adjacent(weights)
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in weights.items()}
    assumed = {name: value for name, value in usual.items() if name not in known and name not in given}
    return config.replace(device=device).build(weights=copies), assumed


def _sizes(weights: State, stated: Mapping[str, Any]) -> dict[str, int]:
    layers = max(int(match[1]) for name in weights if (match := re.match(r"blocks\.(\d+)\.", name))) + 1
    n_heads, d_model, d_head = weights["blocks.0.attn.W_Q"].shape
    widths = [
        x.shape[-1] for name, x in weights.items() if name.endswith(("mlp.W_in", "mlp.b_in")) and x.ndim
    ]
    table = weights.get("pos_embed.W_pos")
    return {
        "n_layers": max(layers, stated.get("n_layers", 0)),
        "d_model": d_model,
        "n_heads": n_heads,
        "d_head": d_head,
        "d_mlp": widths[0] if widths else 0,
        "d_vocab": len(weights["embed.W_E"]),
        "d_vocab_out": weights["unembed.W_U"].shape[1],
        "n_ctx": len(table) if table is not None and table.ndim else stated.get("n_ctx", 1024),
    }


def _stated(config: Mapping[str, Any], d_head: int) -> dict[str, Any]:
    """Our settings for those that a classic config gives."""
    known = {"act_fn": config["act_fn"]} if config.get("act_fn") and not config.get("attn_only") else {}
    if "attention_dir" in config:
        known["causal"] = config["attention_dir"] == "causal"
    if "normalization_type" in config:
        known["norm"] = config["normalization_type"] is not None
    if config.get("positional_embedding_type") in ("rotary", "alibi"):
        known["positions"] = config["positional_embedding_type"]
    if config.get("use_local_attn") and "local" in (config.get("attn_types") or ()):
        known["window"] = config["window_size"]
    if config.get("use_attn_scale") is False:
        known["attn_scale"] = 1.0
    elif config.get("attn_scale", -1) > 0:
        known["attn_scale"] = float(config["attn_scale"])
    elif config.get("use_attn_scale"):
        known["attn_scale"] = d_head**0.5
    return known


def _shown(state: State, has_norms: bool) -> dict[str, Any]:
    """The settings that the tensors themselves give away."""
    shown: dict[str, Any] = {"norm": True} if has_norms else {}
    if "blocks.0.attn.rotary_sin" in state:
        shown["positions"] = "rotary"
    masks = [x for name, x in state.items() if name.endswith("attn.mask") and x.ndim == 2 and x.numel()]
    windows = {int(mask[-1].sum()) for mask in masks}
    if len(windows) > 1:
        raise InputError(
            f"the workbench's transformer cannot hold a window in only some layers; {_OTHER_LAYOUT}"
        )
    return shown | ({"window": windows.pop()} if masks and not masks[0][-1].all() else {})


def _looks_folded(weights: State) -> bool:
    """Folding a layer norm centres the weights that read it, which training alone never does."""
    readers = [x for name, x in weights.items() if name.endswith(("W_Q", "W_K", "W_V")) and x.ndim == 3]
    return all(x.mean(1).abs().max() < 2e-3 * x.abs().mean() for x in readers)


def _pairs_are_adjacent(state: State, stated: Mapping[str, Any], config: TransformerConfig) -> bool:
    """Whether the rotary code turns neighbouring coordinates together, as ours does, or the two halves."""
    if (sines := state.get("blocks.0.attn.rotary_sin")) is None or len(sines) < 2:
        return bool(stated.get("rotary_adjacent_pairs", True))
    ours = (10_000 ** -(torch.arange(0, config.d_head, 2) / config.d_head)).sin()
    for adjacent, expected in ((True, ours.repeat_interleave(2)), (False, ours.repeat(2))):
        if sines[1].shape == expected.shape and sines[1].cpu().float().allclose(expected, rtol=1e-2):
            return adjacent
    raise InputError(
        f"its rotary code has another base than 10,000, or turns part of a head; {_OTHER_LAYOUT}"
    )


def _check_tensors(found: State, config: TransformerConfig, has_norms: bool) -> None:
    wanted = {name: x.shape for name, x in config.build().state_dict().items()}
    if has_norms:
        norms = filter(None, map(_norm_before, wanted))
        wanted |= {f"{norm}.{part}": torch.Size([config.d_model]) for norm in norms for part in "wb"}
    for what, names in (("unknown", found.keys() - wanted.keys()), ("missing", wanted.keys() - found.keys())):
        if names:
            more = f" and {len(names) - 2} more" * (len(names) > 2)
            way_out = (
                "if the model has another position code, pass positions="
                if names == {"pos_embed.W_pos"}
                else _OTHER_LAYOUT
            )
            raise InputError(f"{what} tensors: {', '.join(sorted(names)[:2])}{more}; {way_out}")
    for name, shape in wanted.items():
        if found[name].shape != shape:
            raise InputError(
                f"{name} has shape {list(found[name].shape)}, not {list(shape)}; {_OTHER_LAYOUT}"
            )
        if not found[name].isfinite().all():
            raise InputError(f"{name} holds NaN or infinity; use a checkpoint from before training diverged")


def _norm_before(name: str) -> str | None:
    """The layer norm whose output a weight matrix reads."""
    block, leaf = name.rsplit(".", 2)[0], name.rpartition(".")[2]
    norms = {"W_Q": f"{block}.ln1", "W_K": f"{block}.ln1", "W_V": f"{block}.ln1", "W_in": f"{block}.ln2"}
    return (norms | {"W_U": "ln_final"}).get(leaf)


def _fold(weights: State, gains: State) -> None:
    for name, matrix in list(weights.items()):
        if gains and (norm := _norm_before(name)):
            bias = name.replace(".W_", ".b_")
            weights[bias] = weights[bias] + gains[f"{norm}.b"] @ matrix
            weights[name] = gains[f"{norm}.w"][:, None] * matrix
