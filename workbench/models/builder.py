"""Set a transformer's weights by hand, in terms of named subspaces of its residual stream.

b = Builder(d_vocab=2, n_ctx=8)
bit = b.store("bit", b.token()[1])
mean = b.store("mean", b.attend(0, query=0, key=0, value=bit))
excess = b.store("excess", b.relu(0, mean - 0.5))
model = b.build(logits=concat(0.01, excess), positions="none")   # class 1: mostly ones so far
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.models.affine import Affine, Source, as_float, constant
from workbench.models.base import MAX_PARAMETERS
from workbench.models.config import EncoderDecoderConfig, TransformerConfig
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.models.transformer import HookedTransformer


@dataclass(frozen=True)
class _Head:
    query: Affine
    key: Affine
    value: Affine
    window_scores: tuple[float, float, float] | None


class Builder:
    """Collects heads and ReLU units, layer by layer. The model has no norm, and its scores are not scaled.

    `token`, `position`, `attend` and `relu` give outputs, which `store` or `write` put into the stream.
    Heads, units and logits read only the stream. Every layer is padded to the widest one.
    """

    def __init__(self, d_vocab: int, n_ctx: int) -> None:
        self.d_vocab, self.n_ctx = d_vocab, n_ctx
        self.subspaces: dict[str, slice] = {}
        self.d_model = 0
        self._heads: dict[int, list[_Head]] = defaultdict(list)
        self._units: dict[int, list[Affine]] = defaultdict(list)
        self._writes: list[tuple[Affine, Affine]] = []

    def token(self, table: Any = None) -> Affine:
        """The token's row of a `[d_vocab, width]` table; by default its one-hot code."""
        return _rows(Source("token", 0, self.d_vocab), table)

    def position(self, table: Any = None) -> Affine:
        """The position's row of an `[n_ctx, width]` table; by default its one-hot code."""
        return _rows(Source("position", 0, self.n_ctx), table)

    def attend(
        self,
        layer: int,
        query: Any,
        key: Any,
        value: Any,
        window_scores: tuple[float, float, float] | None = None,
    ) -> Affine:
        """A new head's mix of `value`, weighted by softmax(query · key).

        With window positions, `window_scores` are added for the newest key, the oldest and the rest.
        """
        head = _Head(constant(query), constant(key), constant(value), window_scores)
        if head.query.width != head.key.width:
            raise ValueError(f"a query of width {head.query.width} meets a key of width {head.key.width}")
        self._heads[layer].append(head)
        return Affine.of(Source("head", 0, head.value.width, layer, len(self._heads[layer]) - 1))

    def relu(self, layer: int, pre: Affine, out: Any = None) -> Affine:
        """New units of a layer's MLP: ReLU(pre) @ out. With many units, `out` spares an identity matrix."""
        source = Source("mlp", sum(units.width for units in self._units[layer]), pre.width, layer)
        self._units[layer].append(pre)
        return _rows(source, out)

    def subspace(self, name: str, size: int) -> Affine:
        """New coordinates of the stream, which hold zero until something is written to them."""
        if name in self.subspaces:
            raise ValueError(f"the subspace {name!r} exists already")
        source = Source("stream", self.d_model, size)
        self.subspaces[name] = source.span
        self.d_model += size
        return Affine.of(source)

    def write(self, target: Affine, output: Affine) -> None:
        """Add an output to a subspace, or to part of one. Its constant is added by its first source."""
        if target.width != output.width or not output.terms or any(s.kind == "stream" for s in output.terms):
            raise ValueError(
                "write takes an output of token, position, attend or relu, as wide as its target"
            )
        self._writes.append((target, output))

    def store(self, name: str, output: Affine) -> Affine:
        """Write an output to a new subspace, and return that."""
        target = self.subspace(name, output.width)
        self.write(target, output)
        return target

    def build(self, logits: Affine, **settings: Any) -> HookedTransformer:
        """The model. `settings` are `TransformerConfig`'s: positions, causal, window, dtype, device..."""
        cfg = TransformerConfig(**{**self._sizes(), "d_vocab_out": logits.width, **settings})
        model = HookedTransformer(cfg, weights=self._weights(cfg, logits))
        model.subspaces = dict(self.subspaces)
        return model

    def build_with_decoder(self, decoder: "Builder", logits: Affine, **settings: Any) -> EncoderDecoder:
        """This as the encoder. The decoder's tokens are its prompt; its keys and values read our stream."""
        ours, theirs = self._sizes(), decoder._sizes()
        sizes = ours | {name: max(ours[name], theirs[name]) for name in ("d_model", "n_heads", "d_head")}
        sizes |= {"n_prompts": decoder.d_vocab, "d_vocab_out": logits.width}
        sizes |= {"decoder_layers": theirs["n_layers"], "decoder_d_mlp": theirs["d_mlp"]}
        cfg = EncoderDecoderConfig(**{**sizes, **settings})
        weights = {f"encoder.{name}": w for name, w in self._weights(cfg.side("encoder"), None).items()}
        weights |= {f"decoder.{name}": w for name, w in decoder._weights(cfg.side("decoder"), logits).items()}
        model = EncoderDecoder(cfg, weights=weights)
        model.encoder.subspaces, model.decoder.subspaces = dict(self.subspaces), dict(decoder.subspaces)
        return model

    def _sizes(self) -> dict[str, Any]:
        heads = [head for layer in self._heads.values() for head in layer]
        return {
            "d_vocab": self.d_vocab,
            "n_ctx": self.n_ctx,
            "d_model": self.d_model,
            "n_layers": 1 + max([0, *self._heads, *self._units]),
            "n_heads": max([1, *map(len, self._heads.values())]),
            "d_head": max([1, *(max(head.key.width, head.value.width) for head in heads)]),
            "d_mlp": max([0, *(sum(units.width for units in layer) for layer in self._units.values())]),
            "norm": False,
            "attn_scale": 1.0,
        }

    def _weights(self, cfg: TransformerConfig, logits: Affine | None) -> dict[str, Tensor]:
        weights = _zero_weights(cfg)
        for layer, heads in self._heads.items():
            attn = f"blocks.{layer}.attn"
            for number, head in enumerate(heads):
                for letter, vector in zip("QKV", (head.query, head.key, head.value), strict=True):
                    _read(
                        vector, weights[f"{attn}.W_{letter}"][number], weights[f"{attn}.b_{letter}"][number]
                    )
                if head.window_scores is not None:
                    weights[f"{attn}.b_window"][number] = as_float(head.window_scores)
        for layer, groups in self._units.items():
            start, mlp = 0, f"blocks.{layer}.mlp"
            for units in groups:
                _read(units, weights[f"{mlp}.W_in"][:, start:], weights[f"{mlp}.b_in"][start:])
                start += units.width
        for target, output in self._writes:
            _write(target, output, weights)
        if logits is None:
            del weights["unembed.W_U"], weights["unembed.b_U"]
        else:
            _read(logits, weights["unembed.W_U"], weights["unembed.b_U"])
        return weights


def _rows(source: Source, table: Any) -> Affine:
    if table is None:
        return Affine.of(source)
    table = as_float(table).reshape(source.size, -1)
    return Affine({source: table}, table.new_zeros(table.shape[1]))


def _zero_weights(cfg: TransformerConfig) -> dict[str, Tensor]:
    size = cfg.n_layers * cfg.d_model * (4 * cfg.n_heads * cfg.d_head + 2 * cfg.d_mlp)
    if size > MAX_PARAMETERS:
        raise InputError(f"the construction would have {size:,} weights; the limit is {MAX_PARAMETERS:,}")
    shapes = HookedTransformer(cfg.replace(device="meta")).state_dict()
    return {name: torch.zeros(weight.shape, dtype=weight.dtype) for name, weight in shapes.items()}


def _read(vector: Affine, matrix: Tensor, bias: Tensor) -> None:
    for source, term in vector.terms.items():
        if source.kind != "stream":
            raise ValueError(f"only the stream can be read: store the {source.kind}'s output first")
        matrix[source.span, : vector.width] = term
    bias[: vector.width] = vector.bias


def _write(target: Affine, output: Affine, weights: dict[str, Tensor]) -> None:
    for number, (source, term) in enumerate(output.terms.items()):
        matrix, bias = _writer(source, weights)
        for subspace, placement in target.terms.items():
            matrix[source.span, subspace.span] += term @ placement.T
            if number == 0:
                bias[..., subspace.span] += output.bias @ placement.T


def _writer(source: Source, weights: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The matrix through which a source writes to the stream, and where its constant goes."""
    block = f"blocks.{source.layer}"
    if source.kind == "head":
        return weights[f"{block}.attn.W_O"][source.head], weights[f"{block}.attn.b_O"]
    if source.kind == "mlp":
        return weights[f"{block}.mlp.W_out"], weights[f"{block}.mlp.b_out"]
    table = weights["embed.W_E" if source.kind == "token" else "pos_embed.W_pos"]
    return table, table
