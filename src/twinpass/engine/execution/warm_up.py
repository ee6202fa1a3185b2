"""Readying a runner: compile its kernels, size its cache, capture its graphs."""

from array import array
from functools import partial

import torch
from torch import nn

from ...layers.moe import Experts
from ...models import CausalLM
from ..cache.memory import host_pages, pool_pages
from ..config import EngineConfig
from ..sampling.params import SamplingParams
from ..scheduling.request import Request
from ..scheduling.scheduler import Chunk, Step
from .graphs import LARGEST, Graphs, buckets
from .runner import ModelRunner

_PLAIN, _FILTERED = SamplingParams(), SamplingParams(top_k=1)
_PENALIZED = SamplingParams(repetition_penalty=2)
_EVERYTHING = SamplingParams(top_k=1, repetition_penalty=2, logprobs=0, prompt_logprobs=0)


def start(model: CausalLM, limits: EngineConfig, use_graphs: bool, compiled: bool) -> ModelRunner:
    runner = ModelRunner(model, limits)
    runner.allocate(measure(runner, limits, use_graphs, compiled))
    if use_graphs:
        runner.graphs = _capture(runner, limits)
    return runner


def measure(runner: ModelRunner, limits: EngineConfig, use_graphs: bool, compiled: bool) -> int:
    """Compile the kernels, and find how many pages the cache may have."""
    model, device = runner.model, runner.device
    if device.type == "cuda" and model.backend == "triton" and not compiled:
        _compile(runner, limits)
    if limits.offload:
        return host_pages(limits, runner.cache.page_bytes)
    held = working = 0
    if device.type == "cuda":
        held = sum(p.nbytes for p in model.parameters()) + runner.sampler.seen.nbytes + runner.staging.buffer.nbytes
        held += runner.states.nbytes
        working = _working_memory(runner, limits, use_graphs)
    return pool_pages(limits, runner.cache.page_bytes, device, held, working)


def _compile(runner: ModelRunner, limits: EngineConfig) -> None:
    """Compile, in parallel, every kernel that a step can launch. Launch sizes change only at powers of two."""
    from ...ops.runtime.launch import compile_only, load_kernels

    decoder = runner.model.model
    layers = decoder.layers
    # The first layer has no residual to add, and the rest are alike if their parameters are.
    kinds = {tuple(name for name, _ in layer.named_parameters()): layer for layer in layers[1:]}
    varied = runner.model.exact or any(isinstance(module, Experts) for module in decoder.modules())
    rows = [1 << power for power in range(max(LARGEST, limits.step_tokens * varied).bit_length() + 1)]
    sizes = dict.fromkeys((min(n, limits.step_tokens), min(n, limits.step_samples)) for n in rows)
    steps = [_rehearsal(runner, limits, tokens, samples, _PLAIN) for tokens, samples in sizes]
    steps.append(_rehearsal(runner, limits, min(3, limits.step_tokens), min(2, limits.step_samples), _PLAIN))  # mixed
    if runner.needs.recurrent:  # a long sequence is scanned in pieces
        steps.append(_rehearsal(runner, limits, limits.step_tokens, 1, _PLAIN))
    steps += [_rehearsal(runner, limits, 1, 1, params) for params in (_FILTERED, _PENALIZED, _EVERYTHING)]
    try:
        decoder.layers = nn.ModuleList([layers[0], *kinds.values()])
        with compile_only() as kernels:
            for step in steps:
                runner.launch(step).wait()
    finally:
        decoder.layers = layers
    load_kernels(kernels)


def _working_memory(runner: ModelRunner, limits: EngineConfig, use_graphs: bool) -> int:
    """Measured on the largest step, plus the hidden states and logits that a step and the graphs may keep."""
    model, device = runner.model, runner.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    for samples in {limits.step_samples, 1 if runner.needs.chunking else limits.step_samples}:  # MoBA needs long ones
        runner.launch(_rehearsal(runner, limits, limits.step_tokens, samples, _PLAIN)).wait()
    step = torch.cuda.max_memory_allocated(device) - before
    captured = sum(buckets(limits.step_samples)) if use_graphs else 0
    hidden = (limits.step_tokens + captured) * (model.config.num_hidden_layers + 1) * model.config.hidden_size
    kept = (hidden * (model.model.streams or 1) + captured * runner.vocab) * model.dtype.itemsize
    scored = max(limits.step_samples, min(model.rows_at_once, limits.step_tokens))
    return step + kept + scored * runner.vocab * 3 * max(model.dtype.itemsize, 4)


def _capture(runner: ModelRunner, limits: EngineConfig) -> Graphs:
    graphs = Graphs()
    for size in reversed(buckets(limits.step_samples)):  # largest first, so that the rest reuse its memory
        step = _rehearsal(runner, limits, size, size, _PLAIN)
        runner.launch(step).wait()  # loads the kernels
        graphs.capture(size, partial(runner.decode_and_draw, runner.stage(step, size, {})))
    return graphs


def _rehearsal(runner: ModelRunner, limits: EngineConfig, tokens: int, samples: int, params: SamplingParams) -> Step:
    """A step of up to `tokens` tokens that touches no page but the scratch page."""
    step = Step()
    for index in range(samples):
        size = min(tokens // samples + (index < tokens % samples), limits.max_model_len)
        sample = Request([0] * size, params, limit=size + 1, seed=0).samples[0]
        sample.seat, sample.pages = index, array("i", [runner.cache.pages] * -(-size // limits.page_tokens))
        step.chunks.append(Chunk(sample, 0, size, True, -1))
        step.tokens += size
    step.draws = step.chunks
    return step
