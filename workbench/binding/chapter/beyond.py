"""The sections that take the instrument to transformers."""

import torch

import probes
from probes import theme
from workbench.binding.bars import accuracy_bars
from workbench.binding.chapter import claims
from workbench.binding.chapter.figures import SCHEME_COLOURS, by_scheme, stacked
from workbench.binding.chapter.schemes import PLAIN_SCHEMES
from workbench.binding.decomposition import decompose
from workbench.binding.tokenwise import decompose_tokens
from workbench.findings import Figure, Section
from workbench.task import accuracy
from workbench.training.runs import Run

COUNTING_SEQUENCES = 512


def transformer(run: Run) -> Section:
    layers = probes.list_sites(run.model, "*hook_resid_post")
    sites = {claims.EMBEDDING: "blocks.0.hook_resid_pre"} | {
        f"after block {n}": site for n, site in enumerate(layers)
    }
    results = {name: decompose(run.model, run.task, PLAIN_SCHEMES, site=site) for name, site in sites.items()}
    table = stacked({name: result.table for name, result in results.items()}, "site")
    score, first = by_scheme(table, "site"), claims.FIRST_BLOCK
    plot = theme.style(
        accuracy_bars(
            table.rename(columns={"substitution_accuracy": "accuracy"}), "site", "scheme", SCHEME_COLOURS
        ),
        f"After one block, right-to-left roles reach {score[first, 'right-to-left']:.0%} and left-to-right "
        f"roles {score[first, 'left-to-right']:.0%}",
        "residual stream",
        "substitution accuracy",
    )
    return Section(
        "A transformer that reverses",
        (
            f"This model has {len(layers)} blocks, attends in both directions and has learned positions. It "
            "has no single state, so we decompose its whole residual stream, with the positions end to "
            "end. The embedding is left-to-right by design, and the output must be right-to-left. The "
            "question is where that changes.",
            claims.first_block_rebinds(score),
            Figure(
                "transformer",
                plot,
                table,
                "Each fit replaces the stream at one site. Tall bars are the roles in use there.",
            ),
        ),
    )


def counting(run: Run) -> Section:
    batch = run.task.sample(COUNTING_SEQUENCES, seed=0, device="cpu")
    segment, length = batch.latents["segment"], batch.tokens.shape[1]
    roles = {
        "region": batch.latents["region"],
        "region or gap": segment,
        "position": (torch.arange(length) * (int(segment.max()) + 1) // length).expand_as(segment),
        "no role": torch.zeros_like(segment),
    }
    site = probes.list_sites(run.model, "encoder.*hook_resid_post")[-1]
    table = decompose_tokens(run.model, run.task, batch, site, roles).table
    score, intact = table.set_index("scheme"), accuracy(run.model, run.task, COUNTING_SEQUENCES)
    # The token alone explains most of the variance, so the roles are judged on what it leaves.
    table["explained_beyond_token"] = 1 - table["error"] / score.loc["no role", "error"]
    beyond = table.set_index("scheme")["explained_beyond_token"]
    counts = score["substitution_accuracy"]
    names = {"explained_beyond_token": "variance beyond the token's", "substitution_accuracy": "counts right"}
    bars = table.rename(columns=names).melt("scheme", list(names.values()), "measure", "accuracy")
    plot = theme.style(
        theme.reference_line(accuracy_bars(bars, "scheme", "measure"), intact, "counts right, unedited"),
        f"Regions and gaps explain {beyond['region or gap']:.0%} of what the token leaves, "
        f"and keep {counts['region or gap']:.0%} of counts right",
        "role",
        "on held-out sequences",
    )
    return Section(
        "The counting encoder",
        (
            f"The model `{run.name}` counts the ones in each bracketed region. Here each position's vector "
            "is one binding: its token is the filler, and its region the role. A finer scheme also numbers "
            "the gaps between regions, and its control cuts the positions into as many equal stretches. "
            "All of the encoder's output is then replaced by the fit, and the decoder counts from that.",
            claims.counting_binds_regions(beyond, counts),
            Figure(
                "counting",
                plot,
                table,
                "Taller bars mean that a scheme explains more. Fitted on three quarters of "
                f"{COUNTING_SEQUENCES} sequences, and scored on the rest.",
            ),
        ),
    )
