"""The cache: the state of every layer, stored in groups of layers whose specs are equal."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...layers.state import CacheSettings, StateSpec, StateTensor
from ..scheduling.pages import PageCopy
from ..scheduling.slots import SlotCopy
from .pool_sizes import PageKind


class StateGroup:
    """The state of the layers whose specs differ in `layer` alone.

    Its units are pages or slots, as the spec's retention says. After the last unit comes a scratch unit, in which
    padding rows and warm-up steps write. Nothing is stored until `allocate` is called.
    """

    def __init__(self, layers: Sequence[StateSpec], settings: CacheSettings, device: torch.device) -> None:
        self.layers = list(layers)
        self.spec = self.layers[0]  # it speaks for all of them
        self.settings = settings
        self.device = device
        self.num_units = 0  # which is also the number of the scratch unit
        self.tensors: dict[str, Tensor] = {}  # each with a leading axis for the layers
        self.layer_tensors: dict[StateSpec, dict[str, Tensor]] = {}  # views of those

    @property
    def is_paged(self) -> bool:
        """Whether its units are pages."""
        return self.spec.is_paged

    @property
    def window(self) -> int | None:
        """The newest tokens that its layers see, or None if no sequence of this engine outgrows that."""
        window = self.spec.retained_tokens
        return None if window is None or window >= self.settings.max_model_len else window

    @property
    def unit_bytes(self) -> int:
        """The size of one page or slot, over all the group's layers."""
        descriptions = self.spec.tensors(self.settings).values()
        return len(self.layers) * sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in descriptions)

    def allocate(self, num_units: int) -> None:
        """Replace the tensors by new ones with this many units beside the scratch unit, which is zeroed."""
        self.num_units = num_units
        self.tensors = {}
        self.layer_tensors = {}
        for name, description in self.spec.tensors(self.settings).items():
            shape = list(description.shape)
            shape.insert(description.axis, num_units + 1)
            self.tensors[name] = self._new_tensor(name, (len(self.layers), *shape), description)
        self.zero_scratch_unit()
        for index, layer in enumerate(self.layers):
            self.layer_tensors[layer] = {name: tensor[index] for name, tensor in self.tensors.items()}

    def zero_scratch_unit(self) -> None:
        """Zero the scratch unit, in every layer."""
        for name, description in self.spec.tensors(self.settings).items():
            self.tensors[name].select(description.axis + 1, self.num_units).zero_()

    def copy(self, source: int, target: int) -> None:
        """Copy one unit to another, in every layer."""
        self.spec.copy(self.tensors, source, target, self.settings)

    def _new_tensor(self, name: str, shape: tuple[int, ...], description: StateTensor) -> Tensor:
        return torch.empty(shape, dtype=description.dtype, device=self.device)


def group_states(specs: Iterable[StateSpec], settings: CacheSettings, device: torch.device) -> list[StateGroup]:
    """Sort specs into groups, in the order of each group's first layer."""
    members: dict[StateSpec, list[StateSpec]] = {}
    for spec in specs:
        members.setdefault(replace(spec, layer=0), []).append(spec)
    return [StateGroup(layers, settings, device) for layers in members.values()]


class Cache:
    """All the groups of a model. Each paged group has its own number of pages, and every other `num_slots` slots."""

    def __init__(self, groups: Sequence[StateGroup]) -> None:
        self.groups = list(groups)
        self.paged_groups = [group for group in groups if group.is_paged]
        self.slot_groups = [group for group in groups if not group.is_paged]
        self.group_of: Mapping[StateSpec, StateGroup] = {layer: group for group in groups for layer in group.layers}
        self.num_slots = 0

    @property
    def num_pages(self) -> int:
        """The pages of the groups that see furthest. No other has more."""
        return max((group.num_units for group in self.paged_groups), default=0)

    @property
    def page_kinds(self) -> list[PageKind]:
        """What decides the number of pages of each paged group."""
        return [PageKind(group.unit_bytes, group.window) for group in self.paged_groups]

    @property
    def page_bytes(self) -> int:
        """The memory that `block_size` tokens take, over all paged groups."""
        return sum(group.unit_bytes for group in self.paged_groups)

    @property
    def slot_bytes(self) -> int:
        """The memory that one sequence takes whatever its length, over all other groups."""
        return sum(group.unit_bytes for group in self.slot_groups)

    @property
    def num_bytes(self) -> int:
        """The memory of all pages and slots."""
        return sum(group.unit_bytes * (group.num_units + 1) for group in self.groups)

    def allocate_pages(self, num_pages: int | Sequence[int]) -> None:
        """Give the paged groups this many pages: one number for all, or one for each. What they held is lost."""
        sizes = [num_pages] * len(self.paged_groups) if isinstance(num_pages, int) else num_pages
        for group, size in zip(self.paged_groups, sizes, strict=True):
            group.allocate(size)

    def allocate_slots(self, num_slots: int) -> None:
        """Give every group that is not paged this many slots. What they held is lost."""
        self.num_slots = num_slots
        for group in self.slot_groups:
            group.allocate(num_slots)

    def copy(self, page_copies: Iterable[PageCopy], slot_copies: Iterable[SlotCopy]) -> None:
        """Make the copies that come before a step, for forked sequences and for snapshots."""
        for page_copy in page_copies:
            self.paged_groups[page_copy.group].copy(page_copy.source, page_copy.target)
        for slot_copy in slot_copies:
            for group in self.slot_groups:
                group.copy(slot_copy.source, slot_copy.target)
