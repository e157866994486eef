"""The `JobModel` for a model that runs in this process."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from constrain.api.jobs.base import (
    Confidence,
    JobModel,
    JobResult,
    Repetition,
    RepetitionFinder,
    compute_confidences,
)
from constrain.api.request import LocalRequest
from constrain.chat.messages import Message, create_message
from constrain.constraints.json_schema import JsonConstraint
from constrain.decoding.constrained_sampler import SampledToken
from constrain.decoding.cursor import ReplyCursor
from constrain.engine.job_runner import Job
from constrain.engine.request import LocalOutput
from constrain.engine.resumption import try_resume_output
from constrain.matchers.vocabulary import LogitsArray
from constrain.utils.json_lexer import JsonPath
from constrain.utils.partial_json import find_current_path


class LocalJobModel(JobModel):
    _request: LocalRequest

    def __init__(self, llm: object, options: Mapping[str, Any]) -> None:
        self._request = LocalRequest(llm, options)
        self.context_size = self._request.host.context_size

    def count_tokens(self, messages: list[Message]) -> int:
        return len(self._request.create_prompt_encoder().encode_prompt(messages))

    def can_reason(self) -> bool:
        return (
            self._request.encode_prompt([create_message("user", ".")]).reply_format.reasoning_format
            is not None
        )

    def _can_disable_reasoning(self) -> bool:
        return self._request.create_prompt_encoder().can_disable_reasoning

    def validate_request(self, constraint: JsonConstraint, messages: list[Message]) -> None:
        self._request.create_output(constraint, self._request.encode_prompt(messages))

    def generate(
        self,
        constraint: JsonConstraint,
        messages: list[Message],
        *,
        max_tokens: int | None = None,
        logits_processor: Callable[[ReplyCursor, LogitsArray], LogitsArray] | None = None,
        repetition_finder: RepetitionFinder | None = None,
        record_confidence: bool = False,
    ) -> Job[JobResult]:
        repetitions: list[Repetition] = []

        def detect_repetition(cursor: ReplyCursor) -> bool:
            if repetition_finder and (repetition := repetition_finder(cursor)):
                repetitions.append(
                    repetition._replace(start=_get_answer_start(cursor) + repetition.start)
                )
            return bool(repetitions)

        def create_output(stop_on_repetition: bool) -> LocalOutput:
            def process_logits(_: object, logits: LogitsArray) -> LogitsArray:
                return logits_processor(output.cursor, logits) if logits_processor else logits

            output = self._request.create_output(
                constraint,
                prompt_tokens,
                max_tokens=max_tokens,
                processors=[process_logits] if logits_processor else [],
                should_stop=detect_repetition if stop_on_repetition else None,
                record_confidence=record_confidence,
            )
            return output

        try:
            prompt_tokens = self._request.encode_prompt(messages)
            output = create_output(stop_on_repetition=repetition_finder is not None)
        except Exception as error:
            return JobResult(self.create_failure(error))
        repetition_paths: list[JsonPath] = []
        yield output.task
        # Close each repeating list or string, and resume from there in a new output.
        while repetitions:
            repetition = repetitions.pop()
            previous_task = output.task
            output = create_output(stop_on_repetition=True)
            if try_resume_output(
                output.task, previous_task, repetition.start, repetition.completion_suffix
            ):
                repetition_paths.append(
                    find_current_path(output.cursor.answer.removesuffix(b"]"))[: repetition.depth]
                )
            else:
                # The schema forbids closing the value there, so restart without detection.
                output = create_output(stop_on_repetition=False)
                repetition_paths = []
                repetitions.clear()
            yield output.task
        return _create_job_result(output, tuple(repetition_paths))


def _get_answer_start(cursor: ReplyCursor) -> int:
    """Return the byte offset of the answer in the output of `cursor`."""
    return len(cursor.data) - len(cursor.answer)


def _create_job_result(output: LocalOutput, repetition_paths: tuple[JsonPath, ...]) -> JobResult:
    """Validate a finished `output`, and return a result that holds its value or its error."""
    budget_finish_reason = output.task.budget_finish_reason
    try:
        generation = output.validate()
    except Exception as error:
        failure = output.create_failure(error)
        return JobResult(
            failure,
            exhausted_limit=budget_finish_reason
            if failure.closed or output.cursor.out_of_tokens
            else None,
        )
    sampled_tokens = output.task.sampler.sampled_tokens
    confidences = (
        {}
        if sampled_tokens is None
        else dict(_compute_cursor_confidences(output.cursor, sampled_tokens))
    )
    return JobResult(
        generation,
        confidences,
        repetition_paths,
        budget_finish_reason if generation.closed else None,
    )


def _compute_cursor_confidences(
    cursor: ReplyCursor, sampled_tokens: dict[int, SampledToken]
) -> Iterator[tuple[JsonPath, Confidence]]:
    """Return each value's path and probability, normalized over the tokens the mask allowed."""
    answer_start = _get_answer_start(cursor)
    # Compute each token's offset in the answer. The end token counts as one byte.
    token_sizes = [*(len(cursor.vocabulary.pieces[token]) for token in cursor.tokens), 1]
    token_offsets = list(itertools.accumulate(token_sizes, initial=-answer_start))
    tokens_by_span = {
        (token_offsets[index], token_offsets[index + 1]): sampled_token
        for index, sampled_token in sampled_tokens.items()
    }
    forced_suffix_start = (
        cursor.byte_count_before_completion - answer_start if cursor.steered else math.inf
    )
    return compute_confidences(cursor.answer, tokens_by_span, forced_suffix_start)
