"""Regional contextual position: the encoder's code for the region of a 1, and the decoder's use of it."""

from dataclasses import dataclass, field, replace

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from sklearn.decomposition import PCA
from torch import Tensor, nn

import probes
from probes import theme
from workbench.counting.encoder_output import decode, encode
from workbench.counting.requirements import counting_subject
from workbench.counting.samples import draw, share
from workbench.counting.task import Counting, regions_of_ones
from workbench.errors import InputError
from workbench.subject import Subject
from workbench.task import UNSCORED

_DRAWN_TOKENS = 1500


@dataclass(frozen=True, eq=False)
class RegionCode(probes.Result):
    """The region code of the 1-tokens: seen, decoded and edited.

    `moves` has a row per edit of a single 1: the move of its code, then a random edit of equal size.
    `followed` is the share of sequences in which its region's count fell by one, the target's rose by one
    and no other changed; `unchanged`, in which none changed.
    """

    probe: probes.Probe
    moves: pd.DataFrame
    projection: pd.DataFrame = field(repr=False)

    @property
    def followed(self) -> float:
        """How often the count follows a moved code."""
        return float(self.moves.followed[0])

    @property
    def control(self) -> float:
        """How often a random edit has the same effect."""
        return float(self.moves.followed[1])

    def summary(self) -> str:
        return (
            f"Moving one token's region code moves its count in {self.followed:.0%} of sequences; "
            f"a random edit of equal size does so in {self.control:.0%}"
        )

    def plot(self) -> go.Figure:
        """The outcome of each edit."""
        moves = self.moves.assign(other=1 - self.moves.followed - self.moves.unchanged)
        figure = go.Figure()
        for column, name, colour in (
            ("followed", "the count moves with it", theme.BLUE),
            ("unchanged", "no count changes", theme.LIGHT_GREY),
            ("other", "some other change", theme.ORANGE),
        ):
            figure.add_bar(y=moves.edit, x=moves[column], name=name, orientation="h", marker_color=colour)
        figure.update_layout(barmode="stack", legend_traceorder="normal")
        figure.update_xaxes(tickformat=".0%", range=[0, 1]).update_yaxes(autorange="reversed")
        return theme.style(figure, self.summary(), "share of sequences", "edit of a single 1", height=320)

    def plot_projection(self) -> go.Figure:
        """The 1-tokens in the plane in which the regions' means differ most."""
        figure = go.Figure()
        for region, rows in self.projection.groupby("region"):
            marker = {"size": 4, "opacity": 0.6, "color": region_colour(region)}
            figure.add_scatter(x=rows.x, y=rows.y, mode="markers", name=f"region {region}", marker=marker)
        figure.update_layout(legend_itemsizing="constant")
        title = (
            f"The region of a 1 can be read from the encoder's output in {self.probe.accuracy:.1%} of cases"
        )
        return theme.style(figure, title, "first direction between regions", "second direction")


def region_colour(region: int) -> str:
    colours = (theme.BLUE, theme.ORANGE, theme.OLIVE, theme.WINE, theme.SKY, theme.GREY)
    return colours[(region - 1) % len(colours)]


def region_code(model: nn.Module, task: Counting, n: int = 512, seed: int = 0) -> RegionCode:
    """Probe the encoder's output for the region of each 1, then test that the decoder relies on it.

    An untrained causal layer often passes the probe too, so the evidence is the edit.
    """
    subject = counting_subject(model, task, decoder_only=False)
    batch = draw(subject, n, seed)
    memory, region = encode(subject, batch, store=True), regions_of_ones(batch.tokens)
    untrained = encode(replace(subject, seed=seed), batch, untrained=True)
    moves = move_region_code(subject, memory, region, seed)
    probe = probes.linear_probe(
        memory, region, untrained=untrained, method="logistic", standardize=True, shuffled=False, seed=seed
    )
    return RegionCode(probe, moves, _project(memory, region, _means(memory, region, task.regions), seed))


def move_region_code(
    subject: Subject[Counting],
    memory: Float[Tensor, "batch pos d_model"],
    region: Int[Tensor, "batch pos"],
    seed: int,
) -> pd.DataFrame:
    """Find the code on half of the sequences. In each of the others, give one 1 another region's code."""
    task, half, generator = subject.task, len(memory) // 2, torch.Generator().manual_seed(seed)
    means = _means(memory[:half], region[:half], task.regions)
    usable = (region != UNSCORED).any(1) & (torch.arange(len(memory)) >= half)
    memory, region = memory[usable], region[usable]
    rows = torch.arange(len(memory))
    place = torch.multinomial((region != UNSCORED).float(), 1, generator=generator)[:, 0]
    source = region[rows, place] - 1
    target = (source + torch.randint(1, task.regions, source.shape, generator=generator)) % task.regions

    differences = (means[1:] - means[0]).double()
    onto_code = (torch.linalg.pinv(differences, rtol=1e-4) @ differences).to(memory)
    move = (means[target] - memory[rows, place]) @ onto_code
    noise = torch.randn(move.shape, generator=generator).to(move)
    noise = nn.functional.normalize(noise, dim=1) * move.norm(dim=1, keepdim=True)

    before = decode(subject, memory).argmax(-1)
    expected = nn.functional.one_hot(target, task.regions) - nn.functional.one_hot(source, task.regions)
    outcomes = []
    for name, step in (("region code moved", move), ("random edit", noise)):
        edited = memory.index_put((rows, place), step, accumulate=True)
        change = decode(subject, edited).argmax(-1) - before
        outcomes.append((name, share((change == expected).all(1)), share((change == 0).all(1)), len(rows)))
    return pd.DataFrame(outcomes, columns=["edit", "followed", "unchanged", "sequences"])


def _means(
    memory: Float[Tensor, "batch pos d_model"], region: Int[Tensor, "batch pos"], regions: int
) -> Float[Tensor, "region d_model"]:
    if regions < 2 or len(region[region != UNSCORED].unique()) < regions:
        raise InputError("a region code needs two or more regions, and sequences with ones in each")
    return torch.stack([memory[region == number].mean(0) for number in range(1, regions + 1)])


def _project(
    memory: Float[Tensor, "batch pos d_model"],
    region: Int[Tensor, "batch pos"],
    means: Float[Tensor, "region d_model"],
    seed: int,
) -> pd.DataFrame:
    ones = region != UNSCORED
    drawn = torch.randperm(int(ones.sum()), generator=torch.Generator().manual_seed(seed))[:_DRAWN_TOKENS]
    x, y = PCA(2).fit(means.numpy()).transform(memory[ones][drawn].numpy()).T
    return pd.DataFrame({"region": region[ones][drawn].numpy(), "x": x, "y": y})
