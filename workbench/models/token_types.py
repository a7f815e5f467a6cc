"""A first layer with no position code, computed on the vocabulary in place of every pair of tokens.

A score then depends only on the two token types, so the attention on type v is (number of v so far) ×
exp(score), normalised. That takes linear time. The stream after it is a mixture of a few fixed vectors,
one per type and one per head and type, and the MLP can act on those few.
"""

from typing import cast

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.models.attention import SelfAttention, Stream
from workbench.models.base import any_hooked, has_hook
from workbench.models.layers import EPSILON, Block, Embed
from workbench.models.stack_config import StackConfig

MAX_VOCABULARY = 32


def sees_types_alone(cfg: StackConfig, block: Block) -> bool:
    """Whether the block qualifies, and no hook needs something that this route never computes."""
    if not cfg.causal or cfg.positions != "none" or cfg.window is not None or cfg.d_vocab > MAX_VOCABULARY:
        return False
    attn = block.attn
    skipped = attn.hook_q, attn.hook_k, attn.hook_v, attn.hook_attn_scores, attn.hook_pattern
    return not (has_hook(block) or has_hook(attn) or any_hooked(block.hook_resid_pre, block.ln1, *skipped))


def by_token_type(block: Block, embed: Embed, tokens: Int[Tensor, "batch pos"]) -> Stream:
    """The stream after the first block."""
    attn = cast(SelfAttention, block.attn)
    cfg, types = attn.cfg, block.ln1(embed.W_E)
    q, k, v = attn.queries_keys_values(types)
    # Positions go last, where the CPU can vectorise over them; the vocabulary is too short for that.
    one_hot = embed.one_hot(tokens).permute(2, 0, 1).contiguous()
    shares = _shares(k.transpose(0, 1) @ q.permute(1, 2, 0) / cfg.attn_scale, one_hot)
    current, shape = one_hot.flatten(1), tokens.shape

    if any_hooked(attn.hook_z, attn.hook_result):
        attn_out = attn.output(torch.einsum("hkn,khd->nhd", shares, v).unflatten(0, shape))
        return block((current.T @ embed.W_E).unflatten(0, shape), attn_out=attn_out)
    shares, writes = shares.flatten(0, 1), (v.transpose(0, 1) @ attn.W_O).flatten(0, 1)
    inner = [part for part in block.children() if part is not block.hook_resid_post]
    if cfg.norm and not cfg.attn_only and len(current) + len(shares) < cfg.d_model and not any_hooked(*inner):
        resid = _add_mlp(block, torch.cat([current, shares]), embed.W_E + attn.b_O, writes)
        return block.hook_resid_post(resid.unflatten(0, shape))
    attn_out = torch.addmm(attn.b_O, shares.T, writes.contiguous())
    return block((current.T @ embed.W_E).unflatten(0, shape), attn_out=attn_out.unflatten(0, shape))


def _shares(
    table: Float[Tensor, "head vocab vocab"], one_hot: Float[Tensor, "vocab batch pos"]
) -> Float[Tensor, "head vocab rows"]:
    """Each position's attention on each type, from the scores of key type against query type."""
    log_counts = one_hot.cumsum(-1).flatten(1).log()
    scores = table @ one_hot.flatten(1)
    top = (scores.detach() + log_counts.clamp(max=0)).amax(1, keepdim=True)
    # Subtracting the top score of the types seen so far keeps large scores from rounding the counts away.
    return (scores - top + log_counts).softmax(1)


def _add_mlp(
    block: Block,
    amounts: Float[Tensor, "parts rows"],
    types: Float[Tensor, "vocab d_model"],
    writes: Float[Tensor, "writes d_model"],
) -> Float[Tensor, "rows d_model"]:
    """The stream after the MLP, where the one before it is `amounts` of the types and the writes."""
    mlp, vectors = block.mlp, torch.cat([types, writes])
    centred = vectors - vectors.mean(-1, keepdim=True)
    variance = ((centred @ centred.T / centred.shape[1]) @ amounts * amounts).sum(0).clamp(min=0)
    normalised = torch.cat([amounts * (variance + EPSILON).rsqrt(), torch.ones_like(amounts[:1])])
    # Every row holds exactly one type, so the types can carry the output bias.
    carried = amounts.T @ torch.cat([types + mlp.b_out, writes])
    return mlp.after(normalised.T @ torch.cat([centred @ mlp.W_in, mlp.b_in[None]]), carried)
