"""Find a model's sites by name, and attach functions to them for the length of a `with` block.

A site is a TransformerLens hook point or the path of any submodule. After a module's path, `[1]`
picks an element of its output and `:input` picks its first argument. After an attention module's
path, `:scores`, `:pattern`, `:v` and `:z` are what TransformerLens calls by those names, and after a
recurrent module's, `:state0` is its first layer's state at each step.
"""

import difflib
import fnmatch
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from probes.hooks.calling import is_rehearsal, uncompiled
from probes.hooks.discovery import attention_in
from probes.hooks.feed import Feed, Inputs, require_module
from probes.hooks.recurrence import Edit, edit_final_state, state_suffixes, unrolled
from probes.hooks.taps import TAPS, tapped

_EDITED: list[nn.Module] = []
_SUFFIX = re.compile(rf"(.*?)(\[\d+\]|:input|:state\d*|(?:{'|'.join(TAPS)})\d*)?", re.DOTALL)


@dataclass(frozen=True)
class NamedSite:
    """One place in a model, under the name that the user asked for."""

    name: str
    module: Any
    suffix: str = ""
    from_pattern: bool = False
    found_axis: int = 1

    @property
    def option(self) -> str:
        """The suffix without its number: `:state` for `:state1`."""
        return self.suffix.rstrip("0123456789")

    @property
    def is_hook_point(self) -> bool:
        return hasattr(self.module, "fwd_hooks")

    @property
    def is_attention(self) -> bool:
        """Whether the layout is [batch, head, query, key]."""
        second_output = self.suffix == "[1]" and "Attention" in type(self.module).__name__
        hugging_face = second_output and not isinstance(self.module, nn.MultiheadAttention)
        hooked = self.name.endswith(("hook_pattern", "hook_attn_scores"))
        return hugging_face or hooked or self.option in (":pattern", ":scores")

    @property
    def fires_each_step(self) -> bool:
        return self.option == ":state" or getattr(self.module, "fires_each_step", False)

    @property
    def may_be_time_major(self) -> bool:
        return not self.is_hook_point and self.option not in (*TAPS, ":state")

    @property
    def position_axis(self) -> int:
        return 2 if self.is_attention else getattr(self.module, "pos_dim", None) or self.found_axis

    @contextmanager
    def attached(self, function: Edit) -> Iterator[None]:
        """Call `function` on each activation here; what it returns, unless None, replaces it."""

        def visit(activation: Tensor) -> Tensor | None:
            return None if is_rehearsal() else function(activation)

        number = self.suffix.removeprefix(self.option)
        if self.is_hook_point:
            # A bridge reshapes heads only for hooks that are added in TransformerLens's own way.
            self.module.add_hook(lambda activation, hook: visit(activation))
            ours = self.module.fwd_hooks[-1]
            try:
                yield
            finally:
                ours.hook.remove()
                self.module.fwd_hooks[:] = [other for other in self.module.fwd_hooks if other is not ours]
        elif self.option in TAPS:
            with tapped(self.module, self.option, visit, int(number) if number else None):
                yield
        elif self.option == ":state":
            with unrolled(self.module, int(number), visit):
                yield
        elif self.suffix == ":input":
            with self.module.register_forward_pre_hook(partial(self._on_input, visit), with_kwargs=True):
                yield
        else:
            with self.module.register_forward_hook(lambda _, __, output: self._apply(visit, output)):
                yield

    def _on_input(self, function: Edit, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if args:
            return self._apply(function, args) or args, kwargs
        names = [*inspect.signature(module.forward).parameters, *kwargs]
        first = {name: kwargs[name] for name in names if isinstance(kwargs.get(name), Tensor)}
        return args, kwargs | (self._apply(function, first) or {})

    def _apply(self, function: Edit, value: Any) -> Any:
        index = int(self.suffix[1:-1]) if self.suffix.startswith("[") else 0
        if isinstance(self.module, nn.RNNBase) and index == 1:
            final = edit_final_state(value[1], function)
            return None if final is None else (value[0], final)
        if isinstance(value, Tensor) and self.suffix.startswith("["):
            raise _no_index(self.name)
        parts = [value] if isinstance(value, Tensor) else value
        parts = list(parts.values()) if isinstance(parts, Mapping) else parts
        parts = list(parts) if isinstance(parts, tuple | list) else []
        if index >= len(parts) or not isinstance(parts[index], Tensor):
            hint = f"; use {self.name.removesuffix('[1]') + ':pattern'!r}" if self.is_attention else ""
            raise ValueError(f"site {self.name!r} gives no tensor{hint}")
        edited = function(parts[index])
        if edited is None or isinstance(value, Tensor):
            return edited
        parts[index] = edited
        if isinstance(value, Mapping):
            return type(value)(**dict(zip(value, parts, strict=True)))
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)


def _no_index(name: str) -> ValueError:
    return ValueError(
        f"site {name!r} is one tensor, and an index picks only among a module's several outputs; "
        "choose parts of a tensor with heads= or positions=, or in a function for probes.edit"
    )


def list_sites(model: nn.Module, pattern: str = "*", inputs: Inputs | Feed | None = None) -> list[str]:
    """The names that match `pattern`: a model's hook points, or else its submodules, attention and states.

    Attention is found by running one sequence of `inputs`, or else a few made-up tokens.
    """
    names = list(getattr(model, "hook_dict", ()))
    if not names:
        modules = {"": model} | _submodules(model)
        attention = attention_in(model, inputs if isinstance(inputs, Feed | None) else Feed.of(inputs))
        for name, module in modules.items():
            taps = [tap + number for number in attention.get(name, ()) for tap in TAPS]
            names += [name + suffix for suffix in ("", *taps, *state_suffixes(module)) if name + suffix]
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def pattern_sites(model: nn.Module, feed: Feed | None = None) -> list[str]:
    """The attention pattern of every layer."""
    everything = list_sites(model, inputs=feed)
    names = fnmatch.filter(everything, "*attn.hook_pattern") or fnmatch.filter(everything, "*:pattern*")
    if not names:
        raise ValueError(
            "the model shows no attention patterns; name a site such as 'path.to.module:pattern'"
        )
    return names


def beside_pattern(pattern: str, what: str) -> str:
    """The name of the `scores`, `v` or `z` that belong to a pattern."""
    if ":pattern" in pattern:
        return pattern.replace(":pattern", f":{what}")
    if pattern.endswith("hook_pattern"):
        return pattern.removesuffix("pattern") + ("attn_scores" if what == "scores" else what)
    raise ValueError(f"{pattern!r} is not an attention pattern, which ends in 'hook_pattern' or ':pattern'")


def layer_labels(names: Iterable[str]) -> dict[str, str]:
    """Short labels such as `L3` for sites; their full names where the short ones would clash."""
    layers = {name: re.search(r"(?:(encoder|decoder)\.\w+)?\.(\d+)(?:\.|:|$)", name) for name in names}
    labels = {name: f"{layer[1] or ''} L{layer[2]}".strip() for name, layer in layers.items() if layer}
    return labels if len(set(labels.values())) == len(layers) else {name: f"{name} " for name in layers}


def _submodules(model: nn.Module) -> dict[str, nn.Module]:
    require_module(model)
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if name}


def find_sites(model: nn.Module, names: str | Iterable[str]) -> list[NamedSite]:
    """Resolve names and patterns such as `blocks.*.hook_resid_post`.

    In a module's path `*` stands for one level, so that `h.*` is the blocks and not all that is in them.
    """
    hook_points = getattr(model, "hook_dict", {})
    found: dict[str, NamedSite] = {}
    for name in [names] if isinstance(names, str) else names:
        if name in hook_points:
            found[name] = NamedSite(name, hook_points[name])
            continue
        path, suffix = _SUFFIX.fullmatch(name).groups("")  # type: ignore[union-attr]
        matches = {key: point for key, point in hook_points.items() if fnmatch.fnmatchcase(key, path)}
        matches = matches or {
            key: module
            for key, module in _submodules(model).items()
            if fnmatch.fnmatchcase(key, path) and key.count(".") == path.count(".")
        }
        matches = {"": model} if suffix and not path else matches
        if not matches:
            nearest = difflib.get_close_matches(path, [*hook_points, *_submodules(model)], n=1, cutoff=0.5)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "probes.list_sites(model) names them all"
            raise ValueError(f"the model has no site {name!r}; {hint}")
        sites = [
            NamedSite(key + suffix, module, suffix, from_pattern=key != path)
            for key, module in matches.items()
        ]
        faults = [_fault(site) for site in sites]
        if all(faults):
            raise faults[0]  # type: ignore[misc]
        for site, fault in zip(sites, faults, strict=True):
            if fault is None:
                found.setdefault(site.name, site)
    if not found:
        raise ValueError("no sites were given")
    return list(found.values())


def _fault(site: NamedSite) -> ValueError | None:
    """Why a site's suffix cannot be honoured, if it cannot."""
    if site.is_hook_point and site.suffix.startswith("["):
        return _no_index(site.name)
    if site.is_hook_point and site.suffix:
        return ValueError(f"site {site.name!r} is a hook point, which takes no {site.suffix!r}; leave it out")
    if site.option == ":state" and site.suffix not in (states := state_suffixes(site.module)):
        cause = f"its states are {', '.join(states)}" if states else "it is no nn.LSTM, nn.GRU or nn.RNN"
        if getattr(site.module, "bidirectional", False):
            cause = "a bidirectional module has no one state at each step; use its output"
        return ValueError(f"the model has no site {site.name!r}: {cause}")
    return None


def find_site(model: nn.Module, name: str) -> NamedSite:
    """Resolve a name that must stand for exactly one site."""
    site, *others = find_sites(model, name)
    if others:
        raise ValueError(f"{name!r} matches {len(others) + 1} sites, but one is needed here")
    return site


def never_fired(name: str) -> ValueError:
    return ValueError(f"site {name!r} never fired: the model's forward pass does not reach it")


def fires_too_late(model: Any, name: str) -> bool:
    """Whether a bridge calls this hook only after the attention that it wraps has finished."""
    path, _, leaf = name.rpartition(".")
    if leaf not in ("hook_attn_scores", "hook_pattern") or not _is_bridge(model):
        return False
    attention = model.get_submodule(path)
    takes_pattern = leaf == "hook_pattern" and getattr(
        attention.original_component, "accepts_pattern_fn", False
    )
    return type(attention).__name__ == "AttentionBridge" and not takes_pattern


def _is_bridge(model: nn.Module) -> bool:
    return any(kind.__name__ == "TransformerBridge" for kind in type(model).__mro__)


def editable_sites(model: nn.Module, names: str | Iterable[str]) -> list[NamedSite]:
    """The sites to edit, each once: a bridge has several names for one hook point."""
    found = list({(id(site.module), site.suffix): site for site in find_sites(model, names)}.values())
    for site in found:
        _refuse_unfaithful(model, site)
    return found


def _refuse_unfaithful(model: nn.Module, site: NamedSite) -> None:
    """Refuse a site where an edit would not do what the site's name promises."""
    path, name = site.name.rpartition(".")[0], site.name
    if name.endswith("hook_resid_mid") and _is_bridge(model):
        reason = "on a TransformerBridge it reaches the MLP but not the skip connection"
        instead = f"{path}.hook_attn_out"
    elif fires_too_late(model, name):
        reason = "this TransformerBridge drops it"
        instead = path + (":pattern" if "pattern" in name else ":scores")
    elif site.is_attention and site.suffix == "[1]":
        reason, instead = "the pattern is returned after it has been used", f"{name[:-3]}:pattern"
    else:
        return
    raise ValueError(f"an edit to {name!r} is unfaithful: {reason}; edit {instead!r} instead")


@contextmanager
def edit(model: nn.Module, site: str | Mapping[str, Edit], function: Edit | None = None) -> Iterator[None]:
    """Replace a site's activation by `function(activation)` inside a `with` block, on any model.

        with probes.edit(model, "blocks.0.hook_attn_out", torch.zeros_like):
            logits = model(tokens)

    `site` is a name, a pattern, or a mapping from those to functions. The function gets a copy, which
    it may change in place. The model's other hooks stay, and ours are removed whatever happens.
    """
    if isinstance(site, str):
        if function is None:
            raise ValueError(f"edit needs a function to apply at {site!r}")
        site = {site: function}
    silent = set(site)

    def checked(name: str, change: Edit) -> Edit:
        def apply(activation: Tensor) -> Tensor:
            silent.discard(name)
            # Sites can share storage with each other and with the weights.
            copy = activation.clone()
            edited = change(copy)
            if edited is not None and edited.shape != activation.shape:
                shapes = f"{list(activation.shape)} into {list(edited.shape)}"
                raise ValueError(f"the edit at {name!r} turned the shape {shapes}")
            return copy if edited is None else edited.to(activation)

        return apply

    with ExitStack() as stack, uncompiled(model):
        for name, change in site.items():
            for found in editable_sites(model, name):
                stack.enter_context(found.attached(checked(name, change)))
        _EDITED.append(model)
        stack.callback(_EDITED.remove, model)
        yield
    if silent:
        raise never_fired(min(silent))


def is_edited(model: nn.Module) -> bool:
    """Whether an `edit` block is open on the model, on a part of it, or on a module around it."""
    return any(not set(edited.modules()).isdisjoint(model.modules()) for edited in _EDITED)
