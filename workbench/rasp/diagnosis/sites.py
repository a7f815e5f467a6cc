"""Where a transformer's attention and residual stream are, whoever wrote it."""

from collections.abc import Iterable
from typing import Any

from jaxtyping import Float
from torch import Tensor

import probes
from probes.precision import widened
from workbench.errors import Unsupported
from workbench.models.transformer import HookedTransformer
from workbench.subject import Subject
from workbench.task import Batch


class TransformerSites:
    """`attention`, `streams` and `inputs` map a name to the sites whose sum it is.

    The name is that of the hook point, where the model has hook points.
    """

    def __init__(self, subject: Subject) -> None:
        anatomy, self.subject = subject.anatomy, subject
        if anatomy.recurrent or not anatomy.patterns or any(layer.in_decoder for layer in anatomy.layers):
            raise Unsupported("the model is not a stack of attention layers, which RASP describes")
        self.patterns = list(anatomy.patterns.values())
        self.attention: dict[str, tuple[str, ...]] = {}
        self.streams: dict[str, tuple[str, ...]] = {}
        self.inputs: dict[str, tuple[str, ...]] = {}
        for n, layer in enumerate(anatomy.layers):
            written = layer.parts.get("attention", ())
            if not written or not layer.pattern or n >= len(anatomy.streams):
                raise Unsupported(f"layer {n} shows no attention pattern that writes to a residual stream")
            self.attention[_name(written[0], f"{layer.name} attention")] = written
            if "MLP" in layer.parts:
                middle = written[0].replace("hook_attn_out", "hook_resid_mid")
                self.streams[_name(middle, f"after {layer.name} attention")] = anatomy.streams[n][1], *written
            for label, site in anatomy.streams[n + 1 : n + 2]:
                self.streams[_name(site, label)] = (site,)
                # After the last MLP only the unembedding is left, and writing the answer there shows nothing.
                if n + 1 < len(anatomy.layers):
                    self.inputs[_name(site, label)] = (site,)

    def capture(self, batch: Batch, sites: Iterable[str], untrained: bool = False) -> dict[str, Tensor]:
        """At all positions. An untrained model of ours has fresh weights, and any other shuffled ones."""
        subject = self.subject
        model: Any = subject.anatomy.model
        if untrained:
            ours = isinstance(model, HookedTransformer)
            model = model.cfg.build(subject.seed) if ours else subject.untrained
        found = probes.capture(model, subject.inside(batch), sites, device="cpu", store=False, progress=False)
        return {site: widened(x) for site, x in found.items()}

    def read(
        self, batch: Batch, sums: dict[str, tuple[str, ...]], untrained: bool = False
    ) -> dict[str, Float[Tensor, "batch pos d_model"]]:
        """At the positions after BoS."""
        sites = [site for terms in sums.values() for site in terms]
        found = self.capture(batch, sites, untrained) if sites else {}
        return {
            name: sum((found[site] for site in rest), found[first])[:, self.subject.offset + 1 :]
            for name, (first, *rest) in sums.items()
        }


def _name(site: str, label: str) -> str:
    return site if "hook_" in site else label
