"""The graph's bookkeeping, against a stand-in for torch.cuda. Real graphs are in tests/gpu."""

import gc
import itertools
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from workbench.training import graphs
from workbench.training.graphs import NO_GRAPH, STREAMS, Graphed

INPUTS = [{"x": torch.tensor(float(x))} for x in range(1, 6)]


class Stream:
    def wait_stream(self, other): ...
    def synchronize(self): ...


@pytest.fixture
def cuda(monkeypatch):
    """Like torch's, its streams repeat, and a capture that was broken raises again as it ends."""
    seen = SimpleNamespace(capturing=False, broken=False, graphs=weakref.WeakSet(), replays=0)
    streams = itertools.cycle([Stream() for _ in range(STREAMS)])

    class Graph:
        def capture_begin(self, **_):
            seen.capturing = True
            seen.graphs.add(self)

        def capture_end(self):
            seen.capturing = False
            if seen.broken:
                raise RuntimeError("operation failed due to a previous error during capture")

        def replay(self):
            seen.replays += 1

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: next(streams))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(graphs, "_streams", weakref.WeakKeyDictionary())
    return seen


def started():
    graphed = Graphed(torch.device("cuda"), [])
    graphed.run(lambda inputs: inputs["x"], INPUTS)
    return graphed


@pytest.mark.parametrize(("raises", "cause"), [(True, "not permitted"), (False, "previous error")])
def test_a_failed_capture_is_named_once_and_every_step_is_taken_once(cuda, raises, cause):
    total = torch.zeros(())

    def step(inputs):
        total.add_(inputs["x"])
        cuda.broken = cuda.capturing
        if cuda.capturing and raises:
            raise RuntimeError("operation not permitted when stream is capturing\nand more")
        return total.clone()

    graphed = Graphed(torch.device("cuda"), [total])
    with pytest.warns(UserWarning, match=f"{NO_GRAPH}.*{cause}") as said:
        sums = graphed.run(step, INPUTS) + graphed.run(step, INPUTS)
    assert torch.stack(sums).tolist() == [1, 3, 6, 10, 15, 16, 18, 21, 25, 30]
    assert len(said) == 1 and not cuda.replays and not cuda.capturing and gc.isenabled()


def test_an_interrupt_ends_the_capture_and_gets_through(cuda):
    def step(inputs):
        if cuda.capturing:
            raise KeyboardInterrupt
        return inputs["x"]

    with pytest.raises(KeyboardInterrupt):
        Graphed(torch.device("cuda"), []).run(step, INPUTS)
    assert not cuda.capturing and gc.isenabled()


def test_the_collector_and_other_threads_scoring_wait_for_a_capture(cuda):
    states = []

    def is_free():
        if free := graphs.between_captures.acquire(blocking=False):
            graphs.between_captures.release()
        states.append((gc.isenabled(), free))

    def step(inputs):
        (thread := threading.Thread(target=is_free)).start()
        thread.join()
        return inputs["x"]

    Graphed(torch.device("cuda"), []).run(step, INPUTS)
    assert states == [(True, True), (True, True), (False, False)] and cuda.replays == 3


def test_live_graphs_never_share_a_stream(cuda):
    live = [started() for _ in range(STREAMS)]
    with pytest.warns(UserWarning, match="streams of the GPU are taken"):
        started()
    live.pop(7).release()
    live.append(started())
    assert len({graphed._stream() for graphed in live}) == len(cuda.graphs) == STREAMS


def test_release_frees_the_graph_and_other_shapes_get_a_new_one(cuda):
    graphed = started()
    first = weakref.ref(*cuda.graphs)
    graphed.run(lambda inputs: inputs["x"], [{"x": torch.ones(2)}] * 3)
    assert first() is None and len(cuda.graphs) == 1
    graphed.release()
    assert not cuda.graphs
