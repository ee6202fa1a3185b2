"""Running a scheduled step on the device, in two calls that do not wait for it: `forward`, and then `sample`."""

from collections.abc import Collection, Container
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...layers.residual import Sublayer
from ...layers.state import KVState, declared_states
from ...models import CausalLM
from ..cache.groups import Cache, group_states
from ..cache.lending import LendableGroup
from ..cache.memory import count_ring_pages, count_slots, resident_bytes
from ..cache.sequences import CachedSequences
from ..config import EngineConfig
from ..lora.pool import LoRAPool, PoolShape
from ..offload.groups import offload_paged_groups
from ..offload.sequences import OffloadedSequences
from ..sampling.readouts import Readouts, start_copy_to_host
from ..sampling.sampler import Sampler
from ..scheduling.request import Adapter
from ..scheduling.scheduler import Step
from ..weights import ModelFingerprint
from .graphs import DecodeGraph, DecodeGraphs, ModelOutputs
from .input_buffer import Arrays, InputBuffer
from .inputs import (
    DecoderInputs,
    input_capacity,
    make_batches,
    make_last_tokens,
    prepare_inputs,
    prune_last_layer,
    reserved_page_lists,
)
from .prompt_graphs import PromptBucket, PromptGraphs

Bucket = int | PromptBucket | None  # the rows of a decode graph, the size of a prompt graph, or None without a graph


@dataclass(frozen=True)
class ForwardPass:
    """A step whose forward pass is launched. It must be given to `ModelRunner.sample` before the next `forward`."""

    step: Step
    # `[len(step.sampling_chunks), vocabulary]`, or None if that is empty. A change in place is sampled from.
    logits: Tensor | None
    readouts: Readouts
    # The graphs whose first was replayed. It is None if the step had none, or needs more than their plain sampling.
    graph: DecodeGraph | None


@dataclass(frozen=True)
class PendingStep:
    """A step that is launched whole, and whose results are on their way to the host."""

    step: Step
    readouts: Readouts
    token_ids: Tensor | None
    done: torch.cuda.Event | None

    def wait(self) -> list[int]:
        """Wait for the device, and return the token of each sampling chunk, or -1 where its logits are not finite."""
        if self.done is not None:
            self.done.synchronize()
        return [] if self.token_ids is None else self.token_ids.tolist()


class ModelRunner:
    """The model with all that its steps need on the device. Its cache starts with the scratch page alone.

    `own_adapter` is the one with which a shared model starts, and for which the runner is warmed up.
    """

    def __init__(self, model: CausalLM, config: EngineConfig, own_adapter: Adapter | None = None) -> None:
        self.model = model
        self.own_adapter = own_adapter
        self.config = config
        self.device = model.device
        for module in model.modules():
            if isinstance(module, Sublayer):
                module.stack()
        self.model_is_unchanged = partial(ModelFingerprint.of(model).still_describes, model)
        self.ring_pages = 0  # with offload, the pages that the device holds
        self.cache = self._make_cache()
        self.inputs = InputBuffer(config.max_step_sequences, input_capacity(self.cache, config), self.device)
        self.sampler = Sampler(config.max_num_seqs, model.config.vocab_size, self.inputs, model.backend)
        self.graphs: DecodeGraphs | None = None
        self.prompt_graphs: PromptGraphs | None = None
        self.lora_pool: LoRAPool | None = None
        self.prunable_state: KVState | None = None  # that of the last layer, once steps may prune it
        self._reserved_inputs = reserved_page_lists(self.cache, config)

    @property
    def weight_bytes(self) -> int:
        """The memory of the model's weights, and of what else a program that shares them holds on the GPU."""
        return resident_bytes(self.config, self.model)

    @torch.no_grad()
    def forward(self, step: Step, use_graphs: bool = True) -> ForwardPass:
        """Upload a step's inputs, and launch the model as far as the logits from which tokens will be sampled."""
        lora_pool = self._lora_pool_for(step)
        readouts = Readouts(step, self.model, tempered=self.config.logprobs_mode == "tempered")
        bucket = self._bucket_for(step, readouts.hidden_layers) if use_graphs else None
        is_pruned = bucket is None and lora_pool is None and self._can_prune(step, readouts)
        eager_sampling_arrays = self.sampler.filter_and_penalty_arrays(step) | _sampling_rows(step, is_pruned)
        inputs = self.upload_step(step, bucket, lora_pool, eager_sampling_arrays | readouts.arrays, is_pruned)
        self.cache.copy(step.page_copies, step.slot_copies)

        graph = None
        hidden_states = readouts.receive_hidden_states(self.inputs)
        if bucket is None:
            outputs = self.run_decoder(inputs, readouts.hidden_layers, hidden_states)
        elif isinstance(bucket, PromptBucket):
            outputs = self._run_prompt_bucket(bucket, inputs, has_adapters=lora_pool is not None)
        else:
            outputs, graph = self._run_decode_bucket(bucket, inputs, lora_pool)
        logits = self._sampling_logits(step, outputs)
        for layer in readouts.hidden_layers - hidden_states.keys():  # a graph has left them on the device
            hidden_states[layer] = outputs.layer_inputs[layer]
        readouts.launch_for_prompts(outputs.hidden, self.inputs)
        if eager_sampling_arrays:  # the sampling graph takes every row, and has no filters or penalties
            graph = None
        return ForwardPass(step, logits, readouts, graph)

    @torch.no_grad()
    def sample(self, forward: ForwardPass) -> PendingStep:
        """Launch the sampling of a forward pass's tokens, and the copy of its results to the host."""
        host_token_ids = None
        if forward.logits is not None:
            if forward.graph is None:
                token_ids = self.sampler.sample(forward.logits, forward.step.new_to_sampler)
            else:
                forward.graph.sampling.replay()
                token_ids = forward.graph.token_ids[: len(forward.logits)]
            host_token_ids = start_copy_to_host(token_ids)
            forward.readouts.launch_for_sampled_tokens(forward.logits, self.inputs)
        done = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        return PendingStep(forward.step, forward.readouts, host_token_ids, done)

    def upload_step(
        self, step: Step, bucket: Bucket, lora_pool: LoRAPool | None, last_arrays: Arrays, is_pruned: bool = False
    ) -> DecoderInputs:
        """Upload a step, padded to its bucket if it has one. No graph may read `last_arrays`.

        If `is_pruned`, the decoder will return only the last row of each chunk.
        """
        rows, max_sequences = bucket if isinstance(bucket, PromptBucket) else (bucket or step.num_tokens, None)
        padding = rows - step.num_tokens
        inputs = prepare_inputs(step.chunks, padding, self.cache, self.inputs.arrays_start, max_sequences)
        if is_pruned:
            assert self.prunable_state is not None
            inputs = prune_last_layer(inputs, self.prunable_state, self.cache)
        if lora_pool is not None:
            inputs.arrays["lora_slots"] = lora_pool.slots_of_rows(step.chunks, padding)
        if isinstance(bucket, int):  # its graphs include sampling
            self.upload(inputs, self.sampler.basic_arrays(step, bucket), last_arrays)
        else:
            self.upload(inputs, {}, self.sampler.basic_arrays(step, len(step.sampling_chunks)) | last_arrays)
        return inputs

    def upload(self, inputs: DecoderInputs, sampler_arrays: Arrays, last_arrays: Arrays) -> None:
        """Arrays of fixed sizes go before the lists of pages, so a graph's addresses depend on its bucket alone."""
        self.inputs.upload(inputs.arrays | sampler_arrays | inputs.page_lists | last_arrays, self._reserved_inputs)

    @torch.no_grad()
    def run_decoder(
        self, inputs: DecoderInputs, hidden_layers: Container[int], layer_inputs: dict[int, Tensor] | None = None
    ) -> ModelOutputs:
        """Launch the decoder on inputs that are uploaded.

        The hidden states numbered in `hidden_layers` are stored in `layer_inputs`, by default a new dict, as they come.
        """
        sequences_class = OffloadedSequences if self.config.enable_cpu_offload else CachedSequences
        sequences = sequences_class(
            cache=self.cache,
            positions=self.inputs["positions"],
            backend=self.model.op_backend,
            plans=dict(zip(self.cache.groups, inputs.plans, strict=True)),
            batches=make_batches(inputs, self.inputs, self.cache),
        )
        last_tokens = None
        if inputs.last_tokens_plan is not None:
            assert self.prunable_state is not None
            last_tokens = make_last_tokens(inputs.last_tokens_plan, self.prunable_state, self.inputs, sequences)
        layer_inputs = {} if layer_inputs is None else layer_inputs
        with self._adapters_applied():
            token_ids = self.inputs.data.index_select(0, self.inputs["token_places"])
            hidden = self.model.model(token_ids, sequences, hidden_layers, layer_inputs, last_layer_seqs=last_tokens)
        return ModelOutputs(hidden, layer_inputs)

    @torch.no_grad()
    def run_decode_step(self, inputs: DecoderInputs) -> ModelOutputs:
        """Launch what a forward graph holds: the decoder with all its hidden states, and the head on every row."""
        outputs = self.run_decoder(inputs, range(self.model.config.num_hidden_layers + 1))
        return outputs._replace(logits=self.model.logits(outputs.hidden))

    @torch.no_grad()
    def capture(self, graphs: DecodeGraphs, bucket: int, inputs: DecoderInputs) -> None:
        """Record the graphs of a bucket, whose inputs are uploaded and whose kernels have run before."""
        graphs.capture(bucket, partial(self.run_decode_step, inputs), self.sampler.sample_unfiltered)

    def load_adapters(self, needed: list[Adapter]) -> LoRAPool:
        """Return a pool with these adapters. If they do not fit the one that there is, a new one replaces it."""
        if self.lora_pool is None or not self.lora_pool.try_load(needed):
            loaded = {} if self.lora_pool is None else self.lora_pool.slots
            earlier = [adapter for adapter in reversed(loaded) if not adapter.superseded]
            kept = list(dict.fromkeys([*needed, *earlier]))[: self.config.max_loras]
            self.drop_adapters()
            self.lora_pool = LoRAPool(
                self.model, PoolShape.holding(kept, self.model, self.config), self.config.max_loras
            )
            self.lora_pool.try_load(kept)
        return self.lora_pool

    def drop_adapters(self) -> None:
        """Free the adapters on the device, and the graphs that were captured with them."""
        if self.lora_pool is not None and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # one of its graphs may be running
        self.lora_pool = None
        if self.prompt_graphs is not None:
            self.prompt_graphs.drop_graphs_with_adapters()

    def _make_cache(self) -> Cache:
        settings = self.config.cache_settings(self.model.dtype, self.model.exact)
        groups = group_states(declared_states(self.model), settings, self.device)
        if self.config.shares_model:
            groups = [LendableGroup(group) for group in groups]
        cache = Cache(groups)
        num_slots = self.config.max_num_seqs
        if cache.slot_groups:
            num_slots = count_slots(self.config, cache.slot_bytes, cache.page_kinds, self.device, self.weight_bytes)
        if self.config.enable_cpu_offload:
            self.ring_pages = count_ring_pages(self.config, cache.page_bytes, self.device)
            cache = Cache(offload_paged_groups(groups, self.ring_pages))
        cache.allocate_slots(num_slots)
        cache.allocate_pages(0)
        return cache

    def _bucket_for(self, step: Step, hidden_layers: Collection[int]) -> Bucket:
        """Return the bucket whose graph can run the step. A prompt graph keeps no hidden states but the last."""
        if step.is_decode:
            return None if self.graphs is None else self.graphs.bucket_for(step.num_tokens)
        if self.prompt_graphs is None or any(layer != self.model.config.num_hidden_layers for layer in hidden_layers):
            return None
        return self.prompt_graphs.bucket_for(step)

    def _can_prune(self, step: Step, readouts: Readouts) -> bool:
        """Return whether the last layer may skip all but each chunk's last token, as no readout or hook sees them."""
        if self.prunable_state is None or step.is_decode or readouts.needs_every_row:
            return False
        return self.model_is_unchanged()

    def _run_prompt_bucket(self, bucket: PromptBucket, inputs: DecoderInputs, has_adapters: bool) -> ModelOutputs:
        assert self.prompt_graphs is not None
        hidden = self.prompt_graphs.run(bucket, has_adapters, lambda: self.run_decoder(inputs, hidden_layers=()).hidden)
        return ModelOutputs(hidden, {self.model.config.num_hidden_layers: hidden})

    def _run_decode_bucket(
        self, bucket: int, inputs: DecoderInputs, lora_pool: LoRAPool | None
    ) -> tuple[ModelOutputs, DecodeGraph | None]:
        """Replay the bucket's forward graph. One that the warm-up left out is captured when a step first needs it."""
        graphs = self.graphs if lora_pool is None else lora_pool.graphs
        assert graphs is not None
        if bucket in graphs:
            graph = graphs[bucket]
            graph.forward.replay()
            return graph.outputs, graph
        outputs = self.run_decode_step(inputs)  # this loads the kernels, and the capture runs nothing
        if self.model_is_unchanged():
            self.capture(graphs, bucket, inputs)
        return outputs, None

    def _sampling_logits(self, step: Step, outputs: ModelOutputs) -> Tensor | None:
        """Return the logits of the last row of each sampling chunk."""
        if not step.sampling_chunks:
            return None
        rows = self.inputs["sampling_rows"] if "sampling_rows" in self.inputs else slice(len(step.sampling_chunks))
        return self.model.logits(outputs.hidden[rows]) if outputs.logits is None else outputs.logits[rows]

    def _adapters_applied(self) -> AbstractContextManager[None]:
        if self.lora_pool is None or "lora_slots" not in self.inputs:
            return nullcontext()
        return self.lora_pool.applied(self.inputs["lora_slots"])

    def _lora_pool_for(self, step: Step) -> LoRAPool | None:
        """Return a pool with the step's adapters, or None if it has none."""
        adapters = dict.fromkeys(chunk.sequence.request.lora for chunk in step.chunks)
        needed = [adapter for adapter in adapters if adapter is not None]
        return self.load_adapters(needed) if needed else None


def _sampling_rows(step: Step, is_pruned: bool) -> Arrays:
    """Return the decoder's rows from which tokens are sampled, as an array to upload, unless those are all its rows."""
    num_rows = len(step.chunks) if is_pruned else step.num_tokens
    if len(step.sampling_chunks) == num_rows:
        return {}
    last_rows = np.cumsum([1 if is_pruned else chunk.size for chunk in step.chunks]) - 1
    return {"sampling_rows": last_rows[np.array([chunk.samples for chunk in step.chunks])]}
