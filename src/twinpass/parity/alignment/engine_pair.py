"""An `LLM` as the candidate, and a module that maps token ids to logits as its reference.

The engine batches, chunks and preempts its requests as it likes, and the reference runs each sequence whole. To match
their tensors, every token that is fed to a model has a fixed row: the sequences lie end to end, each without its last
token, which is sampled but never fed.
"""

import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.llm import LLM
from ...engine.outputs import RequestOutput
from ...engine.sampling.params import SamplingParams
from ...engine.scheduling.scheduler import Step
from ...ops.runtime.backend import wide
from ...ops.runtime.private import torch_function_disabled
from ..common.choices import ChoiceHook, ChoiceKey, TopKChoice
from ..common.nested import find_tensors
from ..report import Row
from .errors import GroundTruth
from .hooks import HookPoint, ModuleCall, Tracer
from .matching import TensorSignature
from .near_ties import NearTies
from .pair import AlignOptions, Gradients, ModelPair, ModelVariant, device_of
from .runs import ACCUMULATED_SLACK, RunComparison
from .tracers import ErrorTracer, Probe, TruthRecorder

_EMBEDDING = "model.embed_tokens"
_FINAL_NORM = "model.norm"
_HEAD = "lm_head"
_NUM_TOP_LOGPROBS = 8  # compared at each position, beside the logprob of the next token


class EnginePair(ModelPair):
    """Generates once, greedily and without hooks, when it is constructed. Every later run repeats those tokens.

    `sequences` has the prompt and the generated tokens of each distinct prompt.
    """

    BATCHES_ALIKE = False

    def __init__(
        self, llm: LLM, reference: nn.Module, options: AlignOptions, prompts: list[Any], decode_steps: int
    ) -> None:
        super().__init__(llm.model, reference, options, default_dtype=llm.model.dtype)
        self._llm = llm
        self._decode_steps = decode_steps
        # The engine calls its head on some rows only, so it gets no hook. The logprobs check it on all rows.
        self.names.candidate_modules.pop(_HEAD, None)

        config = llm.model.config
        num_top = min(_NUM_TOP_LOGPROBS, config.vocab_size)
        all_layers = range(config.num_hidden_layers + 1)
        params = self._greedy_params(logprobs=num_top, prompt_logprobs=num_top, hidden_states=all_layers)
        outputs = llm.generate(prompts, params, use_tqdm=False)

        # A repeated prompt is compared once, under the number of its first request.
        first_requests: dict[tuple[int, ...], int] = {}
        for request_number, output in enumerate(outputs):
            first_requests.setdefault(tuple(output.prompt_token_ids), request_number)
        self._sequence_of_prompt = {prompt: index for index, prompt in enumerate(first_requests)}
        self._request_numbers = list(first_requests.values())
        self._outputs = [outputs[request_number] for request_number in self._request_numbers]
        self.sequences = [output.prompt_token_ids + output.outputs[0].token_ids for output in self._outputs]
        self._row_starts = [0, *accumulate(len(token_ids) - 1 for token_ids in self.sequences)]
        self._reference_logprobs: list[Tensor] | None = None  # a list only during a run that collects them

    def describe_row(self, row: int) -> str:
        """Name a row by its request and position."""
        index = bisect_right(self._row_starts, row) - 1
        position = row - self._row_starts[index]
        stage = "prefill" if position < len(self._outputs[index].prompt_token_ids) else "decode"
        return f"request {self._request_numbers[index]}, position {position} ({stage})"

    def call_model(self, variant: ModelVariant, tracer: Tracer) -> Gradients:
        """Run the engine on all sequences together, or the reference on one at a time. There are no gradients."""
        if variant == "candidate":
            self._generate_again(tracer)
            return {}
        for index, token_ids in enumerate(self.sequences):
            tracer.begin_pass(torch.arange(self._row_starts[index], self._row_starts[index + 1]))
            output = self.reference(torch.tensor([token_ids[:-1]], device=device_of(self.reference)))
            if self._reference_logprobs is not None:
                self._reference_logprobs.append(self._logprobs_from(output, self._outputs[index]))
        return {}

    def fused_rows(self) -> Iterator[Row]:
        """Yield the rows of the first generation, which ran without hooks, with its fused kernels and CUDA graphs.

        Its layers cannot be given the truth as their inputs. They are isolated the other way round: each layer of the
        reference goes on from the hidden state that the engine returned.
        """
        hidden_states = self._engine_hidden_states()
        signatures = {
            point: {"": TensorSignature(tuple(state.shape[1:]), is_floating=True)}
            for point, state in hidden_states.items()
        }
        overrides = {point: GroundTruth(wide(state)) for point, state in hidden_states.items()}
        recorder = TruthRecorder(signatures, self.recording_dtype, overrides)
        true_choices: dict[ChoiceKey, TopKChoice] = {}
        true_logprobs = self._run_for_logprobs("truth", recorder, true_choices.__setitem__)
        layer_probes = recorder.take_probes()
        head_probe = Probe(_output_of(_HEAD), TensorSignature.of(true_logprobs), GroundTruth(true_logprobs))

        ties = NearTies(true_choices, self.dtype)
        plain = ErrorTracer(layer_probes, is_reference=True, isolated=True)
        plain_logprobs = self._run_for_logprobs("plain", plain, ties.calibrate)
        plain.num_tokens = None  # the passes are over, and the head's probe has the signature of the whole run
        plain.measure(head_probe, plain_logprobs)

        candidate = ErrorTracer((), is_reference=False, isolated=False)
        engine_logprobs = torch.cat([_engine_logprobs(output)[1] for output in self._outputs])
        # The engine's top logprobs come twice: for the reference's at the same ids, and for the reference's largest.
        candidate.measure(head_probe, torch.cat([engine_logprobs, engine_logprobs[:, 1:]], 1))
        for probe in layer_probes:
            state = hidden_states[probe.point]
            candidate.num_tokens = len(state)  # a layer's probe has the signature of one token
            candidate.measure(probe, state)

        slack = ACCUMULATED_SLACK if self._has_residual_streams else 1
        comparison = RunComparison(self, candidate, plain, slack=slack)
        if true_choices and comparison.fails_at_any(layer_probes):
            flipped = ErrorTracer(layer_probes, is_reference=True, isolated=True)
            self.run("truth", flipped, ties.flip)
            comparison.flipped_errors = flipped.errors

        for probe in [*layer_probes, head_probe]:
            if probe.point.call.name == _FINAL_NORM:  # its error is that of all the code since the hidden state before
                probe.point = _output_of("model" if self._has_residual_streams else self._layer_names[-1])
            yield Row.of(probe.point.call.name, "fused", comparison.measure(probe))
        yield from self._check_greedy_tokens(engine_logprobs)

    @property
    def _layer_names(self) -> list[str]:
        return [f"model.layers.{index}" for index in range(self._llm.model.config.num_hidden_layers)]

    @property
    def _has_residual_streams(self) -> bool:
        """Whether the model has mHC's several residual streams, of which a layer's hidden state is only the mean."""
        return bool(self._llm.model.model.streams)

    def _greedy_params(self, **requested_outputs: Any) -> SamplingParams:
        """Return the parameters of a generation in which `decode_steps` steps follow the prefill."""
        return SamplingParams(
            max_tokens=self._decode_steps + 1, temperature=0, seed=0, ignore_eos=True, **requested_outputs
        )

    def _generate_again(self, tracer: Tracer) -> None:
        """Run the engine under a tracer, and make it sample the tokens of the first generation.

        This is the only code here that reads the engine's steps.
        """
        tokens_to_sample: list[int] = []  # in the step that is running

        def observe(step: Step) -> None:
            rows: list[int] = []
            tokens_to_sample.clear()
            for chunk in step.chunks:
                index = self._sequence_of_prompt[tuple(chunk.sequence.request.prompt)]
                first_row = self._row_starts[index] + chunk.start
                rows += range(first_row, first_row + chunk.size)
                if chunk.samples:
                    tokens_to_sample.append(self.sequences[index][chunk.start + chunk.size])
            tracer.begin_pass(torch.tensor(rows))

        def force_tokens(head: nn.Module, args: Any, logits: Tensor) -> Tensor:
            """Return one-hot logits `[sampled tokens, vocabulary]`, from which greedy sampling takes those tokens."""
            token_ids = torch.tensor(tokens_to_sample, device=logits.device)
            return torch.zeros_like(logits).scatter_(1, token_ids[:, None], 1)

        engine = self._llm.engine
        params = self._greedy_params()
        prompts = [list(prompt) for prompt in self._sequence_of_prompt]
        with warnings.catch_warnings(), self._llm.model.lm_head.register_forward_hook(force_tokens):
            warnings.filterwarnings("ignore", "CUDA graphs are off")
            engine.observer = observe
            try:
                self._llm.generate(prompts, params, use_tqdm=False)
            finally:
                engine.observer = None

    def _engine_hidden_states(self) -> dict[HookPoint, Tensor]:
        """Return the first generation's hidden states `[rows, hidden]`, by the module whose output each one is.

        As in transformers, the last hidden state is the final norm's output, and the last layer's is not returned.
        """
        layer_names = self._layer_names
        hidden_states = {}
        for index, name in enumerate([_EMBEDDING, *layer_names[:-1], _FINAL_NORM]):
            if name in layer_names and self._has_residual_streams:
                continue  # no layer could go on from the mean of the streams
            if name == _EMBEDDING and self._llm.model.model.embedding_multiplier != 1:
                continue  # no module returns the scaled embedding
            per_sequence = [output.outputs[0].hidden_states[index] for output in self._outputs]
            hidden_states[_output_of(name)] = torch.cat(per_sequence)
        return hidden_states

    def _run_for_logprobs(self, variant: ModelVariant, tracer: Tracer, choice_hook: ChoiceHook) -> Tensor:
        """Run the reference, and return its logprobs `[rows, 1 + 2 * top]` as `_logprobs_from` lays them out."""
        self._reference_logprobs = []
        self.run(variant, tracer, choice_hook)
        logprobs = torch.cat(self._reference_logprobs)
        self._reference_logprobs = None
        return logprobs

    def _logprobs_from(self, reference_output: Any, engine_output: RequestOutput) -> Tensor:
        """Return the reference's logprobs `[positions, 1 + 2 * top]` for one sequence, on the CPU.

        The first `1 + top` are at the ids that the engine returned. The rest are the reference's own largest, which
        show if the engine has missed a likely token.
        """
        token_ids, _ = _engine_logprobs(engine_output)
        flat_shape = (len(token_ids), self._llm.model.config.vocab_size)
        batch_shape = (1, *flat_shape)
        tensors = find_tensors(reference_output).values()
        logits = next((tensor for tensor in tensors if tensor.shape in (batch_shape, flat_shape)), None)
        if logits is None:
            raise ValueError(f"for ids [1, {len(token_ids)}] the reference must return logits {list(batch_shape)}")

        num_top = token_ids.shape[1] - 1
        chunk_size = self._llm.model.rows_at_once  # bounds the memory of the log-softmax
        chunks = []
        with torch_function_disabled():
            logit_chunks = logits.reshape(flat_shape).split(chunk_size)
            for chunk_logits, chunk_ids in zip(logit_chunks, token_ids.split(chunk_size), strict=True):
                logprobs = wide(chunk_logits).log_softmax(1)
                at_engine_ids = logprobs.gather(1, chunk_ids.to(logprobs.device))
                largest = logprobs.topk(num_top).values
                chunks.append(torch.cat([at_engine_ids, largest], 1).cpu())
        return torch.cat(chunks)

    def _check_greedy_tokens(self, engine_logprobs: Tensor) -> Iterator[Row]:
        """Yield a failure for the first sampled token that is not the likeliest in `engine_logprobs[rows, 1 + top]`."""
        for row_start, output in zip(self._row_starts, self._outputs, strict=False):
            first_sampling_row = row_start + len(output.prompt_token_ids) - 1
            for row in range(first_sampling_row, first_sampling_row + len(output.outputs[0].token_ids)):
                if engine_logprobs[row, 0] != engine_logprobs[row, 1]:
                    reason = f"the greedy token is not the likeliest: {self.describe_row(row)}"
                    yield Row.failure("(sampler)", "fused", reason)
                    return


def _output_of(module_name: str) -> HookPoint:
    return HookPoint(ModuleCall(module_name), is_input=False)


def _engine_logprobs(output: RequestOutput) -> tuple[Tensor, Tensor]:
    """Return a request's token ids and their logprobs, both `[positions, 1 + top]`.

    At each position of the prompt and the completion, the token that follows comes first, and then the likeliest.
    """
    completion = output.outputs[0]
    next_tokens = output.prompt_token_ids[1:] + completion.token_ids
    next_logprobs: Sequence[Any] = [*(output.prompt_token_logprobs or [])[1:], *(completion.token_logprobs or [])]
    top_logprobs: Sequence[Any] = [*(output.prompt_top_logprobs or [])[1:], *(completion.top_logprobs or [])]
    token_ids = [[token, *top] for token, top in zip(next_tokens, top_logprobs, strict=True)]
    logprobs = [[logprob, *top.values()] for logprob, top in zip(next_logprobs, top_logprobs, strict=True)]
    return torch.tensor(token_ids), torch.tensor(logprobs, dtype=torch.float64)
