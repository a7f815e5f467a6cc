"""A Hugging Face GPT-2's tensors and settings, under TransformerLens's classic names."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.errors import InputError

_RENAMED = {"wte.weight": "embed.W_E", "wpe.weight": "pos_embed.W_pos"}
_RENAMED |= {"ln_f.weight": "ln_final.w", "ln_f.bias": "ln_final.b"}
_IN_BLOCK = {
    "ln_1.weight": "ln1.w", "ln_1.bias": "ln1.b", "ln_2.weight": "ln2.w", "ln_2.bias": "ln2.b",
    "mlp.c_fc.weight": "mlp.W_in", "mlp.c_fc.bias": "mlp.b_in",
    "mlp.c_proj.weight": "mlp.W_out", "mlp.c_proj.bias": "mlp.b_out", "attn.c_proj.bias": "attn.b_O",
}  # fmt: skip
_BUFFERS = ("attn.bias", "attn.masked_bias")


def from_gpt2(
    state: Mapping[str, Tensor], config: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The classic state dict and config. A tensor with no classic name keeps its own."""
    if config.get("model_type") != "gpt2":
        raise InputError(
            f"its model_type is {config.get('model_type')!r}, and only GPT-2 is imported; "
            "load it with transformers, and pass the module to wb.diagnose"
        )
    heads, classic = config.get("n_head", 12), {}
    for name, x in state.items():
        name = name.removeprefix("transformer.")
        layer, leaf = match.groups() if (match := re.fullmatch(r"h\.(\d+)\.(.+)", name)) else (None, name)
        block = f"blocks.{layer}."
        if leaf.startswith(("attn.c_attn.", "attn.c_proj.weight")) and (x.ndim == 0 or len(x) % heads):
            raise InputError(
                f"{name} has shape {list(x.shape)}, which does not fit config.json's {heads} heads"
            )
        if leaf.startswith("attn.c_attn."):
            parts = x.unflatten(-1, (3, heads, -1)).movedim((-3, -2), (0, 1))
            shrink = int(layer or 0) + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
            for letter, part in zip("QKV", (parts[0] / shrink, parts[1], parts[2]), strict=True):
                classic[f"{block}attn.{'W' if x.ndim == 2 else 'b'}_{letter}"] = part
        elif leaf == "attn.c_proj.weight":
            classic[f"{block}attn.W_O"] = x.unflatten(0, (heads, -1))
        elif leaf in ("lm_head.weight", "score.weight"):
            classic["unembed.W_U"] = x.T
        elif leaf not in _BUFFERS:
            classic[block + _IN_BLOCK[leaf] if leaf in _IN_BLOCK else _RENAMED.get(name, name)] = x
    if config.get("tie_word_embeddings", True) and "embed.W_E" in classic:
        classic.setdefault("unembed.W_U", classic["embed.W_E"].T)
    if "unembed.W_U" in classic:
        classic["unembed.b_U"] = torch.zeros_like(classic["unembed.W_U"][0])
    activation = config.get("activation_function", "gelu_new")
    return classic, {
        "n_layers": config.get("n_layer", 12),
        "attention_dir": "causal",
        "normalization_type": "LN",
        "act_fn": "gelu_new" if activation in ("gelu_fast", "gelu_pytorch_tanh") else activation,
        "eps": config.get("layer_norm_epsilon", 1e-5),
        "use_attn_scale": config.get("scale_attn_weights", True),
        "positional_embedding_type": "standard",
    }
