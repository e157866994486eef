"""The `Record` type, which is the extraction result for one text."""

import bisect
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import pydantic_core

from constrain import Generation
from constrain.extraction.documents.document import BoundingBox, Document
from constrain.extraction.pipeline.annotated_value import AnnotatedValue
from constrain.utils.json_pointer import format_pointer

type Status = Literal["ok", "doubtful", "empty", "error"]

_MAX_RAW_TEXT_CHARACTERS = 1000


@dataclass(frozen=True)
class Record[T = Any]:
    """The extraction result for one text.

    If `status` is "ok", `value` is valid and has no warnings. If it is "doubtful", `doubts`
    contains the warnings, and `value` may violate the schema at their pointers.
    """

    id: Any
    status: Status
    value: T | None = None
    error: str | None = None
    raw_text: str | None = None
    """The first 1,000 characters of the input, if extraction failed."""
    raw_output: str | None = None
    """The model's output, if extraction failed."""
    spans: dict[str, tuple[int, int]] | None = None
    """The character offsets of each string, number and date found in the text, by JSON pointer."""
    confidence: dict[str, float] | None = None
    """The probability of each field, by JSON pointer. Values from forced completion have none."""
    generation: Generation[T] | None = field(default=None, repr=False, compare=False)
    """The last generation, or None if the text was not sent to the model."""
    overruled: dict[str, float] = field(default_factory=dict, hash=False)
    """The values that the constraint changed from the model's preference. See `Generation`."""
    pages: dict[str, int] = field(default_factory=dict, hash=False)
    """The 1-based page number of each span, if the text has form feeds, as a PDF's text does."""
    alternatives: dict[str, list[Any]] = field(default_factory=dict, hash=False)
    """The unselected values where the chunks of a long text disagreed, by JSON pointer."""
    doubts: dict[str, str] = field(default_factory=dict, hash=False)
    """The warnings for each field, by JSON pointer. The pointer "" refers to the entire record."""
    written: dict[str, str] = field(default_factory=dict, hash=False)
    """The source text of each value that differs from it, such as a date, by JSON pointer."""
    boxes: dict[str, BoundingBox] = field(default_factory=dict, hash=False)
    """For a PDF or an image, each span's (left, top, right, bottom) in fractions of its page."""

    def to_dict(self) -> dict[str, Any]:
        """Return the record as a JSON-compatible dict, in the command line's output format."""
        value = pydantic_core.to_jsonable_python(self.value, by_alias=True, inf_nan_mode="strings")
        optional_fields: dict[str, Any] = {
            "doubts": self.doubts or None,
            "raw_text": self.raw_text,
            "raw_output": self.raw_output,
            "spans": {pointer: list(span) for pointer, span in (self.spans or {}).items()} or None,
            "confidence": self.confidence,
            "overruled": self.overruled or None,
            "pages": self.pages or None,
            "alternatives": self.alternatives or None,
            "written": self.written or None,
            "boxes": {pointer: list(box) for pointer, box in self.boxes.items()} or None,
        }
        required_fields = {
            "id": self.id,
            "status": self.status,
            "value": value,
            "error": self.error,
        }
        return required_fields | {
            name: field_value
            for name, field_value in optional_fields.items()
            if field_value is not None
        }


def create_error_record(
    record_id: Any, text: object, error: str | None, generation: Generation | None = None
) -> Record:
    return Record(
        record_id,
        "error",
        error=error,
        raw_text=str(text or "")[:_MAX_RAW_TEXT_CHARACTERS] or None,
        raw_output=(generation and generation.text) or None,
        generation=generation,
    )


def create_record(
    record_id: Any,
    text: str,
    generation: Generation,
    annotated_value: AnnotatedValue,
    include_confidence: bool,
) -> Record:
    """Build the record of a successful extraction, adding the document's warnings and positions."""
    document = text if isinstance(text, Document) else Document(text)
    spans = annotated_value.collect_by_pointer(lambda node: node.span)
    ocr_warnings = [
        (pointer, warning)
        for pointer, span in spans.items()
        for warning in document.doubts_at(span)
    ]
    annotated_value = annotated_value.with_warnings(*document.unread).with_warnings_by_pointer(
        ocr_warnings
    )
    source_texts = {
        format_pointer(*path): text[slice(*node.span)]
        for path, node in annotated_value.iterate_nodes()
        if node.span is not None and text[slice(*node.span)] != str(node.content)
    }
    warnings = {
        pointer: "; ".join(messages)
        for pointer, messages in annotated_value.collect_by_pointer(
            lambda node: node.warnings
        ).items()
    }
    page_ends = [form_feed.start() for form_feed in re.finditer("\f", text)]
    pages = {pointer: bisect.bisect(page_ends, span[0]) + 1 for pointer, span in spans.items()}
    boxes = {pointer: bbox for pointer, span in spans.items() if (bbox := document.box_of(span))}
    alternatives = annotated_value.collect_by_pointer(lambda node: node.alternatives)
    return Record(
        record_id,
        "doubtful" if warnings else "ok",
        generation.value,
        spans=spans,
        confidence=annotated_value.collect_by_pointer(lambda node: node.confidence)
        if include_confidence
        else None,
        generation=generation,
        overruled=annotated_value.collect_by_pointer(lambda node: node.retained_probability),
        pages=pages if page_ends else {},
        alternatives={pointer: list(values) for pointer, values in alternatives.items()},
        doubts=warnings,
        written=source_texts,
        boxes=boxes,
    )
