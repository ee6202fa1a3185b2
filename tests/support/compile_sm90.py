"""Compile every kernel for an H100 on a machine without one, and print a JSON report.

Real launchers run on meta tensors of real shapes, where any host sync raises. Run it without the interpreter.
An argument names another compute capability.
"""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support import mhc, moe
from twinpass import ops
from twinpass.ops.attention.batch import AttentionShape, plan
from twinpass.ops.moba.batch import Chunking
from twinpass.ops.moba.batch import plan as chunk_plan
from twinpass.ops.runtime.launch import compile_only


class Hopper:
    def __init__(self, arch=90):
        self.arch = arch

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def attention(q_heads, kv_heads, dim, block, dtype, counts=(1000, 1)):
    geometry, rows = AttentionShape(q_heads, kv_heads, dim, block, dtype), sum(counts)
    counts, lengths = np.array(counts), np.array(counts) + 2000
    tables = [new(*array.shape, dtype=torch.int32) for array in (*plan(geometry, counts, lengths), np.zeros(5000))]
    cache, rope = new(2, 20_000, kv_heads, block, dim, dtype=dtype), new(rows, dim, dtype=torch.float32)
    qkv, slots = new(rows, q_heads + 2 * kv_heads, dim, dtype=dtype), new(rows, dtype=torch.int32)
    q = ops.rope_cache(qkv, rope, rope, cache, slots, new(dim), new(dim), 1e-6, backend="triton")
    ops.paged_attention(q, cache, ops.PagedBatch(geometry, counts, lengths, *tables), backend="triton")
    if counts[0] > 1:
        windows = ops.WindowBatch.build(q, cache, [(0, rows, 5000, 4000, list(range(4000)))])
        ops.partial_attention(q, cache, windows, ops.Partial.blank(q), backend="triton")


def projections(hidden, qkv, attended, intermediate, rows):
    weight = lambda *shape: torch.nn.Parameter(new(*shape), requires_grad=False)  # noqa: E731
    x, scale = new(rows, hidden), weight(hidden)
    ops.norm_linear(x, x, scale, 1e-6, weight(qkv, hidden), backend="triton")
    update = ops.linear_parts(new(rows, attended), weight(hidden, attended), backend="triton")
    h, _ = ops.norm_linear(x, update, scale, 1e-6, weight(2 * intermediate, hidden), gated=True, backend="triton")
    update = ops.linear_parts(h, weight(hidden, intermediate), backend="triton")
    ops.add_rms_norm(x, update, scale, 1e-6, backend="triton")
    ops.linear(x, weight(151_936, hidden), backend="triton")


def training():
    x, weight, rope = new(8192, 4096).requires_grad_(), new(4096).requires_grad_(), new(8192, 128, dtype=torch.float32)
    h, total = ops.add_rms_norm(x, x, weight, 1e-6, backend="triton")
    y = ops.swiglu(h, total, backend="triton")
    q = ops.rope(y.view(8192, 32, 128), rope, rope, new(128), 1e-6, backend="triton")[None]
    ops.causal_attention(q, q[:, :, :8], q[:, :, :8], cu_seqlens=[0, 5, 8192], backend="triton").sum().backward()
    for rows, gated in ((256, False), (1024, True), (8192, False), (8192, True)):
        ops.linear(new(rows, 4096), new(4096, 4096), gated=gated, backend="exact")
    ops.logprobs(new(1024, 151_936).requires_grad_(), new(1024, dtype=torch.int64), backend="triton").sum().backward()


def sampling():
    logits, floats, ints = new(256, 151_936), new(256, dtype=torch.float32), new(256, dtype=torch.int32)
    seen, keys = new(256, 151_936, dtype=torch.int32), new(256, 2, dtype=torch.int32)
    for x in (logits, ops.penalize(logits, seen, ints, new(256, 3, dtype=torch.float32), backend="triton")):
        ops.sample(x, floats, keys, ops.cutoff(x, floats, ints, floats, floats, backend="triton"), backend="triton")


def hyper_connections(tokens, n, width, dtype=torch.bfloat16, phi_dtype=torch.bfloat16, apart=False):
    x, phi = new(tokens, n, width, dtype=dtype), new(n * width, n * (n + 2), dtype=phi_dtype)
    tensors = [t.requires_grad_() for t in (x, phi, new(n * (n + 2) + 3, dtype=torch.float32))]
    out = mhc.two_sublayers(*tensors, "triton")
    if apart:
        h_pre, h_post, h_res = mhc.coeffs(out, *tensors[1:], "triton")
        out = ops.mhc_post_res(out, ops.mhc_pre(out, h_pre, backend="triton"), h_post, h_res, backend="triton")
    out.sum().backward()


def mixture(tokens, train=True, lora=True):
    """Qwen3-30B-A3B."""
    ranks = {"gate_up": 16, "down": 16} if lora else {}
    shapes = (tokens, 128), (tokens, 2048), (128, 1536, 2048), (128, 2048, 768)
    logits, *tensors = (new(*shape).requires_grad_(train) for shape in shapes)
    factors = [t.requires_grad_(train) for t in moe.factors(tensors[2], ranks, torch.float32)]
    weights, ids = ops.moe_route(logits, 8, backend="triton")
    y = moe.with_lora(ranks)(*tensors, ids, weights, *factors, backend="triton")
    if train:
        y.sum().backward()


def recurrence(tokens, heads=12, train=True):
    """An RWKV-7 layer's kernels."""
    xs, h = (
        [new(tokens, heads, 64).requires_grad_(train) for _ in range(6)],
        new(tokens, heads * 64).requires_grad_(train),
    )
    vector, states = new(heads * 64), None if train else new(3, heads * 64)
    h = ops.squared_relu(ops.add_layer_norm(h, h, vector, vector, 1e-5, backend="triton")[0], backend="triton")
    batch = ops.StateBatch.build(xs[0], [1, tokens - 1], [2, 0], [False, True])
    h = ops.token_shift(h, [vector] * 6, batch, states, backend="triton")[0]
    log_w, k, a, b = ops.wkv7_inputs(*xs[:3], *[vector] * 4, backend="triton")
    inputs = h.view(k.shape), log_w, k, ops.value_residual(*xs[3:], vector, backend="triton"), a, b
    if train:
        y = ops.wkv7(*(x[None] for x in inputs), backend="triton")[0][0]
    else:
        y = ops.wkv7_slots(*inputs, new(3, heads, 64, 64, dtype=torch.float32), batch, backend="triton")
    y = ops.wkv7_output(y, *xs[:4], *[vector] * 3, 64e-5, backend="triton")
    if train:
        y.sum().backward()


def sparse_attention(tokens):
    q, chunking = new(tokens, 16, 64), Chunking(512, 3, 64)
    ops.moba(*[q[None].requires_grad_()] * 3, chunk_size=512, past_chunks=3, backend="triton").sum().backward()
    counts = np.array([1, tokens - 1])
    tables = [new(*table.shape, dtype=torch.int32) for table in chunk_plan(chunking, counts, counts + 3000, 16, 2)]
    batch = ops.ChunkBatch(chunking, counts, counts + 3000, new(5000, dtype=torch.int32), *tables)
    ops.paged_moba(
        q, q, q, new(2, 9000, 16, 64, 64), new(9000, 1, 16, 64, dtype=torch.float32), batch, backend="triton"
    )


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    constants = {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    return {
        "name": kernel.name,
        "dtype": next(iter(kernel.src.signature.values())),
        "constants": constants,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }


def main():
    triton.runtime.driver.set_active(Hopper(*map(int, sys.argv[1:])))
    with compile_only() as kernels:
        attention(16, 8, 128, 64, torch.bfloat16)  # Qwen3-0.6B
        attention(32, 8, 128, 64, torch.bfloat16, [1])  # Qwen3-8B
        attention(28, 4, 128, 16, torch.float16)  # Qwen2.5-7B
        attention(9, 3, 64, 64, torch.float32)  # SmolLM2
        attention(8, 8, 32, 256, torch.bfloat16)
        attention(16, 2, 256, 64, torch.bfloat16)
        for rows in (1, 16, 32, 64, 128, 256, 8192):
            projections(1024, 4096, 2048, 3072, rows)  # Qwen3-0.6B
            projections(4096, 6144, 4096, 12288, rows)  # Qwen3-8B
        training()
        sampling()
        hyper_connections(8192, 4, 4096, apart=True)
        hyper_connections(8192, 4, 4096, phi_dtype=torch.float16)
        hyper_connections(1, 4, 4096)
        for tokens in (1, 64, 1024):
            mixture(tokens, False, False)
        mixture(8192)
        recurrence(32768)
        recurrence(1000, train=False)
        sparse_attention(65536)
    with compile_only() as again:  # other lengths
        attention(16, 8, 128, 64, torch.bfloat16, [1, 17, 1, 16])
        for tokens in (16, 37, 3001):
            hyper_connections(tokens, 4, 4096)
            mixture(tokens // 5, False, False)
        mixture(3001)
        recurrence(1001)
        recurrence(37, train=False)
        sparse_attention(3001)
        for rows in (3, 17, 63, 101, 255, 1001):
            projections(1024, 4096, 2048, 3072, rows)
    recompiled = {id(kernel) for kernel in again} - {id(kernel) for kernel in kernels}
    print(json.dumps({"kernels": [describe(kernel) for kernel in kernels], "recompiled": len(recompiled)}))


if __name__ == "__main__":
    main()
