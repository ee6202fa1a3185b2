"""The Prometheus metrics that GET /metrics reports."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..messages import EngineStats

_BUCKETS_IN_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class ServerMetrics:
    """The server's counters and histograms, and gauges that read the engine's latest `engine_stats` when scraped."""

    def __init__(self, num_pages: int) -> None:
        self.registry = CollectorRegistry()
        self.engine_stats = EngineStats(running=0, waiting=0, pages_held=0, cache_usage=0.0, preemptions=0)
        counter = partial(Counter, namespace="twinpass", registry=self.registry)
        gauge = partial(Gauge, namespace="twinpass", registry=self.registry)
        histogram = partial(Histogram, namespace="twinpass", registry=self.registry, buckets=_BUCKETS_IN_SECONDS)

        self.requests = counter("requests", "Completions by their end. 499 is a client that left.", ["status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens of accepted prompts.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self.request_duration = histogram("request_seconds", "From a request's arrival to its end.")

        gauge("kv_pages", "KV pages in all.").set(num_pages)
        self.open_choices = gauge("choices_open", "Choices that count against --max-queue, finished or not.")
        running = gauge("choices_running", "Choices that have a place in the batch.")
        waiting = gauge("choices_waiting", "Choices that wait for one.")
        pages_held = gauge("kv_pages_held", "KV pages that running choices hold.")
        cache_usage = gauge("kv_cache_usage", "The share of the fullest pool of KV pages that running choices hold.")
        preemptions = gauge("preemptions", "How often a choice has had to give its pages up.")
        running.set_function(lambda: self.engine_stats.running)
        waiting.set_function(lambda: self.engine_stats.waiting)
        pages_held.set_function(lambda: self.engine_stats.pages_held)
        cache_usage.set_function(lambda: self.engine_stats.cache_usage)
        preemptions.set_function(lambda: self.engine_stats.preemptions)
