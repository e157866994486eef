"""Latency measurement for one output."""

import time

from constrain.results import Timings


class GenerationTimer:
    """Measures the seconds from its creation to the first and the last token."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()
        self._first_token_seconds = 0.0
        self._last_token_seconds = 0.0

    def record_token(self) -> None:
        self._last_token_seconds = time.perf_counter() - self._start_time
        self._first_token_seconds = self._first_token_seconds or self._last_token_seconds

    def get_timings(self) -> Timings:
        return Timings(self._first_token_seconds, self._last_token_seconds)
