"""`look` as a notebook widget. It uses only the widgets that come with Jupyter, and so works offline."""

import html
from itertools import count
from typing import Any

import ipywidgets as widgets
from torch import nn

from workbench.looking.look import Looker
from workbench.looking.result import Look
from workbench.subject import Subject
from workbench.task import Task

_WRAPPED = {"flex_flow": "row wrap"}


def explore(model: nn.Module, task: Task, text: str | None = None) -> "Explorer":
    """Type or sample an input, and click a head or a neuron to set it to zero. `.look` is what is shown."""
    return Explorer(Looker(Subject.of(model, task)), text)


class Explorer(widgets.VBox):  # type: ignore[misc]
    """`text` is the input box, and `buttons` has the toggle of each head and listed neuron, by name."""

    look: Look

    def __init__(self, looker: Looker, text: str | None) -> None:
        self._looker, self._draws = looker, count()
        text = looker.reader.example(next(self._draws)) if text is None else text
        self.look = looker.at(text, [])
        self.text = widgets.Text(text, placeholder="Type tokens, and press Enter", continuous_update=False)
        self.text.layout.flex = "1"
        self.text.observe(lambda _: self._update(is_new=True), "value")
        self.sample = widgets.Button(description="Sample an input")
        self.sample.on_click(lambda _: setattr(self.text, "value", looker.reader.example(next(self._draws))))
        self.buttons: dict[str, widgets.ToggleButton] = {}
        self._parts = {name: widgets.HTML() for name in ("answers", "lens", "about_heads", "about_neurons")}
        self._patterns = {name: widgets.HTML() for name in looker.heads}
        self._error, self._neurons = widgets.HTML(), widgets.Box(layout=_WRAPPED)
        heads = [widgets.VBox([self._button(name), view]) for name, view in self._patterns.items()]
        hint = widgets.HTML("Click a head or a neuron to set it to zero, and again to restore it.")
        answers, lens, about_heads, about_neurons = self._parts.values()
        top = [widgets.HBox([self.text, self.sample]), self._error, answers, lens, hint]
        super().__init__(
            [*top, about_neurons, self._neurons, about_heads, widgets.Box(heads, layout=_WRAPPED)]
        )
        self._show(is_new=True)

    def _button(self, name: str) -> widgets.ToggleButton:
        if name not in self.buttons:
            self.buttons[name] = widgets.ToggleButton(description=name, layout={"width": "max-content"})
            self.buttons[name].observe(self._toggled, "value")
        return self.buttons[name]

    def _toggled(self, change: dict[str, Any]) -> None:
        change["owner"].button_style = "danger" if change["new"] else ""
        self._update(is_new=False)

    def _update(self, is_new: bool) -> None:
        try:
            self.look = self._looker.at(
                self.text.value, [name for name, x in self.buttons.items() if x.value]
            )
        # An error in a callback would go to a log that nobody sees.
        except Exception as error:
            message = f"{html.escape(str(error))}. Below is the last input that could be read."
            self._error.value = f'<span role="alert" style="color:#D55E00">{message}</span>'
        else:
            self._error.value = ""
            self._show(is_new)

    def _show(self, is_new: bool) -> None:
        look = self.look
        for name, view in self._parts.items():
            view.value = look.part(name)
        for name, view in self._patterns.items():
            view.value = look.part("head", name)
        # A click leaves the list as it is, so that no button moves from under the pointer.
        if is_new:
            for row in look.neurons.itertuples():
                self._button(row.neuron).description = f"{row.neuron}: {row.activation:.3g} at {row.position}"
            off = [name for name in look.ablated if name not in self._patterns]
            for name in off:
                self.buttons[name].description = name
            self._neurons.children = [self.buttons[name] for name in (*off, *look.neurons["neuron"])]
