"""How many pages and slots the memory of the device and of the host allows."""

from typing import NamedTuple

import psutil
import torch

from ..config import EngineConfig

GIB = 2**30
GPU_MARGIN = GIB  # is left for CUDA graphs, kernels that load later, and fragmentation
CPU_SHARE = 0.25  # of free memory is taken by the cache of an engine on the CPU
HOST_SHARE = 0.5  # of free memory is the most that an offloaded cache takes unasked
HOST_BYTES = 4 * GIB  # is what an offloaded cache takes unless one context needs more, since pinning is slow
RING_TOKENS = 16384  # is what an offloaded cache keeps on the device by default


class MemoryUse(NamedTuple):
    """The bytes that an engine needs on a GPU beside its pages."""

    resident: int = 0  # the weights and all else that stays allocated
    peak_step: int = 0  # what the largest step needs beyond that


def check_slots_fit(config: EngineConfig, slot_bytes: int, device: torch.device) -> None:
    """Raise `ValueError` if the device has no room for a recurrent state for each of `max_num_seqs` sequences."""
    needed = slot_bytes * (config.max_num_seqs + 1)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = max(torch.cuda.mem_get_info(device)[0] - GPU_MARGIN, 0)
    else:
        free = psutil.virtual_memory().available
    if needed > free:
        raise ValueError(
            f"the recurrent states of max_num_seqs={config.max_num_seqs} need {needed / GIB:.2f} GiB, and {device} has "
            f"{free / GIB:.2f} GiB to spare; lower max_num_seqs"
        )


def count_device_pages(config: EngineConfig, page_bytes: int, device: torch.device, use: MemoryUse) -> int:
    """Return `num_kv_blocks` if it fits, or without one, as many pages as the memory budget holds."""
    available, budget = _device_memory(config, device, use)
    if config.num_kv_blocks is not None:
        return _checked_device_pages(config.num_kv_blocks, page_bytes, device, available)
    if budget < 2 * page_bytes:
        raise ValueError(
            f"no memory is left on {device} for the KV cache: the model takes {use.resident / GIB:.2f} GiB and a step "
            f"{use.peak_step / GIB:.2f} GiB; raise gpu_memory_utilization, lower max_num_batched_tokens or free memory"
        )
    return min(budget // page_bytes - 1, config.max_useful_pages)  # one is the scratch page


def count_ring_pages(config: EngineConfig, page_bytes: int, device: torch.device) -> int:
    """Return how many pages an offloaded cache keeps on the device."""
    default_pages = min(-(-RING_TOKENS // config.block_size), config.max_useful_pages)
    available, _ = _device_memory(config, device, MemoryUse())
    return _checked_device_pages(config.num_kv_blocks or default_pages, page_bytes, device, available)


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
    allowed = min(int(config.gpu_memory_utilization * total) - use.resident, free - GPU_MARGIN)
    return free - use.peak_step, allowed - use.peak_step


def _checked_device_pages(num_pages: int, page_bytes: int, device: torch.device, available: int) -> int:
    if (num_pages + 1) * page_bytes > available:
        raise ValueError(
            f"num_kv_blocks={num_pages} needs {num_pages * page_bytes / GIB:.2f} GiB, and "
            f"{device} has {max(available, 0) / GIB:.2f} GiB to spare; lower it or leave it out"
        )
    return num_pages
