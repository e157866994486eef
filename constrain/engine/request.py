"""The lifecycle of one local output: creating its `GenerationTask`, running and validating it."""

import asyncio
import functools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Sequence

from constrain.chat.prompts import is_chat_prompt
from constrain.constraints.reply import ReplySpec
from constrain.decoding.constrained_sampler import ConstrainedSampler, LogitsProcessorFunction
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.options import Options
from constrain.decoding.protocols import Host
from constrain.decoding.request_binding import create_request_binding
from constrain.engine.driver import SchedulerDriver
from constrain.engine.generation_task import GenerationTask, StopPredicate
from constrain.engine.job_runner import Job
from constrain.engine.local_resolution import Resolver
from constrain.engine.lookahead_task import run_lookahead
from constrain.engine.output_processor import (
    OutputProcessor,
    RawResult,
    ToolCallIds,
    create_raw_result,
    mark_failed,
)
from constrain.engine.streaming import OutputStreamer
from constrain.errors import (
    GenerationFailed,
    PromptTooLong,
)
from constrain.faithfulness.detection import find_distortions
from constrain.faithfulness.first_attempt import FirstAttempt
from constrain.faithfulness.resolution import requires_resolution
from constrain.results import Chunk, FinishReason, Generation, Producer, Spoil


class BaseOutput(ABC):
    """One local or remote output. Run it and get its result, or iterate over its chunks."""

    @abstractmethod
    def run(self) -> None: ...

    @abstractmethod
    async def run_async(self) -> None: ...

    @abstractmethod
    def run_as_job(self) -> Job[Generation]:
        """Run in a batch, and return the result or a `Generation` with `error` set."""

    @abstractmethod
    def iterate_chunks(self) -> Generator[Chunk]: ...

    @abstractmethod
    def iterate_chunks_async(self) -> AsyncGenerator[Chunk]: ...

    @abstractmethod
    def get_result(self) -> Generation: ...

    @abstractmethod
    def create_failure(self, error: Exception) -> Generation:
        """Return the partial output, with `error` set."""

    def _get_result_or_failure(self) -> Generation:
        try:
            return self.get_result()
        except Exception as error:
            return self.create_failure(error)


class LocalOutput(BaseOutput):
    """An output of a local model. Call `run`, or submit `task` to `driver`, and then `get_result`.

    Args:
        host: The model's backend.
        driver: Runs the task, and the lookahead from each masked step.
        reply: The specification that the output must satisfy.
        prompt: The prompt's tokens.
        options: The sampling options. Without a `seed`, a random seed is drawn.
        processors: Logits processors, applied at each step before the mask.
        end_tokens: The tokens that end an output. The default is the vocabulary's end tokens.
        allow_leading_space: Allow a leading space, which is excluded from the output's text.
        enable_token_healing: Resample the prompt's last token together with the output's first.
        enable_lookahead: False if the prompt cannot be evaluated again, for example because a chat
            handler has evaluated it.
        is_chat: Treat the prompt as a chat prompt, regardless of its tokens.
        allow_resolution: False if the backend cannot evaluate other tokens before the output's.
        should_stop: Called after each token. Returning True cancels the output.
        record_confidence: Record each sampled token's probability among the allowed tokens.
        encode_original_prompt: If `prompt` describes the constraint, returns the tokens without
            that description. The output is then a direct answer, which is resolved if its
            probability is low.

    Raises:
        PromptTooLong: The remaining context cannot hold the shortest valid output.
    """

    def __init__(
        self,
        host: Host,
        driver: SchedulerDriver,
        reply: ReplySpec,
        prompt: Sequence[int],
        options: Options,
        *,
        processors: Sequence[LogitsProcessorFunction] = (),
        end_tokens: Sequence[int] | None = None,
        allow_leading_space: bool = False,
        enable_token_healing: bool = False,
        enable_lookahead: bool = True,
        is_chat: bool = False,
        allow_resolution: bool = True,
        should_stop: StopPredicate | None = None,
        record_confidence: bool = False,
        encode_original_prompt: Callable[[], list[int]] | None = None,
    ) -> None:
        remaining_context = host.context_size - len(prompt)
        is_context_limited = options.max_tokens is None or options.max_tokens > remaining_context
        try:
            self.cursor = ReplyCursor(
                reply,
                host.vocabulary,
                remaining_context if is_context_limited else options.max_tokens,
                may_close=options.on_budget == "close",
                end_tokens=end_tokens,
                banned_tokens=options.never_sampled,
                leading_space=allow_leading_space,
                prompt=prompt,
            )
        except GenerationFailed as error:
            if is_context_limited:
                raise PromptTooLong(len(prompt), host.context_size) from error
            raise

        seed = options.seed
        if seed is None:
            seed = driver.settings.seed_generator.randrange(2**32 - 1)
        sampler = host.sampler(options, seed)
        is_chat = is_chat or is_chat_prompt(host.vocabulary, prompt)
        self._is_chat = is_chat
        force_resolution = options.answer_first is True
        # A base model cannot follow the resolution instructions, so its completion is unchanged.
        can_follow_instructions = is_chat or force_resolution or bool(host.chat_templates)
        should_resolve = can_follow_instructions and requires_resolution(
            reply, options.answer_first
        )
        resolver = None
        if should_resolve and allow_resolution:
            attempt = FirstAttempt(
                self.cursor,
                is_chat=is_chat,
                force_resolution=force_resolution,
                is_direct_answer=encode_original_prompt is not None,
            )
            resolver = Resolver(
                host, self.cursor, attempt, enable_lookahead, encode_original_prompt
            )
        should_resolve_chat = should_resolve and (is_chat or force_resolution)
        self._is_unresolved = should_resolve_chat and not allow_resolution
        self.task = GenerationTask(
            prompt,
            self.cursor,
            ConstrainedSampler(self.cursor, sampler, options, processors, record_confidence),
            options,
            resolver=resolver,
            context_size=host.context_size,
            budget_finish_reason=FinishReason.TOKEN_LIMIT
            if is_context_limited
            else FinishReason.MAX_TOKENS,
            seed=seed,
            enable_token_healing=enable_token_healing
            and not reply.has_segments
            and not should_resolve_chat,
            should_stop=should_stop,
        )
        self._driver = driver
        self._binding = create_request_binding(host, prompt, options, lambda: reply)
        self.task.open_dedicated_session = self._binding.open_session
        self.call_ids = ToolCallIds()
        self._producer = Producer(host.name)
        self._processor = OutputProcessor(reply, options.on_spoiled, options)
        self._lookahead = (
            functools.partial(run_lookahead, driver, self.task) if enable_lookahead else None
        )

    def enable_streaming(self) -> None:
        """Publish the answer after its first tokens, so that a later failure raises."""
        if self.task.first_attempt is not None:
            self.task.first_attempt.is_streamed = True

    def run(self) -> None:
        self._driver.run_task(self.task)

    async def run_async(self) -> None:
        await self._driver.run_task_async(self.task)

    def run_as_job(self) -> Job[Generation]:
        yield self.task
        return self._get_result_or_failure()

    def iterate_chunks(self) -> Generator[Chunk]:
        """Run the task and yield its chunks. Use it instead of `run` and `get_result`."""
        self.enable_streaming()
        streamer = OutputStreamer(self.task, self.call_ids)
        self._driver.submit_task(self.task)
        try:
            while True:
                self._driver.wait_until(streamer.has_pending_delta)
                if self.task.is_done:
                    break
                if chunk := streamer.read_chunk():
                    yield chunk
        finally:
            self._driver.cancel_task(self.task)
        yield streamer.read_final_chunk(self.get_result())

    async def iterate_chunks_async(self) -> AsyncGenerator[Chunk]:
        self.enable_streaming()
        streamer = OutputStreamer(self.task, self.call_ids)
        self._driver.submit_task(self.task)
        try:
            while True:
                await self._driver.wait_until_async([self.task], streamer.has_pending_delta)
                if self.task.is_done:
                    break
                if chunk := streamer.read_chunk():
                    yield chunk
        finally:
            self._driver.cancel_task(self.task)
        yield streamer.read_final_chunk(await asyncio.to_thread(self.get_result))

    def validate(self) -> Generation:
        """Return the valid output, even if it has `spoils`."""
        return self._processor.validate(self._create_raw_result(None, self.task.error))

    def get_result(self, finish_reason: FinishReason | None = None) -> Generation:
        """Return the validated output. `finish_reason` overrides the task's status and error.

        A backend passes `finish_reason` if it has truncated the output itself.
        """
        error = self.task.error if finish_reason is None else None
        return self._processor.process(self._create_raw_result(finish_reason, error))

    def create_failure(self, error: Exception) -> Generation:
        return mark_failed(self._create_raw_result(None, error).generation, error)

    def _create_raw_result(
        self, finish_reason: FinishReason | None, error: Exception | None
    ) -> RawResult:
        details = self.task.collect_statistics()
        details |= {"producer": self._producer, "prompt": self.cursor.prompt_text}
        finish_reason = finish_reason or self.task.finish_reason
        return create_raw_result(
            self.cursor, finish_reason, self.call_ids, details, self._find_distortions, error
        )

    def _find_distortions(self) -> list[tuple[Spoil, float]]:
        """Return the distorted values. If nothing explains a change, the backend validates it."""
        cursor = self.cursor
        resolution = self.task.resolution
        distortions = find_distortions(
            cursor,
            self._lookahead,
            resolution,
            is_chat=self._is_chat,
            is_unresolved=self._is_unresolved,
        )
        is_truncated = cursor.closing or cursor.is_trimmed or cursor.out_of_tokens
        has_known_cause = distortions or is_truncated or resolution is not None
        if not has_known_cause and self.task.options.on_spoiled == "raise":
            self._binding.validate_output(cursor.data)
        return distortions
