"""Prometheus metrics, under vLLM's names where it has one."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 600)


class Metrics:
    """Labels hold only what the server chose, so that no client can add a series."""

    def __init__(self, models: Iterable[str], load: Callable[[str], list[str]]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        for state in ("waiting", "running", "sending"):
            name = f"vargen:num_requests_{state}"
            gauge = Gauge(name, f"Images that are {state}.", ["model"], registry=registry)
            for model in models:
                gauge.labels(model).set_function(lambda m=model, s=state: load(m).count(s))  # type: ignore[misc]

        def counter(name: str, text: str, label: str = "model") -> Counter:
            return Counter(f"vargen:{name}", text, [label], registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"vargen:{name}", text, ["model"], registry=registry, buckets=_SECONDS)

        self.successes = counter("request_success", "Requests that were answered in full.")
        self.aborts = counter("request_aborts", "Requests whose client left first.")
        self.errors = counter("request_errors", "Requests that were refused or failed.", "status")
        self.images = counter("images", "Images that were drawn.")
        self.tokens = counter("generation_tokens", "Their image tokens.")
        self.steps = counter("generation_steps", "Their forward passes.")
        self.latency = histogram("e2e_request_latency_seconds", "From admission to the last byte.")
        self.queue_time = histogram("request_queue_time_seconds", "An image's wait for a lane.")
