MAX_HEAD_DIM = 256


def check_head_dim(dim: int) -> None:
    if dim > MAX_HEAD_DIM:
        raise ValueError(f"the attention kernels take head sizes up to {MAX_HEAD_DIM}, not {dim}; use backend='torch'")


def checked_scale(scale: float | None, dim: int) -> float:
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    return dim**-0.5 if scale is None else scale
