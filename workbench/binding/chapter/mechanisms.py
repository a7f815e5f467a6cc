"""The sections on what the GRUs do with their states."""

from collections.abc import Mapping

from probes import theme
from workbench.binding.bars import accuracy_bars
from workbench.binding.chapter import claims, published
from workbench.binding.chapter.claims import ORDERED
from workbench.binding.chapter.figures import PUBLISHED, stacked
from workbench.binding.construction import construct
from workbench.binding.gate import CONTROLS, rebuild_gate
from workbench.binding.rules import NO_UPDATE, try_update_rules
from workbench.binding.surgery import RANDOM, swap_filler
from workbench.findings import Figure, Listing, Section
from workbench.training.runs import Run

SURGERY = "One random swap in each test sequence. Tall bars beside a low grey one mean that the edit works."


def update_rules(runs: Mapping[str, Run]) -> Section:
    results = {}
    for name in ORDERED:
        task = runs[name].task
        results[f"trained {name}"] = try_update_rules(runs[name].model, task)
        results[f"constructed {name}"] = try_update_rules(construct(task), task)
    table = stacked({model: result.overall for model, result in results.items()}, "model")
    copying, reversal = results["trained copy"].bind_next, results["trained reverse"].shift
    idle = table[table["rule"] == NO_UPDATE].set_index("model")["accuracy"]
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
            claims.rule_takes_a_step("copy", copying, idle["trained copy"]),
            claims.rule_takes_a_step("reverse", reversal, idle["trained reverse"]),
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
    bag, plot = score.loc["bag-of-words"], result.plot()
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
            claims.gate_reads_roles(score),
            claims.multiplied_roles_rebuild_best(score),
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
    success = {name: result.success for name, result in results.items()}
    lowest = min(success.values())
    plot = theme.style(
        accuracy_bars(table, "task", "edit", {RANDOM: theme.GREY}),
        f"Swapping a filler in the final state succeeds {lowest:.1%} of the time or more on every task",
        "task",
        "edits that succeed",
    )
    return Section(
        "Surgery",
        (
            "We subtract one digit's binding from a real state and add another digit's, using multiplied "
            "roles. The edit succeeds if the whole output is the answer to the sequence with that digit "
            "changed.",
            claims.swap_changes_one_symbol(success, max(result.control for result in results.values())),
            Figure("surgery", plot, table, SURGERY),
        ),
    )
