"""Extraction from a single chunk, with retries and follow-up requests that resolve warnings."""

from collections import Counter
from typing import Any, NamedTuple

from constrain import FinishReason, Generation, InvalidConstraint, InvalidOutput
from constrain.api.jobs import Job, JobModel
from constrain.api.jobs.base import JobResult
from constrain.chat.escaping import add_data_delimiters
from constrain.chat.messages import Message, create_message, create_retry_messages
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.pipeline import follow_up_prompts
from constrain.extraction.pipeline.annotated_value import AnnotatedValue, annotate_job_result
from constrain.extraction.pipeline.chunking import TextChunk
from constrain.extraction.pipeline.conversion import ValueConverter
from constrain.extraction.pipeline.examples import FewShotExample
from constrain.extraction.pipeline.extraction_schema import ExtractionSchema
from constrain.extraction.pipeline.follow_up_prompts import FollowUpRequest
from constrain.extraction.pipeline.grounding import ground_values
from constrain.extraction.pipeline.logit_bias import SpanLogitBias
from constrain.extraction.pipeline.options import ExtractionSettings
from constrain.extraction.pipeline.prompt import ExtractionPrompt
from constrain.extraction.pipeline.repetition import RepetitionDetector
from constrain.extraction.pipeline.span_search import SpanFinder
from constrain.extraction.pipeline.validation import ExtractionResult, validate_result
from constrain.utils.json_lexer import JsonPath

_BUDGET_GROWTH_FACTOR = 4


class _Attempt(NamedTuple):
    messages: list[Message]
    max_tokens: int
    job_result: JobResult
    verbatim_copies: dict[JsonPath, Any] | None = None
    """The model's response to the request to copy misparsed numbers. None before that request."""
    conversions: dict[JsonPath, Any] | None = None
    """The model's conversions of the copies that no parser accepts. None before that request."""

    @property
    def generation(self) -> Generation:
        return self.job_result.generation


class ChunkExtractor:
    """An extractor for one chunk at a time. Set `is_single_chunk` if each is an entire text."""

    def __init__(
        self,
        model: JobModel,
        constraint: JsonConstraint,
        settings: ExtractionSettings,
        examples: list[FewShotExample],
        is_single_chunk: bool,
    ) -> None:
        self._model = model
        self._constraint = constraint
        self._settings = settings
        self._is_single_chunk = is_single_chunk
        self._extraction_schema = ExtractionSchema(constraint, examples)
        self._prompt = ExtractionPrompt(
            self._extraction_schema,
            settings.instructions,
            examples,
            model.count_tokens,
            model.context_size,
        )
        self.prompt_token_count = model.count_tokens(self._build_messages("."))
        """The token count of the prompt, excluding the input text."""

    def _build_messages(self, text: str) -> list[Message]:
        return self._prompt.build_messages(text, self._is_single_chunk)

    def validate_request(self) -> None:
        """Raise any error in the schema or the options that would occur for every text."""
        self._model.validate_request(
            self._extraction_schema.mask_constraint.disable_source_requirement(),
            self._build_messages("."),
        )

    def extract_chunk(self, chunk: TextChunk) -> Job[ExtractionResult]:
        """Extract the value of `chunk`.

        Each iteration handles the first problem of the latest attempt: an exhausted token budget,
        misparsed numbers, unparsed copies or a validator error.
        """
        span_finder = SpanFinder(chunk)
        converter = ValueConverter(self._extraction_schema, span_finder, self._settings.date_order)
        remaining_retries = Counter(budget=self._settings.retries, validator=self._settings.retries)
        max_tokens = self._model.options.max_tokens
        attempt = yield from self._run_attempt(
            chunk, self._build_messages(chunk.prompt_text), max_tokens
        )
        while True:
            if (
                attempt.job_result.exhausted_limit is FinishReason.MAX_TOKENS
                and remaining_retries["budget"]
            ):
                retry_cause = "budget"
                retry_job = self._run_attempt(
                    chunk, attempt.messages, attempt.max_tokens * _BUDGET_GROWTH_FACTOR
                )
            elif attempt.generation.error is not None:
                return ExtractionResult(attempt.generation)
            else:
                annotated_value = annotate_job_result(
                    attempt.job_result, self._model.options.on_spoiled
                )
                annotated_value = converter.apply_verbatim_copies(
                    annotated_value, attempt.verbatim_copies or {}
                )
                if attempt.verbatim_copies is None and (
                    request := self._create_copy_request(attempt, converter, annotated_value)
                ):
                    attempt = attempt._replace(
                        verbatim_copies=(yield from self._run_follow_up(request))
                    )
                    continue
                annotated_value, unparsed_texts = converter.convert_values(
                    ground_values(annotated_value, span_finder, self._extraction_schema)
                )
                if attempt.conversions is None and unparsed_texts and not attempt.generation.closed:
                    request = follow_up_prompts.create_conversion_request(
                        unparsed_texts, self._extraction_schema
                    )
                    attempt = attempt._replace(
                        conversions=(yield from self._run_follow_up(request))
                    )
                    continue
                annotated_value = converter.apply_model_conversions(
                    annotated_value, unparsed_texts, attempt.conversions or {}
                )
                result = self._create_result(attempt, annotated_value)
                if result.validator_message is None or not remaining_retries["validator"]:
                    return result
                retry_cause = "validator"
                retry_messages = create_retry_messages(
                    add_data_delimiters(attempt.generation.text),
                    add_data_delimiters(result.validator_message),
                )
                retry_job = self._run_attempt(
                    chunk, [*attempt.messages, *retry_messages], attempt.max_tokens
                )
            remaining_retries[retry_cause] -= 1
            next_attempt = yield from retry_job
            if next_attempt.generation.error is None or attempt.generation.error is not None:
                attempt = next_attempt
            else:
                # A failed retry does not replace the value of a previous attempt.
                remaining_retries[retry_cause] = 0

    def _run_attempt(
        self, chunk: TextChunk, messages: list[Message], max_tokens: int
    ) -> Job[_Attempt]:
        constraint = self._extraction_schema.mask_constraint
        try:
            if constraint.is_source_missing:
                constraint = constraint.bind_source(chunk.prompt_text)
        except InvalidConstraint as error:
            output_error = InvalidOutput(f"no span of this text fits a verbatim field ({error})")
            return _Attempt(
                messages, max_tokens, JobResult(self._model.create_failure(output_error))
            )
        job_result = yield from self._model.generate(
            constraint,
            messages,
            max_tokens=max_tokens,
            logits_processor=SpanLogitBias(chunk.prompt_text, self._extraction_schema),
            repetition_finder=RepetitionDetector(chunk.prompt_text),
            record_confidence=True,
        )
        return _Attempt(messages, max_tokens, job_result)

    def _create_copy_request(
        self, attempt: _Attempt, converter: ValueConverter, annotated_value: AnnotatedValue
    ) -> FollowUpRequest | None:
        """Return a request for verbatim copies of the misparsed numbers, or None if none exist."""
        paths = (
            [] if attempt.generation.closed else converter.find_misparsed_numbers(annotated_value)
        )
        assistant_message = create_message(
            "assistant", add_data_delimiters(attempt.generation.text)
        )
        return (
            follow_up_prompts.create_copy_request(paths, [*attempt.messages, assistant_message])
            if paths
            else None
        )

    def _run_follow_up(self, request: FollowUpRequest) -> Job[dict[JsonPath, Any]]:
        job_result = yield from self._model.generate(request.constraint, request.messages)
        return request.parse_answers(job_result.generation)

    def _create_result(
        self, attempt: _Attempt, annotated_value: AnnotatedValue
    ) -> ExtractionResult:
        """Return the result of `attempt`. For a split text, validation occurs after merging."""
        is_context_full = attempt.job_result.exhausted_limit is FinishReason.TOKEN_LIMIT
        result = ExtractionResult(attempt.generation, annotated_value, is_context_full)
        return validate_result(result, self._constraint) if self._is_single_chunk else result
