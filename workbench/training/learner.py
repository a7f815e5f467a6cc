"""Training steps for one seed, or for many as one batched model."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.func import functional_call, vmap

from workbench.errors import InputError
from workbench.models.base import ModelConfig
from workbench.task import UNSCORED, Batch, Task
from workbench.training.graphs import Graphed
from workbench.training.optimizer import Optimizer
from workbench.training.recipe import Recipe


class _Objective(nn.Module):
    """A model's loss and accuracy on one batch, given as a dict so that `vmap` can split it."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, data: Mapping[str, Tensor]) -> Float[Tensor, " 2"]:
        latents = {name.removeprefix("latent/"): x for name, x in data.items() if name.startswith("latent/")}
        batch = Batch(data["tokens"], data["targets"], latents, data.get("mask"))
        logits, penalty = self.task.forward(self.model, batch)
        if logits.shape[:2] != batch.targets.shape:
            raise InputError(
                f"the model gives {logits.shape[1]} outputs, and the task {batch.targets.shape[1]}"
            )
        # With sparse labels a batch may score nothing at all.
        scored = (batch.targets != UNSCORED).sum().clamp(min=1)
        # Classes go first, so that the CPU vectorises over the many outputs and not the few classes.
        logits, targets = logits.flatten(0, 1).T.contiguous()[None], batch.targets.flatten()[None]
        log_p = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
        chosen = log_p.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        loss = -chosen.where(targets != UNSCORED, 0).sum() / scored + penalty
        right = log_p.detach().max(1).indices == targets
        return torch.stack([loss, right.sum().to(loss.dtype) / scored])


class Learner:
    """Each seed has its own initial weights and its own data, and learns as it would alone."""

    def __init__(
        self, task: Task, config: ModelConfig, recipe: Recipe, seeds: Sequence[int], device: torch.device
    ) -> None:
        self.task, self.recipe, self.seeds, self.device = task.for_training(), recipe, list(seeds), device
        self.n_classes = config.d_vocab_out
        models = [config.replace(device="cpu").build(seed) for seed in seeds]
        self.optimizer = Optimizer([model.state_dict() for model in models], recipe, device)
        self._objective = _Objective(models[0].to(device), self.task)
        self._graphed = Graphed(self.step) if device.type == "cuda" and recipe.cuda_graph else None

    def draw(self, first_step: int, steps: int, length: int) -> dict[str, Tensor]:
        """A block's data, as `[step, seed, batch, ...]`. Seed and step fix it: no state needs saving."""
        task, parts = self.task.vary(length=length), []
        for seed in self.seeds:
            stream = int(np.random.SeedSequence([seed, first_step]).generate_state(1)[0])
            batch = task.draw(
                steps * self.recipe.batch_size, torch.Generator(self.device).manual_seed(stream)
            )
            part = {f"latent/{name}": latent for name, latent in batch.latents.items()}
            part |= {"tokens": batch.tokens, "targets": batch.targets}
            parts.append(part if batch.mask is None else part | {"mask": batch.mask})
        data = {
            name: torch.stack([part[name].unflatten(0, (steps, -1)) for part in parts], 1)
            for name in parts[0]
        }
        if (largest := int(data["targets"].max())) >= self.n_classes:
            raise InputError(
                f"the task has a target of {largest}, and the model only {self.n_classes} classes"
            )
        return data

    def learn(self, data: Mapping[str, Tensor], rates: Sequence[float]) -> Float[Tensor, "seed 2"]:
        """Take a block's steps without waiting for the device. Returns each seed's mean loss and accuracy."""
        inputs = {**data, "rate": torch.tensor(rates, dtype=torch.float32).to(self.device)}
        step = self._graphed or self.step
        metrics = [step({name: x[number] for name, x in inputs.items()}) for number in range(len(rates))]
        return torch.stack(metrics).mean(0)

    def step(self, inputs: Mapping[str, Tensor]) -> Float[Tensor, "seed 2"]:
        data = {name: x for name, x in inputs.items() if name != "rate"}
        weights = {f"model.{name}": weight for name, weight in self.optimizer.weights().items()}
        mixed = self.recipe.precision == "bfloat16"
        with (
            torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if mixed else nullcontext()
        ):
            if len(self.seeds) == 1:
                # `vmap` would cost time here, and shut out the fused kernels that it cannot batch.
                metrics = self._score(
                    *({name: x.squeeze(0) for name, x in d.items()} for d in (weights, data))
                )[None]
            else:
                metrics = vmap(self._score)(weights, data)
        gradients = torch.autograd.grad(metrics[:, 0].sum(), list(self.optimizer.leaves.values()))
        self.optimizer.update(gradients, inputs["rate"])
        return metrics.detach()

    def weights(self) -> list[dict[str, Tensor]]:
        """Each seed's state dict, on the CPU."""
        with torch.no_grad():
            stacked = {name: weight.cpu() for name, weight in self.optimizer.weights().items()}
        return [{name: w[number].clone() for name, w in stacked.items()} for number in range(len(self.seeds))]

    def release(self) -> None:
        if self._graphed:
            self._graphed.release()

    def _score(self, weights: dict[str, Tensor], data: dict[str, Tensor]) -> Tensor:
        return functional_call(self._objective, weights, (data,), tie_weights=False)
