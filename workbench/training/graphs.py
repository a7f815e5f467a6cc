"""Replay a training step as a CUDA graph, which launches all its kernels at once."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

Step = Callable[[Mapping[str, Tensor]], Tensor]
EAGER_STEPS = 2

_capturing = threading.Lock()
_this_thread = threading.local()


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Work on this thread's CUDA stream: the default one cannot capture graphs or overlap threads."""
    if device.type != "cuda":
        yield
        return
    streams = _this_thread.__dict__.setdefault("streams", {})
    if device not in streams:
        streams[device] = torch.cuda.Stream(device)
    stream, outer = streams[device], torch.cuda.current_stream(device)
    stream.wait_stream(outer)
    with torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


class Graphed:
    """Calls `step` eagerly at first, then replays it for as long as the inputs keep their shapes."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._inputs: dict[str, Tensor] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output = torch.empty(0)
        self._calls = 0

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if not self._inputs or any(value.shape != self._inputs[name].shape for name, value in inputs.items()):
            self.release()
            self._inputs = {name: value.clone() for name, value in inputs.items()}
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            return self._step(inputs)
        for name, value in inputs.items():
            self._inputs[name].copy_(value)
        if self._graph is None:
            self._graph = self._capture()
        self._graph.replay()
        return self._output.clone()

    def release(self) -> None:
        """Free the graph and its memory."""
        if self._graph is not None:
            torch.cuda.current_stream().synchronize()
            with _capturing:
                self._graph, self._output = None, torch.empty(0)
                torch.cuda.empty_cache()
        self._inputs, self._calls = {}, 0

    def _capture(self) -> torch.cuda.CUDAGraph:
        with _capturing:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._output = self._step(self._inputs)
            finally:
                graph.capture_end()
        return graph
