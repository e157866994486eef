"""Grounding: assigns each value a span of the text, and warns if an expected span is missing."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from constrain.compiler.json_schema.outline import format_json
from constrain.compiler.json_schema.verbatim import Span
from constrain.extraction.pipeline.annotated_value import AnnotatedValue, get_column_path
from constrain.extraction.pipeline.extraction_schema import ExtractionField, ExtractionSchema
from constrain.extraction.pipeline.span_search import SpanFinder, has_matching_sign
from constrain.utils.json_lexer import JsonPath
from constrain.utils.numbers import FRACTION_KEY

_MAX_PLAUSIBLE_COUNT = 20
_MAX_NAME_WORD_COUNT = 8
_MAX_LABEL_DISTANCE = 60


class _Scalar(NamedTuple):
    path: JsonPath
    node: AnnotatedValue
    candidate_spans: list[Span]

    @property
    def column(self) -> JsonPath:
        return get_column_path(self.path)


def get_generated_number(node: AnnotatedValue) -> Decimal | None:
    """Return the number that the model generated for `node`, or None if it is not a JSON number."""
    is_number = type(node.content) in (int, float) and node.source_text is not None
    return Decimal(str(node.source_text)) if is_number else None


def ground_values(
    root: AnnotatedValue, span_finder: SpanFinder, extraction_schema: ExtractionSchema
) -> AnnotatedValue:
    """Return `root` with spans and grounding warnings. Call this before converting copied text."""
    return _SpanAssigner(span_finder, extraction_schema).assign_spans(root)


class _SpanAssigner:
    def __init__(self, span_finder: SpanFinder, extraction_schema: ExtractionSchema) -> None:
        self._span_finder = span_finder
        self._extraction_schema = extraction_schema
        self._spans: dict[JsonPath, Span] = {}
        self._surplus_item_paths: set[JsonPath] = set()

    def assign_spans(self, root: AnnotatedValue) -> AnnotatedValue:
        scalars = list(self._iterate_direct_scalars(root, ()))
        for scalar in scalars:
            ranked_spans = sorted(
                scalar.candidate_spans, key=functools.partial(self._rank_by_label, scalar.path)
            )
            if spans := self._sort_nested_spans_last(
                scalar._replace(candidate_spans=ranked_spans), scalars
            ):
                self._spans[scalar.path] = spans[0]
        self._ground_lists(root, (), self._span_finder.chunk.start)
        return root.replace_nodes(
            {path: self._annotate_node(path, node) for path, node in root.iterate_nodes()}
        )

    def _rank_by_label(self, path: JsonPath, span: Span) -> int:
        """Return a sort key: minus the number of field name words before `span` on its line."""
        preceding_text = self._span_finder.document_text[
            max(span[0] - _MAX_LABEL_DISTANCE, 0) : span[0]
        ]
        line_words = re.findall(r"[^\W_]+", preceding_text.rstrip().rpartition("\n")[2].casefold())
        field_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(path[-1]) if path else "")
        return -len(set(re.findall(r"[^\W_]+", field_name.casefold())) & set(line_words))

    def _annotate_node(self, path: JsonPath, node: AnnotatedValue) -> AnnotatedValue:
        node = replace(node, span=self._spans.get(path))
        if path in self._surplus_item_paths:
            return node.with_warnings("this item is listed more often than it occurs in the text")
        if node.warnings or not isinstance(node.content, str | float | int):
            return node
        field = self._extraction_schema.get_field(path)
        if (
            field.is_verbatim
            and isinstance(node.content, str)
            and node.content not in self._span_finder.document_text
        ):
            # A remote server cannot enforce verbatim spans with a mask.
            return node.with_warnings(f"{node.content!r} is not in the text")
        return (
            node.with_warnings(*self._iterate_warnings(node, field))
            if field.is_extractive
            else node
        )

    def _iterate_direct_scalars(self, node: AnnotatedValue, path: JsonPath) -> Iterator[_Scalar]:
        """Yield the strings and numbers in `node` that are not inside a nested list."""
        if isinstance(node.content, dict):
            for key, child in node.content.items():
                yield from self._iterate_direct_scalars(child, (*path, key))
        elif isinstance(node.content, str):
            yield _Scalar(path, node, self._span_finder.find_string_spans(node.content))
        elif (number := get_generated_number(node)) is not None:
            is_integer = self._extraction_schema.get_field(path).kind == "integer"
            yield _Scalar(path, node, list(self._span_finder.find_number_spans(number, is_integer)))

    def _sort_nested_spans_last(self, scalar: _Scalar, others: list[_Scalar]) -> list[Span]:
        """Return the spans of `scalar`, with those inside a longer value of `others` last."""
        value_text = str(scalar.node.content)
        enclosing_spans = {
            span
            for other in others
            if value_text in str(other.node.content) and value_text != other.node.content
            for span in other.candidate_spans
        }

        def is_nested(span: Span) -> bool:
            return any(
                start <= span[0] and span[1] <= end and (start, end) != span
                for start, end in enclosing_spans
            )

        return sorted(scalar.candidate_spans, key=is_nested)

    def _ground_lists(self, node: AnnotatedValue, path: JsonPath, offset: int) -> None:
        if isinstance(node.content, dict):
            for key, child in node.content.items():
                self._ground_lists(child, (*path, key), offset)
        elif isinstance(node.content, list):
            self._ground_list_items(node.content, path, offset)

    def _ground_list_items(self, items: list[AnnotatedValue], path: JsonPath, offset: int) -> None:
        """Assign spans to `items`, starting at `offset`.

        A model lists items in text order, so the search for each one starts after the previous one.
        """
        scalar_groups = [
            list(self._iterate_direct_scalars(item, (*path, item_index)))
            for item_index, item in enumerate(items)
        ]
        single_scalars = [group[0] for group in scalar_groups if len(group) == 1]
        used_spans: set[tuple[JsonPath, Span]] = set()
        seen_items = set()
        for index, (item, group) in enumerate(zip(items, scalar_groups, strict=True)):
            matched_scalars = [scalar for scalar in group if scalar.candidate_spans]
            available_scalars = [
                scalar._replace(candidate_spans=_find_unused_spans(scalar, used_spans))
                for scalar in matched_scalars
            ]
            available_scalars = [scalar for scalar in available_scalars if scalar.candidate_spans]
            if matched_scalars and not available_scalars and format_json(item.value) in seen_items:
                self._surplus_item_paths.add((*path, index))
            elif matched_scalars:
                # The value with the fewest occurrences locates the item most reliably.
                anchor = min(
                    available_scalars or matched_scalars,
                    key=lambda scalar: len(scalar.candidate_spans),
                )
                anchor_span = self._find_next_span(
                    anchor, single_scalars if len(group) == 1 else [], offset
                )
                for scalar in matched_scalars:
                    is_anchor = scalar.path == anchor.path
                    scalar_span = (
                        anchor_span
                        if is_anchor
                        else self._find_nearest_span(scalar, anchor_span, offset, used_spans)
                    )
                    self._spans[scalar.path] = scalar_span
                    used_spans.add((scalar.column, scalar_span))
                offset = anchor_span[1]
            seen_items.add(format_json(item.value))
            self._ground_lists(item, (*path, index), offset)

    def _find_next_span(self, scalar: _Scalar, others: list[_Scalar], offset: int) -> Span:
        ranked_spans = sorted(scalar.candidate_spans, key=lambda span: span[0] < offset)
        return self._sort_nested_spans_last(scalar._replace(candidate_spans=ranked_spans), others)[
            0
        ]

    def _find_nearest_span(
        self,
        scalar: _Scalar,
        anchor_span: Span,
        offset: int,
        used_spans: set[tuple[JsonPath, Span]],
    ) -> Span:
        chunk = self._span_finder.chunk
        line_start = self._span_finder.document_text.rfind("\n", chunk.start, anchor_span[0]) + 1
        line_end = self._span_finder.document_text.find("\n", anchor_span[1], chunk.end)
        line_end = chunk.end if line_end < 0 else line_end

        def rank_span(span: Span) -> tuple[bool, bool, bool, int]:
            is_on_anchor_line = line_start <= span[0] <= line_end
            is_used = (scalar.column, span) in used_spans or anchor_span[0] <= span[
                0
            ] < anchor_span[1]
            distance = span[0] if is_on_anchor_line else abs(span[0] - anchor_span[0])
            return not is_on_anchor_line, is_used, span[0] < offset, distance

        return min(scalar.candidate_spans, key=rank_span)

    def _iterate_warnings(self, node: AnnotatedValue, field: ExtractionField) -> Iterator[str]:
        number = get_generated_number(node)
        if number is not None:
            yield from self._iterate_number_warnings(number, node.span, field.kind == "integer")
        elif isinstance(node.content, str) and node.span is None:
            requires_span = field.requires_conversion or _is_name_or_identifier(node.content)
            if requires_span:
                yield f"{node.content!r} is not in the text"

    def _find_enclosing_numeral(self, span: Span) -> str | None:
        """Return the longer numeral that contains `span`, such as "4 217,60" for "4", or None.

        The result is also None if another field is assigned the remainder of that numeral.
        """
        for number in self._span_finder.numbers:
            start, end = number.span
            is_enclosing = start <= span[0] and span[1] <= end and number.span != span
            if is_enclosing and FRACTION_KEY not in number.interpretations:
                assigned_spans = (
                    other_span
                    for other_span in self._spans.values()
                    if start <= other_span[0] < end
                )
                return None if set(assigned_spans) - {span} else number.numeral
        return None

    def _iterate_number_warnings(
        self, number: Decimal, span: Span | None, is_integer: bool
    ) -> Iterator[str]:
        if span is None:
            if not is_plausible_count(number, is_integer) or is_misparsed_number(
                number, is_integer, self._span_finder
            ):
                yield f"{number} is not in the text"
            return
        source_number = self._span_finder.find_number_spans(number, is_integer)[span]
        if enclosing_numeral := self._find_enclosing_numeral(span):
            yield f"{number} is only a part of {enclosing_numeral} in the text"
        if not has_matching_sign(source_number, number):
            yield f"the text has {source_number.numeral} with the other sign"
        if len(source_number.get_magnitudes(self._span_finder.document_text, is_integer)) > 1:
            yield (
                f"the separator in {source_number.numeral} could be a thousands or a decimal "
                "separator"
            )


def is_plausible_count(number: Decimal, is_integer: bool) -> bool:
    """Return True for a small integer, which can be a count or a word instead of digits."""
    return is_integer and 0 <= number <= _MAX_PLAUSIBLE_COUNT


def is_misparsed_number(number: Decimal, is_integer: bool, span_finder: SpanFinder) -> bool:
    """Return True if `number` is not in the text, but misparsing a numeral there produces it."""
    if span_finder.find_number_spans(number, is_integer):
        return False
    return any(
        source_number.can_be_misparsed_as(abs(number)) for source_number in span_finder.numbers
    )


def _find_unused_spans(scalar: _Scalar, used_spans: set[tuple[JsonPath, Span]]) -> list[Span]:
    return [span for span in scalar.candidate_spans if (scalar.column, span) not in used_spans]


def _is_name_or_identifier(value: str) -> bool:
    """Return True unless `value` resembles a summary (a sentence) or a label (lowercase words)."""
    words = value.split()
    is_sentence = len(words) > 2 and re.search(r"\b[a-z]+[.!?]$|[。！？]$", value)
    if is_sentence or not 0 < len(words) <= _MAX_NAME_WORD_COUNT:
        return False
    return not value.islower() or bool(re.search(r"[\d@]", value))
