"""The server's settings and limits, and the messages between its HTTP process and its engine process.

The HTTP process first sends `READY`, and then a `Command` to start or cancel each job. After each step the engine
process sends a `StepReport` with the events of all jobs. A job's events are `Accepted` and then `ChoiceDelta`s until
every choice has finished. A `Failure` can come at any point, and ends the job. A "choice" is OpenAI's word for one
sample of one prompt.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..checks import integer, real

# Limits on one HTTP request. That on its messages is `chat.MAX_MESSAGES`.
MAX_CHOICES = 128  # prompts times n
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256  # in characters
MAX_ECHOED_LOGPROBS = 1 << 18
MAX_ECHOED_CHARACTERS = 1 << 24
MAX_HIDDEN_VALUES = 1 << 24
MAX_TEMPLATE_KWARGS = 256

# Larger bodies are parsed and tokenised one at a time, so that they wait for each other and hold up no smaller one.
LARGE_BODY_BYTES = 1 << 17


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

    def __post_init__(self) -> None:
        integer("max_body_bytes", self.max_body_bytes, 1)
        integer("max_queue", self.max_queue, 1)
        real("drain_seconds", self.drain_seconds, 0, 1e6)
        real("client_timeout", self.client_timeout, 0, 1e6, above=True)
        if self.api_key is not None:
            is_one_word = self.api_key.split() == [self.api_key]
            if not (self.api_key.isascii() and is_one_word):
                raise ValueError("the API key must be ASCII, without blanks, and not empty")
        if not self.name or self.name in self.adapters:
            raise ValueError(f"the model needs a name, and no adapter may have the same; {self.name!r} will not do")


class Job(NamedTuple):
    """What one HTTP request asks the engine to generate."""

    model: str  # the served name of the model or of an adapter
    prompts: list[Any]  # texts or lists of token ids, or with `chat`, one conversation
    params: dict[str, Any]  # arguments of `SamplingParams`, except that `max_tokens` may be 0
    chat: bool
    echo: bool  # whether each choice's text begins with its prompt
    template_kwargs: dict[str, Any]  # variables for the chat template
    is_large: bool = False  # whether its body exceeded `LARGE_BODY_BYTES`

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


class HiddenStates(NamedTuple):
    """One layer's hidden states of one choice."""

    shape: list[int]  # [positions, hidden_size]
    data: bytes  # float32 values, row by row


class Accepted(NamedTuple):
    """The event that a job has passed its checks and is in the engine's queue."""

    prompt_lengths: list[int]  # in tokens


class ChoiceDelta(NamedTuple):
    """The event that one choice has grown. It holds only what is new since the choice's last delta."""

    choice_index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: str | None
    hidden_states: dict[int, HiddenStates] | None  # by the layer numbers that the client gave; in the last delta only
    cached_tokens: int  # found in the prefix cache; in the first delta of each prompt's first choice only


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


# A cause could name the server's files, so clients are told none.
INTERNAL_ERROR = Failure(500, "the server failed; its log has the cause")
SHUTTING_DOWN = Failure(503, "the server shut down before the answer was complete; try again", code="shutting_down")
READY = "ready"

JobEvent = Accepted | ChoiceDelta | Failure
Command = tuple[int, Job | None]  # a job's id, and the job to start it or None to cancel it
StepReport = tuple[list[tuple[int, JobEvent]], EngineStats]  # each event comes with its job's id
