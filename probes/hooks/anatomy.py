"""A model's layers, residual streams, heads, MLPs and recurrent states, as sites.

A model with TransformerLens's hook names says what they are. In any other they are read off the graph of one
forward pass: a residual stream is a value that every path to the logits goes through, and a recurrent state
is one that a step of a loop hands to the next.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from probes.hooks import calling
from probes.hooks.running import Feed, evaluating
from probes.hooks.sites import find_site, list_sites
from probes.hooks.tracing import Call, Opened, Opening, Value, Watching, bottlenecks, trace

_ATTENDS = ("softmax", "scaled_dot_product_attention", "multi_head_attention_forward")
_RECURS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ADDS = ("add", "iadd", "radd")
_MULTIPLIES = ("linear", "addmm", "matmul", "einsum")
MOST_ADDED = 4


@dataclass(frozen=True)
class Layer:
    """`parts` names what the layer writes, such as "attention" and "MLP", or its recurrent "state"."""

    name: str
    parts: dict[str, tuple[str, ...]]
    heads: dict[str, range] = field(default_factory=dict)
    """Each attention pattern, with the numbers of its heads. Some models have a module for each head."""
    in_decoder: bool = False
    neurons: str | None = None
    """The MLP's hidden units after their non-linearity, or else a recurrent state."""

    @property
    def n_heads(self) -> int:
        return sum(map(len, self.heads.values()))

    @property
    def pattern(self) -> str | None:
        """The site that holds all the heads, if one does."""
        return next(iter(self.heads)) if len(self.heads) == 1 else None


@dataclass(frozen=True)
class Anatomy:
    """Every name is a site of `model`, which may be a wrapper around the model that was examined."""

    model: nn.Module
    layers: tuple[Layer, ...] = ()
    streams: tuple[tuple[str, str], ...] = ()
    """A label and a site for the embedding, and for what each layer leaves at the input's positions."""
    state_sites: tuple[str, ...] = ()
    """All that a position passes on to later ones: each layer's input, or its recurrent state."""
    recurrent: bool = False
    added: int = 0
    """How many tokens of its own, such as CLS, the model puts first. `model` takes a placeholder for each."""

    @property
    def patterns(self) -> dict[str, str]:
        return {layer.name: layer.pattern for layer in self.layers if layer.pattern}


def anatomy_of(model: nn.Module, example: Feed, streams: Sequence[str] = ()) -> Anatomy:
    """`example` has no padding, and a batch size that is not its length. `streams` overrides inference."""
    with evaluating(model):
        found = _from_hook_names(model, example) or _Graph(model, example).anatomy()
        example = _after(found.added, example)
        if not streams:
            return found
        sites = tuple(name if found.model is model else f"model.{name}" for name in streams)
        recurrent = any(len(_firings(found.model, site, example)) > 1 for site in sites)
    return replace(
        found, streams=tuple(zip(streams, sites, strict=True)), state_sites=sites, recurrent=recurrent
    )


def _after(added: int, example: Feed) -> Feed:
    return replace(example, main=nn.functional.pad(example.main, (added, 0)), mask=None) if added else example


def _firings(model: nn.Module, site: str, example: Feed) -> list[Tensor]:
    """What a site gives in one pass; nothing if it cannot be read."""
    seen: list[Tensor] = []
    with suppress(ValueError), find_site(model, site).attached(seen.append):
        calling.call(model, example)
        return seen
    return []


def _heads(
    model: nn.Module, sites: Sequence[str], example: Feed, keys: int | None = None
) -> dict[str, range]:
    """All of a layer's heads, or none. A module that several layers share has one name for them all."""
    heads, first = {}, 0
    for site in sites:
        seen = _firings(model, site, example[:1])
        if len(seen) != 1 or seen[0].ndim != 4 or keys not in (None, seen[0].shape[-1]):
            return {}
        heads[site], first = range(first, first + seen[0].shape[1]), first + seen[0].shape[1]
    return heads


def _from_hook_names(model: nn.Module, example: Feed) -> Anatomy | None:
    names = dict.fromkeys([*getattr(model, "hook_dict", ()), *dict(model.named_modules())])
    layers, state_sites = [], []
    streams: list[tuple[str, str]] = []
    numbers: Counter[str] = Counter()
    for name in names:
        path, _, leaf = name.rpartition(".")
        recurrent = leaf == "hook_state"
        if not (recurrent or (leaf == "hook_resid_pre" and f"{path}.hook_attn_out" in names)):
            continue
        side = match[0] if (match := re.search(r"\b(en|de)coder\b", path)) else ""
        label = f"{side} L{numbers[side]}".strip()
        numbers[side] += 1
        own = {"state": name} if recurrent else {"attention": "hook_attn_out", "MLP": "hook_mlp_out"}
        sites = {part: f"{path}.{site.rpartition('.')[2]}" for part, site in own.items()}
        parts: dict[str, tuple[str, ...]] = {part: (site,) for part, site in sites.items() if site in names}
        if not hasattr(model.get_submodule(path), "mlp"):
            parts.pop("MLP", None)
        pattern = f"{path}.attn.hook_pattern"
        heads = _heads(model, [pattern] * (pattern in names), example)
        neurons = name if recurrent else f"{path}.mlp.hook_post"
        layers.append(Layer(label, parts, heads, side == "decoder", neurons if neurons in names else None))
        if side != "decoder":
            embedding = next((n for n in names if n.endswith("hook_embed")), None) if recurrent else name
            streams += [("embedding", embedding)] if embedding and not streams else []
            after = f"{path}.hook_out" if recurrent else f"{path}.hook_resid_post"
            streams.append((f"after {label}", after if after in names else name))
            state_sites.append(name)
    any_recurrent = any("state" in layer.parts for layer in layers)
    if not layers:
        return None
    # A module around a hooked model may give it more positions than its own input has.
    if state_sites and not any_recurrent and not hasattr(model, "hook_dict"):
        passes = [_firings(model, state_sites[0], feed) for feed in _differing(example)]
        if added := passes[0][0].shape[1] - example.length if len(passes[0]) == 1 else 0:
            if not _starts_with(added, *(seen[0].transpose(0, 1) for seen in passes)):
                return Anatomy(model)
            found = _from_hook_names(Opened(model, {}, added), _after(added, example))
            return found and replace(found, added=added)
    return Anatomy(model, tuple(layers), tuple(streams), tuple(state_sites), any_recurrent)


def _differing(example: Feed) -> tuple[Feed, Feed]:
    """The example, and one with another token at every position."""
    return example, replace(example, main=(example.main == 0).to(example.main))


def _starts_with(added: int, one: Tensor, other: Tensor) -> bool:
    """Whether two embeddings, with the positions first, differ at all but the first few."""
    changed = (one != other).flatten(1).any(1)
    return added > 0 and bool(changed[added:].all() and not changed[:added].any())


class _Graph:
    """Values are known by their number in the trace."""

    def __init__(self, model: nn.Module, example: Feed) -> None:
        self.model, self.example = model, example
        self.values = trace(model, example)
        self.grid = len(example), example.length
        self.openings: dict[str, Opening] = {}

    def _cuts(self) -> list[int]:
        """The streams. They are longer than the input if the model starts with tokens of its own."""
        narrow, found, length = sorted(bottlenecks(self.values)), {}, self.example.length
        for added in range(MOST_ADDED + 1):
            self.grid = len(self.example), length + added
            cuts = [number for number in narrow if self._is_stream(number)]
            if not added or (cuts and _starts_with(added, *self._passes(cuts[0]))):
                found[self.grid] = cuts
        self.grid = max(found, key=lambda grid: len(found[grid]))
        return found[self.grid]

    def _passes(self, stream: int) -> list[Tensor]:
        """A stream on two inputs that share no token, with its positions first."""
        seen = []

        def visit(call: Call, value: Tensor, _: Any) -> None:
            if call == self.values[stream].call:
                seen.append(value.movedim(int(value.shape[0] == self.grid[0]), 0).clone())

        for feed in _differing(self.example):
            with Watching(self.model, visit):
                calling.call(self.model, feed)
        return seen

    def anatomy(self) -> Anatomy:
        cuts = self._cuts()
        ends = [*cuts, len(self.values) - 1] if cuts else []
        layers: list[Layer] = []
        inputs: list[int] = []
        outputs: list[int | None] = []
        for start, stop in pairwise(ends):
            parts, attends = self._branches(start, stop), self._attention_between(start, stop)
            heads = self._heads(attends)
            if not parts and not heads:
                continue
            # A layer starts with whatever moves information between positions.
            if not layers or attends or set(parts) != {"MLP"} or "MLP" in layers[-1].parts:
                layers.append(Layer(f"L{len(layers)}", {}, heads))
                inputs.append(start)
                outputs.append(None)
            layers[-1].parts.update(parts)
            if "MLP" in parts:
                layers[-1] = replace(layers[-1], neurons=self._neurons(start, parts["MLP"][0]))
            outputs[-1] = stop if stop in cuts else None
        if states := self._fused_states() or self._carried_states():
            layers = [
                Layer(f"L{n}", {"state": sites}, neurons=sites[0]) for n, sites in enumerate(states)
            ] + [replace(layer, name=f"L{len(states) + n}") for n, layer in enumerate(layers)]
            streams = [("embedding", self._open(cuts[0]))] if cuts else []
            streams += [(f"after L{n}", sites[0]) for n, sites in enumerate(states)]
            state_sites = [site for sites in states for site in sites] + [self._open(n) for n in inputs]
        else:
            state_sites = [self._open(number) for number in inputs]
            # What enters the next layer has passed a closing norm too, if there is one.
            leaving = zip(layers, [*inputs[1:], *outputs[-1:]], strict=False)
            streams = [("embedding", self._open(number)) for number in (inputs or cuts)[:1]]
            streams += [(f"after {layer.name}", self._open(n)) for layer, n in leaving if n is not None]
            if not layers and len(cuts) > 2:
                streams.append(("last hidden layer", self._open(cuts[-1 - (cuts[-1] == ends[-1])])))
        added = self.grid[1] - self.example.length
        opened = Opened(self.model, self.openings, added)
        return Anatomy(opened, tuple(layers), tuple(streams), tuple(state_sites), bool(states), added)

    def _is_stream(self, number: int) -> bool:
        value = self.values[number]
        return value.is_float and len(value.shape) == 3 and value.shape[:2] in (self.grid, self.grid[::-1])

    def _open(self, number: int, period: int = 0) -> str:
        value, name = self.values[number], f"value{number}"
        self.openings[name] = Opening(value.call, period, time_major=value.shape[0] != self.grid[0])
        return name

    def _attention_between(self, start: int, stop: int) -> list[int]:
        def attends(value: Value) -> bool:
            over_keys = value.call.function != "softmax" or self.grid[1] in value.shape[1:]
            return value.call.function in _ATTENDS and over_keys and len(value.shape) > 2

        return [number for number in range(start + 1, stop + 1) if attends(self.values[number])]

    def _heads(self, attentions: list[int]) -> dict[str, range]:
        sites = []
        for number in attentions:
            path = self.values[number].module
            within = [
                n
                for n in self._attention_between(0, len(self.values) - 1)
                if f"{self.values[n].module}.".startswith(f"{path}." if path else "")
            ]
            which = str(within.index(number)) if len(within) > 1 else ""
            sites.append(".".join(filter(None, ["model", path])) + f":pattern{which}")
        shell, pair = Opened(self.model, {}), self.example[:2]
        # Heads that are stacked before the batch would be read as other sequences' heads.
        feeds = pair, replace(pair, main=pair.main.flip(0))
        seen = (zip(*(_firings(shell, site, feed) for feed in feeds), strict=False) for site in sites)
        mixed = any(len(x) != len(pair) or (x.flip(0) - y).abs().max() > 0.05 for s in seen for x, y in s)
        return {} if mixed else _heads(shell, sites, self.example, self.grid[1])

    def _branches(self, start: int, stop: int) -> dict[str, tuple[str, ...]]:
        """If one stream is the one before it plus some terms: those terms, by what they are."""
        terms = list(self._terms(start, stop))
        if start not in terms or not self._is_stream(stop):
            return {}
        parts: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for term in terms:
            if term != start and self._is_stream(term):
                attends = any(self._attention_between(n - 1, n) for n in self._sources(term, start))
                kind = "attention" if attends else "mixing" if self._mixes(start, term) else "MLP"
                parts[kind] += (self._open(term),)
        return dict(parts)

    def _neurons(self, start: int, output: str) -> str | None:
        """What the last of an MLP's matrices reads."""
        sources = sorted(self._sources(int(output.removeprefix("value")), start))
        products = [n for n in sources if self.values[n].call.function in _MULTIPLIES]
        number = products[-1] if len(products) > 1 else None
        while number is not None and (number := self.values[number].parents[0]) > products[0]:
            if self._is_stream(number):
                site = f"model.{self.values[products[-1]].module}:input"
                seen = [x.shape for x in _firings(Opened(self.model, {}), site, self.example)]
                # A module's input has a name that users can pass to the instruments too.
                is_named = seen == [self.values[number].shape] and seen[0][-1] != self.values[start].shape[-1]
                return site if is_named else self._open(number)
        return None

    def _terms(self, start: int, number: int) -> Iterator[int]:
        value = self.values[number]
        is_sum = value.call.function in _ADDS
        if number > start and is_sum and len(value.parents) == 2:
            for parent in value.parents:
                yield from self._terms(start, parent)
        else:
            yield number

    def _sources(self, number: int, start: int) -> set[int]:
        found = {number}
        for earlier in range(number, start, -1):
            if earlier in found:
                found.update(self.values[earlier].parents)
        return found - {start}

    def _mixes(self, stream: int, term: int) -> bool:
        """Whether a change to the stream at one position shows in the term at another."""
        changed, seen = {0, (self.grid[1] - 1) // 2}, []
        axis = {n: int(self.values[n].shape[0] == self.grid[0]) for n in (stream, term)}

        def visit(call: Call, value: Tensor, _: Any) -> Tensor | None:
            if call == self.values[term].call:
                seen.append(value.movedim(axis[term], 0).clone())
            if call == self.values[stream].call and seen:
                value = value.clone()
                for place in changed:
                    value.select(axis[stream], place).neg_()
            return value

        for _ in range(2):
            with Watching(self.model, visit):
                calling.call(self.model, self.example)
        others = [place for place in range(self.grid[1]) if place not in changed]
        return not seen[0][others].allclose(seen[1][others], rtol=1e-3, atol=1e-5)

    def _fused_states(self) -> list[tuple[str, ...]]:
        """The states inside torch's own recurrent modules."""
        shell = Opened(self.model, {})
        paths = dict.fromkeys(value.module for value in self.values if value.call.function in _RECURS)
        sites = [site for path in paths for site in list_sites(shell, f"model.{path}:state*")]
        return [(site,) for site in sites if len(_firings(shell, site, self.example)) == self.grid[1]]

    def _carried_states(self) -> list[tuple[str, ...]]:
        """The values that each turn of a loop over the positions takes from the turn before, by layer."""
        values, length = self.values, self.grid[1]
        calls = {value.call.place: value.call.count + 1 for value in values}
        periods = {
            number: period
            for number, value in enumerate(values)
            if value.is_float and value.shape[:-1] == self.grid[:1]
            if (period := -(-calls[value.call.place] // length)) and calls[value.call.place] >= length - 1 > 1
        }
        steps = {number: values[number].call.count // period for number, period in periods.items()}
        gaps = [(p, steps[n] - steps[p]) for n in steps for p in values[n].parents if p in steps]
        if any(gap not in (0, 1) for _, gap in gaps):
            return []
        layers: dict[Any, list[str]] = defaultdict(list)
        for number in sorted({parent for parent, gap in gaps if gap and steps[parent] == 0}):
            layer = values[number].module, values[number].call.count
            layers[layer].append(self._open(number, periods[number]))
        shell = Opened(self.model, self.openings)
        stepwise = all(len(_firings(shell, s, self.example)) == length for x in layers.values() for s in x)
        return [tuple(sites) for sites in layers.values()] if stepwise else []
