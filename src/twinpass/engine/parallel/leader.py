"""The engine and the runner of rank 0."""

import os
import tempfile
import weakref
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...models import CausalLM
from ...models.load import ModelLoader
from ..config import EngineConfig
from ..core import Engine
from ..execution.inputs import Inputs
from ..execution.runner import Launched, ModelRunner
from ..execution.staging import Arrays
from ..execution.warm_up import measure
from ..lora.pool import Bank
from ..scheduling.scheduler import Step
from .division import cuts, divide
from .group import Group
from .team import Team


def places(first: torch.device, size: int) -> list[torch.device]:
    if first.type == "cpu":
        return [first] * size
    if first.index + size > torch.cuda.device_count():
        raise ValueError(
            f"tensor_parallel_size={size} needs that many GPUs from {first} on, and torch sees "
            f"{torch.cuda.device_count()}; lower it"
        )
    return [torch.device("cuda", first.index + rank) for rank in range(size)]


class ParallelEngine(Engine):
    """Runs without CUDA graphs, so each step's tokens are on the host before the next is planned."""

    def __init__(self, loader: ModelLoader, limits: EngineConfig, prefix_caching: bool) -> None:
        devices, whole = places(loader.device, limits.ranks), loader.skeleton().to(loader.dtype)
        self._cuts = [cuts(whole, rank, limits.ranks) for rank in range(limits.ranks)]
        if not loader.dummy:
            loader.source.fetch_weights()
        self.team = team = Team(group := Group(0, devices))
        try:
            threads = max(torch.get_num_threads() // limits.ranks, 1)
            loads = [(replace(loader, device=own), (rank, devices), threads) for rank, own in enumerate(devices)]
            team.run(partial(team.ask, "load", loads.__getitem__))
            model = loader.build(partial(divide, group=group))
            team.run(partial(team.answers, None))
            with tempfile.TemporaryDirectory() as scratch:
                team.run(partial(self._join, os.path.join(scratch, "ranks")))
            super().__init__(model, limits, True, prefix_caching)
        except BaseException:
            team.close()
            raise
        group.announce = partial(Team.tell, weakref.proxy(team))
        self._whole = whole
        if model.config.tie_word_embeddings:
            whole.lm_head.weight = whole.model.embed_tokens.weight

    @property
    def whole(self) -> CausalLM:
        return self._whole

    def close(self) -> None:
        with self._lock:
            self.team.close()
            super().close()

    def _join(self, file: str) -> None:
        self.team.ask("join", lambda _: (file,))
        self.team.group.join(file)
        self.team.answers()

    def _start(self, limits: EngineConfig, compiled: bool) -> ModelRunner:
        team, runner = self.team, Leader(self.model, limits, self.team)

        def agree() -> None:
            team.ask("measure", lambda _: (limits, compiled))
            pages = min([pages_here, *team.answers()])
            team.ask("allocate", lambda _: (pages,))
            runner.allocate(pages)
            team.answers()

        with team.group.mode(together=False):
            pages_here = measure(runner, limits, False, compiled)
        team.run(agree)
        runner.leads = True
        return runner

    def _write(self, values: dict[str, Tensor]) -> None:
        def write() -> None:
            for name, value in values.items():
                parts = [own[name].of(value) if name in own else value.clone() for own in self._cuts]
                self.team.ask("write", [(name, part.cpu()) for part in parts].__getitem__)
                self.model.get_parameter(name).copy_(parts[0])
                self.team.answers()

        self.team.run(write)

    def _vacate(self) -> None:
        def vacate() -> None:
            self.team.ask("vacate", lambda _: ())
            self.team.answers()

        self.team.run(vacate)
        super()._vacate()


class Leader(ModelRunner):
    def __init__(self, model: CausalLM, limits: EngineConfig, team: Team) -> None:
        super().__init__(model, limits)
        self.team, self.leads = team, False  # not while it rehearses
        self._sent: Bank | None = None

    def launch(self, step: Step, use_graphs: bool = True) -> Launched:
        return self.team.run(partial(self._lead, step)) if self.leads else super().launch(step)

    def _lead(self, step: Step) -> Launched:
        with self.team.group.mode(together=True):
            launched = super().launch(step)
        launched.wait()  # here, where the death of a rank ends the wait
        return launched

    def stage(self, step: Step, bucket: int | None, further: Arrays, bank: Bank | None = None) -> Inputs:
        inputs = super().stage(step, bucket, further, bank)
        if self.leads:
            if bank is not None and bank is not self._sent:
                self.team.tell("adapt", list(bank.slots))
                self._sent = bank
            self.team.tell("decode", inputs, step.copies, {"adapters": bank.rows(step.chunks, 0)} if bank else {})
        return inputs
