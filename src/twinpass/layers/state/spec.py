"""How a layer tells the engine what it remembers between tokens.

A layer whose output depends on earlier tokens returns a `StateSpec` for each of its states from a method
`state_specs()`, and computes with `seqs.run(spec, *inputs)`. The spec says which tensors hold the state, for how long,
how a step's work is planned, and how the layer runs with and without a cache. The engine allocates, schedules, copies
and captures any spec through this interface alone, so a new kind of state is a new subclass.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.runtime.packing import Ints, starts
from .shared_rows import SharedRows


class Retention(Enum):
    """How much of a sequence's past a state keeps, which decides the unit in which the cache hands it out."""

    ALL_TOKENS = auto()  # in pages of `block_size` tokens, which sequences with one prefix share
    ONE_SLOT = auto()  # in one slot of a fixed size, which each token overwrites
    WINDOW = auto()  # in pages too, but those before the newest `StateSpec.retained_tokens` tokens are given back


class CacheSettings(NamedTuple):
    """The settings of an engine on which the shapes and plans of a state may depend."""

    block_size: int  # tokens in a page
    max_model_len: int
    dtype: torch.dtype  # of the model
    exact: bool  # a token's bits must not depend on its batch


class StateTensor(NamedTuple):
    """What one page or one slot of one layer holds of a tensor.

    The layer gets the tensor with an axis for the pages or slots inserted at `axis`.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    axis: int = 0


class PackedLayout(NamedTuple):
    """Whole sequences laid end to end, as in training, where nothing is remembered from an earlier call."""

    lengths: tuple[int, ...]
    backend: str
    repeatable: bool  # gradients must have the same bits in every run
    # For a CUDA graph: each state's tables from `StateSpec.plan_packed`, as int32 at fixed addresses on the device.
    tables: Mapping["StateSpec", Mapping[str, Tensor]] | None = None


class StepLayout(NamedTuple):
    """The S sequences of an engine's step, which bring T new tokens in all, as arrays on the host.

    The padding of a CUDA graph lies in the scratch page and the scratch slot. In a decode step each padding row is a
    sequence of one token, and in a step with prompts all of them together are one sequence.

    With `WINDOW`, the entry of a page that lies wholly before the window of a sequence's first new token is the scratch
    page. Its values are arbitrary, and must not reach a result.
    """

    counts: Ints  # [S], the new tokens of each sequence
    lengths: Ints  # [S], its tokens so far, the new ones included
    positions: Ints  # [T], each new token's place in its sequence
    sequence_ids: Ints  # [T], the sequence to which each new token belongs
    pages: Ints | None = None  # if it is paged: the `ceil(length / block_size)` pages of each sequence in turn
    slots: Ints | None = None  # with `ONE_SLOT`: [S], the slot of each sequence
    max_sequences: int | None = None  # if the step holds prompts and runs as a graph, a bound on S

    def slot_mapping(self, block_size: int) -> Ints:
        """Return `[T]` places in the pages at which the new tokens are stored, each as `page * block_size + offset`."""
        assert self.pages is not None
        first_pages = starts((self.lengths + (block_size - 1)) // block_size)
        pages = self.pages[first_pages[self.sequence_ids] + self.positions // block_size]
        return pages * block_size + self.positions % block_size


@dataclass(frozen=True)
class StepPlan:
    """The work of one step, which all layers with equal specs share.

    The engine copies `tables` to the device. A CUDA graph reads them at fixed addresses, so in a step in which every
    sequence brings one token, their shapes must depend on the number of sequences alone. If the layout has
    `max_sequences`, they must depend on that and on the number of tokens alone.
    """

    layout: StepLayout
    tables: dict[str, Ints]
    on_host: dict[str, Any] = field(default_factory=dict)  # whatever else `StateSpec.batch` needs


class LayerCache(NamedTuple):
    """What one layer gets from the engine in a step."""

    tensors: Mapping[str, Tensor]  # its state, under the names that `StateSpec.tensors` gave
    batch: Any  # what `StateSpec.batch` returned for the step
    backend: str


@dataclass(frozen=True)
class StateSpec(ABC):
    """The state of one layer. Specs that differ in `layer` alone form a group, which is stored and planned as one."""

    layer: int  # sets the state apart from the others of its group

    # Whether one long sequence takes other kernels, or more memory, than as many tokens in short sequences do.
    warm_up_with_long_sequence: ClassVar[bool] = False

    @property
    def retained_tokens(self) -> int | None:
        """The window: a token reads the state of this many tokens, itself and those just before it. None means all."""
        return None

    @property
    def retention(self) -> Retention:
        """How long the state is kept. A spec whose state is in slots overrides this with `Retention.ONE_SLOT`."""
        return Retention.ALL_TOKENS if self.retained_tokens is None else Retention.WINDOW

    @property
    def is_paged(self) -> bool:
        """Whether the state is kept in pages, and not in slots."""
        return self.retention is not Retention.ONE_SLOT

    @property
    def can_graph_prompts(self) -> bool:
        """Whether `plan` honours `max_sequences`, and `run_cached` then reads the sequences from the tables alone."""
        return False

    @property
    def can_share_prompts(self) -> bool:
        """Whether it has a `run_shared`. A subclass with a `run_packed` of its own needs its own of that too."""
        definitions = (vars(kind) for kind in type(self).__mro__)
        return "run_shared" in next(names for names in definitions if "run_shared" in names or "run_packed" in names)

    @abstractmethod
    def tensors(self, settings: CacheSettings) -> dict[str, StateTensor]:
        """Describe, by name, the tensors of one page or slot. A new sequence finds arbitrary values in them."""

    @abstractmethod
    def plan(self, layout: StepLayout, settings: CacheSettings) -> StepPlan:
        """Divide a step into work for the kernels. It runs on the host, once for the group."""

    @abstractmethod
    def plan_size(self, tokens: int, sequences: int, settings: CacheSettings) -> int:
        """Return an upper bound on the integers in the tables of a step of at most this size."""

    @abstractmethod
    def batch(self, plan: StepPlan, tables: Mapping[str, Tensor], settings: CacheSettings) -> Any:
        """Make the `batch` that `run_cached` gets, from the plan's tables as int32 on the device.

        If the state is paged, the layout's pages are among the tables as "pages".
        """

    @abstractmethod
    def run_packed(self, layout: PackedLayout, /, *inputs: Any, **options: Any) -> Any:
        """Compute the layer's op on whole sequences. It must be differentiable."""

    @abstractmethod
    def run_cached(self, cache: LayerCache, /, *inputs: Any, **options: Any) -> Any:
        """Compute the same op on a step's new tokens, and update the cache. It must not wait for the device."""

    def run_shared(self, layout: PackedLayout, rows: SharedRows, /, *inputs: Any, **options: Any) -> Any:
        """Compute `run_packed` for inputs and a result that hold each prompt once. `layout` is of the whole sequences.

        It passes each input that has a row for each token through `rows.to_whole`, and the result through
        `rows.to_shared`. If a state of a model lacks it, that model computes a prompt once for each continuation.
        """
        raise NotImplementedError(f"a {type(self).__name__} cannot share prompts; use Packed")

    def plan_packed(self, lengths: Sequence[int], max_sequences: int, dtype: torch.dtype) -> dict[str, Ints] | None:
        """Return tables with which `run_packed` launches its kernels without reading the lengths, or None if it cannot.

        Their shapes must depend only on `max_sequences` and the sum of the lengths. A training step can then be a CUDA
        graph.
        """
        return None

    def check_kernel_limits(self, settings: CacheSettings) -> None:  # noqa: B027 (most states have no limits)
        """Raise `ValueError` if the Triton kernels cannot serve this state. It is called before weights are read."""

    def copy(self, tensors: Mapping[str, Tensor], source: int, target: int, settings: CacheSettings) -> None:
        """Copy one page or slot to another, as when a sequence forks. The tensors have a leading axis for layers."""
        for name, description in self.tensors(settings).items():
            axis = description.axis + 1
            tensors[name].select(axis, target).copy_(tensors[name].select(axis, source))


def declared_states(model: nn.Module) -> list[StateSpec]:
    """Return the specs that the model's modules declare, in the order of the modules.

    Several modules may declare one object, as a wrapper does with its layer's. Two equal objects are a mistake, since
    their layers would overwrite each other's state.
    """
    declared: dict[StateSpec, tuple[str, StateSpec]] = {}
    for name, module in model.named_modules():
        for spec in _specs_of(module):
            first_name, first_spec = declared.setdefault(spec, (name, spec))
            if first_spec is not spec:
                raise ValueError(f"{first_name} and {name} both declare {spec}; give each its own layer number")
    return list(declared)


def _specs_of(module: Any) -> Iterable[StateSpec]:
    if hasattr(module, "state_specs"):
        return module.state_specs()
    if type(module).__module__.startswith(("twinpass.", "torch.")):
        return ()
    # Users' layers that were written for release 215acac hold their specs as attributes, under any name.
    return [value for value in module.__dict__.values() if isinstance(value, StateSpec)]
