"""The sections that take one model apart. They serve the shipped model and a user's own alike."""

from typing import cast

import pandas as pd

from workbench.counting.chapter import claims
from workbench.counting.instruments.attention import AttentionProfile, SequenceAttention
from workbench.counting.instruments.bias import BiasTokens
from workbench.counting.instruments.regions import RegionCode
from workbench.counting.instruments.values import is_cross_attention_only, role_values, two_shapes
from workbench.counting.task import Counting
from workbench.diagnosis import Diagnosis
from workbench.findings import Figure, Section
from workbench.subject import Subject
from workbench.training.runs import Run


def encoder_section(code: RegionCode, attention: AttentionProfile) -> Section:
    controls, probe = code.probe.controls, code.probe.accuracy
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
                "differ most. Separate clusters mean that the encoder tells the regions apart.",
            ),
            Figure(
                "region-probe",
                code.probe.plot(),
                code.probe.table,
                "A bar well above its controls means that the region can be read there. Logistic probes, "
                "fitted on three quarters of the sequences and scored on the rest, with 95% intervals.",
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
                "sequences. If the decoder uses the code, moving it moves the count; a random edit does not.",
            ),
            Figure(
                "encoder-attention",
                attention.plot_encoder(),
                attention.encoder,
                "The first layer's attention from the ones of each region. Up to a 1 in region r there are "
                "r opening and r − 1 closing brackets, so their mix names the region.",
            ),
            claims.encoder_finds_regions(
                code.followed, code.control, attention.delimiter_preference, attention.delimiter_imbalance
            ),
        ),
    )


def decoder_section(attention: AttentionProfile, example: SequenceAttention, bias: BiasTokens) -> Section:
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
                "decoder-attention",
                attention.plot(),
                attention.decoder,
                "Where each region's prompt attends. Attention outside its own ones is its bias.",
            ),
            claims.decoder_focuses(attention.focus, attention.uniform_focus),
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
            claims.bias_is_needed(bias.table),
        ),
    )


def values_section(run: Run) -> Section:
    """The two shapes of a cross-attention-only decoder; for any other, the sum over roles."""
    model, task, name = run.model, cast(Counting, run.task), run.name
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
    scores = Diagnosis(subject=Subject.of(model, task)).results["accuracy"]
    lead = scores.accuracy - scores.guess
    by_region = ", ".join(f"{agreement:.0%}" for agreement in shapes.fit.agreement)
    return Section(
        "The output as two learned shapes",
        (
            f"The decoder of {name} is cross-attention alone, so its logits are a sum over the roles that it "
            f"attends to, with a relative error of {shapes.error:.0e}. We keep just two terms: v₁, the mean "
            "value of a counted 1, and v_bias, the mean of all the rest. With ρ for the weight of a 1, the "
            "logits should be (n·v₁ + v_bias) / (n·ρ + 1).",
            Figure(
                "two-shapes",
                shapes.plot_shapes(),
                shapes.shapes,
                "What a 1 and the bias add to the logit of each count. The answer is the peak of their mix.",
            ),
            Figure(
                "shapes-and-output",
                shapes.plot(),
                shapes.outputs,
                "The softmax of the two shapes, and the model's mean output on held-out sequences with n "
                f"ones in the region. This is the region that fits best; agreement by region is {by_region}.",
            ),
            claims.output_is_two_shapes(shapes.fit.peak_at_count.mean(), shapes.fit.agreement.mean(), lead),
            Figure(
                "widening",
                shapes.plot_widths(),
                shapes.widths,
                "The ones' share of the attention is "
                "n·ρ / (n·ρ + 1), so neighbouring counts crowd together as n grows.",
            ),
            claims.output_widens(shapes.widening, lead),
        ),
    )
