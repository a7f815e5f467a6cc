"""The parts of a transformer other than attention, and the block that joins them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from workbench.errors import InputError
from workbench.models.attention import CrossAttention, KeyMask, SelfAttention, Stream
from workbench.models.base import Site, parameter
from workbench.models.positions import places
from workbench.models.stack_config import StackConfig

EPSILON = 1e-5
ACTIVATIONS: dict[str, Any] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
}


class Embed(nn.Module):
    def __init__(self, d_vocab: int, d_model: int) -> None:
        super().__init__()
        self.W_E = parameter(d_vocab, d_model)

    def forward(self, tokens: Int[Tensor, "*rows"]) -> Float[Tensor, "*rows d_model"]:
        return _look_up(tokens, self.W_E)

    def one_hot(self, tokens: Int[Tensor, "*rows"]) -> Float[Tensor, "*rows vocab"]:
        return _look_up(tokens, torch.eye(len(self.W_E), dtype=self.W_E.dtype, device=self.W_E.device))


def _look_up(tokens: Tensor, table: Tensor) -> Tensor:
    try:
        return F.embedding(tokens, table)
    except IndexError:
        raise InputError(f"a token is outside the model's vocabulary, 0 to {len(table) - 1}") from None


class PosEmbed(nn.Module):
    def __init__(self, n_ctx: int, d_model: int) -> None:
        super().__init__()
        self.W_pos = parameter(n_ctx, d_model)

    def forward(self, start: int, stop: int, mask: KeyMask = None) -> Float[Tensor, "... pos d_model"]:
        n_ctx = len(self.W_pos)
        if stop > n_ctx and (length := stop if mask is None else int(mask.sum(1).max())) > n_ctx:
            raise InputError(
                f"the input has {length} positions, and the model learned only {n_ctx}; shorten it"
            )
        return (
            self.W_pos[start:stop]
            if mask is None
            else F.embedding(places(mask).clamp(max=n_ctx - 1), self.W_pos)
        )


class Unembed(nn.Module):
    def __init__(self, d_model: int, d_vocab_out: int) -> None:
        super().__init__()
        self.W_U, self.b_U = parameter(d_model, d_vocab_out), parameter(d_vocab_out)

    def forward(self, x: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows classes"]:
        # With few classes, the weight's gradient is several times faster in this layout.
        return F.linear(x, self.W_U.T.contiguous() if torch.is_grad_enabled() else self.W_U.T, self.b_U)


class Norm(nn.Module):
    """Layer norm without parameters: they would fold into the next matrix, and mislead attribution."""

    def __init__(self) -> None:
        super().__init__()
        self.hook_scale, self.hook_normalized = Site(), Site()

    def forward(self, x: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows d_model"]:
        if not self.hook_scale.hooked:
            return self.hook_normalized(F.layer_norm(x, x.shape[-1:], eps=EPSILON))
        x = x - x.mean(-1, keepdim=True)
        return self.hook_normalized(x / self.hook_scale((x.square().mean(-1, keepdim=True) + EPSILON).sqrt()))


def norm(cfg: StackConfig) -> nn.Module:
    return Norm() if cfg.norm else nn.Identity()


class MLP(nn.Module):
    def __init__(self, cfg: StackConfig) -> None:
        super().__init__()
        self.W_in, self.b_in = parameter(cfg.d_model, cfg.d_mlp), parameter(cfg.d_mlp)
        self.W_out, self.b_out = parameter(cfg.d_mlp, cfg.d_model), parameter(cfg.d_model)
        self.hook_pre, self.hook_post = Site(), Site()
        self.act_fn = ACTIVATIONS[cfg.act_fn]

    def forward(self, x: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows d_model"]:
        if self.hook_pre.hooked or self.hook_post.hooked:
            pre = self.hook_pre(F.linear(x, self.W_in.T, self.b_in))
            return F.linear(self.hook_post(self.act_fn(pre)), self.W_out.T, self.b_out)
        return self.after(torch.addmm(self.b_in, x.reshape(-1, x.shape[-1]), self.W_in), self.b_out).view(
            x.shape
        )

    def after(self, pre: Float[Tensor, "rows d_mlp"], bias: Tensor) -> Float[Tensor, "rows d_model"]:
        """The rest of the MLP, with no hook. `pre` is a step's largest tensor, and is overwritten."""
        return torch.addmm(bias, pre.relu_() if self.act_fn is F.relu else self.act_fn(pre), self.W_out)


class Block(nn.Module):
    """Attention, then an optional MLP. Cross-attention takes the `attn` slot, where upstream's tools look."""

    hook_out_is_single_residual_stream = True

    def __init__(self, cfg: StackConfig, attn: SelfAttention | CrossAttention) -> None:
        super().__init__()
        self.hook_resid_pre = Site()
        self.ln1, self.attn, self.hook_attn_out = norm(cfg), attn, Site()
        self.attn_only = cfg.attn_only
        if not cfg.attn_only:
            self.hook_resid_mid = Site()
            self.ln2, self.mlp, self.hook_mlp_out = norm(cfg), MLP(cfg), Site()
        self.hook_resid_post = Site()

    def forward(self, resid: Stream, *context: Any, attn_out: Stream | None = None) -> Stream:
        """`context` goes to the attention layer, unless its output is known already."""
        resid = self.hook_resid_pre(resid)
        if attn_out is None:
            attn_out = self.attn(self.ln1(resid), *context)
        resid = resid + self.hook_attn_out(attn_out)
        if not self.attn_only:
            resid = self.hook_resid_mid(resid)
            resid = resid + self.hook_mlp_out(self.mlp(self.ln2(resid)))
        return self.hook_resid_post(resid)
