"""The process of a rank other than 0."""

import os
import signal
import traceback

import torch

from ...children import parent
from ...models.families import FAMILIES, Family
from ...models.load import ModelLoader
from ...ops.quantized import Weight
from ..cache.pool_sizes import PoolSizes
from ..config import EngineConfig
from ..execution.inputs import DecoderInputs
from ..execution.runner import ModelRunner
from ..execution.warm_up import warm_up
from ..lora.pool import LoRAPool, PoolShape
from ..scheduling.pages import PageCopy
from ..scheduling.request import Adapter
from ..weights import move_weights, move_weights_to_host, weight_named
from .communicator import Communicator
from .sharding import load_rank
from .worker_pool import WorkerCall, WorkerReply


class Worker:
    """One rank's part of the model. The driver calls these methods by name."""

    def load(
        self, loader: ModelLoader, family: Family, rank: int, devices: list[torch.device], num_threads: int
    ) -> None:
        """Read this rank's slices of the weights. The family comes along, since a program may have registered it."""
        FAMILIES[loader.config.model_type] = family
        self.communicator = Communicator(rank, devices)
        self.device = loader.device
        torch.set_num_threads(num_threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.model = load_rank(loader, self.communicator)

    def join(self, rendezvous_file: str) -> None:
        """Meet the other ranks."""
        self.communicator.join(rendezvous_file)

    def warm_up(self, config: EngineConfig, compile_kernels: bool) -> PoolSizes:
        """Make a runner, and return how many pages of each group this rank has room for."""
        move_weights(self.model, self.device)
        self.runner = ModelRunner(self.model, config)
        with self.communicator.disconnected():
            return warm_up(self.runner, use_graphs=False, compile_kernels=compile_kernels)

    def allocate_pages(self, num_pages: PoolSizes) -> None:
        """Give the cache the size on which the ranks have agreed."""
        self.runner.cache.allocate_pages(num_pages)

    def new_lora_pool(self, shape: PoolShape) -> None:
        """Replace the adapters on the device by empty slots."""
        self.runner.drop_adapters()
        self.runner.lora_pool = LoRAPool(self.model, shape, self.runner.config.max_loras)

    def write_adapter(self, slot: int, adapter: Adapter) -> None:
        """Put this rank's slices of an adapter in the slot that the driver chose."""
        assert self.runner.lora_pool is not None
        self.runner.lora_pool.write(slot, adapter)

    def run_decoder(self, inputs: DecoderInputs, page_copies: list[PageCopy]) -> None:
        """Take part in a step's forward pass."""
        self.runner.upload(inputs, sampler_arrays={}, last_arrays={})
        self.runner.cache.copy(page_copies, slot_copies=())
        with self.communicator.connected():
            self.runner.run_decoder(inputs, hidden_layers=())

    def run_head(self, rows: int) -> None:
        """Take part in the logits of this many rows, which the driver sends."""
        head = self.model.lm_head
        with self.communicator.connected():
            head(head.weight.new_empty(rows, self.model.config.hidden_size))

    def write_weight(self, name: str, value: Weight) -> None:
        """Overwrite this rank's slice of a weight."""
        weight_named(self.model, name).copy_(value)

    def free_device(self) -> None:
        """Give back all the memory of the device."""
        vars(self).pop("runner", None)
        move_weights_to_host(self.model)


@torch.no_grad()
def main() -> None:
    """Serve the driver's calls until it ends, or until one of them fails."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # rank 0 may be draining
    channel = parent()
    worker = Worker()
    try:
        while True:
            call: WorkerCall = channel.receive()
            result = getattr(worker, call.method)(*call.args)
            if call.wants_reply:
                channel.send(WorkerReply(result=result))
    except EOFError:
        pass
    except Exception as error:
        channel.send(WorkerReply(error=str(error) if isinstance(error, ValueError) else traceback.format_exc()))
    finally:
        os._exit(1)  # an orderly exit would wait for collectives


if __name__ == "__main__":
    main()
