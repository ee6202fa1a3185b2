"""Training steps as CUDA graphs, for micro-batches that take the host longer to launch than the GPU to run.

A graph holds one micro-batch's forward and backward pass, and for a step's last micro-batch the optimiser's update too.
Every micro-batch is padded to one number of tokens, and to a bucket of targets and of sequences. Its shape depends on
that micro-batch alone, so a resumed run computes the bits of an uninterrupted one.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..layers.attention import Attention
from ..layers.hooks import has_hooks
from ..layers.moe import count_active_weights
from ..layers.sequences import RefillablePacked
from ..layers.state import declared_states
from ..models import CausalLM
from ..models.batches import FixedBatch, FlatBatch, flatten
from ..models.causal_lm import CausalLMOutput
from ..ops.runtime.backend import ceil_div, wide_dtype
from ..ops.runtime.capture import record_graph, warm_up_for_capture
from .data.packing import PackedRow
from .optimiser import Optimiser
from .ranks import Ranks

logger = logging.getLogger(__name__)

# An H100 takes about 4 ms for this many operations, which is about what the host takes to launch a layer's two passes.
MAX_FLOPS_PER_LAYER = 2e12
_CHECKPOINTING_FACTOR = 2  # The host runs a checkpointed layer twice, and calls a hook for each tensor that it saves.
_TARGET_BUCKETS = 4  # so that the LM head skips most of the tokens that have no loss
_TOKENS_PER_SEQUENCE = 32  # in the smallest bucket of sequences. Each further one has room for four times as many.

_Result = TypeVar("_Result")


def find_graph_obstacle(model: CausalLM, num_tokens: int, ranks: Ranks) -> str:
    """Return why micro-batches of up to `num_tokens` tokens should not run as CUDA graphs, or "" if they should."""
    if model.device.type != "cuda":
        return "the model is on the CPU"
    if model.backend != "triton":
        return "the back end is torch"
    if ranks.size > 1:
        return "the run has several processes"
    if torch.is_autocast_enabled("cuda"):
        return "autocast is on"
    return find_model_obstacle(model, num_tokens)


def find_model_obstacle(model: CausalLM, num_tokens: int) -> str:
    """Return what in the model's layers or size speaks against CUDA graphs, or "" if nothing does."""
    states = declared_states(model)
    for part in (*model.modules(), *states):
        if not type(part).__module__.startswith(("twinpass.", "torch.")):
            return f"a graph would skip the Python code of {type(part).__name__}"
    for module in model.modules():
        if has_hooks(module):
            return "the model has hooks"
        if isinstance(module, Attention) and module.dropout:
            return "the model has attention dropout"
    for state in states:
        if state.plan_packed([num_tokens], 1, model.dtype) is None:
            return f"the work of a {type(state).__name__} has no fixed shape"
    max_flops = MAX_FLOPS_PER_LAYER * len(model.model.layers) * (_CHECKPOINTING_FACTOR if model.model.recompute else 1)
    if num_tokens * _flops_per_token(model) > max_flops:
        return f"micro-batches of {num_tokens:,} tokens keep the GPU busy"
    return ""


def _flops_per_token(model: CausalLM) -> float:
    """Estimate the operations of both passes: 4 for each weight that a token meets, and 2 more if the weight trains."""
    parts = (model.model.layers, model.lm_head)
    return sum(4 * count_active_weights(part) + 2 * count_active_weights(part, trainable_only=True) for part in parts)


def cross_entropy_of(output: CausalLMOutput, model: CausalLM) -> Tensor:
    """Return the detached loss of a forward pass, without an MoE's load-balancing loss."""
    assert output.loss is not None
    if output.aux_loss is None:
        return output.loss.detach()
    return (output.loss - model.config.router_aux_loss_coef * output.aux_loss).detach()


class PassShape(NamedTuple):
    """What sets a graph apart from the others of its run."""

    num_targets: int
    max_sequences: int
    ends_step: bool  # the optimiser's update follows the backward pass


class StepGraphs:
    """Makes steps of micro-batches of up to `num_tokens` tokens, capturing each shape when it first occurs.

    The graphs share one pool of memory. If the GPU runs out, they are released, and the same padded passes run eagerly.
    """

    def __init__(self, model: CausalLM, optimiser: Optimiser, num_tokens: int, accumulates: bool) -> None:
        self._model = model
        self._optimiser = optimiser
        self._num_tokens = num_tokens
        self._graphs: dict[PassShape, torch.cuda.CUDAGraph] = {}
        self._is_released = False

        # All that goes into a graph or comes out of it lies outside the pool.
        self._batches: dict[PassShape, FixedBatch] = {}
        self._lr = torch.zeros((), dtype=torch.float32, device=model.device)
        self._share = torch.zeros((), dtype=wide_dtype(model.dtype), device=model.device)  # of the step's targets
        self._loss_and_grad_norm = self._share.new_zeros(2)
        # With one micro-batch in a step, the gradients live within a graph and take the room of its activations.
        masters = optimiser.masters.values() if accumulates else ()
        self._gradient_sums = {master: torch.zeros_like(master) for master in masters}

    def train_step(self, micro_batches: Sequence[PackedRow], lr: float) -> Tensor:
        """Make one step, and return a tensor `[2]` of the mean loss and the gradient norm, without waiting for it."""
        batches = [self._flatten(row) for row in micro_batches]
        if not self._graphs and not self._is_released:
            self.run_or_release(partial(self._prepare, batches[0]))
            self._zero_gradient_sums()  # A warm-up that ran out of memory may have left some.
        self._lr.fill_(lr)
        self._loss_and_grad_norm.zero_()
        for batch, share in zip(batches, _shares(micro_batches), strict=True):
            shape = self._shape_of(batch, ends_step=batch is batches[-1])
            self._fill(shape, batch, share)
            if shape not in self._graphs:
                self.run_or_release(partial(self._capture, shape))
            if self._is_released:
                self._run_pass(shape)
            else:
                self._graphs[shape].replay()
        return self._loss_and_grad_norm.clone()

    def recompute_gradients(self, micro_batches: Sequence[PackedRow]) -> None:
        """Leave a step's gradients in the optimiser, and change no weight. The graphs are released to make room."""
        self._release()
        self._optimiser.zero_grad()
        with self._keeping_random_state():
            for row, share in zip(micro_batches, _shares(micro_batches), strict=True):
                batch = self._flatten(row)
                shape = self._shape_of(batch, ends_step=False)
                self._fill(shape, batch, share)
                self._add_gradients(shape)

    def run_or_release(self, function: Callable[[], _Result]) -> _Result:
        """Return `function()`. If it runs out of memory, release the graphs for good and call it again."""
        if not self._is_released:
            try:
                return function()
            except torch.OutOfMemoryError:
                logger.warning("The CUDA graphs leave too little memory, so the run goes on without them.")
            self._release()  # By now the traceback is gone, and with it the tensors of the failed call.
        return function()

    def _flatten(self, row: PackedRow) -> FlatBatch:
        return flatten(
            torch.from_numpy(row.token_ids)[None],
            attention_mask=None,
            labels=torch.from_numpy(row.labels)[None],
            position_ids=torch.from_numpy(row.positions)[None],
            vocab_size=self._model.config.vocab_size,
        )

    def _shape_of(self, batch: FlatBatch, ends_step: bool) -> PassShape:
        """Return the smallest shape that holds a micro-batch."""
        assert batch.targets is not None
        bucket_width = ceil_div(self._num_tokens, _TARGET_BUCKETS)
        num_targets = min(ceil_div(len(batch.targets), bucket_width) * bucket_width, self._num_tokens)
        max_sequences = ceil_div(self._num_tokens, _TOKENS_PER_SEQUENCE)
        while max_sequences <= len(batch.lengths):  # The padding is one more.
            max_sequences *= 4
        return PassShape(num_targets, max_sequences, ends_step)

    def _fill(self, shape: PassShape, batch: FlatBatch, share: float) -> None:
        """Put a micro-batch, and its share of the step's loss, where the pass of this shape reads them."""
        if shape not in self._batches:
            seqs = RefillablePacked(
                declared_states(self._model),
                num_tokens=self._num_tokens,
                max_sequences=shape.max_sequences,
                dtype=self._model.dtype,
                device=self._model.device,
                backend=self._model.op_backend,
            )
            self._batches[shape] = FixedBatch(seqs, shape.num_targets)
        self._batches[shape].fill(batch)
        self._share.fill_(share)

    def _prepare(self, batch: FlatBatch) -> None:
        """Load the kernels, and capture the shape that takes the most memory, whose blocks the others then reuse."""
        if self._is_released:
            return
        shape = self._shape_of(batch, ends_step=True)._replace(num_targets=self._num_tokens)
        self._fill(shape, batch, share=1)
        self._loss_and_grad_norm.fill_(math.nan)  # so that the optimiser skips its update
        with self._keeping_random_state():
            warm_up_for_capture(partial(self._run_pass, shape))
        self._capture(shape)

    def _capture(self, shape: PassShape) -> None:
        """Record the pass of this shape. Nothing runs."""
        if self._is_released:
            return
        memory_pool = next((graph.pool() for graph in self._graphs.values()), None)
        with self._keeping_random_state():
            self._graphs[shape], _ = record_graph(partial(self._run_pass, shape), memory_pool)

    def _run_pass(self, shape: PassShape) -> None:
        """Launch all that the graph of this shape holds. It must read no value that changes on the host."""
        for master, gradient_sum in self._gradient_sums.items():
            master.grad = gradient_sum
        loss, grad_norm = self._loss_and_grad_norm
        try:
            loss += self._add_gradients(shape)
            if shape.ends_step:
                grad_norm.copy_(self._optimiser.step(self._lr, loss))
        finally:
            # A gradient that outlived its graph would keep its room in the pool from all the others.
            self._model.zero_grad()
            self._optimiser.zero_grad()
        if shape.ends_step:
            self._zero_gradient_sums()

    def _add_gradients(self, shape: PassShape) -> Tensor:
        """Run both passes of a micro-batch, add its gradients to the optimiser's, and return its share of the loss."""
        # On this thread the backward pass has the capture's checks and the cuBLAS workspace of its stream.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            output = self._model.forward_fixed(self._batches[shape])
            assert output.loss is not None
            (output.loss * self._share).backward()
        self._optimiser.accumulate()
        return cross_entropy_of(output, self._model) * self._share

    def _zero_gradient_sums(self) -> None:
        for gradient_sum in self._gradient_sums.values():
            gradient_sum.zero_()

    def _release(self) -> None:
        self._is_released = True
        self._graphs.clear()

    def _keeping_random_state(self) -> AbstractContextManager[None]:
        """Return a context after which dropout draws what it would have drawn without it."""
        device = self._model.device
        return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _shares(micro_batches: Sequence[PackedRow]) -> list[float]:
    """Return each micro-batch's share of the step's targets."""
    counts = [row.num_targets for row in micro_batches]
    return [count / sum(counts) for count in counts]
