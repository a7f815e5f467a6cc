"""How often a model fails, also where that is too seldom to sample.

Wu and Hilton (2025) run chains that aim at p(x)·exp(score / T), and reweight them. A task gives no p(x), so
these chains move the random numbers that its `draw` consumes, which are uniform.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor
from torch.overrides import TorchFunctionMode

from probes.intervals import Estimate
from workbench.failures.trials import Trials
from workbench.subject import Subject
from workbench.task import Batch, Task, scored_targets

SAMPLING, IMPORTANCE_SAMPLING = "sampling", "importance sampling"
_STREAM, _ENOUGH_SEEN, _SHARE, _GROUPS, _CHAINS = 132, 4, 2.5, 16, 31
# With fewer moves at each level, the chains stay too alike for the interval to hold.
_USUAL_LEVELS, _MOST_LEVELS, _FEWEST_MOVES, _MOST_MOVES = 12, 24, 10, 20
Noise = Float[Tensor, "batch number"]


class Rate(float):
    """The share of the task's sequences with a wrong answer. Its 95% interval runs from `low` to `high`.

    If no sampled sequence failed and there is no other estimate, it is `high`, and `is_upper_bound`.
    """

    low: float
    high: float
    method: str
    sequences: int

    @classmethod
    def of(cls, estimate: Estimate, method: str, sequences: int) -> Self:
        rate = cls(estimate.value or estimate.high)
        rate.low, rate.high, rate.method, rate.sequences = estimate.low, estimate.high, method, sequences
        return rate

    @property
    def value(self) -> float:
        return float(self)

    @property
    def is_upper_bound(self) -> bool:
        return self.low == 0 and self == self.high

    def __repr__(self) -> str:
        value, low, high = (
            f"1 in {float(f'{1 / x:.2g}'):,.0f}" if self < 1e-3 else f"{x:.{1 + (self < 0.01)}%}"
            for x in (self, self.low or self, self.high)
        )
        if self.is_upper_bound:
            return f"at most {value} (none of {self.sequences:,} sampled sequences failed)"
        return f"{value} (between {low} and {high}, by {self.method})"


def failure_rate(subject: Subject, sampled: Trials, has_rare_failures: bool) -> Rate:
    seen, n = int(sampled.fails.sum()), len(sampled)
    interval = stats.binomtest(seen, n).proportion_ci()
    if has_rare_failures and seen < _ENOUGH_SEEN:
        estimate = _tempered(subject, max(float(sampled.margins.clamp(max=1e3).std()), 1e-3))
        # Chains can miss a whole kind of failure, and then the plain sample shows more than they do.
        if estimate and interval.low <= estimate.high and estimate.low <= interval.high:
            return Rate.of(estimate, IMPORTANCE_SAMPLING, n)
    return Rate.of(Estimate(seen / n, float(interval.low), float(interval.high)), SAMPLING, n)


def _tempered(subject: Subject, spread: float) -> Estimate | None:
    """Sequential Monte Carlo towards p(x)·exp(−β·margin), in independent groups that give the interval."""
    n, generator = _GROUPS * _CHAINS, torch.Generator().manual_seed(subject.seed_for(_STREAM))
    moves = subject.rows(_SHARE, subject.width * n * _USUAL_LEVELS, least=0, most=_MOST_MOVES)
    if moves < _FEWEST_MOVES or (noise := _noise_of(subject.task, n, generator)) is None:
        return None

    def distances(noise: Noise) -> Tensor:
        batch = _Replay(noise).draw(subject.task)
        return Trials.of(subject, batch, subject.task).margins.clamp(0, 1e4).double()

    far, beta, mass = distances(noise), 0.0, torch.ones(_GROUPS, dtype=torch.float64)
    for _ in range(_MOST_LEVELS):
        if (far == 0).double().mean() > 0.2:
            break
        step = 0.7 / max(float(far.std()), spread / 2)
        weights = (-step * far).view(_GROUPS, _CHAINS)
        beta, mass = beta + step, mass * weights.exp().mean(1)
        rows = torch.multinomial(weights.softmax(1), _CHAINS, True, generator=generator)
        rows = (rows + _CHAINS * torch.arange(_GROUPS)[:, None]).flatten()
        noise, far = noise[rows], far[rows]
        for _ in range(moves):
            fresh, picks = torch.rand(2, *noise.shape, generator=generator)
            # From one number to a quarter of them are drawn again.
            share = (noise.shape[1] / 4) ** torch.rand(n, 1, generator=generator) / noise.shape[1]
            moved = fresh.where(picks <= picks.amin(1, keepdim=True).maximum(share), noise)
            new = distances(moved)
            accepted = torch.rand(n, generator=generator) < (beta * (far - new)).exp()
            noise, far = moved.where(accepted[:, None], noise), new.where(accepted, far)
    estimates = mass * (far == 0).view(_GROUPS, _CHAINS).double().mean(1)
    if (estimates > 0).sum() < _GROUPS / 2:
        return None
    # The groups' estimates are skewed: the interval is on the mean's logarithm, and as wide as a 99% one.
    mean = float(estimates.mean())
    factor = math.exp(stats.t.ppf(0.995, _GROUPS - 1) * float(estimates.std()) / _GROUPS**0.5 / mean)
    return Estimate(mean, mean / factor, min(1.0, mean * factor))


def _noise_of(task: Task, n: int, generator: torch.Generator) -> Noise | None:
    """Random numbers for n sequences; None unless each sequence follows from its own row of them."""
    try:
        counting = _Replay(torch.zeros(n, 0), generator)
        first, order = counting.draw(task), torch.randperm(n, generator=generator)
        second = _Replay(counting.noise[order]).draw(task)
    except Exception:
        # A user's `draw` may use randomness in any way.
        return None
    return counting.noise if counting.used and first.tokens[order].equal(second.tokens) else None


@dataclass(eq=False)
class _Replay(TorchFunctionMode):
    """Serves torch's random functions from given uniform numbers. With a generator, it adds to them."""

    noise: Noise
    generator: torch.Generator | None = None
    used: int = field(default=0, init=False)

    def draw(self, task: Task) -> Batch:
        with self:
            batch = task.draw(len(self.noise), torch.Generator().manual_seed(0))
        targets = scored_targets(batch)
        return Batch(
            batch.tokens, targets[:, None] if targets.ndim == 1 else targets, batch.latents, batch.mask
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.rand, torch.rand_like):
            return self._uniform(result.shape).to(result)
        if func in (torch.randn, torch.randn_like):
            return torch.special.ndtri(self._uniform(result.shape).clamp(min=1e-9)).to(result)
        if func is torch.randint:
            bounds = [x for x in args if isinstance(x, int)] + [
                kwargs[x] for x in ("low", "high") if x in kwargs
            ]
            low, high = (0, *bounds)[-2:]
            return (low + (self._uniform(result.shape).double() * (high - low)).floor()).to(result)
        if func in (torch.bernoulli, Tensor.bernoulli) and len(args) == 1 and "p" not in kwargs:
            return (self._uniform(result.shape) < args[0]).to(result)
        if func in (torch.multinomial, Tensor.multinomial) and (
            result.shape[-1] == 1 or kwargs.get("replacement", any(args[2:]))
        ):
            totals = args[0].double().cumsum(-1)
            return torch.searchsorted(totals, self._uniform(result.shape) * totals[..., -1:], right=True)
        return result

    def _uniform(self, shape: torch.Size) -> Tensor:
        n, start = len(self.noise), self.used
        self.used += shape.numel() // n
        if self.generator is not None:
            self.noise = torch.cat(
                [self.noise, torch.rand(n, self.used - start, generator=self.generator)], 1
            )
        axis = shape.index(n) if n in shape else 0
        moved = (shape[axis], *shape[:axis], *shape[axis + 1 :])
        return self.noise[:, start : self.used].reshape(moved).movedim(0, axis).contiguous()
