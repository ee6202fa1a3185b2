"""The process of a rank other than 0."""

import os
import signal
import traceback
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...children import parent
from ...models.load import ModelLoader
from ...ops.runtime.packing import Ints
from ..config import EngineConfig
from ..execution.inputs import Inputs
from ..execution.runner import ModelRunner
from ..execution.warm_up import measure
from ..lora.pool import Bank
from ..scheduling.request import Adapter
from ..weights import move, vacate
from .division import divide
from .group import Group


class Follower:
    """Rank 0 calls these by name."""

    def load(self, loader: ModelLoader, group: tuple[int, list[torch.device]], threads: int) -> None:
        self.group, self.device = Group(*group), loader.device
        torch.set_num_threads(threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.model = loader.build(partial(divide, group=self.group))

    def join(self, file: str) -> None:
        self.group.join(file)

    def measure(self, limits: EngineConfig, compiled: bool) -> int:
        move(self.model, self.device)
        self.runner = ModelRunner(self.model, limits)
        with self.group.mode(together=False):
            return measure(self.runner, limits, False, compiled)

    def allocate(self, pages: int) -> None:
        self.runner.allocate(pages)

    def adapt(self, adapters: list[Adapter]) -> None:
        self.runner.drop_adapters()
        self.runner.bank = Bank(self.model, adapters)

    def decode(self, inputs: Inputs, copies: list[tuple[int, int]], adapters: dict[str, Ints]) -> None:
        self.runner.staging.upload(inputs.arrays | adapters | {"pages": inputs.pages})
        self.runner.cache.copy(copies)
        with self.group.mode(together=True):
            self.runner.decode(inputs, ())

    def head(self, rows: int) -> None:
        with self.group.mode(together=True):
            self.model.lm_head(self.model.lm_head.weight.new_empty(rows, self.model.config.hidden_size))

    def write(self, name: str, value: Tensor) -> None:
        self.model.get_parameter(name).copy_(value)

    def vacate(self) -> None:
        vars(self).pop("runner", None)
        vacate(self.model)


@torch.no_grad()
def main() -> None:
    """Sends (True, result) where an answer is wanted, and (False, error) as it ends."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # rank 0 may be draining
    channel, follower = parent(), Follower()
    try:
        while True:
            answers, name, args = channel.receive()
            result: Any = getattr(follower, name)(*args)
            if answers:
                channel.send((True, result))
    except EOFError:
        pass
    except Exception as error:
        channel.send((False, str(error) if isinstance(error, ValueError) else traceback.format_exc()))
    finally:
        os._exit(1)  # an orderly exit would wait for collectives


if __name__ == "__main__":
    main()
