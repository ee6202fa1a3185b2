"""The engine of a model that is being trained, which lends the memory of its cache and keeps its graphs."""

import gc

import torch

from ..models import CausalLM
from .cache.lending import LendableGroup
from .cache.memory import GIB, GPU_MARGIN
from .config import EngineConfig
from .core import Engine
from .execution.runner import ModelRunner
from .execution.warm_up import start_runner
from .scheduling.request import Adapter
from .shared_model import SharedModel


class SharedEngine(Engine):
    """An engine on the weights of a program's own model. Asleep, it gives up its cache's memory and nothing else.

    With `watch_weights`, it reads all the weights when requests arrive, to see whether they have changed. Without
    it, they may change only while the engine sleeps.
    """

    def __init__(
        self,
        shared: SharedModel,
        config: EngineConfig,
        *,
        enforce_eager: bool,
        prefix_caching: bool,
        watch_weights: bool,
    ) -> None:
        self._watches_weights = watch_weights
        self._shared = shared
        super().__init__(shared.served, config, enforce_eager=enforce_eager, prefix_caching=prefix_caching)
        self._model_is_shared = True

    def share_model(self) -> CausalLM:
        return self._shared.trained

    def own_adapter(self) -> Adapter | None:
        with self._exclusive():
            if self._watches_weights:
                self._shared.follow(compare_values=True)
            return self._shared.adapter

    @torch.inference_mode(False)
    def wake_up(self) -> None:
        """Undo `sleep`. If that fails, the engine stays asleep."""
        with self._exclusive(), torch.cuda.device(self._gpu_index):
            if not self.asleep:
                return
            self._shared.follow(compare_values=False)
            try:
                self._reclaim()
            except BaseException:
                self._give_up_memory()
                raise
            self.asleep = False

    def close(self) -> None:
        with self._exclusive():
            super().close()
            del self._shared

    def _start_runner(self, config: EngineConfig, *, compile_kernels: bool) -> ModelRunner:
        return start_runner(
            self._model,
            config,
            use_graphs=self._use_graphs,
            compile_kernels=compile_kernels,
            own_adapter=self._shared.adapter,
        )

    def _update_checksum(self) -> bool:
        return self._watches_weights and super()._update_checksum()

    def _groups(self) -> list[LendableGroup]:
        return [group for group in self.runner.cache.groups if isinstance(group, LendableGroup)]

    def _give_up_memory(self) -> None:
        """Lend the memory of the cache. The weights and the graphs stay."""
        for group in self._groups():
            group.lend()

    def _reclaim(self) -> None:
        """Take the cache's memory again, or raise an error that says what to lower."""
        num_bytes = self.runner.cache.num_bytes
        if self.device.type == "cuda":
            _make_room(self.device, num_bytes + GPU_MARGIN)
        try:
            for group in self._groups():
                group.reclaim()
        except torch.OutOfMemoryError as error:
            self._give_up_memory()
            free, _ = torch.cuda.mem_get_info(self.device)
            raise ValueError(
                f"the KV cache needs its {num_bytes / GIB:.2f} GiB back, and {self.device} has {free / GIB:.2f} GiB "
                f"free, while this process keeps {torch.cuda.memory_reserved(self.device) / GIB:.2f} GiB for tensors; "
                "drop the gradients and activations before sampling, or lower gpu_memory_utilization"
            ) from error


def _make_room(device: torch.device, num_bytes: int) -> None:
    """Have torch give up unused memory until the GPU has this much free. Each means is slower than the one before."""
    if torch.cuda.mem_get_info(device)[0] < num_bytes:
        torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(device)[0] < num_bytes:
        gc.collect()
        torch.cuda.empty_cache()
