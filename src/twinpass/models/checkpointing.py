"""Activation checkpointing, in which the backward pass computes each layer again from its input.

Besides that input, a layer keeps what its ops ask for through `ops.recompute`, which is attention's output. For long
rows the two together would fill much of the GPU, so then the inputs wait in pinned host memory.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..layers.block import Residual
from ..layers.residual import ResidualStream
from ..ops.recompute import KeptResults

# The layers' inputs go to the host if together they would take more than this share of the GPU's memory.
MAX_SHARE_OF_GPU = 1 / 16

Advance = Callable[[Residual], tuple[Tensor, Residual]]  # runs one layer, and returns its input and the new stream


class Checkpointer:
    """Runs the layers of one forward pass, in order, under activation checkpointing.

    `x` is the first layer's input. `offload` says whether the inputs go to the host, and None decides by their size.
    With `recompute_attention`, a layer keeps its input alone.
    """

    def __init__(self, x: Tensor, num_layers: int, offload: bool | None, recompute_attention: bool = False) -> None:
        self._recomputes_attention = recompute_attention
        self._offloads = _should_offload(x, num_layers, offload)
        self._newest: OffloadedTensor | None = None

    def run(self, advance: Advance, stream: Residual) -> tuple[Tensor, Residual]:
        """Return `advance(stream)`, and keep no activations for its backward pass but its input and attention's."""
        if torch.compiler.is_compiling():  # The compiler does the recomputation, and cannot trace `KeptResults`.
            return checkpoint(advance, stream, use_reentrant=False)
        kept = KeptResults(keeps_results=not self._recomputes_attention)
        stream_type = type(stream)

        def run_layer(*fields: Any) -> tuple[Tensor, Residual]:
            with kept.run():
                return advance(stream_type(*fields))

        if isinstance(stream, ResidualStream):
            stream = ResidualStream(stream.total())  # With the addition pending, there would be two tensors to keep.
        # `checkpoint` saves its tensor arguments through these hooks, and all else through its own.
        with saved_tensors_hooks(self._pack, self._unpack) if self._offloads else nullcontext():
            return _checkpoint(run_layer, *stream)

    def _pack(self, tensor: Tensor) -> "OffloadedTensor | Tensor":
        """Start to copy a layer's input to the host, and free the GPU's copy of the input before it."""
        if not tensor.is_cuda:  # such as the empty tensor that some versions of `checkpoint` save
            return tensor
        if self._newest is not None:
            self._newest.leave_gpu()
        self._newest = OffloadedTensor(tensor, needed_next=self._newest)
        return self._newest

    @staticmethod
    def _unpack(packed: "OffloadedTensor | Tensor") -> Tensor:
        return packed.take() if isinstance(packed, OffloadedTensor) else packed


def _checkpoint(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call torch's `checkpoint`, but raise an error of the first run only once that has returned.

    If an error passes through it, torch 2.11 leaves its hooks on until the traceback is freed, and a notebook keeps
    that. Every later backward pass would then run this function again.
    """
    errors: list[BaseException] = []
    is_first_run = True

    def run(*inputs: Any) -> Any:
        try:
            return function(*inputs)
        except BaseException as error:
            if not is_first_run:
                raise
            errors.append(error)
            return None

    result = checkpoint(run, *inputs, use_reentrant=False)
    is_first_run = False
    if errors:
        raise errors.pop()  # A name for it would make a cycle with its traceback, which holds the layer's tensors.
    return result


class OffloadedTensor:
    """A GPU tensor that waits in pinned host memory, and whose copies overlap with the work of the current stream.

    Taking it starts to fetch `needed_next`. The host never waits. GPU memory is allocated and freed on the current
    stream, which waits for any copy that uses the memory before it lets go of it.
    """

    _on_gpu: Tensor | None = None

    def __init__(self, tensor: Tensor, needed_next: "OffloadedTensor | None") -> None:
        self._device = tensor.device
        self._needed_next = None if needed_next is None else weakref.ref(needed_next)
        self._on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._copied = self._start_copy(self._on_host, tensor.detach())
        self._on_gpu = tensor.detach()

    def leave_gpu(self) -> None:
        """Drop the GPU's copy, once the transfer that reads or writes it has ended."""
        if self._on_gpu is not None:
            torch.cuda.current_stream(self._device).wait_event(self._copied)
            self._on_gpu = None

    def take(self) -> Tensor:
        """Return the tensor on the GPU, ready for the current stream. Only the host's copy stays here."""
        tensor = self._fetch()
        self.leave_gpu()
        needed_next = None if self._needed_next is None else self._needed_next()
        if needed_next is not None:
            needed_next._fetch()
        return tensor

    def _fetch(self) -> Tensor:
        """Return the GPU's copy. If there is none, start to make it."""
        if self._on_gpu is None:
            on_gpu = torch.empty(self._on_host.shape, dtype=self._on_host.dtype, device=self._device)
            self._copied = self._start_copy(on_gpu, self._on_host)
            self._on_gpu = on_gpu
        return self._on_gpu

    def _start_copy(self, target: Tensor, source: Tensor) -> torch.cuda.Event:
        """Copy on the side stream after all that the current stream holds, and return the event of the copy's end."""
        stream = _copy_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        return stream.record_event()

    def __del__(self) -> None:
        self.leave_gpu()  # A backward pass may end before it takes a tensor that it has started to fetch.


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _should_offload(x: Tensor, num_layers: int, offload: bool | None) -> bool:
    """Return whether inputs like x go to the host. They never do inside a CUDA graph, which cannot pin memory."""
    if not x.is_cuda or torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
        return False
    if offload is not None:
        return offload
    return num_layers * x.nbytes > MAX_SHARE_OF_GPU * torch.cuda.get_device_properties(x.device).total_memory
