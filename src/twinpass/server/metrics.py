"""What `/metrics` reports."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from .messages import Load

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAUGES = {
    "running": ("choices_running", "Choices that have a place in the batch."),
    "waiting": ("choices_waiting", "Choices that wait for one."),
    "pages_held": ("kv_pages_held", "KV pages that running choices hold."),
    "preemptions": ("preemptions", "How often a choice has had to give its pages up."),
}


class Metrics:
    def __init__(self, pages: int) -> None:
        self.registry, self.load = CollectorRegistry(), Load(running=0, waiting=0, pages_held=0, preemptions=0)
        counter = partial(Counter, namespace="twinpass", registry=self.registry)
        gauge = partial(Gauge, namespace="twinpass", registry=self.registry)
        histogram = partial(Histogram, namespace="twinpass", registry=self.registry, buckets=_SECONDS)
        self.requests = counter("requests", "Completions by their end. 499 is a client that left.", ["status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens of accepted prompts.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.duration = histogram("request_seconds", "From a request's arrival to its end.")
        gauge("kv_pages", "KV pages in all.").set(pages)
        for field, (name, text) in _GAUGES.items():
            gauge(name, text).set_function(partial(self._read, field))

    def _read(self, field: str) -> float:
        return getattr(self.load, field)
