"""An automaton's state graph."""

from collections import defaultdict
from typing import Protocol

import networkx as nx
import numpy as np
from scipy.spatial.distance import cdist, pdist

from probes import theme
from workbench.automata.drawings.scene import LETTER_WIDTH, Points, Scene, shortened
from workbench.errors import InputError

MAX_DRAWN_STATES, MAX_DRAWN_ARROWS = 128, 600
_ROUND = np.stack([np.cos(np.linspace(0, 2 * np.pi, 33)), np.sin(np.linspace(0, 2 * np.pi, 33))], 1)
# Where the start arrow may come from, the left first.
_HEADINGS = -_ROUND[:-1:2]
_LARGEST = 1500


class StateGraph(Protocol):
    """What is drawn of an `Automaton`."""

    name: str
    table: tuple[tuple[int, ...], ...]
    start: int
    states: tuple[str, ...]
    symbols: tuple[str, ...]
    accepting: tuple[int, ...] | None
    sink: int | None
    layout: tuple[tuple[float, float], ...] | None


def drawable(automaton: StateGraph) -> bool:
    return len(automaton.states) <= MAX_DRAWN_STATES and len(_arrows(automaton)) <= MAX_DRAWN_ARROWS


def state_scene(automaton: StateGraph) -> Scene:
    """Accepting states have two rings. An added sink is left out, with the moves into it."""
    if not drawable(automaton):
        raise InputError(f"a drawing holds at most {MAX_DRAWN_STATES} states and {MAX_DRAWN_ARROWS} arrows")
    arrows = _arrows(automaton)
    shown = [q for q in range(len(automaton.states)) if q != automaton.sink or q == automaton.start]
    names = {q: shortened(automaton.states[q], 10) for q in shown}
    radius = max(16, 6 + max(map(len, names.values())) * LETTER_WIDTH / 2)
    texts = {edge: shortened(", ".join(automaton.symbols[s] for s in arrows[edge]), 18) for edge in arrows}
    gap = 2 * radius + 44 + 1.5 * LETTER_WIDTH * max(map(len, texts.values()), default=0)
    places = dict(zip(shown, _places(automaton, shown, list(arrows), gap), strict=True))
    centre = np.mean(list(places.values()), axis=0)
    hidden = "; missing arrows lead to a sink" * (len(shown) < len(automaton.states))
    scene = Scene(f"The state graph of {shortened(automaton.name, 40)}{hidden}")
    for (source, target), tokens in arrows.items():
        colour = theme.PALETTE[tokens[0]] if len(tokens) == 1 and len(automaton.symbols) <= 7 else theme.GREY
        if source == target:
            points, side = _loop(places[source], places[source] - centre, radius)
        else:
            others = np.array([places[q] for q in shown if q not in (source, target)]).reshape(-1, 2)
            points, side = _curve(places[source], places[target], others, radius, (target, source) in arrows)
        text = texts[source, target]
        scene.arrow(points, colour)
        x, y = points[len(points) // 2] + side * (4 + abs(side) @ [len(text) * LETTER_WIDTH / 2, 7])
        scene.label(x, y, text, colour)
    for state, place in places.items():
        scene.line(place + radius * _ROUND, fill="#F3F6F9")
        if state in (automaton.accepting or ()):
            scene.line(place + (radius - 3.5) * _ROUND)
        scene.label(place[0], place[1], names[state])
    start, drawn = places[automaton.start], np.vstack([points for points, _, _ in scene.lines])
    room = cdist(start + (radius + 20) * _HEADINGS, drawn).min(1)
    scene.arrow(start + np.outer([radius + 26, radius], _HEADINGS[room.clip(max=18).argmax()]))
    return scene


def _arrows(automaton: StateGraph) -> dict[tuple[int, int], list[int]]:
    arrows = defaultdict(list)
    for source, row in enumerate(automaton.table):
        for token, target in enumerate(row):
            if target != automaton.sink:
                arrows[source, target].append(token)
    return dict(arrows)


def _places(automaton: StateGraph, shown: list[int], edges: list[tuple[int, int]], gap: float) -> Points:
    """Pixel positions with neighbours `gap` apart: the file's own layout, if it has a usable one."""
    if len(shown) <= 2:
        return np.array([[0.0, 0.0], [1.3 * gap, 0.0]])[: len(shown)]
    points = np.array(automaton.layout or np.zeros((len(automaton.states), 2)))[shown] * [1, -1]
    if not pdist(points).min() > pdist(points).max() / (2 * len(shown)):
        graph = nx.empty_graph(shown)
        graph.add_edges_from(edge for edge in edges if edge[0] != edge[1])
        # Parts that nothing joins would otherwise be pushed infinitely far apart.
        graph.add_edges_from(nx.utils.pairwise(min(part) for part in list(nx.connected_components(graph))))
        found = nx.kamada_kawai_layout(graph)
        points = np.array([found[state] for state in shown])
        points = points @ np.linalg.svd(points - points.mean(0))[2].T
        points = points * (-1 if points[0, 0] > 0 else 1)
    distances = pdist(points)
    return np.asarray(points * min(gap / max(distances.min(), 1e-9), _LARGEST / distances.max()))


def _loop(place: np.ndarray, outward: np.ndarray, radius: float) -> tuple[Points, np.ndarray]:
    """A self-loop and the side on which it lies."""
    heading = np.arctan2(outward[1], outward[0]) if abs(outward[1]) > 1 else -np.pi / 2
    sweep = np.linspace(-1, 1, 21)
    angles, reach = heading + 0.45 * np.sin(sweep * np.pi / 2), radius + 26 * np.sqrt(1 - sweep**2)
    points = place + reach[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    return points, np.array([np.cos(heading), np.sin(heading)])


def _curve(
    start: np.ndarray, end: np.ndarray, others: Points, radius: float, paired: bool
) -> tuple[Points, np.ndarray]:
    """An arrow from rim to rim, bent as little as clears the other states, and the side that it bends to."""
    length = max(float(np.linalg.norm(end - start)), 1e-6)
    side, t = np.array([end[1] - start[1], start[0] - end[0]]) / length, np.linspace(0, 1, 201)[:, None]
    curves = [start + t * (end - start) + 4 * t * (1 - t) * bend * side for bend in (0, 12, 30, 50)[paired:]]
    clear = (c for c in curves if (np.linalg.norm(c[:, None] - others, axis=-1) > radius + 4).all())
    curve = next(clear, curves[0])
    outside = np.minimum(np.linalg.norm(curve - start, axis=1), np.linalg.norm(curve - end, axis=1)) >= radius
    curve = curve[outside] if outside.sum() > 12 else curve + t * 1e-3
    return curve[np.linspace(0, len(curve) - 1, 13).round().astype(int)], side
