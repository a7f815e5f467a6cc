"""Path patching: activation patching that reaches one reader of a node's output, and no other."""

import torch
from torch import Tensor, nn

from probes.causal.interventions import paired
from probes.circuits.graph import INPUTS, Gates, Graph
from probes.circuits.pairs import in_batches, output_shape, replaying
from probes.hooks.running import Inputs


def patch_path(
    model: nn.Module,
    base: Inputs,
    source: Inputs,
    sender: str,
    receiver: str,
    input: str | None = None,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """The logits on `base` when one receiver reads what one sender writes on `source`.

    Nodes are "embed", "pos", heads such as "L0H1", MLPs such as "L0MLP", and "logits". For a head, `input`
    is "q", "k" or "v"; by default all three are patched. All that follows the receiver is computed afresh.
    The logits are zero at padding.
    """
    with replaying():
        feed, donor = paired(model, base, source, mask)
        shape, device, logits = output_shape(model, feed), feed.main.device, None
        wanted = torch.ones(len(feed), shape[:-1].numel(), dtype=torch.bool, device=device)
        if feed.mask is not None and wanted.shape[1] >= feed.length:
            wanted[:, -feed.length :] = feed.mask
        for rows, pairs in in_batches(model, feed, donor, wanted):
            patched = pairs.run(_without(pairs.graph, sender, receiver, input)).logits
            logits = patched.new_zeros(*wanted.shape, shape[-1]) if logits is None else logits
            logits[rows] = pairs.spread(patched, wanted.shape[1])
    assert logits is not None
    return logits.view(len(feed), *shape)


def _without(graph: Graph, sender: str, receiver: str, input: str | None) -> Gates:
    start, end = graph.number(sender), graph.number(receiver)
    if not graph.edges[0, end, start]:
        raise ValueError(f"{receiver} does not read {sender}: the sender must write to the stream before it")
    if input and input not in INPUTS:
        raise ValueError(f"input must be 'q', 'k' or 'v', not {input!r}")
    if input and end not in graph.heads:
        raise ValueError(f"only a head has a {input!r} input, and {receiver} is none; leave input out")
    gates = graph.edges.copy()
    gates[INPUTS.index(input) if input else slice(None), end, start] = False
    return gates
