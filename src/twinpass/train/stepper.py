"""One step of training on rows of packed tokens."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..models import CausalLM
from .optimiser import Optimiser
from .packing import Row
from .ranks import Ranks


class _Loss(nn.Module):
    """FSDP's root, which must return plain tensors, and would move tensor arguments to the GPU."""

    def __init__(self, model: CausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, row: Row) -> tuple[Tensor, Tensor]:
        """What is minimised, and the cross-entropy in it."""
        ids, labels, positions = (torch.from_numpy(own)[None] for own in row)
        output = self.model(ids, labels=labels, position_ids=positions)
        balancing = 0 if output.aux_loss is None else self.model.config.router_aux_loss_coef * output.aux_loss
        return output.loss, (output.loss - balancing).detach()


class Stepper:
    """Every process gets all of a step's rows, and takes its share of them in `accumulate` turns."""

    def __init__(
        self,
        model: CausalLM,
        weight_decay: float = 0.0,
        clip: float = 1.0,
        accumulate: int = 1,
        ranks: Ranks | None = None,
    ) -> None:
        self.model, self.ranks, self._turns, self._loss = model, ranks or Ranks(model.device), accumulate, _Loss(model)
        self.ranks.shard(self._loss, model)
        self.weights = dict(model.named_parameters(remove_duplicate=False))  # FSDP swaps them during a pass
        self.optimiser = Optimiser(model.train(), weight_decay, clip, self.ranks)

    def launch(self, rows: Sequence[Row], lr: float) -> Tensor:
        """The mean loss of the rows' targets, and the gradients' norm. The device may still be working on them."""
        self.optimiser.zero_grad()
        targets, losses = sum(row.targets for row in rows), []
        for row in self._own(rows):
            (objective, loss), share = self._loss(row), row.targets / targets
            (objective * (share * self.ranks.size)).backward()
            self.optimiser.accumulate()
            losses.append(loss * share)
        loss = self.ranks.sum(torch.stack(losses).sum())
        return torch.stack([loss, self.optimiser.step(lr, loss)])

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Row], batch_size: int) -> float:
        at_once, size, losses = max(batch_size // self._turns // self.ranks.size, 1), self.ranks.size, []
        parts = [Row.join(rows[start : start + at_once]) for start in range(0, len(rows), at_once)]
        self.model.eval()
        for number in range(self.ranks.rank, math.ceil(len(parts) / size) * size, size):  # as many passes on each
            row = parts[number % len(parts)]
            losses.append(self._loss(row)[1] * row.targets * (number < len(parts)))
        self.model.train()
        return float(self.ranks.sum(torch.stack(losses).sum())) / sum(row.targets for row in rows)

    @torch.no_grad()
    def first_bad_layer(self, rows: Sequence[Row]) -> str:
        """After a step that was not finite, which changed no weight."""
        names: list[str] = []

        def look(name: str, _: nn.Module, __: Any, output: Any) -> None:
            if not names and not (output[0] if isinstance(output, tuple) else output).isfinite().all():
                names.append(f"the output of {name}")

        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if name:
                    hooks.enter_context(module.register_forward_hook(partial(look, name)))
            for row in self._own(rows):
                self._loss(row)
        masters = reversed(self.optimiser.masters.items())
        gradients = [
            f"the gradient of {n}" for n, own in masters if own.grad is not None and not own.grad.isfinite().all()
        ]
        found = self.ranks.gather((names, gradients))
        return next((own[kind][0] for kind in (0, 1) for own in found if own[kind]), "the norm of the gradients")

    def _own(self, rows: Sequence[Row]) -> Iterator[Row]:
        parts = self._turns * self.ranks.size
        return (Row.join(rows[part::parts]) for part in range(self.ranks.rank, parts, self.ranks.size))
