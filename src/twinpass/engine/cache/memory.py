"""How many pages and slots the memory of the device and of the host allows."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from ...layers.quantized import weight_bytes
from ...layers.state import declared_states
from ...models import CausalLM
from ..config import EngineConfig
from .groups import Cache, group_states
from .pool_sizes import PageKind, PoolSizes, size_pools, total_bytes

logger = logging.getLogger(__name__)

MIB = 2**20
GIB = 2**30
GPU_MARGIN = GIB  # is left for CUDA graphs, kernels that load later, and fragmentation
CPU_SHARE = 0.25  # of free memory is taken by the cache of an engine on the CPU
HOST_SHARE = 0.5  # of free memory is the most that an offloaded cache takes unasked
HOST_BYTES = 4 * GIB  # is what an offloaded cache takes unless one context needs more, since pinning is slow
RING_TOKENS = 16384  # is what an offloaded cache keeps on the device by default
SEQUENCES_SHARE = 0.5  # of the budget that the weights leave is the most that sequences' slots take unasked
SNAPSHOT_SHARE = 0.25  # of the budget that the weights and the sequences' slots leave is the most for snapshots
MIN_WANTED_SNAPSHOTS = 32  # they get a slot for each of `max_num_seqs`, or this many if that is more


class MemoryUse(NamedTuple):
    """The bytes that an engine needs on a GPU beside its pages."""

    resident: int = 0  # the weights and the engine's small buffers
    slots: int = 0  # the recurrent states, with their snapshots
    peak_step: int = 0  # what the largest step needs beyond those


def resident_bytes(config: EngineConfig, model: CausalLM) -> int:
    """Return the memory of the weights. On a GPU, that of a shared model includes the program's other tensors."""
    if config.shares_model and model.device.type == "cuda":
        return torch.cuda.memory_allocated(model.device)
    return weight_bytes(model)


def fit_default_batch(config: EngineConfig, model: CausalLM) -> EngineConfig:
    """Lower a `max_num_seqs` that the user did not choose, until its recurrent states leave room for the rest."""
    settings = config.cache_settings(model.dtype, model.exact)
    slot_bytes = Cache(group_states(declared_states(model), settings, model.device)).slot_bytes
    if not slot_bytes:
        return config
    _, budget = _device_memory(config, model.device, MemoryUse(resident=resident_bytes(config, model)))
    affordable = max(int(budget * SEQUENCES_SHARE) // slot_bytes, 1)
    if affordable >= config.max_num_seqs:
        return config
    logger.info(
        "max_num_seqs is %d, since each sequence's recurrent state takes %.3g MiB.", affordable, slot_bytes / MIB
    )
    return replace(config, max_num_seqs=affordable)


def count_slots(
    config: EngineConfig, slot_bytes: int, kinds: Sequence[PageKind], device: torch.device, model_bytes: int
) -> int:
    """Return how many recurrent states to hold: one for each of `max_num_seqs` sequences, and more for snapshots."""
    available, budget = _device_memory(config, device, MemoryUse(resident=model_bytes))
    if device.type == "cuda":
        available = max(available - GPU_MARGIN, 0)
    sequence_bytes = slot_bytes * (config.max_num_seqs + 1)  # one is the scratch slot
    if sequence_bytes > available:
        raise ValueError(
            f"the recurrent states of max_num_seqs={config.max_num_seqs} need {sequence_bytes / GIB:.2f} GiB, at "
            f"{slot_bytes / MIB:.3g} MiB each, and {device} has {available / GIB:.2f} GiB to spare; lower max_num_seqs"
        )
    num_snapshots = config.num_state_snapshots
    if num_snapshots is None:
        if kinds and config.num_kv_blocks is not None:
            budget -= total_bytes(kinds, size_pools(config, kinds, budget=0))
        affordable = int(max(budget - sequence_bytes, 0) * SNAPSHOT_SHARE) // max(slot_bytes, 1)
        num_snapshots = min(max(config.max_num_seqs, MIN_WANTED_SNAPSHOTS), affordable)
    elif sequence_bytes + num_snapshots * slot_bytes > available:
        raise ValueError(
            f"num_state_snapshots={num_snapshots} needs {num_snapshots * slot_bytes / GIB:.2f} GiB, and {device} has "
            f"{(available - sequence_bytes) / GIB:.2f} GiB to spare; lower it or leave it out"
        )
    return config.max_num_seqs + num_snapshots


def count_device_pages(
    config: EngineConfig, kinds: Sequence[PageKind], device: torch.device, use: MemoryUse
) -> PoolSizes:
    """Return the pages of each group: for `num_kv_blocks` if that fits, or without it, as many as the budget holds."""
    available, budget = _device_memory(config, device, use)
    sizes = size_pools(config, kinds, budget)
    if config.num_kv_blocks is not None:
        _check_pages_fit(config.num_kv_blocks, total_bytes(kinds, sizes), device, available)
    elif not all(sizes):
        slots = f", its recurrent states {use.slots / GIB:.2f} GiB" if use.slots else ""
        too_high = "max_num_seqs or max_num_batched_tokens" if use.slots else "max_num_batched_tokens"
        raise ValueError(
            f"no memory is left on {device} for the KV cache: the model takes {use.resident / GIB:.2f} GiB{slots} and "
            f"a step {use.peak_step / GIB:.2f} GiB; raise gpu_memory_utilization, lower {too_high} or free memory"
        )
    return sizes


def count_ring_pages(config: EngineConfig, page_bytes: int, device: torch.device) -> int:
    """Return how many pages an offloaded cache keeps on the device."""
    default_pages = min(-(-RING_TOKENS // config.block_size), config.max_useful_pages)
    available, _ = _device_memory(config, device, MemoryUse())
    num_pages = config.num_kv_blocks or default_pages
    _check_pages_fit(num_pages, (num_pages + 1) * page_bytes, device, available)
    return num_pages


def count_host_pages(config: EngineConfig, page_bytes: int) -> int:
    """Return how many pages an offloaded cache keeps on the host, whose memory all ranks share."""
    ranks = config.tensor_parallel_size
    free = psutil.virtual_memory().available // ranks
    num_pages = config.num_host_blocks
    if num_pages is None:
        wanted = max(HOST_BYTES // ranks // page_bytes, config.max_pages_per_sequence)
        affordable = int(free * HOST_SHARE) // page_bytes
        num_pages = max(min(wanted, config.max_useful_pages, affordable), 1)
    if (num_pages + 1) * page_bytes > free:
        raise ValueError(
            f"num_host_blocks={num_pages} needs {ranks * num_pages * page_bytes / GIB:.2f} GiB, and the host has "
            f"{ranks * free / GIB:.2f} GiB to spare; lower it or leave it out"
        )
    return num_pages


def _device_memory(config: EngineConfig, device: torch.device, use: MemoryUse) -> tuple[int, int]:
    """Return the bytes that pages could take at most, and the bytes that they may take unasked."""
    if device.type != "cuda":
        available = psutil.virtual_memory().available // config.tensor_parallel_size
        return available, int(available * CPU_SHARE)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(int(config.gpu_memory_utilization * total) - use.resident - use.slots, free - GPU_MARGIN)
    return free - use.peak_step, allowed - use.peak_step


def _check_pages_fit(num_kv_blocks: int, needed: int, device: torch.device, available: int) -> None:
    if needed > available:
        raise ValueError(
            f"num_kv_blocks={num_kv_blocks} needs {needed / GIB:.2f} GiB, and "
            f"{device} has {max(available, 0) / GIB:.2f} GiB to spare; lower it or leave it out"
        )
