"""Warnings for a complete record: low confidence, a span shared by two fields, or no values."""

import re
from collections import defaultdict
from collections.abc import Iterator

from constrain.compiler.json_schema.outline import format_json
from constrain.compiler.json_schema.verbatim import Span
from constrain.extraction.pipeline.annotated_value import AnnotatedValue
from constrain.utils.json_lexer import JsonPath
from constrain.utils.json_pointer import format_pointer
from constrain.utils.partial_json import parse_partial_json

DEFAULT_CONFIDENCE_THRESHOLD = 0.75
"""A higher threshold detects more incorrect values, and flags more correct ones."""


def add_quality_warnings(
    root: AnnotatedValue, text: str, confidence_threshold: float | None
) -> AnnotatedValue:
    """Return `root` with quality warnings. A `confidence_threshold` of None selects the default."""
    pointer_messages = [
        *_iterate_confidence_warnings(
            root,
            text,
            DEFAULT_CONFIDENCE_THRESHOLD if confidence_threshold is None else confidence_threshold,
        ),
        *_iterate_shared_span_warnings(root),
    ]
    if not any(root.iterate_scalars()) and not root.collect_by_pointer(lambda node: node.warnings):
        pointer_messages.append(("", "nothing was found in the text"))
    return root.with_warnings_by_pointer(pointer_messages)


def _iterate_confidence_warnings(
    root: AnnotatedValue, text: str, confidence_threshold: float
) -> Iterator[tuple[str, str]]:
    for path, node in root.iterate_nodes():
        if (
            node.confidence is not None
            and node.confidence < confidence_threshold
            and not node.warnings
        ):
            warning = f"the model was only {node.confidence:.0%} sure of this"
            runner_up_description = _describe_runner_up(node, text)
            yield (
                format_pointer(*path),
                f"{warning}; {runner_up_description}" if runner_up_description else warning,
            )


def _describe_runner_up(node: AnnotatedValue, text: str) -> str:
    """Describe the second most probable value of `node`, or return "" if it is unknown."""
    runner_up_text = node.runner_up_text.decode(errors="ignore")
    if node.content in (None, []):
        return "the text may state a value"
    if runner_up_text.startswith("null"):
        return "the text may not state it"
    if runner_up_text.startswith(("true", "false")) or re.match(r"[-0-9]", runner_up_text):
        return f"it nearly wrote {runner_up_text.rstrip(',]} ')}"
    string_match = re.fullmatch(r'("(?:[^"\\]|\\.)+)(".*)?', runner_up_text, re.DOTALL)
    try:
        string_prefix = parse_partial_json(string_match[1]) if string_match else None
    except ValueError:
        return ""
    if not string_match or not string_prefix:
        return ""
    if string_prefix == node.content:
        return (
            "the list may have a different length"
            if re.search(r"[],]", string_match[2] or "")
            else ""
        )
    if string_match[2]:
        return f"it nearly wrote {format_json(string_prefix)}"
    # Complete the partial word from the text.
    word_match = re.search(rf"(?<!\w){re.escape(string_prefix)}\w*", text)
    return f"it nearly wrote {format_json((word_match[0] if word_match else string_prefix) + '…')}"


def _iterate_shared_span_warnings(root: AnnotatedValue) -> Iterator[tuple[str, str]]:
    """Yield a warning for each string that has the same span as another top-level field.

    Numbers are excluded, because a total can equal the price of its only item.
    """
    paths_by_span: dict[Span, list[JsonPath]] = defaultdict(list)
    for path, node in root.iterate_scalars():
        if node.span is not None and isinstance(node.content, str) and node.source_text is None:
            paths_by_span[node.span].append(path)
    for paths in paths_by_span.values():
        for path in paths:
            other_paths = [
                other_path
                for other_path in paths
                if other_path[:1] != path[:1] and isinstance(other_path[0], str)
            ]
            if other_paths:
                yield (
                    format_pointer(*path),
                    f"the field {other_paths[0][0]} is grounded in the same words of the text",
                )
