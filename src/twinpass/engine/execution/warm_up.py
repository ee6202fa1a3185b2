"""Readying a runner, by running made-up steps: compile its kernels, size its cache and capture its graphs."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ...layers.moe import Experts
from ...layers.quantized import quantized_weights
from ...models import CausalLM
from ...ops.fp8 import sizes as fp8_sizes
from ...ops.matmul import sizes as matmul_sizes
from ...ops.quantized import sizes as quantized_sizes
from ..cache.last_tokens import prunable_state
from ..cache.memory import MemoryUse, count_device_pages, count_host_pages
from ..cache.pool_sizes import PoolSizes
from ..config import EngineConfig
from ..sampling.params import SamplingParams
from ..scheduling.request import Adapter, Request
from ..scheduling.scheduler import Chunk, Step
from .distinct_layers import distinct_layers
from .graphs import LARGEST_BUCKET, DecodeGraphs, bucket_sizes
from .prompt_graphs import PromptGraphs, token_buckets
from .runner import ModelRunner

_PLAIN = SamplingParams()
_SCORES_PROMPT = SamplingParams(prompt_logprobs=0)
_BLANK_ADAPTER = Adapter(key=b"", factors={})  # with `max_lora_rank`, its pool is as large as any other
# Between them, these launch every kernel of the sampler and the readouts.
_SAMPLING_VARIANTS = (
    SamplingParams(top_k=1),
    SamplingParams(repetition_penalty=2),
    SamplingParams(top_k=1, repetition_penalty=2, logprobs=0, prompt_logprobs=0),
)


def start_runner(
    model: CausalLM,
    config: EngineConfig,
    *,
    use_graphs: bool,
    compile_kernels: bool,
    own_adapter: Adapter | None = None,
) -> ModelRunner:
    """Return a runner that is ready to serve: with `own_adapter` if that is given, and otherwise without one."""
    runner = ModelRunner(model, config, own_adapter)
    runner.cache.allocate_pages(warm_up(runner, use_graphs=use_graphs, compile_kernels=compile_kernels))
    if use_graphs and config.shares_model:
        _capture_graphs_by_running(runner)
    elif use_graphs:
        runner.graphs = _capture_graphs(runner)
    if use_graphs and _can_graph_prompts(runner):
        start_prompt_graphs(runner)
    # Pruning starts only now, since the made-up steps must run every layer whole. `LastTokens` reads pages on the
    # device, so it cannot serve an offloaded cache.
    if not config.enable_cpu_offload:
        runner.prunable_state = prunable_state(model)
    return runner


def warm_up(runner: ModelRunner, *, use_graphs: bool, compile_kernels: bool) -> PoolSizes:
    """Compile the kernels, run the largest step, and return how many pages each paged group may then have."""
    cache = runner.cache
    on_gpu = runner.device.type == "cuda"
    if compile_kernels and on_gpu and runner.model.backend == "triton":
        _compile_kernels(runner)
    use = MemoryUse()
    if on_gpu and not runner.config.enable_cpu_offload:
        use = MemoryUse(
            resident=runner.weight_bytes + runner.sampler.token_counts.nbytes + runner.inputs.data.nbytes,
            slots=cache.slot_bytes * (cache.num_slots + 1),
            peak_step=_peak_step_bytes(runner, use_graphs),
        )
    runner.drop_adapters()
    if runner.config.enable_cpu_offload:
        return (count_host_pages(runner.config, cache.page_bytes),) * len(cache.paged_groups)
    if not cache.paged_groups:
        return ()
    return count_device_pages(runner.config, cache.page_kinds, runner.device, use)


def dummy_step(
    runner: ModelRunner, tokens: int, sequences: int, params: SamplingParams = _PLAIN, lora: Adapter | None = None
) -> Step:
    """Return a step of up to `tokens` tokens in `sequences` new sequences, all in the scratch page."""
    config = runner.config
    step = Step()
    base_size, num_longer = divmod(tokens, sequences)
    for index in range(sequences):
        size = min(base_size + 1 if index < num_longer else base_size, config.max_model_len)
        sequence = Request([0] * size, params, max_len=size + 1, seed=0, lora=lora).sequences[0]
        sequence.sampler_row = index
        sequence.state_slot = index
        num_pages = -(-size // config.block_size)
        sequence.page_tables = [array("i", [group.num_units]) * num_pages for group in runner.cache.paged_groups]
        step.chunks.append(Chunk(sequence, start=0, size=size, samples=True, pending_row=-1))
        step.num_tokens += size
    step.sampling_chunks = step.chunks
    return step


def start_prompt_graphs(runner: ModelRunner) -> None:
    """Give the runner prompt graphs, and capture the largest, whose memory those that come later reuse."""
    runner.prompt_graphs = PromptGraphs(runner.model, runner.config, runner.model_is_unchanged)
    tokens = runner.prompt_graphs.max_tokens
    sequences = min(runner.config.max_step_sequences, tokens // 2)
    _run(runner, dummy_step(runner, tokens, sequences, lora=runner.own_adapter))


def _can_graph_prompts(runner: ModelRunner) -> bool:
    return runner.config.max_step_tokens > 1 and all(group.spec.can_graph_prompts for group in runner.cache.groups)


def _run(runner: ModelRunner, step: Step) -> None:
    runner.sample(runner.forward(step)).wait()


def _compile_kernels(runner: ModelRunner) -> None:
    """Compile, in parallel, every kernel that a step can launch."""
    from ...ops.runtime.launch import compile_only, load_kernels

    steps = _steps_to_compile(runner)
    try:
        if runner.own_adapter is not None:
            runner.load_adapters([runner.own_adapter])  # while every layer has the number that its factors name
        with _distinct_layers_only(runner), compile_only() as kernels:
            for step in steps:
                _run(runner, step)
            load_kernels(kernels)  # This begins with those that are ready, while the slowest still compile.
    finally:
        runner.drop_adapters()  # they were for those few layers


@contextmanager
def _distinct_layers_only(runner: ModelRunner) -> Iterator[None]:
    """Inside this context the decoder has only as many layers as it needs to launch each of its kernels."""
    decoder = runner.model.model
    all_layers = decoder.layers
    try:
        decoder.layers = nn.ModuleList(distinct_layers(list(all_layers)))
        yield
    finally:
        decoder.layers = all_layers


def _steps_to_compile(runner: ModelRunner) -> list[Step]:
    """Return steps that between them take every launch size. Most change only at powers of two."""
    max_tokens = runner.config.max_step_tokens
    max_sequences = runner.config.max_step_sequences
    # The powers of two go one past `largest`, which RoPE's sizes for long prompts need. Larger ones matter only for
    # products that are exact or belong to experts or adapters.
    largest = LARGEST_BUCKET
    has_experts = any(isinstance(module, Experts) for module in runner.model.modules())
    if runner.model.exact or has_experts or _has_adapters(runner):
        largest = max(largest, max_tokens)
    row_counts = [1 << power for power in range(largest.bit_length() + 1)]
    row_counts += matmul_sizes.ROW_COUNTS_TO_COMPILE
    if quantized_weights(runner.model):
        row_counts += [*quantized_sizes.ROW_COUNTS_TO_COMPILE, *fp8_sizes.ROW_COUNTS_TO_COMPILE]
    # Prefill beside decode comes first, because its attention kernel takes the longest to compile.
    sizes = {(min(3, max_tokens), min(2, max_sequences)): None}
    sizes |= dict.fromkeys((min(rows, max_tokens), min(rows, max_sequences)) for rows in row_counts)
    steps = [
        dummy_step(runner, tokens, sequences, lora=lora)
        for lora in _adapter_variants(runner)
        for tokens, sequences in sizes
    ]
    if _needs_long_sequence(runner):
        steps.append(dummy_step(runner, max_tokens, 1, lora=runner.own_adapter))
    # Scoring a prompt can give the head more rows than a step has sequences. The last token is not scored.
    max_scored_rows = min(runner.model.rows_at_once, max_tokens - 1, LARGEST_BUCKET)
    head_rows = {min(rows, max_scored_rows) for rows in row_counts}
    scoring_sizes = [rows + 1 for rows in sorted(head_rows) if rows > max_sequences]
    steps += [dummy_step(runner, tokens, 1, _SCORES_PROMPT, runner.own_adapter) for tokens in scoring_sizes]
    return steps + [dummy_step(runner, 1, 1, params, runner.own_adapter) for params in _SAMPLING_VARIANTS]


def _adapter_variants(runner: ModelRunner) -> list[Adapter | None]:
    """Return the adapters with which to warm up: the model's own, or none and, if room is kept for one, a blank one."""
    if runner.own_adapter is not None:
        return [runner.own_adapter]
    return [None] if runner.config.max_lora_rank is None else [None, _BLANK_ADAPTER]


def _has_adapters(runner: ModelRunner) -> bool:
    return _adapter_variants(runner) != [None]


def _needs_long_sequence(runner: ModelRunner) -> bool:
    return any(group.spec.warm_up_with_long_sequence for group in runner.cache.groups)


def _peak_step_bytes(runner: ModelRunner, use_graphs: bool) -> int:
    """Return the memory of the adapters, of the graphs and of the largest step, whose decoder is measured."""
    model = runner.model
    config = runner.config
    torch.cuda.reset_peak_memory_stats(runner.device)
    before = torch.cuda.memory_allocated(runner.device)
    for lora in _adapter_variants(runner):
        _run(runner, dummy_step(runner, config.max_step_tokens, config.max_step_sequences, lora=lora))
    if _needs_long_sequence(runner) and runner.cache.paged_groups:
        _run(runner, dummy_step(runner, config.max_step_tokens, 1, lora=runner.own_adapter))
    after = torch.cuda.memory_allocated(runner.device)
    adapter_bytes = max(after - before, 0)
    decoder_bytes = torch.cuda.max_memory_allocated(runner.device) - after

    # Logprobs are taken after the decoder has finished, so they reuse its memory.
    scored_rows = max(config.max_step_sequences, min(model.rows_at_once, config.max_step_tokens))
    scoring_bytes = 3 * scored_rows * model.config.vocab_size * max(model.dtype.itemsize, 4)  # logits and two copies
    hidden_row_bytes = model.config.hidden_size * (model.model.streams or 1) * model.dtype.itemsize
    hidden_bytes = 2 * config.max_step_tokens * hidden_row_bytes  # one layer's states, and the rows that are wanted
    step_bytes = max(decoder_bytes, scoring_bytes) + hidden_bytes
    return adapter_bytes + step_bytes + (_graph_bytes(runner, decoder_bytes, hidden_row_bytes) if use_graphs else 0)


def _graph_bytes(runner: ModelRunner, decoder_bytes: int, hidden_row_bytes: int) -> int:
    """Return the memory that the graphs keep, given what the largest step's decoder and one hidden state take."""
    model = runner.model
    config = runner.config
    # Graphs with adapters are captured in any order, so one may not find room where an earlier and smaller one was.
    buckets = bucket_sizes(config.max_step_sequences)
    decode_rows = max(buckets) + (0 if config.max_lora_rank is None else sum(buckets))
    logits_row_bytes = model.config.vocab_size * model.dtype.itemsize
    decode_bytes = decode_rows * ((model.config.num_hidden_layers + 1) * hidden_row_bytes + logits_row_bytes)
    # A quantised product may decode its whole weight first. That memory does not shrink with the rows, and each pool
    # of graphs keeps its own, so it is measured.
    is_quantized = bool(quantized_weights(model))
    if is_quantized:
        for lora in _adapter_variants(runner):
            decode_bytes += _measure_step(runner, dummy_step(runner, max(buckets), max(buckets), lora=lora))
    if not _can_graph_prompts(runner):
        return decode_bytes
    prompt_tokens = token_buckets(model, config)[-1]
    prompt_bytes = prompt_tokens * (decoder_bytes // config.max_step_tokens)
    if is_quantized:
        sequences = min(config.max_step_sequences, prompt_tokens // 2)
        step = dummy_step(runner, prompt_tokens, sequences, lora=_adapter_variants(runner)[-1])
        prompt_bytes = _measure_step(runner, step)
    return decode_bytes + prompt_bytes + prompt_tokens * hidden_row_bytes


def _measure_step(runner: ModelRunner, step: Step) -> int:
    """Run a step, and return the most memory that it needs for a while."""
    torch.cuda.reset_peak_memory_stats(runner.device)
    _run(runner, step)
    return torch.cuda.max_memory_allocated(runner.device) - torch.cuda.memory_allocated(runner.device)


def _capture_graphs(runner: ModelRunner) -> DecodeGraphs:
    # The largest goes first, so that the rest reuse its memory.
    buckets = reversed(bucket_sizes(runner.config.max_step_sequences))
    steps = {bucket: dummy_step(runner, bucket, bucket) for bucket in buckets}
    with _distinct_layers_only(runner):
        for step in steps.values():
            _run(runner, step)  # this loads the kernels
    graphs = DecodeGraphs()
    for bucket, step in steps.items():
        runner.capture(graphs, bucket, runner.upload_step(step, bucket, lora_pool=None, last_arrays={}))
    return graphs


def _capture_graphs_by_running(runner: ModelRunner) -> None:
    """Run a step of each bucket on the whole model, with its own adapter, which captures it unless it has hooks."""
    buckets = bucket_sizes(runner.config.max_step_sequences)
    runner.graphs = DecodeGraphs(buckets)
    for bucket in reversed(buckets):
        _run(runner, dummy_step(runner, bucket, bucket, lora=runner.own_adapter))
