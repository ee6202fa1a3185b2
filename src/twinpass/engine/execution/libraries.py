"""Starting CUDA, cuBLAS and Triton on another thread, while an engine reads its model's files."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ...ops.runtime.backend import resolve_backend


def start_gpu_libraries(device: torch.device, backend: str) -> Future[None] | None:
    """Begin to start the libraries, if the engine will run kernels on a GPU. Wait for the result before it does.

    They take over a second, mostly without Python's lock: CUDA makes its context, and Triton hashes its own library.
    """
    if device.type != "cuda" or resolve_backend(backend, device, torch.bfloat16) != "triton":
        return None
    from ...ops.runtime.launch import start_triton

    def start() -> None:
        with torch.cuda.device(device):
            matrix = torch.zeros(16, 16, dtype=torch.bfloat16, device=device)
            torch.nn.functional.linear(matrix, matrix)
            start_triton(device)

    pool = ThreadPoolExecutor(1, thread_name_prefix="twinpass libraries")
    started = pool.submit(start)
    pool.shutdown(wait=False)
    return started
