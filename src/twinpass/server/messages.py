"""What the engine's process and the HTTP process tell each other."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..checks import integer, real

MAX_CHOICES = 128  # prompts times n, of one request
MAX_TOP_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_ECHOED_LOGPROBS = 1 << 18
MAX_HIDDEN_VALUES = 1 << 24


@dataclass(frozen=True)
class Settings:
    name: str
    adapters: dict[str, str] = field(default_factory=dict)  # folders by the names that clients use
    api_key: str | None = None
    max_body_bytes: int = 8 << 20
    max_queue: int = 2048  # choices that run or wait
    drain_seconds: float = 60

    def __post_init__(self) -> None:
        integer("max_body_bytes", self.max_body_bytes, 1)
        integer("max_queue", self.max_queue, 1)
        real("drain_seconds", self.drain_seconds, 0, 1e6)
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.split() == [self.api_key]):
            raise ValueError("the API key must be ASCII, without blanks, and not empty")
        if not self.name or self.name in self.adapters:
            raise ValueError(f"the model needs a name, and no adapter may have the same; {self.name!r} will not do")


class Job(NamedTuple):
    model: str
    prompts: list[Any]  # texts or lists of ids, or with `chat`, one conversation
    params: dict[str, Any]  # of `SamplingParams`, but `max_tokens` may be 0
    chat: bool
    echo: bool
    template_kwargs: dict[str, Any]

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.get("n", 1)


class Score(NamedTuple):
    token: bytes
    logprob: float | None
    top: list[tuple[bytes, float]] | None
    offset: int  # in the choice's text


class Piece(NamedTuple):
    """What one choice has gained."""

    choice: int
    text: str
    ids: list[int]
    scores: list[Score] | None
    finish_reason: str | None
    hidden: dict[int, tuple[list[int], bytes]] | None  # shape and float32 values, in the last piece
    cached_tokens: int


class Accepted(NamedTuple):
    prompt_tokens: int


class Failure(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None


class Load(NamedTuple):
    running: int
    waiting: int
    pages_held: int
    preemptions: int


INTERNAL = Failure(500, "the server failed; its log has the cause")

Event = Accepted | Piece | Failure
Order = tuple[int, Job | None]  # a request's number, and the request or its cancellation
Report = tuple[list[tuple[int, Event]], Load]
