"""Training steps for one seed, or for many as one batched model."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.func import functional_call, vmap

from probes.hooks.running import evaluating, moved
from workbench.errors import InputError
from workbench.models.base import ModelConfig
from workbench.task import UNSCORED, Batch, Task, scored_targets
from workbench.training.graphs import Graphed
from workbench.training.modules import dtype_of, hidden_matrices, seeded, weights_of
from workbench.training.optimizer import Optimizer, is_cumulative
from workbench.training.planning import is_built_in
from workbench.training.recipe import Recipe

Chunks = list[tuple[float, dict[str, Tensor]]]
_FULL_ROWS = 128


class _Objective(nn.Module):
    """A model's loss and accuracy on one batch, given as a dict so that `vmap` can split it."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, data: Mapping[str, Tensor]) -> Float[Tensor, " 2"]:
        latents = {name.removeprefix("latent/"): x for name, x in data.items() if name.startswith("latent/")}
        batch = Batch(data["tokens"], data["targets"], latents, data.get("mask"))
        logits, penalty = self.task.forward(self.model, batch)
        if logits.shape[:-1] != batch.targets.shape:
            raise InputError(
                f"the model's outputs have shape {list(logits.shape)}, and do not line up with the targets' "
                f"{list(batch.targets.shape)}: use a model with one output for each target"
            )
        # With sparse labels a batch may score nothing at all.
        scored = (batch.targets != UNSCORED).sum().clamp(min=1)
        # Classes go first, so that the CPU vectorises over the many outputs and not the few classes.
        logits, targets = logits.flatten(0, -2).T.contiguous()[None], batch.targets.flatten()[None]
        log_p = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
        chosen = log_p.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        loss = -chosen.where(targets != UNSCORED, 0).sum() / scored + penalty
        right = log_p.detach().max(1).indices == targets
        return torch.stack([loss, right.sum().to(loss.dtype) / scored])


class Learner:
    """Each seed has its own initial weights and its own data, and learns as it would alone.

    A model given as an object has one seed, and is trained in place. It runs on its own parameters, which
    follow the optimiser's, so that tied weights, buffers and recurrent kernels work as they always do.
    """

    def __init__(
        self,
        task: Task,
        model: ModelConfig | nn.Module,
        recipe: Recipe,
        seeds: Sequence[int],
        device: torch.device,
    ) -> None:
        self.task, self.recipe, self.seeds, self.device = task.for_training(), recipe, list(seeds), device
        self._parameters: dict[str, Tensor] = {}
        if isinstance(model, ModelConfig):
            self.n_classes = model.d_vocab_out
            self._config = model.replace(device="cpu")
            models = [self._config.build(seed) for seed in seeds]
            initial = list(map(self._first_weights, models))
            self.model: nn.Module = models[0].to(device)
            self.optimizer = Optimizer(initial, recipe, device)
        else:
            self.n_classes, self.model = task.n_classes, model.to(device).train()
            self._parameters = {name: w for name, w in model.named_parameters() if w.requires_grad}
            initial = [{name: w.to(dtype_of(model)) for name, w in self._parameters.items()}]
            self.optimizer = Optimizer(initial, recipe, device, hidden_matrices(model, task.n_classes))
            self._follow_optimizer()
        self._objective, self._n_tokens = _Objective(self.model, self.task), len(task.vocab)
        self._is_ours = is_built_in(task) and not self._parameters
        # A user's `draw` has been tried on the CPU, and may use NumPy or leave out `device=`.
        self._draws_on = device if is_built_in(task) else torch.device("cpu")
        changed = [*self.state().values(), self.optimizer.steps_taken]
        changed += [weight.detach() for weight in self._parameters.values()]
        self._graphed = Graphed(device, changed) if device.type == "cuda" and recipe.cuda_graph else None
        # Two samples of a quarter of a block, with no backward pass, add about a sixth to its time.
        rows = min(1024, max(256, recipe.block_steps * recipe.batch_size // 4))
        self._splits = [self._fixed_sample(part, rows) for part in (self.task, task) if self.task != task]
        self._full: Chunks = []

    def draw(self, first_step: int, steps: int, length: int) -> dict[str, Tensor]:
        """A block's data, as `[step, seed, batch, ...]`. Seed and step fix it: no state needs saving."""
        rows, parts = steps * self.recipe.batch_size, []
        try:
            task = self.task if length == self.task.length else self.task.vary(length=length)
            for seed in self.seeds:
                generator = torch.Generator(self._draws_on).manual_seed(_stream(seed, first_step))
                with self._seeded(_stream(seed, first_step, 1)):
                    parts.append(_as_dict(task.draw(rows, generator).to(self.device)))
        except Exception as error:
            if length != self.task.length:
                error.add_note(
                    f"the curriculum asked for length {length}: set it to 'none' if that is the cause"
                )
            raise
        data = {
            name: torch.stack([part[name].unflatten(0, (steps, -1)) for part in parts], 1)
            for name in parts[0]
        }
        self._check_range(data)
        return data

    def learn(
        self, data: Mapping[str, Tensor], rates: Sequence[float], first_step: int = 0
    ) -> Float[Tensor, "seed 2"]:
        """Take a block's steps without waiting for the device. Returns each seed's mean loss and accuracy."""
        inputs = {**data, "rate": moved(torch.tensor(rates, dtype=torch.float32), self.device)}
        steps = [{name: x[number] for name, x in inputs.items()} for number in range(len(rates))]
        with self._seeded(_stream(self.seeds[0], first_step, 2)):
            metrics = self._graphed.run(self.step, steps) if self._graphed else list(map(self.step, steps))
        return torch.stack(metrics).mean(0)

    @torch.enable_grad()
    def step(self, inputs: Mapping[str, Tensor]) -> Float[Tensor, "seed 2"]:
        weights, leaves = self.optimizer.weights(), list(self.optimizer.leaves.values())
        mixed = self.recipe.precision == "bfloat16"
        with (
            torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if mixed else nullcontext()
        ):
            metrics = self._measure(weights, {name: x for name, x in inputs.items() if name != "rate"})
        if self._parameters:
            own = [self._parameters[name] for name in weights]
            slopes = torch.autograd.grad(metrics[0, 0], own, materialize_grads=True)
            gradients = torch.autograd.grad(
                list(weights.values()), leaves, [x.to_dense()[None] for x in slopes]
            )
        else:
            gradients = torch.autograd.grad(metrics[:, 0].sum(), leaves)
        self.optimizer.update(gradients, inputs["rate"])
        self._follow_optimizer()
        return metrics.detach()

    def at_full_length(self, first_step: int, length: int) -> Float[Tensor, "seed 1"]:
        """Accuracy on a fixed sample at the task's own length; without checkpoints, only now and then."""
        recipe = self.recipe
        every = math.ceil(
            3 * _FULL_ROWS * self.task.length / (recipe.block_steps * recipe.batch_size * length)
        )
        if first_step // recipe.block_steps % every and not recipe.checkpoints:
            return torch.full((len(self.seeds), 1), math.nan, device=self.device)
        self._full = self._full or self._fixed_sample(self.task, _FULL_ROWS)
        return self._on(self._full)[:, 1:]

    def held_out(self) -> list[Float[Tensor, "seed 2"]]:
        """Loss and accuracy on a fixed sample of training inputs, and on one of held-out inputs, if any."""
        return [self._on(chunks) for chunks in self._splits]

    def _on(self, chunks: Chunks) -> Float[Tensor, "seed 2"]:
        with evaluating(self.model), self._seeded(0):
            weights = self.optimizer.weights()
            return torch.stack([share * self._measure(weights, data) for share, data in chunks]).sum(0)

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        """Our own code draws from no global generator, and a sweep's threads would race for them."""
        return nullcontext() if self._is_ours else seeded(seed, self.device if self._parameters else None)

    def weights(self) -> list[dict[str, Tensor]]:
        """Each seed's state dict, on the CPU."""
        if self._parameters:
            return [{name: x.to("cpu", copy=True) for name, x in weights_of(self.model).items()}]
        with torch.no_grad():
            stacked = {name: weight.cpu() for name, weight in self.optimizer.weights().items()}
        return [{name: w[number].clone() for name, w in stacked.items()} for number in range(len(self.seeds))]

    def state(self) -> dict[str, Tensor]:
        """The live tensors that resuming needs, each with the seed as its first axis."""
        saved = weights_of(self.model) if self._parameters else {}
        buffers = {f"buffer/{name}": x[None] for name, x in self.model.named_buffers() if name in saved}
        return self.optimizer.state | buffers

    @torch.no_grad()
    def restore(self, states: Sequence[Mapping[str, Tensor]], steps_taken: int) -> None:
        self.optimizer.steps_taken.fill_(steps_taken)
        for name, tensor in self.state().items():
            tensor.copy_(torch.stack([state[name] for state in states]))
        self._follow_optimizer()

    def start_from(self, weights: Sequence[Mapping[str, Tensor]]) -> None:
        self.optimizer.assign(weights)
        if self._parameters:
            self.model.load_state_dict(weights[0], strict=False)
            self._follow_optimizer()

    @property
    def can_restart(self) -> bool:
        return not self._parameters

    def restart(self, step: int) -> None:
        """Draw new weights, which the seed and the step fix."""
        models = [self._config.build(_stream(seed, step, 3)) for seed in self.seeds]
        self.optimizer.assign(list(map(self._first_weights, models)))
        self.optimizer.forget()

    def _first_weights(self, model: nn.Module) -> dict[str, Tensor]:
        # Random steps between classes would add up to a wild first guess.
        return {
            name: torch.zeros_like(weight) if is_cumulative(name, self.recipe) else weight
            for name, weight in weights_of(model).items()
        }

    def release(self) -> None:
        if self._graphed:
            self._graphed.release()

    @torch.no_grad()
    def _follow_optimizer(self) -> None:
        for name, weight in self.optimizer.weights().items() if self._parameters else ():
            self._parameters[name].copy_(weight[0])

    def _measure(self, weights: Mapping[str, Tensor], data: Mapping[str, Tensor]) -> Float[Tensor, "seed 2"]:
        weights = {f"model.{name}": weight for name, weight in weights.items()}
        if len(self.seeds) > 1:
            return vmap(self._score)(weights, dict(data))
        # `vmap` would cost time here, and shut out the fused kernels that it cannot batch.
        data = {name: x.squeeze(0) for name, x in data.items()}
        if self._parameters:
            return self._objective(data)[None]
        return self._score({name: x.squeeze(0) for name, x in weights.items()}, data)[None]

    def _score(self, weights: dict[str, Tensor], data: dict[str, Tensor]) -> Tensor:
        return functional_call(self._objective, weights, (data,), tie_weights=False)

    def _fixed_sample(self, task: Task, rows: int) -> Chunks:
        """Chunks that every seed is measured on, each with its share of the scored outputs."""
        recipe = self.recipe
        with self._seeded(0):
            batch = task.draw(rows, torch.Generator().manual_seed(0))
        size = max(
            recipe.batch_size, 2**22 // (batch.tokens.shape[1] * max(self.n_classes, 128)) // len(self.seeds)
        )
        scored, chunks = batch.targets != UNSCORED, []
        for start in range(0, rows, size):
            data = _as_dict(batch[start : start + size].to(self.device))
            self._check_range(data)
            share = float(scored[start : start + size].sum() / scored.sum())
            chunks.append((share, {name: x.expand(len(self.seeds), *x.shape) for name, x in data.items()}))
        return chunks

    def _check_range(self, data: Mapping[str, Tensor]) -> None:
        targets = data["targets"].where(data["targets"] != UNSCORED, 0)
        ranges = torch.stack([*data["tokens"].aminmax(), *targets.aminmax()]).view(2, 2).tolist()
        limits = ("token", self._n_tokens, "vocab"), ("target", self.n_classes, "n_classes")
        for (lowest, highest), (what, limit, owner) in zip(ranges, limits, strict=True):
            if lowest < 0 or highest >= limit:
                raise InputError(
                    f"the task drew the {what} {lowest if lowest < 0 else highest}, not 0 to {limit - 1}: "
                    f"correct its draw or its {owner}; an unscored target is -100"
                )


def _stream(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def _as_dict(batch: Batch) -> dict[str, Tensor]:
    data = {f"latent/{name}": latent for name, latent in batch.latents.items()}
    data |= {"tokens": batch.tokens.long(), "targets": scored_targets(batch).long()}
    return data if batch.mask is None else data | {"mask": batch.mask}
