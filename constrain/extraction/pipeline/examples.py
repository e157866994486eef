"""Validation, analysis and ranking of the user's few-shot examples."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pydantic_core

from constrain import InvalidOption, InvalidOutput
from constrain.compiler.json_schema.outline import format_json
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.pipeline.annotated_value import AnnotatedValue, get_column_path
from constrain.utils.json_lexer import JsonPath


class FewShotExample(NamedTuple):
    text: str
    value: Any


def validate_examples(
    constraint: JsonConstraint, raw_examples: Iterable[Any]
) -> list[FewShotExample]:
    """Convert `raw_examples`, which are (text, value) pairs, to `FewShotExample` objects.

    Raises `InvalidOption` if an example is not a pair or its value violates `constraint`.
    """
    examples = []
    for example_number, example in enumerate(raw_examples, start=1):
        match example:
            case (str(text), value):
                value = pydantic_core.to_jsonable_python(value, by_alias=True)
            case _:
                raise InvalidOption(
                    f"example {example_number} must be a (text, value) pair: {example!r:.80}"
                )
        try:
            constraint.parse(format_json(value))
        except InvalidOutput as error:
            raise InvalidOption(
                f"example {example_number} does not fit the schema: {error}"
            ) from None
        examples.append(FewShotExample(text, value))
    return examples


def find_abstractive_columns(examples: list[FewShotExample]) -> frozenset[JsonPath]:
    """Return the column paths whose example strings mostly do not occur in their texts."""
    abstractive_margins: Counter[JsonPath] = Counter()
    for text, value in examples:
        normalized_text = " ".join(text.split())
        for path, node in AnnotatedValue.from_value(value).iterate_scalars():
            if isinstance(node.content, str):
                abstractive_margins[get_column_path(path)] += (
                    -1 if " ".join(node.content.split()) in normalized_text else 1
                )
    return frozenset(column for column, margin in abstractive_margins.items() if margin > 0)


def rank_examples(examples: list[FewShotExample], constraint: JsonConstraint) -> Iterator[int]:
    """Yield the indices of `examples` in greedy order of coverage per unit of length.

    Each example adds the most fields and enum values that are rare in the preceding ones.
    """
    is_enum_by_column: dict[JsonPath, bool] = {}

    def get_feature(path: JsonPath, node: AnnotatedValue) -> tuple[JsonPath, Any]:
        column = get_column_path(path)
        if column not in is_enum_by_column:
            view = constraint.view.at(column)
            is_enum_by_column[column] = view is not None and any(
                alternative.values for alternative in view.ways
            )
        return column, node.content if is_enum_by_column[column] or type(
            node.content
        ) is bool else None

    # A record without values counts as a feature too.
    feature_sets = [
        {
            get_feature(*path_and_node)
            for path_and_node in AnnotatedValue.from_value(value).iterate_scalars()
        }
        or {((), None)}
        for _, value in examples
    ]
    costs = [math.sqrt(len(text) + len(format_json(value))) for text, value in examples]
    feature_counts: Counter[tuple[JsonPath, Any]] = Counter()

    def score_example(index: int) -> float:
        return (
            sum(1 / (1 + feature_counts[feature]) for feature in feature_sets[index]) / costs[index]
        )

    remaining_indices = dict.fromkeys(range(len(examples)))
    while remaining_indices:
        best_index = max(remaining_indices, key=score_example)
        del remaining_indices[best_index]
        feature_counts.update(feature_sets[best_index])
        yield best_index
