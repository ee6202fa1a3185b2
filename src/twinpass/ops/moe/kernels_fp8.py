"""The loop of a grouped product whose weight and input are both FP8. `fp8/kernels_tiles.py` describes its steps."""

import triton
import triton.language as tl

from ..fp8.kernels_tiles import STEP_FEATURES, add_step, load_scales


@triton.jit
def add_fp8_product(
    acc: tl.tensor,  # [BLOCK_N, BLOCK_M]
    Codes: tl.tensor, Scales: tl.tensor, weight_row: tl.tensor,  # the weight, and its rows [BLOCK_N]
    X: tl.tensor, XScales: tl.tensor, x_row: tl.tensor, x_mask: tl.tensor,  # the input, and its rows [BLOCK_M]
    K: tl.constexpr, GROUP_SIZE: tl.constexpr, WIDEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `acc` plus the product of these rows of the weight with these rows of the input."""
    groups: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
    step_size: tl.constexpr = min(max(triton.next_power_of_2(GROUP_SIZE), 32), STEP_FEATURES.value)
    group_steps: tl.constexpr = (GROUP_SIZE + step_size - 1) // step_size
    has_whole_steps: tl.constexpr = GROUP_SIZE % step_size == 0 and K % GROUP_SIZE == 0
    total = tl.zeros(acc.shape, tl.float32) if groups == 1 else acc
    WeightScales = Scales + weight_row * groups
    InputScales = XScales + x_row * groups
    weight_scales = load_scales(WeightScales)
    x_scales = tl.load(InputScales)
    for step in range(groups * group_steps):
        group = 0 if groups == 1 else step // group_steps
        k_in_group = (step - group * group_steps) * step_size + tl.arange(0, step_size)[None, :]
        k = group * GROUP_SIZE + k_in_group
        k_mask = (k_in_group < GROUP_SIZE) & (k < K) | has_whole_steps
        weight = tl.load(Codes + weight_row[:, None] * K + k, k_mask, other=0.0)
        x = tl.load(X + x_row[:, None] * K + k, x_mask[:, None] & k_mask, other=0.0)
        if groups == 1:
            total = add_step(total, weight, tl.trans(x), None, WIDEN)
        else:
            scales = weight_scales[:, None] * x_scales[None, :]
            # Triton would wait for these small loads, so each is made a step ahead.
            next_group = tl.minimum((step + 1) // group_steps, groups - 1)
            weight_scales = load_scales(WeightScales + next_group)
            x_scales = tl.load(InputScales + next_group)
            total = add_step(total, weight, tl.trans(x), scales, WIDEN)
    if groups == 1:
        total = tl.fma(total, weight_scales[:, None] * x_scales[None, :], acc)
    return total
