"""Running a scheduled step on the device, without waiting for it."""

from collections.abc import Container
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...layers.residual import Sublayer
from ...models import CausalLM
from ..cache.groups import KVCache, StateSlots
from ..cache.memory import check_slots, ring_pages
from ..config import EngineConfig
from ..lora.pool import Bank
from ..needs import Needs
from ..offload.host import HostCache
from ..offload.ring import Ring
from ..offload.sequences import Offloaded
from ..sampling.readouts import Readouts, to_host
from ..sampling.sampler import Sampler
from ..scheduling.request import TokenSequence
from ..scheduling.scheduler import Step
from .graphs import Graphs, Outputs
from .inputs import Inputs, decoder_inputs, sequences, staging_size
from .staging import Arrays, Staging


@dataclass
class Launched:
    step: Step
    readouts: Readouts
    tokens: Tensor | None
    done: torch.cuda.Event | None

    def wait(self) -> list[int]:
        """The step's draws."""
        if self.done is not None:
            self.done.synchronize()
        return [] if self.tokens is None else self.tokens.tolist()


class ModelRunner:
    """Starts with a cache of no pages but the scratch page, which is enough to measure a step."""

    def __init__(self, model: CausalLM, limits: EngineConfig) -> None:
        self.model, self.device, self.vocab = model, model.device, model.config.vocab_size
        for module in model.modules():
            if isinstance(module, Sublayer):
                module.stack()
        self.needs = Needs.of(model, limits)
        if self.needs.recurrent:
            check_slots(limits, StateSlots(self.needs, 0, self.device).nbytes, self.device)
        self.states = StateSlots(self.needs, limits.max_num_seqs, self.device)
        self.staging = Staging(limits.step_samples, staging_size(self.needs, limits), self.device)
        self.sampler = Sampler(limits.max_num_seqs, self.vocab, self.device, model.backend)
        self.graphs: Graphs | None = None
        self.bank: Bank | None = None
        self._max_loras, self._tempered = limits.max_loras, limits.logprobs_mode == "tempered"
        self.cache, self.ring = KVCache(self.needs, 0, self.device), None
        if limits.offload:
            pages = ring_pages(limits, self.cache.page_bytes, self.device)
            self.ring = Ring(self.needs.geometry, len(self.needs.paged), pages, self.device)
            self.allocate(0)

    def allocate(self, pages: int) -> None:
        needs, ring = self.needs, self.ring
        self.cache = KVCache(needs, pages, self.device) if ring is None else HostCache(needs, pages, ring)

    @torch.no_grad()
    def launch(self, step: Step, use_graphs: bool = True) -> Launched:
        graphs = self.graphs if use_graphs and step.tokens == len(step.chunks) else None
        bucket = graphs.bucket(step.tokens) if graphs is not None else None
        bank = self._bank_for(step)
        readouts, staged, draws = Readouts(step, self.model, self._tempered), self.staging, len(step.draws)
        further = self.sampler.further_inputs(step)
        if draws < step.tokens:
            last_rows = np.cumsum([chunk.size for chunk in step.chunks]) - 1
            further["draw_rows"] = last_rows[np.array([chunk.draws for chunk in step.chunks])]
        inputs = self.stage(step, bucket, further | readouts.arrays, bank)
        self.cache.copy(step.copies)
        self.states.copy(step.forks)
        tokens = logits = drawn = None
        if graphs is not None and bucket is not None:
            graphs = graphs if bank is None or bank.graphs is None else bank.graphs
            if bucket in graphs:
                hidden, tapped, logits, drawn = graphs.replay(bucket)
            else:  # this step loads the kernels, and the capture runs nothing
                hidden, tapped, logits, drawn = self.decode_and_draw(inputs)
                graphs.capture(bucket, partial(self.decode_and_draw, inputs))
        else:
            hidden, tapped = self.decode(inputs, readouts.layers)
        if draws:
            if logits is None or drawn is None or further:
                rows = staged["draw_rows"] if "draw_rows" in staged else slice(draws)
                logits = self.model.logits(hidden[rows]) if logits is None else logits[rows]
                drawn = self._draw(step.seated, logits)
            tokens = to_host(drawn[:draws])
            readouts.read_draws(logits, staged.buffer, staged)
        readouts.read_rows(hidden, tapped, staged)
        done = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        return Launched(step, readouts, tokens, done)

    def stage(self, step: Step, bucket: int | None, further: Arrays, bank: Bank | None = None) -> Inputs:
        """All that a graph reads comes before the list of pages, so its addresses depend on the bucket alone."""
        padding = 0 if bucket is None else bucket - step.tokens
        inputs = decoder_inputs(
            step.chunks, padding, self.needs, self.cache.pages, self.states.seats, self.staging.start
        )
        plain = self.sampler.plain_inputs(step, bucket or len(step.draws))
        adapters = {} if bank is None else {"adapters": bank.rows(step.chunks, padding)}
        self.staging.upload(inputs.arrays | plain | adapters | {"pages": inputs.pages} | further)
        return inputs

    @torch.no_grad()
    def decode(self, inputs: Inputs, layers: Container[int]) -> tuple[Tensor, dict[int, Tensor]]:
        """The decoder on inputs that are already staged."""
        staged = self.staging
        seqs = sequences(inputs, staged, self.needs, self.cache, self.states, self.model.op_backend)
        seqs = seqs if self.ring is None else Offloaded(**vars(seqs), inputs=inputs)
        tapped: dict[int, Tensor] = {}
        with self.bank.applied(staged["adapters"]) if self.bank and "adapters" in staged else nullcontext():
            return self.model.model(staged.buffer.index_select(0, staged["sources"]), seqs, layers, tapped), tapped

    @torch.no_grad()
    def decode_and_draw(self, inputs: Inputs) -> Outputs:
        """What a graph holds."""
        hidden, tapped = self.decode(inputs, range(self.model.config.num_hidden_layers + 1))
        logits = self.model.logits(hidden)
        return Outputs(hidden, tapped, logits, self._draw([], logits))

    def drop_adapters(self) -> None:
        if self.bank is not None and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # one of its graphs may be running
        self.bank = None

    def _bank_for(self, step: Step) -> Bank | None:
        """A new adapter makes a new bank, which keeps earlier ones while there is room."""
        needed = list(filter(None, dict.fromkeys(chunk.sample.request.lora for chunk in step.chunks)))
        if not needed:
            return None
        if self.bank is None or not all(adapter in self.bank.slots for adapter in needed):
            earlier = [adapter for adapter in self.bank.slots if not adapter.superseded] if self.bank else []
            self.drop_adapters()
            self.bank = Bank(self.model, list(dict.fromkeys([*needed, *earlier]))[: self._max_loras])
        return self.bank

    def _draw(self, seated: list[TokenSequence], logits: Tensor) -> Tensor:
        drawn = self.sampler.draw(seated, logits, self.staging)
        # The next step embeds these before the host has seen a -1 among them.
        torch.clamp(drawn, 0, self.vocab - 1, out=self.staging.buffer[: len(drawn)])
        return drawn
