"""An `LLM` and a module. The engine's rows, in whatever batches it forms, are matched by request and position."""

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
from ..common.choices import Choice, Key, Ties
from ..common.model_state import device_of
from ..common.nested import Form, find_tensors
from ..report.report import Row
from .comparison import ACCUMULATED_SLACK, Bout
from .errors import Target
from .hooks import Call, Site, Tracer
from .pair import Gradients, Pair, Role, Settings
from .tracers import Point, Record, Trial

HEAD = "lm_head"
_TOP = 8  # logprobs compared at each position, beside the token's own


class EnginePair(Pair):
    """Generates once without hooks. Every later run repeats those tokens."""

    SAME_CHOICES = False

    def __init__(self, llm: LLM, reference: nn.Module, settings: Settings, prompts: list[Any], steps: int) -> None:
        super().__init__(llm.model, reference, settings, llm.model.dtype)
        self.llm, config = llm, llm.model.config
        # The engine calls its head on some rows only. The logprobs check it on all.
        self.names.candidate.pop(HEAD, None)
        self._params = {"max_tokens": steps + 1, "temperature": 0, "seed": 0, "ignore_eos": True}
        top, layers = min(_TOP, config.vocab_size), range(config.num_hidden_layers + 1)
        params = SamplingParams(**self._params, logprobs=top, prompt_logprobs=top, hidden_states=layers)  # type: ignore[arg-type]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        first: dict[tuple[int, ...], int] = {}
        for number, output in enumerate(outputs):
            first.setdefault(tuple(output.prompt_token_ids), number)
        self._numbers, self._index = list(first.values()), {prompt: index for index, prompt in enumerate(first)}
        self.outputs = [outputs[number] for number in self._numbers]
        self.sequences = [output.prompt_token_ids + output.outputs[0].token_ids for output in self.outputs]
        self._starts = [0, *accumulate(len(tokens) - 1 for tokens in self.sequences)]
        self._scores: list[Tensor] | None = None

    def describe(self, row: int) -> str:
        index = bisect_right(self._starts, row) - 1
        position = row - self._starts[index]
        kind = "prefill" if position < len(self.outputs[index].prompt_token_ids) else "decode"
        return f"request {self._numbers[index]}, position {position} ({kind})"

    def call(self, role: Role, tracer: Tracer) -> Gradients:
        if role == "candidate":
            self._generate(tracer)
            return {}
        for index, tokens in enumerate(self.sequences):
            tracer.begin(torch.arange(self._starts[index], self._starts[index + 1]))
            output = self.reference(torch.tensor([tokens[:-1]], device=device_of(self.reference)))
            if self._scores is not None:
                self._scores.append(self._score(output, self.outputs[index]))
        return {}

    def _generate(self, tracer: Tracer) -> None:
        draws: list[int] = []

        def observe(step: Step) -> None:
            rows: list[int] = []
            draws.clear()
            for sample, start, size, drawing, _ in step.chunks:
                index = self._index[tuple(sample.request.prompt)]
                rows += range(self._starts[index] + start, self._starts[index] + start + size)
                draws.extend(self.sequences[index][start + size : start + size + drawing])
            tracer.begin(torch.tensor(rows))

        def repeat_draws(_: nn.Module, __: Any, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, torch.tensor(draws, device=logits.device)[:, None], 1)

        engine, params = self.llm.engine, SamplingParams(**self._params)  # type: ignore[arg-type]
        with warnings.catch_warnings(), self.llm.model.lm_head.register_forward_hook(repeat_draws):
            warnings.filterwarnings("ignore", "CUDA graphs are off")
            engine.observer = observe
            try:
                self.llm.generate([list(prompt) for prompt in self._index], params, use_tqdm=False)
            finally:
                engine.observer = None

    def _score(self, output: Any, request: RequestOutput) -> Tensor:
        """The reference's logprobs at the engine's ids, and then its own largest, which shows if ids are missing."""
        vocabulary, ids = self.llm.model.config.vocab_size, _logprobs(request)[0]
        shapes = ((1, len(ids), vocabulary), (len(ids), vocabulary))
        logits = next((tensor for tensor in find_tensors(output).values() if tensor.shape in shapes), None)
        if logits is None:
            raise ValueError(f"for ids [1, {len(ids)}] the reference must return logits {list(shapes[0])}")
        pieces, rows = [], self.llm.model.rows_at_once
        with torch._C.DisableTorchFunction():
            for own, picks in zip(logits.reshape(shapes[1]).split(rows), ids.split(rows), strict=True):
                logprobs = wide(own).log_softmax(1)
                largest = logprobs.topk(picks.shape[1] - 1).values
                pieces.append(torch.cat([logprobs.gather(1, picks.to(own.device)), largest], 1).cpu())
        return torch.cat(pieces)

    def fused_rows(self) -> Iterator[Row]:
        """The run without hooks, with its fused kernels and CUDA graphs. Hooks cannot isolate its layers, so the
        reference is given the engine's hidden states instead."""
        layers = [f"model.layers.{number}" for number in range(self.llm.model.config.num_hidden_layers)]
        makers = ["model.embed_tokens", *layers[:-1], "model.norm"]  # no hidden state lies before the final norm
        mixed = self.llm.model.model.streams  # then a hidden state is a mean, from which no layer could go on
        states = {
            Site(Call(name), False): torch.cat([output.outputs[0].hidden_states[number] for output in self.outputs])
            for number, name in enumerate(makers)
            if not mixed or name not in layers
        }
        if self.llm.model.model.embedding_multiplier != 1:  # no module returns the scaled embedding
            del states[Site(Call(makers[0]), False)]
        forms = {site: {"": Form(tuple(state.shape[1:]), True)} for site, state in states.items()}
        record = Record(forms, self.kept_dtype, {site: Target(wide(state)) for site, state in states.items()})
        choices: dict[Key, Choice] = {}
        truth, ties = Target(self._scored("truth", record, choices.__setitem__)), Ties(choices, self.dtype)
        points, head = record.points(), Point(Site(Call(HEAD), False), ("", ""), Form.of(truth.truth), truth, truth)
        bout = Bout(self, Trial((), False, False), Trial(points, True, True), ACCUMULATED_SLACK if mixed else 1)
        plain = self._scored("plain", bout.plain, ties.calibrate)
        bout.plain.tokens = None
        bout.plain.measure(head, plain)
        values = torch.cat([_logprobs(output)[1] for output in self.outputs])
        bout.candidate.measure(head, torch.cat([values, values[:, 1:]], 1))
        for point in points:
            state = states[point.site]
            bout.candidate.tokens = len(state)
            bout.candidate.measure(point, state)
        if choices and any(bout.measure(point).reason for point in points):
            self.run("truth", flipped := Trial(points, True, True), ties.flip)
            bout.flipped = flipped.errors
        for point in [*points, head]:
            if point.site.call.name == makers[-1]:
                point.site = Site(Call("model" if mixed else layers[-1]), False)
            yield Row.of(point.site.call.name, "fused", bout.measure(point))
        for start, output in zip(self._starts, self.outputs, strict=False):
            first = start + len(output.prompt_token_ids) - 1
            for row in range(first, first + len(output.outputs[0].token_ids)):
                if values[row, 0] != values[row, 1]:
                    yield Row.failure(
                        "(sampler)", "fused", f"the greedy token is not the likeliest: {self.describe(row)}"
                    )
                    return

    def _scored(self, role: Role, tracer: Tracer, decide: Any) -> Tensor:
        self._scores = []
        self.run(role, tracer, decide)
        scores, self._scores = self._scores, None
        return torch.cat(scores)


def _logprobs(request: RequestOutput) -> tuple[Tensor, Tensor]:
    """Ids and logprobs `[positions, 1 + top]`: the next token first, then the likeliest."""
    answer = request.outputs[0]
    tokens = request.prompt_token_ids[1:] + answer.token_ids
    own: Sequence[Any] = [*(request.prompt_token_logprobs or [])[1:], *(answer.token_logprobs or [])]
    tops: Sequence[Any] = [*(request.prompt_top_logprobs or [])[1:], *(answer.top_logprobs or [])]
    ids = [[token, *top] for token, top in zip(tokens, tops, strict=True)]
    values = [[value, *top.values()] for value, top in zip(own, tops, strict=True)]
    return torch.tensor(ids), torch.tensor(values, dtype=torch.float64)
