"""A training step beside TransformerLens's native bridge, and many seeds beside one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import workbench as wb
from benchmarks.comparison import Comparison
from workbench.models.conversion import to_upstream
from workbench.training.learner import Learner
from workbench.training.planning import plan

VOCABULARY = 5
SHAPES: list[tuple[dict[str, Any], int, int, float]] = [
    ({"n_layers": 1, "d_model": 32, "n_heads": 1, "positions": "none"}, 512, 32, 10),
    ({"n_layers": 2, "d_model": 64, "n_heads": 4, "positions": "none"}, 100, 64, 2),
    ({"n_layers": 4, "d_model": 128, "n_heads": 8, "positions": "learned"}, 100, 32, 1.3),
]


class RunningSum(wb.Task):
    """A stand-in with a target at every position."""

    @property
    def vocab(self) -> tuple[str, ...]:
        return tuple(map(str, range(VOCABULARY)))

    @property
    def n_classes(self) -> int:
        return VOCABULARY

    def draw(self, n: int, generator: torch.Generator) -> wb.Batch:
        tokens = torch.randint(VOCABULARY, (n, self.length), generator=generator, device=generator.device)
        return wb.Batch(tokens, tokens.cumsum(1) % VOCABULARY)


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for model, length, batch_size, reach in SHAPES:
        yield training_step(model, length, batch_size, reach, device)


def training_step(
    model: dict[str, Any], length: int, batch_size: int, reach: float, device: torch.device
) -> Comparison:
    """Forward, backward, clipping and AdamW, with MLPs four times as wide as the stream."""
    task = RunningSum(length=length)
    config, recipe = plan(task, model, {"batch_size": batch_size, "lr": 1e-3})
    learner = Learner(task, config, recipe, [0], device)
    data = learner.draw(0, 1, length)
    tokens, targets = data["tokens"][0, 0], data["targets"][0, 0]

    bridge = to_upstream(config.replace(device=str(device)).build(seed=0)).train()
    weights = [weight for weight in bridge.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, recipe.lr, (0.9, recipe.beta2), weight_decay=0, fused=True)

    def peer() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(bridge(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, recipe.clip)
        optimizer.step()
        return loss.detach()

    def ours() -> torch.Tensor:
        return learner.learn(data, [1.0])[0, 0]

    # The losses after the first also check the gradients and the update.
    for _ in range(4):
        torch.testing.assert_close(ours(), peer(), atol=2e-3, rtol=0)
    layers, width, heads = model["n_layers"], model["d_model"], model["n_heads"]
    first_attention_is_free = model["positions"] == "none"
    attention = (layers - first_attention_is_free) * (8 * width**2 + 2 * length * width)
    flops = 3 * batch_size * length * (attention + layers * 16 * width**2)
    work = f"Training step: layers {layers}, width {width}, heads {heads}, positions {model['positions']}, "
    work += f"length {length}, batch {batch_size}"
    return Comparison(work, "native bridge", ours, peer, reach, flops, (learner,))


def many_seeds(device: torch.device, seeds: int = 20, steps: int = 100) -> Iterator[Comparison]:
    """A block of the default counting recipe, sampling included. Here the peer is one seed of ours."""

    def block(learner: Learner) -> torch.Tensor:
        return learner.learn(learner.draw(0, steps, learner.task.length), [0.1] * steps)

    for length in (16, 64):
        task = wb.counting.Counting(length=length)
        many, one = (Learner(task, *plan(task, {}, {}), range(count), device) for count in (seeds, 1))
        work = f"{steps} steps of counting at length {length}: {seeds} seeds together"
        yield Comparison(work, "one seed", partial(block, many), partial(block, one), 0, None, (many, one))
