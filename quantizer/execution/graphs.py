"""Replays a micro-batch's whole encoding as one CUDA graph.

Launching forty kernels a matrix one by one takes Python longer than the GPU needs for them.
"""

import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizer.checkpoint import Arena

Work = Callable[[Mapping[Hashable, Tensor]], Mapping[Hashable, Tensor]]

_MOST_GRAPHS = 32
_WORTH_A_GRAPH = 3  # times seen
_capturing = threading.Lock()  # While any thread captures, no cached memory may be freed, and on ROCm no graph.


class _Graph:
    def __init__(self, work: Work, inputs: Mapping[Hashable, Tensor], owner: "GraphStream") -> None:
        self.inputs = {name: owner.buffer(name, tensor).copy_(tensor) for name, tensor in inputs.items()}
        self.graph, self.places, end = torch.cuda.CUDAGraph(), {}, 0
        # A plain run first, which compiles the kernels and gives the first results.
        for name, tensor in (results := work(self.inputs)).items():
            self.places[name], end = slice(end, end + tensor.nbytes), end + math.ceil(tensor.nbytes / 16) * 16
        self.output = owner.buffer("output", torch.empty(end, dtype=torch.uint8, device="meta"))
        self._gather(results)
        del results
        with _capturing, torch.cuda.stream(owner.capture_stream):
            torch.cuda.empty_cache()
            self.graph.capture_begin(owner.pool, capture_error_mode="thread_local")
            try:
                self._gather(work(self.inputs))
            except BaseException:
                # A pool whose only graph is dropped cannot be used again.
                owner.pool = torch.cuda.graph_pool_handle()
                self.graph.capture_end()
                del self.graph
                raise
            self.graph.capture_end()

    def _gather(self, results: Mapping[Hashable, Tensor]) -> None:
        for name, tensor in results.items():
            self.output[self.places[name]].view(tensor.dtype).view(tensor.shape).copy_(tensor)


class GraphStream:
    """A CUDA stream with its buffers and graphs. Several threads take turns on one, between their reads and writes."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        self.stream, self.capture_stream = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._lock = threading.Lock()
        self._buffers: dict[Hashable, Tensor] = {}
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._seen: Counter[Hashable] = Counter()

    def recurs(self, key: Hashable) -> bool:
        """Counts one more sighting."""
        self._seen[key] += 1
        return self._seen[key] >= _WORTH_A_GRAPH

    def drop_graphs(self) -> None:
        """Now, and not whenever the garbage collector finds them."""
        with _capturing:
            self._graphs.clear()

    def forget(self) -> None:
        """Frees what the graphs hold, when memory is short."""
        with self._lock:
            self.stream.synchronize()
            self.drop_graphs()
            self._buffers.clear()
            self.pool = torch.cuda.graph_pool_handle()

    def buffer(self, name: Hashable, like: Tensor) -> Tensor:
        """Shared by the stream's graphs, which never overlap."""
        if name not in self._buffers or len(self._buffers[name]) < like.nbytes:
            self._buffers[name] = torch.empty(1 << like.nbytes.bit_length(), dtype=torch.uint8, device=self.device)
        return self._buffers[name][: like.nbytes].view(like.dtype).view(like.shape)

    def run(self, key: Hashable, work: Work, inputs: Mapping[Hashable, Tensor], arena: Arena) -> dict[Any, np.ndarray]:
        """The bytes of each result, which replace all that `arena` held.

        `work` must do the same for the same key and shapes, and never wait.
        """
        key = key, *((name, tensor.dtype, tensor.shape) for name, tensor in inputs.items())
        with self._lock:
            if (graph := self._graphs.pop(key, None)) is None:
                graph = _Graph(work, inputs, self)
            else:
                # As few calls as can be: each releases the GIL.
                torch._foreach_copy_(list(graph.inputs.values()), list(inputs.values()), non_blocking=True)
                graph.graph.replay()
            self._graphs[key] = graph
            if len(self._graphs) > _MOST_GRAPHS:
                self.stream.synchronize()
                with _capturing:
                    self._graphs.popitem(last=False)
            arena.reset()
            host, data = arena.take(torch.uint8, tuple(graph.output.shape))
            host.copy_(graph.output)
        return {name: data[place] for name, place in graph.places.items()}
