"""The direct path from a layer's values to the logits: through W_O, the final norm and the unembedding."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probes.attention.roles import as_pattern
from probes.causal.interventions import Editor
from probes.hooks.padding import stripped
from probes.hooks.running import Feed, as_tensor
from probes.hooks.sites import beside_pattern, find_site

_PROJECTIONS = ("c_proj", "o_proj", "out_proj", "dense", "proj", "wo")
_FINAL_NORMS = ("ln_f", "norm", "norm_f", "final_layernorm", "final_layer_norm", "decoder.final_layer_norm")


def _close(x: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if x.numel() != wanted.numel():
        return False
    return bool(
        (x.flatten().to(wanted) - wanted.flatten()).abs().max() <= tolerance * wanted.abs().max() + 1e-7
    )


class _Sums(TorchFunctionMode):
    """Records a pass's additions, to tell whether a vector reaches the end of the stream as it was."""

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_sum = getattr(func, "__name__", "").strip("_") in ("add", "iadd", "radd") and len(args) == 2
        if is_sum and all(isinstance(x, Tensor) and x.ndim in (2, 3) for x in args):
            self.terms.append((args[0].clone(), args[1].clone()))
        return func(*args, **kwargs or {})

    def carry(self, vector: Tensor, final: Tensor, tolerance: float) -> bool:
        holders = [vector]
        for terms in self.terms:
            if any(_close(term, holder, tolerance) for holder in reversed(holders) for term in terms):
                holders.append(terms[0] + terms[1])
        return any(_close(holder, final, tolerance) for holder in reversed(holders))


class DirectPath:
    """Reads one attention layer of a TransformerLens-style or Hugging Face model. Use under `evaluating`.

    The final norm's scale is held at its real value, which makes the path linear.
    """

    def __init__(self, model: nn.Module, site: str, feed: Feed, classes: Any = None) -> None:
        self.site = find_site(model, site).name
        self._names = {"pattern": self.site, "v": beside_pattern(self.site, "v")}
        parts = self._hugging_face_parts if self.site.endswith(":pattern") else self._classic_parts
        try:
            self.W_O, self.b_O, norm, W_U, b_U = parts(model)
        except (AttributeError, StopIteration, TypeError):
            raise ValueError(f"cannot find the W_O, final norm and unembedding behind {site!r}") from None
        self.editor = Editor(model, self._names.values(), feed, only_reads=True)
        self.n_classes = W_U.shape[1]
        self.classes = (
            torch.arange(self.n_classes) if classes is None else as_tensor(classes, "classes").cpu()
        )
        known = (
            self.classes.ndim == 1 and len(self.classes) and self.classes.dtype in (torch.int32, torch.int64)
        )
        if not known or self.classes.min() < 0 or self.classes.max() >= self.n_classes:
            raise ValueError(f"classes must be a list of numbers from 0 to {self.n_classes - 1}")
        self._index = self.classes.to(W_U.device)
        self._linearise(norm, W_U[:, self._index], b_U[self._index])

        with _Sums() as sums:
            seen, logits = self.run(stripped(feed[:1]))
        rebuilt = self.to_logits(seen["final"]) / self.scale(seen["final"]) + self.constant
        tolerance = max(1e-3, 10 * torch.finfo(W_U.dtype).eps)
        if rebuilt.shape != logits.shape or not _close(rebuilt, logits, tolerance):
            raise ValueError(
                "the logits hold NaN, or are not an unembedding of the normalised residual stream"
            )
        z = torch.einsum("bhqk,bkhd->bqhd", seen["pattern"], seen["v"]).flatten(2)
        written = z @ self.W_O.to(z) + (0 if self.b_O is None else self.b_O)
        if not all(sums.carry(x, seen["final"], tolerance) for x in (written, seen["entering"])):
            raise ValueError(
                f"the logits are not a sum over {site!r}: a norm, a gate or a factor comes between its "
                "output and the final norm; measure its effect with ablate_roles"
            )

    def _classic_parts(self, model: Any) -> tuple[Any, ...]:
        match = re.fullmatch(r"(.*?)blocks\.(\d+)\.attn\.hook_pattern", self.site)
        prefix, layer = match[1], int(match[2])  # type: ignore[index]
        stack = model.get_submodule(prefix.rstrip(".")) if prefix else model
        self._names["entering"] = f"{prefix}blocks.{layer}.hook_resid_pre"
        self._names["final"] = f"{prefix}blocks.{len(stack.blocks) - 1}.hook_resid_post"
        attention = stack.blocks[layer].attn
        norm = getattr(stack, "ln_final", None) or nn.Identity()
        return attention.W_O.flatten(0, 1), attention.b_O, norm, stack.unembed.W_U, stack.unembed.b_U

    def _hugging_face_parts(self, model: Any) -> tuple[Any, ...]:
        path, modules = self.site.removesuffix(":pattern"), dict(model.named_modules())
        output = next(modules[f"{path}.{name}"] for name in _PROJECTIONS if f"{path}.{name}" in modules)
        # The model may be inside a wrapper.
        outer = next(
            name for name, module in modules.items() if hasattr(type(module), "get_output_embeddings")
        )
        model, base = modules[outer], f"{outer}.{modules[outer].base_model_prefix}".lstrip(".")
        norm = next(f"{base}.{name}" for name in _FINAL_NORMS if f"{base}.{name}" in modules)
        block = re.match(r".*?\.\d+(?=\.)", path)
        self._names["entering"] = f"{block[0]}:input"  # type: ignore[index]
        self._names["final"] = f"{norm}:input"
        head = model.get_output_embeddings()
        # GPT-2's Conv1D keeps its weight the other way round from nn.Linear.
        W_O = output.weight.T if isinstance(output, nn.Linear) else output.weight
        b_U = head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias
        return W_O, output.bias, modules[norm], head.weight.T, b_U

    def _linearise(self, norm: Any, W_U: Tensor, b_U: Tensor) -> None:
        """Read the norm's kind, gain and bias off its outputs: every library stores them its own way."""
        dtype = torch.promote_types(W_U.dtype, torch.float32)
        ones = W_U.new_ones(1, 1, len(W_U))
        signs = ones - 2 * (torch.arange(len(W_U), device=W_U.device) % 2)
        bias, flat, varied, doubled = (norm(x).to(dtype) for x in (0 * ones, ones, signs, 2 * signs))
        self._normalises = not torch.allclose(doubled - bias, 2 * (varied - bias), rtol=1e-2)
        self._centres = self._normalises and torch.allclose(flat, bias, atol=1e-3)
        owners = (norm, getattr(norm, "original_component", None))
        stated = (getattr(owner, name, None) for owner in owners for name in ("eps", "variance_epsilon"))
        self._epsilon = next((value for value in stated if isinstance(value, float)), 1e-5)
        signs = signs.to(dtype)
        gain = (varied - bias) * self.scale(signs) / (signs - self._centres * signs.mean())
        read = gain.flatten()[:, None] * W_U.to(dtype)
        self._read = read - read.mean(0) if self._centres else read
        self.constant = bias.flatten() @ W_U.to(dtype) + b_U

    def scale(self, final: Float[Tensor, "batch query d_model"]) -> Float[Tensor, "batch query 1"]:
        """What the final norm divides by."""
        if not self._normalises:
            return torch.ones_like(final[..., :1])
        final = final - final.mean(-1, keepdim=True) if self._centres else final
        return (final.square().mean(-1, keepdim=True) + self._epsilon).sqrt()

    def to_logits(self, stream: Float[Tensor, "... d_model"]) -> Float[Tensor, "... classes"]:
        """What a vector in the residual stream adds to the logits, before dividing by `scale`."""
        return stream.to(self._read) @ self._read

    def run(self, feed: Feed) -> tuple[Mapping[str, Tensor], Float[Tensor, "batch query classes"]]:
        """The pattern, each head's values, the stream entering and at the end, and the logits."""
        observed, logits = self.editor.observe(feed)
        seen = {part: observed[name].to(self._read) for part, name in self._names.items()}
        seen["pattern"] = as_pattern(self.site, seen["pattern"].transpose(1, 2))
        if seen["pattern"].shape[3] != seen["v"].shape[1]:
            raise ValueError(f"the pattern at {self.site!r} has keys without values, so it cannot be split")
        seen["v"] = seen["v"].repeat_interleave(seen["pattern"].shape[1] // seen["v"].shape[2], 2)
        return seen, logits[..., self._index].to(self._read)
