"""Conversion of text that the model copied from the document to numbers and dates."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from constrain.extraction.pipeline import dates, numbers
from constrain.extraction.pipeline.annotated_value import AnnotatedValue
from constrain.extraction.pipeline.dates import DateOrder
from constrain.extraction.pipeline.extraction_schema import (
    NUMERIC_KINDS,
    ExtractionField,
    ExtractionSchema,
)
from constrain.extraction.pipeline.grounding import (
    get_generated_number,
    is_misparsed_number,
    is_plausible_count,
)
from constrain.extraction.pipeline.span_search import SpanFinder
from constrain.utils.json_lexer import JsonPath


def _to_json_number(number: Decimal, field: ExtractionField) -> str | float:
    """Return `number` in the JSON representation of `field`: a string, an int or a float."""
    if field.kind == "decimal":
        return f"{number:f}"
    is_integer = field.kind == "integer" or number.as_tuple().exponent == 0
    return int(number) if is_integer else float(number)


def _is_source_of_number(copied_text: str, node: AnnotatedValue) -> bool:
    """Return True if `copied_text` is the number that `node` was derived from, not another one."""
    number = get_generated_number(node)
    if number is None:
        return True
    is_substring = str(node.source_text).lstrip("-") in copied_text
    return is_substring or any(
        source_number.can_be_misparsed_as(abs(number))
        for source_number in numbers.find_source_numbers(copied_text)
    )


class ValueConverter:
    """A converter of the copied numbers and dates in the value of one chunk."""

    def __init__(
        self,
        extraction_schema: ExtractionSchema,
        span_finder: SpanFinder,
        date_order: DateOrder | None,
    ) -> None:
        self._extraction_schema = extraction_schema
        self._span_finder = span_finder
        self._date_order = date_order

    def apply_verbatim_copies(
        self, root: AnnotatedValue, copies: Mapping[JsonPath, str | None]
    ) -> AnnotatedValue:
        """Replace scalars with their `copies` that occur in the text, and normalize the rest."""
        replacements = {}
        for path, node in root.iterate_scalars():
            copied_text = copies.get(path)
            if (
                copied_text
                and self._span_finder.find_string_spans(copied_text)
                and _is_source_of_number(copied_text, node)
            ):
                replacements[path] = replace(
                    node, content=copied_text, retained_probability=None, warnings=()
                )
            else:
                replacements[path] = self._normalize_string(
                    node, self._extraction_schema.get_field(path)
                )
        return root.replace_nodes(replacements)

    def _normalize_string(self, node: AnnotatedValue, field: ExtractionField) -> AnnotatedValue:
        """Complete a partial time, map a quoted null to None, or restore a date's source text."""
        if not isinstance(node.content, str):
            return node
        if spans := self._span_finder.find_string_spans(node.content):
            if not (field.requires_conversion and field.formats):
                return node
            # The copy can omit a suffix, such as "pm", that changes the time.
            time_suffixes = {
                dates.get_time_suffix(self._span_finder.document_text, *span) for span in spans
            }
            return (
                node
                if "" in time_suffixes
                else replace(node, content=node.content + min(time_suffixes))
            )
        accepts_any_string = field.is_unconstrained_string or field.requires_conversion
        if field.is_nullable and accepts_any_string and node.content.strip() in ("", "null"):
            return replace(node, content=None)
        if field.requires_conversion and field.formats:
            # A model can convert a date instead of copying it, and assume the wrong date order.
            copied_text = dates.find_source_date(self._span_finder.chunk.prompt_text, node.content)
            return replace(node, content=copied_text or node.content)
        return node

    def find_misparsed_numbers(self, root: AnnotatedValue) -> list[JsonPath]:
        """Return the paths of the numbers for which a verbatim copy should be requested."""
        return [
            path
            for path, node in root.iterate_scalars()
            if self._requires_verbatim_copy(node, self._extraction_schema.get_field(path))
        ]

    def _requires_verbatim_copy(self, node: AnnotatedValue, field: ExtractionField) -> bool:
        if not field.requires_conversion or field.kind not in NUMERIC_KINDS:
            return False
        if (number := get_generated_number(node)) is not None:
            is_integer = field.kind == "integer"
            return bool(node.warnings) or (
                field.is_extractive and is_misparsed_number(number, is_integer, self._span_finder)
            )
        copied_text = str(node.content)
        return not self._span_finder.find_string_spans(copied_text) and not self._parse_number(
            copied_text, field
        )

    def _parse_number(self, copied_text: str, field: ExtractionField) -> list[Decimal]:
        return numbers.parse_amount(
            copied_text.strip(), self._span_finder.document_text, field.kind == "integer"
        )

    def convert_values(self, root: AnnotatedValue) -> tuple[AnnotatedValue, dict[JsonPath, str]]:
        """Parse the copied strings in `root` as numbers and dates.

        Returns the new tree and, by path, the copies that no parser accepts. Their nodes are null.
        """
        replacements = {}
        unparsed_texts = {}
        for path, node in root.iterate_scalars():
            field = self._extraction_schema.get_field(path)
            if field.requires_conversion and isinstance(node.content, str):
                copied_text = " ".join(node.content.split())
                null_node = replace(node, content=None, source_text=copied_text)
                parsed_node = self._parse_copied_text(null_node, copied_text, field)
                replacements[path] = parsed_node or null_node
                if parsed_node is None:
                    unparsed_texts[path] = copied_text
            elif field.requires_conversion and field.kind == "decimal":
                replacements[path] = replace(node, content=node.source_text)
        return root.replace_nodes(replacements), unparsed_texts

    def _parse_copied_text(
        self, null_node: AnnotatedValue, copied_text: str, field: ExtractionField
    ) -> AnnotatedValue | None:
        """Return `null_node` with the parsed value, or None if no parser accepts `copied_text`."""
        if field.kind not in NUMERIC_KINDS:
            parse_result = dates.parse_temporal_value(
                copied_text, self._span_finder.document_text, self._date_order, set(field.formats)
            )
            return parse_result and replace(null_node, content=parse_result.value).with_warnings(
                *parse_result.warnings
            )
        interpretations = tuple(
            _to_json_number(number, field) for number in self._parse_number(copied_text, field)
        )
        if len(interpretations) > 1:
            warning = (
                f"the separator in {copied_text!r} could be a thousands or a decimal separator"
            )
            return replace(null_node, alternatives=interpretations).with_warnings(warning)
        return replace(null_node, content=interpretations[0]) if interpretations else None

    def apply_model_conversions(
        self,
        root: AnnotatedValue,
        unparsed_texts: Mapping[JsonPath, str],
        conversions: Mapping[JsonPath, Any],
    ) -> AnnotatedValue:
        """Set the nodes in `unparsed_texts` to the `conversions` that the model generated."""
        replacements = {
            path: self._apply_model_conversion(
                conversions.get(path), node, self._extraction_schema.get_field(path)
            )
            for path, node in root.iterate_nodes()
            if path in unparsed_texts
        }
        return root.replace_nodes(replacements)

    def _apply_model_conversion(
        self, value: Any, null_node: AnnotatedValue, field: ExtractionField
    ) -> AnnotatedValue:
        copied_text = null_node.source_text or ""
        if value is None:
            return null_node.with_warnings(
                f"{copied_text!r} cannot be parsed as a value of type {field.kind}"
            )
        warning = f"no parser accepts {copied_text!r}, so the model converted it"
        if field.kind not in NUMERIC_KINDS:
            return (self._parse_copied_text(null_node, value, field) or null_node).with_warnings(
                warning
            )
        number = Decimal(str(value))
        node = replace(null_node, content=_to_json_number(number, field))
        # No warning is needed if only a unit prevented parsing, as in "12 cups".
        magnitudes = [
            source_number.get_magnitudes(self._span_finder.document_text, False)
            for source_number in numbers.find_source_numbers(copied_text)
        ]
        is_number_word = copied_text.isalpha() and is_plausible_count(
            number, field.kind == "integer"
        )
        return node if magnitudes == [{number}] or is_number_word else node.with_warnings(warning)
