"""The options that extraction accepts in addition to those of `generate`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypedDict

from pydantic import AfterValidator, Field

from constrain import GenerateOptions
from constrain.decoding.options import (
    DEFAULT_BATCH_SIZE,
    MAX_BATCH_SIZE,
    ValidatedOptions,
    create_options_model,
    validate_options,
)
from constrain.extraction.pipeline.dates import DateOrder

MIN_CHUNK_TOKENS = 32


class TaskOptions(TypedDict, total=False):
    instructions: Annotated[str | None, Field(None)]
    """Additional instructions for the prompt."""
    confidence: Annotated[bool, Field(False)]
    """Populate `Record.confidence`."""
    doubt_below: Annotated[float | None, Field(None, ge=0, le=1)]
    """The confidence below which a value gets an entry in `Record.doubts`. The default is 0.75, or
    a threshold calibrated on reviewed records."""
    retries: Annotated[int, Field(2, ge=0)]
    """The number of retries for an output that exhausts `max_tokens` or fails a validator."""
    batch_size: Annotated[int, Field(DEFAULT_BATCH_SIZE, ge=1, le=MAX_BATCH_SIZE)]
    """The number of texts or chunks that are decoded concurrently."""
    date_order: Annotated[DateOrder | None, Field(None)]
    """The order of an ambiguous date such as 03/04/2021, which otherwise is inferred from the other
    dates in its text."""
    chunk_tokens: Annotated[int, Field(1280, ge=MIN_CHUNK_TOKENS)]
    """The maximum number of tokens per chunk. A small model omits more values in long chunks, and
    hallucinates more in short ones."""
    passes: Annotated[int, Field(1, ge=1, le=8)]
    """The number of extraction passes, each with smaller chunks. More passes find more list
    items."""


class _TaskOptionsWithExamples(TaskOptions, total=False):
    examples: Annotated[Iterable[Any], Field(default_factory=list), AfterValidator(list)]


class ExtractOptions(TaskOptions, GenerateOptions, total=False):
    """The options of `extract` and `extract_file`, including all options of `generate`.

    By default, sampling is greedy, `thinking` is off and `on_budget` is "close".
    """


ExtractionSettings = ValidatedOptions
"""The validated options, with one attribute per key of `TaskOptions`, and `examples`."""
TASK_OPTION_FIELDS = create_options_model(_TaskOptionsWithExamples).model_fields


def split_options(options: Mapping[str, Any]) -> tuple[ExtractionSettings, dict[str, Any]]:
    """Split `options` into validated extraction settings and the options for `generate`."""
    task_options = {name: value for name, value in options.items() if name in TASK_OPTION_FIELDS}
    generate_options = {
        name: value for name, value in options.items() if name not in TASK_OPTION_FIELDS
    }
    return validate_options(
        task_options, create_options_model(_TaskOptionsWithExamples)
    ), generate_options
