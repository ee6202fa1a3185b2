"""How many KV pages and state slots an engine may have."""

from dataclasses import replace

import psutil
import torch

from ..config import EngineConfig

GIB = 2**30
GPU_MARGIN = GIB  # left for CUDA graphs, kernels that load later, and fragmentation
CPU_SHARE = 0.25
HOST_SHARE = 0.5  # of free memory, which an offloaded cache may take unasked
HOST_BYTES = 4 * GIB  # that it takes unless one context needs more, since pinning is slow
RING_TOKENS = 16384


def check_slots(limits: EngineConfig, slot_bytes: int, device: torch.device) -> None:
    needed = slot_bytes * (limits.max_num_seqs + 1)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    free = (
        torch.cuda.mem_get_info(device)[0] - GPU_MARGIN if device.type == "cuda" else psutil.virtual_memory().available
    )
    if needed > max(free, 0):
        raise ValueError(
            f"the recurrent states of max_num_seqs={limits.max_num_seqs} need {needed / GIB:.2f} GiB, and {device} has "
            f"{max(free, 0) / GIB:.2f} GiB to spare; lower max_num_seqs"
        )


def ring_pages(limits: EngineConfig, page_bytes: int, device: torch.device) -> int:
    """With offload, the pages on the device."""
    usual = min(-(-RING_TOKENS // limits.block_size), limits.max_num_seqs * limits.sample_pages)
    return pool_pages(replace(limits, num_kv_blocks=limits.num_kv_blocks or usual), page_bytes, device, 0, 0)


def host_pages(limits: EngineConfig, page_bytes: int) -> int:
    """With offload, the pages on the host, whose memory all ranks share."""
    ranks = limits.ranks
    free = psutil.virtual_memory().available // ranks
    wanted = min(max(HOST_BYTES // ranks // page_bytes, limits.sample_pages), limits.max_num_seqs * limits.sample_pages)
    pages = limits.num_host_blocks or max(min(wanted, int(free * HOST_SHARE) // page_bytes), 1)
    if (pages + 1) * page_bytes > free:
        raise ValueError(
            f"num_host_blocks={pages} needs {ranks * pages * page_bytes / GIB:.2f} GiB, and the host has "
            f"{ranks * free / GIB:.2f} GiB to spare; lower it or leave it out"
        )
    return pages


def pool_pages(limits: EngineConfig, page_bytes: int, device: torch.device, held: int, working: int) -> int:
    """`held` is what the engine has allocated on a GPU, and `working` what its largest step needs beyond that."""
    if not limits.paged:
        return 2 * limits.max_num_seqs  # they hold nothing, and the scheduler keeps some free
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        most = free - working
        budget = min(int(limits.gpu_memory_utilization * total) - held, free - GPU_MARGIN) - working
    else:
        most = psutil.virtual_memory().available // limits.ranks
        budget = int(most * CPU_SHARE)
    if limits.num_kv_blocks is not None:
        if (limits.num_kv_blocks + 1) * page_bytes > most:
            raise ValueError(
                f"num_kv_blocks={limits.num_kv_blocks} needs {limits.num_kv_blocks * page_bytes / GIB:.2f} GiB, and "
                f"{device} has {max(most, 0) / GIB:.2f} GiB to spare; lower it or leave it out"
            )
        return limits.num_kv_blocks
    if budget < 2 * page_bytes:
        raise ValueError(
            f"no memory is left on {device} for the KV cache: the model takes {held / GIB:.2f} GiB and a step "
            f"{working / GIB:.2f} GiB; raise gpu_memory_utilization, lower max_num_batched_tokens or free memory"
        )
    return min(budget // page_bytes - 1, limits.max_num_seqs * limits.sample_pages)
