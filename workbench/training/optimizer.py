"""The weights of several seeds in a few large tensors, and the update that treats each seed alone.

Small models spend their time launching kernels, so an update is a handful of operations however many
weights and seeds there are. Every tensor here has the seed as its first axis.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adamw import adamw

from workbench.training.recipe import Recipe

MUON_MOMENTUM = 0.95
_MUON_GROUP = {
    "W_Q": ("heads_in", 3),
    "W_K": ("heads_in", 3),
    "W_V": ("heads_in", 3),
    "W_O": ("W_O", 3),
    "W_in": ("W_in", 2),
    "W_out": ("W_out", 2),
}
"""By a weight's classic name: its group, and the number of axes that it has."""


class Optimizer:
    """`state` is enough to resume. `flat` is AdamW's share of the weights; the rest is Muon's."""

    def __init__(
        self,
        initial: Sequence[Mapping[str, Tensor]],
        recipe: Recipe,
        device: torch.device,
        matrices: Mapping[str, str] | None = None,
    ) -> None:
        """`matrices` gives Muon's group for weights that do not have the classic names."""
        self.recipe = recipe
        self._shapes = {name: weight.shape for name, weight in initial[0].items()}
        self._members: dict[str, list[str]] = defaultdict(list)
        for name, shape in self._shapes.items():
            group, axes = _MUON_GROUP.get(name.rpartition(".")[2], (None, 0))
            group = group if len(shape) == axes else (matrices or {}).get(name)
            is_muon = group and recipe.optimizer == "muon"
            self._members[f"{group} {list(shape)}" if is_muon else "flat"].append(name)

        self.leaves = {group: rows.to(device).requires_grad_() for group, rows in self._rows(initial).items()}
        self.state = {f"weights/{group}": leaf.detach() for group, leaf in self.leaves.items()}
        self.state |= {f"momentum/{group}": torch.zeros_like(leaf) for group, leaf in self.leaves.items()}
        if "flat" in self.leaves:
            self.state["variance"] = torch.zeros_like(self.leaves["flat"])
        self.steps_taken = torch.zeros((), device=device)

    def assign(self, weights: Sequence[Mapping[str, Tensor]]) -> None:
        for group, rows in self._rows(weights).items():
            self.state[f"weights/{group}"].copy_(rows)

    def forget(self) -> None:
        for name, tensor in self.state.items():
            if not name.startswith("weights/"):
                tensor.zero_()
        self.steps_taken.zero_()

    def weights(self) -> dict[str, Tensor]:
        """Every weight by its name in the model, as a differentiable function of the leaves."""
        weights = {}
        for group, names in self._members.items():
            parts = self.leaves[group].split([self._shapes[name].numel() for name in names], dim=1)
            for name, part in zip(names, parts, strict=True):
                weight = part.view(len(part), *self._shapes[name])
                weights[name] = weight.cumsum(-1) if is_cumulative(name, self.recipe) else weight
        return weights

    @torch.no_grad()
    def update(self, gradients: Sequence[Tensor], rate: Float[Tensor, ""]) -> None:
        """Take one step, at `rate` times the peak rates. The gradients are in the order of `leaves`."""
        recipe = self.recipe
        norms = torch.stack([torch.linalg.vector_norm(gradient, dim=1) for gradient in gradients])
        scale = (recipe.clip / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp(max=1)[:, None]
        for group, gradient in zip(self.leaves, gradients, strict=True):
            weights, momentum = self.state[f"weights/{group}"], self.state[f"momentum/{group}"]
            gradient = gradient * scale
            if group == "flat":
                self._adamw(weights, gradient, momentum, rate * recipe.lr)
            else:
                momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
                direction = self._muon_direction(group, gradient.lerp(momentum, MUON_MOMENTUM))
                weights.sub_(direction.add(weights, alpha=recipe.weight_decay) * (rate * recipe.muon_lr))

    def _adamw(self, weights: Tensor, gradient: Tensor, momentum: Tensor, lr: Float[Tensor, ""]) -> None:
        adamw(
            [weights], [gradient], [momentum], [self.state["variance"]], [], [self.steps_taken],
            lr=lr, beta1=0.9, beta2=self.recipe.beta2, eps=1e-8, weight_decay=self.recipe.weight_decay,
            fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon_direction(self, group: str, gradient: Float[Tensor, "seed size"]) -> Float[Tensor, "seed size"]:
        """Muon (Jordan et al. 2024), with a layer's heads side by side as one [input, output] matrix."""
        shape = self._shapes[self._members[group][0]]
        stacked = gradient.reshape(-1, *shape)
        if group.startswith("heads_in"):
            direction = _orthogonalise(stacked.transpose(1, 2).flatten(2))
            direction = direction.unflatten(2, (shape[0], shape[2])).transpose(1, 2)
        elif group.startswith("outputs_first"):
            direction = _orthogonalise(stacked.mT).mT
        else:
            direction = _orthogonalise(stacked.flatten(1, -2))
        return direction.reshape(gradient.shape)

    def _rows(self, seeds: Sequence[Mapping[str, Tensor]]) -> dict[str, Float[Tensor, "seed size"]]:
        """The leaves for which `weights` gives these."""

        def raw(name: str, weight: Tensor) -> Tensor:
            if is_cumulative(name, self.recipe):
                weight = weight.diff(prepend=torch.zeros_like(weight[..., :1]))
            return weight.detach().flatten()

        return {
            group: torch.stack([torch.cat([raw(name, weights[name]) for name in names]) for weights in seeds])
            for group, names in self._members.items()
        }


def is_cumulative(name: str, recipe: Recipe) -> bool:
    return recipe.readout == "cumulative" and name.endswith(("W_U", "b_U"))


def _orthogonalise(matrices: Float[Tensor, "n input output"]) -> Float[Tensor, "n input output"]:
    """Push every singular value towards one by Newton–Schulz steps, and scale for the matrix's shape."""
    inputs, outputs = matrices.shape[1:]
    x = matrices.mT if inputs > outputs else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if inputs > outputs else x * (outputs / inputs) ** 0.5
