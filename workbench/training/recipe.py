"""How to train: the optimiser's settings, and the schedules of rate and length."""

import math
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from workbench.settings import Settings


class Recipe(Settings):
    """Training settings. The rate warms up, holds, and falls linearly to zero over the second half."""

    steps: PositiveInt = 3000
    """Optimiser steps, each on a fresh batch. Give this for a fixed schedule; with stop_at it is a limit."""
    stop_at: float | None = Field(default=None, gt=0, le=1)
    """End once the run holds this accuracy at full length. Set for you, unless you give steps."""
    batch_size: PositiveInt = 64
    """Sequences per step."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon acts on the blocks' matrices, and leaves the rest to AdamW."""
    lr: PositiveFloat = 3e-3
    """AdamW's peak rate."""
    muon_lr: PositiveFloat = 0.01
    """Muon's peak rate."""
    beta2: float = Field(default=0.98, ge=0, lt=1)
    """AdamW's second-moment decay."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled decay of every weight."""
    clip: PositiveFloat = 1.0
    """Largest gradient norm."""
    warmup: NonNegativeInt = 100
    """Steps over which the rate rises."""
    curriculum: Literal["adaptive", "fixed", "none"] = "adaptive"
    """The length grows with accuracy, or by step alone (so seeds can train together), or starts full."""
    start_length: PositiveInt = 4
    """Where the curriculum starts."""
    growth: PositiveFloat = 0.125
    """Adaptive curriculum: the share by which the length grows."""
    grow_at: float = Field(default=0.95, ge=0, le=1)
    """Adaptive curriculum: the accuracy at which it does."""
    stages: PositiveInt = 6
    """Fixed curriculum: the number of lengths before the full one."""
    full_length_share: float = Field(default=0.4, gt=0, le=1)
    """The final share of the steps that is at full length, whatever the accuracy."""
    full_rate_length: PositiveInt | None = None
    """Beyond this length, the rate falls in proportion to the length."""
    readout: Literal["plain", "cumulative"] = "plain"
    """Cumulative trains the logits as running sums over ordered classes. The saved W_U is an ordinary one."""
    precision: Literal["full", "bfloat16"] = "full"
    """bfloat16 runs the forward pass in mixed precision. Weights keep the model's dtype."""
    cuda_graph: bool = True
    """On CUDA, replay each step as a graph. Turn it off if a task's `forward` reads values on the host."""
    block_steps: PositiveInt = 25
    """Steps between readings of the metrics, which are the only waits for the device."""
    checkpoints: NonNegativeInt | tuple[NonNegativeInt, ...] = 0
    """Snapshots to keep: a number of them, spaced geometrically, or a list of steps. Step 0 is added."""
    time_cap: PositiveFloat | None = None
    """Seconds. When the clock runs ahead of the steps, the schedules follow the clock and end with it."""

    @field_validator("checkpoints", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        if isinstance(given, str) and "," in given:
            return given.replace(",", " ").split()
        return given.tolist() if hasattr(given, "tolist") else given

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if isinstance(self.checkpoints, tuple) and max(self.checkpoints, default=0) > self.steps:
            raise ValueError(f"the checkpoint at step {max(self.checkpoints)} is past the {self.steps} steps")
        return self

    @property
    def follows_accuracy(self) -> bool:
        """Whether each seed takes its own course, and so cannot train in a batch with others."""
        return self.curriculum == "adaptive" or self.stop_at is not None

    def progress(self, step: int, seconds: float) -> float:
        return max(step / self.steps, seconds / self.time_cap if self.time_cap else 0)

    def rate(self, step: int, progress: float, length: int) -> float:
        """The share of the peak rate at which to take this step."""
        long_input = min(1, (self.full_rate_length or length) / length)
        return min(1, (step + 1) / (self.warmup + 1)) * min(1, 2 * (1 - progress)) * long_input

    def length(self, progress: float, previous: int, accuracy: float, shortest: int, full: int) -> int:
        """The length of a block that ends at `progress`, given the last block's length and accuracy."""
        start = min(full, max(self.start_length, shortest))
        ramp = progress / (1 - self.full_length_share) if self.full_length_share < 1 else math.inf
        if self.curriculum == "none" or ramp >= 1:
            return full
        if self.curriculum == "fixed":
            return round(start * (full / start) ** (math.floor(ramp * self.stages) / self.stages))
        earned = math.ceil(previous * (1 + self.growth)) if accuracy >= self.grow_at else previous
        # A stalled run is pulled up through the second half of the ramp, so that it meets no sudden jump.
        forced = round(start * (full / start) ** max(0, 2 * ramp - 1))
        return min(full, max(earned, forced))

    def checkpoint_steps(self) -> set[int]:
        """The steps after which snapshots are kept."""
        blocks, wanted = math.ceil(self.steps / self.block_steps), self.checkpoints
        if isinstance(wanted, int):
            spaced = (round(blocks ** ((number + 1) / wanted)) for number in range(wanted))
            wanted = tuple(min(self.steps, block * self.block_steps) for block in spaced)
        return {0, *wanted} if wanted else set()
