"""Replay a training step as a CUDA graph, which launches all its kernels at once."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Step = Callable[[Mapping[str, Tensor]], Tensor]
EAGER_STEPS = 2
STREAMS = 32
"""Torch hands out this many streams of each priority on a GPU, and then the same ones again."""
NO_GRAPH = "training goes on without a CUDA graph"

between_captures = threading.RLock()
"""Held during a capture, and by any work in another thread that could break one."""
_this_thread = threading.local()
_streams: "WeakKeyDictionary[Graphed, torch.cuda.Stream]" = WeakKeyDictionary()
# Torch's allocators may go on pointing at a graph whose capture failed, so it is never freed.
_abandoned: list[torch.cuda.CUDAGraph] = []


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Work on this thread's CUDA stream: on the default one, threads would wait for each other."""
    if device.type != "cuda":
        yield
        return
    streams = _this_thread.__dict__.setdefault("streams", {})
    if device not in streams:
        streams[device] = torch.cuda.Stream(device)
    with _on_stream(streams[device], device):
        yield


@contextmanager
def _on_stream(stream: torch.cuda.Stream, device: torch.device) -> Iterator[None]:
    """Work on `stream`, after what is queued on the current one and before what follows there."""
    outer = torch.cuda.current_stream(device)
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


class Graphed:
    """Takes steps eagerly at first, then replays them for as long as the inputs keep their shapes.

    `state` is what a step changes in place. The step is not kept, so that its owner and this form no cycle.
    """

    def __init__(self, device: torch.device, state: Sequence[Tensor]) -> None:
        self._device, self._state = device, state
        self._inputs: dict[str, Tensor] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output = torch.empty(0)
        self._calls, self._failed = 0, False

    def run(self, step: Step, inputs: Sequence[Mapping[str, Tensor]]) -> list[Tensor]:
        """The output of a step on each of these inputs, which have the same shapes."""
        if any(inputs[0][name].shape != value.shape for name, value in self._inputs.items()):
            self.release()
        if self._failed or (stream := self._stream()) is None:
            return list(map(step, inputs))
        with _on_stream(stream, self._device):
            self._inputs = self._inputs or {name: value.clone() for name, value in inputs[0].items()}
            return [self._take(step, given) for given in inputs]

    def release(self) -> None:
        """Free the graph, its memory and its stream."""
        with between_captures:
            if (stream := _streams.pop(self, None)) is not None:
                stream.synchronize()
                self._graph, self._output, self._inputs, self._calls = None, torch.empty(0), {}, 0
                # After a failed capture, the allocator may take it to be still under way.
                if not _abandoned:
                    torch.cuda.empty_cache()

    def _stream(self) -> torch.cuda.Stream | None:
        """One that no other graph has: freeing a graph frees its stream's cuBLAS workspace."""
        if self not in _streams:
            with between_captures:
                # At this priority they are apart from the streams that threads work on.
                offered = (torch.cuda.Stream(self._device, priority=-1) for _ in range(STREAMS))
                if (free := next((s for s in offered if s not in _streams.values()), None)) is None:
                    self._give_up(f"all {STREAMS} streams of the GPU are taken")
                else:
                    _streams[self] = free
        return _streams.get(self)

    def _take(self, step: Step, inputs: Mapping[str, Tensor]) -> Tensor:
        self._calls += 1
        for name, value in inputs.items():
            self._inputs[name].copy_(value)
        if self._calls == EAGER_STEPS + 1:
            self._capture(step)
        if self._graph is None:
            return step(inputs)
        self._graph.replay()
        return self._output.clone()

    def _capture(self, step: Step) -> None:
        before = [tensor.clone() for tensor in self._state]
        try:
            self._graph, self._output = _captured(lambda: step(self._inputs))
        except Exception as error:
            # Older torch leaves its generator in capture mode after a failure, until a capture succeeds.
            with suppress(RuntimeError):
                _captured(self._inputs[next(iter(self._inputs))].clone)
            for tensor, saved in zip(self._state, before, strict=True):
                tensor.copy_(saved)
            cause = str(error).strip().partition("\n")[0]
            self._give_up(f"capture failed ({type(error).__name__}: {cause:.200})")

    def _give_up(self, cause: str) -> None:
        self._failed = True
        warnings.warn(f"{NO_GRAPH}, since {cause}; set cuda_graph to false to skip the attempt", stacklevel=2)


def _captured(work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    with between_captures:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # The collector might free another graph, which no thread may do while it captures.
        gc.disable()
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            output = work()
            graph.capture_end()
        except BaseException:
            _abandoned.append(graph)
            # Ending a broken capture raises too, and would hide the cause.
            with suppress(Exception):
                graph.capture_end()
            raise
        finally:
            if collecting:
                gc.enable()
    return graph, output
