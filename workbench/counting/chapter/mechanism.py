"""The sections that take one model apart. They serve the shipped model and a user's own alike."""

import pandas as pd

from workbench.counting.instruments.attention import AttentionProfile, SequenceAttention
from workbench.counting.instruments.bias import BiasTokens
from workbench.counting.instruments.regions import RegionCode
from workbench.counting.instruments.values import is_cross_attention_only, role_values, two_shapes
from workbench.counting.reading import model_and_task
from workbench.findings import Check, Figure, Finding, Section
from workbench.training.runs import Run


def encoder_section(code: RegionCode, attention: AttentionProfile) -> Section:
    controls, probe = code.probe.controls, code.probe.accuracy
    # An untrained model passes the probe, and treats the brackets alike by ignoring both. Neither may count.
    preference = Check(
        "Attention on a delimiter ÷ on a bit", min(attention.delimiter_preference, 1e6), "≥", 3, ".3g"
    )
    checks = [
        Check(
            "Counts that follow a moved code, less a random edit's", code.followed - code.control, "≥", 0.8
        ),
        preference,
    ]
    if preference.passed:
        checks.append(
            Check("On one kind of bracket ÷ on the other", attention.delimiter_imbalance, "≤", 2, ".2f")
        )
    return Section(
        "The encoder's region code",
        (
            f"A linear probe reads the region of a 1 from the encoder's output with {probe:.1%} accuracy. "
            f"That alone proves little: position alone gives {controls['position_only']:.1%}, and the same "
            f"model with its weights shuffled gives {controls['untrained']:.1%}.",
            Figure(
                "region-code",
                code.plot_projection(),
                code.projection,
                "Each point is a 1-token at the encoder's output, in the plane in which the regions' means "
                "differ most.",
            ),
            Figure(
                "region-probe",
                code.probe.plot(),
                code.probe.table,
                "Logistic probes, fitted on three quarters of the sequences and scored on the rest, with 95% "
                "intervals.",
            ),
            "The test is causal. We take a single 1, and replace the part of its vector that lies in the "
            "span of the region means by another region's mean. If the decoder counts by this code, one "
            f"count must fall by one and the other rise by one. That happens in {code.followed:.0%} of "
            f"sequences. A random edit of the same size does it in {code.control:.0%}; "
            f"it leaves every count alone in {code.moves.unchanged[1]:.0%}, and otherwise just "
            "garbles the token.",
            Figure(
                "region-moves",
                code.plot(),
                code.moves,
                f"One edit in each of {code.moves.sequences[0]} sequences. The means come from other "
                "sequences.",
            ),
            Figure(
                "encoder-attention",
                attention.plot_encoder(),
                attention.encoder,
                "The first layer's attention from the ones of each region. Up to a 1 in region r there are "
                "r opening and r − 1 closing brackets, so their mix names the region.",
            ),
            Finding(
                "Finding 3: the encoder captures the regional contextual position, by attending to the "
                "earlier delimiters equally.",
                tuple(checks),
            ),
        ),
    )


def decoder_section(attention: AttentionProfile, example: SequenceAttention, bias: BiasTokens) -> Section:
    regions = bias.by_region
    ranked = bias.table.sort_values("share").groupby("region").last()
    leaning = bias.in_words()
    return Section(
        "The decoder's focus and its bias tokens",
        (
            Figure(
                "one-sequence",
                example.plot(),
                example.table,
                "Attention over the tokens of one sequence, coloured by token type. Dots mark BoS and "
                "brackets.",
            ),
            Figure(
                "decoder-attention", attention.plot(), attention.decoder, "Mean attention of each prompt."
            ),
            Finding(
                "Finding 4: among the 1-tokens, the decoder attends only to those of the relevant region.",
                (
                    Check("Share of the attention on ones that is in the region", attention.focus, "≥", 0.9),
                    Check(
                        "That share over uniform attention's",
                        attention.focus / attention.uniform_focus,
                        "≥",
                        3,
                        ".1f",
                    ),
                ),
            ),
            "Attention on the counted ones alone would lose the count, since softmax divides by it. "
            f"Something else must share the attention, and we call it the bias. Here {leaning}.",
            Figure(
                "bias-tokens",
                bias.plot(),
                bias.table,
                "Left: how the attention that is not on the counted ones divides. Right: the accuracy lost "
                "when the decoder cannot see a token type. A bias token has a share of 10% or more, and "
                "costs 20 points or more when hidden.",
            ),
            Finding(
                "Finding 5 (unnumbered in the source): the decoder also attends to a bias token, without "
                "which the count would cancel in the softmax.",
                (
                    Check(
                        "Regions with a confirmed bias token",
                        sum(map(bool, regions.values())),
                        "≥",
                        len(regions),
                        ".0f",
                    ),
                    Check(
                        "Accuracy lost by hiding each region's largest",
                        (ranked.accuracy - ranked.accuracy_hidden).mean(),
                        "≥",
                        0.5,
                    ),
                ),
            ),
        ),
    )


def values_section(run: Run) -> Section:
    """The two shapes of a cross-attention-only decoder; for any other, the sum over roles."""
    (model, task), name = model_and_task(run), run.name
    if not is_cross_attention_only(model):
        values = role_values(model, task, 64)
        plot = values.plot(query=0)
        terms = pd.DataFrame({"class": values.classes.tolist()} | {line.name: line.y for line in plot.data})
        return Section(
            "The output as a sum over roles",
            (
                f"What the decoder of {name} reads from each role reaches the logits directly, and through "
                f"later layers. {values.summary()}.",
                Figure("values", plot, terms, "The terms of region 1's output on one sequence."),
            ),
        )
    shapes = two_shapes(model, task, 2048)
    by_region = ", ".join(f"{agreement:.0%}" for agreement in shapes.fit.agreement)
    return Section(
        "The output as two learned shapes",
        (
            f"The decoder of {name} is cross-attention alone, so its logits are a sum over the roles that it "
            f"attends to, with a relative error of {shapes.error:.0e}. We keep just two terms: v₁, the mean "
            "value of a counted 1, and v_bias, the mean of all the rest. With ρ for the weight of a 1, the "
            "logits should be (n·v₁ + v_bias) / (n·ρ + 1).",
            Figure("two-shapes", shapes.plot_shapes(), shapes.shapes, "The two value vectors, as logits."),
            Figure(
                "shapes-and-output",
                shapes.plot(),
                shapes.outputs,
                "The softmax of the two shapes, and the model's mean output on held-out sequences with n "
                f"ones in the region. This is the region that fits best; agreement by region is {by_region}.",
            ),
            Finding(
                "Finding 7: the output is n times the value of a 1 plus the value of the bias, which peaks "
                "at n.",
                (
                    Check("Two shapes peak at n", shapes.fit.peak_at_count.mean(), "≥", 0.9),
                    Check("They give the model's answer", shapes.fit.agreement.mean(), "≥", 0.9),
                ),
            ),
            Figure(
                "widening",
                shapes.plot_widths(),
                shapes.widths,
                "The ones' share of the attention is "
                "n·ρ / (n·ρ + 1), so neighbouring counts crowd together as n grows.",
            ),
            Finding(
                "Bonus finding: the output distribution widens as the count grows.",
                (
                    Check(
                        "Width over the top third of counts ÷ bottom third", shapes.widening, "≥", 1.5, ".1f"
                    ),
                ),
            ),
        ),
    )
