"""Training steps and evaluation on batches of packed rows, and what a trainer of any other rows shares with them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor, nn

from ..models import CausalLM
from ..models.load import stored_buffers
from .data.loader import Row
from .data.packing import PackedRow
from .graphs import StepGraphs, cross_entropy_of, find_graph_obstacle
from .non_finite import first_non_finite_gradient, first_non_finite_output
from .optimiser import Optimiser
from .ranks import Ranks, is_sharded


class _ModelWithLoss(nn.Module):
    """The model as FSDP's root module.

    FSDP needs its root to return plain tensors. It would also move tensor arguments to the GPU, while the model reads
    the positions on the host, so the argument is a row of NumPy arrays.
    """

    def __init__(self, model: CausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, row: PackedRow) -> tuple[Tensor, Tensor]:
        """Return the loss to minimise, and the detached cross-entropy in it, without an MoE's load-balancing loss."""
        output = self.model(
            torch.from_numpy(row.token_ids)[None],
            labels=torch.from_numpy(row.labels)[None],
            position_ids=torch.from_numpy(row.positions)[None],
        )
        return output.loss, cross_entropy_of(output, self.model)


class ShardedTrainer(ABC, Generic[Row]):
    """A model, sharded over the ranks, with its optimiser. A subclass has the loss.

    Every process is given all the rows of a batch, and runs its share of them as `accumulate` micro-batches. `root` is
    the module that holds the model, and that the subclass calls.
    """

    def __init__(
        self,
        model: CausalLM,
        root: nn.Module,
        *,
        weight_decay: float,
        clip: float,
        accumulate: int,
        ranks: Ranks | None,
    ) -> None:
        self.model = model
        self.ranks = ranks or Ranks(model.device)
        self._micro_batches_per_rank = accumulate
        self.ranks.shard(root, model)
        # These are the sharded weights. During a pass FSDP swaps the model's for whole ones.
        self.weights = dict(model.named_parameters(remove_duplicate=False))
        self.optimiser = Optimiser(model, weight_decay=weight_decay, clip=clip, ranks=self.ranks)

    @abstractmethod
    def train_step(self, batch: Sequence[Row], lr: float) -> Tensor:
        """Launch one step, and return a vector that begins with the loss and the gradient norm."""

    @abstractmethod
    def _repeat_forward(self, rows: Sequence[Row]) -> None:
        """Run the model on a micro-batch as the last step did."""

    def locate_non_finite(self, batch: Sequence[Row]) -> str:
        """Describe the first value that was not finite in the last step, which ran on `batch`.

        Such a step changes no weight, so its forward pass can be repeated. If every output is finite, the fault lies in
        the gradients, which the optimiser still holds.
        """

        def repeat_passes() -> None:
            for rows, _ in self._deal_out(batch):
                self._repeat_forward(rows)

        local_culprits = {
            "output": first_non_finite_output(self.model, repeat_passes),
            "gradient": first_non_finite_gradient(self.optimiser),
        }
        for kind, local_name in local_culprits.items():
            for name in self.ranks.all_gather(local_name):
                if name is not None:
                    return f"the {kind} of {name}"
        return "the norm of the gradients"

    def gather_state_dict(self) -> dict[str, Tensor]:
        """Return the whole weights and buffers on the CPU, where tied ones stay one. Only the main rank keeps them."""
        gathered: dict[int, Any] = {}  # by the id of the weight
        for weight in self.weights.values():
            if id(weight) not in gathered:
                whole = weight.full_tensor() if is_sharded(weight) else weight  # type: ignore[attr-defined]
                gathered[id(weight)] = whole.detach().cpu() if self.ranks.is_main else None
        buffers = {name: buffer.cpu() for name, buffer in stored_buffers(self.model).items()}
        return {name: gathered[id(weight)] for name, weight in self.weights.items()} | buffers

    def _deal_out(self, batch: Sequence[Row]) -> Iterator[tuple[Sequence[Row], bool]]:
        """Yield the rows of each of this rank's micro-batches, and whether they count in the loss.

        The rows are dealt out in turn among the micro-batches of all ranks. The last batch of an epoch may have too few
        for all. FSDP needs every rank to make as many passes, so one that has run out repeats a row, uncounted.
        """
        num_ranks = self.ranks.size
        num_passes = min(self._micro_batches_per_rank, math.ceil(len(batch) / num_ranks))
        num_micro_batches = num_passes * num_ranks
        for index in range(self.ranks.rank, num_micro_batches, num_ranks):
            if index < len(batch):
                yield batch[index::num_micro_batches], True
            else:
                yield batch[:1], False

    def _deal_out_held_out(self, rows: Sequence[Row], batch_size: int) -> Iterator[tuple[Sequence[Row], bool]]:
        """Do what `_deal_out` does for any number of rows, in micro-batches as large as a step of `batch_size` has."""
        num_ranks = self.ranks.size
        rows_per_micro_batch = max(batch_size // self._micro_batches_per_rank // num_ranks, 1)
        micro_batches = [
            rows[start : start + rows_per_micro_batch] for start in range(0, len(rows), rows_per_micro_batch)
        ]
        num_passes = math.ceil(len(micro_batches) / num_ranks) * num_ranks
        for index in range(self.ranks.rank, num_passes, num_ranks):
            yield micro_batches[index % len(micro_batches)], index < len(micro_batches)


class Trainer(ShardedTrainer[PackedRow]):
    """Trains a model to predict the labels of packed rows. The rows of a micro-batch are concatenated into one.

    `batch_shape` promises the most rows that a batch has, and the most tokens in each. With it, the steps are CUDA
    graphs unless `graph_obstacle` says why not.
    """

    def __init__(
        self,
        model: CausalLM,
        weight_decay: float = 0.0,
        clip: float = 1.0,
        accumulate: int = 1,
        ranks: Ranks | None = None,
        batch_shape: tuple[int, int] | None = None,
    ) -> None:
        self._model_with_loss = _ModelWithLoss(model.train())
        super().__init__(
            model, self._model_with_loss, weight_decay=weight_decay, clip=clip, accumulate=accumulate, ranks=ranks
        )

        self.graph_obstacle = "the size of a batch is not known"
        self._graphs: StepGraphs | None = None
        if batch_shape is not None:
            batch_size, seq_len = batch_shape
            num_tokens = math.ceil(batch_size / accumulate) * seq_len
            self.graph_obstacle = find_graph_obstacle(model, num_tokens, self.ranks)
            if not self.graph_obstacle:
                self._graphs = StepGraphs(model, self.optimiser, num_tokens, accumulates=accumulate > 1)

    def train_step(self, batch: Sequence[PackedRow], lr: float) -> Tensor:
        """Make one step, and return a tensor `[2]` of the mean loss over the batch's targets and the gradient norm.

        This does not wait for the device, so the caller can prepare the next batch before reading the result.
        """
        self.optimiser.zero_grad()
        if self._graphs is not None:
            return self._graphs.train_step([micro_batch for micro_batch, _ in self._micro_batches(batch)], lr)
        num_targets = sum(row.num_targets for row in batch)
        weighted_losses = []
        for micro_batch, weight in self._micro_batches(batch):
            objective, cross_entropy = self._model_with_loss(micro_batch)
            share = weight / num_targets
            # The ranks' gradients are averaged, and the factor `size` makes that a sum.
            (objective * (share * self.ranks.size)).backward()
            self.optimiser.accumulate()
            weighted_losses.append(cross_entropy * share)
        loss = self.ranks.sum(torch.stack(weighted_losses).sum())
        grad_norm = self.optimiser.step(lr, loss)
        return torch.stack([loss, grad_norm])

    @torch.no_grad()
    def evaluate(self, rows: Sequence[PackedRow], batch_size: int) -> float:
        """Return the mean loss over the rows' targets, in micro-batches as large as a step of `batch_size` has."""
        if self._graphs is not None:
            return self._graphs.run_or_release(partial(self._evaluate, rows, batch_size))
        return self._evaluate(rows, batch_size)

    @torch.no_grad()
    def locate_non_finite(self, batch: Sequence[PackedRow]) -> str:
        """Describe the first value that was not finite. A CUDA graph keeps no gradients, so they are computed again."""
        if self._graphs is not None:
            self._graphs.recompute_gradients([micro_batch for micro_batch, _ in self._micro_batches(batch)])
        return super().locate_non_finite(batch)

    def _evaluate(self, rows: Sequence[PackedRow], batch_size: int) -> float:
        summed_losses = []
        self.model.eval()
        for micro_batch, weight in _concatenate(self._deal_out_held_out(rows, batch_size)):
            _, cross_entropy = self._model_with_loss(micro_batch)
            summed_losses.append(cross_entropy * weight)
        self.model.train()
        total_loss = float(self.ranks.sum(torch.stack(summed_losses).sum()))
        return total_loss / sum(row.num_targets for row in rows)

    def _repeat_forward(self, rows: Sequence[PackedRow]) -> None:
        self._model_with_loss(PackedRow.concatenate(rows))

    def _micro_batches(self, batch: Sequence[PackedRow]) -> Iterator[tuple[PackedRow, int]]:
        return _concatenate(self._deal_out(batch))


def _concatenate(micro_batches: Iterator[tuple[Sequence[PackedRow], bool]]) -> Iterator[tuple[PackedRow, int]]:
    """Yield each micro-batch as one row, with its weight in the loss: the number of its targets, if it counts."""
    for rows, is_counted in micro_batches:
        row = PackedRow.concatenate(rows)
        yield row, row.num_targets if is_counted else 0
