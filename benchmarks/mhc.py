"""mHC: one sublayer beside Liger and torch.compile, and its cost in a decoder."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from typer import Argument, BadParameter, Option

from twinpass import LLM, layers, load_model

from .engine import tokens_per_second
from .models import one_request, write_config
from .report import print_cells, print_machine, verdict
from .timing import Step, milliseconds, peak_mib, print_on_one_thread, print_profiles

# Tokens, width, whether there is a backward pass, then milliseconds: the floor on an H100 80GB HBM3, and our bar.
SUBLAYERS = {
    "H1": (8192, 4096, True, 0.82, 1.6),
    "H2": (8192, 4096, False, 0.31, 0.5),
    "H3": (16_384, 1024, True, 0.41, 0.9),
}
H1_MEMORY, H4_BAR = 720, 0.15
NAMES = (*SUBLAYERS, "H4", "H5")


def mhc(
    names: Annotated[list[str] | None, Argument(help="Any of H1 to H5. Default: all.")] = None,
    peers: Annotated[bool, Option(help="Also time Liger and torch.compile.")] = True,
    profile: Annotated[bool, Option(help="Print each kernel's share of H1 to H4.")] = False,
) -> None:
    """Measure mHC against its peers, floors and bars."""
    names = names or list(NAMES)
    if not set(names) <= set(NAMES) or not torch.cuda.is_available():
        raise BadParameter(f"needs a GPU, and names among {', '.join(NAMES)}")
    print_machine(*[f"Liger-Kernel {version('liger-kernel')}"] if peers else [])
    print_cells(["#", "Workload", "Ours", "Liger", "torch.compile", "Floor", "Bar"])
    print_cells(["---"] * 7)
    with tempfile.TemporaryDirectory() as scratch:
        steps = {name: _sublayer(name, peers) for name in SUBLAYERS if name in names}
        steps |= {"H4": _training(Path(scratch))} if "H4" in names else {}
        if "H5" in names:
            _decoding(Path(scratch))
    print_profiles(steps if profile else {})


def _for_the_compiler(module: Any, x: Tensor) -> Tensor:
    """The sublayer as torch.compile runs it fastest: a bf16 projection, and element-wise mixes that it can fuse."""
    n, wide = x.shape[1], x.float()
    mix = (x.flatten(1) @ module.phi).float() * (wide.square().mean((1, 2))[:, None] + 1e-6).rsqrt()
    parts = zip(mix.split([n, n, n * n], 1), module.gates[2:], module.b.split([n, n, n * n]), strict=True)
    pre, post, res = (own * alpha + bias for own, alpha, bias in parts)
    res = res.view(-1, n, n).softmax(2) + 1e-6
    for dim in [1, *[2, 1] * 19]:
        res = res / (res.sum(dim, keepdim=True) + 1e-6)
    update = (pre.sigmoid()[:, :, None] * wide).sum(1).to(x.dtype).float()
    return ((res[..., None] * wide[:, None]).sum(2) + 2 * post.sigmoid()[:, :, None] * update[:, None]).to(x.dtype)


def _sublayer(name: str, peers: bool) -> Step:
    tokens, width, backward, floor, bar = SUBLAYERS[name]
    x, cotangent = (torch.randn(tokens, 4, width, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    ours = layers.MHC(nn.Identity(), hc=4, c=width, phi_dtype=x.dtype).cuda()
    for alpha in ours.gates[2:]:
        alpha.data.fill_(1)
    contenders: list[tuple[Callable[[Tensor], Tensor], nn.Module]] = [(ours, ours)]
    if peers:
        from liger_kernel.transformers.mhc import LigerMHC

        liger = LigerMHC(nn.Identity(), hc=4, c=width, phi_dtype=x.dtype).cuda()
        liger.load_state_dict(ours.state_dict())
        contenders += [(liger, liger), (partial(torch.compile(_for_the_compiler, dynamic=False), ours), ours)]

    def step(forward: Callable[[Tensor], Tensor], module: nn.Module) -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(backward):
            out = forward(x.requires_grad_())
        return (out, *torch.autograd.grad(out, [x, *module.parameters()], cotangent)) if backward else (out,)

    steps = [partial(step, *contender) for contender in contenders]
    for peer in steps[1:]:
        for own, theirs in zip(steps[0]()[:3], peer(), strict=False):
            assert (own.float() - theirs).norm() < 0.03 * theirs.float().norm(), "a peer computes something else"
    figures = [(milliseconds(own), peak_mib(own)) for own in steps]
    cells = [f"{time:.2f} ms, {memory:,.0f} MiB" for time, memory in figures] + [""] * (3 - len(figures))
    met = figures[0][0] <= bar and (name != "H1" or figures[0][1] <= H1_MEMORY)
    what = f"{tokens:,} x 4 x {width:,}, forward" + " and backward" * backward
    print_cells([name, what, *cells, f"{floor} ms", verdict(f"{bar} ms" + f", {H1_MEMORY} MiB" * (name == "H1"), met)])
    if backward:
        print_on_one_thread(steps, 7)
    return steps[0]


def _training(scratch: Path) -> Step:
    """The decoder's forward and backward pass. A head, a large vocabulary or an optimiser would dilute the cost."""
    folder = write_config(scratch, "8B", num_hidden_layers=4, vocab_size=256)
    tokens, seqs = torch.randint(256, (4 * 2048,), device="cuda"), layers.Packed([2048] * 4, "cuda")
    cotangent = torch.randn(len(tokens), 4096, device="cuda", dtype=torch.bfloat16)

    def step(decoder: nn.Module) -> Any:
        return torch.autograd.grad(decoder(tokens, seqs), list(decoder.parameters()), cotangent)

    steps = [partial(step, load_model(folder, load_format="dummy", hc_streams=n).model) for n in (None, 4)]
    plain, ours = map(median, zip(*([milliseconds(own) for own in steps] for _ in range(3)), strict=True))
    cost = f"{ours / plain - 1:+.1%}: {ours:.1f} ms against {plain:.1f}"
    what = "4 Qwen3-8B layers, 4 x 2,048 tokens, over plain residuals"
    print_cells(["H4", what, cost, "", "", "", verdict(f"{H4_BAR:+.0%}", ours / plain - 1 <= H4_BAR)])
    return steps[1]


def _decoding(scratch: Path) -> None:
    for size in ("0.6B", "8B"):
        rates, options = [], {"max_model_len": 1024, "max_num_seqs": 1, "num_kv_blocks": 16}
        for streams in (None, 4):
            with LLM(write_config(scratch, size, hc_streams=streams), load_format="dummy", **options) as llm:
                rates.append(max(tokens_per_second(llm, one_request()) for _ in range(2)))
        print_cells(["H5", f"Qwen3-{size}, one request", f"{rates[1]:,.0f} tok/s against {rates[0]:,.0f}", *[""] * 4])
