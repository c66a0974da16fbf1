"""Replay a function as a CUDA graph. The networks are so small that launching their kernels one by one dominates."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from nichelens.models.nn.device import get_device

GRAPH_DEVICE_TYPE = "cuda"
N_WARM_UP_CALLS = 2  # per signature; they load kernels and allocate workspaces, which a capture must not do

type Argument = torch.Tensor | float | bool | None


@dataclass(frozen=True, eq=False)
class _CapturedCall:
    graph: torch.cuda.CUDAGraph
    arguments: list[Any]
    outputs: Any


class GraphedFunction[Outputs]:
    """Calls `function`. On a CUDA device, it is captured once for each signature and then replayed.

    The signature consists of the shapes of the tensor arguments and the values of the bool and None arguments. Float
    arguments are passed as scalar tensors in a capture. `function` must not wait for the device or have side effects
    in Python, and any other tensor that it reads may only change in place. The next call overwrites its outputs.
    """

    def __init__(self, function: Callable[..., Outputs]) -> None:
        self._function, self._device = function, get_device()
        self._call_counts: Counter[Hashable] = Counter()
        self._captured_calls: dict[Hashable, _CapturedCall] = {}

    def __call__(self, *arguments: Argument) -> Outputs:
        if self._device.type != GRAPH_DEVICE_TYPE:
            return self._function(*arguments)
        signature = tuple(map(_get_signature, arguments))
        if signature not in self._captured_calls:
            self._call_counts[signature] += 1
            if self._call_counts[signature] <= N_WARM_UP_CALLS:
                return self._function(*arguments)
            self._captured_calls[signature] = self._capture_call(arguments)
        call, targets, sources = self._captured_calls[signature], [], []
        for target, source in zip(call.arguments, arguments, strict=True):
            if isinstance(source, float):
                target.fill_(source)
            elif isinstance(source, torch.Tensor):
                targets.append(target)
                sources.append(source)
        torch.foreach.copy_(targets, sources)
        call.graph.replay()
        return call.outputs

    def _capture_call(self, arguments: tuple[Argument, ...]) -> _CapturedCall:
        def allocate_argument(argument: Argument) -> Argument:
            if isinstance(argument, float):
                return torch.zeros((), device=self._device)
            return argument.clone() if isinstance(argument, torch.Tensor) else argument

        graph, static_arguments = torch.cuda.CUDAGraph(), list(map(allocate_argument, arguments))
        if not self._captured_calls:
            gc.collect()  # destroying an earlier fit's graph during a capture would invalidate the capture
        torch.cuda.synchronize()
        # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than the capture.
        with torch.cuda.stream(_get_capture_stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = self._function(*static_arguments)
            finally:
                graph.capture_end()
        return _CapturedCall(graph, static_arguments, outputs)


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _get_signature(argument: Argument) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return argument.shape
    return float if isinstance(argument, float) else argument
