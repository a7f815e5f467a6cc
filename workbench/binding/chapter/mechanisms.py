"""The sections on what the GRUs do with their states."""

from collections.abc import Mapping

from probes import theme
from workbench.binding.bars import accuracy_bars
from workbench.binding.chapter import published
from workbench.binding.chapter.figures import PUBLISHED, stacked
from workbench.binding.chapter.schemes import ORDERED
from workbench.binding.construction import construct
from workbench.binding.gate import CONTROLS, rebuild_gate
from workbench.binding.rules import NO_UPDATE, try_update_rules
from workbench.binding.surgery import RANDOM, swap_filler
from workbench.findings import Check, Figure, Finding, Listing, Section
from workbench.training.runs import Run


def update_rules(runs: Mapping[str, Run]) -> Section:
    results = {}
    for name in ORDERED:
        task = runs[name].task
        results[f"trained {name}"] = try_update_rules(runs[name].model, task)
        results[f"constructed {name}"] = try_update_rules(construct(task), task)
    table = stacked({model: result.overall for model, result in results.items()}, "model")
    copying, reversal = results["trained copy"].bind_next, results["trained reverse"].shift
    plot = theme.style(
        accuracy_bars(table, "model", "rule", {NO_UPDATE: theme.GREY}),
        f"The rule for reversal stands in for {reversal:.0%} of the trained steps, and that for copying "
        f"{copying:.0%}",
        "model",
        "sequences right",
    )
    return Section(
        "The two update rules",
        (
            Listing("copy:     h ← h + x ⊗ (the next role)\nreverse:  h ← shift(h) + x ⊗ (the first role)"),
            "A rule takes one of the encoder's steps, from the true state before it, and the model takes "
            "all the others. The first rule's bindings are fitted to the steps themselves, which is the "
            "least error that it can have. The second unbinds each right-to-left role and binds its filler "
            "to the next.",
            Finding(
                "A GRU copies by binding each digit to the next role.",
                (Check("Sequences right", copying, "≥", 0.9),),
            ),
            Finding(
                "A GRU reverses by shifting every role and binding the first.",
                (Check("Sequences right", reversal, "≥", 0.9),),
            ),
            Figure(
                "update-rules",
                plot,
                table,
                "Averaged over the steps from the second on. Each construction follows its own rule, and the "
                "control leaves the state as it was. A model fails the first rule if a step also moves the "
                "digits that it holds already.",
            ),
        ),
    )


def update_gate(run: Run) -> Section:
    result = rebuild_gate(run.model, run.task, [*published.GATE, "bag-of-words"])
    table = result.table.assign(published=result.table["scheme"].map(published.GATE))
    score = table.set_index("scheme")
    planted = rebuild_gate(construct(run.task), run.task, ["left-to-right"]).table.iloc[0]
    ours, bag = score.loc["multiplied"], score.loc["bag-of-words"]
    others, plot = score.drop(["multiplied", "bag-of-words"]), result.plot()
    plot.add_scatter(
        x=plot.data[0].x, y=table["published"], mode="markers", name="published", marker=PUBLISHED
    )
    return Section(
        "Does the update gate read the roles?",
        (
            "To find the next role, the matrix `W_hz` need only read which roles are filled. The poster "
            "does not say how it rebuilds that matrix, so the method is ours: each row becomes a "
            "combination of the fit's bias and of `mean filler ⊗ role` for each role, by least squares on "
            "the training states. The control turns those directions at random and fits as many "
            f"coefficients ({CONTROLS} rotations, averaged). On the hand-built copier this gives "
            f"{planted['accuracy']:.0%}, against {planted['control']:.0%}.",
            Finding(
                "The copying GRU still works with W_hz rebuilt from multiplied roles.",
                (
                    Check("Sequences right", ours["accuracy"], "≥", 0.8),
                    Check("Lead over the control", ours["accuracy"] - ours["control"], "≥", 0.3),
                ),
                published="87%, against a baseline of 19%",
            ),
            Finding(
                "Multiplied roles rebuild W_hz better than the other schemes do.",
                (Check("Lead over the next best", ours["accuracy"] - others["accuracy"].max(), "≥", 0.1),),
                published="a lead of 29 points",
            ),
            Figure(
                "update-gate",
                plot,
                table,
                "Summed over its fillers, any scheme of places says how many digits have been read, so "
                "this method can hardly tell them apart. Even a bag of words, which has no places, keeps "
                f"{bag['accuracy']:.0%}. The published figures come from another method.",
            ),
        ),
    )


def surgery(runs: Mapping[str, Run]) -> Section:
    results = {name: swap_filler(run.model, run.task) for name, run in runs.items()}
    table = stacked({name: result.overall for name, result in results.items()}, "task")
    lowest = min(result.success for result in results.values())
    plot = theme.style(
        accuracy_bars(table, "task", "edit", {RANDOM: theme.GREY}),
        f"Swapping a filler in the final state succeeds {lowest:.1%} of the time or more on every task",
        "task",
        "edits that succeed",
    )
    checks = tuple(
        Check(
            f"{name.capitalize()} (random edit: {results[name].control:.1%})", results[name].success, "≥", 0.9
        )
        for name in ORDERED
    )
    return Section(
        "Surgery",
        (
            "We subtract one digit's binding from a real state and add another digit's, using multiplied "
            "roles. The edit succeeds if the whole output is the answer to the sequence with that digit "
            "changed.",
            Finding("Swapping one filler in the state changes that output symbol alone.", checks, ours=True),
            Figure("surgery", plot, table, "One random swap in each test sequence, with 95% intervals."),
        ),
    )
