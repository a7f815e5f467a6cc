"""What to try when a run has not learned its task."""

import pandas as pd

from workbench.training.record import Record

LEARNED = 0.9


def advice(record: Record, metrics: pd.DataFrame) -> str | None:
    """For a finished run that is short of its `stop_at`, or without one, of 90%."""
    recipe, score = record.recipe, record.accuracy
    if not recipe or score is None or metrics.empty or record.stopped_at is not None:
        return None
    if score >= (target := recipe.get("stop_at") or LEARNED):
        return None
    steps, longest = int(metrics["step"].iloc[-1]), metrics["length"].max()
    trained = metrics["accuracy"].tail(3).mean()
    passed = metrics["length"][(metrics["accuracy"] >= recipe["grow_at"]) & (metrics["length"] < longest)]
    losses = metrics["loss"][metrics["length"] == longest]
    earlier, later = losses.iloc[len(losses) // 2 :], losses.tail(max(1, len(losses) // 8))
    longer = f"train it for longer (steps={3 * steps}, into the same folder)"
    if trained - score > 0.05:
        cause = f"It scores {trained:.1%} on its training batches: try more data or weight_decay, or {longer}"
    elif len(passed) and score < LEARNED:
        cause = f"It learned lengths up to {passed.max()}: try more layers or another seed, or {longer}"
    elif len(losses) < 8 or later.mean() < 0.95 * earlier.mean():
        cause = f"Its loss was still falling: {longer}"
    else:
        cause = (
            "Its loss had stopped falling: check that the inputs decide the targets (a causal model sees no "
            "later token), then try more layers, a lower rate or another seed"
        )
    return f"This run scores {score:.2%} after {steps:,} steps, short of {100 * target:g}%. {cause}."
