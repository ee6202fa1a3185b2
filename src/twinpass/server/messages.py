"""The server's settings and limits, and the messages between its HTTP process and its engine process.

The HTTP process first sends `READY`, and then a `Command` to start or cancel each job. After each step the engine
process sends a `StepReport` with the events of all jobs. A job's events are `Accepted` and then `ChoiceDelta`s until
every choice has finished. A `Failure` can come at any point, and ends the job. A "choice" is OpenAI's word for one
sample of one prompt.

A trainer's call, such as an update of the weights, is a `Control`. It has one event, which is `Done` or a `Failure`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..checks import integer, real
from ..engine.sampling.params import MAX_LOGPROBS

# Limits on one HTTP request. That on its messages is `chat.MAX_MESSAGES`.
MAX_CHOICES = 128  # prompts times n, unless the server is a trainer's sampler
MAX_STOPS = 16
MAX_STOP_LENGTH = 256  # in characters
MAX_ECHOED_LOGPROBS = 1 << 18
MAX_PROMPT_LOGPROBS = 1 << 20
MAX_ECHOED_CHARACTERS = 1 << 24
MAX_HIDDEN_VALUES = 1 << 24
MAX_TEMPLATE_KWARGS = 256
MAX_SALT_LENGTH = 1024  # in characters

# Larger bodies are parsed and tokenised one at a time, so that they wait for each other and hold up no smaller one.
LARGE_BODY_BYTES = 1 << 17

ADAPTER_CONFIG_KEY = "adapter_config"  # under which an uploaded adapter's metadata has the text of its config


@dataclass(frozen=True)
class ServerSettings:
    """The options of `twinpass serve` that concern the server and not the engine."""

    name: str  # what clients send as `model`
    adapters: dict[str, str] = field(default_factory=dict)  # folders by the names that clients use
    api_key: str | None = None
    max_body_bytes: int = 8 << 20
    max_queue: int = 2048  # choices that run, wait, or have not been sent to their client
    drain_seconds: float = 60  # how long open requests may go on after SIGTERM
    client_timeout: float = 60  # seconds that a client may take to send a request, or leave an answer unread
    max_logprobs: int = 20  # the most alternatives to a token that a request may ask for
    processed_logprobs: bool = False  # whether clients count on vLLM's mode of that name
    enable_weight_updates: bool = False  # whether the routes for trainers are on
    max_update_bytes: int | None = None  # of one update, over all its parts; by default the model's size in float32

    def __post_init__(self) -> None:
        integer("max_body_bytes", self.max_body_bytes, 1)
        integer("max_queue", self.max_queue, 1)
        integer("max_logprobs", self.max_logprobs, 0, MAX_LOGPROBS)
        if self.max_update_bytes is not None:
            integer("max_update_bytes", self.max_update_bytes, 1)
            if not self.enable_weight_updates:
                raise ValueError("--max-update-bytes needs --enable-weight-updates")
        real("drain_seconds", self.drain_seconds, 0, 1e6)
        real("client_timeout", self.client_timeout, 0, 1e6, above=True)
        if self.api_key is not None:
            is_one_word = self.api_key.split() == [self.api_key]
            if not (self.api_key.isascii() and is_one_word):
                raise ValueError("the API key must be ASCII, without blanks, and not empty")
        if not self.name or self.name in self.adapters:
            raise ValueError(f"the model needs a name, and no adapter may have the same; {self.name!r} will not do")

    @property
    def max_choices(self) -> int:
        """The most choices of one request. TRL asks for a whole batch at once, so a sampler's limit is the queue's."""
        return max(self.max_queue, MAX_CHOICES) if self.enable_weight_updates else MAX_CHOICES


class EngineInfo(NamedTuple):
    """What the HTTP process is told of the engine as it starts."""

    max_model_len: int
    num_pages: int
    dtype: str  # as in "torch.bfloat16"
    quantization: str | None  # the formats of the quantised weights
    logprobs_mode: str
    tensor_parallel_size: int
    max_loras: int
    max_lora_rank: int
    adapter_file_name: str  # of the tensors in an adapter's folder
    float32_bytes: int  # of all the weights


class Job(NamedTuple):
    """What one HTTP request asks the engine to generate."""

    model: str  # the served name of the model or of an adapter
    prompts: list[Any]  # texts or lists of token ids, or with `chat`, one conversation
    params: dict[str, Any]  # arguments of `SamplingParams`, except that `max_tokens` may be 0
    chat: bool
    echo: bool  # whether each choice's text begins with its prompt
    template_kwargs: dict[str, Any]  # variables for the chat template
    is_large: bool = False  # whether its body exceeded `LARGE_BODY_BYTES`
    is_adapter: bool = False  # whether `model` names an adapter
    returns_prompt_ids: bool = False
    returns_prompt_logprobs: bool = False  # in a field of their own, and not as a part of the echo
    cache_salt: str = ""

    @property
    def num_choices(self) -> int:
        """The number of sequences that the job generates."""
        return len(self.prompts) * self.params.get("n", 1)


class TokenLogprob(NamedTuple):
    """One token with its logprob and the likeliest alternatives. A prompt's first token has None for both."""

    token_id: int
    token: bytes
    logprob: float | None
    top: list[tuple[int, bytes, float]] | None  # the same three of each alternative, likeliest first
    offset: int  # of the token's first character in the choice's text


class PromptLogprobs(NamedTuple):
    """The logprobs of a whole prompt."""

    entries: list[TokenLogprob]
    ranks: list[int]  # of each token but the first, where the likeliest has rank 1


class VersionSpan(NamedTuple):
    """A version of the weights, and the first of a choice's generated tokens that it may have sampled."""

    version: int
    start: int


class HiddenStates(NamedTuple):
    """One layer's hidden states of one choice."""

    shape: list[int]  # [positions, hidden_size]
    data: bytes  # float32 values, row by row


class Accepted(NamedTuple):
    """The event that a job has passed its checks and is in the engine's queue."""

    prompt_lengths: list[int]  # in tokens
    prompt_token_ids: list[list[int]]  # empty unless the job returns them


class ChoiceDelta(NamedTuple):
    """The event that one choice has grown. It holds only what is new since the choice's last delta."""

    choice_index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: str | None
    hidden_states: dict[int, HiddenStates] | None  # by the layer numbers that the client gave; in the last delta only
    cached_tokens: int  # found in the prefix cache; in the first delta of each prompt's first choice only
    prompt_logprobs: PromptLogprobs | None = None  # in the first delta only
    weight_versions: list[VersionSpan] | None = None  # in the last delta only


@dataclass(frozen=True)
class Pause:
    """Hold new jobs back until `Resume`. The mode says whether those that run are ended, finished or kept."""

    mode: Literal["abort", "wait", "keep"]
    clear_cache: bool


@dataclass(frozen=True)
class Resume:
    """End a `Pause`."""


@dataclass(frozen=True)
class ResetPrefixCache:
    """Empty the prefix cache."""

    recompute_running: bool


@dataclass(frozen=True)
class UpdateWeights:
    """Overwrite weights with the tensors of all these safetensors files, or with none of them."""

    files: list[str]  # in one folder, which is deleted afterwards


@dataclass(frozen=True)
class LoadAdapter:
    """Serve the adapter in a folder under a name, in place of any that has the name."""

    name: str
    folder: str
    is_upload: bool  # if so, the folder has only the tensors, with the config in their metadata


@dataclass(frozen=True)
class UnloadAdapter:
    """Stop serving an adapter. Jobs that have it finish with it."""

    name: str


class Done(NamedTuple):
    """The event that a control has taken effect."""

    version: int  # how many updates, of the weights or of an adapter, the server has taken


class Failure(NamedTuple):
    """An HTTP status with the fields of OpenAI's error object. As an event, it ends its job."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None


class EngineStats(NamedTuple):
    """How busy the engine is after a step."""

    running: int  # choices
    waiting: int  # choices
    pages_held: int  # in the pool that has the most held
    cache_usage: float  # the held share of the fullest pool of pages
    preemptions: int  # since the start


def unknown_model(name: str, param: str = "model") -> Failure:
    """Return the failure of a request that names a model or an adapter which is not served."""
    return Failure(404, f"there is no model {name!r}; /v1/models lists them", param=param, code="model_not_found")


# A cause could name the server's files, so clients are told none.
INTERNAL_ERROR = Failure(500, "the server failed; its log has the cause")
SHUTTING_DOWN = Failure(503, "the server shut down before the answer was complete; try again", code="shutting_down")
NO_NCCL = (
    "twinpass takes no weights over NCCL. POST safetensors to /update_weights, as twinpass.server.client.push_weights "
    "does, or train a LoRA adapter, which TRL then sends to /v1/load_lora_adapter"
)
READY = "ready"

JobEvent = Accepted | ChoiceDelta | Failure
Control = Pause | Resume | ResetPrefixCache | UpdateWeights | LoadAdapter | UnloadAdapter
Command = tuple[int, Job | Control | None]  # a new id with what to start, or a job's id with None to cancel it
StepReport = tuple[list[tuple[int, JobEvent | Done]], EngineStats]  # each event comes with its command's id
