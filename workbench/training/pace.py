"""When a run with `stop_at` lowers its rate, starts again and ends."""

from statistics import fmean

from workbench.training.recipe import Recipe

DECAY_SHARE, SHORTEST_DECAY = 0.4, 100
"""A decay lasts this share of the steps before it, and at least this many."""
JUDGED_STEPS = 30
"""A decay is judged on its last batches. Each is scored before it is learned from."""
PATIENCE, RESTART_WITHIN, FAR = 400, 0.25, 0.03


class Pace:
    """All of it follows from the metrics, so a resumed run that replays them goes on exactly.

    Once the full length is passed, the rate falls to zero. If the accuracy is then short of `stop_at`, the
    rate comes back for a longer decay. A run that stalls early starts again from new weights.
    """

    begun: int
    """The step at which the present weights were drawn, or taken over."""
    _grew_at: int
    _length: int
    _error: float
    _decay: range

    def __init__(self, recipe: Recipe, full: int, origin: int, may_restart: bool) -> None:
        self._recipe, self._full, self._may_restart = recipe, full, may_restart
        self.reached = False
        self._begin(origin)

    def share(self, step: int) -> float:
        """What the recipe's rate is multiplied by."""
        return self._peak * (self._decay.stop - step) / len(self._decay) if self._decay else 1

    def observe(self, step: int, length: int, accuracy: float) -> None:
        """Take in the block that ended at `step`."""
        if (target := self._recipe.stop_at) is None:
            return
        self._grew_at = step if 0 < self._length < length else self._grew_at
        self._length = length
        if self._decay and step > self._decay.stop - JUDGED_STEPS:
            self._scores.append(accuracy)
        if not self._decay:
            took, waited = self._grew_at - self.begun, step - self._grew_at
            if length == self._full and accuracy >= min(target, self._recipe.grow_at):
                self._start_decay(step, 1)
            # A model that still guesses may only need time.
            elif (took or (length < self._full and accuracy > 0.75)) and waited >= max(PATIENCE, took / 2):
                self._stalled(step)
        elif step >= self._decay.stop:
            score, before = fmean(self._scores), self._error
            self.reached, self._error = score >= target, 1 - score
            self._start_decay(step, 1 if self._error > 2 * (1 - target) else 0.5)
            if score < target - FAR and self._error > 0.75 * before:
                self._stalled(step)

    def _begin(self, step: int) -> None:
        self.begun = self._grew_at = step
        self._length, self._error, self._decay = 0, 1.0, range(0)

    def _start_decay(self, step: int, peak: float) -> None:
        block = self._recipe.block_steps
        blocks = max(1, round(max(SHORTEST_DECAY, DECAY_SHARE * (step - self.begun)) / block))
        self._decay, self._peak = range(step, step + blocks * block), peak
        self._scores: list[float] = []

    def _stalled(self, step: int) -> None:
        # Later, too few steps would be left for a task that is merely hard.
        if self._may_restart and step <= RESTART_WITHIN * self._recipe.steps:
            self._begin(step)
