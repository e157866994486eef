"""The async versions of the generation functions. A waiting call does not occupy a thread.

Compilation, tokenization and validation run briefly in a worker thread, so that they do not block
the event loop.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import Any, Unpack, overload

from constrain.api.batches import BatchRequest
from constrain.api.options import GenerateOptions
from constrain.api.request import create_request
from constrain.backends.protocols import LLM
from constrain.chat.prompts import Prompt
from constrain.constraints.base import Constraint
from constrain.decoding.options import DEFAULT_BATCH_SIZE
from constrain.engine.request import BaseOutput
from constrain.results import Chunk, Generation


async def _create_output(
    llm: LLM, constraint: object, prompt: Prompt, options: GenerateOptions
) -> BaseOutput:
    return await asyncio.to_thread(
        lambda: create_request(llm, options).create_output(constraint, prompt)
    )


@overload
async def agenerate[T](
    llm: LLM,
    constraint: Constraint[T] | type[T],
    prompt: Prompt,
    **options: Unpack[GenerateOptions],
) -> Generation[T]: ...
@overload
async def agenerate(
    llm: LLM, constraint: None, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generation[str]: ...
@overload
async def agenerate(
    llm: LLM, constraint: object, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generation[Any]: ...
async def agenerate(
    llm: LLM, constraint: object, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generation[Any]:
    """Generate one output that satisfies `constraint`. This is the async version of `generate`.

    Cancelling the task stops generation within one decoding step.
    """
    output = await _create_output(llm, constraint, prompt, options)
    await output.run_async()
    return await asyncio.to_thread(output.get_result)


@overload
def astream[T](
    llm: LLM,
    constraint: Constraint[T] | type[T],
    prompt: Prompt,
    **options: Unpack[GenerateOptions],
) -> AsyncGenerator[Chunk[T]]: ...
@overload
def astream(
    llm: LLM, constraint: None, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> AsyncGenerator[Chunk[str]]: ...
@overload
def astream(
    llm: LLM, constraint: object, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> AsyncGenerator[Chunk[Any]]: ...
async def astream(
    llm: LLM, constraint: object, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> AsyncGenerator[Chunk[Any]]:
    """Yield one output in chunks. This is the async version of `stream`."""
    output = await _create_output(llm, constraint, prompt, options)
    async with contextlib.aclosing(output.iterate_chunks_async()) as chunks:
        async for chunk in chunks:
            yield chunk


@overload
def agenerate_many[T](
    llm: LLM,
    constraint: Constraint[T] | type[T],
    prompts: Iterable[Prompt] | AsyncIterable[Prompt],
    *,
    batch_size: int = ...,
    **options: Unpack[GenerateOptions],
) -> AsyncGenerator[Generation[T]]: ...
@overload
def agenerate_many(
    llm: LLM,
    constraint: None,
    prompts: Iterable[Prompt] | AsyncIterable[Prompt],
    *,
    batch_size: int = ...,
    **options: Unpack[GenerateOptions],
) -> AsyncGenerator[Generation[str]]: ...
@overload
def agenerate_many(
    llm: LLM,
    constraint: object,
    prompts: Iterable[Prompt] | AsyncIterable[Prompt],
    *,
    batch_size: int = ...,
    **options: Unpack[GenerateOptions],
) -> AsyncGenerator[Generation[Any]]: ...
async def agenerate_many(
    llm: LLM,
    constraint: object,
    prompts: Iterable[Prompt] | AsyncIterable[Prompt],
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    **options: Unpack[GenerateOptions],
) -> AsyncGenerator[Generation[Any]]:
    """Yield one `Generation` per prompt, in order. This is the async version of `generate_many`.

    Prompts that have been read continue to decode while the next item of `prompts` is awaited.
    """
    batch_request = await asyncio.to_thread(
        BatchRequest, llm, constraint, prompts, batch_size, options
    )
    async with contextlib.aclosing(batch_request.iterate_results_async(prompts)) as results:
        async for result in results:
            yield result
