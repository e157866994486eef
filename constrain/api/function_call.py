"""One call of a function decorated with `@returns`, including its retries."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Generator
from typing import Any

from constrain.api import scalar_wrapper
from constrain.api.options import FunctionOptions
from constrain.api.request import LocalRequest, create_request
from constrain.backends.protocols import LLM
from constrain.chat.escaping import add_data_delimiters
from constrain.chat.messages import (
    append_instruction,
    create_message,
    create_retry_messages,
    extract_message_text,
    is_message_list,
    serialize_message,
)
from constrain.constraints.base import Constraint, build_full_instruction
from constrain.constraints.conversion import as_constraint
from constrain.constraints.tools import ToolsConstraint
from constrain.engine.request import BaseOutput
from constrain.errors import (
    InvalidConstraint,
    InvalidOption,
    InvalidOutput,
    OutOfRetries,
    PromptTooLong,
    SpoiledValue,
    UnrepairedDistortion,
)
from constrain.faithfulness.rejections import is_retryable
from constrain.faithfulness.resolution import is_direct_answer
from constrain.faithfulness.retries import is_unfaithful_retry
from constrain.results import Chunk, Generation

_logger = logging.getLogger("constrain")


def to_return_constraint(constraint: object) -> Constraint:
    """Convert `constraint` with `as_constraint`. Raise `InvalidConstraint` if it defines tools."""
    return_constraint = as_constraint(constraint)
    if isinstance(return_constraint, ToolsConstraint):
        raise InvalidConstraint(
            "a function decorated with @returns cannot return tool calls; "
            "pass the tools as the constraint of generate()"
        )
    return return_constraint


def split_function_options(options: FunctionOptions) -> tuple[int, Any, dict[str, Any]]:
    """Return the retry count, the validation context and the options for `generate`."""
    generate_options: dict[str, Any] = dict(options)
    retries = generate_options.pop("retries", 2)
    if not isinstance(retries, int) or retries < 0:
        raise InvalidOption(f"retries must be a non-negative integer, not {retries!r}")
    return retries, generate_options.pop("context", None), generate_options


class DecoratedFunctionCall:
    """The prompt, constraint and retry state of one call.

    The constructor compiles the constraint, so async code should run it in a worker thread.
    """

    def __init__(self, llm: LLM, constraint: object, prompt: Any, options: FunctionOptions) -> None:
        if isinstance(prompt, str):
            prompt = [create_message("user", prompt)]
        if not is_message_list(prompt):
            raise InvalidOption(
                "a function decorated with @returns must return a str or a list of messages, "
                f"not {prompt!r:.80}"
            )
        self._retries, context, generate_options = split_function_options(options)
        # Add the instruction here, so that it stays in the same message when a retry appends more.
        self._request = create_request(llm, {**generate_options, "show_constraint": False})
        # Only the local prompt encoder interprets data delimiters.
        self._delimit_data = add_data_delimiters if isinstance(self._request, LocalRequest) else str
        return_constraint = to_return_constraint(constraint)
        self._has_scalar_wrapper = scalar_wrapper.requires_scalar_wrapper(
            constraint, return_constraint
        )
        self._constraint = (
            scalar_wrapper.wrap_scalar(return_constraint)
            if self._has_scalar_wrapper
            else return_constraint
        ).bind_validation_context(context)
        instruction = build_full_instruction(self._constraint)
        self._messages = [serialize_message(message) for message in prompt]
        self._original_messages = None
        if instruction and is_direct_answer(self._constraint):
            self._original_messages = list(self._messages)
        if instruction:
            self._messages = append_instruction(self._messages, self._delimit_data(instruction))
        texts = [extract_message_text(serialize_message(message)) for message in prompt]
        self._prompt_text = "\n".join([self._request.options.system_prompt or "", *texts])
        self._rejected_attempts: list[Generation] = []
        self._distortion_errors: list[SpoiledValue] = []

    def generate(self) -> Generation:
        while True:
            output = self._create_attempt()
            output.run()
            if generation := self._evaluate_attempt(output):
                return generation

    async def generate_async(self) -> Generation:
        while True:
            output = await asyncio.to_thread(self._create_attempt)
            await output.run_async()
            if generation := await asyncio.to_thread(self._evaluate_attempt, output):
                return generation

    def stream(self) -> Generator[Chunk]:
        unwrapper = scalar_wrapper.ChunkUnwrapper()
        chunks = self._create_attempt().iterate_chunks()
        with contextlib.closing(chunks):
            yield from map(unwrapper.unwrap_chunk, chunks) if self._has_scalar_wrapper else chunks

    async def stream_async(self) -> AsyncGenerator[Chunk]:
        unwrapper = scalar_wrapper.ChunkUnwrapper()
        chunks = (await asyncio.to_thread(self._create_attempt)).iterate_chunks_async()
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield unwrapper.unwrap_chunk(chunk) if self._has_scalar_wrapper else chunk

    def _create_attempt(self) -> BaseOutput:
        """Create the output of the next attempt. Raise `OutOfRetries` if a retry is too long."""
        try:
            request = self._request
            if isinstance(request, LocalRequest) and not self._rejected_attempts:
                return request.create_output(
                    self._constraint, self._messages, original_prompt=self._original_messages
                )
            return request.create_output(self._constraint, self._messages)
        except PromptTooLong as error:
            if self._rejected_attempts:
                raise self._create_retry_error() from error
            raise

    def _evaluate_attempt(self, output: BaseOutput) -> Generation | None:
        """Return the validated generation of `output`, or None if the call must be retried."""
        try:
            generation = output.get_result()
            self._validate_retry_faithfulness(generation)
        except InvalidOutput as error:
            self._reject_attempt(output.create_failure(error), error)
            return None
        return scalar_wrapper.unwrap_scalar(generation) if self._has_scalar_wrapper else generation

    def _validate_retry_faithfulness(self, generation: Generation) -> None:
        """Raise `_UnfaithfulRetry` if `generation` changed a value only to satisfy a limit."""
        for previous_error in self._distortion_errors:
            answer = _parse_json_value(self._constraint, generation.text)
            for distortion in previous_error.spoils:
                if is_unfaithful_retry(distortion, answer, self._prompt_text):
                    reason = "the value is valid, but was changed only to satisfy the limit"
                    raise _UnfaithfulRetry(reason, generation.text)

    def _reject_attempt(self, attempt: Generation, error: InvalidOutput) -> None:
        """Append the feedback for a retry to the messages, or raise `OutOfRetries`."""
        self._rejected_attempts.append(attempt)
        feedback = str(error)
        if isinstance(error, SpoiledValue):
            self._distortion_errors.append(error)
            feedback = "; ".join(map(str, error.spoils))
        is_final = isinstance(error, _UnfaithfulRetry) or not all(map(is_retryable, attempt.spoils))
        if len(self._rejected_attempts) > self._retries or is_final:
            raise self._create_retry_error() from error
        error_name = type(error).__name__
        _logger.info(
            "retrying after %s (%d of %d)", error_name, len(self._rejected_attempts), self._retries
        )
        self._messages += create_retry_messages(
            self._delimit_data(attempt.text), self._delimit_data(feedback)
        )

    def _create_retry_error(self) -> OutOfRetries:
        if self._distortion_errors:
            return UnrepairedDistortion(self._distortion_errors[0], self._rejected_attempts)
        return OutOfRetries(self._rejected_attempts)


def _parse_json_value(constraint: Constraint, text: str) -> Any:
    """Return `text` parsed without validation, or unchanged if `constraint` has no parser."""
    parser = constraint.create_partial_parser()
    return text if parser is None else parser.feed_text(text, is_final=True)


class _UnfaithfulRetry(InvalidOutput):
    """A retry satisfies the constraint, but no longer contains the value that the prompt states."""
