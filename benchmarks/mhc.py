"""mHC: one sublayer against torch.compile and Liger, and what mHC costs in a whole decoder."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn
from typer import Argument, Option

from twinpass import LLM, layers, load_model

from .engine import tokens_per_second
from .models import one_request, write_config
from .report import MarkdownTable, choose_workloads, print_machine, require_gpu
from .timing import TimedStep, assert_agrees, milliseconds, print_profiles, time_and_memory, times_on_calling_thread


class SublayerCase(NamedTuple):
    """One mHC connection around an identity, on streams of shape `[tokens, STREAMS, width]`."""

    tokens: int
    width: int
    backward: bool
    floor_ms: float  # the time that the bandwidth of an H100 80GB HBM3 allows


SUBLAYERS = {
    "wide": SublayerCase(tokens=8192, width=4096, backward=True, floor_ms=0.82),
    "wide-forward": SublayerCase(tokens=8192, width=4096, backward=False, floor_ms=0.31),
    "narrow": SublayerCase(tokens=16_384, width=1024, backward=True, floor_ms=0.41),
}
WORKLOADS = (*SUBLAYERS, "training", "decoding")
STREAMS = 4
SINKHORN_ITERATIONS = 20
EPS = 1e-6


def mhc(
    names: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(WORKLOADS)}. Default: all.")] = None,
    peers: Annotated[bool, Option(help="Also time torch.compile and Liger.")] = True,
    profile: Annotated[bool, Option(help="Also print the time by kernel of all but decoding.")] = False,
) -> None:
    """Measure mHC against torch.compile, Liger and plain residuals."""
    names = choose_workloads(names, WORKLOADS)
    require_gpu()
    print_machine(["liger-kernel"] if peers else [])
    table = MarkdownTable("Workload", "Floor", "twinpass", "torch.compile", "Liger")
    our_steps = {name: _measure_sublayer(table, name, peers) for name in names if name in SUBLAYERS}
    with tempfile.TemporaryDirectory() as scratch:
        if "training" in names:
            our_steps["training"] = _measure_training(table, Path(scratch))
        if "decoding" in names:
            _measure_decoding(table, Path(scratch))
    if profile:
        print_profiles(our_steps)


def _sublayer_for_compiler(module: Any, x: Tensor) -> Tensor:
    """Compute `module(x)` for `x[T, n, C]` in the form that torch.compile runs fastest.

    That form has a bf16 projection, and writes the mixes element-wise so that they can be fused.
    """
    n = x.shape[1]
    x_fp32 = x.float()
    mix = (x.flatten(1) @ module.phi).float() * (x_fp32.square().mean((1, 2))[:, None] + EPS).rsqrt()
    mix_pre, mix_post, mix_res = mix.split([n, n, n * n], 1)
    b_pre, b_post, b_res = module.b.split([n, n, n * n])
    pre_logits = mix_pre * module.alpha_pre + b_pre
    post_logits = mix_post * module.alpha_post + b_post
    res_logits = mix_res * module.alpha_res + b_res

    h_res = res_logits.view(-1, n, n).softmax(2) + EPS
    h_res = h_res / (h_res.sum(1, keepdim=True) + EPS)
    for _ in range(SINKHORN_ITERATIONS - 1):
        h_res = h_res / (h_res.sum(2, keepdim=True) + EPS)
        h_res = h_res / (h_res.sum(1, keepdim=True) + EPS)

    update = (pre_logits.sigmoid()[:, :, None] * x_fp32).sum(1).to(x.dtype).float()
    mixed = (h_res[..., None] * x_fp32[:, None]).sum(2)
    return (mixed + 2 * post_logits.sigmoid()[:, :, None] * update[:, None]).to(x.dtype)


def _measure_sublayer(table: MarkdownTable, name: str, peers: bool) -> TimedStep:
    """Add a sublayer's rows, after checking that the peers compute our result. Return our step."""
    case = SUBLAYERS[name]
    x = torch.randn(case.tokens, STREAMS, case.width, device="cuda", dtype=torch.bfloat16)
    grad_output = torch.randn_like(x)
    ours = layers.MHC(nn.Identity(), hc=STREAMS, c=case.width, phi_dtype=x.dtype).cuda()
    for alpha in (ours.alpha_pre, ours.alpha_post, ours.alpha_res):
        alpha.data.fill_(1)

    def step(forward: Callable[[Tensor], Tensor], module: nn.Module) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(case.backward):
            output = forward(x.requires_grad_())
        if not case.backward:
            return (output,)
        return output, *torch.autograd.grad(output, [x, *module.parameters()], grad_output)

    our_step = partial(step, ours, ours)
    peer_steps = []
    if peers:
        from liger_kernel.transformers.mhc import LigerMHC

        compiled = partial(torch.compile(_sublayer_for_compiler, dynamic=False), ours)
        liger = LigerMHC(nn.Identity(), hc=STREAMS, c=case.width, phi_dtype=x.dtype).cuda()
        liger.load_state_dict(ours.state_dict())
        peer_steps = [partial(step, compiled, ours), partial(step, liger, liger)]
    for peer_step in peer_steps:
        # The first three results are the output and the gradients of x and phi.
        for our_result, peer_result in zip(our_step()[:3], peer_step(), strict=False):
            assert_agrees(our_result, peer_result, tolerance=0.03)

    steps = [our_step, *peer_steps]
    table.add_row(name, f"{case.floor_ms} ms", *map(time_and_memory, steps))
    if case.backward:
        table.add_row(f"{name}, on the calling thread", "", *times_on_calling_thread(steps))
    return our_step


def _measure_training(table: MarkdownTable, folder: Path) -> TimedStep:
    """Time both passes of four Qwen3-8B layers with and without mHC, and return the step with it.

    There is no head, large vocabulary or optimiser, which would dilute the cost.
    """
    write_config(folder, "8B", num_hidden_layers=4, vocab_size=256)
    tokens = torch.randint(256, (4 * 2048,), device="cuda")
    sequences = layers.Packed([2048] * 4, "cuda")
    grad_output = torch.randn(len(tokens), 4096, device="cuda", dtype=torch.bfloat16)

    def step(decoder: nn.Module) -> Any:
        return torch.autograd.grad(decoder(tokens, sequences), list(decoder.parameters()), grad_output)

    plain_step = partial(step, load_model(folder, load_format="dummy", hc_streams=None).model)
    mhc_step = partial(step, load_model(folder, load_format="dummy", hc_streams=STREAMS).model)
    plain_times = []
    mhc_times = []
    for _ in range(3):  # in turns, so that a drift in the GPU's clock affects both
        plain_times.append(milliseconds(plain_step))
        mhc_times.append(milliseconds(mhc_step))
    plain_ms = median(plain_times)
    mhc_ms = median(mhc_times)
    table.add_row("training", "", f"{mhc_ms:.1f} ms against {plain_ms:.1f} without mHC: {mhc_ms / plain_ms - 1:+.1%}")
    return mhc_step


def _measure_decoding(table: MarkdownTable, folder: Path) -> None:
    """Decode one request with and without mHC. The better of two runs counts."""

    def best_rate(size: str, streams: int | None) -> float:
        write_config(folder, size, hc_streams=streams)
        with LLM(folder, load_format="dummy", max_model_len=1024, max_num_seqs=1, num_kv_blocks=16) as llm:
            return max(tokens_per_second(llm, one_request()) for _ in range(2))

    for size in ("0.6B", "8B"):
        plain_rate = best_rate(size, None)
        mhc_rate = best_rate(size, STREAMS)
        table.add_row(f"decoding, Qwen3-{size}", "", f"{mhc_rate:,.0f} tok/s against {plain_rate:,.0f} without mHC")
