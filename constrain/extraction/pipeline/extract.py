"""The public `extract` function."""

import itertools
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Unpack, overload

from constrain import LLM, Constraint, InvalidConstraint, InvalidOption, as_constraint
from constrain.api.jobs import create_job_model
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.pipeline.extractor import Extractor
from constrain.extraction.pipeline.options import ExtractOptions, split_options
from constrain.extraction.pipeline.records import Record

type Texts = Iterable[str | None] | Iterable[tuple[Any, str | None]] | Mapping[Any, str | None]

_INITIAL_TOKEN_BUDGET = 512
"""The tokens allowed in addition to the shortest valid output. A smaller budget stops a repeating
output sooner, but causes more retries."""
_REASONING_TOKEN_BUDGET = 1536
"""The additional tokens for a reasoning model. A larger budget allows longer reasoning per text."""


@overload
def extract[T](
    llm: LLM,
    schema: Constraint[T] | type[T],
    texts: Texts,
    *,
    examples: Iterable[tuple[str, Any]] = ...,
    **options: Unpack[ExtractOptions],
) -> Generator[Record[T]]: ...
@overload
def extract(
    llm: LLM,
    schema: object,
    texts: Texts,
    *,
    examples: Iterable[tuple[str, Any]] = ...,
    **options: Unpack[ExtractOptions],
) -> Generator[Record[Any]]: ...
def extract(
    llm: LLM,
    schema: object,
    texts: Texts,
    *,
    examples: Iterable[tuple[str, Any]] = (),
    **options: Unpack[ExtractOptions],
) -> Generator[Record[Any]]:
    """Yield one `Record` per text, in order. A long text is split and its results are merged.

    Args:
        llm: The model, as for `generate`.
        schema: A JSON Schema, a Python type, or a constraint returned by `json_schema`.
        texts: The input texts, which are consumed lazily. A record's `id` is the index of its text,
            unless `texts` is a mapping or contains (id, text) pairs.
        examples: Few-shot (text, value) pairs. The prompt includes as many as fit in the context.
        options: See `ExtractOptions`.
    """
    settings, generate_options = split_options({**options, "examples": examples})
    if isinstance(texts, str | bytes):
        raise InvalidOption(
            "texts must be an iterable of texts, not a string; for a single text, pass [text]"
        )
    constraint = to_json_constraint(schema)
    # An output that exhausts its budget is retried with a larger one, and then gets a warning.
    model = create_job_model(
        llm, generate_options, {"temperature": 0, "on_budget": "close", "answer_first": False}
    )
    # Reasoning is many times longer than a record, so it is disabled by default.
    if model.has_implicit_reasoning(constraint):
        model.set_options(thinking=False)
    if model.options.max_tokens is None:
        reasoning_budget = _REASONING_TOKEN_BUDGET if model.can_reason() else 0
        model.set_options(
            max_tokens=_INITIAL_TOKEN_BUDGET + constraint.min_output_length + reasoning_budget
        )
    extractor = Extractor(model, constraint, settings)
    identified_texts = (
        texts.items()
        if isinstance(texts, Mapping)
        else map(_pair_with_id, itertools.count(), texts)
    )
    return extractor.extract_records(identified_texts, settings.batch_size)


def to_json_constraint(schema: object) -> JsonConstraint:
    """Convert `schema` to a `JsonConstraint`. Raises `InvalidConstraint` for any other type."""
    constraint = as_constraint(schema)
    if not isinstance(constraint, JsonConstraint):
        raise InvalidConstraint(
            "schema must be a JSON Schema or a type; for other constraints, use generate_many"
        )
    return constraint


def _pair_with_id(index: int, item: Any) -> tuple[Any, Any]:
    return item if isinstance(item, tuple) and len(item) == 2 else (index, item)
