"""Batch execution for `generate_many` and `agenerate_many`."""

import asyncio
import contextlib
import itertools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from typing import Any

from constrain.activation.threads import iterate_in_thread
from constrain.api.request import create_request
from constrain.chat.prompts import Prompt
from constrain.constraints.conversion import as_constraint
from constrain.decoding.options import validate_batch_size
from constrain.engine.job_runner import run_jobs_in_order, run_jobs_in_order_async
from constrain.errors import InvalidOption
from constrain.results import Generation

_EXHAUSTED = object()


class BatchRequest:
    """Pairs each prompt with its constraint, and runs up to `batch_size` pairs concurrently."""

    def __init__(
        self,
        llm: object,
        constraint: object,
        prompts: object,
        batch_size: int,
        options: Mapping[str, Any],
    ) -> None:
        validate_batch_size(batch_size)
        if isinstance(prompts, str | Mapping):
            raise InvalidOption(
                f"prompts must be an iterable of prompts, not a {type(prompts).__name__}; "
                "use generate() for a single prompt"
            )
        self._batch_size = batch_size
        self._request = create_request(llm, options)
        self._has_constraint_per_prompt = isinstance(constraint, list | tuple | Iterator)
        self._constraints: Iterator[object]
        if isinstance(constraint, list | tuple | Iterator):
            self._constraints = iter(constraint)
        elif constraint is None:
            self._constraints = itertools.repeat(None)
        else:
            compiled_constraint = as_constraint(constraint)
            self._request.validate_constraint(compiled_constraint)
            self._constraints = itertools.repeat(compiled_constraint)

    def iterate_results(self, prompts: Iterable[Prompt]) -> Generator[Generation]:
        request = self._request
        jobs = itertools.starmap(request.create_job, self._iterate_pairs(prompts))
        return run_jobs_in_order(request.get_driver(), jobs, self._batch_size)

    async def iterate_results_async(
        self, prompts: Iterable[Prompt] | AsyncIterable[Prompt]
    ) -> AsyncGenerator[Generation]:
        request = self._request
        pairs = self._iterate_pairs_async(
            prompts if isinstance(prompts, AsyncIterable) else _to_async_iterable(prompts)
        )
        driver = request.get_driver(asyncio.get_running_loop())
        jobs = (request.create_job(*pair) async for pair in pairs)
        async with contextlib.aclosing(
            run_jobs_in_order_async(driver, jobs, self._batch_size)
        ) as results:
            async for result in results:
                yield result

    def _iterate_pairs(self, prompts: Iterable[Prompt]) -> Iterator[tuple[object, Prompt]]:
        for prompt in prompts:
            yield self._get_next_constraint(), prompt
            if self._request.is_cancelled:
                return
        self._validate_constraints_exhausted()

    async def _iterate_pairs_async(
        self, prompts: AsyncIterable[Prompt]
    ) -> AsyncIterator[tuple[object, Prompt]]:
        async for prompt in prompts:
            yield self._get_next_constraint(), prompt
            if self._request.is_cancelled:
                return
        self._validate_constraints_exhausted()

    def _get_next_constraint(self) -> object:
        constraint = next(self._constraints, _EXHAUSTED)
        if constraint is _EXHAUSTED:
            raise InvalidOption("constraint has too few items; pass as many constraints as prompts")
        return constraint

    def _validate_constraints_exhausted(self) -> None:
        if (
            self._has_constraint_per_prompt
            and next(self._constraints, _EXHAUSTED) is not _EXHAUSTED
        ):
            raise InvalidOption(
                "constraint has too many items; pass as many constraints as prompts"
            )


def _to_async_iterable(prompts: Iterable[Prompt]) -> AsyncIterable[Prompt]:
    """Iterate over a list or tuple directly, and over any other iterable in a thread.

    Other iterables can block the event loop.
    """
    return (
        _iterate_in_event_loop(prompts)
        if isinstance(prompts, list | tuple)
        else iterate_in_thread(prompts)
    )


async def _iterate_in_event_loop(prompts: Iterable[Prompt]) -> AsyncIterator[Prompt]:
    for prompt in prompts:
        yield prompt
