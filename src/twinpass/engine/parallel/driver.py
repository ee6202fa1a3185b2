"""The engine and the runner of rank 0, which have the workers mirror what they do."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...models import CausalLM
from ...models.checkpoint.slices import WeightSlice
from ...models.families import family_of
from ...models.load import ModelLoader
from ...ops.quantized import Weight
from ..config import EngineConfig
from ..core import Engine
from ..execution.input_buffer import Arrays
from ..execution.inputs import DecoderInputs
from ..execution.runner import Bucket, ForwardPass, ModelRunner
from ..execution.warm_up import warm_up
from ..lora.pool import LoRAPool
from ..scheduling.request import Adapter
from ..scheduling.scheduler import Step
from ..weights import weight_named
from .communicator import TIMEOUT, Communicator
from .sharding import is_quantized, load_rank, weight_slices
from .worker_pool import WorkerPool


def rank_devices(first_device: torch.device, size: int) -> list[torch.device]:
    """Return the device of each rank: the GPUs from `first_device` on, or the CPU for all."""
    if first_device.type == "cpu":
        return [first_device] * size
    if first_device.index + size > torch.cuda.device_count():
        raise ValueError(
            f"tensor_parallel_size={size} needs that many GPUs from {first_device} on, and torch sees "
            f"{torch.cuda.device_count()}; lower it"
        )
    return [torch.device("cuda", first_device.index + rank) for rank in range(size)]


def _check_importable(block: Callable[..., Any]) -> None:
    """Raise unless a worker, which does not run the user's script, can import a family's block by its name."""
    name = getattr(block, "__qualname__", "")
    if block.__module__ == "__main__" or "<" in name:
        raise ValueError(
            f"with tensor_parallel_size above 1 other processes import the family's block {name}; "
            "define it at the top level of a module other than the script"
        )


def _copy_for_rank(whole: Weight, weight_slice: WeightSlice | None) -> Weight:
    """Return a rank's share of a new weight. A tensor is copied, since pickling a view sends all of its base."""
    if isinstance(whole, Tensor):
        return whole.clone() if weight_slice is None else weight_slice.of(whole)
    return whole if weight_slice is None else weight_slice.of_quantized(whole)


class ParallelEngine(Engine):
    """An engine over several ranks. It has no CUDA graphs, so a step's tokens are on the host before the next one."""

    def __init__(self, loader: ModelLoader, config: EngineConfig, *, prefix_caching: bool) -> None:
        size = config.tensor_parallel_size
        devices = rank_devices(loader.device, size)
        whole_model = loader.skeleton().to(loader.dtype)
        self._slices_by_rank = [weight_slices(whole_model, rank, size, is_quantized(loader)) for rank in range(size)]
        _check_importable(family_of(loader.config).block)
        if not loader.dummy:
            loader.source.fetch_weights()
        communicator = Communicator(0, devices)
        self.workers = WorkerPool(communicator)
        try:
            model = self._load_on_all_ranks(loader, devices)
            with tempfile.TemporaryDirectory() as scratch:
                self.workers.run(partial(self._join, os.path.join(scratch, "ranks")))
            super().__init__(model, config, enforce_eager=True, prefix_caching=prefix_caching)
        except BaseException:
            self.workers.close()
            raise
        # The reference is weak, because the pool ends its workers when the engine is dropped.
        communicator.call_workers = partial(WorkerPool.notify, weakref.proxy(self.workers))
        if model.config.tie_word_embeddings:
            whole_model.lm_head.weight = whole_model.model.embed_tokens.weight
        self._whole_model = whole_model

    @property
    def whole_model(self) -> CausalLM:
        """The undivided model on the meta device."""
        return self._whole_model

    def close(self) -> None:
        with self._exclusive():
            self.workers.close()
            super().close()

    def _load_on_all_ranks(self, loader: ModelLoader, devices: list[torch.device]) -> CausalLM:
        """Have every rank read its slices at the same time, and return rank 0's part of the model."""
        num_threads = max(torch.get_num_threads() // len(devices), 1)
        family = family_of(loader.config)
        args = [
            (replace(loader, device=device), family, rank, devices, num_threads) for rank, device in enumerate(devices)
        ]
        self.workers.run(partial(self.workers.request_each, "load", args))
        model = load_rank(loader, self.workers.communicator)
        self.workers.run(partial(self.workers.replies, timeout=None))
        return model

    def _join(self, rendezvous_file: str) -> None:
        self.workers.request("join", rendezvous_file)
        self.workers.communicator.join(rendezvous_file)
        self.workers.replies()

    def _start_runner(self, config: EngineConfig, *, compile_kernels: bool) -> ModelRunner:
        workers = self.workers
        runner = DriverRunner(self._model, config, workers)
        with workers.communicator.disconnected():
            pages_on_driver = warm_up(runner, use_graphs=False, compile_kernels=compile_kernels)

        def allocate_on_all_ranks() -> None:
            workers.request("warm_up", config, compile_kernels)
            num_pages = tuple(min(sizes) for sizes in zip(pages_on_driver, *workers.replies(), strict=True))
            workers.request("allocate_pages", num_pages)
            runner.cache.allocate_pages(num_pages)
            workers.replies()

        workers.run(allocate_on_all_ranks)
        runner.is_warmed_up = True
        return runner

    def _write_weights(self, named_values: Iterable[tuple[str, Weight]]) -> None:
        def write_on_all_ranks() -> None:
            for name, value in named_values:
                parts = [_copy_for_rank(value, slices.get(name)) for slices in self._slices_by_rank]
                self.workers.request_each("write_weight", [(name, part.cpu()) for part in parts])
                weight_named(self._model, name).copy_(parts[0])
                self.workers.replies()

        self.workers.run(write_on_all_ranks)

    def _free_device(self) -> None:
        def free_workers() -> None:
            self.workers.request("free_device")
            self.workers.replies()

        self.workers.run(free_workers)
        super()._free_device()


class DriverRunner(ModelRunner):
    """Sends each forward pass to the workers. Sampling needs no other rank."""

    def __init__(self, model: CausalLM, config: EngineConfig, workers: WorkerPool) -> None:
        super().__init__(model, config)
        self.is_warmed_up = False  # until then it runs alone
        self._workers = workers
        self._sent_lora_pool: LoRAPool | None = None
        self._sent_adapters: dict[Adapter, int] = {}  # with their slots

    def forward(self, step: Step, use_graphs: bool = True) -> ForwardPass:
        if not self.is_warmed_up:
            return super().forward(step)
        return self._workers.run(partial(self._forward_on_all_ranks, step), timeout=TIMEOUT)

    def upload_step(
        self, step: Step, bucket: Bucket, lora_pool: LoRAPool | None, last_arrays: Arrays, is_pruned: bool = False
    ) -> DecoderInputs:
        inputs = super().upload_step(step, bucket, lora_pool, last_arrays, is_pruned)
        if self.is_warmed_up:
            if lora_pool is not None:
                self._mirror_adapters(lora_pool)
            self._workers.notify("run_decoder", inputs, step.page_copies)
        return inputs

    def _mirror_adapters(self, lora_pool: LoRAPool) -> None:
        """Give the workers a pool of the same shape, and the adapters that they lack."""
        if lora_pool is not self._sent_lora_pool:
            self._workers.notify("new_lora_pool", lora_pool.shape)
            self._sent_lora_pool = lora_pool
            self._sent_adapters = {}
        for adapter, slot in lora_pool.slots.items():
            if self._sent_adapters.get(adapter) != slot:
                self._workers.notify("write_adapter", slot, adapter)
        self._sent_adapters = dict(lora_pool.slots)

    def _forward_on_all_ranks(self, step: Step) -> ForwardPass:
        with self._workers.communicator.connected():
            forward = super().forward(step)
        if self.device.type == "cuda":
            # The wait for the collectives is here, where the death of a worker ends it.
            torch.cuda.current_stream(self.device).synchronize()
        return forward
