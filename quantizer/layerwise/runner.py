"""Passes every sequence through a layer while it is loaded.

Models hand all sorts of state from layer to layer, so each batch goes through the model's own `forward`, in
a thread that pauses at every layer. The calling thread runs the layers; only one thread works at a time.
"""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantizer.checkpoint import Checkpoint
from quantizer.core import QuantizeError, progress_bar

from .skeleton import Skeleton

_BATCH_TOKENS, _MOST_BATCHES = 2048, 48
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class LayerCall(NamedTuple):
    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return type(self.layer).forward(self.layer, *self.args, **self.kwargs)


class _Abandoned(BaseException):
    """Unwinds a paused forward."""


class _PausedForward(threading.Thread):
    """One batch on its way through the model."""

    def __init__(self, forward: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._forward = forward
        self._stops: SimpleQueue[Any] = SimpleQueue()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self.start()
        self.at = self._next_stop()

    def run(self) -> None:
        try:
            with torch.no_grad():
                self._stops.put(self._forward())
        except BaseException as error:
            self._stops.put(error)

    def pause(self, call: LayerCall) -> Any:
        self._stops.put(call)
        if isinstance(answer := self._answers.get(), _Abandoned):
            raise answer
        return answer

    def _next_stop(self) -> Any:
        if isinstance(stop := self._stops.get(), BaseException):
            raise stop
        return stop

    def resume(self, answer: Any) -> None:
        self._answers.put(answer)
        self.at = self._next_stop()

    def abandon(self) -> None:
        self._answers.put(_Abandoned())


class LoadedLayer(NamedTuple):
    number: int
    module: nn.Module
    batches: list[_PausedForward]

    def halves(self) -> tuple["LoadedLayer", "LoadedLayer"]:
        """The two streams of a pass that was given its batches twice."""
        half = len(self.batches) // 2
        return self._replace(batches=self.batches[:half]), self._replace(batches=self.batches[half:])

    def calls(self) -> list[LayerCall]:
        """Running one does not move its batch on."""
        return [batch.at for batch in self.batches]

    def run(self) -> list[Any]:
        """Passes every batch through the layer, and returns the outputs."""
        outputs = []
        for batch in self.batches:
            with torch.no_grad():
                outputs.append(batch.at.run())
            batch.resume(outputs[-1])
        return outputs


def in_batches(sequences: Tensor) -> list[Tensor]:
    size = max(_BATCH_TOKENS // sequences.shape[1], -(-len(sequences) // _MOST_BATCHES), 1)
    return list(sequences.split(size)) if len(sequences) else []


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _pausing(layer: nn.Module) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        batch = threading.current_thread()
        assert isinstance(batch, _PausedForward)
        return batch.pause(LayerCall(layer, args, kwargs))

    return forward


def choose_dtype(checkpoint: Checkpoint, device: torch.device, name: str | None) -> torch.dtype:
    """Float32, unless a layer in it would crowd the card."""
    if name is not None:
        return _DTYPES[name]
    layer = sum(tensor.weights for tensor in checkpoint.tensors.values()) / (checkpoint.sizes.layers or 1)
    return torch.bfloat16 if device.type == "cuda" and layer * 4 > 5 << 30 else torch.float32


class Runner:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, progress: bool) -> None:
        self.skeleton, self.progress = Skeleton(checkpoint, device, dtype), progress
        self.vocabulary = int(self.skeleton.model.get_input_embeddings().num_embeddings)
        self._output_kind: Any = None
        self._hidden_states: list[Tensor] = []

    def hidden_states(self, tokens: Tensor, keep: slice, label: str) -> Tensor:
        """What reaches the head at the positions `keep`, on the CPU."""
        with closing(self.layers(in_batches(tokens), label, keep)) as layers:
            for layer in layers:
                layer.run()
        return torch.cat(self.take_hidden_states())

    def take_hidden_states(self) -> list[Tensor]:
        """By batch, those of the pass that has just ended."""
        taken, self._hidden_states = self._hidden_states, []
        return taken

    def layers(
        self, tokens: Sequence[Tensor], label: str | None, keep: slice = slice(0)
    ) -> Generator[LoadedLayer, None, None]:
        """For tokens `in_batches`. Each must be run before the next is drawn. No `label` means no progress bar."""
        skeleton = self.skeleton
        if (largest := max(int(batch.max()) for batch in tokens)) >= self.vocabulary:
            raise QuantizeError(f"the tokenizer gives id {largest}, beyond the model's {self.vocabulary}")
        batches: list[_PausedForward] = []
        with ExitStack() as stack:
            stack.enter_context(skeleton.loaded(skeleton.decoder, without=skeleton.layers))
            for layer in skeleton.layers:
                stack.enter_context(replaced_forward(layer, _pausing(layer)))
            for batch in tokens:
                batches.append(_PausedForward(self._forward(batch, keep)))
                stack.callback(batches[-1].abandon)
            bar = stack.enter_context(
                progress_bar(total=len(skeleton.layers), desc=label, unit="layer", shown=self.progress and bool(label))
            )
            while isinstance(batches[0].at, LayerCall):
                layer = batches[0].at.layer
                with skeleton.loaded(layer):
                    yield LoadedLayer(list(skeleton.layers).index(layer), layer, batches)
                bar.update()
            self._hidden_states = [batch.at for batch in batches]

    def _forward(self, tokens: Tensor, keep: slice) -> Callable[[], Tensor]:
        def forward() -> Tensor:
            output = self.skeleton.trunk(input_ids=tokens.to(self.skeleton.device), use_cache=False)
            self._output_kind = type(output)
            return output.last_hidden_state[:, keep].to("cpu", copy=True)

        return forward

    @contextmanager
    def head(self) -> Iterator[Callable[[Tensor], Tensor]]:
        """Turns hidden states [positions, width] into float32 logits, with the model's own scaling or capping."""
        model = self.skeleton.model

        def logits(hidden: Tensor) -> Tensor:
            output = self._output_kind(last_hidden_state=hidden[None].to(self.skeleton.device))
            with ExitStack() as stack:
                for module in {self.skeleton.trunk, self.skeleton.decoder}:  # A model calls one or the other.
                    stack.enter_context(replaced_forward(module, lambda *_, **__: output))
                ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.skeleton.device)
                return model(input_ids=ids, use_cache=False).logits[0].float()

        with self.skeleton.loaded(model.get_output_embeddings()):
            yield logits
