"""The first pass: a transformer as a program that gives the same logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.decompiler.code import (
    DISTANCE,
    INDICES,
    LOGITS,
    ONE,
    PROMPTS,
    TOKENS,
    Code,
    Line,
    Term,
    divided,
)
from workbench.models import positions
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.models.layers import EPSILON
from workbench.models.stack import Stack
from workbench.models.transformer import HookedTransformer

Stream = dict[str, Tensor]
"""The residual stream, as each variable's table: it is the sum of variable @ table."""


def rewrite(
    model: HookedTransformer | EncoderDecoder, longest: int, tokens: Sequence[int], classes: Sequence[int]
) -> Code:
    """`tokens` and `classes` are the model's numbers for the program's. It reads up to `longest` tokens."""
    reader = model.encoder if isinstance(model, EncoderDecoder) else model
    writer = _Writer(torch.promote_types(reader.W_E.dtype, torch.float32), longest)
    cfg, own = reader.cfg, writer.own
    stream = {ONE: own(torch.zeros(1, cfg.d_model)), TOKENS: own(reader.W_E)[list(tokens)]}
    if cfg.positions == "learned":
        stream[INDICES] = own(reader.W_pos[:longest])
    elif cfg.positions == "sinusoidal":
        stream[INDICES] = positions.sinusoidal(torch.arange(longest), cfg.d_model, writer.dtype)
    sizes = {ONE: 1, TOKENS: len(tokens), INDICES: longest, DISTANCE: 2 * longest - 1}
    stream = writer.stack(reader, stream, "L")
    last = model.decoder if isinstance(model, EncoderDecoder) else model
    if isinstance(model, EncoderDecoder):
        sizes[PROMPTS] = model.cfg.n_prompts
        prompts = {ONE: own(torch.zeros(1, cfg.d_model)), PROMPTS: own(last.W_E)}
        stream = writer.stack(last, prompts, "D", memory=stream)
    terms = writer.read(stream, last.W_U[:, list(classes)], last.b_U[list(classes)])
    return Code(writer.lines | {LOGITS: Line("sum", "unembed").with_terms(terms)}, sizes, cfg.act_fn)


class _Writer:
    def __init__(self, dtype: torch.dtype, longest: int) -> None:
        self.dtype, self.longest = dtype, longest
        self.lines: dict[str, Line] = {}

    def own(self, weight: Tensor) -> Tensor:
        return weight.detach().cpu().to(self.dtype, copy=True)

    def read(self, stream: Stream, weight: Tensor, bias: Tensor) -> list[Term]:
        terms = [Term((name,), table @ self.own(weight)) for name, table in stream.items()]
        return [Term((ONE,), self.own(bias)[None]), *terms]

    def stack(self, stack: Stack, stream: Stream, letter: str, memory: Stream | None = None) -> Stream:
        """The stream after the last norm."""
        cfg = stack.cfg
        for layer, block in enumerate(stack.blocks):
            read = self.normed(stream, cfg.norm, f"{letter}{layer}LN1")
            for head in range(cfg.n_heads):
                name = f"{letter}{layer}H{head}"
                self.head(name, block.attn, head, read, memory or read)
                stream = stream | {name: self.own(block.attn.W_O[head])}
            stream[ONE] = stream[ONE] + self.own(block.attn.b_O)
            if not cfg.attn_only:
                name, mlp = f"{letter}{layer}MLP", block.mlp
                terms = self.read(self.normed(stream, cfg.norm, f"{letter}{layer}LN2"), mlp.W_in, mlp.b_in)
                self.lines[name] = Line("map", name, after=self.own(mlp.W_out)).with_terms(terms)
                identity = torch.eye(cfg.d_model, dtype=self.dtype)
                stream = stream | {name: identity, ONE: stream[ONE] + self.own(mlp.b_out)}
        return self.normed(stream, cfg.norm, f"{letter}{cfg.n_layers}LN")

    def normed(self, stream: Stream, norm: bool, scale: str) -> Stream:
        if not norm:
            return stream
        centred = {name: table - table.mean(1, keepdim=True) for name, table in stream.items()}
        terms = tuple(Term((name,), table) for name, table in centred.items())
        self.lines[scale] = Line("scale", scale, terms, after=torch.tensor(EPSILON, dtype=self.dtype))
        self.lines |= {divided(name, scale): Line("divide", scale, operands=(name, scale)) for name in stream}
        return {divided(name, scale): table for name, table in centred.items()}

    def head(self, name: str, attn: Any, head: int, queries: Stream, keys: Stream) -> None:
        cfg = attn.cfg
        for letter, stream in zip("QKV", (queries, keys, keys), strict=True):
            terms = self.read(stream, getattr(attn, f"W_{letter}")[head], getattr(attn, f"b_{letter}")[head])
            self.lines[f"{name}.{letter}"] = Line("sum", name).with_terms(terms)
        scores = [Term((f"{name}.K", f"{name}.Q"), torch.eye(cfg.d_head, dtype=self.dtype) / cfg.attn_scale)]
        distance = torch.arange(1 - self.longest, self.longest)
        if cfg.positions == "alibi":
            penalties = positions.alibi(distance[None], cfg.n_heads, cfg.alibi_slope, self.dtype)
            scores.append(Term((DISTANCE,), penalties[head, 0]))
        elif cfg.positions == "window":
            roles = positions.window_role(distance, cfg.window)
            scores.append(Term((DISTANCE,), self.own(attn.b_window)[head, roles]))
        sight = {"causal": cfg.causal, "window": cfg.window, "rotary": cfg.positions == "rotary"}
        self.lines[f"{name}.S"] = Line("select", name, tuple(scores), **sight)
        self.lines[name] = Line("aggregate", name, operands=(f"{name}.S", f"{name}.V"))
