"""The seam between a model and its caller: everything that crosses tokens goes through `Sequences`.

A model sees a flat list of T tokens. Training passes a `Packed`, and the engine a `CachedSequences`. A layer never asks
which it has, so one decoder both trains and serves.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.runtime.packing import spread
from .rotary import AnyRope
from .state import ChunkState, KVState, PackedLayout, ShiftState, StateSpec, WkvState
from .state.kv import Norms
from .state.shared_rows import PromptLengths, SharedRows

__all__ = [
    "ChunkState",
    "KVState",
    "Norms",
    "Packed",
    "RefillablePacked",
    "Sequences",
    "SharedPrompts",
    "ShiftState",
    "WkvState",
]


class Sequences:
    """How T tokens divide into sequences, and what those sequences remember of earlier tokens.

    `run` serves any kind of state. The other methods are its typed forms for the kinds that our layers have.
    """

    positions: Tensor  # [T], each token's place in its sequence
    backend: str
    # The rows that attention returns, where the engine prunes the last layer. The block drops the others with it.
    attended_rows: Tensor | None = None

    def run(self, state: StateSpec, *inputs: Any, **options: Any) -> Any:
        """Compute the op that belongs to `state` within each sequence."""
        raise NotImplementedError(f"{type(self).__name__} cannot run a {type(state).__name__}")

    def attend(
        self,
        state: KVState,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: Norms,
        rope: AnyRope,
        dropout: float = 0.0,
        **options: Any,
    ) -> Tensor:
        """Normalise and rotate q and k, and attend causally. The tensors and the result are `[T, heads, dim]`.

        A layer that has sinks passes them as the option `sinks`, and other layers pass no option. If `rope` is a
        `ScaledRope`, the rotated queries must also be multiplied by its `query_scale`.
        """
        return self.run(state, q, k, v, norms, rope, dropout, **options)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: AnyRope, **options: Any) -> Tensor:
        """Attend as `attend` does, to a stack `qkv[T, heads, dim]` that `KVState.split` takes apart."""
        q, k, v = state.split(qkv)
        return self.attend(state, q, k, v, norms, rope, **options)

    def attend_chunks(self, state: ChunkState, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Compute `ops.moba`. The tensors and the result are `[T, heads, dim]`."""
        return self.run(state, q, k, v)

    def shift(self, state: ShiftState, h: Tensor, mixes: Sequence[Tensor]) -> Sequence[Tensor]:
        """Compute `ops.token_shift` of `h[T, width]`, once for each `mix[width]`."""
        return self.run(state, h, mixes)

    def recur(self, state: WkvState, inputs: list[Tensor]) -> Tensor:
        """Compute `ops.wkv7` on its six inputs. They and the result are `[T, heads, dim]`."""
        return self.run(state, inputs)


class WholeSequences(Sequences):
    """Sequences that begin and end within the T tokens, so that each state's `run_packed` serves them."""

    _layout: PackedLayout

    def run(self, state: StateSpec, *inputs: Any, **options: Any) -> Any:
        return state.run_packed(self._layout, *inputs, **options)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: AnyRope, **options: Any) -> Tensor:
        """One kernel takes the stack apart as it rotates, and one writes its gradient, so nothing is concatenated."""
        is_standard = type(self).attend is Sequences.attend and type(self).run is WholeSequences.run
        if not is_standard or type(state).run_packed is not KVState.run_packed:  # A subclass's op must not be skipped.
            return super().attend_stacked(state, qkv, norms, rope, **options)
        return state.run_packed_stacked(self._layout, qkv, norms, rope, **options)


class Packed(WholeSequences):
    """Whole sequences laid end to end. It keeps no state, and it is differentiable.

    Sequences of one length go to torch's attention, whose gradients differ from run to run, unless `repeatable`.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device | str, backend: str = "auto", repeatable: bool = False
    ) -> None:
        if not lengths or min(lengths) < 1:
            raise ValueError("Packed needs at least one sequence, and a token in each")
        self.lengths = list(lengths)
        self.backend = backend
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device, non_blocking=True)
        self._layout = PackedLayout(tuple(lengths), backend, repeatable=repeatable or len(set(lengths)) > 1)


class SharedPrompts(Sequences):
    """Prompts that are each followed by several continuations, which see the prompt and not each other.

    The model gets a prompt's tokens once, so all work within a token is done once. An op that crosses tokens reads
    the whole sequences, as it would with `Packed`, so exact mode keeps its bits. The gradients are repeatable. Every
    state of the model must have a `run_shared`.
    """

    def __init__(self, prompts: Sequence[PromptLengths], device: torch.device, backend: str = "auto") -> None:
        self.backend = backend
        self._rows = SharedRows(prompts, device)
        self.positions = self._rows.positions
        self._layout = PackedLayout(self._rows.lengths, backend, repeatable=True)

    def run(self, state: StateSpec, *inputs: Any, **options: Any) -> Any:
        return state.run_shared(self._layout, self._rows, *inputs, **options)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: AnyRope, **options: Any) -> Tensor:
        if type(state).run_shared is not KVState.run_shared:  # A subclass's op must not be skipped.
            return super().attend_stacked(state, qkv, norms, rope, **options)
        return state.run_shared_stacked(self._layout, self._rows, qkv, norms, rope, **options)


class RefillablePacked(WholeSequences):
    """Whole sequences of `num_tokens` tokens in all, described by tensors whose shapes and addresses never change.

    A CUDA graph that was captured with it therefore serves whichever lengths `fill` was last given. Each of the
    `states` must have a `plan_packed`.
    """

    def __init__(
        self,
        states: Sequence[StateSpec],
        *,
        num_tokens: int,
        max_sequences: int,
        dtype: torch.dtype,
        device: torch.device,
        backend: str,
    ) -> None:
        self.backend = backend
        self.positions = torch.zeros(num_tokens, dtype=torch.long, device=device)
        self._max_sequences = max_sequences
        self._dtype = dtype
        # States that differ in their layer alone form a group, and share its tables.
        group_of = {state: replace(state, layer=0) for state in states}
        self._tables_by_group = {
            group: {name: table.to(device) for name, table in self._plan(group, [num_tokens]).items()}
            for group in dict.fromkeys(group_of.values())
        }
        tables = {state: self._tables_by_group[group] for state, group in group_of.items()}
        self._layout = PackedLayout((num_tokens,), backend, repeatable=True, tables=tables)

    def fill(self, lengths: Sequence[int]) -> None:
        """Describe sequences of these lengths from now on. This does not wait for the device."""
        if sum(lengths) != len(self.positions):
            raise ValueError(f"the lengths must sum to {len(self.positions)}, not {sum(lengths)}")
        _, positions = spread(np.array(lengths))
        self.positions.copy_(torch.from_numpy(positions), non_blocking=True)
        for group, tables in self._tables_by_group.items():
            for name, table in self._plan(group, lengths).items():
                tables[name].copy_(table, non_blocking=True)
        self._layout = self._layout._replace(lengths=tuple(lengths))  # which only the twins read

    def _plan(self, state: StateSpec, lengths: Sequence[int]) -> dict[str, Tensor]:
        """Return a state's tables as int32 on the host."""
        tables = state.plan_packed(lengths, self._max_sequences, self._dtype)
        if tables is None:
            raise ValueError(f"{state} has no plan of a fixed shape; use Packed")
        return {name: torch.from_numpy(table.astype(np.int32)) for name, table in tables.items()}
