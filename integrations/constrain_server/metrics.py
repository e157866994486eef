"""The Prometheus metrics of `/metrics`. They contain no user text."""

from collections.abc import Iterable

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.requests import Request
from starlette.responses import Response

from constrain import Generation
from constrain_server.errors import ApiError

_LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self.queue_size_gauge = Gauge(
            "constrain_queue_outputs", "Outputs that are running or waiting.", registry=registry
        )
        self._token_counter = Counter(
            "constrain_tokens", "Tokens of finished outputs.", ["kind"], registry=registry
        )
        self._first_token_histogram = Histogram(
            "constrain_time_to_first_token_seconds",
            "Time from enqueueing an output to its first token.",
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._error_counter = Counter(
            "constrain_refusals",
            "Requests that ended in an error.",
            ["status", "code"],
            registry=registry,
        )

    def record_generations(self, generations: Iterable[Generation]) -> None:
        for generation in generations:
            self._token_counter.labels("prompt").inc(generation.input_token_count)
            self._token_counter.labels("cached").inc(generation.cached_token_count)
            self._token_counter.labels("completion").inc(generation.generated_token_count)
            self._token_counter.labels("reasoning").inc(generation.reasoning_token_count)
            self._first_token_histogram.observe(generation.timings.first_token_seconds)

    def record_error(self, error: ApiError) -> None:
        self._error_counter.labels(error.status_code, error.code).inc()

    async def handle_metrics_request(self, request: Request) -> Response:
        content = prometheus_client.generate_latest(self._registry)
        return Response(content, media_type="text/plain; version=0.0.4")
