"""Orchestration of extraction: splits texts, runs the model, then merges and validates results."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from constrain import InvalidOption
from constrain.api.jobs import Job, JobModel
from constrain.chat.escaping import add_data_delimiters
from constrain.chat.messages import create_message
from constrain.compiler.json_schema.outline import format_json
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.documents.document import Document
from constrain.extraction.limits import MAX_TEXT_CHARACTERS
from constrain.extraction.pipeline import examples, merging
from constrain.extraction.pipeline.chunk_extractor import ChunkExtractor
from constrain.extraction.pipeline.chunking import ChunkSplitter, TextChunk
from constrain.extraction.pipeline.options import MIN_CHUNK_TOKENS, ExtractionSettings
from constrain.extraction.pipeline.quality_checks import add_quality_warnings
from constrain.extraction.pipeline.records import Record, create_error_record, create_record
from constrain.extraction.pipeline.validation import (
    ExtractionResult,
    create_failed_result,
    validate_result,
)

_MIN_BISECTION_CHARACTERS = 200
_MAX_OUTPUT_CONTEXT_RATIO = 1 / 3
"""The maximum fraction of the context after the prompt that is reserved for the output."""


class _InputText(NamedTuple):
    id: Any
    text: Any
    job_count: int = 1


class _ChunkOutcome(NamedTuple):
    chunk: TextChunk
    result: ExtractionResult


type _JobOutcome = tuple[_InputText, list[_ChunkOutcome]]
"""The result of one job. The list is empty for an empty text."""


def _is_empty(text: Any) -> bool:
    if isinstance(text, str):
        return not text.replace("\ufeff", "").replace("\u200b", "").strip()
    # pandas represents an empty cell as NaN.
    return text is None or (isinstance(text, float) and math.isnan(text))


class Extractor:
    def __init__(
        self, model: JobModel, constraint: JsonConstraint, settings: ExtractionSettings
    ) -> None:
        self._model = model
        self._constraint = constraint
        self._settings = settings
        self._examples = examples.validate_examples(constraint, settings.examples)
        self._document_extractor = ChunkExtractor(
            model, constraint, settings, self._examples, is_single_chunk=True
        )
        self._document_extractor.validate_request()
        self._template_token_count = model.count_tokens([create_message("user", ".")]) - 1
        self._document_splitter = self._create_splitter(self._document_extractor)

    def _count_tokens(self, text: str) -> int:
        """Count the tokens of `text` in a prompt, where special token names are ordinary text."""
        token_count = self._model.count_tokens([create_message("user", add_data_delimiters(text))])
        return max(token_count - self._template_token_count, 1)

    @functools.cached_property
    def _chunk_extractor(self) -> ChunkExtractor:
        relaxed_constraint = self._constraint.relax_schema()
        return ChunkExtractor(
            self._model, relaxed_constraint, self._settings, self._examples, is_single_chunk=False
        )

    @functools.cached_property
    def _chunk_splitter(self) -> ChunkSplitter | None:
        return self._create_splitter(self._chunk_extractor)

    def _create_splitter(self, extractor: ChunkExtractor) -> ChunkSplitter | None:
        """Return a splitter for `extractor`, or None if its prompt leaves too few tokens."""
        available_token_count = self._model.context_size - extractor.prompt_token_count
        output_token_count = min(
            self._model.options.max_tokens or available_token_count,
            int(available_token_count * _MAX_OUTPUT_CONTEXT_RATIO),
        )
        max_token_count = min(
            available_token_count - output_token_count, self._settings.chunk_tokens
        )
        if max_token_count < MIN_CHUNK_TOKENS:
            return None
        return ChunkSplitter(self._count_tokens, max_token_count)

    def extract_records(
        self, texts: Iterable[tuple[Any, Any]], batch_size: int
    ) -> Generator[Record]:
        """Yield one record per (id, text) pair in order, with up to `batch_size` jobs at once."""
        outcomes: list[_ChunkOutcome] = []
        completed_job_count = 0
        results = self._model.run_jobs(self._iterate_jobs(texts), batch_size)
        with contextlib.closing(results):
            for input_text, job_outcomes in results:
                outcomes += job_outcomes
                completed_job_count += 1
                if completed_job_count == input_text.job_count:
                    yield self._create_record(input_text, outcomes)
                    outcomes = []
                    completed_job_count = 0

    def _iterate_jobs(self, texts: Iterable[tuple[Any, Any]]) -> Iterator[Job[_JobOutcome]]:
        if self._model.is_cancelled:
            return
        for record_id, text in texts:
            yield from self._iterate_text_jobs(_InputText(record_id, text))
            if self._model.is_cancelled:
                return

    def _iterate_text_jobs(self, input_text: _InputText) -> Iterator[Job[_JobOutcome]]:
        if _is_empty(input_text.text):
            yield _create_completed_job(input_text, [])
            return
        try:
            chunks = self._split_text(input_text.text)
        except Exception as error:
            failed_result = ExtractionResult(self._model.create_failure(error))
            yield _create_completed_job(
                input_text, [_ChunkOutcome(TextChunk.from_document(""), failed_result)]
            )
            return
        input_text = input_text._replace(job_count=len(chunks))
        for chunk in chunks:
            is_single_chunk = len(chunks) == 1 and chunk.is_entire_document
            yield _attach_input_text(
                input_text, self._extract_with_bisection(chunk, is_single_chunk)
            )

    def _split_text(self, text: object) -> list[TextChunk]:
        """Return the chunks of `text` for all passes. Each pass bisects the previous chunks."""
        if not isinstance(text, str):
            raise InvalidOption(f"a text must be a str, not {type(text).__name__}")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InvalidOption(
                f"the text has {len(text):,} characters, and the limit is "
                f"{MAX_TEXT_CHARACTERS:,}; split it into shorter texts"
            )
        chunks = [TextChunk.from_document(text)]
        is_within_limit = (
            self._document_splitter is None or self._document_splitter.is_within_token_limit(text)
        )
        if not is_within_limit and self._chunk_splitter is not None:
            chunks = self._chunk_splitter.split_chunk(chunks[0])
        pass_chunks = chunks
        for _ in range(1, self._settings.passes):
            pass_chunks = [half for chunk in pass_chunks for half in self._bisect_chunk(chunk)]
            chunks = chunks + pass_chunks
        return chunks

    def _bisect_chunk(self, chunk: TextChunk) -> list[TextChunk]:
        if chunk.end - chunk.start < _MIN_BISECTION_CHARACTERS or not self._chunk_splitter:
            return []
        return self._chunk_splitter.bisect_chunk(chunk)

    def _extract_with_bisection(
        self, chunk: TextChunk, is_single_chunk: bool
    ) -> Job[list[_ChunkOutcome]]:
        """Extract `chunk`, and bisect it recursively if the output fills the context.

        Table rows need more tokens as JSON, so a chunk within the input limit can still overflow.
        """
        result = yield from (
            self._document_extractor if is_single_chunk else self._chunk_extractor
        ).extract_chunk(chunk)
        halves = self._bisect_chunk(chunk) if _is_context_filled_by_list(result) else []
        if not halves:
            return [_ChunkOutcome(chunk, result)]
        outcomes = []
        for half in halves:
            outcomes += yield from self._extract_with_bisection(half, is_single_chunk=False)
        return outcomes

    def _create_record(self, input_text: _InputText, outcomes: list[_ChunkOutcome]) -> Record:
        if not outcomes:
            if isinstance(input_text.text, Document) and input_text.text.unread:
                return create_error_record(input_text.id, None, "; ".join(input_text.text.unread))
            return Record(input_text.id, "empty")
        is_single_chunk = len(outcomes) == 1 and outcomes[0].chunk.is_entire_document
        generation, annotated_value, *_ = (
            outcomes[0].result if is_single_chunk else self._merge_outcomes(outcomes)
        )
        if annotated_value is None:
            return create_error_record(input_text.id, input_text.text, generation.error, generation)
        annotated_value = add_quality_warnings(
            annotated_value, input_text.text, self._settings.doubt_below
        )
        return create_record(
            input_text.id, input_text.text, generation, annotated_value, self._settings.confidence
        )

    def _merge_outcomes(self, outcomes: list[_ChunkOutcome]) -> ExtractionResult:
        """Merge and validate the values of `outcomes`. Each failed chunk becomes a warning."""
        generations = [result.generation for _, result in outcomes]
        chunk_values = [result.annotated_value for _, result in outcomes if result.annotated_value]
        chunk_errors = [
            f"characters {chunk.start} to {chunk.end} were not read: {result.generation.error}"
            for chunk, result in outcomes
            if result.annotated_value is None
        ]
        if not chunk_values:
            return create_failed_result(generations[0], chunk_errors[0])
        annotated_value = merging.merge_values(chunk_values, self._constraint.view).with_warnings(
            *chunk_errors
        )
        successful_generations = [candidate for candidate in generations if candidate.error is None]
        generation = dataclasses.replace(
            next(
                (candidate for candidate in successful_generations if candidate.closed),
                successful_generations[-1],
            ),
            text=format_json(annotated_value.value),
            input_token_count=sum(
                chunk_generation.input_token_count for chunk_generation in generations
            ),
            generated_token_count=sum(
                chunk_generation.generated_token_count for chunk_generation in generations
            ),
        )
        is_empty = not any(
            node.source_text for _, node in annotated_value.iterate_nodes()
        ) and not any(annotated_value.iterate_scalars())
        if is_empty and not self._constraint.is_valid(generation.text):
            return create_failed_result(
                generation,
                f"no value was found in the text's {len(outcomes)} chunks, and the empty result "
                "does not fit the schema; make a field nullable if a text can omit it",
            )
        return validate_result(ExtractionResult(generation, annotated_value), self._constraint)


def _is_context_filled_by_list(result: ExtractionResult) -> bool:
    if result.annotated_value is None or not result.is_context_full:
        return False
    lists = (
        node.content
        for _, node in result.annotated_value.iterate_nodes()
        if isinstance(node.content, list)
    )
    return any(len(items) > 2 for items in lists)


def _attach_input_text(input_text: _InputText, job: Job[list[_ChunkOutcome]]) -> Job[_JobOutcome]:
    return input_text, (yield from job)


def _create_completed_job(
    input_text: _InputText, outcomes: list[_ChunkOutcome]
) -> Job[_JobOutcome]:
    """Return `outcomes` as a job that does not call the model."""
    yield from ()
    return input_text, outcomes
